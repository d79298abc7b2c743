"""Remove a colour filter's pattern from raw frames without interpolating, which would add blur."""

import numpy as np
from scipy import fft

from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.mosaic import pattern_masks, repeat_tile

# A pedestal of this many standard deviations keeps noise from ruling the ratios in dark places.
_PEDESTAL = 0.02


def mosaic_to_gray(frames: np.ndarray, mosaic: str) -> np.ndarray:
    """Turn ``(B, 1, H, W)`` raw frames into gray ones by a local white balance.

    Each pixel is scaled by the local mean of all colours over that of the pixel's colour.
    """
    tile = pattern_masks(mosaic)
    period = len(tile[0])
    sites = repeat_tile(tile, frames.shape[2:])
    positive = frames - np.nanmin(frames) + _PEDESTAL * np.nanstd(frames) + 1e-30
    gray = np.empty_like(frames)
    for index, frame in enumerate(positive):
        measured = (sites & np.isfinite(frame)).astype(np.float32)
        local_sums = smooth(np.nan_to_num(frame) * measured, period)
        colour_means = local_sums / smooth(measured, period).clip(1e-6)
        gray[index] = frame * colour_means.mean(0) / (colour_means * sites).sum(0).clip(1e-30)
    return gray


def chroma_carriers(mosaic: str) -> np.ndarray:
    """The ``(k, 2)`` frequencies, in cycles a pixel, at which the pattern modulates colour."""
    tile = pattern_masks(mosaic)
    harmonics = np.argwhere(abs(fft.fft2(tile)).sum(0) > 1e-9)
    # The first harmonic is zero frequency, which carries the luminance.
    return harmonics[1:] / len(tile[0])
