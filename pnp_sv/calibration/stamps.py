"""Operations on stamps: ``(n, *box)`` arrays of small images of one source or PSF each.

The sides of a box are odd, so that it has a centre pixel.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import fft, ndimage

from pnp_sv.base.filters import spatial_axes
from pnp_sv.physics.boundary import Shape

# Widths are measured on a profile that is resampled at this spacing, in pixels.
_FWHM_STEP = 0.02


def fourier_shift(stamps: np.ndarray, offsets: np.ndarray, box: Shape | None = None) -> np.ndarray:
    """Move each stamp by its ``(n, axes)`` offset in pixels, without the blur of interpolation.

    The shift is circular. With a ``box``, only that central part of the result is computed.
    """
    sides = stamps.shape[1:]
    for axis, (size, kept) in enumerate(zip(sides, box or sides, strict=True)):
        # Along one axis, a phase ramp in the spectrum is a circulant matrix.
        kernels = fft.irfft(np.exp(-2j * np.pi * offsets[:, [axis]] * fft.rfftfreq(size)), size)
        lags = np.arange(kept) + (size - kept) // 2 - np.arange(size)[:, None]
        matrices = np.ascontiguousarray(kernels[:, lags], stamps.dtype)
        # The product moves the first axis of the box to the end, so each axis has its turn.
        moved = stamps.reshape(len(stamps), size, -1).mT @ matrices
        stamps = moved.reshape(len(moved), *stamps.shape[2:], kept)
    return stamps


def crop_centre(stamps: np.ndarray, box: Shape) -> np.ndarray:
    """A view of the central ``box`` of each stamp."""
    sides = zip(stamps.shape[-len(box) :], box, strict=True)
    index: Any = ..., *(slice((size - kept) // 2, (size + kept) // 2) for size, kept in sides)
    return stamps[index]


def resize_box(stamps: np.ndarray, box: Shape) -> np.ndarray:
    """Crop the stamps, or pad them with zeros, to another ``box`` with the same centre."""
    margins = np.subtract(box, stamps.shape[1:]).clip(0) // 2
    if margins.any():
        stamps = np.pad(stamps, [(0, 0), *zip(margins, margins, strict=True)])
    return crop_centre(stamps, box)


def per_stamp(values: np.ndarray | Sequence, stamps: np.ndarray) -> np.ndarray:
    """Give one value for each stamp the shape and type in which it broadcasts against them."""
    return np.asarray(values, stamps.dtype).reshape(-1, *[1] * (stamps.ndim - 1))


def energy(stamps: np.ndarray) -> np.ndarray:
    """The sum of the squares of each stamp's pixels, in double precision."""
    return np.square(stamps).sum(spatial_axes(stamps), float)


def gaussian_blur(stamps: np.ndarray, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter(stamps, sigma, axes=spatial_axes(stamps))


def centroids(stamps: np.ndarray) -> np.ndarray:
    """The ``(n, axes)`` centres of mass, in pixels from the centre of the box."""
    axes = spatial_axes(stamps)
    moments = []
    for axis in axes:
        profiles = stamps.sum(tuple(other for other in axes if other != axis))
        offsets = np.arange(profiles.shape[1]) - profiles.shape[1] // 2
        moments.append(profiles @ offsets / profiles.sum(1))
    return np.stack(moments, 1)


def peak_region(image: np.ndarray, fraction: float) -> np.ndarray:
    """The height of ``image`` above ``fraction`` of its maximum, in the region around that maximum.

    The result is 0 outside the region, even at other peaks that are high enough.
    """
    height = image - fraction * image.max()
    labels, _ = ndimage.label(height >= 0, np.ones((3,) * image.ndim))
    return np.where(labels == labels.flat[image.argmax()], height, 0)


def fwhm(image: np.ndarray) -> tuple[float, ...]:
    """The full width at half maximum along each axis, in pixels.

    It is measured on the maximum projection onto that axis. Unlike a line through the peak, the
    projection follows a PSF that is tilted or bent.
    """
    widths = []
    for axis, size in enumerate(image.shape):
        profile = np.pad(np.moveaxis(image, axis, 0).reshape(size, -1).max(1), 1)
        fine = ndimage.map_coordinates(profile, [np.arange(0, size + 1, _FWHM_STEP)], float)
        widths.append(_FWHM_STEP * np.count_nonzero(peak_region(fine, 0.5)))
    return tuple(widths)


def enclosing_box(psf: np.ndarray, axial_fraction: float, lateral_fraction: float) -> Shape:
    """The box that holds these fractions of a 3-D PSF's light. Its planes are square."""

    def radius(distances: np.ndarray, light: np.ndarray, fraction: float) -> int:
        enclosed = np.bincount(distances.ravel(), light.ravel()).cumsum()
        return int(np.searchsorted(enclosed, fraction * psf.sum()))

    planes, rows, cols = (abs(np.arange(size) - size // 2) for size in psf.shape)
    axial = radius(planes, psf.sum((1, 2)), axial_fraction)
    lateral = radius(np.maximum(rows[:, None], cols), psf.sum(0), lateral_fraction)
    # Two more voxels each way hold the rest of a compact PSF.
    sides = 2 * (np.array([axial, lateral, lateral]) + 2) + 1
    return tuple(np.minimum(sides, psf.shape).tolist())


def nearest_non_negative(psfs: np.ndarray) -> np.ndarray:
    """Project unit-sum PSFs onto the simplex: the nearest ones that have no negative tap.

    One level is subtracted before clipping. Clipping alone would leave a pedestal of noise.
    """
    descending = -np.sort(-psfs.reshape(len(psfs), -1))
    counts = np.arange(1, descending.shape[1] + 1)
    levels = ((descending.cumsum(1) - 1) / counts).max(1).clip(0)
    return (psfs - per_stamp(levels, psfs)).clip(0)


def frequency_norms(box: Shape, scales: float | np.ndarray = 1.0) -> np.ndarray:
    """The length of each frequency vector in an FFT of ``box``, with each axis times its scale."""
    axes = zip(box, np.broadcast_to(scales, len(box)), strict=True)
    squares = [(scale * fft.fftfreq(size)) ** 2 for size, scale in axes]
    return np.sqrt(sum(np.ix_(*squares)))
