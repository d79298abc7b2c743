"""A slide of beads as a camera would record it, to try calibration on."""

import numpy as np

from pnp_sv.calibration.lens_fit import field_points
from pnp_sv.optics import Lens
from pnp_sv.sensor import PoissonGaussian


def simulate_beads(
    lens: Lens,
    shape: tuple[int, int],
    count: int = 130,
    *,
    photons: float = 1e5,
    sensor: PoissonGaussian | None = None,
    places: np.ndarray | None = None,
    psf_size: int | None = None,
    seed: int = 0,
) -> np.ndarray:
    """A 16-bit image of beads at random ``places``, with the usual flaws.

    The background is uneven. One bead in twenty saturates, one in twenty touches another, and one
    pixel in ten thousand is hot. The lens's PSF is computed at each bead's sub-pixel place; the
    matching operator is ``ShiftVaryingBlur.from_lens(lens, shape, centred=True)``.
    """
    rng = np.random.default_rng(seed)
    sensor = sensor or PoissonGaussian(gain=1, read_noise=2, offset=100)
    if places is None:
        places = _random_places(shape, count, rng)
    fluxes = photons * sensor.gain * rng.uniform(0.6, 1.4, len(places))
    # These beads are bright enough to saturate.
    fluxes[len(places) // 2 :][: len(places) // 20] *= 60
    size = psf_size or lens.psf_size((0.0, 1.0), energy=0.99)
    light = _draw_beads(lens, shape, places, fluxes, size)

    rows, cols = np.indices(light.shape) / max(shape)
    glow = 20 * np.exp(-2 * ((rows - 0.4) ** 2 + (cols - 0.6) ** 2))
    image = sensor.sample(light + glow + 5 * cols, rng)
    hot = rng.integers(image.size, size=image.size // 10**4)
    image.flat[hot] += rng.uniform(500, 20000, len(hot))
    return image.round().clip(0, 65535).astype(np.uint16)


def _random_places(shape: tuple[int, int], count: int, rng: np.random.Generator) -> np.ndarray:
    """Uniform places in the frame, of which one in twenty is 2 to 8 pixels from another."""
    last_pixel = np.array(shape) - 1
    places = rng.uniform(0, 1, (count, 2)) * last_pixel
    touching = count // 20
    offsets = np.exp(2j * np.pi * rng.random(touching)) * rng.uniform(2, 8, touching)
    places[:touching] = places[count - touching :] + np.stack([offsets.real, offsets.imag], 1)
    return places.clip(0, last_pixel)


def _draw_beads(
    lens: Lens, shape: tuple[int, int], places: np.ndarray, fluxes: np.ndarray, size: int
) -> np.ndarray:
    height, width = shape
    padded = np.zeros((height + size - 1, width + size - 1))
    for place, flux in zip(places, fluxes, strict=True):
        point = field_points(place, shape)
        psf = lens.psf(tuple(point), size, shift=tuple(place - place.round()), centred=True)
        row, col = place.round().astype(int)
        padded[row : row + size, col : col + size] += flux * psf.numpy()
    return padded[size // 2 :, size // 2 :][:height, :width]
