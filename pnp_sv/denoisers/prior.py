"""What a solver may ask of any prior."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

Denoiser = Callable[[Tensor, float], Tensor]


class Prior:
    """A denoiser that says what else it can do. The defaults suit a plain function."""

    #: Whether it was trained inside DPIR, and so needs fewer iterations.
    unrolled = False
    #: Whether it is the proximal map of a convex penalty, and so has `penalty` and `prox`.
    convex = False
    #: The weight of that penalty in deblurring, relative to that of total variation.
    weight = 1.0

    def __call__(self, x: Tensor, sigma: float) -> Tensor:
        raise NotImplementedError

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


def as_prior(denoiser: Denoiser) -> Prior:
    return denoiser if isinstance(denoiser, Prior) else Function(denoiser)
