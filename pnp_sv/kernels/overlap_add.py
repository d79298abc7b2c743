"""Overlap-add FFT filters on a grid of windows, in three passes that each stay in cache.

1. `transform_rows` windows each row, and transforms each window.
2. `filter_columns` does the same down the columns and through the depth, multiplies by the filter,
   transforms back along those axes, and adds up the windows.
3. `transform_rows`, as the inverse, returns to pixels and adds up the windows along each row.

Each axis is cut into segments, each of which has one FFT, a window that it reads and a window that
it writes. Between the passes, the frequencies along the rows lie in blocks as wide as a vector. The
spectra are then ``(images, blocks, pitch)`` entries of a `ComplexArray`, where a block has an entry
for each row of each plane.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnp_sv.kernels.compiler import Floats, Integer, Integers, Kernel, KernelThread
from pnp_sv.kernels.fourier import (
    Complex,
    ComplexArray,
    FFTPlan,
    frequency_positions,
    radices,
    transpose,
    twiddles,
)
from pnp_sv.kernels.language import (
    Pointer,
    Value,
    Variable,
    ceil_divide,
    lanes,
    loop,
    maximum,
    minimum,
    when,
)

# An axis's table of integers has a header, then a record for each segment, and then arrays. The
# header holds the number of segments, their largest size and their total size.
_HEADER_SIZE = 3
# A record holds the four fields of an `FFTPlan`, the next two of a `_StoredSegment`, and the four
# of each of its windows. A pointer is stored as an offset into one of the tables.
_SOURCE_FIELD, _TARGET_FIELD, _RECORD_SIZE = 6, 10, 14
# The spectra of two real lines need up to this many entries more than their FFT, as padding.
_SPECTRUM_PADDING = 64


class FFTWindow(NamedTuple):
    """The ``weights`` of the pixels from ``start`` on, which begin at ``offset`` in an FFT."""

    start: int
    offset: int
    weights: np.ndarray


def axis_tables(segments: Sequence[tuple[int, FFTWindow, FFTWindow]]) -> tuple[Tensor, Tensor]:
    """Pack the segments of an axis into the tables of integers and floats that the kernels read.

    A segment is the size of its FFT, the window that it reads, and the window that it writes.
    """
    records = np.zeros(_HEADER_SIZE + _RECORD_SIZE * len(segments), int)
    integers: list[Any] = [records]
    floats: list[Any] = []

    def append(table: list[Any], array: Any) -> int:
        """Add an array to a table, and return its offset there."""
        offset = sum(map(len, table))
        table.append(array)
        return offset

    sizes = [size for size, _, _ in segments]
    plan_fields = {
        size: (
            size,
            len(radices(size)),
            append(integers, radices(size)),
            append(floats, twiddles(size)),
            append(integers, frequency_positions(size)),
        )
        for size in set(sizes)
    }
    fields = [len(segments), max(sizes), sum(sizes)]
    for index, (size, source, target) in enumerate(segments):
        fields += [*plan_fields[size], sum(sizes[:index])]
        # The source's weights include the 1 / n of the inverse transform.
        for window, scale in (source, 1 / size), (target, 1):
            weights_offset = append(floats, window.weights * scale)
            fields += [window.start, len(window.weights), window.offset, weights_offset]
    records[:] = fields
    integer_table = torch.from_numpy(np.concatenate(integers)).long()
    float_table = torch.from_numpy(np.concatenate(floats)).float()
    return integer_table, float_table


class _StoredWindow(NamedTuple):
    """An `FFTWindow` as a kernel reads it from the tables."""

    start: Value
    length: Value
    offset: Value
    weights: Pointer


class _StoredSegment(NamedTuple):
    """A segment as a kernel reads it from the tables.

    Attributes:
        plan: Its FFT.
        positions: The address of that FFT's `frequency_positions`.
        size_before: The total size of the segments before this one.
        source, target: The windows that it reads and writes.
    """

    plan: FFTPlan
    positions: Pointer
    size_before: Value
    source: _StoredWindow
    target: _StoredWindow

    def read_window(self, pixels: ComplexArray, buffer: ComplexArray) -> None:
        """Fill the FFT's ``buffer`` with the weighted source pixels, padded with zeros."""
        start, length, offset, weights = self.source
        buffer.clear(offset)
        for index in loop(length):
            buffer[offset + index] = pixels[start + index] * weights[index]
        buffer.clear(self.plan.size, offset + length)

    def add_window(self, pixels: ComplexArray, buffer: ComplexArray) -> None:
        """Add the weighted ``buffer`` to the target pixels."""
        start, length, offset, weights = self.target
        for index in loop(length):
            pixels[start + index] += buffer[offset + index] * weights[index]

    @property
    def real_frequencies(self) -> Value:
        """The number of distinct frequencies of a real line."""
        return self.plan.size // 2 + 1

    def opposite_frequencies(
        self, buffer: ComplexArray, k: Value
    ) -> tuple[ComplexArray, ComplexArray]:
        """Views of a transformed ``buffer`` that begin at the frequencies k and −k."""
        size = self.plan.size
        return buffer.view(self.positions[k]), buffer.view(self.positions[(size - k) % size])


class _StoredAxis:
    """The tables from `axis_tables`, in a kernel. Iterating records a loop over the segments."""

    def __init__(self, integers: Pointer, floats: Pointer) -> None:
        self.integers, self.floats = integers, floats
        self.count, self.largest_size, self.total_size = integers[0], integers[1], integers[2]

    def __iter__(self) -> Iterator[_StoredSegment]:
        integers, floats = self.integers, self.floats
        for index in loop(self.count):
            record = integers + (_HEADER_SIZE + index * _RECORD_SIZE)
            plan = FFTPlan(record[0], record[1], integers + record[2], floats + record[3])
            source, target = (
                _StoredWindow(record[k], record[k + 1], record[k + 2], floats + record[k + 3])
                for k in (_SOURCE_FIELD, _TARGET_FIELD)
            )
            yield _StoredSegment(plan, integers + record[4], record[5], source, target)


class _RowGroup(NamedTuple):
    """Twice as many rows of an image as a vector has lanes, from the row ``first`` on.

    Each lane transforms two real rows at once, as the real and the imaginary part of one line.
    """

    image: Pointer
    first: Value
    image_rows: Value
    width: Value

    def row(self, index: Any) -> Pointer:
        """The address of a row of the group. Rows beyond the image repeat its last."""
        return self.image + minimum(self.first + index, self.image_rows - 1) * self.width

    def read(self, pixels: ComplexArray, start: Value, stop: Value) -> None:
        """Copy the columns from ``start`` to ``stop`` into ``pixels``, one column to an entry."""
        vector_stop = stop - (stop - start) % lanes()
        for half in loop(2 * lanes(), lanes()):
            rows = [self.row(half + lane) for lane in range(lanes())]
            for column in loop(vector_stop, lanes(), start):
                for k, vector in enumerate(transpose([row.load(column) for row in rows])):
                    pixels.at(column + k).store(half, vector)
        for index in loop(2 * lanes()):
            for column in loop(stop, start=vector_stop):
                pixels.at(column)[index] = self.row(index)[column]

    def add(self, pixels: ComplexArray, start: Value, stop: Value) -> None:
        """Add ``pixels``, laid out as `read` leaves them, to those columns of the image."""
        vector_stop = stop - (stop - start) % lanes()
        count = minimum(self.image_rows - self.first, 2 * lanes())
        for half in loop(count, lanes()):
            rows = [self.row(half + lane) for lane in range(lanes())]
            for column in loop(vector_stop, lanes(), start):
                square = transpose([pixels.at(column + k).load(half) for k in range(lanes())])
                for lane, (row, vector) in enumerate(zip(rows, square, strict=True)):
                    with when(half + lane < count):
                        row.store(column, row.load(column) + vector)
        for index in loop(count):
            for column in loop(stop, start=vector_stop):
                self.row(index)[column] += pixels.at(column)[index]


def row_scratch(largest_fft: Any, columns: Any) -> Any:
    """The entries of scratch memory that a thread needs for `transform_rows`."""
    return 2 * largest_fft + _SPECTRUM_PADDING + columns


@Kernel
def transform_rows(
    thread: KernelThread,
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
    """Transform the rows of x, from column ``start`` to column ``stop``, into the ``spectra``.

    x is ``(images, rows, width)``. With ``back``, transform the spectra back and add them to x.
    """
    axis = _StoredAxis(integers, floats)
    groups = ceil_divide(rows, 2 * lanes())
    # A thread's scratch holds one FFT, the spectra of its pairs of rows, and the rows' pixels.
    all_scratch = ComplexArray(scratch)
    buffer = all_scratch.view(thread.number * row_scratch(axis.largest_size, stop - start))
    pairs = buffer.view(axis.largest_size)
    pixels = pairs.view(axis.largest_size + _SPECTRUM_PADDING - start)
    transform = _inverse_segment if back else _forward_segment
    for task in thread.tasks(images * groups):
        image = task // groups
        first_row = task % groups * (2 * lanes())
        group = _RowGroup(x + image * rows * width, first_row, rows, width)
        block = Variable(image * blocks)
        if back:
            pixels.clear(stop, start)
        else:
            group.read(pixels, start, stop)
        for segment in axis:
            segment_spectra = ComplexArray(spectra).view(block.value * pitch + first_row)
            transform(segment, pixels, buffer, pairs, segment_spectra, pitch)
            block.value += ceil_divide(segment.real_frequencies, lanes())
        if back:
            group.add(pixels, start, stop)


def _forward_segment(
    segment: _StoredSegment,
    pixels: ComplexArray,
    buffer: ComplexArray,
    pairs: ComplexArray,
    spectra: ComplexArray,
    pitch: Value,
) -> None:
    """Transform one window of a row group's ``pixels`` into its blocks of the ``spectra``.

    ``buffer`` is scratch for the FFT, and ``pairs`` for the spectra of each lane's two rows.
    """
    segment.read_window(pixels, buffer)
    segment.plan.forward(buffer)
    # The transform Z of a + ib holds both: 2A(k) = Z(k) + Z̄(−k), and 2iB(k) = Z(k) − Z̄(−k).
    count = segment.real_frequencies
    for k in loop(count):
        positive, negative = (view[0] * 0.5 for view in segment.opposite_frequencies(buffer, k))
        pairs[2 * k] = positive + negative.conjugate()
        pairs[2 * k + 1] = (positive - negative.conjugate()).times_i(-1)
    pairs.clear(2 * (count + lanes()), 2 * count)
    _transpose_spectra(pairs, spectra, count, pitch, to_blocks=True)


def _inverse_segment(
    segment: _StoredSegment,
    pixels: ComplexArray,
    buffer: ComplexArray,
    pairs: ComplexArray,
    spectra: ComplexArray,
    pitch: Value,
) -> None:
    """Take the steps of `_forward_segment` backwards, and add the target window to ``pixels``."""
    _transpose_spectra(pairs, spectra, segment.real_frequencies, pitch, to_blocks=False)
    # The spectra of the rows a and b join as Z(k) = A(k) + iB(k), and Z(−k) = Ā(k) + iB̄(k).
    for k in loop(segment.real_frequencies):
        positive, negative = segment.opposite_frequencies(buffer, k)
        a, b = pairs[2 * k], pairs[2 * k + 1]
        negative[0], positive[0] = a.conjugate() + b.conjugate().times_i(), a + b.times_i()
    segment.plan.inverse(buffer)
    segment.add_window(pixels, buffer)


def _transpose_spectra(
    pairs: ComplexArray, blocks: ComplexArray, count: Value, pitch: Value, *, to_blocks: bool
) -> None:
    """Move ``count`` frequencies between two layouts.

    In ``pairs`` the lanes are rows, and each frequency has two entries. In ``blocks`` the lanes are
    frequencies, and each row has one entry.
    """
    for block in loop(ceil_divide(count, lanes())):
        # A pair has four vectors: the real and imaginary parts of the two halves of the rows.
        for part in loop(4):
            in_pairs = pairs.at(block * (2 * lanes())) + part * lanes()
            in_blocks = blocks.at(block * pitch + part // 2 * lanes()) + part % 2 * lanes()
            source, source_stride = in_pairs, 4 * lanes()
            target, target_stride = in_blocks, 2 * lanes()
            if not to_blocks:
                source, target = target, source
                source_stride, target_stride = target_stride, source_stride
            square = [source.load(k * source_stride) for k in range(lanes())]
            for k, vector in enumerate(transpose(square)):
                target.store(k * target_stride, vector)


def column_scratch(pitch: Any, planes: Any, largest_fft: Any, largest_depth_fft: Any) -> Any:
    """The entries of scratch memory that a thread needs for `filter_columns`."""
    return pitch + planes * (largest_fft + 2) + largest_depth_fft


@Kernel
def filter_columns(
    thread: KernelThread,
    spectra: Floats,
    gains: Floats,
    scratch: Floats,
    y_integers: Integers,
    y_floats: Floats,
    z_integers: Integers,
    z_floats: Floats,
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
    """Filter the ``spectra`` in place along Y and, in a ``volume``, along Z.

    ``gains`` is the filter, as ``(channels, blocks, Y frequencies, Z frequencies)`` entries in the
    FFTs' order. Their ``kind`` is "complex", "conjugate" to use their conjugates, or "real" if each
    entry is a single vector.
    """
    y_axis = _StoredAxis(y_integers, y_floats)
    z_axis = _StoredAxis(z_integers, z_floats) if volume else None
    planes = maximum(source_planes, target_planes)
    z_frequencies = z_axis.total_size if z_axis else 1
    size = column_scratch(pitch, planes, y_axis.largest_size, z_axis.largest_size if z_axis else 0)
    # A thread's scratch holds the sum of the windows, and then the FFTs along Y of all planes.
    result = ComplexArray(scratch).view(thread.number * size)
    y_buffer = result.view(pitch)
    gain_size = lanes() * (1 if kind == "real" else 2)

    def filter_axis(
        axis: _StoredAxis,
        source: ComplexArray,
        target: ComplexArray,
        buffer: ComplexArray,
        axis_gains: Pointer,
    ) -> None:
        for segment in axis:
            segment.read_window(source, buffer)
            segment_gains = axis_gains + segment.size_before * gain_size
            segment.plan.filter(buffer, _gain_reader(segment_gains, kind))
            segment.add_window(target, buffer)

    def filter_volume(z_axis: _StoredAxis, columns: ComplexArray, block_gains: Pointer) -> None:
        plane_stride = y_axis.largest_size + 1  # An odd stride puts planes in different cache sets.
        z_result = y_buffer.view(planes * plane_stride)
        for segment in y_axis:
            for plane in loop(source_planes):
                source = columns.view(plane * source_height)
                segment.read_window(source, y_buffer.view(plane * plane_stride))
                segment.plan.forward(y_buffer.view(plane * plane_stride))
            for position in loop(segment.plan.size):
                along_z = y_buffer.view(position, plane_stride)
                offset = (segment.size_before + position) * z_frequencies * gain_size
                z_result.clear(target_planes)
                filter_axis(z_axis, along_z, z_result, z_result.view(planes), block_gains + offset)
                _copy(z_result, along_z, target_planes)
            for plane in loop(target_planes):
                segment.plan.inverse(y_buffer.view(plane * plane_stride))
                target = result.view(plane * target_height)
                segment.add_window(target, y_buffer.view(plane * plane_stride))

    for task in thread.tasks(images * blocks):
        columns = ComplexArray(spectra).view(task * pitch)
        block = task % (channels * blocks)
        block_gains = gains + block * y_axis.total_size * z_frequencies * gain_size
        result.clear(pitch)
        if z_axis is None:
            filter_axis(y_axis, columns, result, y_buffer, block_gains)
        else:
            filter_volume(z_axis, columns, block_gains)
        _copy(result, columns, pitch)


def _gain_reader(gains: Pointer, kind: str) -> Callable[[Value], Complex | Value]:
    """A function that loads the gain at an index, for gains of this ``kind``."""

    def read(index: Value) -> Complex | Value:
        if kind == "real":
            return gains.load(index * lanes())
        gain = ComplexArray(gains)[index]
        return gain.conjugate() if kind == "conjugate" else gain

    return read


def _copy(source: ComplexArray, target: ComplexArray, count: Value) -> None:
    for index in loop(count):
        target[index] = source[index]
