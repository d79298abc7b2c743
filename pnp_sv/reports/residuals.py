"""Testing whether a residual looks like noise, and the power spectra that show it.

A residual is the data minus the blurred result, in standard deviations of the noise. Under a
correct model it is white, with an rms of about 1.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage, special

from pnp_sv.kernels.smoothing import smooth

# A correct model stays below these three limits, however large the image. They are heuristics that
# allow for a noise estimate that is a little low, and for stars that lie between pixels.
# `benchmarks/trust.py` counts how often they flag a right and a wrong PSF.
_MAX_RMS = 1.25
_MAX_LOCAL_RMS = 1.8
_MAX_SPECTRAL_PEAK = 1.12
# For a small image, the first and the last limit rise by what pure noise reaches this rarely.
_FALSE_ALARM_PROBABILITY = 1e-5
# The local rms is taken over a Gaussian window with this standard deviation in pixels, and is
# judged at this quantile of the image.
_LOCAL_WINDOW_SIGMA = 4
_LOCAL_QUANTILE = 0.99
_WELCH_WINDOW_SIDE = 32


class ResidualCheck(NamedTuple):
    """A residual's rms, and a sentence for each way in which it does not look like noise."""

    rms: float
    findings: list[str]


def check_residual(residuals: np.ndarray) -> ResidualCheck:
    """Test ``(n, H, W)`` pieces of `Result.residual`, in which unused pixels are NaN."""
    used = np.isfinite(residuals)
    if not used.any():
        return ResidualCheck(np.nan, [])
    filled = np.where(used, residuals, 0)
    findings = []

    rms = float(np.sqrt(np.mean(filled[used] ** 2)))
    if rms > _MAX_RMS + _chance_excess(used.sum()):
        findings.append(f"The residual is {rms:.1f} times the noise.")

    # Where less than half a window is used, the few pixels left must not be amplified.
    used_fraction = smooth(used.astype(float), _LOCAL_WINDOW_SIGMA).clip(0.5)
    local_rms = np.sqrt(smooth(filled**2, _LOCAL_WINDOW_SIGMA) / used_fraction)
    worst_local_rms = np.quantile(local_rms[used], _LOCAL_QUANTILE)
    if worst_local_rms > max(_MAX_LOCAL_RMS, _MAX_RMS * rms):
        findings.append(f"In places it is {worst_local_rms:.1f} times the noise.")

    power, window_count = power_spectrum(filled)
    peak = float(ndimage.uniform_filter(power, 3, mode="wrap").max() / used.mean()) ** 0.5
    baseline = max(float(np.median(power) / used.mean()) ** 0.5, 1)
    # The mean of 3×3 frequencies holds about four independent real values from each window.
    if peak > baseline * (_MAX_SPECTRAL_PEAK + _chance_excess(4 * window_count)):
        findings.append(
            f"It holds a pattern, which is {peak:.1f} times the noise at its frequency."
        )
    return ResidualCheck(rms, findings)


def _chance_excess(count: int) -> float:
    """Return how far above 1 the rms of ``count`` standard normal values can lie by chance."""
    chi_square = special.chdtri(count, _FALSE_ALARM_PROBABILITY)
    return float(chi_square / count) ** 0.5 - 1


def power_spectrum(images: np.ndarray, side: int = _WELCH_WINDOW_SIDE) -> tuple[np.ndarray, int]:
    """Return Welch's power spectrum of ``(n, H, W)`` images, and the number of its windows.

    The Hann windows have this ``side``, and overlap by half. The spectrum is scaled so that white
    noise gives its variance. A NaN counts as the mean of its window.
    """
    shape = [min(side, length) for length in images.shape[1:]]
    row_step, col_step = (math.ceil(length / 2) for length in shape)
    taper = np.outer(*(np.hanning(length + 2)[1:-1] for length in shape))
    total_power = np.zeros(shape)
    window_count = 0
    for image in images:
        windows = sliding_window_view(image, shape)[::row_step, ::col_step]
        windows = np.ma.masked_invalid(windows.reshape(-1, *shape))
        windows = (windows - windows.mean((1, 2), keepdims=True)).filled(0)
        total_power += (abs(fft.fft2(windows * taper)) ** 2).sum(0)
        window_count += len(windows)
    return total_power / window_count / np.sum(taper**2), window_count


def radial_average(power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return frequencies in cycles per pixel, and the mean of a `power_spectrum` at each."""
    height, width = power.shape
    side = max(height, width)
    frequency = np.hypot(fft.fftfreq(height)[:, None], fft.fftfreq(width))
    ring_of = (frequency * side).round()
    rings = np.intersect1d(ring_of, np.arange(1, side // 2 + 1))
    return rings / side, np.array([power[ring_of == ring].mean() for ring in rings])
