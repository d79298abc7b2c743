"""The constant level under a measured PSF: the camera's offset and any background light."""

import numpy as np
from scipy import ndimage

from pnp_sv.base.notes import note

# A pedestal is taken off if it holds more than this share of the light in the box.
_NOTABLE = 0.03
# A PSF stands on a pedestal only if its peak is this many standard deviations of noise above it.
_LEAST_SNR = 8
_SIGNIFICANT = 3  # In standard deviations of the noise.


def without_pedestal(psfs: np.ndarray, axes: int, level: float | None = None) -> np.ndarray:
    """PSFs of so many ``axes``, less a ``level``. By default each PSF's own is found.

    The same array is returned if there is nothing to take off.
    """
    if level is not None:
        if not np.isfinite(level):
            raise ValueError(f"got a pedestal of {level}; give a finite level")
        return np.maximum(psfs - level, 0) if level else psfs
    if min(psfs.shape[-2:]) < 7 or not np.isfinite(psfs).all():
        return psfs  # A small kernel fills its box by design.
    kernels = psfs.reshape(-1, *psfs.shape[-axes:])
    found = {i: pedestal for i, psf in enumerate(kernels) if (pedestal := _pedestal(psf))}
    if not found:
        return psfs
    cleaned = kernels.astype(float)
    for i, (height, noise) in found.items():
        cleaned[i] = _without_noise(cleaned[i] - height, noise)
    which = "the PSF" if len(kernels) == 1 else f"{len(found)} of {len(kernels)} PSFs"
    note(
        f"took a pedestal of {np.median([height for height, _ in found.values()]):.4g} off "
        f"{which}; to keep it, give --psf-background 0, or pedestal=0 in Python"
    )
    return cleaned.reshape(psfs.shape)


def _pedestal(psf: np.ndarray) -> tuple[float, float] | None:
    """The level in the corners of the box and its noise, if that is not the PSF's own light.

    A cone may fill the box of a 3-D PSF, so only its plane in focus is looked at. A PSF's wings
    fall faster than 1/r, so fitting c + a/r to two rings gives a lower bound c of the pedestal.
    """
    plane = psf if psf.ndim == 2 else psf[psf.max((1, 2)).argmax()]
    radius = np.hypot(*np.ix_(*(np.linspace(-1, 1, n) for n in plane.shape))).ravel()
    order = np.argsort(radius, kind="stable")
    _, inner, _, outer = np.split(order, (np.array([0.5, 0.7, 0.85]) * len(order)).astype(int))
    near, r_near = np.median(plane.flat[inner]), np.median(radius[inner])
    low, far, high = np.quantile(plane.flat[outer], [0.1, 0.5, 0.9])
    r_far, height = np.median(radius[outer]), plane.max() - far
    least = min((far * r_far - near * r_near) / (r_far - r_near), far)
    noise = (high - low) / 2.563  # The deciles of a normal distribution are so many σ apart.
    stands_out = height > max(_LEAST_SNR * noise, 10 * abs(near - far))
    return (float(far), float(noise)) if stands_out and least > _NOTABLE * psf.mean() > 0 else None


def _without_noise(light: np.ndarray, noise: float) -> np.ndarray:
    """Zero wherever the neighbourhood shows no light.

    Clipping at zero alone would keep half of the noise, as a new pedestal.
    """
    nearby = ndimage.gaussian_filter(light.clip(max=_SIGNIFICANT * noise), 1, mode="constant")
    # A Gaussian of σ = 1 divides the variance of white noise by 2√π along each axis.
    nearby_noise = noise / (4 * np.pi) ** (light.ndim / 4)
    lit = (nearby > _SIGNIFICANT * nearby_noise) | (light > 2 * _SIGNIFICANT * noise)
    return np.where(lit, light.clip(0), 0)
