"""Convex priors. Each is a denoiser, and also gives FISTA its penalty and exact proximal map."""

from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.denoisers.adapter import noise_levels
from pnp_sv.denoisers.prior import Prior


class ProximalPrior(Prior, ABC):
    """A penalty g, with prox(x, t) = argmin ½ ‖u − x‖² + t · g(u)."""

    #: The threshold t that best removes white noise, in units of σ.
    threshold = 1.0
    convex = True

    @abstractmethod
    def penalty(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor: ...

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        return self.prox(x, self.threshold * noise_levels(x, sigma))


class L1(ProximalPrior):
    """Σ |x|: few bright pixels on a dark ground."""

    def penalty(self, x: Tensor) -> Tensor:
        return x.abs().sum()

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        return x.sign() * (x.abs() - threshold).clamp_min(0)


class NonNegative(ProximalPrior):
    """No penalty but x ≥ 0."""

    def penalty(self, x: Tensor) -> Tensor:
        return x.new_zeros(())

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        return x.clamp_min(0)


class TotalVariation(ProximalPrior):
    """Σ |∇x|, with the channels sharing their edges.

    The proximal map is the fast gradient projection of Beck and Teboulle, "Fast Gradient-Based
    Algorithms for Constrained Total Variation Image Denoising and Deblurring Problems". Unlike
    deepinv's, it keeps nothing between calls and stops after a few steps at small thresholds.
    """

    threshold = 0.8

    def __init__(self, *, iterations: int = 50, tolerance: float = 0.02) -> None:
        self.iterations, self.tolerance = iterations, tolerance

    def penalty(self, x: Tensor) -> Tensor:
        return _length(gradient(x)).sum()

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        threshold = torch.as_tensor(threshold).to(x).clamp_min(1e-12)
        dual = ahead = x.new_zeros(2, *x.shape)
        result = x
        for k in range(self.iterations):
            previous, dual = dual, gradient(result).div_(8 * threshold).add_(ahead)
            dual /= _length(dual).clamp_min_(1)
            ahead = dual.lerp(previous, -k / (k + 3))
            last, result = result, x.addcmul(threshold, divergence(ahead))
            if ((result - last) / threshold).square().mean() < self.tolerance**2:
                break
        return x.addcmul(threshold, divergence(dual))

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        return super().__call__(x, sigma * x.shape[1] ** 0.5)


def gradient(x: Tensor) -> Tensor:
    """Forward differences down and across, stacked first, and zero at the far edges."""
    return torch.stack([F.pad(x.diff(dim=2), (0, 0, 0, 1)), F.pad(x.diff(dim=3), (0, 1))])


def divergence(field: Tensor) -> Tensor:
    """Minus the transpose of `gradient`, for fields that are zero at the far edges."""
    total = field[0] + field[1]
    total[:, :, 1:] -= field[0, :, :, :-1]
    total[..., 1:] -= field[1, ..., :-1]
    return total


def _length(field: Tensor) -> Tensor:
    return (field[0].square() + field[1].square()).sum(1, keepdim=True).sqrt_()
