"""Synthetic sharp scenes, each a ``(3, size, size)`` array in [0, 1].

Photographs lack what microscopes and telescopes see, small bright things on dark ground, and have
little print.
"""

import string
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont
from scipy import fft, ndimage
from scipy.spatial import KDTree
from scipy.special import expit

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


def striped(rng: Generator, picture: np.ndarray, size: int) -> np.ndarray:
    """A part of a picture with patches of bent stripes and checks, as on cloth, walls or muscle."""
    top, left = rng.integers(np.array(picture.shape[1:]) - size + 1)
    image = ground = picture[:, top : top + size, left : left + size]
    ground = ndimage.gaussian_filter(ground, rng.uniform(0, 2), axes=(1, 2))
    n = 2 * size  # Drawn large and binned, so that fine stripes hardly alias.
    place = np.tensordot([1, 1j], np.indices((n, n)), 1)

    def wave(angle: float, period: float) -> np.ndarray:
        folds = rng.uniform(0, 12) * _fractal(rng, n, rng.uniform(2.3, 3.2))
        phase = 2 * np.pi * ((place * np.exp(1j * angle)).real + folds) / period
        hardness = np.exp(rng.uniform(-1, 1.2))
        return np.tanh(hardness * (np.sin(phase) + rng.normal(0, 0.3))) / np.tanh(hardness)

    for _ in range(5):
        angle, period = rng.uniform(0, np.pi), 5 * 5 ** rng.random() ** 1.5
        pattern = wave(angle, period)
        if rng.random() < 0.3:
            across = wave(angle + rng.normal(np.pi / 2, 0.2), period * rng.uniform(1, 2))
            pattern = np.minimum(pattern, across) if rng.random() < 0.5 else (pattern + across) / 2
        depth = 0.06 * 8 ** rng.random() * np.exp(0.25 * _fractal(rng, size, 2))
        pattern = depth * (pattern - pattern.mean()).reshape(size, 2, size, 2).mean((1, 3))
        region = (8 * _fractal(rng, size, 2.6) - 6).clip(0, 1)
        image = image + region * (ground + (ground + 0.1) * pattern - image)
    return image.clip(0, 1).astype(np.float32)


def text(rng: Generator, size: int) -> np.ndarray:
    """Lines of random letters at a slant, printed on shaded paper or lit on a dark sign."""
    page, top = Image.new("L", (3 * size, 3 * size)), 0.0  # Drawn large and binned.
    letters = list(string.ascii_letters + string.digits + 12 * " " + ".,-()")
    while top < page.height:
        font = ImageFont.load_default(height := 14 * 5 ** rng.random() ** 2)
        line = "".join(rng.choice(letters, int(2.5 * page.width / height)))
        ImageDraw.Draw(page).text((0, top), line, 255, font, stroke_width=int(rng.random() < 0.3))
        top += height * rng.uniform(1.1, 2)
    page = page.rotate(rng.normal(0, 12) * rng.integers(2), Image.Resampling.BICUBIC)
    ink = np.asarray(page.reduce(2), np.float32)[size // 4 :, size // 4 :][:size, :size] / 255
    ink = ndimage.gaussian_filter(ink, rng.uniform(0, 0.7))
    dark, light = (
        rng.uniform(0, 0.4, (3, 1, 1)),
        0.9 - rng.random() * rng.uniform(0, 0.5, (3, 1, 1)),
    )
    paper, colour = (light, dark) if rng.random() < 0.7 else (dark, light)
    shade = 1 + rng.uniform(0, 0.05) * _fractal(rng, size, rng.uniform(0.7, 2))
    return (shade * (paper + ink * (colour - paper))).clip(0, 1).astype(np.float32)


def stars(rng: Generator, size: int) -> np.ndarray:
    """Points whose brightness follows a power law, from a pixel to a few wide, anywhere in it."""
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


def cells(rng: Generator, size: int) -> np.ndarray:
    """A tissue, with one stain each for its membranes, its cytoplasm and its nuclei."""
    radius = rng.uniform(7, 30)
    centres = rng.uniform(0, size, (int((size / radius) ** 2 / 3) + 2, 2))
    bends = np.stack([_fractal(rng, size, 2.2) for _ in range(2)], -1) * radius / 3
    distances, nearest = KDTree(centres).query(np.indices((size, size)).T + bends, 2)
    own, other = distances.transpose(2, 0, 1)
    parts = [
        np.exp(-(((other - own) / rng.uniform(1, 4)) ** 2)),
        expit(other - own - 2) * np.exp(-own / radius),
        expit((0.45 * radius - own) / rng.uniform(0.3, 1.2)) * expit(other - own - 4),
    ]
    light = np.zeros((3, size, size))
    for part in parts:
        texture = np.exp(rng.uniform(0.05, 0.4) * _fractal(rng, size, rng.uniform(0.8, 1.5)))
        levels = rng.uniform(0.2, 1, len(centres))[nearest[..., 0]]
        light += rng.dirichlet([0.4] * 3)[:, None, None] * rng.random() * part * texture * levels
    return _on_dark_ground(rng, light, blur=rng.uniform(0.4, 1.3))


def nebulae(rng: Generator, size: int) -> np.ndarray:
    """Glowing clouds with dark lanes, behind stars."""
    glow = np.exp(rng.uniform(0.4, 1) * _fractal(rng, size, rng.uniform(1.3, 1.9)))
    glow *= expit(rng.uniform(1, 8) * (_fractal(rng, size, 1.7) + 0.7))
    tint = np.exp(0.3 * rng.normal(size=(3, 1, 1)) * (1 + _fractal(rng, size, 2)))
    light = tint * glow / (tint * glow).max() * rng.uniform(0.1, 0.8) + stars(rng, size)
    return (light / light.max()).astype(np.float32)


def _fractal(rng: Generator, size: int, slope: float) -> np.ndarray:
    """A field of unit variance, whose amplitude falls as the frequency to the power ``slope``."""
    frequency = np.hypot(fft.fftfreq(size)[:, None], fft.rfftfreq(size)).clip(1 / size)
    field = fft.irfft2(fft.rfft2(rng.normal(size=(size, size))) / frequency**slope, (size, size))
    return (field - field.mean()) / field.std()


def _tints(rng: Generator, count: int) -> np.ndarray:
    return 1 - rng.random() * rng.random((3, count))


def _scatter(points: np.ndarray, flux: np.ndarray, size: int) -> np.ndarray:
    """Each point's light is shared among the four pixels around it."""
    light, corner = np.zeros((3, size, size), dtype=np.float32), np.floor(points).astype(int)
    for step in np.ndindex(2, 2):
        rows, cols = (corner + step).T % size
        share = (1 - abs(corner + step - points)).prod(1)
        np.add.at(light, (np.arange(3)[:, None], rows, cols), flux * share)
    return light


def _on_dark_ground(rng: Generator, light: np.ndarray, blur: float) -> np.ndarray:
    light = ndimage.gaussian_filter(light, blur, axes=(1, 2))
    haze = ndimage.gaussian_filter(rng.normal(size=light.shape[1:]), rng.uniform(5, 25))
    haze = (haze - haze.min()) / np.ptp(haze) * rng.uniform(0, 0.4) ** 2
    return ((1 - haze.max()) * light / light.max() + haze).astype(np.float32)


DARK_SCENES: tuple[Scene, ...] = (stars, beads, filaments, cells, nebulae)
