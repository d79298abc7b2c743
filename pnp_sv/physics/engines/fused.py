"""The strips for float32 on a CPU, through the compiled kernels of `pnp_sv.kernels.overlap_add`.

Those kernels fuse the windows, transforms, products and sums. Their unit of memory is an entry: one
complex number for each lane of the processor's vectors. A block is as many neighbouring frequencies
along the rows as there are lanes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.allocation import uninitialised
from pnp_sv.kernels import overlap_add
from pnp_sv.kernels.compiler import can_use_kernels, first_use_check, machine, random_input
from pnp_sv.kernels.fourier import frequency_positions
from pnp_sv.kernels.overlap_add import FFTWindow, axis_tables
from pnp_sv.physics.boundary import Margin
from pnp_sv.physics.engines.strips import (
    StripBand,
    StripEngine,
    StripPlan,
    StripSegment,
    WeightedSpan,
    convolution_plan,
)

# The `Engine.cost` of one float of the spectra, which was measured.
_COST_PER_FLOAT = 0.4
# Spectra are rearranged this many values at a time, since a volume's are too large to copy whole.
_VALUES_AT_ONCE = 2**18


class _AxisTables(NamedTuple):
    """The segments along one axis, as the kernels read them."""

    tables: tuple[Tensor, Tensor]
    longest_fft: int
    #: The start and stop of the pixels that all the sources cover, and of those that targets do.
    source_range: tuple[int, int]
    target_range: tuple[int, int]

    @classmethod
    def of(cls, segments: Sequence[StripSegment]) -> "_AxisTables":
        windows = [(s.size, _kernel_window(s.source), _kernel_window(s.target)) for s in segments]
        return cls(
            axis_tables(windows),
            max(segment.size for segment in segments),
            _covered_range([segment.source for segment in segments]),
            _covered_range([segment.target for segment in segments]),
        )


def _tables_by_direction(segments: Sequence[StripSegment]) -> dict[bool, _AxisTables]:
    """The tables of one axis, indexed by whether the engine is transposed."""
    transposed = [segment.transposed() for segment in segments]
    return {False: _AxisTables.of(segments), True: _AxisTables.of(transposed)}


class FusedStripEngine:
    """The `Engine` that carries out a `StripPlan` with compiled kernels.

    The engine copies the spectra into the kernels' layout, so gradients reach only the image.
    """

    def __init__(self, plan: StripPlan) -> None:
        self.source_shape = plan.source_shape
        self.target_shape = plan.target_shape
        self.lanes = machine().lanes
        self.rows = _tables_by_direction(plan.rows)
        self.depths = _tables_by_direction(plan.depths) if plan.depths else None
        #: The tables of each band's columns, and its spectra from `_kernel_gains`.
        self.bands = [
            (_tables_by_direction(band.cols), _kernel_gains(band, plan, self.lanes))
            for band in plan.bands
        ]

    @property
    def cost(self) -> float:
        return _COST_PER_FLOAT * sum(gains[0].numel() for _, gains in self.bands)

    def forward(self, scene: Tensor) -> Tensor:
        return _FusedFunction.apply(scene, self, False)

    def adjoint(self, frame: Tensor) -> Tensor:
        return _FusedFunction.apply(frame, self, True)

    def run_kernels(self, x: Tensor, transpose: bool) -> Tensor:
        """Apply the plan or its transpose, outside autograd."""
        shapes = self.source_shape, self.target_shape
        source, target = reversed(shapes) if transpose else shapes
        channels = len(self.bands[0][1])
        if x.shape[2:] != source or (channels > 1 and x.shape[1] not in (1, channels)):
            raise ValueError(f"got a tensor of {tuple(x.shape)}; give (B, {channels}, *{source})")
        x = x.expand(-1, max(x.shape[1], channels), *source).contiguous()
        result = uninitialised((*x.shape[:2], *target), x).zero_()
        images = len(x) * x.shape[1]
        rows = self.rows[transpose]
        depths = self.depths[transpose] if self.depths else None

        # Each is (planes, rows), and an image has one plane.
        source_lines, target_lines = (1, *source)[-3:-1], (1, *target)[-3:-1]
        floats_per_entry = 2 * self.lanes
        # A block has an entry for each line. One spare keeps blocks from sharing sets of the cache.
        most_lines = max(math.prod(source_lines), math.prod(target_lines))
        pitch = -(-most_lines // floats_per_entry) * floats_per_entry + 1
        most_blocks = max(gains.shape[1] for _, gains in self.bands)
        spectra = uninitialised((images * most_blocks, pitch, floats_per_entry), x)

        most_planes = max(source_lines[0], target_lines[0])
        longest_depth = depths.longest_fft if depths else 0
        longest_col = max(cols[transpose].longest_fft for cols, _ in self.bands)
        scratch_entries = max(
            overlap_add.column_scratch(pitch, most_planes, rows.longest_fft, longest_depth),
            overlap_add.row_scratch(longest_col, max(source[-1], target[-1])),
        )
        scratch = x.new_empty(torch.get_num_threads(), scratch_entries, floats_per_entry)

        def along_rows(image: Tensor, cols: _AxisTables, blocks: int, *, back: bool) -> None:
            arrays = image, spectra, scratch, *cols.tables
            sizes = images, math.prod(image.shape[2:-1]), image.shape[-1]
            start, stop = cols.target_range if back else cols.source_range
            overlap_add.transform_rows(*arrays, *sizes, start, stop, blocks, pitch, back=back)

        depth_tables = depths.tables if depths else (None, None)
        complex_kind = "conjugate" if transpose else "complex"
        for cols, gains in self.bands:
            blocks = gains.shape[1]
            kind = "real" if gains.shape[-2] == 1 else complex_kind
            arrays = spectra, gains, scratch, *rows.tables, *depth_tables
            sizes = images, channels, blocks, pitch, *source_lines, *target_lines
            along_rows(x, cols[transpose], blocks, back=False)
            overlap_add.filter_columns(*arrays, *sizes, volume=bool(depths), kind=kind)
            along_rows(result, cols[transpose], blocks, back=True)
        return result


class _FusedFunction(torch.autograd.Function):
    """The kernels as a linear function for autograd: each direction is the other's adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, engine: FusedStripEngine, transpose: bool) -> Tensor:
        ctx.engine = engine
        ctx.transpose = transpose
        return engine.run_kernels(x, transpose)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _FusedFunction.apply(gradient, ctx.engine, not ctx.transpose), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _FusedFunction.apply(tangent, ctx.engine, ctx.transpose)


def can_fuse(like: Tensor, axes: int, *, real: bool = False) -> bool:
    """Whether the kernels can filter tensors ``like`` this, by complex or by ``real`` spectra."""
    return can_use_kernels(like) and _kernels_agree_with_torch(axes, real)


@first_use_check
def _kernels_agree_with_torch(axes: int, real: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """Run a small filter both ways. That compiles every kernel that such a filter will need."""
    margin = Margin(frame=(4, 20, 41)[-axes:], psf_shape=(3, 5, 7)[-axes:])
    plan = convolution_plan(random_input(1, *margin.psf_shape), margin)
    plan = plan.with_spectra(lambda spectra, *_: spectra.abs() if real else spectra)
    fused, reference = FusedStripEngine(plan), StripEngine(plan)
    scene = random_input(1, 1, *margin.scene)
    yield fused.forward(scene), reference.forward(scene)
    frame = random_input(1, 1, *margin.frame)
    yield fused.adjoint(frame), reference.adjoint(frame)


def _kernel_window(span: WeightedSpan) -> FFTWindow:
    start, stop = span.pixels.start, span.pixels.stop
    weights = np.ones(stop - start) if span.weights is None else span.window.numpy()
    return FFTWindow(start, start - span.origin, weights)


def _covered_range(spans: Sequence[WeightedSpan]) -> tuple[int, int]:
    return min(span.pixels.start for span in spans), max(span.pixels.stop for span in spans)


def _kernel_gains(band: StripBand, plan: StripPlan, lanes: int) -> Tensor:
    """A band's spectra as ``(C, blocks, rows' frequencies, depths' frequencies, parts, lanes)``.

    The parts are the real one and any imaginary one. The frequencies of the rows and the depths are
    in the order in which the kernels' FFT leaves them.
    """
    counts = band.frequency_counts
    firsts = np.cumsum([0, *counts[:-1]])
    # Each column's last block is filled up with its last frequency.
    across = [
        first + np.arange(count + -count % lanes).clip(0, count - 1)
        for first, count in zip(firsts, counts, strict=True)
    ]
    frequencies = torch.from_numpy(np.concatenate(across))
    depth_order = _frequency_order(plan.depths)
    is_complex = band.spectra[0].is_complex()
    channels = len(band.spectra[0])
    row_sizes = [row.size for row in plan.rows]
    blocks = len(frequencies) // lanes
    shape = channels, blocks, sum(row_sizes), len(depth_order), 2 if is_complex else 1, lanes
    gains = band.spectra[0].new_empty(shape, dtype=torch.float32)

    by_row = zip(plan.rows, band.spectra, gains.split(row_sizes, 2), strict=True)
    for row, spectra, row_gains in by_row:
        order = (_frequency_order([row])[:, None] * len(depth_order) + depth_order).flatten()
        step = max(_VALUES_AT_ONCE // (len(order) * lanes), 1)
        chunks = zip(frequencies.split(step * lanes), row_gains.split(step, 1), strict=True)
        for chunk_frequencies, chunk_gains in chunks:
            values = spectra.flatten(2).index_select(1, chunk_frequencies)
            values = torch.view_as_real(values) if is_complex else values[..., None]
            values = values.unflatten(1, (-1, lanes)).movedim(2, -1).contiguous()
            chunk_gains.copy_(values.index_select(2, order).view(chunk_gains.shape))
    return gains


def _frequency_order(segments: Sequence[StripSegment]) -> Tensor:
    """The frequency at each index of the kernels' transforms of these segments, laid end to end."""
    if not segments:
        return torch.zeros(1, dtype=torch.int64)
    sizes = [segment.size for segment in segments]
    firsts = np.cumsum([0, *sizes[:-1]])
    orders = [
        first + frequency_positions(size).argsort()
        for first, size in zip(firsts, sizes, strict=True)
    ]
    return torch.from_numpy(np.concatenate(orders))
