"""Overlap-add: cut windowed tiles from an image, filter each in a small FFT, add them back.

Hirsch et al., "Efficient Filter Flow for Space-Variant Multiframe Blind Deconvolution". The
windows may have any shape; those of a grid go faster through `pnp_sv.physics.engines.strips`.
"""

import math
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.fft import irfftn, rfftn

from pnp_sv.physics.boundary import Margin, Shape, trailing_index

Box = tuple[slice, ...]


class Window(NamedTuple):
    """The weight of one node over the box of the scene whose first pixel is ``corner``."""

    node: int
    corner: Shape
    weights: np.ndarray

    @property
    def box(self) -> Box:
        return tuple(map(slice, self.corner, np.add(self.corner, self.weights.shape).tolist()))


class Patch(NamedTuple):
    """A box of an image, its place in the FFT buffer, and the weights between the two."""

    image: Box
    buffer: Box
    weights: Tensor | None


class Tile:
    """Carries a window of the scene, its source, to the part of the frame that it lights."""

    def __init__(self, window: Window, margin: Margin, like: Tensor) -> None:
        sides = window.weights.shape
        spans = map(convolution_span, window.corner, sides, margin.psf_shape, margin.frame)
        shortest, pixels, origins = zip(*spans, strict=True)
        weights = torch.from_numpy(window.weights).to(like.dtype).to(like.device)
        lit = tuple(slice(p.start - o, p.stop - o) for p, o in zip(pixels, origins, strict=True))
        self.node, self.size = window.node, tuple(map(fast_length, shortest))
        self.source = Patch(window.box, tuple(map(slice, sides)), weights)
        self.target = Patch(pixels, lit, None)


class Batch:
    """Tiles of one FFT size, which are transformed in one call."""

    def __init__(self, tiles: list[Tile]) -> None:
        self.tiles, self.size, self.nodes = tiles, tiles[0].size, [tile.node for tile in tiles]

    def cut(self, image: Tensor, *, target: bool) -> Tensor:
        """The ``(tiles, B, C, …)`` spectra of the source or target patches of an image."""
        buffers = image.new_zeros(len(self.tiles), *image.shape[:2], *self.size)
        for i, tile in enumerate(self.tiles):
            patch = tile.target if target else tile.source
            _add(buffers[i][trailing_index(patch.buffer)], image[:, :, *patch.image], patch.weights)
        return rfftn(buffers, self.size)

    def paste(self, image: Tensor, spectra: Tensor, *, target: bool) -> None:
        """The reverse of `cut`: add the tiles to an image."""
        for tile, pixels in zip(self.tiles, irfftn(spectra, self.size), strict=True):
            patch = tile.target if target else tile.source
            _add(image[:, :, *patch.image], pixels[:, :, *patch.buffer], patch.weights)


def batched(windows: list[Window], margin: Margin, like: Tensor, pixels: int) -> Iterator[Batch]:
    """The windows' tiles, in batches of up to so many ``pixels``."""
    tiles = sorted((Tile(window, margin, like) for window in windows), key=lambda tile: tile.size)
    for size, same in groupby(tiles, lambda tile: tile.size):
        group, count = list(same), max(pixels // math.prod(size), 1)
        yield from (Batch(group[first : first + count]) for first in range(0, len(group), count))


class TiledFilter:
    """A sum of windowed convolutions with ``(n, C, *taps)`` kernels, and its exact transpose."""

    def __init__(self, windows: list[Window], kernels: Tensor, margin: Margin) -> None:
        self.margin, self.channels = margin, kernels.shape[1]
        batches = batched(windows, margin, kernels, batch_pixels(kernels.device))
        self.parts = [(batch, rfftn(kernels[batch.nodes, None], batch.size)) for batch in batches]

    @property
    def work(self) -> float:
        """As `ShiftVaryingBlur.work` has it. The factor is measured."""
        return 2.2 * sum(len(batch.tiles) * math.prod(batch.size) for batch, _ in self.parts)

    def __call__(self, x: Tensor, *, transpose: bool = False) -> Tensor:
        shape = self.margin.scene if transpose else self.margin.frame
        result = x.new_zeros(len(x), max(x.shape[1], self.channels), *shape)
        for batch, spectra in self.parts:
            filtered = batch.cut(x, target=transpose) * (spectra.conj() if transpose else spectra)
            batch.paste(result, filtered, target=not transpose)
        return result


def _add(total: Tensor, part: Tensor, weights: Tensor | None) -> None:
    if weights is None:
        total.add_(part)
    else:
        total.addcmul_(part, weights)


def fast_length(n: int) -> int:
    """The next length that FFT libraries handle well: a multiple of four with small factors."""
    return 4 * next_fast_len(-(-n // 4), real=True)


def batch_pixels(device: torch.device) -> int:
    """How many to transform in one call: enough to hide its overhead, few enough for a cache."""
    return 2**18 * min(torch.get_num_threads(), 8) if device.type == "cpu" else 2**25


def convolution_span(start: int, n: int, k: int, frame: int) -> tuple[int, slice, int]:
    """Where ``n`` pixels of the scene land along one axis, through a PSF of ``k`` taps.

    Returns the shortest FFT, the pixels of the frame, and the one at which the buffer begins.
    """
    origin = start - (k - 1)
    first, last = max(-origin, 0), min(n + k - 1, frame - origin)
    # What lands outside the frame may wrap round onto itself, which shortens the FFT.
    return max(last, n + k - 1 - first, n, k), slice(origin + first, origin + last), origin
