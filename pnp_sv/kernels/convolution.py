"""A network's convolution with its activation and its skip, by the fastest route there is."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.kernels import winograd
from pnp_sv.kernels.compiler import KernelError, first_use_check, serves, trial_values
from pnp_sv.kernels.winograd import Layer


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    slope: float = 1.0,
    onto: Tensor | None = None,
) -> Tensor:
    """``onto`` + ``weight`` ⋆ leaky_relu(x, ``slope``) + ``bias``, for 3 taps along each axis.

    x is an image or a volume, with zeros around it. Where no gradient is needed, ``onto`` may be
    overwritten, so it must not be x.
    """
    given = [part for part in (x, weight, bias, onto) if part is not None]
    if not (serves(*given) and _convolutions_work(x.ndim - 2)):
        return _by_torch(x, weight, bias, onto, slope)
    if len(weight) % 16 or weight.shape[1] % 16:
        wide = _whole_vectors(_whole_vectors(weight, 0), 1)
        offset = None if bias is None else _whole_vectors(bias, 0)
        result = convolve(_whole_vectors(x, 1), wide, offset, slope=slope)[:, : len(weight)]
        return result if onto is None else result + onto
    try:
        if torch.is_grad_enabled() and any(part.requires_grad for part in given):
            return _Fused.apply(x, weight, bias, onto, slope)
        return _fused(x, weight, bias, slope, onto, "add", in_place=True)
    except KernelError:
        return _by_torch(x, weight, bias, onto, slope)


@first_use_check
def _convolutions_work(axes: int) -> Iterator[tuple[Tensor, Tensor]]:
    x, onto = trial_values(2, 1, 16, *(3, 9, 7)[-axes:])
    weight, bias = trial_values(16, 16, *(3,) * axes), trial_values(16)
    yield _fused(x, weight, bias, 0.1, onto, "add"), _by_torch(x, weight, bias, onto, 0.1)


@first_use_check
def _gradients_work(axes: int) -> Iterator[tuple[Tensor, Tensor]]:
    x, gradient = trial_values(2, 1, 16, *(3, 9, 7)[-axes:])
    weight = trial_values(16, 16, *(3,) * axes)
    given = x, weight, gradient, 0.1
    yield from zip(_gradients(*given, (True, True)), _gradients_by_torch(*given), strict=True)


class Conv(nn.Conv2d):
    """A 3×3 convolution that keeps an image's size."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias)


def as_kernels_read(weight: Tensor) -> Tensor:
    """A 3×3 weight in the order in memory that spares `convolve` a copy. Any other as it is."""
    if weight.shape[2:] != (3, 3):
        return weight
    return weight.permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1)


def _by_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, onto: Tensor | None, slope: float
) -> Tensor:
    x = x if slope == 1 else F.leaky_relu(x, slope)
    result = (F.conv2d if x.ndim == 4 else F.conv3d)(x, weight, bias, padding=1)
    return result if onto is None else result + onto


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, onto: Any, slope: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.slope = slope
        return _fused(x, weight, bias, slope, onto, "add")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        given, found = (x, weight, gradient, ctx.slope), None
        # A gradient that is to be differentiated in its turn is left to torch.
        if not torch.is_grad_enabled() and serves(gradient) and _gradients_work(x.ndim - 2):
            with suppress(KernelError):
                found = _gradients(*given, needs)
        of_x, of_weight = found or _gradients_by_torch(*given)
        of_bias = gradient.sum([0, *range(2, x.ndim)]) if needs[2] else None
        return of_x, of_weight, of_bias, gradient if needs[3] else None, None


def _gradients(
    x: Tensor, weight: Tensor, gradient: Tensor, slope: float, needs: tuple[bool, ...]
) -> tuple[Any, Any]:
    """Those of x and of the weight, where they are needed."""
    turned, signs = weight.transpose(0, 1).flip(list(range(2, x.ndim))), None if slope == 1 else x
    of_x = _fused(gradient, turned, None, 1.0, signs, slope) if needs[0] else None
    return of_x, _weight_gradient(x, gradient, slope) if needs[1] else None


def _gradients_by_torch(x: Tensor, weight: Tensor, gradient: Tensor, slope: float) -> Any:
    _, back = torch.func.vjp(lambda x, w: _by_torch(x, w, None, None, slope), x, weight)[:2]
    return back(gradient)


def _fused(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slope: float,
    other: Tensor | None,
    finish: str | float,
    in_place: bool = False,
) -> Tensor:
    layer, shape = _layer(x, len(weight), slope), (len(x), len(weight), *x.shape[2:])
    if weight.shape[1:] != (x.shape[1], *(3,) * (x.ndim - 2)) or not (
        (other is None or other.shape == shape) and (bias is None or bias.shape == shape[1:2])
    ):
        raise ValueError(f"got features of {tuple(x.shape)} for a kernel of {tuple(weight.shape)}")
    plain = weight.reshape(*weight.shape[:2], -1, 3, 3).permute(3, 4, 2, 1, 0).contiguous()
    transformed = x.new_empty(36, layer.size)
    winograd.transform_weights(plain, transformed, layer=layer._replace(slope=1.0), back=False)

    other, zeros = None if other is None else _packed(other), _zeros(x, layer)
    out = other if in_place and other is not None else _empty(x, shape)
    winograd.convolve(
        _packed(x),
        transformed,
        zeros if bias is None else bias.contiguous(),
        other,
        out,
        zeros,
        x.new_empty(torch.get_num_threads(), layer.scratch),
        4 * torch.get_num_threads(),  # Long runs of tiles, yet enough to share out evenly.
        *_grid(x),
        layer=layer,
        finish=None if other is None else finish,
    )
    return out


def _weight_gradient(x: Tensor, gradient: Tensor, slope: float) -> Tensor:
    layer, shares = _layer(x, gradient.shape[1], slope), torch.get_num_threads()
    sums = x.new_zeros(shares, 36, layer.size)
    scratch, features = x.new_empty(shares, layer.gradient_scratch), map(_packed, (x, gradient))
    winograd.weight_gradient(
        *features, sums, _zeros(x, layer), scratch, shares, *_grid(x), layer=layer
    )
    plain = x.new_empty(3, 3, layer.taps, layer.inputs, layer.outputs)
    total = sums.sum(0) if shares > 1 else sums
    winograd.transform_weights(plain, total, layer=layer._replace(slope=1.0), back=True)
    return plain.permute(4, 3, 2, 0, 1) if x.ndim == 5 else plain[:, :, 0].permute(3, 2, 0, 1)


def _whole_vectors(tensor: Tensor, axis: int) -> Tensor:
    """With zeros along an axis of channels, up to a multiple of 16."""
    spare = -tensor.shape[axis] % 16
    return F.pad(tensor.movedim(axis, -1), (0, spare)).movedim(-1, axis) if spare else tensor


def _layer(x: Tensor, outputs: int, slope: float) -> Layer:
    return Layer(x.shape[1], outputs, 3 if x.ndim == 5 else 1, float(slope))


def _grid(x: Tensor) -> tuple[int, ...]:
    depth = x.shape[2] if x.ndim == 5 else 1
    return len(x) * depth, depth, *x.shape[-2:]


def _zeros(x: Tensor, layer: Layer) -> Tensor:
    return x.new_zeros(max(layer.inputs, layer.outputs))


def _empty(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _packed(x: Tensor) -> Tensor:
    """With each pixel's channels side by side in memory."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)
