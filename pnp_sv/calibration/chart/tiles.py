"""The tiles of a picture that a chart is fitted in, and the sharp chart under them.

A fixed number of tiles, spread over the edges, bounds the work whatever the frame's size.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Self

import numpy as np
from scipy import fft, ndimage
from scipy.spatial import KDTree

from pnp_sv.calibration.chart.edges import Edges, Verdict
from pnp_sv.calibration.chart.field import Field
from pnp_sv.calibration.chart.outline import STEPS, Outline
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import hats

# The field counts as linear within a cell, of which there are about this many along the frame.
_CELLS = 16
# A Gaussian blur of this many pixels leaves next to no aliasing.
_UNALIASED = 0.6


@dataclass(frozen=True)
class Tiles:
    """Squares of ``side`` pixels at ``origins``, for PSFs of this ``radius``."""

    shape: Shape
    origins: np.ndarray
    side: int
    radius: int

    @classmethod
    def over(cls, edges: Edges, shape: Shape, radius: int, most: int) -> Self:
        """At ``most`` tiles, each in turn the furthest from the rest. Corners are preferred."""
        side, outline = 16 * max(4, -(-radius // 8)), edges.outline
        places, _ = along(outline, edges.used)
        indices = np.concatenate([outline.points[outline.cornered, -1], places])
        indices = indices.clip(0, np.subtract(shape, 1)) // side
        found, first = np.unique(indices.astype(int), axis=0, return_index=True)
        worth = np.where(first < outline.cornered.sum(), 3.0, 1.0)
        chosen, distances = [], np.full(len(found), float(sum(shape)))
        for _ in range(min(most, len(found))):
            chosen.append(found[np.argmax(worth * distances)])
            distances = np.minimum(distances, np.hypot(*(found - chosen[-1]).T))
        return cls(shape, side * np.array(chosen), side, radius)

    @property
    def cells(self) -> int:
        """The number of cells along a tile's side."""
        return int(2 ** np.log2(_CELLS * self.side / np.prod(self.shape) ** 0.5).round().clip(0, 2))

    @property
    def places(self) -> np.ndarray:
        """The ``(n, side, side, 2)`` row and column of each pixel."""
        return self._grid(np.arange(self.side))

    @property
    def knots(self) -> np.ndarray:
        """The ``(n, cells + 1, cells + 1, 2)`` corners of the cells."""
        return self._grid(self._knots)

    def cut(self, image: np.ndarray, margin: int = 0) -> np.ndarray:
        """The tiles of ``(..., H, W)`` images, whose outermost pixels are repeated beyond them."""
        indices = self.origins[:, :, None] + np.arange(-margin, self.side + margin)
        rows, cols = (indices[:, axis].clip(0, n - 1) for axis, n in enumerate(self.shape))
        return image[..., rows[:, :, None], cols[:, None]]

    def outside(self, margin: int = 0) -> np.ndarray:
        places = self._grid(np.arange(-margin, self.side + margin))
        return np.asarray(((places < 0) | (places >= self.shape)).any(-1))

    def by_cell(self, images: np.ndarray) -> np.ndarray:
        """``(k, side, side)`` images of one tile as ``(cells², k, pixels)``."""
        split = images.reshape(len(images), self.cells, self.side // self.cells, self.cells, -1)
        return split.transpose(1, 3, 0, 2, 4).reshape(self.cells**2, len(images), -1)

    def spectra(self, images: np.ndarray) -> np.ndarray:
        """Those of PSFs, or of tiles with a margin of their radius."""
        size = fft.next_fast_len(self.side + 2 * self.radius, real=True)
        return fft.rfft2(np.float32(images), (size, size))

    def pixels(self, product: np.ndarray) -> np.ndarray:
        """The tiles that a ``product`` of two `spectra` stands for."""
        valid = slice(2 * self.radius, 2 * self.radius + self.side)
        return fft.irfft(fft.ifft(product, axis=-2)[..., valid, :], product.shape[-2])[..., valid]

    def blurred(self, field: Field, scenes: np.ndarray) -> np.ndarray:
        """``(k, n, ·, ·)`` tiles with their margin, as the ``field`` shows them."""
        shares, count = hats(self._knots, np.arange(self.side)), self.cells + 1
        shown, spectra = np.zeros((*scenes.shape[:2], self.side, self.side)), self.spectra(scenes)
        for down, across in product(range(count), repeat=2):
            transfer = self.spectra(field.gathering(self.knots[:, down, across]))
            shown += np.outer(shares[down], shares[across]) * self.pixels(spectra * transfer)
        return shown

    def sharp(self, outline: Outline) -> tuple[np.ndarray, np.ndarray]:
        """The chart's light averaged over each pixel, and the change that takes out its aliasing.

        A lens blurs before the pixels sample, so a picture has less aliasing than any blur of
        those averages has. A PSF that had to explain this would get notches in its spectrum.
        """
        margin = self.radius + 4
        fine = np.zeros((len(self.origins), *[2 * (self.side + 2 * margin)] * 2), np.float32)
        for down, across in product((0, 1), repeat=2):
            dark = outline.darkness(self.shape, (down / 2, across / 2))
            fine[:, down::2, across::2] = 1 - self.cut(dark, margin)
        averages = fine[:, 8:-8:2, 8:-8:2]
        return averages, self._unaliasing @ fine @ self._unaliasing.T - averages

    def doubtful(self, edges: Edges, hidden: np.ndarray) -> np.ndarray:
        """Where the scene is unknown, in the tiles and their margin."""
        marks = hidden.copy()
        places, _ = along(edges.outline, ~edges.used & (edges.verdicts != Verdict.RIM))
        marks[*places.round().astype(int).clip(0, np.subtract(self.shape, 1)).T] = True
        marks = self.cut(marks, self.radius) | self.outside(self.radius)
        return ndimage.maximum_filter(marks, (1, 5, 5))

    def nearest(self, edges: Edges) -> np.ndarray:
        """The index of the used side that is nearest to each pixel, or -1 if that is far."""
        places, sides = along(edges.outline, edges.used)
        found = KDTree(places).query(self.places, distance_upper_bound=1.5 * self.radius)[1]
        return np.append(sides, -1)[found]

    @property
    def _knots(self) -> np.ndarray:
        return np.linspace(0, self.side, self.cells + 1) - 0.5

    def _grid(self, steps: np.ndarray) -> np.ndarray:
        return self.origins[:, None, None] + np.stack(np.meshgrid(steps, steps, indexing="ij"), -1)

    @cached_property
    def _unaliasing(self) -> np.ndarray:
        """From half pixels to whole ones. A frequency is weakened against the one it folds onto."""
        count = self.side + 2 * self.radius + 8
        f = fft.rfftfreq(2 * count, 0.5)
        taps = fft.irfft(np.exp(-2 * (np.pi * _UNALIASED) ** 2 * (f**2 - (1 - f) ** 2).clip(0)))
        return taps.astype(np.float32)[2 * np.arange(4, count - 4)[:, None] - np.arange(2 * count)]


def along(outline: Outline, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Places about two pixels apart on the sides that ``which`` marks, and the side of each."""
    counts = np.where(which, outline.lengths // 2 + 1, 0).astype(int)
    sides = np.repeat(np.arange(len(counts)), counts)
    ranks = np.arange(len(sides)) - (counts.cumsum() - counts)[sides]
    step, beyond = np.divmod((ranks + 0.5) / counts[sides] * (len(STEPS) - 1), 1)
    before, after = (outline.points[sides, step.astype(int) + k] for k in (0, 1))
    return before + beyond[:, None] * (after - before), sides
