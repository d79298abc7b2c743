"""Weighted nuclear norm minimisation, with the paper's thresholds or with learned ones."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.base.linalg import eigh
from pnp_sv.denoisers.classical.groups import filter_groups, match
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.denoisers.planes import PlaneDenoiser

#: From singular values in units of σ, and the size of their group, to the values to keep.
Shrink = Callable[[Tensor, int], Tensor]

SIZE = 6
_STRIDE, _RADIUS = 4, 18
# The share of what was removed that each round gives back, and of the noise that it assumes left.
_FEEDBACK, _NOISE_LEFT = 0.1, 0.56
_WEIGHT = 8**0.5


def weighted_threshold(values: Tensor, count: int) -> Tensor:
    """The s′ for which s′ = s − c √n / s′, or 0 if there is none: large values lose least."""
    discriminant = values.square() - 4 * _WEIGHT * count**0.5
    return (values + discriminant.clamp_min(0).sqrt()) / 2 * (discriminant > 0)


def wnnm(
    noisy: Tensor,
    shrink: Shrink = weighted_threshold,
    counts: tuple[int, ...] = (70, 70, 60, 60, 50, 50, 40, 40),
) -> Tensor:
    """Gu et al., "Weighted Nuclear Norm Minimization with Application to Image Denoising".

    Each round shrinks the singular values of groups of ``counts`` similar patches. Patches are
    fewer and are sought nearer by than in the paper, for speed.
    """
    estimate, groups = noisy, torch.empty(0)
    for turn, count in enumerate(counts):
        estimate = estimate.lerp(noisy, _FEEDBACK)
        if groups.shape[-1] != count:
            groups = match(estimate, size=SIZE, stride=_STRIDE, radius=_RADIUS, count=count)
        removed = F.avg_pool2d((noisy - estimate).detach().square()[None], SIZE, 1).flatten()
        sigmas = _NOISE_LEFT * (1 - removed).abs().sqrt() if turn else torch.ones_like(removed)
        estimate = filter_groups(estimate, SIZE, groups, partial(_low_rank, sigmas, shrink))
    return estimate


def _low_rank(sigmas: Tensor, shrink: Shrink, stacks: Tensor, groups: Tensor) -> Tensor:
    mean = stacks.mean(1, keepdim=True)
    centred = stacks - mean
    # Detached, since the gradient of a basis is unbounded where two singular values meet.
    squares, basis = eigh(centred.detach().mT @ centred.detach())
    values = squares.clamp_min(1e-6).sqrt() / sigmas[groups[:, :1]].clamp_min(1e-3)
    gains = shrink(values, stacks.shape[1]) / values
    return mean.baddbmm(centred, basis * gains[:, None] @ basis.mT)


class LearnedThresholds(Trainable):
    """B̂ = U diag(S − λ) Vᵀ, where λ = network(S) for each group of similar patches.

    Cammarasana and Patanè, "Learning-Based Low-Rank Denoising". It takes two rounds where `wnnm`
    takes eight. Each threshold is a share of its singular value, so none changes sign.
    """

    def __init__(self, *, channels: int, layer: str) -> None:
        super().__init__(channels, layer=layer)
        self.predict = nn.Sequential(nn.Linear(SIZE**2, 64), nn.GELU(), nn.Linear(64, SIZE**2))
        self.predict[-1].get_parameter("weight").data *= 0.1

    def thresholds(self, values: Tensor, count: int) -> Tensor:
        # Measured against the largest singular value that noise alone would give.
        excess = (values / (count**0.5 + SIZE)).clamp(0.05, 50).log()
        learned = self.predict(excess.to(next(self.parameters())))
        return values * torch.sigmoid(learned.to(excess) - 6 * excess)

    def forward(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        def shrink(values: Tensor, count: int) -> Tensor:
            return values - self.thresholds(values, count)

        return PlaneDenoiser(partial(wnnm, shrink=shrink, counts=(50, 40)))(x, sigma)
