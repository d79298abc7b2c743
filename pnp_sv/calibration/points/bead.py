"""The shape of a bead, a uniformly glowing ball, which is convolved into every image of it."""

import numpy as np
from scipy import fft

from pnp_sv.base.filters import spatial_axes
from pnp_sv.calibration.stamps import frequency_norms
from pnp_sv.physics.boundary import Shape

# The regularisation of the Wiener filter that removes the bead (heuristic).
_REGULARISATION = 0.002


def bead_kernel(diameter: float) -> np.ndarray:
    """The 2-D image of a bead that is ``diameter`` pixels wide, band-limited and of unit sum."""
    size = 2 * int(np.ceil(diameter)) + 1
    return fft.fftshift(fft.ifft2(_transfer_function(diameter, (size, size))).real)


def deconvolve_bead(
    images: np.ndarray, diameter: float | np.ndarray, iterations: int = 0
) -> np.ndarray:
    """Recover PSFs from ``(n, *box)`` images of a bead, by a Wiener filter.

    Args:
        diameter: In pixels, or one for each axis if the voxels are not cubes.
        iterations: Each of these refills the frequencies that the bead erased, from the positive
            part of the last result.
    """
    axes = spatial_axes(images)
    transfer = _transfer_function(diameter, images.shape[1:])
    denominator = transfer**2 + _REGULARISATION
    # The filter's gain is 1 at zero frequency, so the light is conserved.
    spectrum = fft.fftn(images, axes=axes) * transfer * (1 + _REGULARISATION) / denominator
    psfs = fft.ifftn(spectrum, axes=axes).real
    erased = _REGULARISATION * (1 - transfer**2) / denominator
    if erased.max() > 0.1:
        for _ in range(iterations):
            psfs = fft.ifftn(spectrum + erased * fft.fftn(psfs.clip(0), axes=axes), axes=axes).real
    return psfs


def _transfer_function(diameter: float | np.ndarray, box: Shape) -> np.ndarray:
    """The Fourier transform of a ball. A 2-D slice of it is the transform of its projection."""
    u = np.maximum(np.pi * frequency_norms(box, diameter), 1e-3)
    return 3 * (np.sin(u) - u * np.cos(u)) / u**3
