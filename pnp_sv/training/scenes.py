"""Synthetic sharp scenes, each a ``(3, size, size)`` array in [0, 1].

Photographs lack what microscopes and telescopes see, small bright things on a dark background,
and have little printed text. Lengths are in pixels. The ranges of the random draws are heuristics
that give varied scenes; they model no particular specimen.
"""

import string
from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont
from scipy import fft, ndimage
from scipy.spatial import KDTree
from scipy.special import expit

SceneGenerator = Callable[[Generator, int], np.ndarray]


def dead_leaves(rng: Generator, size: int) -> np.ndarray:
    """Plain, shaded and striped leaves that hide each other, with radii drawn from r⁻³.

    Lee, Mumford and Huang, "Occlusion Models for Natural Images".
    """
    canvas = 2 * size  # The scene is drawn at twice its size and binned, which softens its edges.
    image = np.full((3, canvas, canvas), rng.random(), dtype=np.float32)
    min_radius = rng.uniform(6, 30)
    contrast = rng.uniform(0.3, 1)
    count = int(0.7 * (canvas / min_radius) ** 2)
    for radius in np.minimum(min_radius / np.sqrt(1 - rng.random(count)), canvas / 3):
        centre = rng.uniform(0, canvas, 2)
        angle = rng.uniform(0, np.pi)
        box = [slice(max(int(c - 2 * radius), 0), min(int(c + 2 * radius), canvas)) for c in centre]
        rows, cols = np.ogrid[box[0], box[1]]
        # u and v run along the leaf's axes, in units of its radius.
        u = ((rows - centre[0]) * np.cos(angle) + (cols - centre[1]) * np.sin(angle)) / radius
        v = ((cols - centre[1]) * np.cos(angle) - (rows - centre[0]) * np.sin(angle)) / radius
        power = rng.choice([1, 2, 8])  # These give diamonds, ellipses and rectangles.
        length, breadth = rng.uniform(0.5, 1.4), rng.uniform(0.5, 1.4)
        inside = abs(u / length) ** power + abs(v / breadth) ** power < 1

        shading = rng.normal(0, 0.05) * u
        if radius > 20 and rng.random() < 0.5:
            across_stripes = (u + rng.normal(0, 0.15) * v**2 + rng.normal(0, 0.1) * u * v) * radius
            amplitude, period = rng.uniform(0.03, 0.3), rng.uniform(5, 24)
            shading += amplitude * np.sin(2 * np.pi * across_stripes / period)
        colour = 0.5 + contrast * (rng.uniform(-0.4, 0.4) + rng.normal(0, 0.1, (3, 1, 1)))
        np.copyto(image[:, box[0], box[1]], colour + shading, where=inside)
    image = ndimage.gaussian_filter(image, rng.uniform(0, 1.2), axes=(1, 2))
    return image.reshape(3, size, 2, size, 2).mean((2, 4)).clip(0, 1)


def stripes(rng: Generator, picture: np.ndarray, size: int) -> np.ndarray:
    """A crop of a picture with regions of bent stripes and checks, as on cloth, walls or muscle."""
    top, left = rng.integers(np.array(picture.shape[1:]) - size + 1)
    image = picture[:, top : top + size, left : left + size]
    background = ndimage.gaussian_filter(image, rng.uniform(0, 2), axes=(1, 2))
    canvas = 2 * size  # Stripes are drawn at twice the size and binned, so that they hardly alias.
    complex_position = np.tensordot([1, 1j], np.indices((canvas, canvas)), 1)

    def grating(angle: float, period: float) -> np.ndarray:
        """Bent stripes in [−1, 1], with a profile between a sine and a square wave."""
        folds = rng.uniform(0, 12) * fractal_noise(rng, canvas, rng.uniform(2.3, 3.2))
        phase = 2 * np.pi * ((complex_position * np.exp(1j * angle)).real + folds) / period
        steepness = np.exp(rng.uniform(-1, 1.2))
        return np.tanh(steepness * (np.sin(phase) + rng.normal(0, 0.3))) / np.tanh(steepness)

    for _ in range(5):
        angle = rng.uniform(0, np.pi)
        period = 5 * 5 ** rng.random() ** 1.5
        pattern = grating(angle, period)
        if rng.random() < 0.3:
            across = grating(angle + rng.normal(np.pi / 2, 0.2), period * rng.uniform(1, 2))
            pattern = np.minimum(pattern, across) if rng.random() < 0.5 else (pattern + across) / 2
        contrast = 0.06 * 8 ** rng.random() * np.exp(0.25 * fractal_noise(rng, size, 2))
        pattern = contrast * (pattern - pattern.mean()).reshape(size, 2, size, 2).mean((1, 3))
        region = (8 * fractal_noise(rng, size, 2.6) - 6).clip(0, 1)
        image = image + region * (background + (background + 0.1) * pattern - image)
    return image.clip(0, 1).astype(np.float32)


def text(rng: Generator, size: int) -> np.ndarray:
    """Lines of random letters at a slant, printed on shaded paper or lit on a dark sign."""
    # The page is binned by two, and is large enough that its rotated corners can be cropped off.
    page = Image.new("L", (3 * size, 3 * size))
    letters = list(string.ascii_letters + string.digits + 12 * " " + ".,-()")
    top = 0.0
    while top < page.height:
        font_size = 14 * 5 ** rng.random() ** 2
        line = "".join(rng.choice(letters, int(2.5 * page.width / font_size)))
        stroke_width = 1 if rng.random() < 0.3 else 0
        font = ImageFont.load_default(font_size)
        ImageDraw.Draw(page).text((0, top), line, 255, font, stroke_width=stroke_width)
        top += font_size * rng.uniform(1.1, 2)
    degrees = rng.normal(0, 12) * rng.integers(2)  # Half the pages are upright.
    page = page.rotate(degrees, Image.Resampling.BICUBIC)
    middle = slice(size // 4, size // 4 + size)
    ink = np.asarray(page.reduce(2), np.float32)[middle, middle] / 255
    ink = ndimage.gaussian_filter(ink, rng.uniform(0, 0.7))

    dark = rng.uniform(0, 0.4, (3, 1, 1))
    bright = 0.9 - rng.random() * rng.uniform(0, 0.5, (3, 1, 1))
    paper_colour, ink_colour = (bright, dark) if rng.random() < 0.7 else (dark, bright)
    shading = 1 + rng.uniform(0, 0.05) * fractal_noise(rng, size, rng.uniform(0.7, 2))
    image = shading * (paper_colour + ink * (ink_colour - paper_colour))
    return image.clip(0, 1).astype(np.float32)


def stars(rng: Generator, size: int) -> np.ndarray:
    """Points at subpixel positions, up to a few pixels wide, with a power law of brightness."""
    count = int(size**2 * 10 ** rng.uniform(-3, -1.8)) + 1
    flux = np.minimum(0.1 * (1 + rng.pareto(1.0, count)), 8)
    positions = rng.uniform(0, size, (count, 2))
    image = render_points(positions, flux * _random_tints(rng, count), size)
    return _on_dark_background(rng, image, blur=rng.uniform(0, 1.5))


def beads(rng: Generator, size: int) -> np.ndarray:
    """Spheres of one diameter, seen in projection."""
    radius = rng.uniform(1.2, 7)
    count = int((size / radius) ** 2 * rng.uniform(0.004, 0.04)) + 1
    flux = rng.uniform(0.3, 1, count) * _random_tints(rng, count)
    rows, cols = np.ogrid[-8:9, -8:9]
    sphere = np.sqrt(np.maximum(1 - (rows**2 + cols**2) / radius**2, 0))
    centres = render_points(rng.uniform(0, size, (count, 2)), flux, size)
    image = ndimage.convolve(centres, sphere[None])
    return _on_dark_background(rng, image, blur=rng.uniform(0, 1.2))


def filaments(rng: Generator, size: int) -> np.ndarray:
    """Thin, slowly bending fibres."""
    count = int(rng.integers(size // 32 + 1, size // 4 + 2))
    length = 2 * size  # Each fibre is a random walk of so many steps.
    turns = rng.normal(0, rng.uniform(0.005, 0.05), (count, length))
    heading = rng.uniform(0, 2 * np.pi, (count, 1)) + turns.cumsum(1)
    steps = 0.4 * np.stack([np.sin(heading), np.cos(heading)], -1)
    points = (rng.uniform(0, size, (count, 1, 2)) + steps.cumsum(1)).reshape(-1, 2)
    flux = rng.uniform(0.05, 0.4, count) * _random_tints(rng, count)
    image = render_points(points, np.repeat(flux, length, axis=1), size)
    return _on_dark_background(rng, image, blur=rng.uniform(0.5, 1.6))


def cells(rng: Generator, size: int) -> np.ndarray:
    """A tissue of warped Voronoi cells, with a stain each for membranes, cytoplasm and nuclei."""
    radius = rng.uniform(7, 30)
    centres = rng.uniform(0, size, (int((size / radius) ** 2 / 3) + 2, 2))
    warp = np.stack([fractal_noise(rng, size, 2.2) for _ in range(2)], -1) * radius / 3
    distances, nearest = KDTree(centres).query(np.indices((size, size)).T + warp, 2)
    to_centre, to_next_centre = distances.transpose(2, 0, 1)
    inside = to_next_centre - to_centre  # This is zero on a cell's border, and grows inward.
    membranes = np.exp(-((inside / rng.uniform(1, 4)) ** 2))
    cytoplasm = expit(inside - 2) * np.exp(-to_centre / radius)
    nuclei = expit((0.45 * radius - to_centre) / rng.uniform(0.3, 1.2)) * expit(inside - 4)

    image = np.zeros((3, size, size))
    for structure in (membranes, cytoplasm, nuclei):
        texture = np.exp(rng.uniform(0.05, 0.4) * fractal_noise(rng, size, rng.uniform(0.8, 1.5)))
        cell_brightness = rng.uniform(0.2, 1, len(centres))[nearest[..., 0]]
        stain = rng.dirichlet([0.4] * 3)[:, None, None] * rng.random()
        image += stain * structure * texture * cell_brightness
    return _on_dark_background(rng, image, blur=rng.uniform(0.4, 1.3))


def nebulae(rng: Generator, size: int) -> np.ndarray:
    """Glowing clouds with dark lanes, behind stars."""
    glow = np.exp(rng.uniform(0.4, 1) * fractal_noise(rng, size, rng.uniform(1.3, 1.9)))
    glow *= expit(rng.uniform(1, 8) * (fractal_noise(rng, size, 1.7) + 0.7))
    tint = np.exp(0.3 * rng.normal(size=(3, 1, 1)) * (1 + fractal_noise(rng, size, 2)))
    clouds = tint * glow
    image = clouds / clouds.max() * rng.uniform(0.1, 0.8) + stars(rng, size)
    return (image / image.max()).astype(np.float32)


def fractal_noise(rng: Generator, size: int, slope: float) -> np.ndarray:
    """A ``(size, size)`` field of unit variance, whose amplitude spectrum is 1 / f^``slope``."""
    frequency = np.hypot(fft.fftfreq(size)[:, None], fft.rfftfreq(size)).clip(1 / size)
    spectrum = fft.rfft2(rng.normal(size=(size, size))) / frequency**slope
    field = fft.irfft2(spectrum, (size, size))
    return (field - field.mean()) / field.std()


def _random_tints(rng: Generator, count: int) -> np.ndarray:
    """``(3, count)`` colours, which depart from white by one random amount."""
    return 1 - rng.random() * rng.random((3, count))


def render_points(points: np.ndarray, flux: np.ndarray, size: int) -> np.ndarray:
    """An image of ``(n, 2)`` points of ``(C, n)`` flux, each shared bilinearly by four pixels."""
    image = np.zeros((len(flux), size, size), dtype=np.float32)
    corner = np.floor(points).astype(int)
    for offset in np.ndindex(2, 2):
        rows, cols = (corner + offset).T % size
        weight = (1 - abs(corner + offset - points)).prod(1)
        np.add.at(image, (np.arange(len(flux))[:, None], rows, cols), flux * weight)
    return image


def _on_dark_background(rng: Generator, image: np.ndarray, blur: float) -> np.ndarray:
    """Smooth ``image`` by a Gaussian of σ = ``blur``, add a faint haze, and keep it in [0, 1]."""
    image = ndimage.gaussian_filter(image, blur, axes=(1, 2))
    haze = ndimage.gaussian_filter(rng.normal(size=image.shape[1:]), rng.uniform(5, 25))
    haze = (haze - haze.min()) / np.ptp(haze) * rng.uniform(0, 0.4) ** 2
    return ((1 - haze.max()) * image / image.max() + haze).astype(np.float32)


DARK_SCENES: tuple[SceneGenerator, ...] = (stars, beads, filaments, cells, nebulae)
