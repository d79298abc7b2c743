"""Synthetic sharp volumes, of what microscopes see. Lengths are in lateral pixels.

Each kind is ``kind(rng, shape, aspect)``, where ``aspect`` is a voxel's depth over its width.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from scipy import fft, ndimage
from scipy.spatial.transform import Rotation
from scipy.special import expit

Shape = tuple[int, ...]
Kind = Callable[[Generator, Shape, float], np.ndarray]


def blobs(rng: Generator, shape: Shape, aspect: float) -> np.ndarray:
    """Solid bodies, plain or textured, whose light adds up or which push each other aside."""
    light, softness = np.zeros(shape, np.float32), log_uniform(rng, 0.03, 1.0)
    combine = np.add if rng.random() < 0.6 else np.maximum
    for box, distance in _bodies(rng, shape, aspect, log_uniform(rng, 2.5, 24)):
        combine(light[box], rng.uniform(0.15, 1) * expit(-distance / softness), out=light[box])
    return light * _texture(rng, shape, aspect, rng.choice([0, 0.15, 0.3, 0.5, 0.7]))


def shells(rng: Generator, shape: Shape, aspect: float) -> np.ndarray:
    """Thin walls: of vesicles and cells, or one folded sheet."""
    width, light = log_uniform(rng, 0.5, 2.2), np.zeros(shape, np.float32)
    if rng.random() < 0.2:
        field = _field(rng, shape, aspect, rng.uniform(5, 14))
        slope = np.linalg.norm(np.gradient(field, aspect, 1, 1), axis=0)
        light = np.exp(-np.square((field - rng.uniform(0, 1.2)) / (slope + 1e-6) / width) / 2)
    else:
        for box, distance in _bodies(rng, shape, aspect, log_uniform(rng, 4, 32)):
            light[box] += rng.uniform(0.4, 1) * np.exp(-np.square(distance / width) / 2)
    return light * _texture(rng, shape, aspect, rng.choice([0, 0, 0.2, 0.5]))


def filaments(rng: Generator, shape: Shape, aspect: float) -> np.ndarray:
    """Straight or winding fibres, thin or as thick as tubes."""
    width, sides = log_uniform(rng, 0.45, 1.6), np.multiply(shape, (aspect, 1, 1))
    steps = int(log_uniform(rng, 60, 500))
    count = int(sides.prod() * log_uniform(rng, 4e-4, 3e-2) / steps / width) + 2
    heading = rng.normal(size=(count, 1, 3)) + rng.normal(size=3) * rng.choice([0, 0, 4])
    heading = heading + rng.normal(0, rng.uniform(0, 0.3) ** 2, (count, steps, 3)).cumsum(1)
    heading[..., 0] *= rng.choice([0.1, 0.5, 1, 1])  # Cells lie flat.
    strides = 0.4 * heading / np.linalg.norm(heading, axis=2, keepdims=True)
    places = rng.uniform(0, sides, (count, 1, 3)) + strides.cumsum(1)
    flux = np.exp(rng.normal(0, rng.uniform(0, 0.7), count)).repeat(steps)
    light = _spots(rng, places.reshape(-1, 3), flux, shape, aspect, width)
    return np.minimum(light, np.quantile(light, 0.98) + 1e-6) if rng.random() < 0.15 else light


def puncta(rng: Generator, shape: Shape, aspect: float) -> np.ndarray:
    """Spots of about one size, from single voxels up, and of very different brightness."""
    width, sides = log_uniform(rng, 0.25, 2.2), np.multiply(shape, (aspect, 1, 1))
    count = int(sides.prod() * log_uniform(rng, 2e-5, 1.5e-3) / max(width, 1) ** 2) + 6
    flux = np.exp(rng.normal(0, rng.uniform(0.1, 1), count))
    return _spots(rng, rng.uniform(0, sides, (count, 3)), flux, shape, aspect, width)


def clouds(rng: Generator, shape: Shape, aspect: float) -> np.ndarray:
    """Texture with no outline."""
    haze = _field(rng, shape, aspect, rng.uniform(6, 20))
    return np.exp(rng.uniform(0.2, 1) * haze) * _texture(rng, shape, aspect, rng.uniform(0, 0.8))


def warped(rng: Generator, shape: Shape, aspect: float, picture: np.ndarray) -> np.ndarray:
    """A gray ``picture`` that slides and bends from one plane to the next."""
    zoom, axes = rng.uniform(0.6, 1.6), Rotation.random(rng=rng).as_matrix()[:2]
    places = np.tensordot(axes * (aspect, 1, 1), np.indices(shape, np.float32), 1)
    places += [rng.uniform(2, 8) * _field(rng, shape, aspect, 14) for _ in places]
    places = zoom * places + rng.uniform(0, picture.shape).reshape(2, 1, 1, 1)
    light = ndimage.map_coordinates(picture.astype(np.float32), places, order=1, mode="mirror")
    return (light - light.min()) ** rng.uniform(1, 2.2) + 1e-6


KINDS: Sequence[Kind] = (blobs, shells, filaments, puncta, clouds)


def log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def _field(rng: Generator, shape: Shape, aspect: float, length: float) -> np.ndarray:
    """Gaussian noise of unit variance that is smooth over ``length``."""
    spectrum = fft.rfftn(rng.standard_normal(shape, np.float32))
    spectrum[0, 0, 0] = 0
    field = fft.irfftn(
        ndimage.fourier_gaussian(spectrum, (length / aspect, length, length), shape[-1]), shape
    )
    return field / (field.std() + 1e-30)


def _texture(rng: Generator, shape: Shape, aspect: float, contrast: float) -> np.ndarray | float:
    if not contrast:
        return 1.0
    lengths = [log_uniform(rng, 0.8, 5) for _ in range(rng.integers(1, 3))]
    grain = sum(_field(rng, shape, aspect, length) for length in lengths)
    return np.exp(np.float32(contrast / len(lengths) ** 0.5) * grain)


def _bodies(
    rng: Generator, shape: Shape, aspect: float, size: float
) -> list[tuple[tuple[slice, ...], np.ndarray]]:
    """Rounded bodies of about this radius: each one's box, and the distance from its surface."""
    unit, bodies = np.array([aspect, 1, 1]), []
    dents = size * rng.choice([0, 0.05, 0.15]) * _field(rng, shape, aspect, max(size / 2, 2))
    stretch, filled = rng.uniform(0, 0.4), log_uniform(rng, 0.01, 0.25) * (1 + size / 12)
    for _ in range(min(int(filled * np.prod(shape * unit) / (4 * size**3)) + 2, 400)):
        radii = size * np.exp(rng.normal(0, 0.25) + rng.normal(0, stretch, 3))
        centre, reach = rng.uniform(0, shape), (1.3 * radii.max() + 7) / unit
        ends = np.clip([centre - reach, centre + reach + 1], 0, shape).astype(int)
        box = tuple(map(slice, *ends))
        offsets = [np.float32((own - c) * u) for own, c, u in zip(np.ogrid[box], centre, unit)]  # noqa: B905
        axes = (Rotation.random(rng=rng).as_matrix() / radii[:, None]).astype(np.float32)
        squared = sum(np.square(sum(map(np.multiply, row, offsets))) for row in axes)
        bodies.append((box, np.float32(radii.prod() ** (1 / 3)) * (squared**0.5 - 1) + dents[box]))
    return bodies


def _spots(
    rng: Generator, places: np.ndarray, flux: np.ndarray, shape: Shape, aspect: float, width: float
) -> np.ndarray:
    """Gaussian spots, each on its nearest voxel or shared between the eight around it."""
    light, shares = np.zeros(shape, np.float32), rng.choice([1, 8])
    jitter = rng.uniform(-0.5, 0.5, (shares, *places.shape)) * (shares > 1)
    voxels = (places / (aspect, 1, 1) + jitter).round().astype(int) % shape
    np.add.at(light, tuple(voxels.reshape(-1, 3).T), np.tile(flux, shares))
    deep = np.hypot(width / aspect, rng.uniform(0, 0.5))
    return ndimage.gaussian_filter(light, (deep, width, width), mode="wrap")
