"""A volume of cells to test on. No prior is trained on it."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from pnp_sv.physics import checks

# Lengths are in lateral pixels: the cells' spacing, and their largest half-axes, as (z, y, x).
_PITCH, _RADII = np.array([64, 96, 96]), np.array([36, 54, 54])
_BACKGROUND = 0.01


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
    counts = ((extent / 2 + _RADII) // _PITCH).astype(int)
    for site in product(*(range(-n, n + 1) for n in counts)):
        rng = np.random.default_rng([seed, *np.mod(site, 2**32)])
        centre = extent / 2 + (site + rng.uniform(-0.2, 0.2, 3)) * _PITCH
        radii = _RADII * rng.uniform(0.7, 1, 3)
        first, last = (
            np.ceil((centre + side * 1.15 * radii) / voxel).clip(0, volume.shape).astype(int)
            for side in (-1, 1)
        )
        if (last > first).all():
            axes = [np.arange(a, b) * v - c for a, b, v, c in np.c_[first, last, voxel, centre]]
            volume[*map(slice, first, last)] += _cell(rng, axes, radii, voxel)
    return volume.clip(0, 1, out=volume)


def _cell(
    rng: np.random.Generator, axes: list[np.ndarray], radii: np.ndarray, voxel: np.ndarray
) -> np.ndarray:
    """One cell, at the coordinates in ``axes`` from its centre."""

    def inside(centre: np.ndarray, half: np.ndarray) -> np.ndarray:
        """About how far each voxel lies within an ellipsoid."""
        z, y, x = np.ix_(*(np.float32((axes[i] - centre[i]) / half[i]) ** 2 for i in range(3)))
        return (1 - np.sqrt(z + y + x)) * float(half.mean())

    def filled(distance: np.ndarray) -> np.ndarray:
        return (distance / 2 + 0.5).clip(0, 1)

    body = inside(np.zeros(3), radii) + 1.2 * _grain(rng, axes, 12)
    middle = radii * rng.uniform(-0.15, 0.15, 3)
    nucleus = filled(inside(middle, radii * rng.uniform(0.35, 0.5, 3)))
    nucleus *= 1 - 0.8 * filled(inside(middle + rng.normal(0, 4, 3), np.full(3, 6.0)))
    cell = 0.04 * filled(body) + rng.uniform(0.15, 0.35) * (1 - np.square(body / 2)).clip(0)
    cell += rng.uniform(0.2, 0.4) * nucleus * np.exp(0.3 * _grain(rng, axes, 2.5))

    # Tubules wander at half a pixel a step, in the shell between the nucleus and the membrane.
    turns = _unit(rng.normal(size=(14, 1, 3)) + rng.normal(0, 0.08, (14, 120, 3)).cumsum(1))
    paths = _unit(rng.normal(size=(14, 1, 3)) * radii + turns.cumsum(1) / 2)
    tubules = (paths * rng.uniform(0.6, 0.9, (14, 1, 1)) * radii).reshape(-1, 3)
    vesicles = _unit(rng.normal(size=(50, 3))) * rng.uniform(0.55, 0.9, (50, 1)) * radii
    corner = [axis[0] for axis in axes]
    _add_spots(cell, (tubules - corner) / voxel, 1.1 / voxel, 0.09)
    _add_spots(cell, (vesicles - corner) / voxel, 1.5 / voxel, 0.8)
    return cell


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def _grain(rng: np.random.Generator, axes: list[np.ndarray], size: float) -> np.ndarray:
    """Smooth noise of unit variance: Gaussians on a lattice, each with a random height."""
    knots = [np.arange(axis[0] - size, axis[-1] + 2 * size, size) for axis in axes]
    # A generator of its own keeps the rest of the cell the same, however many knots there are.
    field = rng.spawn(1)[0].standard_normal([len(k) for k in knots], np.float32)
    for axis, own in zip(axes, knots, strict=True):
        weights = _unit(np.exp(-np.square((axis[:, None] - own) / size).clip(max=30)))
        field = np.tensordot(field, weights.astype(np.float32), (0, 1))
    return field


def _add_spots(volume: np.ndarray, centres: np.ndarray, widths: np.ndarray, peak: float) -> None:
    """Gaussians at ``(n, 3)`` centres, in voxels. One thinner than a voxel is spread over it."""
    spread = np.hypot(widths, 12**-0.5)
    reach = np.ceil(3 * spread).astype(int)
    places, values = np.zeros(len(centres), int), np.full(len(centres), peak)
    for axis, n in enumerate(volume.shape):
        near = centres[:, axis, None].round() + np.arange(-reach[axis], reach[axis] + 1)
        profile = np.exp(-np.square((near - centres[:, axis, None]) / spread[axis]) / 2)
        profile *= (near >= 0) * (near < n) * widths[axis] / spread[axis]
        along = len(centres), *[1] * axis, -1
        places = places[..., None] * n + near.clip(0, n - 1).astype(int).reshape(along)
        values = values[..., None] * profile.reshape(along)
    volume += np.bincount(places.ravel(), values.ravel(), volume.size).reshape(volume.shape)
