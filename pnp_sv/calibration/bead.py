"""A bead is not a point. Its own shape is in every image of it."""

import numpy as np
from scipy import fft


def sphere(diameter: float) -> np.ndarray:
    """The unit-sum image of a glowing ball of ``diameter`` pixels, as a band-limited kernel."""
    size = 2 * int(np.ceil(diameter)) + 1
    return fft.fftshift(fft.ifft2(_transfer(diameter, size)).real)


def without_bead(psfs: np.ndarray, diameter: float) -> np.ndarray:
    """Divide the bead out of ``(n, k, k)`` images, as far as it left anything to divide."""
    transfer = _transfer(diameter, psfs.shape[1])
    return fft.ifft2(fft.fft2(psfs) * transfer * 1.002 / (transfer**2 + 0.002)).real


def _transfer(diameter: float, size: int) -> np.ndarray:
    frequency = np.hypot(fft.fftfreq(size)[:, None], fft.fftfreq(size))
    u = np.maximum(np.pi * diameter * frequency, 1e-3)
    return 3 * (np.sin(u) - u * np.cos(u)) / u**3
