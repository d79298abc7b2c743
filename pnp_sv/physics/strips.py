"""Overlap-add for windows on a grid, one axis at a time.

Such a window is a row's weight times a column's. All the tiles of a column can therefore share
their transforms along the rows, and be cut apart only for those down the columns. That takes a
third fewer transforms than separate tiles, and a few large operations in place of many small ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby, repeat
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import next_fast_len
from torch import Tensor
from torch.fft import fft, fftfreq, ifft, irfft, rfft, rfftfreq

from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.tiles import batch_pixels, convolution_span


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

    def read(self, padded: Tensor, offset: int, size: int) -> Tensor:
        """The buffer. Where there are no weights, what lies beyond ``pixels`` does no harm."""
        buffer = padded.narrow(-1, self.origin + offset, size)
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

    @classmethod
    def build(
        cls,
        rows: Sequence[Segment],
        cols: Sequence[Segment],
        spectra: Callable[[int, list[int], Shape], Tensor],
        shapes: tuple[Shape, Shape],
        like: Tensor,
    ) -> "StripFilter":
        """``spectra(row, cols, size)`` gives the ``(n, C, ·, ·)`` half spectra at those knots."""

        def along(row: Segment, cols: Sequence[Segment]) -> Tensor:
            parts = (
                spectra(row.knot, [col.knot for col in same], (row.size, size))
                for size, same in groupby(cols, lambda col: col.size)
            )
            return torch.cat([part.permute(1, 0, 3, 2).flatten(1, 2) for part in parts], 1)

        tile = max(row.size for row in rows) * max(col.size for col in cols)
        count = max(batch_pixels(like.device) // tile, 1)
        groups = [cols[first : first + count] for first in range(0, len(cols), count)]
        bands = [Band(group, [along(row, group) for row in rows]) for group in groups]
        return cls(rows, bands, *shapes)

    def mapped(self, change: Callable[[Tensor, Segment, Band], Tensor]) -> "StripFilter":
        """The same tiles with other filters, computed from the present ones."""
        bands = [
            Band(band.cols, list(map(change, band.spectra, self.rows, repeat(band))))
            for band in self.bands
        ]
        return replace(self, bands=bands)

    @cached_property
    def transposed(self) -> "StripFilter":
        with torch.inference_mode(False):
            bands = [
                Band([col.reversed() for col in cols], [part.conj_physical() for part in spectra])
                for cols, spectra in self.bands
            ]
        rows = [row.reversed() for row in self.rows]
        return StripFilter(rows, bands, self.target_shape, self.source_shape)

    def __call__(self, x: Tensor, *, transpose: bool = False) -> Tensor:
        if transpose:
            return self.transposed(x)
        top, bottom = _overhang(self.rows, x.shape[2])
        left, right = _overhang([col for band in self.bands for col in band.cols], x.shape[3])
        channels = max(x.shape[1], len(self.bands[0].spectra[0]))
        padded = F.pad(x, (left, right, top, bottom)).expand(-1, channels, -1, -1)
        height, width = self.target_shape
        result = x.new_zeros(len(x), channels, height, width)
        for band in self.bands:
            # In between, the last two axes are the frequency along the rows, and the row.
            strips = [rfft(col.source.read(padded, left, col.size)).mT for col in band.cols]
            mixed = torch.cat(strips, 2)
            filtered = mixed.new_zeros(*mixed.shape[:3], _skewed(height))[..., :height]
            for row, spectra in zip(self.rows, band.spectra, strict=True):
                tiles = fft(row.source.read(mixed, top, row.size))
                row.target.add(filtered, ifft(tiles.mul_(spectra)))
            for col, strip in zip(band.cols, filtered.split(band.counts, 2), strict=True):
                col.target.add(result, irfft(strip.mT.contiguous(), col.size))
        return result


def _skewed(n: int) -> int:
    """An odd number of cache lines. Rows a power of two apart evict each other when transposed."""
    return n + (8 - n) % 16


def _overhang(segments: Sequence[Segment], length: int) -> tuple[int, int]:
    before = max(-segment.source.origin for segment in segments)
    after = max(segment.source.origin + segment.size for segment in segments) - length
    return max(before, 0), max(after, 0)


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
    return Segment(knot, size, source, Span(pixels, origin, None))
