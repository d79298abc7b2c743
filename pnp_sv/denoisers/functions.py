"""Makes a `Prior` of a user's own ``denoise(x, sigma)`` function."""

import warnings
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from pnp_sv.denoisers.prior import Denoiser, Prior

_INSIDE_USER_FUNCTION: ContextVar[bool] = ContextVar("inside a user's function", default=False)


@dataclass(frozen=True)
class FunctionPrior(Prior):
    """Calls any ``denoise(x, sigma)``, and checks what it returns."""

    denoise: Denoiser

    def __call__(self, x: Tensor, sigma: float) -> Tensor:
        token = _INSIDE_USER_FUNCTION.set(True)
        try:
            result = self.denoise(x.clone(), sigma)  # The function may overwrite its argument.
        finally:
            _INSIDE_USER_FUNCTION.reset(token)
        if not isinstance(result, Tensor) or result.shape != x.shape:
            raise ValueError(
                f"the denoiser returned {type(result).__name__} of shape "
                f"{tuple(getattr(result, 'shape', ()))}; it must be a tensor of {tuple(x.shape)}"
            )
        return result.to(x)


class Volumetric(FunctionPrior):
    """Marks a ``denoise(x, sigma)`` as one that takes whole ``(1, C, D, H, W)`` volumes."""

    def for_volumes(self, aspect: float) -> Prior:
        return self


def as_prior(denoiser: Denoiser) -> Prior:
    """The ``denoiser`` itself if it is a `Prior`, and otherwise a `FunctionPrior` around it."""
    if isinstance(denoiser, Prior):
        return denoiser
    # A prior under `torch.compile` is unwrapped, since it has compiled kernels of its own.
    uncompiled = getattr(denoiser, "_orig_mod", None)
    return uncompiled if isinstance(uncompiled, Prior) else FunctionPrior(denoiser)


def warn_if_wrapped() -> None:
    """Warn if a prior that needs a `Guide` runs inside a user's function, which cannot pass one."""
    if not torch.compiler.is_compiling() and _INSIDE_USER_FUNCTION.get():
        warnings.warn(
            "the default prior is wrapped in a function, so the solver cannot guide it and the "
            "result is poorer; give the prior itself as the denoiser",
            stacklevel=1,
        )
