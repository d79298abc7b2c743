"""What a solver may ask of any prior."""

import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

Denoiser = Callable[[Tensor, float], Tensor]

_IN_A_FUNCTION: ContextVar[bool] = ContextVar("in a function", default=False)


class Guide(NamedTuple):
    """What splitting knows beyond x and σ.

    Attributes:
        change: What the data step has just added to x. Its shape tells of the local blur.
        margin_mask: 1 where x lies outside the sensor's frame, else 0. It has the shape of x.
        noise: The standard deviation of the measurement's noise.
    """

    change: Tensor
    margin_mask: Tensor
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
        token = _IN_A_FUNCTION.set(True)
        try:
            result = self.denoise(x.clone(), sigma)
        finally:
            _IN_A_FUNCTION.reset(token)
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
    """One of ours under `torch.compile` is taken out again: it has compiled kernels of its own."""
    for candidate in denoiser, getattr(denoiser, "_orig_mod", None):
        if isinstance(candidate, Prior):
            return candidate
    return Function(denoiser)


def warn_if_wrapped() -> None:
    """For a prior that needs a `Guide`, which a solver cannot pass through a user's function."""
    if not torch.compiler.is_compiling() and _IN_A_FUNCTION.get():
        warnings.warn(
            "the default prior is wrapped in a function, so the solver cannot guide it and the "
            "result is poorer; give the prior itself as the denoiser",
            stacklevel=1,
        )
