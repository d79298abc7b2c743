"""Helpers that let the same code run on plain numbers and on tensors that carry gradients."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

#: A float, or a 0-dimensional tensor if the number depends on something that needs gradients.
Scalar: TypeAlias = Any
ArrayMap: TypeAlias = Callable[[np.ndarray], np.ndarray]


def wants_gradient(value: Any) -> bool:
    """Whether ``value`` is a tensor whose operations autograd is recording."""
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def as_scalar(value: Any) -> Scalar:
    """Convert ``value`` to a float, unless that would lose a gradient."""
    return value if wants_gradient(value) else float(without_gradient(value))


def without_gradient(value: Any) -> Any:
    """Convert a one-element tensor, or each one in a list, to a number. Other values pass."""
    if isinstance(value, list):
        return [without_gradient(entry) for entry in value]
    return value.item() if isinstance(value, Tensor) else value


def gradient_carrier(tensor: Tensor) -> Tensor:
    """Return zeros that have the gradient of ``tensor``.

    Adding them to a value that was computed in NumPy gives it that gradient, and leaves the value
    unchanged.
    """
    return tensor - tensor.detach()


def safe_to_overwrite(tensor: Tensor) -> Tensor:
    """Return ``tensor`` for an in-place operation, or a copy if a backward pass may need it."""
    return tensor.clone() if tensor.requires_grad else tensor


def larger(first: Scalar, second: Scalar) -> Scalar:
    """Return the maximum of two numbers, or that of each entry if either is a tensor."""
    if isinstance(first, Tensor):
        return first.clamp_min(second)
    return second.clamp_min(first) if isinstance(second, Tensor) else max(first, second)


def piecewise_linear(x: Scalar, knots: Sequence[float], values: Sequence[float]) -> Scalar:
    """Interpolate ``values`` at ``x`` as ``numpy.interp`` does, but keep the gradient of ``x``."""

    def fraction_passed(start: float, end: float) -> Scalar:
        return 1 - larger(1 - larger((x - start) / (end - start), 0), 0)

    segments = zip(pairwise(knots), np.diff(values).tolist(), strict=True)
    return values[0] + sum(rise * fraction_passed(*ends) for ends, rise in segments)


def call_checkpointed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call ``function`` with gradient checkpointing, if any argument needs a gradient.

    Only the arguments are kept in memory, and the backward pass calls the function again.
    """
    if any(map(wants_gradient, arguments)):
        return checkpoint(function, *arguments, use_reentrant=False)
    return function(*arguments)


def refuse_gradient(x: Tensor) -> None:
    """Raise an error if ``x`` needs a gradient. A prior that is not differentiable calls this."""
    if wants_gradient(x):
        raise ValueError(
            "the prior passes no gradient; use a network, tv or a function in torch, or else "
            "solve under torch.no_grad()"
        )


def apply_linear(forward: ArrayMap, adjoint: ArrayMap, values: Any) -> Any:
    """Apply a linear NumPy function to an array, or to a tensor with its gradient."""
    if isinstance(values, Tensor):
        return _NumPyLinear.apply(values, forward, adjoint)
    return forward(values)


def apply_self_adjoint(numpy_filter: ArrayMap, image: Any) -> Any:
    """`apply_linear` for a filter that equals its transpose."""
    return apply_linear(numpy_filter, numpy_filter, image)


class _NumPyLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: ArrayMap, adjoint: ArrayMap) -> Tensor:
        ctx.transposed = adjoint, forward
        return torch.from_numpy(forward(x.detach().cpu().double().numpy())).to(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        adjoint, forward = ctx.transposed
        return apply_linear(adjoint, forward, gradient), None, None
