"""Windowed FFT filters on a grid, in three passes that each stay in cache.

`along_rows` windows and transforms each row. `filter_down` does the same down the columns and
through the depth, multiplies, and goes back. Then `along_rows` returns to pixels and adds them up.

Between the passes, the frequencies along the rows lie in blocks as wide as a vector. The buffer is
``(images, blocks, pitch)`` complex entries, with one for each row of each plane.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnp_sv.kernels.compiler import Floats, Integer, Integers, Kernel, Thread
from pnp_sv.kernels.fourier import Complex, Line, Plan, places, radices, transposed, twiddles
from pnp_sv.kernels.language import Pointer, Value, Variable, lanes, loop, maximum, minimum, when

_HEADER, _FIELDS = 3, 14


class Window(NamedTuple):
    """The ``weights`` of the pixels from ``start`` on, which lie so far into an FFT's buffer."""

    start: int
    offset: int
    weights: np.ndarray


def axis_tables(segments: Sequence[tuple[int, Window, Window]]) -> tuple[Tensor, Tensor]:
    """The integers and the floats that `Axis` reads, from each FFT's size, source and target."""
    integers: list[Any] = [np.zeros((_HEADER + _FIELDS * len(segments)), int)]
    floats: list[Any] = []

    def stored(table: list[Any], values: Any) -> int:
        table.append(values)
        return sum(map(len, table[:-1]))

    sizes, fields = [size for size, *_ in segments], []
    plans = {
        n: (
            len(radices(n)),
            stored(integers, radices(n)),
            stored(floats, twiddles(n)),
            stored(integers, places(n)),
        )
        for n in set(sizes)
    }
    for index, (size, source, target) in enumerate(segments):
        fields += [size, *plans[size], sum(sizes[:index])]
        # The source's weights include the 1 / n of the inverse transform.
        for (start, offset, weights), scale in (source, 1 / size), (target, 1):
            fields += [start, len(weights), offset, stored(floats, weights * scale)]
    integers[0][:] = len(segments), max(sizes), sum(sizes), *fields
    return torch.from_numpy(np.concatenate(integers)).long(), torch.from_numpy(
        np.concatenate(floats)
    ).float()


class Span(NamedTuple):
    """A `Window`, as a kernel has it."""

    start: Value
    length: Value
    offset: Value
    weights: Pointer


class Segment(NamedTuple):
    """``before`` is the total size of the segments before this one."""

    plan: Plan
    places: Pointer
    before: Value
    source: Span
    target: Span

    def cut(self, pixels: Line, buffer: Line) -> None:
        start, length, offset, weights = self.source
        buffer.clear(offset)
        for index in loop(length):
            buffer[offset + index] = pixels[start + index] * weights[index]
        buffer.clear(self.plan.size, offset + length)

    def paste(self, pixels: Line, buffer: Line) -> None:
        start, length, offset, weights = self.target
        for index in loop(length):
            pixels[start + index] += buffer[offset + index] * weights[index]

    @property
    def frequencies(self) -> Value:
        """Those of a real line."""
        return self.plan.size // 2 + 1

    def mirrored(self, buffer: Line, k: Value) -> tuple[Line, Line]:
        """The entries of the frequencies k and −k."""
        size = self.plan.size
        return buffer.after(self.places[k]), buffer.after(self.places[(size - k) % size])


class Axis:
    """Iterates over the segments in the tables from `axis_tables`."""

    def __init__(self, integers: Pointer, floats: Pointer) -> None:
        self.integers, self.floats = integers, floats
        self.count, self.longest, self.total = (integers[field] for field in range(_HEADER))

    def __iter__(self) -> Iterator[Segment]:
        integers, floats = self.integers, self.floats
        for index in loop(self.count):
            own = integers + (_HEADER + index * _FIELDS)
            plan = Plan(own[0], own[1], integers + own[2], floats + own[3])
            source, target = (
                Span(own[k], own[k + 1], own[k + 2], floats + own[k + 3]) for k in (6, 10)
            )
            yield Segment(plan, integers + own[4], own[5], source, target)


class _Rows(NamedTuple):
    """Twice as many rows of an image as a vector has lanes. Each FFT takes two, as the real and
    the imaginary part of a line.
    """

    image: Pointer
    first: Value
    rows: Value
    width: Value

    def row(self, index: Any) -> Pointer:
        """Past the image's end, its last."""
        return self.image + minimum(self.first + index, self.rows - 1) * self.width

    def read(self, pixels: Line, start: Value, stop: Value) -> None:
        whole = stop - (stop - start) % lanes()
        for half in loop(2 * lanes(), lanes()):
            rows = [self.row(half + lane) for lane in range(lanes())]
            for col in loop(whole, lanes(), start):
                for k, vector in enumerate(transposed([row.load(col) for row in rows])):
                    pixels.at(col + k).store(half, vector)
        for index in loop(2 * lanes()):
            for col in loop(stop, start=whole):
                pixels.at(col)[index] = self.row(index)[col]

    def add(self, pixels: Line, start: Value, stop: Value) -> None:
        whole, count = stop - (stop - start) % lanes(), minimum(self.rows - self.first, 2 * lanes())
        for half in loop(count, lanes()):
            rows = [self.row(half + lane) for lane in range(lanes())]
            for col in loop(whole, lanes(), start):
                square = transposed([pixels.at(col + k).load(half) for k in range(lanes())])
                for lane, (row, vector) in enumerate(zip(rows, square, strict=True)):
                    with when(half + lane < count):
                        row.store(col, row.load(col) + vector)
        for index in loop(count):
            for col in loop(stop, start=whole):
                self.row(index)[col] += pixels.at(col)[index]


def _exchange(halves: Line, blocks: Line, count: Value, pitch: Value, *, back: bool) -> None:
    """Transpose ``count`` frequencies from pairs of entries, whose lanes are rows, into blocks."""
    for block in loop((count + (lanes() - 1)) // lanes()):
        for part in loop(4):
            own = halves.at(block * (2 * lanes())) + part * lanes()
            other = blocks.at(block * pitch + part // 2 * lanes()) + part % 2 * lanes()
            ends = [(own, 4 * lanes()), (other, 2 * lanes())]
            (source, read), (target, write) = ends[::-1] if back else ends
            for k, vector in enumerate(transposed([source.load(k * read) for k in range(lanes())])):
                target.store(k * write, vector)


def row_scratch(longest: Any, span: Any) -> Any:
    """The entries that a thread needs for `along_rows` over so many columns."""
    return 2 * longest + 64 + span


@Kernel
def along_rows(
    thread: Thread,
    x: Floats,
    spectra: Floats,
    scratch: Floats,
    integers: Integers,
    floats: Floats,
    images: Integer,
    rows: Integer,
    width: Integer,
    start: Integer,
    stop: Integer,
    blocks: Integer,
    pitch: Integer,
    *,
    back: bool,
) -> None:
    """From the columns ``start`` to ``stop`` of x to their ``spectra``, or ``back`` by addition."""
    axis, groups = Axis(integers, floats), (rows + (2 * lanes() - 1)) // (2 * lanes())
    buffer = Line(scratch).after(thread.number * row_scratch(axis.longest, stop - start))
    halves = buffer.after(axis.longest)
    pixels = halves.after(axis.longest + 64 - start)
    for task in thread.tasks(images * groups):
        image, first = task // groups, task % groups * (2 * lanes())
        group, block = _Rows(x + image * rows * width, first, rows, width), Variable(image * blocks)
        if back:
            pixels.clear(stop, start)
        else:
            group.read(pixels, start, stop)
        for segment in axis:
            own = Line(spectra).after(block.value * pitch + first)
            (_synthesise if back else _analyse)(segment, pixels, buffer, halves, own, pitch)
            block.value += (segment.frequencies + (lanes() - 1)) // lanes()
        if back:
            group.add(pixels, start, stop)


def _analyse(
    segment: Segment, pixels: Line, buffer: Line, halves: Line, spectra: Line, pitch: Value
) -> None:
    segment.cut(pixels, buffer)
    segment.plan.forward(buffer)
    # The transform Z of a + ib holds both: 2A(k) = Z(k) + Z̄(−k), and 2iB(k) = Z(k) − Z̄(−k).
    for k in loop(count := segment.frequencies):
        ahead, behind = (entry[0] * 0.5 for entry in segment.mirrored(buffer, k))
        halves[2 * k] = ahead + behind.conjugate()
        halves[2 * k + 1] = (ahead - behind.conjugate()).turned(-1)
    halves.clear(2 * (count + lanes()), 2 * count)
    _exchange(halves, spectra, count, pitch, back=False)


def _synthesise(
    segment: Segment, pixels: Line, buffer: Line, halves: Line, spectra: Line, pitch: Value
) -> None:
    _exchange(halves, spectra, segment.frequencies, pitch, back=True)
    for k in loop(segment.frequencies):
        (ahead, behind), a, b = segment.mirrored(buffer, k), halves[2 * k], halves[2 * k + 1]
        behind[0], ahead[0] = a.conjugate() + b.conjugate().turned(1), a + b.turned(1)
    segment.plan.inverse(buffer)
    segment.paste(pixels, buffer)


def column_scratch(pitch: Any, planes: Any, longest: Any, deepest: Any) -> Any:
    """The entries that a thread needs to `filter_down`."""
    return pitch + planes * (longest + 2) + deepest


@Kernel
def filter_down(
    thread: Thread,
    spectra: Floats,
    gains: Floats,
    scratch: Floats,
    row_integers: Integers,
    row_floats: Floats,
    depth_integers: Integers,
    depth_floats: Floats,
    images: Integer,
    channels: Integer,
    blocks: Integer,
    pitch: Integer,
    source_planes: Integer,
    source_height: Integer,
    target_planes: Integer,
    target_height: Integer,
    *,
    volume: bool,
    kind: str,
) -> None:
    """Filter the ``spectra`` in place.

    ``gains`` is ``(channels, blocks, the rows' places, the depths' places)`` entries. Their
    ``kind`` is "complex", "conjugate" to take that of each, or "real" for one vector an entry.
    """
    rows = Axis(row_integers, row_floats)
    depths = Axis(depth_integers, depth_floats) if volume else None
    planes, through = maximum(source_planes, target_planes), depths.total if depths else 1
    size = column_scratch(pitch, planes, rows.longest, depths.longest if depths else 0)
    total = Line(scratch).after(thread.number * size)
    tile, entry = total.after(pitch), lanes() * (1 if kind == "real" else 2)

    def filtered(source: Line, target: Line, buffer: Line, axis: Axis, own: Pointer) -> None:
        for segment in axis:
            segment.cut(source, buffer)
            segment.plan.filter(buffer, _gain(own + segment.before * entry, kind))
            segment.paste(target, buffer)

    for task in thread.tasks(images * blocks):
        lines = Line(spectra).after(task * pitch)
        own = gains + task % (channels * blocks) * rows.total * through * entry
        total.clear(pitch)
        if depths is None:
            filtered(lines, total, tile, rows, own)
        else:
            skewed = rows.longest + 1
            column = tile.after(planes * skewed)
            for row in rows:
                for plane in loop(source_planes):
                    row.cut(lines.after(plane * source_height), tile.after(plane * skewed))
                    row.plan.forward(tile.after(plane * skewed))
                for place in loop(row.plan.size):
                    deep, at = tile.after(place, skewed), (row.before + place) * through * entry
                    column.clear(target_planes)
                    filtered(deep, column, column.after(planes), depths, own + at)
                    _copy(column, deep, target_planes)
                for plane in loop(target_planes):
                    row.plan.inverse(tile.after(plane * skewed))
                    row.paste(total.after(plane * target_height), tile.after(plane * skewed))
        _copy(total, lines, pitch)


def _gain(gains: Pointer, kind: str) -> Callable[[Value], Complex | Value]:
    def at(place: Value) -> Complex | Value:
        if kind == "real":
            return gains.load(place * lanes())
        return Line(gains)[place].conjugate() if kind == "conjugate" else Line(gains)[place]

    return at


def _copy(source: Line, target: Line, count: Value) -> None:
    for index in loop(count):
        target[index] = source[index]
