"""What a residual says of the model, and the power spectra that show it."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage, special

from pnp_sv.base.filters import smooth

_SIDE = 32
# A right model stays below these, in units of the noise, however large the image: the rms of all
# pixels, of the worst hundredth of the places, and at the worst frequency. They allow for an
# estimate of the noise that is a little low, and for stars that lie between pixels.
_OVERALL, _IN_PLACES, _AT_A_FREQUENCY = 1.25, 1.8, 1.12
_BY_CHANCE = 1e-5  # How often noise alone may pass each limit, which is higher for a small image.


class Fit(NamedTuple):
    """``findings`` are sentences, of which there are none if the residual is like noise."""

    rms: float
    findings: list[str]


def judged(residuals: np.ndarray) -> Fit:
    """From ``(n, H, W)`` pieces of `Result.residual`."""
    known = np.isfinite(residuals)
    if not known.any():
        return Fit(np.nan, [])
    pieces = np.where(known, residuals, 0)
    rms, findings = float(np.sqrt(np.mean(pieces[known] ** 2))), []
    if rms > _OVERALL + _chance(known.sum()):
        findings.append(f"The residual is {rms:.1f} times the noise.")
    local = np.sqrt(smooth(pieces**2, 4) / smooth(1.0 * known, 4).clip(0.5))
    if (worst := np.quantile(local[known], 0.99)) > max(_IN_PLACES, _OVERALL * rms):
        findings.append(f"In places it is {worst:.1f} times the noise.")
    power, count = spectrum(pieces)
    # The mean of 3×3 frequencies holds about four independent real values of each window.
    peak = float(ndimage.uniform_filter(power, 3, mode="wrap").max() / known.mean()) ** 0.5
    usual = max(float(np.median(power) / known.mean()) ** 0.5, 1)
    if peak > usual * (_AT_A_FREQUENCY + _chance(4 * count)):
        findings.append(
            f"It holds a pattern, which is {peak:.1f} times the noise at its frequency."
        )
    return Fit(rms, findings)


def _chance(values: int) -> float:
    """By how much the rms of so many normal ``values`` can exceed 1."""
    return float(special.chdtri(values, _BY_CHANCE) / values) ** 0.5 - 1


def spectrum(pieces: np.ndarray, side: int = _SIDE) -> tuple[np.ndarray, int]:
    """Welch's power spectrum of ``(n, H, W)`` images, and the number of its windows.

    White noise gives its variance. A missing pixel counts as its window's mean.
    """
    sides = [min(side, n) for n in pieces.shape[1:]]
    taper = np.outer(*(np.hanning(n + 2)[1:-1] for n in sides))
    total, count = np.zeros(sides), 0
    for piece in pieces:
        windows = sliding_window_view(piece, sides)[:: -(-sides[0] // 2), :: -(-sides[1] // 2)]
        windows = np.ma.masked_invalid(windows.reshape(-1, *sides))
        windows = (windows - windows.mean((1, 2), keepdims=True)).filled(0)
        total, count = total + (abs(fft.fft2(windows * taper)) ** 2).sum(0), count + len(windows)
    return total / count / np.sum(taper**2), count


def by_ring(power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Frequencies in cycles a pixel, and the mean of a `spectrum` at each."""
    side = max(power.shape)
    rings = np.hypot(fft.fftfreq(len(power))[:, None], fft.fftfreq(power.shape[1])) * side
    numbers = np.intersect1d(rings.round(), np.arange(1, side // 2 + 1))
    return numbers / side, np.array([power[rings.round() == k].mean() for k in numbers])
