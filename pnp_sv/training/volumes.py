"""Synthetic sharp volumes, of what microscopes see.

Each is made by ``generate(rng, shape, aspect)``, where ``aspect`` is a voxel's depth over its
width. Lengths are in lateral pixels. The ranges of the random draws are heuristics that give varied
volumes; they model no particular specimen.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from scipy import fft, ndimage
from scipy.spatial.transform import Rotation
from scipy.special import expit

from pnp_sv.training.draws import log_uniform

Shape = tuple[int, ...]
VolumeGenerator = Callable[[Generator, Shape, float], np.ndarray]

#: Training draws volumes of these aspects.
ASPECTS = 1.0, 1.7, 2.5, 3.5, 5.0
_MAX_ELLIPSOIDS = 400


def blobs(rng: Generator, shape: Shape, aspect: float) -> np.ndarray:
    """Solid bodies, plain or textured. In an overlap they add up, or the brighter one shows."""
    volume = np.zeros(shape, np.float32)
    edge_width = log_uniform(rng, 0.03, 1.0)
    combine = np.add if rng.random() < 0.6 else np.maximum
    for box, distance in _ellipsoids(rng, shape, aspect, log_uniform(rng, 2.5, 24)):
        body = rng.uniform(0.15, 1) * expit(-distance / edge_width)
        combine(volume[box], body, out=volume[box])
    return volume * _texture(rng, shape, aspect, rng.choice([0, 0.15, 0.3, 0.5, 0.7]))


def shells(rng: Generator, shape: Shape, aspect: float) -> np.ndarray:
    """The thin walls of vesicles and cells, or one folded sheet."""
    width = log_uniform(rng, 0.5, 2.2)
    if rng.random() < 0.2:
        # The sheet is a level set of a smooth field.
        field = _smooth_noise(rng, shape, aspect, rng.uniform(5, 14))
        slope = np.linalg.norm(np.gradient(field, aspect, 1, 1), axis=0)
        distance = (field - rng.uniform(0, 1.2)) / (slope + 1e-6)
        volume = np.exp(-np.square(distance / width) / 2)
    else:
        volume = np.zeros(shape, np.float32)
        for box, distance in _ellipsoids(rng, shape, aspect, log_uniform(rng, 4, 32)):
            volume[box] += rng.uniform(0.4, 1) * np.exp(-np.square(distance / width) / 2)
    return volume * _texture(rng, shape, aspect, rng.choice([0, 0, 0.2, 0.5]))


def filaments(rng: Generator, shape: Shape, aspect: float) -> np.ndarray:
    """Straight or winding fibres, thin or as thick as tubes."""
    extent = np.multiply(shape, (aspect, 1, 1))
    width = log_uniform(rng, 0.45, 1.6)
    length = int(log_uniform(rng, 60, 500))  # Each fibre is a random walk of so many steps.
    count = int(extent.prod() * log_uniform(rng, 4e-4, 3e-2) / length / width) + 2
    heading = rng.normal(size=(count, 1, 3))
    heading = heading + rng.normal(size=3) * rng.choice([0, 0, 4])  # Some share a direction.
    turns = rng.normal(0, rng.uniform(0, 0.3) ** 2, (count, length, 3))
    heading = heading + turns.cumsum(1)
    heading[..., 0] *= rng.choice([0.1, 0.5, 1, 1])  # Cells often lie flat.
    steps = 0.4 * heading / np.linalg.norm(heading, axis=2, keepdims=True)
    points = rng.uniform(0, extent, (count, 1, 3)) + steps.cumsum(1)
    flux = np.exp(rng.normal(0, rng.uniform(0, 0.7), count)).repeat(length)
    volume = _render_spots(rng, points.reshape(-1, 3), flux, shape, aspect, width)
    if rng.random() < 0.15:  # Clipping gives the fibres a flat top, as solid tubes have.
        return np.minimum(volume, np.quantile(volume, 0.98) + 1e-6)
    return volume


def puncta(rng: Generator, shape: Shape, aspect: float) -> np.ndarray:
    """Spots of one size, from single voxels up, and of very different brightness."""
    extent = np.multiply(shape, (aspect, 1, 1))
    width = log_uniform(rng, 0.25, 2.2)
    count = int(extent.prod() * log_uniform(rng, 2e-5, 1.5e-3) / max(width, 1) ** 2) + 6
    flux = np.exp(rng.normal(0, rng.uniform(0.1, 1), count))
    return _render_spots(rng, rng.uniform(0, extent, (count, 3)), flux, shape, aspect, width)


def clouds(rng: Generator, shape: Shape, aspect: float) -> np.ndarray:
    """A diffuse texture with no edges."""
    haze = _smooth_noise(rng, shape, aspect, rng.uniform(6, 20))
    return np.exp(rng.uniform(0.2, 1) * haze) * _texture(rng, shape, aspect, rng.uniform(0, 0.8))


def warped_picture(rng: Generator, shape: Shape, aspect: float, picture: np.ndarray) -> np.ndarray:
    """A gray ``(H, W)`` ``picture`` that slides and bends from one plane to the next."""
    zoom = rng.uniform(0.6, 1.6)
    projection = Rotation.random(rng=rng).as_matrix()[:2]
    # These are each voxel's row and column in the picture.
    coordinates = np.tensordot(projection * (aspect, 1, 1), np.indices(shape, np.float32), 1)
    coordinates += [rng.uniform(2, 8) * _smooth_noise(rng, shape, aspect, 14) for _ in range(2)]
    coordinates = zoom * coordinates + rng.uniform(0, picture.shape).reshape(2, 1, 1, 1)
    volume = ndimage.map_coordinates(
        picture.astype(np.float32), coordinates, order=1, mode="mirror"
    )
    gamma = rng.uniform(1, 2.2)
    return (volume - volume.min()) ** gamma + 1e-6


SYNTHETIC_VOLUMES: Sequence[VolumeGenerator] = (blobs, shells, filaments, puncta, clouds)


def _smooth_noise(rng: Generator, shape: Shape, aspect: float, length: float) -> np.ndarray:
    """White noise smoothed by a Gaussian of σ = ``length``, with zero mean and unit variance."""
    spectrum = fft.rfftn(rng.standard_normal(shape, np.float32))
    spectrum[0, 0, 0] = 0
    spectrum = ndimage.fourier_gaussian(spectrum, (length / aspect, length, length), shape[-1])
    field = fft.irfftn(spectrum, shape)
    return field / (field.std() + 1e-30)


def _texture(rng: Generator, shape: Shape, aspect: float, contrast: float) -> np.ndarray | float:
    """A log-normal factor of one or two fine scales, whose logarithm has σ = ``contrast``."""
    if not contrast:
        return 1.0
    lengths = [log_uniform(rng, 0.8, 5) for _ in range(rng.integers(1, 3))]
    field = sum(_smooth_noise(rng, shape, aspect, length) for length in lengths)
    return np.exp(np.float32(contrast / len(lengths) ** 0.5) * field)


def _ellipsoids(
    rng: Generator, shape: Shape, aspect: float, radius: float
) -> list[tuple[tuple[slice, ...], np.ndarray]]:
    """Dented ellipsoids of about this ``radius``.

    Each is its bounding box, and there the approximate signed distance from its surface, which is
    negative inside.
    """
    voxel = np.array([aspect, 1, 1])
    dent_depth = radius * rng.choice([0, 0.05, 0.15])
    dents = dent_depth * _smooth_noise(rng, shape, aspect, max(radius / 2, 2))
    elongation = rng.uniform(0, 0.4)
    filled_fraction = log_uniform(rng, 0.01, 0.25) * (1 + radius / 12)
    count = int(filled_fraction * np.prod(shape * voxel) / (4 * radius**3)) + 2
    ellipsoids = []
    for _ in range(min(count, _MAX_ELLIPSOIDS)):
        radii = radius * np.exp(rng.normal(0, 0.25) + rng.normal(0, elongation, 3))
        centre = rng.uniform(0, shape)
        reach = (1.3 * radii.max() + 7) / voxel
        starts, stops = np.clip([centre - reach, centre + reach + 1], 0, shape).astype(int)
        box = tuple(map(slice, starts, stops))
        z, y, x = (
            np.float32((indices - middle) * side)
            for indices, middle, side in zip(np.ogrid[box], centre, voxel, strict=True)
        )
        to_unit_sphere = (Rotation.random(rng=rng).as_matrix() / radii[:, None]).astype(np.float32)
        squared_norm = sum(np.square(a * z + b * y + c * x) for a, b, c in to_unit_sphere)
        mean_radius = np.float32(radii.prod() ** (1 / 3))
        ellipsoids.append((box, mean_radius * (squared_norm**0.5 - 1) + dents[box]))
    return ellipsoids


def _render_spots(
    rng: Generator, points: np.ndarray, flux: np.ndarray, shape: Shape, aspect: float, width: float
) -> np.ndarray:
    """Gaussian spots of σ = ``width`` at ``(n, 3)`` points.

    In half the volumes each lies on its nearest voxel. In the others it is shared among the voxels
    around it, by eight jittered samples.
    """
    samples = rng.choice([1, 8])
    jitter = rng.uniform(-0.5, 0.5, (samples, *points.shape))
    if samples == 1:
        jitter[:] = 0
    voxels = (points / (aspect, 1, 1) + jitter).round().astype(int) % shape
    volume = np.zeros(shape, np.float32)
    np.add.at(volume, tuple(voxels.reshape(-1, 3).T), np.tile(flux, samples))
    axial_width = np.hypot(width / aspect, rng.uniform(0, 0.5))
    return ndimage.gaussian_filter(volume, (axial_width, width, width), mode="wrap")
