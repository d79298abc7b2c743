"""A network's 3×3 convolution with a quarter of the products: Winograd's F(4×4, 3×3).

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". Each 4×4 tile of the result is

    Aᵀ [ Σ over the input channels of (G w Gᵀ) ⊙ (Bᵀ x B) ] A

where x is the 6×6 pixels around it. A transformed tile has 36 components, and for each of them the
sum over channels is a matrix product. A group of tiles goes through all three steps while it is in
cache, with the activation before them and the additions after.

Features are ``(B, D, H, W, C)``, with a multiple of 16 channels. An image has one plane. In a
volume, the planes before and after each one count as further input channels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from operator import add
from typing import NamedTuple

import numpy as np

from pnp_sv.kernels.compiler import Floats, Integer, Kernel, KernelThread
from pnp_sv.kernels.language import (
    Index,
    Pointer,
    Value,
    ceil_divide,
    lanes,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from pnp_sv.kernels.products import Matrix, RegisterBlock

#: The number of components of a transformed tile.
COMPONENTS = 36
#: Channels come in multiples of this, which is the widest vector and the floats of a cache line.
CHANNEL_MULTIPLE = _CACHE_LINE = 16
_TILE = 4
# This many tiles are transformed together, for a convolution and for the gradient of its weights.
# Both are heuristics, with many divisors so that register blocks of most heights fit.
_GROUP, _GRADIENT_GROUP = 24, 48
# In scratch memory a tile has a slot for each component and a spare one, so that the product of
# each component can overwrite the input of the one before.
_SLOTS = COMPONENTS + 1

# The polynomials are evaluated at 0, ±a, ±b and ∞. These lose fewer digits than the usual 1 and 2.
_a, _b = 0.625, 1.5
_POINTS = np.array([0, _a, -_a, _b, -_b])
_LAGRANGE_DENOMINATORS = np.array([np.prod(p - _POINTS[p != _POINTS]) for p in _POINTS])
_G = np.vander(_POINTS, 3, increasing=True) / _LAGRANGE_DENOMINATORS[:, None]
_G = np.vstack([_G, [0, 0, 1]])
_A = np.vstack([np.vander(_POINTS, 4, increasing=True), [0, 0, 0, 1]])

#: A row or a column of a tile. Each entry is a vector of channels.
Entries = Sequence[Value]


def _apply(matrix: np.ndarray, entries: Entries) -> Entries:
    """Multiply by a constant matrix, without the products by 0 and by 1."""
    result = []
    for row in matrix:
        pairs = zip(row, entries, strict=True)
        terms = [entry if factor == 1 else entry * factor for factor, entry in pairs if factor]
        result.append(reduce(add, terms))
    return result


def _b_transposed(d: Entries) -> Entries:
    """Multiply six entries by Bᵀ. The rows for ±a share their even and odd parts, as do ±b."""

    def outer_row(first: Value, middle: Value, last: Value) -> Value:
        return last + first * (_a * _b) ** 2 - middle * (_a**2 + _b**2)

    def row_pair(point: float, other_point: float) -> tuple[Value, Value]:
        even = d[4] - d[2] * other_point**2
        odd = d[3] - d[1] * other_point**2
        return even + odd * point, even + odd * -point

    return [outer_row(*d[::2]), *row_pair(_a, _b), *row_pair(_b, _a), outer_row(*d[1::2])]


def _a_transposed(m: Entries) -> Entries:
    """Multiply six entries by Aᵀ, which gives four."""
    even_a, even_b = m[1] + m[2], m[3] + m[4]
    odd_a, odd_b = m[1] - m[2], m[3] - m[4]
    return [
        m[0] + even_a + even_b,
        odd_a * _a + odd_b * _b,
        even_a * _a**2 + even_b * _b**2,
        m[5] + odd_a * _a**3 + odd_b * _b**3,
    ]


def _transform_2d(
    transform: Callable[[Entries], Entries],
    square: Sequence[Pointer],
    load: Callable[[Pointer], Value] = Pointer.load,
) -> Iterator[tuple[int, Value]]:
    """Transform the columns and then the rows of a row-major square. Yields (index, entry).

    Each column is loaded only when its turn comes, since the registers cannot hold the square.
    """
    side = math.isqrt(len(square))
    columns = [transform(list(map(load, square[column::side]))) for column in range(side)]
    for row, entries in enumerate(zip(*columns, strict=True)):
        yield from enumerate(transform(entries), row * len(columns[0]))


class _Pixel(NamedTuple):
    """A pixel by its flat ``number`` in the features, which is valid only if it is ``inside``."""

    number: Value
    inside: Value

    def address(self, features: Pointer, channels: int, zeros: Pointer) -> Pointer:
        """The address of the pixel's channels, or of ``zeros`` if it lies in the padding."""
        return where(self.inside, features + self.number * channels, zeros)


class _TileGrid(NamedTuple):
    """The features' sizes. ``planes`` counts those of the whole batch, in volumes of ``depth``."""

    planes: Value
    depth: Value
    height: Value
    width: Value

    @property
    def tiles(self) -> Value:
        return self.planes * ceil_divide(self.height, _TILE) * ceil_divide(self.width, _TILE)

    def groups(
        self, thread: KernelThread, tasks: Value, block: int
    ) -> Iterator[tuple[Value, Value]]:
        """Loop over a thread's groups, each as its first tile and its count.

        The tasks get about equal runs of tiles, in multiples of a ``block``.
        """
        blocks = ceil_divide(self.tiles, block)
        for task in thread.tasks(tasks):
            stop = minimum(blocks * (task + 1) // tasks * block, self.tiles)
            for first in loop(stop, _GROUP, blocks * task // tasks * block):
                yield first, minimum(stop - first, _GROUP)

    def pixels(self, tile: Value, halo: int = 0, plane_offset: Index = 0) -> list[_Pixel]:
        """The pixels of a tile and its ``halo``, row by row, in its plane or in a nearby one."""
        down, across = ceil_divide(self.height, _TILE), ceil_divide(self.width, _TILE)
        plane = tile // (down * across)
        top = tile // across % down * _TILE
        left = tile % across * _TILE

        def inside(coordinate: Value, size: Value) -> Value:
            return (coordinate >= 0) & (coordinate < size)

        plane_inside = inside(plane % self.depth + plane_offset, self.depth)
        rows = [top + step for step in range(-halo, _TILE + halo)]
        columns = [left + step for step in range(-halo, _TILE + halo)]
        return [
            _Pixel(
                number=((plane + plane_offset) * self.height + row) * self.width + column,
                inside=plane_inside & inside(row, self.height) & inside(column, self.width),
            )
            for row, column in product(rows, columns)
        ]


class LayerSpec(NamedTuple):
    """The constants of one convolution, for which a kernel is compiled.

    Attributes:
        inputs, outputs: The numbers of channels.
        depth_taps: The planes that each output reads: 1 in an image, and 3 in a volume.
        slope: The slope below zero of a leaky ReLU on the input. 1 leaves the input as it is.
    """

    inputs: int
    outputs: int
    depth_taps: int
    slope: float

    @property
    def inner_size(self) -> int:
        """The inner dimension of the matrix products."""
        return self.depth_taps * self.inputs

    @property
    def matrix_size(self) -> int:
        """The floats of one component's weights. A spare line varies their cache sets."""
        return self.inner_size * self.outputs + _CACHE_LINE

    @property
    def scratch_size(self) -> int:
        """The floats that each thread needs for `convolve`."""
        return _GROUP * _SLOTS * max(self.inner_size, self.outputs)

    @property
    def gradient_scratch_size(self) -> int:
        """The floats that each thread needs for `weight_gradient`."""
        return _GRADIENT_GROUP * _SLOTS * (self.inner_size + self.outputs)


@Kernel
def transform_weights(
    thread: KernelThread, weights: Floats, transformed: Floats, *, layer: LayerSpec, adjoint: bool
) -> None:
    """Write G w Gᵀ of ``(3, 3, inner_size, outputs)`` weights, with each matrix packed in panels.

    The ``adjoint`` reads ``transformed`` and writes ``weights``.
    """
    panel = RegisterBlock.largest_for(_GROUP, layer.outputs).columns
    matrix = _G.T if adjoint else _G
    for task in thread.tasks(layer.inner_size // CHANNEL_MULTIPLE):
        stop = CHANNEL_MULTIPLE * task + CHANNEL_MULTIPLE
        for k in loop(stop, start=CHANNEL_MULTIPLE * task):
            for output in loop(layer.outputs, lanes()):
                packed = (output // panel * layer.inner_size + k) * panel + output % panel
                first_tap = weights + (k * layer.outputs + output)
                taps = Matrix(first_tap, layer.inner_size * layer.outputs)
                components = Matrix(transformed + packed, layer.matrix_size)
                source, target = (components, taps) if adjoint else (taps, components)
                square = [source.at(index, 0) for index in range(matrix.shape[1] ** 2)]
                for index, value in _transform_2d(partial(_apply, matrix), square):
                    target.at(index, 0).store(0, value)


@Kernel
def convolve(
    thread: KernelThread,
    x: Floats,
    weights: Floats,
    bias: Floats,
    operand: Floats,
    out: Floats,
    zeros: Floats,
    scratch: Floats,
    tasks: Integer,
    planes: Integer,
    depth: Integer,
    height: Integer,
    width: Integer,
    *,
    layer: LayerSpec,
    epilogue: str | float | None,
) -> None:
    """Compute out = weights ⋆ activation(x) + bias, with ``weights`` from `transform_weights`.

    The ``epilogue`` "add" then adds ``operand``, which may be ``out``. A number as the epilogue
    multiplies the result where ``operand`` is not positive, as a leaky ReLU's derivative does.
    """
    grid = _TileGrid(planes, depth, height, width)
    slot_size = max(layer.inner_size, layer.outputs)
    # This matrix has a row for each tile of a group, and a column for each of its slots.
    slots = Matrix(scratch + thread.number * layer.scratch_size, _SLOTS * slot_size, slot_size)
    block = RegisterBlock.largest_for(_GROUP, layer.outputs)
    block_count = _GROUP * layer.outputs // (block.rows * block.columns)

    def multiply(component: Value, output: Value, tile: Value) -> None:
        """Multiply one block of tiles by one panel, from slot component + 1 to slot component."""
        panel_start = weights + (component * layer.matrix_size + output * layer.inner_size)
        panel = Matrix(panel_start, block.columns)
        # Each block of tiles prefetches its share of the next panel.
        upcoming = panel.at(layer.inner_size, tile * (layer.inner_size * block.columns // _GROUP))
        block.multiply(
            Matrix(slots.at(tile, component + 1), slots.row_stride),
            panel,
            Matrix(slots.at(tile, component) + output, slots.row_stride),
            layer.inner_size,
            prefetch=lambda k: upcoming.prefetch(k * (block.columns * block.rows // _GROUP)),
        )

    def write(offset: Value, value: Value) -> None:
        if epilogue == "add":
            value += operand.load(offset)
        elif epilogue is not None:
            value = where(operand.load(offset) > 0, value, value * epilogue)
        out.store(offset, value)

    for first_tile, count in grid.groups(thread, tasks, block.rows):
        for tile in loop(count):
            components = Matrix(slots.at(tile, 1), slot_size)
            _transform_input(x, zeros, components, grid, first_tile + tile, layer)
        # The products take whole blocks of tiles. Those beyond the count are zeroed, since
        # uninitialised memory may hold denormal numbers, which are slow to multiply.
        padded_count = ceil_divide(count, block.rows) * block.rows
        for offset in loop(padded_count * slots.row_stride, lanes(), count * slots.row_stride):
            slots.start.store(offset, 0)

        for component in loop(COMPONENTS):
            # The products hide the latency of memory: each component prefetches one tile.
            own_tile = first_tile + minimum(component, _GROUP - 1)
            prefetches = [
                _tile_prefetch(x, layer.inputs, grid, own_tile + _GROUP, 1, block_count),
                _tile_prefetch(out, layer.outputs, grid, own_tile, 0, block_count),
            ]
            for output in loop(layer.outputs, block.columns):
                for tile in loop(count, block.rows):
                    for prefetch in prefetches:
                        prefetch((output // block.columns * _GROUP + tile) // block.rows)
                    multiply(component, output, tile)

        for tile in loop(count):
            pixels = grid.pixels(first_tile + tile)
            for channel in loop(layer.outputs, lanes()):
                products = slots.at(tile, 0) + channel
                channel_bias = bias.load(channel)
                square = [products + index * slot_size for index in range(COMPONENTS)]
                for index, value in _transform_2d(_a_transposed, square):
                    with when(pixels[index].inside):
                        write(pixels[index].number * layer.outputs + channel, value + channel_bias)


@Kernel
def weight_gradient(
    thread: KernelThread,
    x: Floats,
    gradient: Floats,
    out: Floats,
    zeros: Floats,
    scratch: Floats,
    tasks: Integer,
    planes: Integer,
    depth: Integer,
    height: Integer,
    width: Integer,
    *,
    layer: LayerSpec,
) -> None:
    """Add Σ over the tiles of (Bᵀ x B) ⊙ (A gradient Aᵀ) to ``out``, in the transformed layout.

    Each of the ``tasks`` has a fixed run of tiles and a separate sum in ``out``, so that the result
    does not depend on which thread takes it.
    """
    grid = _TileGrid(planes, depth, height, width)
    slot_size = layer.inner_size + layer.outputs  # A slot holds the input, and then the gradient.
    thread_scratch = scratch + thread.number * layer.gradient_scratch_size
    slots = Matrix(thread_scratch, _SLOTS * slot_size, slot_size)
    block = RegisterBlock.largest_for(layer.inner_size, layer.outputs)

    def transform(tile: Value, components: Matrix) -> None:
        _transform_input(x, zeros, components, grid, tile, layer)
        sources = [pixel.address(gradient, layer.outputs, zeros) for pixel in grid.pixels(tile)]
        for channel in loop(layer.outputs, lanes()):
            square = [source + channel for source in sources]
            for index, value in _transform_2d(partial(_apply, _A), square):
                (components.start + channel).store(index * slot_size + layer.inner_size, value)

    def accumulate(slot: Pointer, count: Value, total: Pointer) -> None:
        """Add the outer products of input and gradient in one slot of ``count`` tiles."""
        for output in loop(layer.outputs, block.columns):
            for k in loop(layer.inner_size, block.rows):
                block_start = total + (output * layer.inner_size + k * block.columns)
                sums = Matrix(block_start, block.columns)
                for line in range(0, block.rows * block.columns, _CACHE_LINE):
                    sums.at(block.rows, 0).prefetch(line)
                inputs = Matrix(slot + k, 1, slots.row_stride)
                gradients = Matrix(slot + layer.inner_size + output, slots.row_stride)
                block.multiply(inputs, gradients, sums, count, accumulate=True)

    for task in thread.tasks(tasks):
        stop = grid.tiles * (task + 1) // tasks
        for first_tile in loop(stop, _GRADIENT_GROUP, grid.tiles * task // tasks):
            count = minimum(stop - first_tile, _GRADIENT_GROUP)
            for tile in loop(count):
                transform(first_tile + tile, Matrix(slots.at(tile, 0), slot_size))
            for component in loop(COMPONENTS):
                slot = slots.at(0, component)
                accumulate(slot, count, out + (task * COMPONENTS + component) * layer.matrix_size)


def _transform_input(
    x: Pointer, zeros: Pointer, out: Matrix, grid: _TileGrid, tile: Value, layer: LayerSpec
) -> None:
    """Write Bᵀ x B of one tile of the activated input, with a row of ``out`` for each component."""

    def activated(source: Pointer) -> Value:
        value = source.load()
        return value if layer.slope == 1 else maximum(value, value * layer.slope)

    for tap in loop(layer.depth_taps):
        pixels = grid.pixels(tile, halo=1, plane_offset=tap - layer.depth_taps // 2)
        sources = [pixel.address(x, layer.inputs, zeros) for pixel in pixels]
        for channel in loop(layer.inputs, lanes()):
            square = [source + channel for source in sources]
            target = out.at(0, tap * layer.inputs + channel)
            for component, value in _transform_2d(_b_transposed, square, activated):
                target.store(component * out.row_stride, value)


def _tile_prefetch(
    features: Pointer, channels: int, grid: _TileGrid, tile: Value, halo: int, parts: int
) -> Callable[[Value], None]:
    """A function that prefetches one of so many ``parts`` of a tile. All at once would stall.

    The tiles above and to the left have read all but the last four rows and columns of the square.
    """
    side = _TILE + 2 * halo
    first = grid.pixels(tile, halo)[2 * halo * (side + 1)].number
    rows = [features + (first + row * grid.width) * channels for row in range(_TILE)]
    length = _CACHE_LINE * math.ceil(_TILE * channels / _CACHE_LINE / parts)

    def prefetch(part: Value) -> None:
        for row, line in product(rows, range(0, length, _CACHE_LINE)):
            row.prefetch(part * length + line)

    return prefetch
