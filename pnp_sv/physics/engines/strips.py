"""Overlap-add for windows on a grid, one axis at a time.

Such a window is a row's weight times a column's. All the tiles of a column can therefore share
their transforms along the rows, and be cut apart only for those down the columns. That takes a
third fewer transforms than separate tiles, and a few large operations in place of many small ones.
A volume has a third step, along Z, which all its depths take from the same lateral transforms.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, repeat
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor
from torch.fft import fft, fftfreq, ifft, irfft, rfft, rfftfreq

from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.engines.tiles import batch_pixels, convolution_span

Filter = TypeVar("Filter")


class Span(NamedTuple):
    """Pixels along one axis, and their weights. An FFT's buffer begins at pixel ``origin``."""

    pixels: slice
    origin: int
    weights: Tensor | None

    @property
    def window(self) -> Tensor:
        """The weights of ``pixels`` alone."""
        assert self.weights is not None
        return self.weights[: self.pixels.stop - self.pixels.start]

    def read(self, image: Tensor, size: int) -> Tensor:
        """The buffer. Where there are no weights, what lies beyond ``pixels`` does no harm."""
        before, after = max(-self.origin, 0), max(self.origin + size - image.shape[-1], 0)
        buffer = image[..., self.origin + before : self.origin + size - after]
        buffer = F.pad(buffer, (before, after)) if before or after else buffer
        return buffer if self.weights is None else buffer * self.weights

    def add(self, image: Tensor, buffer: Tensor) -> None:
        used = slice(self.pixels.start - self.origin, self.pixels.stop - self.origin)
        if self.weights is None:
            image[..., self.pixels].add_(buffer[..., used])
        else:
            image[..., self.pixels].addcmul_(buffer[..., used], self.window)


class Segment(NamedTuple):
    """One window along one axis, with the ``knot`` that it belongs to and its FFT's ``size``."""

    knot: int
    size: int
    source: Span
    target: Span

    def reversed(self) -> "Segment":
        return self._replace(source=self.target, target=self.source)


class Band(NamedTuple):
    """Neighbouring columns of tiles, which are filtered together.

    ``spectra`` has one ``(C, the columns' frequencies end to end, size)`` for each row of tiles.
    In a volume it has a last axis too: the depths' frequencies, end to end.
    """

    cols: Sequence[Segment]
    spectra: Sequence[Tensor]

    @property
    def counts(self) -> list[int]:
        return [col.size // 2 + 1 for col in self.cols]

    def squared_frequencies(self, row: Segment) -> Tensor:
        across = torch.cat([rfftfreq(col.size) for col in self.cols])
        return across[:, None].square() + fftfreq(row.size).square()


@dataclass(frozen=True)
class StripFilter:
    """A sum of windowed convolutions, and its exact transpose."""

    rows: Sequence[Segment]
    bands: Sequence[Band]
    source_shape: Shape
    target_shape: Shape
    depths: Sequence[Segment] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "bands", list(self.bands))  # They may come one at a time.

    @property
    def work(self) -> float:
        """As `ShiftVaryingBlur.work` has it. The factor is measured."""
        return 3 * sum(spectra[0].numel() for band in self.bands for spectra in band.spectra)

    def mapped(self, change: Callable[[Tensor, Segment, Band], Tensor]) -> "StripFilter":
        """The same tiles with other filters, computed from the present ones."""
        bands = [
            Band(band.cols, list(map(change, band.spectra, self.rows, repeat(band))))
            for band in self.bands
        ]
        return replace(self, bands=bands)

    @cached_property
    def transposed(self) -> "StripFilter":
        # A volume's spectra are too large to hold twice.
        conjugate = torch.conj if self.depths else torch.conj_physical
        with torch.inference_mode(False):
            bands = [
                Band([col.reversed() for col in cols], list(map(conjugate, spectra)))
                for cols, spectra in self.bands
            ]
        rows, depths = ([part.reversed() for part in axis] for axis in (self.rows, self.depths))
        return StripFilter(rows, bands, self.target_shape, self.source_shape, depths)

    def __call__(self, x: Tensor, *, transpose: bool = False) -> Tensor:
        if transpose:
            return self.transposed(x)
        channels = max(x.shape[1], len(self.bands[0].spectra[0]))
        x = x.expand(-1, channels, *x.shape[2:])
        result = x.new_zeros(len(x), channels, *self.target_shape)
        for band in self.bands:
            # In between, the last two axes are the frequency along the rows, and the row.
            mixed = [
                torch.cat([rfft(c.source.read(x[:, :, slab], c.size)).mT for c in band.cols], -2)
                for slab in self._pieces(x.shape[2], x)
            ]
            filtered = [
                self._down(_joined([slab[..., part, :] for slab in mixed], 2), band, part)
                for part in self._pieces(sum(band.counts), *mixed)
            ]
            del mixed
            for slab in self._pieces(result.shape[2], result):
                strips = _joined([part[:, :, slab] for part in filtered], -2).split(band.counts, -2)
                for col, strip in zip(band.cols, strips, strict=True):
                    col.target.add(result[:, :, slab], irfft(strip.mT.contiguous(), col.size))
        return result

    def _down(self, strip: Tensor, band: Band, frequencies: slice) -> Tensor:
        """Filter some ``frequencies`` of a band down its columns, and through its depth."""
        *planes, height, _ = self.target_shape
        sides = *strip.shape[:2], *planes, strip.shape[-2]
        filtered = strip.new_zeros(*sides, _skewed(height))[..., :height]
        for row, spectra in zip(self.rows, band.spectra, strict=True):
            tiles, own = fft(row.source.read(strip, row.size)), spectra[:, frequencies]
            row.target.add(filtered, ifft(self._deep(tiles, own) if planes else tiles.mul_(own)))
        return filtered

    def _deep(self, tiles: Tensor, spectra: Tensor) -> Tensor:
        lines = tiles.movedim(2, -1).contiguous()
        filtered = lines.new_zeros(*lines.shape[:-1], self.target_shape[0])
        sizes = [depth.size for depth in self.depths]
        for depth, own in zip(self.depths, spectra.split(sizes, -1), strict=True):
            depth.target.add(filtered, ifft(fft(depth.source.read(lines, depth.size)).mul_(own)))
        return filtered.movedim(-1, 2).contiguous()

    def _pieces(self, length: int, *whole: Tensor) -> list[slice]:
        """Cuts an axis of a volume into pieces that stay in cache. An image is one piece."""
        if not self.depths:
            return [slice(None)]
        size = sum(part.numel() * part.element_size() for part in whole) // 4
        step = max(length * batch_pixels(whole[0].device) // size, 1)
        return [slice(first, first + step) for first in range(0, length, step)]


def strip_filter(
    kind: Callable[..., Filter],
    segments: Sequence[Sequence[Segment]],
    spectra: Callable[[Shape, list[int], Shape], Tensor],
    shapes: tuple[Shape, Shape],
    like: Tensor,
) -> Filter:
    """A `StripFilter`, or another ``kind`` that takes its arguments.

    ``segments`` are those of each axis. ``spectra(knots, cols, size)`` gives the
    ``(n, C, …)`` half spectra at the ``knots`` of the other axes and at these of the last.
    """
    depths, rows, cols = ((), *segments)[-3:]

    def along(outer: Sequence[Segment], cols: Sequence[Segment]) -> Tensor:
        knots, sizes = tuple(s.knot for s in outer), tuple(s.size for s in outer)
        parts = (
            spectra(knots, [col.knot for col in same], (*sizes, size))
            for size, same in groupby(cols, lambda col: col.size)
        )
        backwards = range(len(outer) + 2, 1, -1)
        return _joined([part.permute(1, 0, *backwards).flatten(1, 2) for part in parts], 1)

    def of_row(row: Segment, cols: Sequence[Segment]) -> Tensor:
        outers: list[Sequence[Segment]] = [(depth, row) for depth in depths] or [(row,)]
        return _joined([along(outer, cols) for outer in outers], -1).contiguous()

    tile = math.prod(max(segment.size for segment in axis) for axis in segments)
    count = max(batch_pixels(like.device) // tile, 1)
    groups = [cols[first : first + count] for first in range(0, len(cols), count)]
    bands = (Band(group, [of_row(row, group) for row in rows]) for group in groups)
    return kind(rows, bands, *shapes, depths)


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _skewed(n: int) -> int:
    """An odd number of cache lines. Rows a power of two apart evict each other when transposed."""
    return n + (8 - n) % 16


def strip_length(n: int) -> int:
    """The next length that is fast in one dimension. Factors of 7 and 11 pay only in long ones."""
    return 8 * next_fast_len(-(-n // 8), real=n <= 128)


def windowed_span(start: int, weights: np.ndarray, size: int, like: Tensor) -> Span:
    padded = torch.from_numpy(np.pad(weights, (0, size - len(weights))))
    return Span(slice(start, start + len(weights)), start, padded.to(like.dtype).to(like.device))


def convolution_segment(
    knot: int, start: int, weights: np.ndarray, k: int, frame: int, like: Tensor
) -> Segment:
    """Carries a window of the scene to the part of the frame that a PSF of ``k`` taps lights."""
    shortest, pixels, origin = convolution_span(start, len(weights), k, frame)
    size = strip_length(shortest)
    source = windowed_span(start, weights, size, like)
    if len(weights) == frame + k - 1 and (weights == 1).all():  # The whole scene needs no window.
        source = source._replace(weights=None)
    return Segment(knot, size, source, Span(pixels, origin, None))
