"""Makes a `Prior` of a user's own ``denoise(x, sigma)`` function."""

import warnings
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from pnp_sv.denoisers.prior import Denoiser, Guide, Prior

# While a user's function runs, this holds the image that it was given and the solver's guide.
_CURRENT_CALL: ContextVar[tuple[Tensor, Guide | None] | None] = ContextVar("call", default=None)


@dataclass(frozen=True)
class FunctionPrior(Prior):
    """Calls any ``denoise(x, sigma)``, and checks what it returns.

    The function takes no `Guide`, but one of our networks that it calls gets it by `outer_guide`.
    """

    guidable = True

    denoise: Denoiser

    def __call__(self, x: Tensor, sigma: float, guide: Guide | None = None) -> Tensor:
        token = _CURRENT_CALL.set((x, guide))
        try:
            result = self.denoise(x.clone(), sigma)  # The function may overwrite its argument.
        finally:
            _CURRENT_CALL.reset(token)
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
    # `torch.compile(prior)` returns a wrapper that holds the original in ``_orig_mod``. We run the
    # original, since the wrapper is not a `Prior`, so solvers would take it for a plain function,
    # and since compiling turns off the fast CPU convolutions of `pnp_sv.kernels`.
    uncompiled = getattr(denoiser, "_orig_mod", None)
    return uncompiled if isinstance(uncompiled, Prior) else FunctionPrior(denoiser)


def outer_guide(x: Tensor, prior: Prior) -> Guide | None:
    """Return the solver's guide for x, if a user's function is passing x on to this ``prior``.

    The solver learns of the prior in return. A guide describes one image pixel by pixel, so it does
    not hold once the function has changed x.
    """
    call = None if torch.compiler.is_compiling() else _CURRENT_CALL.get()
    if call is None:
        return None
    image, guide = call
    if guide is None:
        return None
    if prior.guidable and not torch.equal(x.to(image), image):
        warnings.warn(
            "a function changes the image before the default prior sees it, so the solver cannot "
            "guide that prior and the result is poorer; change the image afterwards, or use 'unet'",
            stacklevel=1,
        )
        return None
    if guide.wrapped_priors is not None:
        guide.wrapped_priors.append(prior)
    return guide if prior.guidable else None
