"""Convex priors. Each is a denoiser, and also gives FISTA its penalty and exact proximal map."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pnp_sv.base.devices import tensor_like
from pnp_sv.denoisers.networks.adapter import noise_levels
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
        return self.prox(x, self.threshold * noise_levels(x, sigma, (2, 3)))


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


@dataclass(frozen=True, kw_only=True)
class TotalVariation(ProximalPrior):
    """Σ |∇x|, with the channels sharing their edges.

    The proximal map is the fast gradient projection of Beck and Teboulle, "Fast Gradient-Based
    Algorithms for Constrained Total Variation Image Denoising and Deblurring Problems". Unlike
    deepinv's, it keeps nothing between calls and stops after a few steps at small thresholds.

    In a volume, differences along Z are over the ``aspect``, a voxel's depth over its width.
    """

    threshold = 0.8

    iterations: int = 50
    tolerance: float = 0.02
    aspect: float = 1.0

    def for_volumes(self, aspect: float) -> Self:
        return replace(self, aspect=aspect)

    def penalty(self, x: Tensor) -> Tensor:
        return _squared_length(gradient(x, self.aspect)).sqrt().sum()

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        threshold = tensor_like(threshold, x).clamp_min(1e-12)
        dual = ahead = x.new_zeros(x.ndim - 2, *x.shape)
        result, squared_norm = x, 8 + (x.ndim == 5) * 4 / self.aspect**2
        for k in range(self.iterations):
            previous, dual = (
                dual,
                gradient(result, self.aspect).div_(squared_norm * threshold).add_(ahead),
            )
            dual = dual / _squared_length(dual).clamp_min_(1).sqrt_()
            ahead = dual.lerp(previous, -k / (k + 3))
            last, result = result, x.addcmul(threshold, divergence(ahead, self.aspect))
            if ((result - last) / threshold).square().mean() < self.tolerance**2:
                break
        return x.addcmul(threshold, divergence(dual, self.aspect))

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        return super().__call__(x, sigma * x.shape[1] ** 0.5)


def gradient(x: Tensor, aspect: float = 1.0) -> Tensor:
    """Forward differences along each axis, stacked first, and zero at the far edges.

    Those between the planes of a volume are over the voxel's ``aspect``.
    """
    field = x.new_zeros(x.ndim - 2, *x.shape)
    for axis in range(2, x.ndim):
        field[axis - 2].narrow(axis, 0, x.shape[axis] - 1).copy_(x.diff(dim=axis))
    if x.ndim == 5:
        field[0] /= aspect
    return field


def divergence(field: Tensor, aspect: float = 1.0) -> Tensor:
    """Minus the transpose of `gradient`, for fields that are zero at the far edges."""
    total = torch.zeros_like(field[0])
    for axis, part in enumerate(field, 2):
        weight, n = 1 / aspect if len(field) == 3 and axis == 2 else 1, part.shape[axis]
        total.add_(part, alpha=weight)
        total.narrow(axis, 1, n - 1).sub_(part.narrow(axis, 0, n - 1), alpha=weight)
    return total


def _squared_length(field: Tensor) -> Tensor:
    return field.square().sum(0).sum(1, keepdim=True)
