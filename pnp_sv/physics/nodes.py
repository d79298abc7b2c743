"""Where PSFs are known, and how they are interpolated in between.

A node is a position at which a PSF is known. A knot is one of a grid's coordinates along one axis.
A node's window is its interpolation weight at each pixel of the scene.
"""

from abc import ABC, abstractmethod
from functools import reduce
from itertools import combinations, product
from typing import NamedTuple

import numpy as np
import scipy
from scipy import ndimage

from pnp_sv.physics.boundary import Boundary, CropPlace, Margin, Shape

# Scattered weights are computed for this many pixels at a time, to bound the memory.
_POINTS_AT_ONCE = 2**16
# Positions are rounded to this many decimals, so that rounding errors do not break up a grid.
_DECIMALS = 6
# Positions lie in a line or a plane if their extent across it is under this share of the largest.
_FLATNESS = 1e-6


class NodeWindow(NamedTuple):
    """The weight of one node over the box of the scene whose first pixel is ``corner``."""

    node: int
    corner: Shape
    weights: np.ndarray

    @property
    def box(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.corner, np.add(self.corner, self.weights.shape).tolist()))


class KnotWindow(NamedTuple):
    """The weight of one knot along its axis, from the pixel ``start`` on."""

    knot: int
    start: int
    weights: np.ndarray


class Nodes(ABC):
    """Weights over the frame, one for each node: 1 at that node, and summing to 1 everywhere.

    In a crop of a circular frame, which lies at ``place``, they repeat with that frame.
    """

    def __init__(self, positions: np.ndarray, place: CropPlace | None = None) -> None:
        self.positions = positions
        self.place = place

    def __identity__(self) -> tuple[np.ndarray, CropPlace | None]:
        return self.positions, self.place

    @abstractmethod
    def mix(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ``(p, k)`` indices of the nodes around ``(p, axes)`` points, and their weights."""

    @abstractmethod
    def windows(self, margin: Margin, boundary: Boundary) -> list[NodeWindow]:
        """Each node's weights over the scene, cut to where they are not zero."""

    @abstractmethod
    def spacing(self, shape: Shape) -> list[float]:
        """The usual distance between nodes along each axis, or infinity if they do not differ."""

    def _emitting_runs(
        self, margin: Margin, boundary: Boundary, axis: int
    ) -> list[tuple[int, np.ndarray]]:
        """The runs of the scene's pixels along an axis that can emit light.

        Each run is its first index in the scene, and the coordinates at which its pixels take
        their PSFs. A circular frame has one run for each of its copies that the scene overlaps.
        """
        coordinates = margin.coordinates[axis]
        if boundary != "zero" and not np.ptp(self.positions[:, axis]):
            return [(0, coordinates)]
        if boundary == "open" and self.place:
            corner, period = self.place.corner[axis], self.place.full_shape[axis]
        elif boundary in ("open", "reflect"):
            return [(0, coordinates)]
        else:
            corner, period = 0, margin.frame[axis]
        copy_numbers, wrapped = np.divmod(coordinates + corner, period)
        emitting = [0] if boundary == "zero" else np.unique(copy_numbers)
        masks = [copy_numbers == number for number in emitting]
        return [(int(np.argmax(mask)), wrapped[mask] - corner) for mask in masks]


class GridNodes(Nodes):
    """Weights that are linear along each axis of a grid with any spacing."""

    def __init__(self, positions: np.ndarray, place: CropPlace | None = None) -> None:
        super().__init__(positions, place)
        self.knots = [np.unique(coordinates) for coordinates in positions.T]
        #: The number of the node at each point of the grid. The positions may come in any order.
        self.index = np.lexsort(positions.T[::-1]).reshape(list(map(len, self.knots)))

    def mix(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # Both arrays are (axes, p, 2): the two knots around each point along each axis.
        neighbours = list(map(_neighbouring_knots, self.knots, points.T))
        knots = np.array([indices for indices, _ in neighbours])
        weights = np.array([shares for _, shares in neighbours])
        # Each corner of a point's cell takes one of the two knots along each axis.
        axes = np.arange(len(knots))[:, None]
        corners = np.array(list(product((0, 1), repeat=len(knots)))).T
        return self.index[*knots[axes, :, corners]].T, weights[axes, :, corners].prod(0).T

    def windows(self, margin: Margin, boundary: Boundary) -> list[NodeWindow]:
        along_axes = [self.knot_windows(margin, boundary, axis) for axis in range(len(self.knots))]
        windows = []
        for factors in product(*along_axes):
            knots, corner, weights = zip(*factors, strict=True)
            node = int(self.index[knots])
            windows.append(NodeWindow(node, corner, reduce(np.multiply.outer, weights)))
        return windows

    def knot_windows(self, margin: Margin, boundary: Boundary, axis: int) -> list[KnotWindow]:
        """The windows along one axis of the scene. A node's is the product of one from each."""
        return [
            window._replace(start=first + window.start)
            for first, coordinates in self._emitting_runs(margin, boundary, axis)
            for window in hat_windows(self.knots[axis], coordinates)
        ]

    def spacing(self, shape: Shape) -> list[float]:
        return [np.median(np.diff(knots)) if len(knots) > 1 else np.inf for knots in self.knots]


class ScatteredNodes(Nodes):
    """Weights that are linear on the triangles or tetrahedra of a Delaunay mesh.

    A point outside the mesh takes the weights of the nearest point on its hull. Positions on one
    line or in one plane are joined within it.
    """

    def __init__(self, positions: np.ndarray, place: CropPlace | None = None) -> None:
        super().__init__(positions, place)
        _, extents, directions = np.linalg.svd(positions - positions.mean(0), full_matrices=False)
        spanned = directions[extents > _FLATNESS * extents[0]]
        #: The ``(axes, rank)`` basis of the line, plane or space that the nodes span.
        self.basis = np.eye(len(spanned)) if len(spanned) == positions.shape[1] else spanned.T
        #: The nodes' coordinates in that basis.
        self.projected = positions @ self.basis
        self.mesh = scipy.spatial.Delaunay(self.projected) if len(spanned) > 1 else None
        if self.mesh is None:
            order = np.argsort(self.projected[:, 0])
            hull = np.stack([order[:-1], order[1:]], 1)
        else:
            hull = self.mesh.convex_hull
        #: The nodes of each edge of the hull, and in a volume those of its triangles too.
        self.faces = sorted(
            {face for facet in np.sort(hull) for k in (2, 3) for face in combinations(facet, k)}
        )

    def mix(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = points @ self.basis
        rank = self.basis.shape[1]
        nodes = np.zeros((len(points), rank + 1), int)
        weights = np.zeros((len(points), rank + 1))
        inside = np.zeros(len(points), bool)
        if self.mesh is not None:
            simplex = self.mesh.find_simplex(points)
            inside = simplex >= 0
            affine = self.mesh.transform[simplex[inside]]
            offsets = points[inside] - affine[:, rank]
            barycentric = np.einsum("pij,pj->pi", affine[:, :rank], offsets)
            nodes[inside] = self.mesh.simplices[simplex[inside]]
            weights[inside] = np.column_stack([barycentric, 1 - barycentric.sum(1)]).clip(0, 1)
        nodes[~inside], weights[~inside] = self._nearest_on_hull(points[~inside])
        return nodes, weights

    def _nearest_on_hull(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The nodes and weights of the hull's nearest point to each of ``(p, rank)`` points."""
        count, rank = points.shape
        nodes = np.zeros((count, rank + 1), int)
        weights = np.zeros((count, rank + 1))
        least_distance = np.full(count, np.inf)
        coordinates = points.T.copy()
        for first, *others in self.faces:
            edges = self.projected[others] - self.projected[first]
            offsets = coordinates - self.projected[first, :, None]
            barycentric = (np.linalg.pinv(edges.T) @ offsets).clip(0, 1)
            barycentric /= barycentric.sum(0).clip(1)
            distance = np.square(offsets - edges.T @ barycentric).sum(0)
            closer = np.flatnonzero(distance < least_distance)
            least_distance = np.minimum(distance, least_distance)

            # A face has fewer nodes than a simplex. The spare entries get a weight of 0.
            spare = rank - len(others)
            barycentric = barycentric[:, closer]
            face_weights = np.vstack([1 - barycentric.sum(0), barycentric])
            nodes[closer] = first, *others, *[first] * spare
            weights[closer] = np.pad(face_weights, [(0, spare), (0, 0)]).T
        return nodes, weights

    def windows(self, margin: Margin, boundary: Boundary) -> list[NodeWindow]:
        axes = range(self.positions.shape[1])
        windows = []
        for runs in product(*(self._emitting_runs(margin, boundary, axis) for axis in axes)):
            corner, coordinates = zip(*runs, strict=True)
            windows += self._windows_in_box(corner, coordinates)
        return windows

    def _windows_in_box(
        self, corner: Shape, coordinates: tuple[np.ndarray, ...]
    ) -> list[NodeWindow]:
        """The windows in a box of the scene, given its pixels' coordinates along each axis."""
        varies = np.ptp(self.positions, axis=0) > 0
        # One pixel stands for all along an axis on which the nodes do not differ.
        sampled = [line if varies[axis] else line[:1] for axis, line in enumerate(coordinates)]
        points = grid_positions(*sampled)
        chunks = np.array_split(points, len(points) // _POINTS_AT_ONCE + 1)
        node_chunks, weight_chunks = zip(*map(self.mix, chunks), strict=True)
        nodes = np.concatenate(node_chunks).reshape(*map(len, sampled), -1)
        weights = np.concatenate(weight_chunks).reshape(nodes.shape)
        del node_chunks, weight_chunks

        windows = []
        labels = np.where(weights > 0, nodes + 1, 0)
        for node, bounds in enumerate(ndimage.find_objects(labels)):
            if bounds is None:
                continue
            box = bounds[:-1]  # The last axis counts the nodes of each pixel.
            window = (weights[box] * (nodes[box] == node)).sum(-1)
            sides = np.where(varies, window.shape, list(map(len, coordinates)))
            start = np.add(corner, [span.start for span in box]).tolist()
            windows.append(NodeWindow(node, tuple(start), np.broadcast_to(window, sides).copy()))
        return windows

    def spacing(self, shape: Shape) -> list[float]:
        varies = np.ptp(self.positions, axis=0) > 0
        volume_per_node = np.prod(shape, where=varies) / len(self.positions)
        return np.where(varies, volume_per_node ** (1 / varies.sum()), np.inf).tolist()


def nodes_at(positions: np.ndarray, place: CropPlace | None = None) -> Nodes:
    """`GridNodes` if the ``(n, axes)`` positions fill a grid in any order, or `ScatteredNodes`."""
    positions = positions.round(_DECIMALS)
    unique, counts = np.unique(positions, axis=0, return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"position {unique[counts.argmax()].tolist()} is given {counts.max()} times; "
            "give one PSF for each position"
        )
    grid_points = np.prod([len(np.unique(coordinates)) for coordinates in positions.T])
    return (GridNodes if grid_points == len(positions) else ScatteredNodes)(positions, place)


def grid_positions(*knots: np.ndarray) -> np.ndarray:
    """The ``(n, axes)`` combinations of the knots along each axis, row by row."""
    return np.stack(np.meshgrid(*knots, indexing="ij"), -1).reshape(-1, len(knots))


def corner_to_corner(grid: Shape, shape: Shape) -> np.ndarray:
    """The positions of a ``grid`` that spans a frame. A single row or column lies in its middle."""
    if len(grid) != len(shape) or min(grid) < 1:
        axes = "depths, rows and columns" if len(shape) == 3 else "rows and columns"
        raise ValueError(f"got grid={grid}; give the numbers of {axes} of PSFs")
    knots = (
        np.linspace(0, n - 1, count) if count > 1 else np.array([(n - 1) / 2])
        for count, n in zip(grid, shape, strict=True)
    )
    return grid_positions(*knots)


def hat_functions(knots: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Linear interpolation weights, ``(knots, points)``. Beyond the ends, the end knot holds."""
    return np.stack([np.interp(points, knots, unit) for unit in np.eye(len(knots))])


def hat_windows(knots: np.ndarray, points: np.ndarray) -> list[KnotWindow]:
    """Each knot's hat function, cut to the points where it is not zero, if it has any."""
    windows = []
    for knot, weights in enumerate(hat_functions(knots, points)):
        support = np.flatnonzero(weights)
        if len(support):
            windows.append(KnotWindow(knot, int(support[0]), weights[support[0] : support[-1] + 1]))
    return windows


def _neighbouring_knots(knots: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ``(p, 2)`` indices of the knots below and above each point, and their weights."""
    fraction, below = np.modf(np.interp(points, knots, np.arange(len(knots))))
    above = np.minimum(below + 1, len(knots) - 1)
    return np.stack([below, above], 1).astype(int), np.stack([1 - fraction, fraction], 1)
