"""Synthetic sharp scenes, each a ``(3, size, size)`` array in [0, 1].

Photographs lack what microscopes and telescopes see: small bright things on dark ground.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import ndimage

Scene = Callable[[Generator, int], np.ndarray]


def dead_leaves(rng: Generator, size: int) -> np.ndarray:
    """Plain, shaded and striped leaves that hide each other, with sizes drawn from r⁻³.

    Lee, Mumford and Huang, "Occlusion Models for Natural Images".
    """
    n = 2 * size  # Drawn large and binned, for soft edges.
    image = np.full((3, n, n), rng.random(), dtype=np.float32)
    smallest, contrast = rng.uniform(6, 30), rng.uniform(0.3, 1)
    count = int(0.7 * (n / smallest) ** 2)
    for radius in np.minimum(smallest / np.sqrt(1 - rng.random(count)), n / 3):
        centre, angle = rng.uniform(0, n, 2), rng.uniform(0, np.pi)
        box = [slice(max(int(c - 2 * radius), 0), min(int(c + 2 * radius), n)) for c in centre]
        rows, cols = np.ogrid[box[0], box[1]]
        u = ((rows - centre[0]) * np.cos(angle) + (cols - centre[1]) * np.sin(angle)) / radius
        v = ((cols - centre[1]) * np.cos(angle) - (rows - centre[0]) * np.sin(angle)) / radius
        power = rng.choice([1, 2, 8])  # Diamonds, ellipses and rectangles.
        inside = abs(u / rng.uniform(0.5, 1.4)) ** power + abs(v / rng.uniform(0.5, 1.4)) ** power
        texture = rng.normal(0, 0.05) * u
        if radius > 20 and rng.random() < 0.5:
            phase = (u + rng.normal(0, 0.15) * v**2 + rng.normal(0, 0.1) * u * v) * radius
            texture += rng.uniform(0.03, 0.3) * np.sin(2 * np.pi * phase / rng.uniform(5, 24))
        colour = 0.5 + contrast * (rng.uniform(-0.4, 0.4) + rng.normal(0, 0.1, (3, 1, 1)))
        np.copyto(image[:, box[0], box[1]], colour + texture, where=inside < 1)
    image = ndimage.gaussian_filter(image, rng.uniform(0, 1.2), axes=(1, 2))
    return image.reshape(3, size, 2, size, 2).mean((2, 4)).clip(0, 1)


def stars(rng: Generator, size: int) -> np.ndarray:
    """Points whose brightness follows a power law, from single pixels to a few wide."""
    count = int(size**2 * 10 ** rng.uniform(-3, -1.8)) + 1
    flux = np.minimum(0.1 * (1 + rng.pareto(1.0, count)), 8)
    light = _scatter(rng.uniform(0, size, (count, 2)), flux * _tints(rng, count), size)
    return _on_dark_ground(rng, light, blur=rng.uniform(0, 1.5))


def beads(rng: Generator, size: int) -> np.ndarray:
    """Spheres of one diameter, seen in projection."""
    radius = rng.uniform(1.2, 7)
    count = int((size / radius) ** 2 * rng.uniform(0.004, 0.04)) + 1
    flux = rng.uniform(0.3, 1, count) * _tints(rng, count)
    rows, cols = np.ogrid[-8:9, -8:9]
    sphere = np.sqrt(np.maximum(1 - (rows**2 + cols**2) / radius**2, 0))
    light = ndimage.convolve(_scatter(rng.uniform(0, size, (count, 2)), flux, size), sphere[None])
    return _on_dark_ground(rng, light, blur=rng.uniform(0, 1.2))


def filaments(rng: Generator, size: int) -> np.ndarray:
    """Thin, slowly bending fibres."""
    count, length = int(rng.integers(size // 32 + 1, size // 4 + 2)), 2 * size
    turns = rng.normal(0, rng.uniform(0.005, 0.05), (count, length))
    heading = rng.uniform(0, 2 * np.pi, (count, 1)) + turns.cumsum(1)
    steps = 0.4 * np.stack([np.sin(heading), np.cos(heading)], -1)
    points = (rng.uniform(0, size, (count, 1, 2)) + steps.cumsum(1)).reshape(-1, 2)
    flux = np.repeat(rng.uniform(0.05, 0.4, count) * _tints(rng, count), length, axis=1)
    return _on_dark_ground(rng, _scatter(points, flux, size), blur=rng.uniform(0.5, 1.6))


def _tints(rng: Generator, count: int) -> np.ndarray:
    return 1 - rng.random() * rng.random((3, count))


def _scatter(points: np.ndarray, flux: np.ndarray, size: int) -> np.ndarray:
    light = np.zeros((3, size, size), dtype=np.float32)
    rows, cols = points.astype(int).T % size
    np.add.at(light, (np.arange(3)[:, None], rows, cols), flux)
    return light


def _on_dark_ground(rng: Generator, light: np.ndarray, blur: float) -> np.ndarray:
    light = ndimage.gaussian_filter(light, blur, axes=(1, 2))
    haze = ndimage.gaussian_filter(rng.normal(size=light.shape[1:]), rng.uniform(5, 25))
    haze = (haze - haze.min()) / np.ptp(haze) * rng.uniform(0, 0.4) ** 2
    return ((1 - haze.max()) * light / light.max() + haze).astype(np.float32)


DARK_SCENES: tuple[Scene, ...] = (stars, beads, filaments)
