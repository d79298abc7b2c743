"""The Gaussian filter: a compiled kernel where that can run, and matrix products elsewhere."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from pnp_sv.base.devices import uninitialised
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
    Pointer,
    Value,
    Variable,
    broadcast,
    ceil_divide,
    lanes,
    loop,
    minimum,
)

# The filter ends at this many standard deviations.
_TRUNCATION = 3
# Each matrix product filters this many lines.
_CPU_BLOCK, _GPU_BLOCK = 32, 512
# The kernel sums this many vectors at once, and a thread takes this many rows at a time.
_VECTORS, _ROWS_PER_TASK = 4, 32


def smooth(image: Image, width: float) -> Image:
    """Filter each channel of ``(C, *space)`` with a Gaussian whose σ is ``width`` pixels.

    The image is mirrored at its ends, and must be finite. A tensor keeps its device and gradient.
    """
    if isinstance(image, Tensor):
        return _Smooth.apply(image, float(width))
    floats = np.require(image, np.result_type(image, np.float32), ["C_CONTIGUOUS", "WRITEABLE"])
    return _smooth(torch.from_numpy(floats), float(width)).numpy()


class _Smooth(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, width: float) -> Tensor:
        ctx.width = width
        return _smooth(image.contiguous(), width)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return smooth(gradient, ctx.width), None  # The filter equals its transpose.


def _smooth(image: Tensor, width: float) -> Tensor:
    if not _radius(width):
        return image.clone()
    has_kernel = image.ndim > 2 and can_use_kernels(image) and _kernel_works()
    if has_kernel and image.shape[-1] >= _VECTORS * machine().lanes:
        with suppress(KernelError):
            return _by_kernel(image, width)
    return _by_torch(image, width)


def _radius(width: float) -> int:
    return int(_TRUNCATION * width + 0.5)


def _taps(width: float) -> np.ndarray:
    radius = _radius(width)
    taps = np.exp(-((np.arange(-radius, radius + 1) / width) ** 2) / 2) if radius else np.ones(1)
    return taps / taps.sum()


def _mirrored_indices(side: int, width: float) -> np.ndarray:
    return np.pad(np.arange(side), _radius(width), "symmetric")


def _by_torch(image: Tensor, width: float) -> Tensor:
    """Multiply each block of lines by a small banded matrix, which is faster than a convolution."""
    radius, block = _radius(width), _CPU_BLOCK if image.is_cpu else _GPU_BLOCK
    for axis in range(1, image.ndim):
        side, filtered = image.shape[axis], uninitialised(image.shape, image)
        lines = math.prod(image.shape[:axis]), side, math.prod(image.shape[axis + 1 :])
        source, target = image.view(lines), filtered.view(lines)
        for start in range(0, side, block):
            stop = min(start + block, side)
            low, high = max(start - radius, 0), min(stop + radius, side)
            place = high - low, start - low, stop - low
            rows = _matrix_rows(width, *place, image.dtype, image.device)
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
    width: float, side: int, start: int, stop: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Some rows of the matrix that filters a line of ``side`` pixels, mirrored at its ends."""
    taps = _taps(width)
    windows = sliding_window_view(_mirrored_indices(side, width), len(taps))
    rows = np.zeros((stop - start, side))
    np.add.at(rows, (np.arange(stop - start)[:, None], windows[start:stop]), taps)
    with torch.inference_mode(False):
        return torch.from_numpy(rows).to(dtype).to(device)


def _by_kernel(image: Tensor, width: float) -> Tensor:
    shape = image.shape
    for axis in range(1, image.ndim - 2):
        image = _filter_planes(image.view(-1, shape[axis], math.prod(shape[axis + 1 :])), width, 0)
    return _filter_planes(image.view(-1, *shape[-2:]), width, width).view(shape).detach()


def _filter_planes(planes: Tensor, width_down: float, width_across: float) -> Tensor:
    count, rows, columns = planes.shape
    out = uninitialised(planes.shape, planes)
    lines = planes.new_empty(torch.get_num_threads(), columns + 2 * _radius(width_across))
    tables = *_axis_table(rows, width_down), *_axis_table(columns, width_across)
    _separable_filter(planes, out, lines, count, *tables)
    return out


@lru_cache(maxsize=64)
def _axis_table(side: int, width: float) -> tuple[int, int, Tensor, Tensor]:
    """An axis's side, the radius, the weight of each pair of taps, and the mirrored indices."""
    radius = _radius(width)
    pairs = _taps(width)[radius:].astype(np.float32)
    pairs[0] /= 2  # The middle tap is its own partner.
    indices = _mirrored_indices(side, width).astype(np.int64)
    return side, radius, torch.from_numpy(pairs), torch.from_numpy(indices)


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
) -> None:
    """Filter each row down the columns into a thread's line, mirror its ends, and filter that."""
    line = lines + (thread.number * (width + 2 * radius_across) + radius_across)

    def filter_row(number: Value) -> None:
        row = number % height

        def row_below(steps: Value) -> Pointer:
            return x + (number - row + rows[row + radius_down + steps]) * width

        _sum_pairs(row_below, pairs_down, radius_down, line, width)
        for step in loop(radius_across):
            line[step - radius_across] = line[columns[step]]
            line[width + step] = line[columns[radius_across + width + step]]
        _sum_pairs(line.__add__, pairs_across, radius_across, out + number * width, width)

    for task in thread.tasks(ceil_divide(planes * height, _ROWS_PER_TASK)):
        first = task * _ROWS_PER_TASK
        for number in loop(minimum(first + _ROWS_PER_TASK, planes * height), start=first):
            filter_row(number)


def _sum_pairs(
    shifted: Callable[[Value], Pointer], pairs: Pointer, radius: Value, out: Pointer, length: Value
) -> None:
    """Write Σ pairs[k] · (shifted(k) + shifted(−k)). The last vectors overlap those before."""
    chunk = _VECTORS * lanes()
    for position in loop(length, chunk):
        offsets = [minimum(position, length - chunk) + n * lanes() for n in range(_VECTORS)]
        totals = [Variable(broadcast(0)) for _ in offsets]
        for k in loop(radius + 1):
            after, before, weight = shifted(k), shifted(0 - k), broadcast(pairs[k])
            for total, offset in zip(totals, offsets, strict=True):
                total.value += (after.load(offset) + before.load(offset)) * weight
        for total, offset in zip(totals, offsets, strict=True):
            out.store(offset, total.value)


@first_use_check
def _kernel_works() -> Iterator[tuple[Tensor, Tensor]]:
    image = random_input(2, 3, 9, 71)
    yield _by_kernel(image, 1.3), _by_torch(image, 1.3)
