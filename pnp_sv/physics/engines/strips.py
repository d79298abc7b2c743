"""Overlap-add for windows on a grid, one axis at a time.

Such a window is a row's weight times a column's. All the tiles of a column can therefore share
their transforms along the rows, and be cut apart only for those down the columns. That takes a
third fewer transforms than separate tiles, and a few large operations in place of many small ones.
A volume has a third step, along Z, which all its depths take from the same lateral transforms.

A segment is one window along one axis. A strip is a column of tiles after its transforms along the
rows. A band is a group of neighbouring strips, which is small enough to stay in cache.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor
from torch.fft import fft, fftfreq, ifft, irfft, rfft, rfftfreq, rfftn

from pnp_sv.physics.boundary import Margin, Shape
from pnp_sv.physics.engines.tiles import NodePSFs, batch_pixels, convolution_span
from pnp_sv.physics.nodes import GridNodes, KnotWindow

# The `Engine.cost` of one complex entry of the spectra, which was measured.
_COST_PER_ENTRY = 3
# Factors of 7 and 11 are allowed only in FFTs that are longer than this. A heuristic.
_SHORT_FFT = 128

#: Gives the ``(n, C, …)`` half spectra of n tiles in a row. Its arguments are their knots along the
#: leading axes, their n knots along the last axis, and the shape of their FFT.
TileSpectra = Callable[[Shape, list[int], Shape], Tensor]


class WeightedSpan(NamedTuple):
    """Pixels along an image's last axis, and how they lie in an FFT's buffer."""

    pixels: slice
    #: The pixel at which the buffer begins.
    origin: int
    #: The weights over the whole buffer, which then begins at ``pixels``. None stands for ones.
    weights: Tensor | None

    @property
    def window(self) -> Tensor:
        """The weights of ``pixels``, without the zeros that fill the buffer."""
        assert self.weights is not None
        return self.weights[: self.pixels.stop - self.pixels.start]

    def read(self, image: Tensor, size: int) -> Tensor:
        """Fill a buffer of ``size`` entries from an image.

        Without weights it may include other pixels, whose light lands outside the other span.
        """
        before = max(-self.origin, 0)
        after = max(self.origin + size - image.shape[-1], 0)
        buffer = image[..., self.origin + before : self.origin + size - after]
        if before or after:
            buffer = F.pad(buffer, (before, after))
        return buffer if self.weights is None else buffer * self.weights

    def add(self, image: Tensor, buffer: Tensor) -> None:
        """Add the weighted buffer to the image's ``pixels``, in place."""
        used = slice(self.pixels.start - self.origin, self.pixels.stop - self.origin)
        if self.weights is None:
            image[..., self.pixels].add_(buffer[..., used])
        else:
            image[..., self.pixels].addcmul_(buffer[..., used], self.window)


class StripSegment(NamedTuple):
    """One knot's FFT of ``size`` entries along one axis: what it reads, and what it adds to."""

    knot: int
    size: int
    source: WeightedSpan
    target: WeightedSpan

    def transposed(self) -> "StripSegment":
        return self._replace(source=self.target, target=self.source)


class StripBand(NamedTuple):
    """Neighbouring columns of tiles, which are filtered together."""

    cols: Sequence[StripSegment]
    #: For each row of tiles, a tensor of shape (C, the columns' frequencies end to end, the row's
    #: frequencies). In a volume it has a last axis too: the depths' frequencies end to end.
    spectra: Sequence[Tensor]

    @property
    def frequency_counts(self) -> list[int]:
        """The length of each column's half spectrum."""
        return [col.size // 2 + 1 for col in self.cols]

    def squared_frequencies(self, row: StripSegment) -> Tensor:
        """|f|² in cycles per pixel, at each entry of the spectra of one row of an image's tiles."""
        across = torch.cat([rfftfreq(col.size) for col in self.cols])
        return across[:, None].square() + fftfreq(row.size).square()


@dataclass(frozen=True)
class StripPlan:
    """A sum of windowed convolutions on a grid, as segments along each axis and their spectra."""

    #: An image has no segments along Z.
    depths: Sequence[StripSegment]
    rows: Sequence[StripSegment]
    #: This may be an iterator, so that an engine that copies the spectra holds one band at a time.
    bands: Iterable[StripBand]
    source_shape: Shape
    target_shape: Shape

    def with_spectra(
        self, change: Callable[[Tensor, StripSegment, StripBand], Tensor]
    ) -> "StripPlan":
        """A copy whose spectra are ``change(spectra, row, band)`` for each row of each band."""
        bands = []
        for band in self.bands:
            pairs = zip(band.spectra, self.rows, strict=True)
            changed = [change(spectra, row, band) for spectra, row in pairs]
            bands.append(StripBand(band.cols, changed))
        return replace(self, bands=bands)


class StripEngine:
    """The `Engine` that carries out a `StripPlan` with torch's own operations."""

    def __init__(self, plan: StripPlan) -> None:
        self.bands = list(plan.bands)
        # A spent iterator is not kept, since Dask may try to pickle an operator's cached engines.
        self.plan = replace(plan, bands=self.bands)

    @property
    def cost(self) -> float:
        entries = sum(spectra[0].numel() for band in self.bands for spectra in band.spectra)
        return _COST_PER_ENTRY * entries

    def forward(self, scene: Tensor) -> Tensor:
        channels = max(scene.shape[1], len(self.bands[0].spectra[0]))
        scene = scene.expand(-1, channels, *scene.shape[2:])
        frame = scene.new_zeros(len(scene), channels, *self.plan.target_shape)
        for band in self.bands:
            # Between the passes, the last two axes are the frequency along the rows, and the row.
            slabs = [
                _transform_rows(scene[:, :, planes], band)
                for planes in self._chunks(scene.shape[2], scene)
            ]
            filtered = []
            for frequencies in self._chunks(sum(band.frequency_counts), *slabs):
                strip = _concatenate([slab[..., frequencies, :] for slab in slabs], 2)
                filtered.append(self._filter_columns(strip, band, frequencies))
            del slabs, strip
            for planes in self._chunks(frame.shape[2], frame):
                slab = _concatenate([chunk[:, :, planes] for chunk in filtered], -2)
                _add_rows(frame[:, :, planes], slab, band)
        return frame

    def adjoint(self, frame: Tensor) -> Tensor:
        return self._transposed.forward(frame)

    @cached_property
    def _transposed(self) -> "StripEngine":
        """The engine with each source and target exchanged, and with conjugate spectra."""
        plan = self.plan
        # A volume's spectra are too large to hold twice, so their conjugates are views.
        conjugate = torch.conj if plan.depths else torch.conj_physical
        with torch.inference_mode(False):
            bands = [
                StripBand([col.transposed() for col in cols], list(map(conjugate, spectra)))
                for cols, spectra in self.bands
            ]
        depths = [depth.transposed() for depth in plan.depths]
        rows = [row.transposed() for row in plan.rows]
        return StripEngine(StripPlan(depths, rows, bands, plan.target_shape, plan.source_shape))

    def _filter_columns(self, strip: Tensor, band: StripBand, frequencies: slice) -> Tensor:
        """Filter some ``frequencies`` of a band down its columns, and through a volume's depth."""
        *planes, height, _ = self.plan.target_shape
        leading = *strip.shape[:2], *planes, strip.shape[-2]
        filtered = strip.new_zeros(*leading, _padded_stride(height))[..., :height]
        for row, row_spectra in zip(self.plan.rows, band.spectra, strict=True):
            tiles = fft(row.source.read(strip, row.size))
            spectra = row_spectra[:, frequencies]
            tiles = self._filter_depth(tiles, spectra) if planes else tiles.mul_(spectra)
            row.target.add(filtered, ifft(tiles))
        return filtered

    def _filter_depth(self, tiles: Tensor, spectra: Tensor) -> Tensor:
        """Filter ``(B, C, planes, …)`` lateral transforms along Z."""
        depths = self.plan.depths
        lines = tiles.movedim(2, -1).contiguous()
        filtered = lines.new_zeros(*lines.shape[:-1], self.plan.target_shape[0])
        by_depth = spectra.split([depth.size for depth in depths], -1)
        for depth, depth_spectra in zip(depths, by_depth, strict=True):
            transformed = fft(depth.source.read(lines, depth.size))
            depth.target.add(filtered, ifft(transformed.mul_(depth_spectra)))
        return filtered.movedim(-1, 2).contiguous()

    def _chunks(self, length: int, *tensors: Tensor) -> list[slice]:
        """Cut an axis of ``length`` so that each chunk of the tensors stays in cache.

        Only a volume is cut. An image's band is small enough already.
        """
        if not self.plan.depths:
            return [slice(None)]
        floats = sum(tensor.numel() * tensor.element_size() for tensor in tensors) // 4
        step = max(length * batch_pixels(tensors[0].device) // floats, 1)
        return [slice(first, first + step) for first in range(0, length, step)]


def _transform_rows(image: Tensor, band: StripBand) -> Tensor:
    """Window each of a band's columns and transform it along the rows, to ``(…, f, row)``."""
    return torch.cat([rfft(col.source.read(image, col.size)).mT for col in band.cols], -2)


def _add_rows(image: Tensor, strips: Tensor, band: StripBand) -> None:
    """Transform a band's ``(…, f, row)`` strips back along the rows, and add them to an image."""
    for col, strip in zip(band.cols, strips.split(band.frequency_counts, -2), strict=True):
        col.target.add(image, irfft(strip.mT.contiguous(), col.size))


def _concatenate(tensors: list[Tensor], axis: int) -> Tensor:
    """``torch.cat``, without the copy where there is only one tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)


def _padded_stride(n: int) -> int:
    """Round ``n`` complex entries up to an odd number of cache lines, which hold 8 each.

    Rows that are a power of two apart would evict each other when they are transposed.
    """
    return n + (8 - n) % 16


def strip_plan(
    segments: Sequence[Sequence[StripSegment]],
    spectra: TileSpectra,
    source_shape: Shape,
    target_shape: Shape,
    device: torch.device,
) -> StripPlan:
    """Arrange tiles in bands, given the ``segments`` of each axis. Bands are built on demand."""
    *_, rows, cols = segments
    depths = segments[0] if len(segments) == 3 else ()

    def row_of_tiles(leading: Sequence[StripSegment], cols: Sequence[StripSegment]) -> Tensor:
        """The spectra of the tiles at one row and depth, in the layout of a `StripBand`."""
        knots = tuple(segment.knot for segment in leading)
        sizes = tuple(segment.size for segment in leading)
        reversed_axes = range(len(leading) + 2, 1, -1)
        groups = []
        for size, of_one_size in groupby(cols, lambda col: col.size):
            tiles = spectra(knots, [col.knot for col in of_one_size], (*sizes, size))
            groups.append(tiles.permute(1, 0, *reversed_axes).flatten(1, 2))
        return _concatenate(groups, 1)

    def through_depths(row: StripSegment, cols: Sequence[StripSegment]) -> Tensor:
        if not depths:
            return row_of_tiles([row], cols).contiguous()
        return _concatenate([row_of_tiles([depth, row], cols) for depth in depths], -1).contiguous()

    def bands() -> Iterator[StripBand]:
        largest_tile = math.prod(max(segment.size for segment in axis) for axis in segments)
        count = max(batch_pixels(device) // largest_tile, 1)
        for first in range(0, len(cols), count):
            group = cols[first : first + count]
            yield StripBand(group, [through_depths(row, group) for row in rows])

    return StripPlan(depths, rows, bands(), source_shape, target_shape)


def grid_plan(blur: NodePSFs) -> StripPlan:
    """The plan for PSFs whose nodes lie on a grid."""
    psfs, nodes, margin = blur.psfs, blur.nodes, blur.margin
    assert isinstance(nodes, GridNodes)

    def spectra(knots: Shape, cols: list[int], size: Shape) -> Tensor:
        return rfftn(psfs[nodes.index[knots][cols]], size)

    segments = []
    for axis in range(len(margin.frame)):
        windows = nodes.knot_windows(margin, blur.boundary, axis)
        segments.append([_convolution_segment(window, margin, axis, psfs) for window in windows])
    return strip_plan(segments, spectra, margin.scene, margin.frame, psfs.device)


def convolution_plan(kernel: Tensor, margin: Margin) -> StripPlan:
    """The plan for one ``(C, *taps)`` kernel over the whole scene, which is a single tile."""

    def spectra(knots: Shape, cols: list[int], size: Shape) -> Tensor:
        return rfftn(kernel[None], size)

    segments = [
        [_convolution_segment(KnotWindow(0, 0, np.ones(n)), margin, axis, kernel)]
        for axis, n in enumerate(margin.scene)
    ]
    return strip_plan(segments, spectra, margin.scene, margin.frame, kernel.device)


def strip_length(n: int) -> int:
    """The next length that is fast for a 1-D FFT: a multiple of eight with small factors."""
    return 8 * next_fast_len(-(-n // 8), real=n <= _SHORT_FFT)


def windowed_span(start: int, weights: np.ndarray, size: int, like: Tensor) -> WeightedSpan:
    """The span of the pixels from ``start`` on, at the beginning of a buffer of ``size``."""
    padded = torch.from_numpy(np.pad(weights, (0, size - len(weights))))
    pixels = slice(start, start + len(weights))
    return WeightedSpan(pixels, start, padded.to(like.dtype).to(like.device))


def _convolution_segment(
    window: KnotWindow, margin: Margin, axis: int, like: Tensor
) -> StripSegment:
    """The segment from a window of the scene to the part of the frame that it lights."""
    knot, start, weights = window
    lit = convolution_span(start, len(weights), margin.psf_shape[axis], margin.frame[axis])
    size = strip_length(lit.shortest_fft)
    source = windowed_span(start, weights, size, like)
    if len(weights) == margin.scene[axis] and (weights == 1).all():
        source = source._replace(weights=None)  # The whole scene needs no window.
    return StripSegment(knot, size, source, WeightedSpan(lit.pixels, lit.origin, None))
