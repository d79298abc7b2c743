"""Random PSFs for training. Their ranges are meant to cover those of real instruments."""

import numpy as np
from numpy.random import Generator

from pnp_sv.optics import SeidelLens
from pnp_sv.physics import motion_kernel

PSF_SIZE = 41


def random_psf(rng: Generator) -> np.ndarray:
    """Draw a square PSF of unit sum: that of an aberrated lens, a spot with wings, or motion."""
    draw = (_lens_psf, _moffat_psf, _motion_psf)[rng.choice(3, p=[0.62, 0.3, 0.08])]
    psf = draw(rng)
    return psf / psf.sum()


def _lens_psf(rng: Generator) -> np.ndarray:
    waves = rng.normal(0, rng.uniform(0.1, 2.6), 4)
    f_number = 5 * np.exp(rng.uniform(-0.3, 1.3))
    waves *= min(1, 8 / f_number)  # This keeps the spot within its box.
    defocus, spherical, coma, astigmatism = waves.tolist()
    lens = SeidelLens(
        f_number=f_number, defocus=defocus, spherical=spherical, coma=coma, astigmatism=astigmatism
    )
    angle = rng.uniform(0, 2 * np.pi)
    return lens.psf((np.sin(angle), np.cos(angle)), PSF_SIZE, centred=True).numpy()


def _moffat_psf(rng: Generator) -> np.ndarray:
    """Draw an elliptical Moffat profile, from one with wide wings to nearly a Gaussian."""
    rows, columns = np.indices((PSF_SIZE, PSF_SIZE)) - PSF_SIZE // 2
    rotation = np.exp(1j * rng.uniform(0, np.pi))
    width = np.exp(rng.uniform(-1.2, 1.2))
    beta = np.exp(rng.uniform(0.5, 4))
    elongation = rng.uniform(1, 1.6)
    position = (rows + 1j * columns) * rotation / width
    return (1 + (position.real**2 + (position.imag / elongation) ** 2) / (2 * beta)) ** -beta


def _motion_psf(rng: Generator) -> np.ndarray:
    kernel = np.asarray(motion_kernel(rng.uniform(3, 19), rng.uniform(0, 180)))
    return np.pad(kernel, [((PSF_SIZE - n + 1) // 2, (PSF_SIZE - n) // 2) for n in kernel.shape])
