"""Overlap-add: cut windowed tiles from an image, filter each in a small FFT, add them back.

Hirsch et al., "Efficient Filter Flow for Space-Variant Multiframe Blind Deconvolution". The
windows may have any shape; those of a grid go faster through `pnp_sv.physics.strips`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from pnp_sv.physics.boundary import Shape

Box = tuple[slice, slice]


@dataclass(frozen=True)
class Window:
    """The weight of one node over the box whose first pixel is ``(top, left)``."""

    node: int
    top: int
    left: int
    weights: np.ndarray

    @property
    def box(self) -> Box:
        height, width = self.weights.shape
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    def moved(self, rows: int, cols: int, within: Shape) -> "Window":
        """Shifted, and cut to an image of shape ``within``. The result may be empty."""
        top, left = self.top + rows, self.left + cols
        kept = self.weights[
            max(-top, 0) : max(within[0] - top, 0), max(-left, 0) : max(within[1] - left, 0)
        ]
        return Window(self.node, max(top, 0), max(left, 0), kept)


class Patch(NamedTuple):
    """A box of an image, its place in the FFT buffer, and the weights between the two."""

    image: Box
    buffer: Box
    weights: Tensor | None


class Tile(NamedTuple):
    node: int
    size: Shape
    source: Patch
    target: Patch


@dataclass(frozen=True)
class Batch:
    """Tiles of one FFT size. ``spectra`` is ``(tiles, C, size[0], size[1] // 2 + 1)``."""

    tiles: Sequence[Tile]
    spectra: Tensor


@dataclass(frozen=True)
class TiledFilter:
    """A sum of windowed convolutions, and its exact transpose."""

    batches: Sequence[Batch]
    source_shape: Shape
    target_shape: Shape

    @classmethod
    def build(
        cls,
        tiles: Iterable[Tile],
        spectra: Callable[[list[int], Shape], Tensor],
        shapes: tuple[Shape, Shape],
        device: torch.device,
    ) -> "TiledFilter":
        """Group ``tiles``; ``spectra(nodes, size)`` gives the filters of each group."""
        groups = defaultdict(list)
        for tile in tiles:
            groups[tile.size].append(tile)
        batches = []
        for size, group in groups.items():
            count = max(batch_pixels(device) // (size[0] * size[1]), 1)
            for first in range(0, len(group), count):
                part = group[first : first + count]
                batches.append(Batch(part, spectra([tile.node for tile in part], size)))
        return cls(batches, *shapes)

    def __call__(self, x: Tensor, *, transpose: bool = False) -> Tensor:
        channels = max([x.shape[1], *(batch.spectra.shape[1] for batch in self.batches[:1])])
        shape = self.source_shape if transpose else self.target_shape
        result = x.new_zeros(len(x), channels, *shape)
        for batch in self.batches:
            spectra = batch.spectra.conj() if transpose else batch.spectra
            filtered = cut(x, batch.tiles, target=transpose) * spectra[:, None]
            paste(result, filtered, batch.tiles, target=not transpose)
        return result


def cut(image: Tensor, tiles: Sequence[Tile], *, target: bool) -> Tensor:
    """The ``(tiles, B, C, ·, ·)`` spectra of the tiles' source or target patches of an image."""
    buffers = image.new_zeros(len(tiles), *image.shape[:2], *tiles[0].size)
    for i, tile in enumerate(tiles):
        patch = tile.target if target else tile.source
        _add(buffers[i, :, :, *patch.buffer], image[:, :, *patch.image], patch.weights)
    return torch.fft.rfft2(buffers)


def paste(image: Tensor, spectra: Tensor, tiles: Sequence[Tile], *, target: bool) -> None:
    """The reverse of `cut`: add the tiles to an image."""
    for tile, pixels in zip(tiles, torch.fft.irfft2(spectra, tiles[0].size), strict=True):
        patch = tile.target if target else tile.source
        _add(image[:, :, *patch.image], pixels[:, :, *patch.buffer], patch.weights)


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


def convolution_tile(window: Window, psf_shape: Shape, frame: Shape, like: Tensor) -> Tile:
    """The tile that carries a window of the scene to the part of the frame that it lights."""
    height, width = window.weights.shape
    (tall, rows, top), (wide, cols, left) = map(
        convolution_span, (window.top, window.left), (height, width), psf_shape, frame
    )
    weights = torch.from_numpy(window.weights).to(like.dtype).to(like.device)
    source = Patch(window.box, (slice(0, height), slice(0, width)), weights)
    buffer = slice(rows.start - top, rows.stop - top), slice(cols.start - left, cols.stop - left)
    size = fast_length(tall), fast_length(wide)
    return Tile(window.node, size, source, Patch((rows, cols), buffer, None))
