"""Where PSFs are known, and how they are mixed in between."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import reduce
from itertools import combinations, product

import numpy as np
import scipy
from scipy import ndimage
from torch import Tensor
from torch.fft import rfftn

from pnp_sv.physics.boundary import Boundary, Margin, Place, Shape
from pnp_sv.physics.engines.fused import FusedFilter
from pnp_sv.physics.engines.strips import StripFilter, convolution_segment, strip_filter
from pnp_sv.physics.engines.tiles import TiledFilter, Window

#: A window along one axis: its knot, the pixel where it begins, and its weights from there.
Hat = tuple[int, int, np.ndarray]
_POINTS_AT_ONCE = 2**16
Blur = TiledFilter | StripFilter | FusedFilter


class Nodes(ABC):
    """Weights over the frame, one for each node: 1 at its own node, and summing to 1 everywhere.

    In a crop of a circular frame, which lies at ``place``, they repeat with that frame.
    """

    def __init__(self, positions: np.ndarray, place: Place | None = None) -> None:
        self.positions, self.place = positions, place

    def __identity__(self) -> tuple[np.ndarray, Place | None]:
        return self.positions, self.place

    @abstractmethod
    def mix(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For ``(p, axes)`` points, the ``(p, k)`` nodes that count there, and their weights."""

    @abstractmethod
    def windows(self, margin: Margin, boundary: Boundary) -> list[Window]:
        """Each node's weights over the scene, cut to where they are not zero."""

    def spacing(self, shape: Shape) -> list[float]:
        """The usual distance between nodes in a frame, along each axis."""
        varies = np.ptp(self.positions, axis=0) > 0
        step = (np.prod(shape, where=varies) / len(self.positions)) ** (1 / varies.sum())
        return np.where(varies, step, np.inf).tolist()

    def blur(self, psfs: Tensor, margin: Margin, boundary: Boundary, fused: bool) -> Blur:
        """The filter from scene to frame, given the nodes' ``(n, C, *taps)`` PSFs."""
        return TiledFilter(self.windows(margin, boundary), psfs, margin)

    def _stretches(
        self, margin: Margin, boundary: Boundary, axis: int
    ) -> list[tuple[int, np.ndarray]]:
        """The stretches of the scene that emit light: where each begins, and its coordinates."""
        corner, period = 0, margin.frame[axis]
        if boundary != "zero" and not np.ptp(self.positions[:, axis]):
            return [(0, margin.coordinates[axis])]
        if boundary == "open" and self.place:
            corner, period = self.place.corner[axis], self.place.whole[axis]
        elif boundary in ("open", "reflect"):
            return [(0, margin.coordinates[axis])]
        # Only the frame emits light. On a torus, so do its copies, each pixel with its own PSF.
        laps, pixels = np.divmod(margin.coordinates[axis] + corner, period)
        emitting = [0] if boundary == "zero" else np.unique(laps)
        return [(int(np.argmax(laps == lap)), pixels[laps == lap] - corner) for lap in emitting]


def nodes_at(positions: np.ndarray, place: Place | None = None) -> Nodes:
    """`GridNodes` if the ``(n, axes)`` positions fill a grid, in any order."""
    positions = positions.round(6)
    unique, counts = np.unique(positions, axis=0, return_counts=True)
    if counts.max() > 1:
        raise ValueError(
            f"position {unique[counts.argmax()].tolist()} is given {counts.max()} times; "
            "give one PSF for each position"
        )
    knots = np.prod([len(np.unique(axis)) for axis in positions.T])
    return (GridNodes if knots == len(positions) else ScatteredNodes)(positions, place)


def hats(knots: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Linear interpolation weights, ``(knots, points)``. Beyond the ends, the end knot holds."""
    return np.stack([np.interp(points, knots, unit) for unit in np.eye(len(knots))])


def grid_positions(*knots: np.ndarray) -> np.ndarray:
    """Every combination of the knots along each axis, row by row."""
    return np.stack(np.meshgrid(*knots, indexing="ij"), -1).reshape(-1, len(knots))


def corner_to_corner(grid: Shape, shape: Shape) -> np.ndarray:
    """The positions of a ``grid`` that spans a frame. A single row or column lies in its middle."""
    if len(grid) != len(shape) or min(grid) < 1:
        axes = "depths, " * (len(shape) == 3) + "rows and columns"
        raise ValueError(f"got grid={grid}; give the numbers of {axes} of PSFs")
    knots = (
        np.linspace(0, n - 1, count) if count > 1 else np.array([(n - 1) / 2])
        for count, n in zip(grid, shape, strict=True)
    )
    return grid_positions(*knots)


class GridNodes(Nodes):
    """Weights that are linear along each axis of a grid with any spacing."""

    def __init__(self, positions: np.ndarray, place: Place | None = None) -> None:
        super().__init__(positions, place)
        self.knots = [np.unique(axis) for axis in positions.T]
        self.index = np.lexsort(positions.T[::-1]).reshape(list(map(len, self.knots)))

    def mix(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pairs, shares = map(np.array, zip(*map(_neighbours, self.knots, points.T), strict=True))
        # Each corner of a point's cell takes one of the two neighbours along each axis.
        axes = np.arange(len(pairs))[:, None]
        corners = np.array(list(product((0, 1), repeat=len(pairs)))).T
        return self.index[*pairs[axes, :, corners]].T, shares[axes, :, corners].prod(0).T

    def windows(self, margin: Margin, boundary: Boundary) -> list[Window]:
        axes = (self._hats(margin, boundary, axis) for axis in range(len(self.knots)))
        return [
            Window(int(self.index[knots]), corner, reduce(np.multiply.outer, weights))
            for knots, corner, weights in (zip(*own, strict=True) for own in product(*axes))
        ]

    def spacing(self, shape: Shape) -> list[float]:
        return [np.median(np.diff(knots)) if len(knots) > 1 else np.inf for knots in self.knots]

    def blur(self, psfs: Tensor, margin: Margin, boundary: Boundary, fused: bool) -> Blur:
        def spectra(knots: Shape, cols: list[int], size: Shape) -> Tensor:
            return rfftn(psfs[self.index[knots][cols]], size)

        segments = [
            [convolution_segment(*hat, k, n, psfs) for hat in self._hats(margin, boundary, axis)]
            for axis, (k, n) in enumerate(zip(margin.psf_shape, margin.frame, strict=True))
        ]
        kind: Callable[..., Blur] = FusedFilter if fused else StripFilter
        return strip_filter(kind, segments, spectra, (margin.scene, margin.frame), psfs)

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
    """Linear weights on Delaunay's triangles or tetrahedra. Outside, their nearest point holds.

    Positions on one line or in one plane are joined within it.
    """

    def __init__(self, positions: np.ndarray, place: Place | None = None) -> None:
        super().__init__(positions, place)
        _, extents, axes = np.linalg.svd(positions - positions.mean(0), full_matrices=False)
        spanned = axes[extents > 1e-6 * extents[0]]
        self.basis = np.eye(len(spanned)) if len(spanned) == positions.shape[1] else spanned.T
        self.flat = positions @ self.basis
        self.mesh = scipy.spatial.Delaunay(self.flat) if len(spanned) > 1 else None
        order = np.argsort(self.flat[:, 0])
        rim = self.mesh.convex_hull if self.mesh else np.stack([order[:-1], order[1:]], 1)
        #: The edges of the rim, and in a volume its triangles too.
        self.faces = sorted(
            {c for own in np.sort(rim) for k in (2, 3) for c in combinations(own, k)}
        )

    def mix(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points, rank = points @ self.basis, self.basis.shape[1]
        nodes, weights = np.zeros((len(points), rank + 1), int), np.zeros((len(points), rank + 1))
        inside = np.zeros(len(points), bool)
        if self.mesh is not None:
            simplex = self.mesh.find_simplex(points)
            inside = simplex >= 0
            maps = self.mesh.transform[simplex[inside]]
            shares = np.einsum("pij,pj->pi", maps[:, :rank], points[inside] - maps[:, rank])
            nodes[inside] = self.mesh.simplices[simplex[inside]]
            weights[inside] = np.column_stack([shares, 1 - shares.sum(1)]).clip(0, 1)

        outside = np.flatnonzero(~inside)
        nearest, points = np.full(len(outside), np.inf), points[outside].T.copy()
        for first, *others in self.faces:
            edges, offsets = (
                self.flat[others] - self.flat[first],
                points - self.flat[first, :, None],
            )
            shares = (np.linalg.pinv(edges.T) @ offsets).clip(0, 1)
            shares /= shares.sum(0).clip(1)
            distance = np.square(offsets - edges.T @ shares).sum(0)
            closer, nearest = distance < nearest, np.minimum(distance, nearest)
            at, shares, unused = outside[closer], shares[:, closer], rank - len(others)
            nodes[at] = first, *others, *[first] * unused
            weights[at] = np.pad(np.vstack([1 - shares.sum(0), shares]), [(0, unused), (0, 0)]).T
        return nodes, weights

    def windows(self, margin: Margin, boundary: Boundary) -> list[Window]:
        varies = np.ptp(self.positions, axis=0) > 0
        axes = (self._stretches(margin, boundary, axis) for axis in range(len(varies)))
        windows = []
        for corner, pixels in (zip(*own, strict=True) for own in product(*axes)):
            # One pixel stands for all along an axis on which the nodes do not differ.
            sampled = [own if v else own[:1] for own, v in zip(pixels, varies, strict=True)]
            points = grid_positions(*sampled)
            mixed = map(self.mix, np.array_split(points, len(points) // _POINTS_AT_ONCE + 1))
            nodes, weights = (
                np.concatenate(part).reshape(*map(len, sampled), -1)
                for part in zip(*mixed, strict=True)
            )
            for n, box in enumerate(ndimage.find_objects(np.where(weights > 0, nodes + 1, 0))):
                if box is not None:
                    own = (weights[box[:-1]] * (nodes[box[:-1]] == n)).sum(-1)
                    sides = np.where(varies, own.shape, list(map(len, pixels)))
                    start = np.add(corner, [span.start for span in box[:-1]]).tolist()
                    windows.append(Window(n, tuple(start), np.broadcast_to(own, sides).copy()))
        return windows
