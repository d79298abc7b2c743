"""Moving pixels between planes and cells, whose sides are 2 and whose channels lie last in memory.

Torch's own copy is several times slower, since one of its two sides then has very short runs.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from pnp_sv.base.allocation import uninitialised
from pnp_sv.kernels.compiler import (
    Integer,
    Integers,
    Kernel,
    KernelError,
    KernelThread,
    can_use_kernels,
    first_use_check,
    random_input,
)
from pnp_sv.kernels.language import loop, minimum

# So many cells are moved together, which span a cache line of a row of pixels.
_CELLS_AT_ONCE = 8
_ROWS_PER_TASK = 4


def unshuffle(pixels: Tensor) -> Tensor:
    """Pixel unshuffle by 2, from ``(B, C, 2 h, 2 w)`` to ``(B, 4 C, h, w)``, or likewise in 3-D."""
    return _rearranged(pixels.contiguous(), to_cells=True).movedim(-1, 1)


def shuffle(cells: Tensor) -> Tensor:
    """The inverse of `unshuffle`."""
    return _rearranged(cells.movedim(1, -1).contiguous(), to_cells=False)


def _rearranged(x: Tensor, to_cells: bool) -> Tensor:
    if can_use_kernels(x) and _kernel_works():
        with suppress(KernelError):
            return _Rearrangement.apply(x, to_cells)
    return _by_torch(x, to_cells)


class _Rearrangement(torch.autograd.Function):
    """Each direction is the other's adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, to_cells: bool) -> Tensor:
        ctx.to_cells = to_cells
        return _by_kernel(x, to_cells)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _rearranged(gradient.contiguous(), not ctx.to_cells), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _rearranged(tangent.contiguous(), ctx.to_cells)


def _by_torch(x: Tensor, to_cells: bool) -> Tensor:
    shape = _result_shape(x, to_cells)
    if to_cells:
        return _in_order_of_cells(x).reshape(shape)
    axes = x.ndim - 2
    split = x.unflatten(-1, (-1, *[2] * axes))
    interleaved = [index for axis in range(1, axes + 1) for index in (axis, axis + axes + 1)]
    return split.permute(0, axes + 1, *interleaved).reshape(shape)


def _by_kernel(x: Tensor, to_cells: bool) -> Tensor:
    result = uninitialised(_result_shape(x, to_cells), x)
    pixels, cells = (x, result) if to_cells else (result, x)
    view, axes = _in_order_of_cells(pixels), x.ndim - 2
    rows = _pair_offsets(view, range(axes))
    pairs = _pair_offsets(view, range(axes + 1, 2 * axes + 1))
    sizes = len(rows), cells.shape[-2], len(pairs)
    _move_pairs(pixels, cells, rows, pairs, *sizes, to_cells=to_cells)
    return result


def _result_shape(x: Tensor, to_cells: bool) -> tuple[int, ...]:
    cell_size = 2 ** (x.ndim - 2)
    if to_cells:
        return len(x), *(side // 2 for side in x.shape[2:]), x.shape[1] * cell_size
    return len(x), x.shape[-1] // cell_size, *(2 * side for side in x.shape[1:-1])


def _in_order_of_cells(pixels: Tensor) -> Tensor:
    """View ``(B, C, *space)`` as ``(B, *cells, C, *place in the cell)``."""
    halves = [n for side in pixels.shape[2:] for n in (side // 2, 2)]
    split = pixels.view(*pixels.shape[:2], *halves)
    return split.permute(0, *range(2, split.ndim, 2), *range(1, split.ndim, 2))


def _pair_offsets(view: Tensor, axes: range) -> Tensor:
    """The offset in memory of each index along these ``axes``, in pairs of floats."""
    offsets = torch.zeros(1, dtype=torch.int64, device="cpu")
    for axis in axes:
        steps = torch.arange(view.shape[axis], device="cpu") * (view.stride(axis) // 2)
        offsets = (offsets[:, None] + steps).flatten()
    return offsets


@Kernel
def _move_pairs(
    thread: KernelThread,
    pixels: Integers,
    cells: Integers,
    row_offsets: Integers,
    pair_offsets: Integers,
    rows: Integer,
    width: Integer,
    pairs: Integer,
    *,
    to_cells: bool,
) -> None:
    """Copy ``rows`` of ``width`` cells. Two floats that lie side by side move as one integer."""
    for row in thread.rows(rows, _ROWS_PER_TASK):
        for first in loop(width, _CELLS_AT_ONCE):
            columns = [minimum(first + step, width - 1) for step in range(_CELLS_AT_ONCE)]
            for pair in loop(pairs):
                line = pixels + (row_offsets[row] + pair_offsets[pair])
                for column in columns:
                    place = (row * width + column) * pairs + pair
                    if to_cells:
                        cells[place] = line[column]
                    else:
                        line[column] = cells[place]


@first_use_check
def _kernel_works() -> Iterator[tuple[Tensor, Tensor]]:
    for to_cells in True, False:
        x = random_input(2, 2, 4, 6, 24)
        yield _by_kernel(x, to_cells), _by_torch(x, to_cells)
