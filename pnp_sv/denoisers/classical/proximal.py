"""Convex priors. Each is a denoiser, and also gives FISTA its penalty and exact proximal map."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from operator import add
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.devices import tensor_like
from pnp_sv.denoisers.images import noise_levels
from pnp_sv.denoisers.prior import Prior
from pnp_sv.kernels.pointwise import pointwise


class ProximalPrior(Prior, ABC):
    """A convex penalty g, with its proximal map prox(x, t) = argmin ½ ‖u − x‖² + t · g(u)."""

    #: As a denoiser, the prior uses this threshold t, in units of σ.
    threshold = 1.0
    convex = True

    @abstractmethod
    def penalty(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor: ...

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        return self.prox(x, self.threshold * noise_levels(x, sigma, (2, 3)))


class L1(ProximalPrior):
    """The penalty Σ |x|, which suits a few bright pixels on a dark background."""

    def penalty(self, x: Tensor) -> Tensor:
        return x.abs().sum()

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        return x.sign() * (x.abs() - threshold).clamp_min(0)


class NonNegative(ProximalPrior):
    """The constraint x ≥ 0, with no other penalty."""

    def penalty(self, x: Tensor) -> Tensor:
        return x.new_zeros(())

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        return x.clamp_min(0)


@dataclass(frozen=True, kw_only=True)
class TotalVariation(ProximalPrior):
    """The penalty Σ |∇x|, whose norm also runs over the channels, so that they share their edges.

    The proximal map is the fast gradient projection of Beck and Teboulle, "Fast Gradient-Based
    Algorithms for Constrained Total Variation Image Denoising and Deblurring Problems". Unlike
    deepinv's, it keeps nothing between calls. It stops once the rms change of an iteration is under
    ``tolerance`` times the threshold.

    In a volume, differences along Z are divided by the ``aspect``, a voxel's depth over its width.
    """

    threshold = 0.8  # This is a heuristic.

    iterations: int = 50
    tolerance: float = 0.02
    aspect: float = 1.0

    def for_volumes(self, aspect: float) -> Self:
        return replace(self, aspect=aspect)

    def penalty(self, x: Tensor) -> Tensor:
        axes = range(2, x.ndim)
        padded = F.pad(x, (0, 1) * len(axes), "replicate")
        differences: list[Tensor | float] = []
        for plane, axis in product(padded.split(1, 1), axes):
            shifts = [int(other == axis) for other in axes]
            ahead = (slice(n, n + side) for n, side in zip(shifts, x.shape[2:], strict=True))
            spacing = self.aspect if x.ndim - axis == 3 else 1
            differences += plane[..., *ahead], plane[..., *map(slice, x.shape[2:])], 1 / spacing
        return _summed_norms(*differences)

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        threshold = tensor_like(threshold, x).clamp_min(1e-12)
        # This bounds ‖∇‖². Each axis adds 4 over its squared spacing.
        lipschitz = 8 + 4 / self.aspect**2 if x.ndim == 5 else 8
        dual = extrapolated = x.new_zeros(x.ndim - 2, *x.shape)
        estimate = x
        for k in range(self.iterations):
            previous_dual, previous_estimate = dual, estimate
            dual = gradient(estimate, self.aspect).div_(lipschitz * threshold).add_(extrapolated)
            dual = dual / _squared_norm(dual).clamp_min_(1).sqrt_()  # Project onto the unit ball.
            extrapolated = dual.lerp(previous_dual, -k / (k + 3))
            estimate = x.addcmul(threshold, divergence(extrapolated, self.aspect))
            if ((estimate - previous_estimate) / threshold).square().mean() < self.tolerance**2:
                break
        return x.addcmul(threshold, divergence(dual, self.aspect))

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        # The norm of the noise's gradient grows as the square root of the number of channels.
        return super().__call__(x, sigma * x.shape[1] ** 0.5)


def gradient(x: Tensor, aspect: float = 1.0) -> Tensor:
    """The ``(axes, *x.shape)`` forward differences of x, which are zero at the far edges.

    Differences between the planes of a volume are divided by the voxel's ``aspect``.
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
    for axis, component in enumerate(field, 2):
        is_axial = len(field) == 3 and axis == 2
        weight = 1 / aspect if is_axial else 1
        inner = component.shape[axis] - 1
        total.add_(component, alpha=weight)
        total.narrow(axis, 1, inner).sub_(component.narrow(axis, 0, inner), alpha=weight)
    return total


def _squared_norm(field: Tensor) -> Tensor:
    """The sum of squares of a `gradient` over its axes and its channels, as ``(B, 1, *space)``."""
    first, *others = (part for component in field for part in component.split(1, 1))
    total = first.square()
    for part in others:
        total.addcmul_(part, part)
    return total


@pointwise
def _summed_norms(*differences: Tensor) -> Tensor:
    """Sum the length of a vector over all pixels. Each (a, b, w) gives it a component w (a − b)."""
    triples = zip(differences[::3], differences[1::3], differences[2::3], strict=True)
    return reduce(add, [((a - b) * weight).square() for a, b, weight in triples]).sqrt().sum()
