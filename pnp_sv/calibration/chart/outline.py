"""The outline of a chart's dark parts, and the sharp picture that it stands for."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pnp_sv.physics.boundary import Shape

#: Where a side has its points, from -1 at its start to 1 at its end.
STEPS = np.linspace(-1, 1, 17)


@dataclass(frozen=True)
class Outline:
    """Closed loops of sides. With rows running down, the dark is on the left of each.

    Attributes:
        points: The ``(n, len(STEPS), 2)`` rows and columns along each side.
        following: The index of the next side of each side's loop.
        cornered: Whether a side and the next meet in a sharp corner.
    """

    points: np.ndarray
    following: np.ndarray
    cornered: np.ndarray

    @property
    def middles(self) -> np.ndarray:
        return self.points[:, len(STEPS) // 2]

    @property
    def chords(self) -> np.ndarray:
        return self.points[:, -1] - self.points[:, 0]

    @property
    def lengths(self) -> np.ndarray:
        return np.hypot(*self.chords.T) + 1e-9

    @property
    def normals(self) -> np.ndarray:
        """Unit vectors from the dark to the light."""
        return self.chords[:, ::-1] * (1, -1) / self.lengths[:, None]

    def moved(self, offsets: np.ndarray) -> Self:
        """With each point moved towards the light, and the corners where the sides then cross."""
        points = self.points + offsets[..., None] * self.normals[:, None]
        before, after = np.flatnonzero(self.cornered), self.following[self.cornered]
        end, start = points[before, -1], points[after, 0]
        leaving = points[before, -2] - points[before, -4]
        entering = points[after, 3] - points[after, 1]
        reach = _cross(start - end, entering) / (_cross(leaving, entering) + 1e-12)
        reach = reach.clip(-4, 8)  # From half of the side's length less, to as much again.
        points[before, -1] = points[after, 0] = end + reach[:, None] * leaving
        return replace(self, points=points)

    def darkness(self, shape: Shape, shift: tuple[float, float] = (0, 0)) -> np.ndarray:
        """The share of each pixel that is dark, for pixels whose centres are moved by ``shift``.

        By Green's theorem, each piece of the outline adds its height to all that is right of it.
        """
        joined = np.concatenate([self.points, self.points[self.following, :1]], 1) + 0.5 - shift
        starts, steps = _within_pixels(joined[:, :-1].reshape(-1, 2), np.diff(joined, axis=1))
        middles = starts + steps / 2
        rows = np.floor(middles[:, 0]).astype(int).clip(-1, shape[0]) + 1
        cols, beyond = np.divmod(middles[:, 1].clip(0, shape[1]), 1)
        changes = np.zeros((shape[0] + 2, shape[1] + 2), np.float32)
        for step, share in enumerate((1 - beyond, beyond)):
            np.add.at(changes, (rows, cols.astype(int) + step), np.float32(steps[:, 0] * share))
        return changes.cumsum(1, out=changes)[1:-1, :-2]


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[:, 0] * b[:, 1] - a[:, 1] * b[:, 0]


def _within_pixels(starts: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same line segments, cut wherever a coordinate is a whole number."""
    steps = steps.reshape(-1, 2)
    counts = np.ceil(abs(steps).max(1)).astype(int)
    ranks = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    steps = np.repeat(steps / counts.clip(1)[:, None], counts, 0)
    starts = np.repeat(starts, counts, 0) + ranks[:, None] * steps
    # A step of at most one pixel crosses at most one line of each axis.
    lines = np.floor(np.maximum(starts, starts + steps))
    cuts = np.sort(((lines - starts) / np.where(steps, steps, np.inf)).clip(0, 1))
    shares = np.column_stack([np.zeros(len(cuts)), cuts, np.ones(len(cuts))])[..., None]
    pieces = (
        starts[:, None] + shares[:, :-1] * steps[:, None],
        np.diff(shares, axis=1) * steps[:, None],
    )
    return pieces[0].reshape(-1, 2), pieces[1].reshape(-1, 2)
