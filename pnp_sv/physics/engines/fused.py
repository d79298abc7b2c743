"""A `StripFilter` for the CPU, in which windows, transforms, products and sums are one kernel."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnp_sv.kernels import overlap_add
from pnp_sv.kernels.compiler import first_use_check, machine, serves, trial_values
from pnp_sv.kernels.fourier import places
from pnp_sv.kernels.overlap_add import Window, axis_tables
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.engines.strips import (
    Band,
    Segment,
    Span,
    StripFilter,
    convolution_segment,
    strip_filter,
)


class _Axis(NamedTuple):
    """Segments in one direction, with the pixels that their sources and their targets cover."""

    tables: tuple[Tensor, Tensor]
    longest: int
    covered: tuple[tuple[int, int], ...]

    @classmethod
    def both_ways(cls, segments: Sequence[Segment]) -> tuple["_Axis", "_Axis"]:
        return cls.of(segments), cls.of([segment.reversed() for segment in segments])

    @classmethod
    def of(cls, segments: Sequence[Segment]) -> "_Axis":
        _, sizes, *ends = zip(*segments, strict=True)
        windows = (map(_window, spans) for spans in ends)
        covered = tuple(
            (min(s.pixels.start for s in spans), max(s.pixels.stop for s in spans))
            for spans in ends
        )
        return cls(axis_tables(list(zip(sizes, *windows, strict=True))), max(sizes), covered)


class FusedFilter:
    """Takes the arguments of a `StripFilter`, and gives its results for float32 on the CPU.

    It keeps its own copy of the spectra, made a band at a time. Gradients reach x, but not those.
    """

    def __init__(
        self,
        rows: Sequence[Segment],
        bands: Iterable[Band],
        source_shape: Shape,
        target_shape: Shape,
        depths: Sequence[Segment] = (),
    ) -> None:
        self.shapes, self.lanes = (source_shape, target_shape), machine().lanes
        self.rows = _Axis.both_ways(rows)
        self.depths = _Axis.both_ways(depths) if depths else None
        self.bands = [(_Axis.both_ways(b.cols), _gains(b, rows, depths, self.lanes)) for b in bands]

    @property
    def work(self) -> float:
        """As `ShiftVaryingBlur.work` has it. The factor is measured."""
        return 0.4 * sum(gains[0].numel() for _, gains in self.bands)

    def __call__(self, x: Tensor, *, transpose: bool = False) -> Tensor:
        return _Linear.apply(x, self, transpose)

    def filtered(self, x: Tensor, transpose: bool) -> Tensor:
        source, target = self.shapes[::-1] if transpose else self.shapes
        own = len(self.bands[0][1])
        if x.shape[2:] != source or (own > 1 and x.shape[1] not in (1, own)):
            raise ValueError(f"got a tensor of {tuple(x.shape)}; give (B, {own}, *{source})")
        x = x.expand(-1, max(x.shape[1], own), *source).contiguous()
        result, images = x.new_zeros(*x.shape[:2], *target), len(x) * x.shape[1]

        # An entry is a complex vector. The odd one keeps blocks from sharing sets of the cache.
        entry, planes = 2 * self.lanes, [(1, *shape)[-3:-1] for shape in (source, target)]
        pitch = -(-max(map(math.prod, planes)) // entry) * entry + 1
        spectra = x.new_empty(images * max(gains.shape[1] for _, gains in self.bands), pitch, entry)
        rows, depths = self.rows[transpose], self.depths and self.depths[transpose]
        deepest, threads = depths.longest if depths else 0, torch.get_num_threads()
        down = overlap_add.column_scratch(pitch, max(planes)[0], rows.longest, deepest)
        longest = max(cols[0].longest for cols, _ in self.bands)
        across = overlap_add.row_scratch(longest, max(source[-1], target[-1]))
        scratch = x.new_empty(threads, max(down, across), entry)

        def along_rows(image: Tensor, cols: _Axis, blocks: int, *, back: bool) -> None:
            sizes = images, math.prod(image.shape[2:-1]), image.shape[-1], *cols.covered[back]
            arrays = image, spectra, scratch, *cols.tables
            overlap_add.along_rows(*arrays, *sizes, blocks, pitch, back=back)

        for cols, gains in self.bands:
            blocks, real = gains.shape[1], gains.shape[-2] == 1
            along_rows(x, cols[transpose], blocks, back=False)
            overlap_add.filter_down(
                *(
                    spectra,
                    gains,
                    scratch,
                    *rows.tables,
                    *(depths.tables if depths else (None,) * 2),
                ),
                *(images, own, blocks, pitch, *planes[0], *planes[1]),
                volume=bool(depths),
                kind="real" if real else "conjugate" if transpose else "complex",
            )
            along_rows(result, cols[transpose], blocks, back=True)
        return result


def fastest(strips: StripFilter) -> StripFilter | FusedFilter:
    """The fused form of a filter with real spectra, where that serves."""
    spectra = strips.bands[0].spectra[0]
    if spectra.requires_grad or not (serves(spectra) and filters_work(2, True)):
        return strips
    return FusedFilter(strips.rows, strips.bands, strips.source_shape, strips.target_shape)


@first_use_check
def filters_work(axes: int, real: bool = False) -> Iterator[tuple[Tensor, Tensor]]:
    """It runs every kernel that a filter with such spectra needs, so none is compiled later."""
    taps, frame = (3, 5, 7)[-axes:], (4, 20, 41)[-axes:]
    scene = tuple(n + k - 1 for n, k in zip(frame, taps, strict=True))
    kernel = trial_values(1, *taps)
    sides = zip(scene, taps, frame, strict=True)
    whole = [[convolution_segment(0, 0, np.ones(n), k, size, kernel)] for n, k, size in sides]

    def spectra(knots: Shape, cols: list[int], size: Shape) -> Tensor:
        spectrum = torch.fft.rfftn(kernel[None], size)
        return spectrum.abs() if real else spectrum

    fused = strip_filter(FusedFilter, whole, spectra, (scene, frame), kernel)
    plain = strip_filter(StripFilter, whole, spectra, (scene, frame), kernel)
    for shape, transpose in (scene, False), (frame, True):
        x = trial_values(1, 1, *shape)
        yield fused(x, transpose=transpose), plain(x, transpose=transpose)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, filter: FusedFilter, transpose: bool) -> Tensor:
        ctx.filter, ctx.transpose = filter, transpose
        return filter.filtered(x, transpose)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.filter(gradient, transpose=not ctx.transpose), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return ctx.filter(tangent, transpose=ctx.transpose)


def _window(span: Span) -> Window:
    start, stop = span.pixels.start, span.pixels.stop
    weights = np.ones(stop - start) if span.weights is None else span.window.numpy()
    return Window(start, start - span.origin, weights)


def _gains(band: Band, rows: Sequence[Segment], depths: Sequence[Segment], lanes: int) -> Tensor:
    """A band's spectra as ``(C, blocks, rows' places, depths' places, parts, lanes)``."""
    firsts = np.cumsum([0, *band.counts])
    # Each column's last block is filled up with its last frequency.
    across = [
        first + np.arange(n + -n % lanes).clip(0, n - 1)
        for first, n in zip(firsts[:-1], band.counts, strict=True)
    ]
    frequencies, deep = torch.from_numpy(np.concatenate(across)), _order(depths)
    channels, parts = len(band.spectra[0]), 1 + band.spectra[0].is_complex()
    sizes = [row.size for row in rows]
    shape = channels, len(frequencies) // lanes, sum(sizes), len(deep), parts, lanes
    gains = band.spectra[0].new_empty(shape, dtype=torch.float32)
    for row, spectra, target in zip(rows, band.spectra, gains.split(sizes, 2), strict=True):
        order = (_order([row])[:, None] * len(deep) + deep).flatten()
        # A block at a time, since a volume's spectra are too large to copy whole.
        step = max(2**18 // (len(order) * lanes), 1)
        for some, into in zip(frequencies.split(step * lanes), target.split(step, 1), strict=True):
            picked = spectra.flatten(2).index_select(1, some)
            picked = torch.view_as_real(picked) if parts == 2 else picked[..., None]
            picked = picked.unflatten(1, (-1, lanes)).movedim(2, -1).contiguous()
            into.copy_(picked.index_select(2, order).view(into.shape))
    return gains


def _order(segments: Sequence[Segment]) -> Tensor:
    """The frequency at each place of these segments' transforms, counted end to end."""
    firsts = np.cumsum([0, *(segment.size for segment in segments)])
    orders = [
        first + places(s.size).argsort() for first, s in zip(firsts[:-1], segments, strict=True)
    ]
    return torch.from_numpy(np.concatenate(orders or [[0]]))
