"""Random PSFs of the kinds that instruments have, for training a prior inside a solver."""

import numpy as np
from numpy.random import Generator

from pnp_sv.optics import SeidelLens
from pnp_sv.physics import motion_kernel

SIZE = 41


def random_psf(rng: Generator) -> np.ndarray:
    """``(41, 41)`` with unit sum: an aberrated lens, a spot with wings, or motion."""
    psf = (_lens, _spot, _motion)[rng.choice(3, p=[0.55, 0.35, 0.1])](rng)
    return psf / psf.sum()


def _lens(rng: Generator) -> np.ndarray:
    waves = rng.normal(0, rng.uniform(0.1, 1.2), 4)
    f_number = 5 * np.exp(rng.uniform(-0.2, 1.3))
    waves *= min(1, 8 / f_number)  # Keeps the spot within its box.
    names = "defocus", "spherical", "coma", "astigmatism"
    lens = SeidelLens(f_number=f_number, **dict(zip(names, waves.tolist(), strict=True)))
    turn = rng.uniform(0, 2 * np.pi)
    return lens.psf((np.sin(turn), np.cos(turn)), SIZE, centred=True).numpy()


def _spot(rng: Generator) -> np.ndarray:
    """Moffat's profile, from wide wings to nearly a Gaussian."""
    rows, cols = np.indices((SIZE, SIZE)) - SIZE // 2
    place = (rows + 1j * cols) * np.exp(1j * rng.uniform(0, np.pi)) / np.exp(rng.uniform(-0.5, 1.1))
    beta = np.exp(rng.uniform(0.5, 4))
    return (1 + (place.real**2 + (place.imag / rng.uniform(1, 1.6)) ** 2) / (2 * beta)) ** -beta


def _motion(rng: Generator) -> np.ndarray:
    kernel = np.asarray(motion_kernel(rng.uniform(3, 19), rng.uniform(0, 180)))
    return np.pad(kernel, [((SIZE - n + 1) // 2, (SIZE - n) // 2) for n in kernel.shape])
