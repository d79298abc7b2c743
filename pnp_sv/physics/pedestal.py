"""The constant level under a measured PSF: the camera's offset and any background light.

The thresholds here are heuristics.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from pnp_sv.base.notes import note
from pnp_sv.physics.checks import SMALL_KERNEL

# A pedestal is taken off if it holds more than this share of the light in the box.
_MIN_LIGHT_SHARE = 0.03
# The PSF's peak must stand this many standard deviations of the noise above the pedestal.
_MIN_PEAK_SNR = 8
# The peak must also be this many times the difference between the two rings, or nothing is flat.
_MIN_PEAK_OVER_SLOPE = 10
# Ranked by radius, the inner ring lies between the first two of these shares of the pixels. The
# outer ring, which is the corners of the box, lies beyond the third.
_RING_QUANTILES = np.array([0.5, 0.7, 0.85])
# Light counts as real at this many standard deviations of the noise.
_DETECTION_SNR = 3
# The first and last deciles of a normal distribution are this many standard deviations apart.
_INTERDECILE_RANGE = 2.563


class Pedestal(NamedTuple):
    level: float
    #: The standard deviation of the noise on that level.
    noise: float


def without_pedestal(psfs: np.ndarray, axes: int, level: float | None = None) -> np.ndarray:
    """Subtract a ``level`` from PSFs of so many ``axes``. By default it is estimated for each PSF.

    The same array is returned if there is nothing to take off.
    """
    if level is not None:
        if not np.isfinite(level):
            raise ValueError(f"got a pedestal of {level}; give a finite level")
        return np.maximum(psfs - level, 0) if level else psfs
    if min(psfs.shape[-2:]) < SMALL_KERNEL or not np.isfinite(psfs).all():
        return psfs
    kernels = psfs.reshape(-1, *psfs.shape[-axes:])
    estimates = enumerate(map(_estimate_pedestal, kernels))
    pedestals = {index: pedestal for index, pedestal in estimates if pedestal is not None}
    if not pedestals:
        return psfs
    cleaned = kernels.astype(float)
    for index, pedestal in pedestals.items():
        cleaned[index] = _zero_where_dark(cleaned[index] - pedestal.level, pedestal.noise)
    typical = np.median([pedestal.level for pedestal in pedestals.values()])
    which = "the PSF" if len(kernels) == 1 else f"{len(pedestals)} of {len(kernels)} PSFs"
    note(
        f"took a pedestal of {typical:.4g} off {which}; to keep it, give --psf-background 0, or "
        "pedestal=0 in Python"
    )
    return cleaned.reshape(psfs.shape)


def _estimate_pedestal(psf: np.ndarray) -> Pedestal | None:
    """The level in the corners of the box, or None if that could be the wings of the PSF.

    A cone may fill the box of a 3-D PSF, so only its plane in focus is looked at. A PSF's wings
    fall faster than 1/r, so fitting c + a/r to two rings gives a lower bound c of the pedestal.
    """
    plane = psf if psf.ndim == 2 else psf[psf.max((1, 2)).argmax()]
    rows, cols = (np.linspace(-1, 1, n) for n in plane.shape)
    radius = np.hypot(rows[:, None], cols).ravel()
    by_radius = np.argsort(radius, kind="stable")
    _, inner, _, outer = np.split(by_radius, (_RING_QUANTILES * len(by_radius)).astype(int))
    inner_radius, outer_radius = np.median(radius[inner]), np.median(radius[outer])
    inner_level = np.median(plane.flat[inner])
    first_decile, level, last_decile = np.quantile(plane.flat[outer], [0.1, 0.5, 0.9])
    noise = (last_decile - first_decile) / _INTERDECILE_RANGE

    peak = plane.max() - level
    stands_out = peak > max(_MIN_PEAK_SNR * noise, _MIN_PEAK_OVER_SLOPE * abs(inner_level - level))
    constant = (level * outer_radius - inner_level * inner_radius) / (outer_radius - inner_radius)
    holds_light = min(constant, level) > _MIN_LIGHT_SHARE * psf.mean() > 0
    return Pedestal(float(level), float(noise)) if stands_out and holds_light else None


def _zero_where_dark(psf: np.ndarray, noise: float) -> np.ndarray:
    """Set a PSF to zero wherever neither a pixel nor its neighbourhood shows light above the noise.

    Clipping at zero alone would keep half of the noise, as a new pedestal.
    """
    local_mean = ndimage.gaussian_filter(psf.clip(max=_DETECTION_SNR * noise), 1, mode="constant")
    # A Gaussian of σ = 1 divides the variance of white noise by 2√π along each axis.
    local_noise = noise / (4 * np.pi) ** (psf.ndim / 4)
    lit = (local_mean > _DETECTION_SNR * local_noise) | (psf > 2 * _DETECTION_SNR * noise)
    return np.where(lit, psf.clip(0), 0)
