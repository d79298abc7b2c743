"""A bead is not a point. Its own shape is in every image of it."""

import numpy as np
from scipy import fft

from pnp_sv.base.filters import spatial_axes
from pnp_sv.physics.boundary import Shape


def sphere(diameter: float) -> np.ndarray:
    """The unit-sum image of a glowing ball of ``diameter`` pixels, as a band-limited kernel."""
    size = 2 * int(np.ceil(diameter)) + 1
    return fft.fftshift(fft.ifft2(_transfer(diameter, (size, size))).real)


def without_bead(psfs: np.ndarray, diameter: float | np.ndarray, rounds: int = 0) -> np.ndarray:
    """Divide the bead out of ``(n, *box)`` images, as far as it left anything to divide.

    Where voxels are not cubes, ``diameter`` has the ball's extent along each axis. Each of
    the ``rounds`` takes the frequencies that the ball erased from the result's positive part.
    """
    transfer, axes = _transfer(diameter, psfs.shape[1:]), spatial_axes(psfs)
    divided = fft.fftn(psfs, axes=axes) * transfer * 1.002 / (transfer**2 + 0.002)
    erased = 0.002 * (1 - transfer**2) / (transfer**2 + 0.002)
    psfs = fft.ifftn(divided, axes=axes).real
    for _ in range(rounds if erased.max() > 0.1 else 0):
        psfs = fft.ifftn(divided + erased * fft.fftn(psfs.clip(0), axes=axes), axes=axes).real
    return psfs


def frequencies(box: Shape, scales: float | np.ndarray = 1.0) -> np.ndarray:
    """The length of each frequency in an FFT of ``box``, with each axis multiplied by its scale."""
    sides = zip(box, np.broadcast_to(scales, len(box)), strict=True)
    return np.sqrt(sum(np.ix_(*((scale * fft.fftfreq(n)) ** 2 for n, scale in sides))))


def _transfer(diameter: float | np.ndarray, box: Shape) -> np.ndarray:
    """A ball's Fourier transform. That of its projection is a slice of the same function."""
    u = np.maximum(np.pi * frequencies(box, diameter), 1e-3)
    return 3 * (np.sin(u) - u * np.cos(u)) / u**3
