"""What a solver may ask of any prior."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Denoiser = Callable[[Tensor, float], Tensor]


class Guide(NamedTuple):
    """What splitting knows beyond x and σ.

    Attributes:
        change: What the data step has just added to x. Its shape tells of the local blur.
        beyond: 1 where x lies outside the sensor's frame, else 0. It has the shape of x.
        noise: The standard deviation of the measurement's noise.
    """

    change: Tensor
    beyond: Tensor
    noise: float
    iteration: int
    last: bool


class Prior:
    """A denoiser that says what else it can do. The defaults suit a plain function."""

    #: Whether it was trained inside DPIR, and so needs fewer iterations.
    unrolled = False
    #: Whether it takes a `Guide` as ``guide=``, and then varies its view by itself.
    guidable = False
    #: Whether it is the proximal map of a convex penalty, and so has `penalty` and `prox`.
    convex = False
    #: The weight of that penalty in deblurring, relative to that of total variation.
    weight = 1.0
    #: The λ of splitting that suits it, if that is not the usual one.
    trade_off: float | None = None

    def __call__(self, x: Tensor, sigma: float) -> Tensor:
        raise NotImplementedError

    def for_volumes(self, aspect: float) -> "Prior":
        """The prior for ``(B, C, D, H, W)``, whose voxels are ``aspect`` times as deep as wide.

        By default this one sees each plane in turn.
        """
        return PlaneByPlane(self)

    def penalty(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Function(Prior):
    """Any ``denoise(x, sigma)``. It gets a copy of x, since it may work in place."""

    denoise: Denoiser

    def __call__(self, x: Tensor, sigma: float) -> Tensor:
        result = self.denoise(x.clone(), sigma)
        if not isinstance(result, Tensor) or result.shape != x.shape:
            raise ValueError(
                f"the denoiser returned {type(result).__name__} of shape "
                f"{tuple(getattr(result, 'shape', ()))}; it must be a tensor of {tuple(x.shape)}"
            )
        return result.to(x)


@dataclass(frozen=True)
class PlaneByPlane(Prior):
    """A 2-D prior, applied to each plane of a volume."""

    prior: Prior

    def __post_init__(self) -> None:
        vars(self).update(convex=self.prior.convex, weight=self.prior.weight)

    def __call__(self, x: Tensor, sigma: float) -> Tensor:
        return torch.stack([self.prior(plane, sigma) for plane in x.unbind(2)], 2)

    def penalty(self, x: Tensor) -> Tensor:
        return torch.stack([self.prior.penalty(plane) for plane in x.unbind(2)]).sum()

    def prox(self, x: Tensor, threshold: Tensor | float) -> Tensor:
        return torch.stack([self.prior.prox(plane, threshold) for plane in x.unbind(2)], 2)


class Volumetric(Function):
    """Marks a ``denoise(x, sigma)`` as one that takes whole ``(1, C, D, H, W)`` volumes."""

    def for_volumes(self, aspect: float) -> Prior:
        return self


def as_prior(denoiser: Denoiser) -> Prior:
    return denoiser if isinstance(denoiser, Prior) else Function(denoiser)
