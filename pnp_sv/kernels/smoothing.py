"""Smoothing filters: a compiled kernel where that can run, and matrix products elsewhere."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from pnp_sv.base.allocation import uninitialised
from pnp_sv.base.filters import Image
from pnp_sv.kernels.compiler import (
    Floats,
    Integer,
    Integers,
    Kernel,
    KernelError,
    KernelThread,
    can_use_kernels,
    first_use_check,
    machine,
    random_input,
)
from pnp_sv.kernels.language import (
    Index,
    Pointer,
    Value,
    Variable,
    broadcast,
    lanes,
    loop,
    minimum,
)
from pnp_sv.kernels.pointwise import pointwise

# A Gaussian ends at this many standard deviations.
_TRUNCATION = 3
# Each matrix product filters this many lines.
_CPU_BLOCK, _GPU_BLOCK = 32, 512
# The kernel sums this many vectors at once, and a thread takes this many rows at a time.
_VECTORS, _ROWS_PER_TASK = 4, 32
# These are LLVM's names for the precisions that the kernel has.
_ELEMENTS = {torch.float32: "float", torch.float64: "double"}

#: The weights of a symmetric filter along one axis. Their number is odd, and their sum is 1.
Taps = tuple[float, ...]
_NO_FILTER = (1.0,)


def smooth(image: Image, width: float) -> Image:
    """Filter each channel of ``(C, *space)`` with a Gaussian whose σ is ``width`` pixels.

    The image is mirrored at its ends, and must be finite. A tensor keeps its device and gradient.
    """
    return _filtered(image, _gaussian(float(width)))


def box_mean(image: Image, radius: int) -> Image:
    """Average over ``radius`` pixels each way along each spatial axis, as `smooth` does."""
    side = 2 * radius + 1
    return _filtered(image, (1 / side,) * side)


def binomial_mean(padded: Tensor, spacing: int = 1) -> Tensor:
    """Filter the last two axes by (1, 2, 1) / 4, with taps ``spacing`` pixels apart.

    The result is smaller than ``padded`` by ``spacing`` pixels on each side.
    """
    for axis in (-2, -1):
        side = padded.shape[axis] - 2 * spacing
        padded = _mean_of_three(*(padded.narrow(axis, n * spacing, side) for n in range(3)))
    return padded


@pointwise
def _mean_of_three(before: Tensor, here: Tensor, after: Tensor) -> Tensor:
    return before.lerp(after, 0.5).lerp(here, 0.5)


def _filtered(image: Image, taps: Taps) -> Image:
    if isinstance(image, Tensor):
        return _Smooth.apply(image, taps)
    floats = np.require(image, np.result_type(image, np.float32), ["C_CONTIGUOUS", "WRITEABLE"])
    return _smooth(torch.from_numpy(floats), taps).numpy()


class _Smooth(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, taps: Taps) -> Tensor:
        ctx.taps = taps
        return _smooth(image.contiguous(), taps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _filtered(gradient, ctx.taps), None  # The filter equals its transpose.


def _smooth(image: Tensor, taps: Taps) -> Tensor:
    if len(taps) == 1:
        return image.clone()
    has_kernel = image.ndim > 2 and can_use_kernels(image, dtypes=_ELEMENTS)
    if has_kernel and _kernel_works(image.dtype) and image.shape[-1] >= _VECTORS * machine().lanes:
        with suppress(KernelError):
            return _by_kernel(image, taps)
    return _by_torch(image, taps)


@lru_cache(maxsize=64)
def _gaussian(width: float) -> Taps:
    radius = int(_TRUNCATION * width + 0.5)
    taps = np.exp(-((np.arange(-radius, radius + 1) / width) ** 2) / 2) if radius else np.ones(1)
    return tuple((taps / taps.sum()).tolist())


def _mirrored_indices(side: int, taps: Taps) -> np.ndarray:
    return np.pad(np.arange(side), len(taps) // 2, "symmetric")


def _by_torch(image: Tensor, taps: Taps) -> Tensor:
    """Multiply each block of lines by a small banded matrix, which is faster than a convolution."""
    radius, block = len(taps) // 2, _CPU_BLOCK if image.is_cpu else _GPU_BLOCK
    for axis in range(1, image.ndim):
        side, filtered = image.shape[axis], uninitialised(image.shape, image)
        lines = math.prod(image.shape[:axis]), side, math.prod(image.shape[axis + 1 :])
        source, target = image.view(lines), filtered.view(lines)
        for start in range(0, side, block):
            stop = min(start + block, side)
            low, high = max(start - radius, 0), min(stop + radius, side)
            place = high - low, start - low, stop - low
            rows = _matrix_rows(taps, *place, image.dtype, image.device)
            if axis == image.ndim - 1:
                torch.mm(source[:, low:high, 0], rows.T, out=target[:, start:stop, 0])
            elif len(source) == 1:
                torch.mm(rows, source[0, low:high], out=target[0, start:stop])
            else:
                target[:, start:stop] = rows.expand(len(source), -1, -1).bmm(source[:, low:high])
        image = filtered
    return image


@lru_cache(maxsize=256)
def _matrix_rows(
    taps: Taps, side: int, start: int, stop: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Some rows of the matrix that filters a line of ``side`` pixels, mirrored at its ends."""
    windows = sliding_window_view(_mirrored_indices(side, taps), len(taps))
    rows = np.zeros((stop - start, side))
    np.add.at(rows, (np.arange(stop - start)[:, None], windows[start:stop]), taps)
    with torch.inference_mode(False):
        return torch.from_numpy(rows).to(dtype).to(device)


def _by_kernel(image: Tensor, taps: Taps) -> Tensor:
    shape = image.shape
    for axis in range(1, image.ndim - 2):
        lines = image.view(-1, shape[axis], math.prod(shape[axis + 1 :]))
        image = _filter_planes(lines, taps, _NO_FILTER)
    return _filter_planes(image.view(-1, *shape[-2:]), taps, taps).view(shape).detach()


def _filter_planes(planes: Tensor, down: Taps, across: Taps) -> Tensor:
    count, rows, columns = planes.shape
    out = uninitialised(planes.shape, planes)
    lines = planes.new_empty(torch.get_num_threads(), columns + len(across) - 1)
    tables = *_axis_table(rows, down, planes.dtype), *_axis_table(columns, across, planes.dtype)
    _separable_filter(planes, out, lines, count, *tables, element=_ELEMENTS[planes.dtype])
    return out


@lru_cache(maxsize=64)
def _axis_table(side: int, taps: Taps, dtype: torch.dtype) -> tuple[int, int, Tensor, Tensor]:
    """An axis's side, the radius, the taps from the middle one on, and the mirrored indices."""
    radius = len(taps) // 2
    pairs = np.array(taps[radius:])
    indices = _mirrored_indices(side, taps).astype(np.int64)
    return side, radius, torch.from_numpy(pairs).to(dtype), torch.from_numpy(indices)


@Kernel
def _separable_filter(
    thread: KernelThread,
    x: Floats,
    out: Floats,
    lines: Floats,
    planes: Integer,
    height: Integer,
    radius_down: Integer,
    pairs_down: Floats,
    rows: Integers,
    width: Integer,
    radius_across: Integer,
    pairs_across: Floats,
    columns: Integers,
    *,
    element: str,
) -> None:
    """Filter each row down the columns into a thread's line, mirror its ends, and filter that."""
    x, out, lines, pairs_down, pairs_across = (
        Pointer(array.name, element) for array in (x, out, lines, pairs_down, pairs_across)
    )
    line = lines + (thread.number * (width + 2 * radius_across) + radius_across)

    def filter_row(number: Value) -> None:
        row = number % height

        def row_below(steps: Index) -> Pointer:
            return x + (number - row + rows[row + radius_down + steps]) * width

        _sum_pairs(row_below, pairs_down, radius_down, line, width)
        for step in loop(radius_across):
            line[step - radius_across] = line[columns[step]]
            line[width + step] = line[columns[radius_across + width + step]]
        _sum_pairs(line.__add__, pairs_across, radius_across, out + number * width, width)

    for number in thread.rows(planes * height, _ROWS_PER_TASK):
        filter_row(number)


def _sum_pairs(
    shifted: Callable[[Index], Pointer], pairs: Pointer, radius: Value, out: Pointer, length: Value
) -> None:
    """Write Σ pairs[|k|] · shifted(k), for |k| ≤ radius. The last vectors overlap those before."""
    chunk = _VECTORS * lanes()
    for position in loop(length, chunk):
        offsets = [minimum(position, length - chunk) + n * lanes() for n in range(_VECTORS)]
        totals = [Variable(shifted(0).load(offset) * pairs[0]) for offset in offsets]
        for k in loop(radius + 1, start=1):
            after, before, weight = shifted(k), shifted(0 - k), broadcast(pairs[k])
            for total, offset in zip(totals, offsets, strict=True):
                total.value += (after.load(offset) + before.load(offset)) * weight
        for total, offset in zip(totals, offsets, strict=True):
            out.store(offset, total.value)


@first_use_check
def _kernel_works(dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
    image = random_input(2, 3, 9, 71).to(dtype)
    yield _by_kernel(image, _gaussian(1.3)), _by_torch(image, _gaussian(1.3))
