"""Weighted nuclear norm minimisation, with the paper's thresholds or with learned ones."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.base.linalg import eigh
from pnp_sv.denoisers.classical.groups import filter_groups, match_patches
from pnp_sv.denoisers.networks.network import OUTPUT_INIT_SCALE, Trainable
from pnp_sv.denoisers.planes import PlaneDenoiser

#: A function from singular values in units of σ, and the size of their group, to shrunken values.
Shrinkage = Callable[[Tensor, int], Tensor]

_PATCH_SIDE = 6
_STRIDE, _SEARCH_RADIUS = 4, 18
# The method has three empirical constants. Each round gives back this fraction of what was removed.
_FEEDBACK = 0.1
# Its estimate of the noise that remains is scaled by this factor.
_REMAINING_NOISE_SCALE = 0.56
# This is the c in the weights c √n / s′.
_WEIGHT_CONSTANT = 8**0.5


def weighted_threshold(values: Tensor, count: int) -> Tensor:
    """The s′ for which s′ = s − c √n / s′, or 0 if there is none. Large values shrink least."""
    discriminant = values.square() - 4 * _WEIGHT_CONSTANT * count**0.5
    return (values + discriminant.clamp_min(0).sqrt()) / 2 * (discriminant > 0)


def wnnm(
    noisy: Tensor,
    shrink: Shrinkage = weighted_threshold,
    counts: tuple[int, ...] = (70, 70, 60, 60, 50, 50, 40, 40),
) -> Tensor:
    """Denoise a plane with σ = 1, by shrinking the singular values of groups of similar patches.

    Gu et al., "Weighted Nuclear Norm Minimization with Application to Image Denoising". There is
    one round for each of the ``counts``, with groups of that size. For speed, patches are fewer and
    are sought nearer by than in the paper.
    """
    estimate = noisy
    groups = torch.empty(0)
    for iteration, count in enumerate(counts):
        estimate = estimate.lerp(noisy, _FEEDBACK)
        if groups.shape[-1] != count:  # Rounds with one group size share their matching.
            groups = match_patches(
                estimate, size=_PATCH_SIDE, stride=_STRIDE, radius=_SEARCH_RADIUS, count=count
            )
        removed = (noisy - estimate).detach()
        removed_variance = F.avg_pool2d(removed.square()[None], _PATCH_SIDE, 1).flatten()
        if iteration == 0:
            patch_sigmas = torch.ones_like(removed_variance)
        else:
            patch_sigmas = _REMAINING_NOISE_SCALE * (1 - removed_variance).abs().sqrt()
        denoise = partial(_shrink_singular_values, patch_sigmas, shrink)
        estimate = filter_groups(estimate, _PATCH_SIDE, groups, denoise)
    return estimate


def _shrink_singular_values(
    patch_sigmas: Tensor, shrink: Shrinkage, stacks: Tensor, groups: Tensor
) -> Tensor:
    """Denoise ``(g, count, side²)`` stacks. Each takes the σ of its reference patch."""
    mean = stacks.mean(1, keepdim=True)
    centred = stacks - mean
    # The basis is detached, since its gradient is unbounded where two singular values meet.
    eigenvalues, basis = eigh(centred.detach().mT @ centred.detach())
    sigmas = patch_sigmas[groups[:, :1]].clamp_min(1e-3)
    values = eigenvalues.clamp_min(1e-6).sqrt() / sigmas
    gains = shrink(values, stacks.shape[1]) / values
    return mean.baddbmm(centred, basis * gains[:, None] @ basis.mT)


class LearnedThresholds(Trainable):
    """B̂ = U diag(S − λ) Vᵀ, where λ = network(S) for each group B of similar patches.

    Cammarasana and Patanè, "Learning-Based Low-Rank Denoising". It takes two rounds where `wnnm`
    takes eight. Each threshold is a fraction of its singular value, so none changes sign.
    """

    def __init__(self, *, channels: int, layer: str) -> None:
        super().__init__(channels, layer=layer)
        rank = _PATCH_SIDE**2
        self.predict = nn.Sequential(nn.Linear(rank, 64), nn.GELU(), nn.Linear(64, rank))
        self.predict[-1].get_parameter("weight").data *= OUTPUT_INIT_SCALE

    def thresholds(self, values: Tensor, count: int) -> Tensor:
        """The λ for the ``(g, 36)`` singular values of groups of ``count`` patches."""
        # Noise alone gives an m×n matrix singular values of up to about √m + √n.
        noise_edge = count**0.5 + _PATCH_SIDE
        log_ratio = (values / noise_edge).clamp(0.05, 50).log()
        correction = self.predict(log_ratio.to(next(self.parameters()))).to(log_ratio)
        # Before training, this is a steep step, which removes only the values below that edge.
        return values * torch.sigmoid(correction - 6 * log_ratio)

    def forward(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        def shrink(values: Tensor, count: int) -> Tensor:
            return values - self.thresholds(values, count)

        return PlaneDenoiser(partial(wnnm, shrink=shrink, counts=(50, 40)))(x, sigma)
