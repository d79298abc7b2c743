"""What lets one piece of code run on plain numbers, and on tensors that carry gradients."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

#: A float or, where it depends on something that wants gradients, a tensor of no axes.
Scalar: TypeAlias = Any


def wants_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def scalar(value: Any) -> Scalar:
    return value if wants_gradient(value) else float(without_gradient(value))


def without_gradient(value: Any) -> Any:
    """A setting, or a list of them, without gradients."""
    if isinstance(value, list):
        return list(map(without_gradient, value))
    return value.item() if isinstance(value, Tensor) else value


def gradient_carrier(tensor: Tensor) -> Tensor:
    """Zero, with the gradient of ``tensor``. Added to a value from NumPy, it lends it that."""
    return tensor - tensor.detach()


def overwritable(tensor: Tensor) -> Tensor:
    """``tensor`` to overwrite: a copy, if a backward pass may need it."""
    return tensor.clone() if tensor.requires_grad else tensor


def piecewise_linear(x: Scalar, knots: Sequence[float], values: Sequence[float]) -> Scalar:
    """As ``numpy.interp``."""
    pieces = zip(pairwise(knots), np.diff(values).tolist(), strict=True)
    return values[0] + sum(rise * min(max((x - a) / (b - a), 0), 1) for (a, b), rise in pieces)


def recomputed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call ``function``, and keep only its arguments: a backward pass calls it again."""
    if any(map(wants_gradient, arguments)):
        return checkpoint(function, *arguments, use_reentrant=False)
    return function(*arguments)


def refuse_gradient(x: Tensor) -> None:
    """For a prior that would pass on no gradient, or only a part of it."""
    if wants_gradient(x):
        raise ValueError(
            "the prior passes no gradient; use a network, tv or a function in torch, or else "
            "solve under torch.no_grad()"
        )


def self_adjoint(symmetric: Callable[[np.ndarray], np.ndarray], image: Any) -> Any:
    """A NumPy filter that is its own transpose, for an array or a tensor."""
    return _Symmetric.apply(image, symmetric) if isinstance(image, Tensor) else symmetric(image)


class _Symmetric(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, symmetric: Callable[[np.ndarray], np.ndarray]) -> Tensor:
        ctx.symmetric = symmetric
        return torch.from_numpy(symmetric(x.detach().cpu().double().numpy())).to(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return self_adjoint(ctx.symmetric, gradient), None
