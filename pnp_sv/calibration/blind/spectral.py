"""Whittle's likelihood of the blocks' spectra.

The power of block b at frequency f is expected to be

    scene_b(f) · |H_b(f)|²  +  noise_b · exp(−decay · f²) · the gain of a difference.

Each block's own scene and noise are integrated out by Laplace's method. At their best values
alone, the likeliest field would be one that leaves the scenes most room to imitate the noise.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from pnp_sv.calibration.blind.blocks import Blocks
from pnp_sv.calibration.blind.scene import Scene, gradient_gain
from pnp_sv.sensor.likelihood import robust_cost, robust_weights

# The window leaves this share of a periodogram's values independent.
_INDEPENDENT = 0.5
# The heavy tail leaves this share of the curvature that an exponential periodogram has.
_CURVATURE = 0.75
# Student's degrees of freedom, for a block's scene and for its noise.
_TAILS = 20.0, 5.0
# The spread of the noise's decay, in pixels². Demosaicing gives about four times this.
_DECAY = 2.0


@dataclass(frozen=True, kw_only=True)
class Spectra:
    """The model of each block's spectrum, at one point of a fit.

    Attributes:
        passed: ``(n, m)`` |H|².
        common: The noise's decay, and then the image's own unknowns in its `Scene`.
        own: ``(n, k + 1)``, each block's scene and noise.
    """

    blocks: Blocks
    scene: Scene
    passed: Tensor
    common: Tensor
    own: Tensor

    @classmethod
    def of(cls, blocks: Blocks, scene: Scene, passed: Tensor) -> Self:
        """With the blocks fitted to what is ``passed``, in an image of the usual kind."""
        radius, own = blocks.frequency.norm(dim=1), scene.usual.repeat(len(passed), 1)
        lowest = radius <= radius.quantile(0.05)
        usual = passed * (scene.base + scene.basis @ scene.usual[:-1]).exp()
        own[:, 0] = (blocks.power[:, lowest].mean(1) / usual[:, lowest].mean(1)).log()
        common = torch.zeros(1 + scene.design.shape[2])
        first = cls(blocks=blocks, scene=scene, passed=passed, common=common, own=own)
        return first.settled().settled().settled()

    @property
    def signal(self) -> Tensor:
        """The power of each block's sharp scene."""
        logs = torch.addmm(self.scene.base, self.own[:, :-1], self.scene.basis.T)
        return logs.clamp_(-30, 20).exp_()

    @cached_property
    def noise(self) -> Tensor:
        falloff = (self.common[0] * self._by_decay).exp()
        return self.own[:, -1:].exp() * (gradient_gain(self.blocks) * falloff)

    @cached_property
    def costs(self) -> Tensor:
        """Each block's negative log likelihood."""
        misfit = self._expected.log() + robust_cost(self.blocks.power / self._expected)
        misfit = misfit.sum(1).double()
        volume = self._factor.diagonal(0, 1, 2).log().sum(1)
        return _INDEPENDENT * misfit + self._oddness.log() @ torch.tensor(_TAILS) / 2 + volume

    def settled(self) -> Self:
        """After a Newton step of each block alone."""
        step = torch.cholesky_solve(self._slopes[1], self._factor)
        return replace(self, own=self.own + _bounded(step[..., 0]))

    def under(self, passed: Tensor) -> Self:
        """Through another field. Each scene takes up the change where it is above the noise."""
        seen, own = 1 - self._hiss, self.own.clone()
        own[:, 0] -= ((passed / self.passed).log() * seen).sum(1) / (seen.sum(1) + 1e-6)
        return replace(self, passed=passed, own=own).settled()

    def moved(self, passed: Tensor, step: Tensor, response: Tensor) -> Self:
        """After a ``step`` of the field's numbers and the common ones. See `eliminated`."""
        own = self.own + _bounded(response[..., -1] - response[..., :-1] @ step)
        common = self.common + step[-len(self.common) :]
        return replace(self, passed=passed, common=common, own=own).settled()

    def eliminated(self, changes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each block's curvature and pull for the field's numbers and then the common ones, with
        its own eliminated; and how those respond.

        ``changes`` are the ``(n, j, m)`` derivatives of ``passed``.
        """
        (by_scene, by_noise), gradient = self._slopes
        hiss, design, count = self._hiss, self.scene.design, changes.shape[1] + 1
        logs = changes / self.passed[:, None]
        slopes = torch.cat([logs * (1 - hiss[:, None]), (hiss * self._by_decay)[:, None]], 1)
        held, firm = design.mT @ self._prior, _INDEPENDENT * _CURVATURE
        coupling = torch.cat([firm * self._projected(slopes), -held], 1)
        response = torch.cholesky_solve(torch.cat([coupling.mT, gradient], 2), self._factor)
        joint = -coupling @ response
        joint[:, :count, :count] += firm * slopes @ slopes.mT
        joint[:, count:, count:-1] += held @ design
        by_decay = (by_noise @ self._by_decay).view(-1, 1, 1)
        pull = torch.cat(
            [logs @ by_scene[..., None], by_decay, held @ self._departure[..., None]], 1
        )
        return joint[..., :-1], joint[..., -1] + pull[..., 0], response

    @property
    def _by_decay(self) -> Tensor:
        return _DECAY * (0.4**2 - self.blocks.frequency.square().sum(1))

    @cached_property
    def _expected(self) -> Tensor:
        return self.signal.mul_(self.passed).add_(self.noise)

    @cached_property
    def _hiss(self) -> Tensor:
        """The noise's share of each value."""
        return self.noise / self._expected

    @cached_property
    def _departure(self) -> Tensor:
        """How far each block's numbers are from the means of its image."""
        return self.own - self.scene.usual - self.scene.design @ self.common[1:]

    @cached_property
    def _oddness(self) -> Tensor:
        """1 + d² / ν, for each block's scene and for its noise."""
        squares = self._departure @ self.scene.precision * self._departure
        return 1 + torch.stack([squares[:, :-1].sum(1), squares[:, -1]], 1) / torch.tensor(_TAILS)

    @property
    def _prior(self) -> Tensor:
        """Student's tail loosens the precision of an odd block."""
        return self.scene.precision / self._oddness[:, [0] * (self.own.shape[1] - 1) + [1], None]

    @cached_property
    def _factor(self) -> Tensor:
        """Cholesky's, of the curvature of each block's cost in its own numbers."""
        count = self.own.shape[1]
        data = torch.empty(len(self.own), count, count)
        data[:, :-1, :-1] = ((1 - self._hiss) ** 2 @ self.scene.products).unflatten(
            1, (count - 1, -1)
        )
        data[:, -1] = data[:, :, -1] = self._projected(self._hiss[:, None])[:, 0]
        prior = self.scene.precision + 0.2 * torch.eye(count)
        return torch.linalg.cholesky(_INDEPENDENT * _CURVATURE * data + prior)

    @cached_property
    def _slopes(self) -> tuple[tuple[Tensor, Tensor], Tensor]:
        """The log likelihood's derivatives: by the logs of the scene and of the noise at each
        value, and by each block's own numbers."""
        ratio, hiss = self.blocks.power / self._expected, self._hiss
        score, seen = _INDEPENDENT * (ratio * robust_weights(ratio) - 1), 1 - hiss
        # Where more of a scene is seen, the volume of its likely values shrinks.
        spread = (
            torch.cholesky_inverse(self._factor)[:, :-1, :-1].flatten(1) @ self.scene.products.T
        )
        shrinking = _INDEPENDENT * _CURVATURE * spread * seen**2 * hiss
        by_scene, by_noise = score * seen - shrinking, score * hiss + shrinking
        data = torch.cat([by_scene @ self.scene.basis, by_noise.sum(1, True)], 1)
        return (by_scene, by_noise), data[..., None] - self._prior @ self._departure[..., None]

    def _projected(self, values: Tensor) -> Tensor:
        """``(n, j, m)`` values times the derivatives of the log expectation by a block's own."""
        noisy = values * self._hiss[:, None]
        return torch.cat([(values - noisy) @ self.scene.basis, noisy.sum(2, True)], 2)


def _bounded(steps: Tensor) -> Tensor:
    """No block's number moves by more than 1.5 at once."""
    return steps / (steps.abs().amax(1, keepdim=True) / 1.5).clamp_min(1)
