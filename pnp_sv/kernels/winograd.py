"""A network's 3×3 convolution with a quarter of the products: Winograd's F(4×4, 3×3).

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". Each 4×4 tile of the result is

    Aᵀ [ Σ over the input channels of (G w Gᵀ) ⊙ (Bᵀ x B) ] A

where x is the 6×6 pixels around it. The sums are 36 matrix products. A few tiles at a time go
through all three steps while they are in cache, with the activation before and the additions after.

Features are ``(B, D, H, W, C)``, with a multiple of 16 channels. An image has one plane. In a
volume, the ``taps`` planes around each count as further input channels.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import product
from operator import add
from typing import Any, NamedTuple

import numpy as np

from pnp_sv.kernels.compiler import Floats, Integer, Kernel, Thread
from pnp_sv.kernels.language import (
    Index,
    Pointer,
    Value,
    Variable,
    lanes,
    loop,
    maximum,
    minimum,
    registers,
    spread,
    when,
    where,
)

#: The tiles that are transformed together, for a convolution and for its weights' gradient.
GROUP, GRADIENT_GROUP = 24, 48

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


def _both_ways(
    transform: Callable[[Line], Line], read: Callable[[int], Value], side: int
) -> Iterator[tuple[int, Value]]:
    """Transform a square's columns and then its rows. Places count along the rows."""
    columns = [transform([read(row * side + col) for row in range(side)]) for col in range(side)]
    for row, line in enumerate(zip(*columns, strict=True)):
        yield from enumerate(transform(line), row * len(columns[0]))


class Grid(NamedTuple):
    """The features' sizes. ``planes`` are those of the whole batch, in volumes of ``depth``."""

    planes: Value
    depth: Value
    height: Value
    width: Value

    @property
    def tiles(self) -> Value:
        return self.planes * ((self.height + 3) // 4) * ((self.width + 3) // 4)

    def pixels(self, tile: Value, rim: int = 0, ahead: Index = 0) -> list[tuple[Value, Value]]:
        """For each pixel of a tile with a ``rim``, so many planes ``ahead``: its number, and
        whether it exists.
        """
        down, across = (self.height + 3) // 4, (self.width + 3) // 4
        plane, top, left = tile // (down * across), tile // across % down * 4, tile % across * 4

        def inside(place: Value, size: Value) -> Value:
            return (place >= 0) & (place < size)

        there = inside(plane % self.depth + ahead, self.depth)
        rows, cols = ([first + i for i in range(-rim, 4 + rim)] for first in (top, left))
        return [
            (
                ((plane + ahead) * self.height + row) * self.width + col,
                there & inside(row, self.height) & inside(col, self.width),
            )
            for row, col in product(rows, cols)
        ]


def _transform_input(
    x: Pointer, zeros: Pointer, out: Pointer, grid: Grid, tile: Value, pitch: int, layer: Any
) -> None:
    """Bᵀ x B of the activated input, with its 36 places ``pitch`` apart."""
    for tap in loop(layer.taps):
        pixels = grid.pixels(tile, 1, tap - layer.taps // 2)
        sources = [where(there, x + pixel * layer.inputs, zeros) for pixel, there in pixels]
        for channel in loop(layer.inputs, lanes()):

            def read(place: int, sources: Any = sources, channel: Value = channel) -> Value:
                value = sources[place].load(channel)
                return value if layer.slope == 1 else maximum(value, value * layer.slope)

            target = out + (tap * layer.inputs + channel)
            for place, value in _both_ways(_b_transposed, read, 6):
                target.store(place * pitch, value)


def _fetch(features: Pointer, grid: Grid, first: Value, part: Value, channels: int) -> None:
    """Ask for one of 36 parts of a group of tiles, so that memory works beside the products."""
    with when(part < GROUP):
        for pixel, _ in grid.pixels(first + part, 1)[13::6]:
            for line in loop(4 * channels, 16):
                features.prefetch(pixel * channels + line)


def _panel(outputs: int) -> int:
    """How many output channels a product keeps in registers. Weights are stored in such panels."""
    most = 4 if registers() > 16 else 2
    return lanes() * next(n for n in range(most, 0, -1) if outputs // lanes() % n == 0)


def _rows(count: int, panel: int) -> int:
    """The most rows, of a divisor of ``count``, whose sums fit in the registers that are left."""
    vectors = panel // lanes()
    most = min((registers() - 1 - vectors) // vectors, 12)
    return next(n for n in range(most, 0, -1) if count % n == 0)


def _product(
    left: Callable[[int, Value], Value],
    right: Callable[[Value], Pointer],
    out: Sequence[Pointer],
    length: Index,
    panel: int,
    *,
    accumulate: bool = False,
) -> None:
    """out[row] = Σₖ left(row, k) · right(k), for a panel of channels."""
    columns = range(0, panel, lanes())
    sums = [[Variable(row.load(c) if accumulate else spread(0)) for c in columns] for row in out]
    for k in loop(length):
        weights = list(map(right(k).load, columns))
        for row, totals in enumerate(sums):
            factor = spread(left(row, k))
            for total, weight in zip(totals, weights, strict=True):
                total.value += factor * weight
    for target, totals in zip(out, sums, strict=True):
        for column, total in zip(columns, totals, strict=True):
            target.store(column, total.value)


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
    def scratch(self) -> int:
        """The floats that each thread needs to `convolve`."""
        return GROUP * 37 * max(self.terms, self.outputs)

    @property
    def gradient_scratch(self) -> int:
        return GRADIENT_GROUP * 37 * (self.terms + self.outputs)


@Kernel
def transform_weights(
    thread: Thread, plain: Floats, transformed: Floats, *, layer: Layer, back: bool
) -> None:
    """From w, ``(3, 3, terms, outputs)``, to G w Gᵀ in panels. ``back`` is the transpose."""
    panel, size = _panel(layer.outputs), layer.terms * layer.outputs
    for first in thread.tasks(layer.terms // 16):
        for term in loop(16 * first + 16, start=16 * first):
            for output in loop(layer.outputs, lanes()):
                own = plain + (term * layer.outputs + output)
                other = (
                    transformed + (output // panel * layer.terms + term) * panel + output % panel
                )
                ends = [(own, size), (other, size + 16)]
                (source, read), (target, write) = ends[::-1] if back else ends
                matrix = _G.T if back else _G
                values = [source.load(place * read) for place in range(matrix.shape[1] ** 2)]
                square = _both_ways(partial(_times, matrix), values.__getitem__, matrix.shape[1])
                for place, value in square:
                    target.store(place * write, value)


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
    planes: Integer,
    depth: Integer,
    height: Integer,
    width: Integer,
    *,
    layer: Layer,
    finish: str | float | None,
) -> None:
    """out = weights ⋆ activation(x) + bias, with transformed ``weights``.

    To ``finish``, "add" adds ``other``, which may be ``out``. A number multiplies the result by that
    where ``other`` is not positive, as the derivative of a leaky ReLU does.
    """
    grid, pitch = Grid(planes, depth, height, width), max(layer.terms, layer.outputs)
    panel, size = _panel(layer.outputs), layer.terms * layer.outputs + 16
    rows, own = _rows(GROUP, panel), scratch + thread.number * layer.scratch
    for group in thread.tasks((grid.tiles + (GROUP - 1)) // GROUP):
        first = group * GROUP
        count = minimum(grid.tiles - first, GROUP)
        # A tile has 37 slots. Each place's product overwrites the input of the place before it.
        for tile in loop(count):
            _transform_input(
                x, zeros, own + (tile * 37 + 1) * pitch, grid, first + tile, pitch, layer
            )
        # The last products take whole rows of tiles, and stray bits could be slow to multiply.
        for spare in loop(
            (count + (rows - 1)) // rows * rows * 37 * pitch, lanes(), count * 37 * pitch
        ):
            own.store(spare, 0)

        for place in loop(36):
            _fetch(x, grid, first + GROUP, place, layer.inputs)
            _fetch(out, grid, first, place, layer.outputs)
            for output in loop(layer.outputs, panel):
                block = weights + (place * size + output * layer.terms)
                for tile in loop(count, rows):
                    slot = own + (tile * 37 + place) * pitch
                    # Meanwhile the next panel of weights is fetched, a part with each row of tiles.
                    coming = block + (layer.terms * panel + tile * (layer.terms * panel // GROUP))

                    def right(
                        k: Value, block: Pointer = block, coming: Pointer = coming
                    ) -> Pointer:
                        coming.prefetch(k * (panel * rows // GROUP))
                        return block + k * panel

                    _product(
                        lambda row, k, slot=slot: (slot + k)[(row * 37 + 1) * pitch],
                        right,
                        [slot + output + row * 37 * pitch for row in range(rows)],
                        layer.terms,
                        panel,
                    )

        for tile in loop(count):
            pixels = grid.pixels(first + tile)
            for channel in loop(layer.outputs, lanes()):
                sums, offset = own + (tile * 37 * pitch + channel), bias.load(channel)
                square = _both_ways(_a_transposed, lambda p, sums=sums: sums.load(p * pitch), 6)
                for place, value in square:
                    pixel, there = pixels[place]
                    with when(there):
                        at, value = pixel * layer.outputs + channel, value + offset
                        if finish == "add":
                            value += other.load(at)
                        elif finish is not None:
                            value = where(other.load(at) > 0, value, value * finish)
                        out.store(at, value)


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
    panel, size = _panel(layer.outputs), layer.terms * layer.outputs + 16
    rows, own = _rows(layer.terms, panel), scratch + thread.number * layer.gradient_scratch
    for share in thread.tasks(shares):
        stop = grid.tiles * (share + 1) // shares
        for first in loop(stop, GRADIENT_GROUP, grid.tiles * share // shares):
            count = minimum(stop - first, GRADIENT_GROUP)
            for tile in loop(count):
                slots = own + tile * 37 * pitch
                _transform_input(x, zeros, slots, grid, first + tile, pitch, layer)
                pixels = grid.pixels(first + tile)
                sources = [where(there, gradient + p * layer.outputs, zeros) for p, there in pixels]
                for channel in loop(layer.outputs, lanes()):
                    values = [source.load(channel) for source in sources]
                    for place, value in _both_ways(partial(_times, _A), values.__getitem__, 4):
                        (slots + channel).store(place * pitch + layer.terms, value)

            for place in loop(36):
                slot = own + place * pitch
                for output in loop(layer.outputs, panel):
                    block = out + ((share * 36 + place) * size + output * layer.terms)
                    for term in loop(layer.terms, rows):
                        left, right = slot + term, slot + layer.terms + output
                        sums = block + term * panel
                        for line in range(0, rows * panel, 16):
                            sums.prefetch(rows * panel + line)
                        _product(
                            lambda row, tile, left=left: (left + tile * 37 * pitch)[row],
                            lambda tile, right=right: right + tile * 37 * pitch,
                            [sums + row * panel for row in range(rows)],
                            count,
                            panel,
                            accumulate=True,
                        )
