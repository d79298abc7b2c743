"""A network's convolution, fused with its activation and its skip connection.

Winograd's kernels compute it and its gradients where they can, and torch does elsewhere.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.base.allocation import uninitialised
from pnp_sv.base.gradients import wants_gradient
from pnp_sv.kernels import winograd
from pnp_sv.kernels.compiler import KernelError, can_use_kernels, first_use_check, random_input
from pnp_sv.kernels.winograd import CHANNEL_MULTIPLE, COMPONENTS, LayerSpec

# Each thread takes up to this many tasks: long runs of tiles, yet enough to share out evenly. Each
# task reads all the weights, so a thread takes a further one only for so many pixels.
_TASKS_PER_THREAD, _PIXELS_PER_TASK = 8, 2048

# This holds each parameter's version and its transform.
_KEPT_WEIGHTS: ContextVar[dict[Tensor, tuple[int, Tensor]] | None] = ContextVar(
    "kept weights", default=None
)


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    slope: float = 1.0,
    onto: Tensor | None = None,
) -> Tensor:
    """Compute ``onto`` + ``weight`` ⋆ leaky_relu(x, ``slope``) + ``bias``.

    x is a batch of images or of volumes, and is padded with zeros. The weight has 3 taps along each
    axis. Where no gradient is needed, ``onto`` may be overwritten, so it must not be x.
    """
    tensors = [tensor for tensor in (x, weight, bias, onto) if tensor is not None]
    if not (can_use_kernels(*tensors) and _convolutions_work(x.ndim - 2)):
        return _by_torch(x, weight, bias, onto, slope)
    outputs, inputs = weight.shape[:2]
    if outputs % CHANNEL_MULTIPLE or inputs % CHANNEL_MULTIPLE:
        weight = _pad_channels(_pad_channels(weight, 0), 1)
        bias = None if bias is None else _pad_channels(bias, 0)
        result = convolve(_pad_channels(x, 1), weight, bias, slope=slope)[:, :outputs]
        return result if onto is None else result + onto
    try:
        if any(map(wants_gradient, tensors)):
            return _FusedConvolution.apply(x, weight, bias, onto, slope)
        return _by_kernel(x, weight, bias, slope, onto, "add", in_place=True)
    except KernelError:
        return _by_torch(x, weight, bias, onto, slope)


@contextmanager
def keeping_weights() -> Iterator[None]:
    """Within this block, transform each parameter for the kernels again only if it has changed.

    On a small image, that transform takes as long as the convolution.
    """
    token = _KEPT_WEIGHTS.set({})
    try:
        yield
    finally:
        _KEPT_WEIGHTS.reset(token)


def upsample_onto(x: Tensor, weight: Tensor, onto: Tensor) -> Tensor:
    """Add to ``onto`` the transposed convolution of images by a 2×2 ``weight`` of stride 2.

    Where no gradient is needed, ``onto`` may be overwritten.
    """
    if not can_use_kernels(x, weight, onto) or any(map(wants_gradient, (x, weight, onto))):
        return F.conv_transpose2d(x, weight, stride=2).add_(onto)
    # Each row of x gives two rows of the result, by one matrix product for each.
    onto, rows = _channels_last(onto), x.movedim(1, -1).flatten(0, 1)
    row_pairs = onto.movedim(1, -1).view(len(rows), 2, rows.shape[1], -1)
    for target, matrix in zip(row_pairs.unbind(1), weight.permute(2, 0, 3, 1), strict=True):
        target.baddbmm_(rows, matrix.flatten(1).expand(len(rows), -1, -1))
    return onto


class Conv(nn.Conv2d):
    """A 3×3 convolution that keeps an image's size, and runs through `convolve`."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.weight, self.bias)


def in_kernel_layout(weight: Tensor) -> Tensor:
    """Reorder a 3×3 weight in memory so that `convolve` need not copy it. Others stay the same."""
    if weight.shape[2:] != (3, 3):
        return weight
    return weight.permute(2, 3, 1, 0).contiguous().permute(3, 2, 0, 1)


@first_use_check
def _convolutions_work(axes: int) -> Iterator[tuple[Tensor, Tensor]]:
    x, onto = random_input(2, 1, 16, *(3, 9, 7)[-axes:])
    weight, bias = random_input(16, 16, *(3,) * axes), random_input(16)
    yield _by_kernel(x, weight, bias, 0.1, onto, "add"), _by_torch(x, weight, bias, onto, 0.1)


@first_use_check
def _gradients_work(axes: int) -> Iterator[tuple[Tensor, Tensor]]:
    x, gradient = random_input(2, 1, 16, *(3, 9, 7)[-axes:])
    weight = random_input(16, 16, *(3,) * axes)
    by_kernel = _gradients_by_kernel(x, weight, gradient, 0.1, needs=(True, True))
    yield from zip(by_kernel, _gradients_by_torch(x, weight, gradient, 0.1), strict=True)


class _FusedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, onto: Any, slope: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.slope = slope
        return _by_kernel(x, weight, bias, slope, onto, "add")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, needs_onto, _ = ctx.needs_input_grad
        gradients = None
        # A gradient that is to be differentiated in its turn is left to torch.
        first_order = not torch.is_grad_enabled()
        if first_order and can_use_kernels(gradient) and _gradients_work(x.ndim - 2):
            with suppress(KernelError):
                needs = needs_x, needs_weight
                gradients = _gradients_by_kernel(x, weight, gradient, ctx.slope, needs)
        of_x, of_weight = gradients or _gradients_by_torch(x, weight, gradient, ctx.slope)
        of_bias = gradient.sum([0, *range(2, x.ndim)]) if needs_bias else None
        of_onto = gradient if needs_onto else None
        return of_x, of_weight, of_bias, of_onto, None


def _by_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, onto: Tensor | None, slope: float
) -> Tensor:
    x = x if slope == 1 else F.leaky_relu(x, slope)
    result = (F.conv2d if x.ndim == 4 else F.conv3d)(x, weight, bias, padding=1)
    return result if onto is None else result + onto


def _gradients_by_torch(x: Tensor, weight: Tensor, gradient: Tensor, slope: float) -> Any:
    """The gradients of x and of the weight."""
    pullback = torch.func.vjp(lambda x, w: _by_torch(x, w, None, None, slope), x, weight)[1]
    return pullback(gradient)


def _by_kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slope: float,
    operand: Tensor | None,
    epilogue: str | float,
    in_place: bool = False,
) -> Tensor:
    """Run `winograd.convolve`. With ``in_place``, the result may overwrite the ``operand``."""
    shape = len(x), len(weight), *x.shape[2:]
    # A kernel checks no bounds, so a wrong shape must not reach it.
    weight_fits = weight.shape[1:] == (x.shape[1], *(3,) * (x.ndim - 2))
    bias_fits = bias is None or bias.shape == (len(weight),)
    operand_fits = operand is None or operand.shape == shape
    if not (weight_fits and bias_fits and operand_fits):
        raise ValueError(f"got features of {tuple(x.shape)} for a kernel of {tuple(weight.shape)}")

    layer = _layer_spec(x, len(weight), slope)
    operand = None if operand is None else _channels_last(operand)
    out = operand if in_place and operand is not None else _empty_channels_last(shape, x)
    zeros, threads = _zero_pixel(x, layer), torch.get_num_threads()
    pixels = x.numel() // x.shape[1]
    tasks_per_thread = min(1 + pixels // (threads * _PIXELS_PER_TASK), _TASKS_PER_THREAD)
    winograd.convolve(
        _channels_last(x),
        _transformed(weight, layer),
        zeros if bias is None else bias.contiguous(),
        operand,
        out,
        zeros,
        x.new_empty(threads, layer.scratch_size),
        threads * tasks_per_thread,
        *_grid_sizes(x),
        layer=layer,
        epilogue=None if operand is None else epilogue,
    )
    return out


def _gradients_by_kernel(
    x: Tensor, weight: Tensor, gradient: Tensor, slope: float, needs: tuple[bool, bool]
) -> tuple[Any, Any]:
    """The gradients of x and of the weight, each None unless ``needs`` asks for it."""
    of_x = of_weight = None
    if needs[0]:
        adjoint_weight = weight.transpose(0, 1).flip(list(range(2, x.ndim)))
        # The epilogue multiplies by the activation's derivative, which depends on the sign of x.
        signs = None if slope == 1 else x
        of_x = _by_kernel(gradient, adjoint_weight, None, 1.0, operand=signs, epilogue=slope)
    if needs[1]:
        of_weight = _weight_gradient(x, gradient, slope)
    return of_x, of_weight


def _weight_gradient(x: Tensor, gradient: Tensor, slope: float) -> Tensor:
    layer, threads = _layer_spec(x, gradient.shape[1], slope), torch.get_num_threads()
    partial_sums = x.new_zeros(threads, COMPONENTS, layer.matrix_size)
    winograd.weight_gradient(
        _channels_last(x),
        _channels_last(gradient),
        partial_sums,
        _zero_pixel(x, layer),
        x.new_empty(threads, layer.gradient_scratch_size),
        threads,
        *_grid_sizes(x),
        layer=layer,
    )
    transformed = partial_sums.sum(0) if threads > 1 else partial_sums
    taps_first = x.new_empty(3, 3, layer.depth_taps, layer.inputs, layer.outputs)
    _transform_weights(taps_first, transformed, layer, adjoint=True)
    if x.ndim == 5:
        return taps_first.permute(4, 3, 2, 0, 1)
    return taps_first[:, :, 0].permute(3, 2, 0, 1)


def _transformed(weight: Tensor, layer: LayerSpec) -> Tensor:
    kept = _KEPT_WEIGHTS.get()
    # Any tensor but a parameter is made anew for each call, and an inference tensor has no version.
    if kept is None or not isinstance(weight, nn.Parameter) or weight.is_inference():
        return _transformed_anew(weight, layer)
    if weight not in kept or kept[weight][0] != weight._version:
        kept[weight] = weight._version, _transformed_anew(weight, layer)
    return kept[weight][1]


def _transformed_anew(weight: Tensor, layer: LayerSpec) -> Tensor:
    taps_first = weight.reshape(*weight.shape[:2], -1, 3, 3).permute(3, 4, 2, 1, 0).contiguous()
    transformed = weight.new_empty(COMPONENTS, layer.matrix_size)
    _transform_weights(taps_first, transformed, layer, adjoint=False)
    return transformed


def _transform_weights(
    weights: Tensor, transformed: Tensor, layer: LayerSpec, *, adjoint: bool
) -> None:
    # The transform does not depend on the slope, so one compiled kernel does for all slopes.
    layer = layer._replace(slope=1.0)
    winograd.transform_weights(weights, transformed, layer=layer, adjoint=adjoint)


def _pad_channels(tensor: Tensor, axis: int) -> Tensor:
    """Pad an axis of channels with zeros, up to the multiple that the kernels need."""
    missing = -tensor.shape[axis] % CHANNEL_MULTIPLE
    return F.pad(tensor.movedim(axis, -1), (0, missing)).movedim(-1, axis) if missing else tensor


def _layer_spec(x: Tensor, outputs: int, slope: float) -> LayerSpec:
    return LayerSpec(x.shape[1], outputs, depth_taps=3 if x.ndim == 5 else 1, slope=float(slope))


def _grid_sizes(x: Tensor) -> tuple[int, ...]:
    """The planes in the whole batch, and the depth, height and width of one item."""
    depth = x.shape[2] if x.ndim == 5 else 1
    return len(x) * depth, depth, *x.shape[-2:]


def _zero_pixel(x: Tensor, layer: LayerSpec) -> Tensor:
    """The channels that a kernel reads in place of a pixel in the padding."""
    return x.new_zeros(max(layer.inputs, layer.outputs))


def _channels_last(x: Tensor) -> Tensor:
    """The same tensor with each pixel's channels side by side in memory."""
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def _empty_channels_last(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """An uninitialised ``(B, C, *space)`` tensor, with its channels last in memory."""
    return uninitialised((shape[0], *shape[2:], shape[1]), like).movedim(-1, 1).detach()
