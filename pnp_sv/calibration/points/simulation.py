"""A slide of beads as a camera would record it, to try calibration on."""

import numpy as np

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
    pixel in ten thousand is hot. Each bead is imaged by the lens at its own sub-pixel place; the
    matching operator is ``ShiftVaryingBlur.from_lens(lens, shape, centred=True)``.
    """
    rng, (height, width) = np.random.default_rng(seed), shape
    sensor = sensor or PoissonGaussian(gain=1, read_noise=2, offset=100)
    if places is None:
        places = rng.uniform(0, 1, (count, 2)) * (height - 1, width - 1)
        touching = count // 20
        turns = np.exp(2j * np.pi * rng.random(touching)) * rng.uniform(2, 8, touching)
        places[:touching] = places[count - touching :] + np.stack([turns.real, turns.imag], 1)
        places = places.clip(0, (height - 1, width - 1))
    flux = photons * sensor.gain * rng.uniform(0.6, 1.4, len(places))
    flux[len(places) // 2 :][: len(places) // 20] *= 60

    half = (np.array(shape) - 1) / 2
    size = psf_size or lens.psf_size((0.0, 1.0), energy=0.99)
    light = np.zeros((height + size - 1, width + size - 1))
    for place, total in zip(places, flux, strict=True):
        (row, col), field = place.round().astype(int), (place - half) / np.hypot(*half)
        psf = lens.psf(tuple(field), size, shift=tuple(place - place.round()), centred=True)
        light[row : row + size, col : col + size] += total * psf.numpy()
    light = light[size // 2 :, size // 2 :][:height, :width]

    rows, cols = np.indices(light.shape) / max(height, width)
    glow = 20 * np.exp(-2 * ((rows - 0.4) ** 2 + (cols - 0.6) ** 2))
    image = sensor.sample(light + glow + 5 * cols, rng)
    hot = rng.integers(image.size, size=image.size // 10**4)
    image.flat[hot] += rng.uniform(500, 20000, len(hot))
    return image.round().clip(0, 65535).astype(np.uint16)
