"""Overlap-add: cut windowed tiles from an image, filter each in a small FFT, add them back.

Hirsch et al., "Efficient Filter Flow for Space-Variant Multiframe Blind Deconvolution". The
windows may have any shape; those of a grid go faster through `pnp_sv.physics.engines.strips`.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from scipy.fft import next_fast_len
from torch import Tensor
from torch.fft import irfftn, rfftn

from pnp_sv.physics.boundary import Boundary, Margin, trailing_index
from pnp_sv.physics.nodes import Nodes, NodeWindow

# The `Engine.cost` of one pixel of a tile's FFT, which was measured.
_COST_PER_PIXEL = 2.2
# The pixels to transform in one call, as heuristics. A CPU's batch must fit its threads' caches,
# and a GPU's must be large enough to hide the overhead of the call.
_BATCH_PER_THREAD = 2**18
_MAX_BATCH_THREADS = 8
_BATCH_ON_GPU = 2**25


@dataclass(frozen=True)
class NodePSFs:
    """A blur in which each source pixel spreads by its mix of ``(n, C, *taps)`` PSFs at nodes."""

    psfs: Tensor
    nodes: Nodes
    margin: Margin
    boundary: Boundary


class TilePatch(NamedTuple):
    """A box of an image, its box in the FFT's buffer, and the weights between the two."""

    image: tuple[slice, ...]
    buffer: tuple[slice, ...]
    weights: Tensor | None


class WindowTile:
    """One node's FFT, from its ``source`` in the scene to the ``target`` that it lights."""

    def __init__(self, window: NodeWindow, margin: Margin, like: Tensor) -> None:
        sides = window.weights.shape
        spans = list(map(convolution_span, window.corner, sides, margin.psf_shape, margin.frame))
        weights = torch.from_numpy(window.weights).to(like.dtype).to(like.device)
        self.node = window.node
        self.size = tuple(fast_length(span.shortest_fft) for span in spans)
        self.source = TilePatch(window.box, tuple(map(slice, sides)), weights)
        in_frame = tuple(span.pixels for span in spans)
        in_buffer = tuple(slice(s.pixels.start - s.origin, s.pixels.stop - s.origin) for s in spans)
        self.target = TilePatch(in_frame, in_buffer, None)


class TileBatch:
    """Tiles of one FFT size, which are transformed in one call."""

    def __init__(self, tiles: list[WindowTile]) -> None:
        self.tiles = tiles
        self.size = tiles[0].size
        self.nodes = [tile.node for tile in tiles]

    def cut(self, image: Tensor, *, target: bool) -> Tensor:
        """The ``(tiles, B, C, …)`` spectra of the source or target patches of an image."""
        buffers = image.new_zeros(len(self.tiles), *image.shape[:2], *self.size)
        for i, tile in enumerate(self.tiles):
            patch = tile.target if target else tile.source
            _add(buffers[i][trailing_index(patch.buffer)], image[:, :, *patch.image], patch.weights)
        return rfftn(buffers, self.size)

    def paste(self, image: Tensor, spectra: Tensor, *, target: bool) -> None:
        """Transform the tiles' spectra back, and add their source or target patches to an image."""
        for tile, buffer in zip(self.tiles, irfftn(spectra, self.size), strict=True):
            patch = tile.target if target else tile.source
            _add(image[:, :, *patch.image], buffer[:, :, *patch.buffer], patch.weights)


def tile_batches(
    windows: list[NodeWindow], margin: Margin, like: Tensor, pixels: int
) -> Iterator[TileBatch]:
    """Group the windows' tiles by FFT size, in batches of up to so many ``pixels``."""
    tiles = [WindowTile(window, margin, like) for window in windows]
    tiles.sort(key=lambda tile: tile.size)
    for size, of_one_size in groupby(tiles, lambda tile: tile.size):
        group = list(of_one_size)
        count = max(pixels // math.prod(size), 1)
        for first in range(0, len(group), count):
            yield TileBatch(group[first : first + count])


class TileEngine:
    """The `Engine` for nodes at any positions, with one FFT for each node's window."""

    def __init__(self, blur: NodePSFs) -> None:
        psfs = blur.psfs
        self.margin = blur.margin
        self.channels = psfs.shape[1]
        windows = blur.nodes.windows(blur.margin, blur.boundary)
        self.batches = list(tile_batches(windows, blur.margin, psfs, batch_pixels(psfs.device)))
        self.spectra = [rfftn(psfs[batch.nodes, None], batch.size) for batch in self.batches]

    @property
    def cost(self) -> float:
        pixels = sum(len(batch.tiles) * math.prod(batch.size) for batch in self.batches)
        return _COST_PER_PIXEL * pixels

    def forward(self, scene: Tensor) -> Tensor:
        frame = scene.new_zeros(len(scene), max(scene.shape[1], self.channels), *self.margin.frame)
        for batch, spectra in zip(self.batches, self.spectra, strict=True):
            batch.paste(frame, batch.cut(scene, target=False) * spectra, target=True)
        return frame

    def adjoint(self, frame: Tensor) -> Tensor:
        scene = frame.new_zeros(len(frame), max(frame.shape[1], self.channels), *self.margin.scene)
        for batch, spectra in zip(self.batches, self.spectra, strict=True):
            batch.paste(scene, batch.cut(frame, target=True) * spectra.conj(), target=False)
        return scene


def _add(total: Tensor, addend: Tensor, weights: Tensor | None) -> None:
    if weights is None:
        total.add_(addend)
    else:
        total.addcmul_(addend, weights)


def fast_length(n: int) -> int:
    """The next length that FFT libraries handle well: a multiple of four with small factors."""
    return 4 * next_fast_len(-(-n // 4), real=True)


def batch_pixels(device: torch.device) -> int:
    """The number of pixels to transform in one call on this device."""
    if device.type != "cpu":
        return _BATCH_ON_GPU
    return _BATCH_PER_THREAD * min(torch.get_num_threads(), _MAX_BATCH_THREADS)


class ConvolutionSpan(NamedTuple):
    """Where a run of the scene's pixels lands in the frame, along one axis."""

    shortest_fft: int
    #: The pixels of the frame that receive light.
    pixels: slice
    #: The pixel of the frame at which the FFT's buffer begins. It may be negative.
    origin: int


def convolution_span(start: int, length: int, taps: int, frame: int) -> ConvolutionSpan:
    """Follow ``length`` pixels of the scene from ``start`` through a PSF to a ``frame``'s axis."""
    origin = start - (taps - 1)
    full_length = length + taps - 1
    first = max(-origin, 0)
    stop = min(full_length, frame - origin)
    # What lands outside the frame may wrap round onto itself, which shortens the FFT.
    shortest_fft = max(stop, full_length - first, length, taps)
    return ConvolutionSpan(shortest_fft, slice(origin + first, origin + stop), origin)
