"""The likelihood of the shapes in the patches, by the `PSFScorer`, for a scene of unknown softness.

The judge knows how sharp scenes are on average, but one scene may be softer all over, and any part
of it may be out of focus. Both are unknowns here. So a soft patch does not show that the optics
are soft, while a sharp one shows that they are sharp.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pnp_sv.calibration.blind.cuts import Cuts
from pnp_sv.calibration.blind.judge import FREQUENCY, PSFScorer, sampled
from pnp_sv.physics.nodes import Nodes

# The widths, in pixels, by which a patch may be out of focus.
_DEFOCUS = 0.0, 0.7, 1.4, 3.0
# Before the image is seen, so many patches are taken to be in focus.
_IN_FOCUS = 1.0
#: Patches overlap, and neighbours show the same things, so each counts for this share of itself.
SHARE = 0.3
# The spread between scenes of the log of their spectrum's amplitude, at 0.25 cycles a pixel: of the
# part that grows as f², of the part that levels off, and of its changes with the direction and with
# the place. They were measured on 30 photographs under their true PSFs.
_FINE, _COARSE, _GRAIN, _REGIONAL = 0.1, 0.25, 0.07, 0.35
# On the soft side, the part that levels off also grows with the square of its unknown.
_SKEW = 0.5


@dataclass(frozen=True, kw_only=True)
class Shapes:
    """``n`` patches, as the judge sees them.

    Attributes:
        shares: ``(n, p)`` weights of the nodes' PSFs, with their channels flattened.
        design: ``(j, n, s)``. The scene's j unknowns, each of unit variance, add this to the log
            of each sample of a transfer function.
    """

    judge: PSFScorer
    vectors: Tensor
    shares: Tensor
    design: Tensor

    @classmethod
    def of(
        cls, judge: PSFScorer, patches: Cuts, vectors: Tensor, nodes: Nodes, channels: int
    ) -> Self:
        radius = FREQUENCY.norm(dim=1).repeat(2) / 0.25
        turn = torch.view_as_complex(FREQUENCY).sgn().repeat(2) ** 2
        level = 1.3 * radius.tanh() - 0.3 * radius**2
        shapes = _COARSE * level, _FINE * radius**2, *(_GRAIN * radius * torch.view_as_real(turn).T)
        regional = _REGIONAL * patches.regions
        everywhere = torch.stack(shapes)[:, None].expand(-1, len(patches), -1)
        return cls(
            judge=judge,
            vectors=vectors,
            shares=patches.shares(nodes, channels),
            design=torch.cat([everywhere, regional.T[..., None] * level]),
        )

    def samples(self, psfs: Tensor) -> Tensor:
        """Those of each patch's transfer function."""
        return self.shares @ sampled(psfs).flatten(0, 1)

    def cost(self, samples: Tensor, scene: Tensor) -> Tensor:
        """The negative log likelihood, with the likeliest shares of patches at each defocus."""
        widths = torch.tensor(_DEFOCUS)[:, None, None]
        defocus = 1 / (1 + 2 * math.pi**2 * widths**2 * FREQUENCY.square().sum(1).repeat(2))
        seen = samples * torch.tensordot(_skewed(scene)[0], self.design, 1).exp() * defocus
        scores = (self.judge.blurs(seen) * self.vectors).sum(2).T
        odds, shares = scores.detach().softmax(1), torch.ones(len(widths))
        counts = _IN_FOCUS * torch.eye(len(widths))[0] + 1e-4
        for _ in range(30):  # Expectation-maximisation.
            shares = counts + SHARE * shares * ((1 / (odds @ shares)) @ odds)
            shares = shares / shares.sum()
        return -SHARE * (scores + shares.log()).logsumexp(1).sum() - counts @ shares.log()

    def slopes(self, samples: Tensor, scene: Tensor, changes: Tensor) -> Tensor:
        """The ``(n, j)`` pulls of each patch on the field's numbers and then on the scene's.

        ``changes`` are the derivatives of the ``samples`` by the field's numbers.
        """
        with torch.enable_grad():
            held = samples.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self.cost(held, scene), held)
        by_scene = self.design * samples * _skewed(scene)[1][:, None, None]
        return -torch.einsum("jns,ns->nj", torch.cat([changes, by_scene]), gradient)


def _skewed(scene: Tensor) -> tuple[Tensor, Tensor]:
    """A scene may be far softer than most, but not far sharper. Also gives the derivatives."""
    soft = scene.clamp_max(0) * torch.eye(len(scene))[0]
    return scene - _SKEW * soft**2, 1 - 2 * _SKEW * soft
