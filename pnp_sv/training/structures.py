"""Synthetic layers of specimens and skies, each a gray ``(size, size)`` array of any brightness.

Lengths are in pixels. The ranges of the random draws are heuristics that give varied layers; they
model no particular specimen.
"""

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.special import expit

from pnp_sv.training.draws import log_uniform
from pnp_sv.training.scenes import fractal_noise, render_points


def galaxies(rng: Generator, size: int) -> np.ndarray:
    """Inclined Sérsic profiles, from barely resolved to large, some with arms and clumps."""
    image = np.zeros((size, size))
    clumps = fractal_noise(rng, size, rng.uniform(0.7, 1.4))
    for _ in range(int(log_uniform(rng, 8, 80))):
        radius = min(1.5 * (1 + rng.pareto(1.1)), size / 8)
        centre = rng.uniform(0, size, 2)
        box = tuple(
            slice(max(int(c - 9 * radius), 0), min(int(c + 9 * radius), size)) for c in centre
        )
        rows, columns = np.ogrid[box]
        offset = (rows - centre[0] + 1j * (columns - centre[1])) * np.exp(
            1j * rng.uniform(0, np.pi)
        )
        in_disc = (offset.real + 1j * offset.imag / rng.uniform(0.2, 1)) / radius
        distance, index = np.hypot(abs(in_disc), 0.5 / radius), log_uniform(rng, 0.6, 4)
        profile = np.exp(-(2 * index - 1 / 3) * distance ** (1 / index))
        arms = np.cos(2 * np.angle(in_disc) + rng.normal(0, 4) * np.log(distance))
        profile *= np.exp((rng.random() * clumps[box] + rng.random() * arms) * 0.5 / index)
        image[box] += log_uniform(rng, 0.02, 1) * profile / profile.max() * expit(14 - 2 * distance)
    return image


def clusters(rng: Generator, size: int) -> np.ndarray:
    """Puncta that are each a few points close together, as synapses and vesicles are."""
    image = np.zeros((size, size))
    density, spread = log_uniform(rng, 1e-4, 3e-3), rng.uniform(0.3, 1.3)
    for _ in range(3):
        count, members = int(density * rng.random() * size**2) + 2, int(log_uniform(rng, 1, 16))
        extents = log_uniform(rng, 0.7, 5) * np.exp(rng.normal(0, 0.5, (count, 1, 2)))
        points = rng.uniform(0, size, (count, 1, 2)) + extents * rng.normal(
            size=(count, members, 2)
        )
        flux = np.exp(rng.normal(0, spread, (count, 1)) + rng.normal(0, 0.5, (count, members)))
        spots = _spots(points, flux / members**0.5, size, width := log_uniform(rng, 0.6, 2.5))
        image += width * spots
    return image


def fibres(rng: Generator, size: int) -> np.ndarray:
    """A sparse or a dense mesh of fibres at several depths, some in bundles, unevenly labelled."""
    image = np.zeros((size, size))
    total_length, length = size**2 * log_uniform(rng, 0.004, 0.2), log_uniform(rng, 25, size)
    width, spread = log_uniform(rng, 0.5, 1.6), rng.uniform(0.2, 1)
    for defocus in 1, log_uniform(rng, 1, 2), log_uniform(rng, 1, 5):
        points = _paths(rng, int(total_length / length / 3) + 1, length, size)
        along = ndimage.gaussian_filter1d(
            rng.normal(size=points.shape[:2]), log_uniform(rng, 2, 40)
        )
        log_flux = (
            rng.normal(0, spread, (len(points), 1)) + rng.uniform(0, 0.6) * along / along.std()
        )
        image += _spots(points, np.exp(log_flux), size, width * defocus)
    return image


def neurites(rng: Generator, size: int) -> np.ndarray:
    """Thick and thin processes, filled or outlined, with puncta along them."""
    image = np.zeros((size, size))
    outlined = rng.random() ** 2
    for radius, most in (log_uniform(rng, 5, 25), 4), (log_uniform(rng, 1.5, 6), 12), (1, 30):
        points = _paths(
            rng, int(rng.integers(1, most)), log_uniform(rng, 30 + 8 * radius, size + 230), size
        )
        distance = ndimage.distance_transform_edt(_spots(points, 1.0, size, 0) == 0)
        depth = 1 - distance / (radius * np.exp(0.3 * fractal_noise(rng, size, 1.8)))
        filling = np.sqrt(depth.clip(0) * (2 - depth))
        outline = np.exp(-np.square(depth * radius / rng.uniform(0.8, 2.5)))
        labelling = np.exp(rng.uniform(0.2, 0.7) * fractal_noise(rng, size, rng.uniform(0.6, 1.5)))
        image += (
            log_uniform(rng, 0.2, 1) * labelling * ((1 - outlined) * filling + outlined * outline)
        )

        chosen = points[rng.random(points.shape[:2]) < log_uniform(rng, 1e-3, 0.04)]
        flux = np.exp(rng.normal(rng.uniform(0, 3), 0.8, len(chosen)))
        positions = chosen + rng.normal(0, 0.7 * radius, chosen.shape)
        image += _spots(positions, flux, size, log_uniform(rng, 0.8, 2.5))
    return image


def _paths(rng: Generator, count: int, length: float, size: int) -> np.ndarray:
    """The ``(count, steps, 2)`` points of smooth random walks, which may share a direction."""
    step = 0.7
    turns = rng.normal(0, log_uniform(rng, 0.004, 0.08), (count, int(length / step)))
    disorder = rng.choice([0.15, 0.5, np.pi, np.pi])
    heading = rng.uniform(0, np.pi) + rng.normal(0, disorder, (count, 1)) + turns.cumsum(1)
    steps = step * np.stack([np.sin(heading), np.cos(heading)], -1)
    return rng.uniform(0, size, (count, 1, 2)) + steps.cumsum(1)


def _spots(points: np.ndarray, flux: np.ndarray | float, size: int, width: float) -> np.ndarray:
    """Gaussian spots of σ = ``width`` at ``(…, 2)`` points, on a periodic image."""
    fluxes = np.broadcast_to(flux, points.shape[:-1]).reshape(1, -1)
    image = render_points(points.reshape(-1, 2), fluxes, size)[0]
    return ndimage.gaussian_filter(image, width, mode="wrap")
