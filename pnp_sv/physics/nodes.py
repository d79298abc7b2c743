"""Where PSFs are known, and how they are mixed in between."""

from abc import ABC, abstractmethod
from itertools import product

import numpy as np
from scipy import ndimage
from scipy.spatial import Delaunay

from pnp_sv.physics.boundary import Boundary, Margin
from pnp_sv.physics.tiles import Window


class Nodes(ABC):
    """Weights over the plane, one for each node: 1 at its own node, and summing to 1 everywhere."""

    def __init__(self, positions: np.ndarray) -> None:
        self.positions = positions

    @abstractmethod
    def mix(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For ``(p, 2)`` points, the nodes that count there and their weights, both ``(p, k)``."""

    @abstractmethod
    def windows(self, rows: np.ndarray, cols: np.ndarray) -> list[Window]:
        """Each node's weights on the pixels ``rows × cols``, cut to where they are not zero."""

    def scene_windows(self, margin: Margin, boundary: Boundary) -> list[Window]:
        """The windows over a frame and as much of its margin as emits light."""
        if boundary in ("open", "reflect"):
            return self.windows(*margin.coordinates)
        # Only the frame emits light. On a torus, so do its copies, each pixel with its own PSF.
        (height, width), ((top, _), (left, _)) = margin.frame, margin.widths
        laps = [_laps(margin, boundary, axis) for axis in (0, 1)]
        copies = (
            window.moved(top + i * height, left + j * width, margin.scene)
            for window in self.windows(np.arange(height), np.arange(width))
            for i, j in product(*laps)
        )
        return [window for window in copies if window.weights.size]


def _laps(margin: Margin, boundary: Boundary, axis: int) -> range:
    most = margin.psf_shape[axis] // margin.frame[axis] + 1 if boundary == "circular" else 0
    return range(-most, most + 1)


def nodes_at(positions: np.ndarray) -> Nodes:
    """Bilinear weights if the ``(n, 2)`` positions fill a grid, in any order; else triangles."""
    positions = positions.round(6)
    unique, counts = np.unique(positions, axis=0, return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"position {unique[counts.argmax()].tolist()} is given {counts.max()} times; "
            "give one PSF for each position"
        )
    rows, cols = (len(np.unique(axis)) for axis in positions.T)
    return GridNodes(positions) if rows * cols == len(positions) else ScatteredNodes(positions)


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

    def __init__(self, positions: np.ndarray) -> None:
        super().__init__(positions)
        self.rows, self.cols = (np.unique(axis) for axis in positions.T)
        self.index = np.lexsort(positions.T[::-1]).reshape(len(self.rows), len(self.cols))

    def mix(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        i, down = _neighbours(self.rows, points[:, 0])
        j, across = _neighbours(self.cols, points[:, 1])
        nodes = self.index[i[:, :, None], j[:, None]]
        return nodes.reshape(-1, 4), (down[:, :, None] * across[:, None]).reshape(-1, 4)

    def windows(self, rows: np.ndarray, cols: np.ndarray) -> list[Window]:
        down, across = trimmed(hats(self.rows, rows)), trimmed(hats(self.cols, cols))
        return [
            Window(int(self.index[i, j]), top, left, np.outer(vertical, horizontal))
            for i, top, vertical in down
            for j, left, horizontal in across
        ]

    def axis_windows(
        self, margin: Margin, boundary: Boundary, axis: int
    ) -> list[tuple[int, int, np.ndarray]]:
        """`scene_windows` along one axis, as `trimmed` gives them."""
        knots, pixels, n = (
            (self.rows, self.cols)[axis],
            margin.coordinates[axis],
            margin.frame[axis],
        )
        if boundary in ("open", "reflect"):
            return trimmed(hats(knots, pixels))
        weights, laps = hats(knots, pixels % n), _laps(margin, boundary, axis)
        return [window for lap in laps for window in trimmed(weights * (pixels // n == lap))]


def _neighbours(knots: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    share, below = np.modf(np.interp(points, knots, np.arange(len(knots))))
    pair = np.stack([below, np.minimum(below + 1, len(knots) - 1)], 1).astype(int)
    return pair, np.stack([1 - share, share], 1)


def trimmed(weights: np.ndarray) -> list[tuple[int, int, np.ndarray]]:
    """Each row that is not all zero: its index, where it begins, and its weights from there."""
    spans = [np.flatnonzero(row) for row in weights]
    return [(i, int(s[0]), weights[i, s[0] : s[-1] + 1]) for i, s in enumerate(spans) if len(s)]


class ScatteredNodes(Nodes):
    """Linear weights on Delaunay triangles. Outside them, the nearest point of their rim holds."""

    def __init__(self, positions: np.ndarray) -> None:
        super().__init__(positions)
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

    def windows(self, rows: np.ndarray, cols: np.ndarray) -> list[Window]:
        nodes, weights = (
            part.reshape(len(rows), len(cols), 3) for part in self.mix(grid_positions(rows, cols))
        )
        boxes = ndimage.find_objects(np.where(weights > 0, nodes + 1, 0))
        return [
            Window(n, box[0].start, box[1].start, (weights[box[:2]] * (nodes[box[:2]] == n)).sum(2))
            for n, box in enumerate(boxes)
            if box is not None
        ]
