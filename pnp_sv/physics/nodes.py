"""Where PSFs are known, and how they are mixed in between."""

from abc import ABC, abstractmethod
from itertools import product

import numpy as np
from scipy import ndimage
from scipy.spatial import Delaunay
from torch import Tensor
from torch.fft import rfft2

from pnp_sv.physics.boundary import Boundary, Margin, Place, Shape
from pnp_sv.physics.strips import StripFilter, convolution_segment
from pnp_sv.physics.tiles import TiledFilter, Window

#: A window along one axis: its knot, the pixel where it begins, and its weights from there.
Hat = tuple[int, int, np.ndarray]


class Nodes(ABC):
    """Weights over the plane, one for each node: 1 at its own node, and summing to 1 everywhere.

    In a crop of a circular frame, which lies at ``place``, they repeat with that frame.
    """

    def __init__(self, positions: np.ndarray, place: Place | None = None) -> None:
        self.positions, self.place = positions, place

    def __identity__(self) -> tuple[np.ndarray, Place | None]:
        return self.positions, self.place

    @abstractmethod
    def mix(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For ``(p, 2)`` points, the nodes that count there and their weights, both ``(p, k)``."""

    @abstractmethod
    def windows(self, margin: Margin, boundary: Boundary) -> list[Window]:
        """Each node's weights over the scene, cut to where they are not zero."""

    def spacing(self, shape: Shape) -> list[float]:
        """The usual distance between nodes in a frame, in rows and in columns."""
        return [np.sqrt(np.prod(shape) / len(self.positions))] * 2

    def blur(self, psfs: Tensor, margin: Margin, boundary: Boundary) -> TiledFilter | StripFilter:
        """The filter from scene to frame, given the nodes' ``(n, C, h, w)`` PSFs."""
        return TiledFilter(self.windows(margin, boundary), psfs, margin)

    def _stretches(
        self, margin: Margin, boundary: Boundary, axis: int
    ) -> list[tuple[int, np.ndarray]]:
        """The stretches of the scene that emit light: where each begins, and its coordinates."""
        corner, period = 0, margin.frame[axis]
        if boundary == "open" and self.place:
            corner, period = self.place.corner[axis], self.place.whole[axis]
        elif boundary in ("open", "reflect"):
            return [(0, margin.coordinates[axis])]
        # Only the frame emits light. On a torus, so do its copies, each pixel with its own PSF.
        laps, pixels = np.divmod(margin.coordinates[axis] + corner, period)
        emitting = [0] if boundary == "zero" else np.unique(laps)
        return [(int(np.argmax(laps == lap)), pixels[laps == lap] - corner) for lap in emitting]


def nodes_at(positions: np.ndarray, place: Place | None = None) -> Nodes:
    """Bilinear weights if the ``(n, 2)`` positions fill a grid, in any order; else triangles."""
    positions = positions.round(6)
    unique, counts = np.unique(positions, axis=0, return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"position {unique[counts.argmax()].tolist()} is given {counts.max()} times; "
            "give one PSF for each position"
        )
    rows, cols = (len(np.unique(axis)) for axis in positions.T)
    return (GridNodes if rows * cols == len(positions) else ScatteredNodes)(positions, place)


def hats(knots: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Linear interpolation weights, ``(knots, points)``. Beyond the ends, the end knot holds."""
    return np.stack([np.interp(points, knots, unit) for unit in np.eye(len(knots))])


def grid_positions(rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    """Every ``(row, col)`` pair, row by row."""
    return np.stack(np.meshgrid(rows, cols, indexing="ij"), -1).reshape(-1, 2)


def corner_to_corner(grid: tuple[int, ...], shape: tuple[int, int]) -> np.ndarray:
    """The positions of a ``grid`` that spans a frame. A single row or column lies in its middle."""
    if len(grid) != 2 or min(grid) < 1:
        raise ValueError(f"got grid={grid}; give the numbers of rows and columns of PSFs")
    rows, cols = (
        np.linspace(0, n - 1, count) if count > 1 else np.array([(n - 1) / 2])
        for count, n in zip(grid, shape, strict=True)
    )
    return grid_positions(rows, cols)


class GridNodes(Nodes):
    """Bilinear weights on a grid with any spacing."""

    def __init__(self, positions: np.ndarray, place: Place | None = None) -> None:
        super().__init__(positions, place)
        self.knots = [np.unique(axis) for axis in positions.T]
        self.index = np.lexsort(positions.T[::-1]).reshape(len(self.knots[0]), -1)

    def mix(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (i, down), (j, across) = map(_neighbours, self.knots, points.T)
        nodes = self.index[i[:, :, None], j[:, None]]
        return nodes.reshape(-1, 4), (down[:, :, None] * across[:, None]).reshape(-1, 4)

    def windows(self, margin: Margin, boundary: Boundary) -> list[Window]:
        rows, cols = (self._hats(margin, boundary, axis) for axis in (0, 1))
        return [
            Window(int(self.index[i, j]), top, left, np.outer(down, across))
            for (i, top, down), (j, left, across) in product(rows, cols)
        ]

    def spacing(self, shape: Shape) -> list[float]:
        return [np.median(np.diff(knots)) if len(knots) > 1 else np.inf for knots in self.knots]

    def blur(self, psfs: Tensor, margin: Margin, boundary: Boundary) -> StripFilter:
        rows, cols = (
            [convolution_segment(*hat, k, n, psfs) for hat in self._hats(margin, boundary, axis)]
            for axis, (k, n) in enumerate(zip(margin.psf_shape, margin.frame, strict=True))
        )
        shapes = margin.scene, margin.frame
        return StripFilter.build(
            rows, cols, lambda i, j, size: rfft2(psfs[self.index[i, j]], size), shapes, psfs
        )

    def _hats(self, margin: Margin, boundary: Boundary, axis: int) -> list[Hat]:
        """`windows` along one axis."""
        return [
            (knot, first + start, weights)
            for first, pixels in self._stretches(margin, boundary, axis)
            for knot, start, weights in trimmed(hats(self.knots[axis], pixels))
        ]


def _neighbours(knots: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    share, below = np.modf(np.interp(points, knots, np.arange(len(knots))))
    pair = np.stack([below, np.minimum(below + 1, len(knots) - 1)], 1).astype(int)
    return pair, np.stack([1 - share, share], 1)


def trimmed(weights: np.ndarray) -> list[Hat]:
    """Each row of `hats` that is not all zero, cut to where it is not."""
    spans = [np.flatnonzero(row) for row in weights]
    return [(i, int(s[0]), weights[i, s[0] : s[-1] + 1]) for i, s in enumerate(spans) if len(s)]


class ScatteredNodes(Nodes):
    """Linear weights on Delaunay triangles. Outside them, the nearest point of their rim holds."""

    def __init__(self, positions: np.ndarray, place: Place | None = None) -> None:
        super().__init__(positions, place)
        _, extents, axes = np.linalg.svd(positions - positions.mean(0), full_matrices=False)
        if extents[1] > 1e-6 * extents[0]:
            self.mesh = Delaunay(positions)
            self.rim = self.mesh.convex_hull
        else:  # All on one line.
            order = np.argsort(positions @ axes[0])
            self.mesh, self.rim = None, np.stack([order[:-1], order[1:]], 1)

    def mix(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        nodes, weights = np.zeros((len(points), 3), int), np.zeros((len(points), 3))
        inside = np.zeros(len(points), bool)
        if self.mesh is not None:
            triangle = self.mesh.find_simplex(points)
            inside = triangle >= 0
            maps = self.mesh.transform[triangle[inside]]
            shares = np.einsum("pij,pj->pi", maps[:, :2], points[inside] - maps[:, 2])
            nodes[inside] = self.mesh.simplices[triangle[inside]]
            weights[inside] = np.column_stack([shares, 1 - shares.sum(1)]).clip(0, 1)

        outside = np.flatnonzero(~inside)
        nearest = np.full(len(outside), np.inf)
        for a, b in self.rim:
            edge = self.positions[b] - self.positions[a]
            offsets = points[outside] - self.positions[a]
            share = (offsets @ edge / (edge @ edge)).clip(0, 1)
            distance = np.square(offsets - share[:, None] * edge).sum(1)
            closer, nearest = distance < nearest, np.minimum(distance, nearest)
            nodes[outside[closer]] = a, b, a
            weights[outside[closer], :2] = np.stack([1 - share[closer], share[closer]], 1)
        return nodes, weights

    def windows(self, margin: Margin, boundary: Boundary) -> list[Window]:
        windows, stretches = [], [self._stretches(margin, boundary, axis) for axis in (0, 1)]
        for (top, rows), (left, cols) in product(*stretches):
            mixed = self.mix(grid_positions(rows, cols))
            nodes, weights = (part.reshape(len(rows), len(cols), 3) for part in mixed)
            for n, box in enumerate(ndimage.find_objects(np.where(weights > 0, nodes + 1, 0))):
                if box is not None:
                    own = (weights[box[:2]] * (nodes[box[:2]] == n)).sum(2)
                    windows.append(Window(n, top + box[0].start, left + box[1].start, own))
        return windows
