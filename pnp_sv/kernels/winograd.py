"""A network's 3×3 convolution with a quarter of the products: Winograd's F(4×4, 3×3).

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". Each 4×4 tile of the result is

    Aᵀ [ Σ over the input channels of (G w Gᵀ) ⊙ (Bᵀ x B) ] A

where x is the 6×6 pixels around it. The sums are 36 matrix products. A few tiles at a time go
through all three steps while they are in cache, with the activation before and the additions after.

Features are ``(B, D, H, W, C)``, with a multiple of 16 channels. An image has one plane. In a
volume, the ``taps`` planes around each count as further input channels.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from operator import add
from typing import NamedTuple

import numpy as np

from pnp_sv.kernels.compiler import Floats, Integer, Kernel, Thread
from pnp_sv.kernels.language import (
    Index,
    Pointer,
    Value,
    lanes,
    loop,
    maximum,
    minimum,
    when,
    where,
)
from pnp_sv.kernels.products import Block, Matrix

#: The tiles that are transformed together, for a convolution and for its weights' gradient.
GROUP, GRADIENT_GROUP = 24, 48
_SLOTS = 37  # For a transformed tile: its 36 places, and one to spare.

# The polynomials are evaluated at 0, ±a, ±b and ∞. These lose fewer digits than the usual 1 and 2.
_a, _b = 0.625, 1.5
_POINTS = np.array([0, _a, -_a, _b, -_b])
_SCALES = np.array([np.prod(p - _POINTS[p != _POINTS]) for p in _POINTS])
_G = np.vstack([np.vander(_POINTS, 3, increasing=True) / _SCALES[:, None], [0, 0, 1]])
_A = np.vstack([np.vander(_POINTS, 4, increasing=True), [0, 0, 0, 1]])

Line = Sequence[Value]


def _times(matrix: np.ndarray, line: Line) -> Line:
    terms = (
        [v if m == 1 else v * m for m, v in zip(row, line, strict=True) if m] for row in matrix
    )
    return [reduce(add, row) for row in terms]


def _b_transposed(d: Line) -> Line:
    def end(first: Value, middle: Value, last: Value) -> Value:
        return last + first * (_a * _b) ** 2 - middle * (_a**2 + _b**2)

    def pair(point: float, other: float) -> tuple[Value, Value]:
        even, odd = d[4] - d[2] * other**2, d[3] - d[1] * other**2
        return even + odd * point, even + odd * -point

    return [end(*d[::2]), *pair(_a, _b), *pair(_b, _a), end(*d[1::2])]


def _a_transposed(m: Line) -> Line:
    even, odd = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + even[0] + even[1],
        odd[0] * _a + odd[1] * _b,
        even[0] * _a**2 + even[1] * _b**2,
        m[5] + odd[0] * _a**3 + odd[1] * _b**3,
    ]


def _both_ways(transform: Callable[[Line], Line], square: Line) -> Iterator[tuple[int, Value]]:
    """Transform a square's columns and then its rows. Places count along the rows."""
    side = math.isqrt(len(square))
    columns = [transform(square[col::side]) for col in range(side)]
    for row, line in enumerate(zip(*columns, strict=True)):
        yield from enumerate(transform(line), row * len(columns[0]))


class Pixel(NamedTuple):
    number: Value
    there: Value

    def of(self, features: Pointer, channels: int, zeros: Pointer) -> Pointer:
        return where(self.there, features + self.number * channels, zeros)


class Grid(NamedTuple):
    """The features' sizes. ``planes`` are those of the whole batch, in volumes of ``depth``."""

    planes: Value
    depth: Value
    height: Value
    width: Value

    @property
    def tiles(self) -> Value:
        return self.planes * ((self.height + 3) // 4) * ((self.width + 3) // 4)

    def groups(self, thread: Thread, shares: Value) -> Iterator[Value]:
        """The first tile of each of a thread's groups. It takes one of the ``shares`` at a time."""
        count = (self.tiles + (GROUP - 1)) // GROUP
        for share in thread.tasks(shares):
            for group in loop(count * (share + 1) // shares, start=count * share // shares):
                yield group * GROUP

    def pixels(self, tile: Value, rim: int = 0, ahead: Index = 0) -> list[Pixel]:
        """Those of a tile with a ``rim``, so many planes ``ahead``."""
        down, across = (self.height + 3) // 4, (self.width + 3) // 4
        plane, top, left = tile // (down * across), tile // across % down * 4, tile % across * 4

        def inside(place: Value, size: Value) -> Value:
            return (place >= 0) & (place < size)

        there = inside(plane % self.depth + ahead, self.depth)
        rows, cols = ([first + i for i in range(-rim, 4 + rim)] for first in (top, left))
        return [
            Pixel(
                ((plane + ahead) * self.height + row) * self.width + col,
                there & inside(row, self.height) & inside(col, self.width),
            )
            for row, col in product(rows, cols)
        ]


class Layer(NamedTuple):
    """``slope`` is that of a leaky ReLU on the input, below zero. 1 leaves the input as it is."""

    inputs: int
    outputs: int
    taps: int
    slope: float

    @property
    def terms(self) -> int:
        return self.taps * self.inputs

    @property
    def size(self) -> int:
        """The floats of each of the 36 transformed matrices. The odd line spreads them in cache."""
        return self.terms * self.outputs + 16

    @property
    def scratch(self) -> int:
        """The floats that each thread needs to `convolve`."""
        return GROUP * _SLOTS * max(self.terms, self.outputs)

    @property
    def gradient_scratch(self) -> int:
        return GRADIENT_GROUP * _SLOTS * (self.terms + self.outputs)


@Kernel
def transform_weights(
    thread: Thread, plain: Floats, transformed: Floats, *, layer: Layer, back: bool
) -> None:
    """From w, ``(3, 3, terms, outputs)``, to G w Gᵀ in panels. ``back`` is the transpose."""
    panel, matrix = Block.of(GROUP, layer.outputs).panel, _G.T if back else _G
    for first in thread.tasks(layer.terms // 16):
        for term in loop(16 * first + 16, start=16 * first):
            for output in loop(layer.outputs, lanes()):
                packed = (output // panel * layer.terms + term) * panel + output % panel
                own = Matrix(plain + (term * layer.outputs + output), layer.terms * layer.outputs)
                other = Matrix(transformed + packed, layer.size)
                source, target = (other, own) if back else (own, other)
                square = [source.at(place, 0).load() for place in range(matrix.shape[1] ** 2)]
                for place, value in _both_ways(partial(_times, matrix), square):
                    target.at(place, 0).store(0, value)


@Kernel
def convolve(
    thread: Thread,
    x: Floats,
    weights: Floats,
    bias: Floats,
    other: Floats,
    out: Floats,
    zeros: Floats,
    scratch: Floats,
    shares: Integer,
    planes: Integer,
    depth: Integer,
    height: Integer,
    width: Integer,
    *,
    layer: Layer,
    finish: str | float | None,
) -> None:
    """out = weights ⋆ activation(x) + bias, with transformed ``weights``.

    To ``finish``, "add" adds ``other``, which may be ``out``. A number multiplies the result
    where ``other`` is not positive, as the derivative of a leaky ReLU does.
    """
    grid, pitch = Grid(planes, depth, height, width), max(layer.terms, layer.outputs)
    slots = Matrix(scratch + thread.number * layer.scratch, _SLOTS * pitch, pitch)
    block = Block.of(GROUP, layer.outputs)

    def multiply(place: Value, output: Value, tile: Value) -> None:
        """Each place's product overwrites the input of the place before it."""
        panel = Matrix(weights + (place * layer.size + output * layer.terms), block.panel)
        # Each block of tiles fetches its share of the next panel.
        coming = panel.at(layer.terms, tile * (layer.terms * block.panel // GROUP))
        block.multiply(
            Matrix(slots.at(tile, place + 1), slots.down),
            panel,
            Matrix(slots.at(tile, place) + output, slots.down),
            layer.terms,
            meanwhile=lambda k: coming.prefetch(k * (block.panel * block.rows // GROUP)),
        )

    def write(at: Value, value: Value) -> None:
        if finish == "add":
            value += other.load(at)
        elif finish is not None:
            value = where(other.load(at) > 0, value, value * finish)
        out.store(at, value)

    for first in grid.groups(thread, shares):
        count = minimum(grid.tiles - first, GROUP)
        for tile in loop(count):
            _transform_input(x, zeros, Matrix(slots.at(tile, 1), pitch), grid, first + tile, layer)
        # The products take whole blocks of tiles, and stray bits could be slow to multiply.
        whole = (count + (block.rows - 1)) // block.rows * block.rows
        for spare in loop(whole * slots.down, lanes(), count * slots.down):
            slots.start.store(spare, 0)

        for place in loop(36):
            _fetch(x, grid, first + GROUP, place, layer.inputs)
            _fetch(out, grid, first, place, layer.outputs)
            for output in loop(layer.outputs, block.panel):
                for tile in loop(count, block.rows):
                    multiply(place, output, tile)

        for tile in loop(count):
            pixels = grid.pixels(first + tile)
            for channel in loop(layer.outputs, lanes()):
                sums, offset = slots.at(tile, 0) + channel, bias.load(channel)
                for k, value in _both_ways(
                    _a_transposed, [sums.load(k * pitch) for k in range(36)]
                ):
                    with when(pixels[k].there):
                        write(pixels[k].number * layer.outputs + channel, value + offset)


@Kernel
def weight_gradient(
    thread: Thread,
    x: Floats,
    gradient: Floats,
    out: Floats,
    zeros: Floats,
    scratch: Floats,
    shares: Integer,
    planes: Integer,
    depth: Integer,
    height: Integer,
    width: Integer,
    *,
    layer: Layer,
) -> None:
    """Add Σ over the tiles of (Bᵀ x B) ⊙ (A gradient Aᵀ) to ``out``, in the transformed layout.

    The tiles are cut into ``shares``, each with its own sum, so that the result is repeatable.
    """
    grid, pitch = Grid(planes, depth, height, width), layer.terms + layer.outputs
    slots = Matrix(scratch + thread.number * layer.gradient_scratch, _SLOTS * pitch, pitch)
    block = Block.of(layer.terms, layer.outputs)

    def transform(tile: Value, own: Matrix) -> None:
        _transform_input(x, zeros, own, grid, tile, layer)
        sources = [pixel.of(gradient, layer.outputs, zeros) for pixel in grid.pixels(tile)]
        for channel in loop(layer.outputs, lanes()):
            square = [source.load(channel) for source in sources]
            for k, value in _both_ways(partial(_times, _A), square):
                (own.start + channel).store(k * pitch + layer.terms, value)

    def multiply(slot: Pointer, count: Value, total: Pointer) -> None:
        for output in loop(layer.outputs, block.panel):
            for term in loop(layer.terms, block.rows):
                sums = Matrix(total + (output * layer.terms + term * block.panel), block.panel)
                for line in range(0, block.rows * block.panel, 16):
                    sums.at(block.rows, 0).prefetch(line)
                left = Matrix(slot + term, 1, slots.down)
                right = Matrix(slot + layer.terms + output, slots.down)
                block.multiply(left, right, sums, count, accumulate=True)

    for share in thread.tasks(shares):
        stop = grid.tiles * (share + 1) // shares
        for first in loop(stop, GRADIENT_GROUP, grid.tiles * share // shares):
            count = minimum(stop - first, GRADIENT_GROUP)
            for tile in loop(count):
                transform(first + tile, Matrix(slots.at(tile, 0), pitch))
            for place in loop(36):
                multiply(slots.at(0, place), count, out + (share * 36 + place) * layer.size)


def _transform_input(
    x: Pointer, zeros: Pointer, out: Matrix, grid: Grid, tile: Value, layer: Layer
) -> None:
    """Bᵀ x B of the activated input, with a row of ``out`` for each of its 36 places."""
    for tap in loop(layer.taps):
        pixels = grid.pixels(tile, 1, tap - layer.taps // 2)
        sources = [pixel.of(x, layer.inputs, zeros) for pixel in pixels]
        for channel in loop(layer.inputs, lanes()):
            square = [source.load(channel) for source in sources]
            if layer.slope != 1:
                square = [maximum(value, value * layer.slope) for value in square]
            target = out.at(0, tap * layer.inputs + channel)
            for place, value in _both_ways(_b_transposed, square):
                target.store(place * out.down, value)


def _fetch(features: Pointer, grid: Grid, first: Value, tile: Value, channels: int) -> None:
    """Ask for a ``tile`` of the group from ``first``, so that memory works beside the products."""
    with when(tile < GROUP):
        for pixel in grid.pixels(first + tile, 1)[13::6]:
            for line in loop(4 * channels, 16):
                features.prefetch(pixel.number * channels + line)
