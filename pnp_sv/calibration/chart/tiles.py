"""The tiles of a picture in which a chart is fitted, and the sharp chart under them.

A fixed number of tiles, spread over the edges, bounds the work whatever the frame's size. A tile
needs the scene in a margin of the PSFs' radius around it.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from scipy import fft, ndimage
from scipy.spatial import KDTree

from pnp_sv.calibration.chart.edges import Edges, EdgeVerdict
from pnp_sv.calibration.chart.field import ChartField
from pnp_sv.calibration.chart.outline import Outline
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import hat_functions

# The constants of this module are heuristics.
# A tile with a corner of the chart in it is worth this many times one with only an edge.
_CORNER_PRIORITY = 3.0
# The field is taken to be bilinear within a cell. About this many cells lie along the frame.
_CELLS_PER_FRAME = 16
# A Gaussian blur with this σ, in pixels, leaves almost no aliasing.
_ALIAS_FREE_SIGMA = 0.6
# The filter that removes aliasing needs this many more pixels on each side of a tile's margin.
_FILTER_MARGIN = 4


class SharpChart(NamedTuple):
    """The chart in each tile and its margin, from 0 for dark to 1 for light.

    ``averages`` is its mean over each pixel. Adding ``dealiasing`` takes the aliasing out of that.
    """

    averages: np.ndarray
    dealiasing: np.ndarray


@dataclass(frozen=True)
class ChartTiles:
    """Squares of ``side`` pixels at ``origins`` in a frame of ``shape``, for PSFs of ``radius``."""

    shape: Shape
    origins: np.ndarray
    side: int
    radius: int

    @classmethod
    def covering(cls, edges: Edges, shape: Shape, radius: int, max_tiles: int) -> Self:
        """Choose tiles on the used edges, each in turn as far as possible from those before."""
        # The side is a multiple of 16 pixels, and is at least 64 and at least twice the radius.
        side = 16 * max(4, -(-radius // 8))
        outline = edges.outline
        corners = outline.points[outline.cornered, -1]
        edge_places, _ = outline.sample(edges.used)
        indices = np.concatenate([corners, edge_places]).clip(0, np.subtract(shape, 1)) // side
        candidates, first_place = np.unique(indices.astype(int), axis=0, return_index=True)
        priorities = np.where(first_place < len(corners), _CORNER_PRIORITY, 1.0)
        distances = np.full(len(candidates), float(sum(shape)))
        chosen = []
        for _ in range(min(max_tiles, len(candidates))):
            chosen.append(candidates[np.argmax(priorities * distances)])
            distances = np.minimum(distances, np.hypot(*(candidates - chosen[-1]).T))
        return cls(shape, side * np.array(chosen), side, radius)

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def cells(self) -> int:
        """The number of cells along a tile's side: 1, 2 or 4."""
        ideal = _CELLS_PER_FRAME * self.side / np.prod(self.shape) ** 0.5
        return int(2 ** np.log2(ideal).round().clip(0, 2))

    @property
    def places(self) -> np.ndarray:
        """The ``(n, side, side, 2)`` row and column of each pixel."""
        return self._grid(np.arange(self.side))

    @property
    def cell_corners(self) -> np.ndarray:
        """The ``(n, cells + 1, cells + 1, 2)`` rows and columns of the cells' corners."""
        return self._grid(self._cell_borders)

    def cut(self, image: np.ndarray, margin: int = 0) -> np.ndarray:
        """The tiles of ``(..., H, W)`` images. Beyond the frame, its outermost pixels repeat."""
        indices = self.origins[:, :, None] + np.arange(-margin, self.side + margin)
        rows = indices[:, 0].clip(0, self.shape[0] - 1)
        cols = indices[:, 1].clip(0, self.shape[1] - 1)
        return image[..., rows[:, :, None], cols[:, None]]

    def outside(self, margin: int = 0) -> np.ndarray:
        """A mask of the pixels of each tile and its ``margin`` that lie outside the frame."""
        places = self._grid(np.arange(-margin, self.side + margin))
        return np.asarray(((places < 0) | (places >= self.shape)).any(-1))

    def by_cell(self, images: np.ndarray) -> np.ndarray:
        """Rearrange ``(k, side, side)`` images of one tile as ``(cells², k, pixels)``."""
        split = images.reshape(len(images), self.cells, self.side // self.cells, self.cells, -1)
        return split.transpose(1, 3, 0, 2, 4).reshape(self.cells**2, len(images), -1)

    def spectra(self, images: np.ndarray) -> np.ndarray:
        """The FFTs of PSFs or of tiles with their margin, at a size that both share."""
        size = fft.next_fast_len(self.side + 2 * self.radius, real=True)
        return fft.rfft2(np.float32(images), (size, size))

    def convolved(self, scenes: np.ndarray, psfs: np.ndarray) -> np.ndarray:
        """The ``(..., side, side)`` blurred tiles, from the `spectra` of scenes and of PSFs."""
        spectra = scenes * psfs
        valid = slice(2 * self.radius, 2 * self.radius + self.side)
        rows = fft.ifft(spectra, axis=-2)[..., valid, :]
        return fft.irfft(rows, spectra.shape[-2])[..., valid]

    def blur(self, field: ChartField, scenes: np.ndarray) -> np.ndarray:
        """Blur k sets of tiles with their margin, to give ``(k, n, side, side)`` images."""
        weights = hat_functions(self._cell_borders, np.arange(self.side))
        spectra = self.spectra(scenes)
        blurred = np.zeros((*scenes.shape[:2], self.side, self.side))
        for down, across in product(range(self.cells + 1), repeat=2):
            psfs = self.spectra(field.gather_psfs(self.cell_corners[:, down, across]))
            blurred += np.outer(weights[down], weights[across]) * self.convolved(spectra, psfs)
        return blurred

    def render(self, outline: Outline) -> SharpChart:
        """Draw the sharp chart, and the change that takes out its aliasing.

        A lens blurs before the pixels sample, so a picture has less aliasing than any blur of the
        pixels' averages has. A PSF that had to explain this would get notches in its spectrum.
        """
        margin = self.radius + _FILTER_MARGIN
        size = 2 * (self.side + 2 * margin)
        # These are averages over whole pixels, at every half pixel.
        fine = np.zeros((len(self), size, size), np.float32)
        for down, across in product((0, 1), repeat=2):
            dark = outline.darkness(self.shape, (down / 2, across / 2))
            fine[:, down::2, across::2] = 1 - self.cut(dark, margin)
        inner = slice(2 * _FILTER_MARGIN, -2 * _FILTER_MARGIN, 2)
        averages = fine[:, inner, inner]
        return SharpChart(averages, self._decimation @ fine @ self._decimation.T - averages)

    def unknown_scene(self, edges: Edges, hidden: np.ndarray) -> np.ndarray:
        """Where, in the tiles and their margin, the chart is hidden or near a rejected edge."""
        unknown = hidden.copy()
        places, _ = edges.outline.sample(~edges.used & (edges.verdicts != EdgeVerdict.RIM))
        unknown[*places.round().astype(int).clip(0, np.subtract(self.shape, 1)).T] = True
        unknown = self.cut(unknown, self.radius) | self.outside(self.radius)
        return ndimage.maximum_filter(unknown, (1, 5, 5))

    def nearest_sides(self, edges: Edges) -> np.ndarray:
        """For each pixel, the index of the nearest used side, or -1 if that is beyond the blur."""
        places, sides = edges.outline.sample(edges.used)
        _, nearest = KDTree(places).query(self.places, distance_upper_bound=1.5 * self.radius)
        return np.append(sides, -1)[nearest]

    @property
    def _cell_borders(self) -> np.ndarray:
        return np.linspace(0, self.side, self.cells + 1) - 0.5

    def _grid(self, steps: np.ndarray) -> np.ndarray:
        return self.origins[:, None, None] + np.stack(np.meshgrid(steps, steps, indexing="ij"), -1)

    @cached_property
    def _decimation(self) -> np.ndarray:
        """The matrix that takes half pixels to whole ones along an axis, with less aliasing.

        A frequency f above Nyquist folds onto 1 − f. The filter weakens it by as much as a Gaussian
        blur would, relative to that lower frequency, and leaves those below Nyquist as they are.
        """
        size = self.side + 2 * (self.radius + _FILTER_MARGIN)
        f = fft.rfftfreq(2 * size, 0.5)
        gains = np.exp(-2 * (np.pi * _ALIAS_FREE_SIGMA) ** 2 * (f**2 - (1 - f) ** 2).clip(0))
        outputs = np.arange(_FILTER_MARGIN, size - _FILTER_MARGIN)
        return fft.irfft(gains).astype(np.float32)[2 * outputs[:, None] - np.arange(2 * size)]
