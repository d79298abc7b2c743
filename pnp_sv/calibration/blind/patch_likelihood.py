"""The learned likelihood of the patches, by the `PSFScorer`, for a scene of unknown softness.

The scorer knows how sharp scenes are on average, but one scene may be softer all over, and any part
of it may be out of focus. The first is an unknown of the fit, and the second a mixture model. So a
soft patch does not show that the optics are soft, while a sharp one shows that they are sharp.

Throughout, there are n patches, and an OTF is the vector of s values that `sample_otf` gives.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.calibration.blind.samples import ImageSamples
from pnp_sv.calibration.blind.scorer import OTF_FREQUENCIES, PSFScorer, bundled_scorer, sample_otf
from pnp_sv.physics.nodes import Nodes

#: Patches overlap, and neighbours show the same things, so each one's likelihood has this weight.
PATCH_WEIGHT = 0.3

# Each component of the mixture is out of focus by one of these standard deviations, in pixels.
_DEFOCUS_WIDTHS = 0.0, 0.7, 1.4, 3.0
# The Dirichlet prior of the mixture's proportions counts this many patches as in focus.
_IN_FOCUS_PSEUDO_COUNT = 1.0
_EM_STEPS = 30

# Softness adds four kinds of term to the log amplitude of a scene's spectrum. Their standard
# deviations at this frequency were measured on 30 photographs under their true PSFs.
_REFERENCE_FREQUENCY = 0.25
_PLATEAU_STD = 0.25  # This term levels off with frequency.
_QUADRATIC_STD = 0.1  # This one grows as f².
_ANISOTROPY_STD = 0.07  # This one depends on the direction.
_TREND_STD = 0.35  # This one is the plateau's change over the frame.
# On the soft side, the plateau also grows with this multiple of its unknown's square.
_SKEW = 0.5


@dataclass(frozen=True, kw_only=True)
class PatchLikelihood:
    """The likelihood as a function of the PSFs at some nodes, and of the scene's j softnesses.

    Attributes:
        embeddings: The scorer's vector for each patch.
        psf_weights: ``(n, nodes · channels)``, which interpolate each patch's PSF from the nodes'.
        design: ``(j, n, s)``, what each standardised softness adds to the log of each OTF.
    """

    scorer: PSFScorer
    embeddings: Tensor
    psf_weights: Tensor
    design: Tensor

    @classmethod
    def for_nodes(cls, samples: ImageSamples, nodes: Nodes, channel_count: int) -> Self | None:
        """The likelihood of the ``samples``' patches, or None if they have none."""
        patches = samples.patches
        if patches is None:
            return None
        # Each frequency occurs twice in an OTF: for the real part and for the imaginary one.
        radius = OTF_FREQUENCIES.norm(dim=1).repeat(2) / _REFERENCE_FREQUENCY
        second_harmonic = torch.view_as_complex(OTF_FREQUENCIES).sgn().repeat(2) ** 2
        plateau = 1.3 * radius.tanh() - 0.3 * radius**2
        uniform_terms = [
            _PLATEAU_STD * plateau,
            _QUADRATIC_STD * radius**2,
            _ANISOTROPY_STD * radius * second_harmonic.real,
            _ANISOTROPY_STD * radius * second_harmonic.imag,
        ]
        uniform = torch.stack(uniform_terms)[:, None].expand(-1, len(patches), -1)
        trends = (_TREND_STD * patches.position_terms).T[..., None] * plateau
        return cls(
            scorer=bundled_scorer(),
            embeddings=samples.patch_embeddings,
            psf_weights=patches.psf_weights(nodes, channel_count),
            design=torch.cat([uniform, trends]),
        )

    def otfs(self, psfs: Tensor) -> Tensor:
        """The ``(n, s)`` OTF at each patch, from the ``(nodes, C, h, w)`` PSFs."""
        return self.psf_weights @ sample_otf(psfs).flatten(0, 1)

    def cost(self, otfs: Tensor, softness: Tensor) -> Tensor:
        """The negative log likelihood, at the likeliest proportions of the defocus mixture."""
        widths = torch.tensor(_DEFOCUS_WIDTHS)[:, None, None]
        squared_frequency = OTF_FREQUENCIES.square().sum(1).repeat(2)
        defocus_mtfs = 1 / (1 + 2 * math.pi**2 * widths**2 * squared_frequency)
        coefficients, _ = _skew(softness)
        scene_mtfs = torch.tensordot(coefficients, self.design, 1).exp()
        blur_embeddings = self.scorer.embed_otfs(otfs * scene_mtfs * defocus_mtfs)
        log_likelihoods = (blur_embeddings * self.embeddings).sum(2).T

        # The proportions are optimal, so the cost's gradient need not pass through them.
        pseudo_counts = _IN_FOCUS_PSEUDO_COUNT * torch.eye(len(widths))[0] + 1e-4
        log_proportions = _mixture_proportions(log_likelihoods.detach(), pseudo_counts).log()
        log_mixture = (log_likelihoods + log_proportions).logsumexp(1)
        return -PATCH_WEIGHT * log_mixture.sum() - pseudo_counts @ log_proportions

    def scores(self, otfs: Tensor, softness: Tensor, otf_jacobian: Tensor) -> Tensor:
        """Each patch's part of minus the `cost`'s gradient, as ``(n, parameters + j)``.

        ``otf_jacobian`` holds the ``(parameters, n, s)`` derivatives of the ``otfs`` with respect
        to the PSFs' parameters.
        """
        with torch.enable_grad():
            variable = otfs.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(self.cost(variable, softness), variable)
        # Softness multiplies the OTFs, so it has the same effect as this change to them.
        _, skew_slopes = _skew(softness)
        softness_jacobian = self.design * otfs * skew_slopes[:, None, None]
        return -torch.einsum("jns,ns->nj", torch.cat([otf_jacobian, softness_jacobian]), gradient)


def _mixture_proportions(log_likelihoods: Tensor, pseudo_counts: Tensor) -> Tensor:
    """Fit the proportions to ``(n, components)`` log likelihoods by expectation-maximisation."""
    # NumPy is several times faster than torch on arrays as small as these.
    likelihoods, prior_counts = log_likelihoods.softmax(1).numpy(), pseudo_counts.numpy()
    proportions = np.ones_like(prior_counts)
    for _ in range(_EM_STEPS):
        ratios = (1 / (likelihoods @ proportions)) @ likelihoods
        counts = prior_counts + PATCH_WEIGHT * proportions * ratios
        proportions = counts / counts.sum()
    return torch.from_numpy(proportions)


def _skew(softness: Tensor) -> tuple[Tensor, Tensor]:
    """The coefficients of the design's terms, and their derivatives with respect to ``softness``.

    Negative values are soft. A scene may be far softer than most, but not far sharper, so the
    first coefficient has a longer tail on that side.
    """
    soft_part = softness.clamp_max(0) * torch.eye(len(softness))[0]
    return softness - _SKEW * soft_part**2, 1 - 2 * _SKEW * soft_part
