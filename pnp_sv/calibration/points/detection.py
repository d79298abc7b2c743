"""Find the peaks of an image, and measure their size."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage
from skimage.morphology import reconstruction
from skimage.segmentation import watershed

#: Sources are sought after a Gaussian filter with this σ in pixels (heuristic).
DETECTION_SIGMA = 1.2
#: That filter divides the standard deviation of white noise by 2 √π σ.
NOISE_REDUCTION = 4.25
# The remaining thresholds are heuristics.
#: A source is too faint to use if its core has a lower SNR than this.
MIN_CORE_SNR = 15
# A peak needs this SNR after smoothing. Its region then extends down to the second SNR.
_PEAK_SNR, _REGION_SNR = 6, 2
# A peak is separate from a brighter one if it is this many times as high as the valley between.
_MIN_PROMINENCE = 1.5
# Those heights count from this many standard deviations below zero.
_HEIGHT_OFFSET = 3
# A source ends where it falls to this fraction of its peak. Its box is wider, for the faint wings.
_RADIUS_LEVEL, _BOX_OVER_RADIUS = 0.05, 1.6


class Segmentation(NamedTuple):
    """The smoothed image, the standard deviation of its noise, and a label for each peak's area."""

    smoothed: np.ndarray
    noise_std: float
    labels: np.ndarray


def segment_peaks(light: np.ndarray, noise_std: float) -> Segmentation:
    """Find the peaks that are clear of the noise, and parted from brighter ones by a deep valley.

    An aberrated PSF has ripples and several crests. It stays whole, since its valleys are shallow.
    """
    smoothed = ndimage.gaussian_filter(light, DETECTION_SIGMA)
    # Noise may be correlated between pixels, so it is also measured after smoothing. These two
    # quantiles avoid the sources, and are 1.12 σ apart in a normal distribution.
    low, high = np.quantile(smoothed, [0.05, 0.3])
    smoothed_noise = max(noise_std / NOISE_REDUCTION, float(high - low) / 1.12)

    # An h-dome transform of the logarithm compares each peak with its valley as a ratio.
    # Valleys deeper than the faintest peak needs are levelled, which saves most of the time.
    floor = _HEIGHT_OFFSET * smoothed_noise
    lowest = (_PEAK_SNR * smoothed_noise + floor) / _MIN_PROMINENCE
    height = np.log(np.maximum(smoothed + floor, lowest))
    step = np.log(_MIN_PROMINENCE)
    domes = height - reconstruction(height - step, height)
    peaks = (domes > 0.999 * step) & (smoothed > _PEAK_SNR * smoothed_noise)
    markers, _ = ndimage.label(peaks, np.ones((3, 3)))
    labels = watershed(-smoothed, markers, mask=smoothed > _REGION_SNR * smoothed_noise)
    return Segmentation(smoothed, smoothed_noise, labels)


def centre_and_radius(spot: np.ndarray) -> tuple[np.ndarray, float]:
    """The centroid of a 2-D image of one source, and how far from there its light is seen."""
    rows, cols = np.nonzero(spot >= _RADIUS_LEVEL * spot.max())
    weights = spot[rows, cols]
    centre = np.array([rows @ weights, cols @ weights]) / weights.sum()
    distances = np.hypot(rows - centre[0], cols - centre[1])
    return centre, quantile_of_few(distances, 0.95)


def quantile_of_few(values: np.ndarray, quantile: float) -> float:
    """Return `numpy.quantile`, whose overhead is many times the work for one source's pixels."""
    return float(np.interp(quantile * (len(values) - 1), np.arange(len(values)), np.sort(values)))


def box_side(radius: float) -> int:
    """The odd side of a box that has room for a source of this radius and for its wings."""
    return 2 * int(np.ceil(_BOX_OVER_RADIUS * radius)) + 1
