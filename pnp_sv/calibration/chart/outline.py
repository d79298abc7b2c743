"""The outline of a chart's dark parts, and the sharp picture that it describes."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pnp_sv.physics.boundary import Shape

#: The positions of a side's points along it, from -1 at its start to 1 at its end.
SIDE_COORDINATES = np.linspace(-1, 1, 17)
POINTS_PER_SIDE = len(SIDE_COORDINATES)


@dataclass(frozen=True)
class Outline:
    """Closed loops of sides. With rows running down, the dark is on the left of each side.

    Attributes:
        points: The ``(n, POINTS_PER_SIDE, 2)`` rows and columns along each side.
        following: For each side, the index of the next one in its loop.
        cornered: Whether a side and the next meet in a sharp corner.
    """

    points: np.ndarray
    following: np.ndarray
    cornered: np.ndarray

    @property
    def midpoints(self) -> np.ndarray:
        return self.points[:, POINTS_PER_SIDE // 2]

    @property
    def chords(self) -> np.ndarray:
        """The vector from the start of each side to its end."""
        return self.points[:, -1] - self.points[:, 0]

    @property
    def lengths(self) -> np.ndarray:
        return np.hypot(*self.chords.T) + 1e-9

    @property
    def normals(self) -> np.ndarray:
        """Unit vectors from the dark to the light."""
        return self.chords[:, ::-1] * (1, -1) / self.lengths[:, None]

    def moved(self, offsets: np.ndarray) -> Self:
        """Move each point towards the light by its offset, and each corner to where sides cross."""
        points = self.points + offsets[..., None] * self.normals[:, None]
        before, after = np.flatnonzero(self.cornered), self.following[self.cornered]
        end, start = points[before, -1], points[after, 0]
        # The directions are taken an eighth of a side long, just short of the corner.
        incoming = points[before, -2] - points[before, -4]
        outgoing = points[after, 3] - points[after, 1]
        extension = _cross(start - end, outgoing) / (_cross(incoming, outgoing) + 1e-12)
        # A side may lose half of its length, or double it.
        extension = extension.clip(-4, 8)
        points[before, -1] = points[after, 0] = end + extension[:, None] * incoming
        return replace(self, points=points)

    def sample(self, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Places about two pixels apart on the sides that ``which`` marks, and their sides."""
        counts = np.where(which, self.lengths // 2 + 1, 0).astype(int)
        sides = np.repeat(np.arange(len(counts)), counts)
        position = (_ranks(counts) + 0.5) / counts[sides] * (POINTS_PER_SIDE - 1)
        index, fraction = np.divmod(position, 1)
        before = self.points[sides, index.astype(int)]
        after = self.points[sides, index.astype(int) + 1]
        return before + fraction[:, None] * (after - before), sides

    def darkness(self, shape: Shape, shift: tuple[float, float] = (0, 0)) -> np.ndarray:
        """The fraction of each pixel that is dark, for pixels whose centres are moved by ``shift``.

        By Green's theorem, each piece of the outline adds its signed height to all that lies to
        its right.
        """
        # In these coordinates, the borders of the pixels are at whole numbers.
        paths = np.concatenate([self.points, self.points[self.following, :1]], 1) + 0.5 - shift
        starts, steps = _split_at_pixel_borders(
            paths[:, :-1].reshape(-1, 2), np.diff(paths, axis=1).reshape(-1, 2)
        )
        midpoints, heights = starts + steps / 2, steps[:, 0]
        rows = np.floor(midpoints[:, 0]).astype(int).clip(-1, shape[0]) + 1
        cols, fraction = np.divmod(midpoints[:, 1].clip(0, shape[1]), 1)
        # The extra rows and columns receive the pieces that lie outside the frame.
        changes = np.zeros((shape[0] + 2, shape[1] + 2), np.float32)
        np.add.at(changes, (rows, cols.astype(int)), np.float32(heights * (1 - fraction)))
        np.add.at(changes, (rows, cols.astype(int) + 1), np.float32(heights * fraction))
        return changes.cumsum(1, out=changes)[1:-1, :-2]


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return first[:, 0] * second[:, 1] - first[:, 1] * second[:, 0]


def _ranks(counts: np.ndarray) -> np.ndarray:
    """The ranges from 0 to each of the ``counts``, joined: (2, 3) gives (0, 1, 0, 1, 2)."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def _split_at_pixel_borders(starts: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut line segments wherever a coordinate is whole. Each has an ``(n, 2)`` start and step."""
    counts = np.ceil(abs(steps).max(1)).astype(int)
    steps = np.repeat(steps / counts.clip(1)[:, None], counts, 0)
    starts = np.repeat(starts, counts, 0) + _ranks(counts)[:, None] * steps
    # Each step is at most one pixel long here, so it crosses at most one border of each axis.
    borders = np.floor(np.maximum(starts, starts + steps))
    crossings = np.sort(((borders - starts) / np.where(steps, steps, np.inf)).clip(0, 1))
    fractions = np.column_stack([np.zeros(len(steps)), crossings, np.ones(len(steps))])[..., None]
    piece_starts = starts[:, None] + fractions[:, :-1] * steps[:, None]
    piece_steps = np.diff(fractions, axis=1) * steps[:, None]
    return piece_starts.reshape(-1, 2), piece_steps.reshape(-1, 2)
