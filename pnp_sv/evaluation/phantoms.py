"""A synthetic volume of cells to test on. No prior is trained on it.

Its sizes and brightnesses are arbitrary, and are not fitted to any real tissue.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np

from pnp_sv.physics import checks

# Lengths are in lateral pixels, as (z, y, x).
_CELL_SPACING = np.array([64, 96, 96])
_MAX_RADII = np.array([36, 54, 54])
# A cell is drawn in a box of this many times its radii, which has room for its uneven outline.
_BOX_PER_RADIUS = 1.15
_BACKGROUND = 0.01
_TUBULES, _TUBULE_STEPS, _VESICLES = 14, 120, 50


def phantom(
    shape: Sequence[int], voxel_size: Sequence[float] = (1, 1, 1), seed: int = 0
) -> np.ndarray:
    """A ``(D, H, W)`` tissue in float32, with values from 0 to 1.

    Each cell has a membrane, a grainy nucleus with a dark nucleolus, tubules and vesicles. Cells
    are about 90 pixels wide, and only the proportions of ``voxel_size`` count. They fill the
    volume evenly, and run on past its faces.
    """
    volume = np.full(checks.frame_shape(shape, (3,)), _BACKGROUND, np.float32)
    voxel = np.array(checks.voxel_sides(voxel_size, "voxel_size", 3))
    if voxel.max() > 100 * voxel.min():
        raise ValueError(f"got voxel_size={voxel_size}; give sides within a factor of 100")
    voxel = voxel / voxel[1:].max()
    extent = voxel * volume.shape
    cells_each_way = ((extent / 2 + _MAX_RADII) // _CELL_SPACING).astype(int)
    for site in product(*(range(-n, n + 1) for n in cells_each_way)):
        # Each site of the lattice seeds a generator, so a larger volume has the same cells.
        rng = np.random.default_rng([seed, *np.mod(site, 2**32)])
        centre = extent / 2 + (site + rng.uniform(-0.2, 0.2, 3)) * _CELL_SPACING
        radii = _MAX_RADII * rng.uniform(0.7, 1, 3)
        half_box = _BOX_PER_RADIUS * radii
        start = np.ceil((centre - half_box) / voxel).clip(0, volume.shape).astype(int)
        stop = np.ceil((centre + half_box) / voxel).clip(0, volume.shape).astype(int)
        if (stop > start).all():
            coordinates = [np.arange(start[i], stop[i]) * voxel[i] - centre[i] for i in range(3)]
            volume[*map(slice, start, stop)] += _cell(rng, coordinates, radii, voxel)
    return volume.clip(0, 1, out=volume)


def _cell(
    rng: np.random.Generator, coordinates: list[np.ndarray], radii: np.ndarray, voxel: np.ndarray
) -> np.ndarray:
    """Draw one cell on a grid with these ``coordinates`` from its centre along each axis."""

    def depth_in_ellipsoid(centre: np.ndarray, half_axes: np.ndarray) -> np.ndarray:
        """About how far each voxel lies within an ellipsoid. Outside, the depth is negative."""
        squares = [np.float32((coordinates[i] - centre[i]) / half_axes[i]) ** 2 for i in range(3)]
        z2, y2, x2 = np.ix_(*squares)
        return (1 - np.sqrt(z2 + y2 + x2)) * float(half_axes.mean())

    def interior(depth: np.ndarray) -> np.ndarray:
        """A mask of the positive depths, with an edge two pixels wide."""
        return (depth / 2 + 0.5).clip(0, 1)

    depth = depth_in_ellipsoid(np.zeros(3), radii) + 1.2 * _smooth_noise(rng, coordinates, 12)
    nucleus_centre = radii * rng.uniform(-0.15, 0.15, 3)
    nucleus = interior(depth_in_ellipsoid(nucleus_centre, radii * rng.uniform(0.35, 0.5, 3)))
    nucleolus = interior(depth_in_ellipsoid(nucleus_centre + rng.normal(0, 4, 3), np.full(3, 6.0)))
    nucleus *= 1 - 0.8 * nucleolus
    membrane = (1 - np.square(depth / 2)).clip(0)
    cell = 0.04 * interior(depth) + rng.uniform(0.15, 0.35) * membrane
    cell += rng.uniform(0.2, 0.4) * nucleus * np.exp(0.3 * _smooth_noise(rng, coordinates, 2.5))

    tubules = _tubule_points(rng, radii)
    directions = _normalise(rng.normal(size=(_VESICLES, 3)))
    vesicles = directions * rng.uniform(0.55, 0.9, (_VESICLES, 1)) * radii
    corner = [axis[0] for axis in coordinates]
    _add_spots(cell, (tubules - corner) / voxel, 1.1 / voxel, peak=0.09)
    _add_spots(cell, (vesicles - corner) / voxel, 1.5 / voxel, peak=0.8)
    return cell


def _tubule_points(rng: np.random.Generator, radii: np.ndarray) -> np.ndarray:
    """``(n, 3)`` points along smooth random walks between the nucleus and the membrane."""
    first_headings = rng.normal(size=(_TUBULES, 1, 3))
    turns = rng.normal(0, 0.08, (_TUBULES, _TUBULE_STEPS, 3))
    headings = _normalise(first_headings + turns.cumsum(1))
    # Each walk takes steps of half a pixel, and is then projected on to an ellipsoid.
    walks = rng.normal(size=(_TUBULES, 1, 3)) * radii + headings.cumsum(1) / 2
    points = _normalise(walks) * rng.uniform(0.6, 0.9, (_TUBULES, 1, 1)) * radii
    return points.reshape(-1, 3)


def _normalise(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _smooth_noise(
    rng: np.random.Generator, coordinates: list[np.ndarray], spacing: float
) -> np.ndarray:
    """A random field of unit variance: Gaussians of random heights, on a lattice of knots."""
    knots = [np.arange(axis[0] - spacing, axis[-1] + 2 * spacing, spacing) for axis in coordinates]
    # A separate generator keeps the rest of the cell the same, however many knots there are.
    field = rng.spawn(1)[0].standard_normal([len(k) for k in knots], np.float32)
    for axis, axis_knots in zip(coordinates, knots, strict=True):
        distances = (axis[:, None] - axis_knots) / spacing
        weights = _normalise(np.exp(-np.square(distances).clip(max=30)))
        field = np.tensordot(field, weights.astype(np.float32), (0, 1))
    return field


def _add_spots(volume: np.ndarray, centres: np.ndarray, sigmas: np.ndarray, peak: float) -> None:
    """Add Gaussians at ``(n, 3)`` centres, with one σ for each axis. Both are in voxels."""
    # A voxel integrates over its width, which adds a variance of 1/12 and keeps a spot's flux.
    sampled_sigmas = np.hypot(sigmas, 12**-0.5)
    radii = np.ceil(3 * sampled_sigmas).astype(int)
    # Each pass adds an axis to the spots' values, and to their flat indices in the volume.
    indices, values = np.zeros(len(centres), int), np.full(len(centres), peak)
    for axis, n in enumerate(volume.shape):
        centre, sigma = centres[:, axis, None], sampled_sigmas[axis]
        voxels = centre.round() + np.arange(-radii[axis], radii[axis] + 1)
        inside = (voxels >= 0) & (voxels < n)
        profile = np.exp(-np.square((voxels - centre) / sigma) / 2)
        profile *= np.where(inside, sigmas[axis] / sigma, 0)
        shape = len(centres), *[1] * axis, -1
        indices = indices[..., None] * n + voxels.clip(0, n - 1).astype(int).reshape(shape)
        values = values[..., None] * profile.reshape(shape)
    volume += np.bincount(indices.ravel(), values.ravel(), volume.size).reshape(volume.shape)
