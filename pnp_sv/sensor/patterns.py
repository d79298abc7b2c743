"""Noise with a fixed geometry: stripes along rows and columns, and JPEG's blocks.

A stripe is an independent random offset of a whole line. JPEG's error is taken as white noise, and
is measured by the steps that it leaves between its blocks. Both estimators use medians, so that a
few real edges do not count, and take off what chance could give.
"""

from collections.abc import Sequence

import numpy as np
from scipy import fft

from pnp_sv.base.filters import ramp, spatial_axes
from pnp_sv.sensor.roughness import MEDIAN_ABS_NORMAL

# Stripes are sought only among this many lines or more, of as many pixels or more.
_MIN_LINES = 16
# For speed, a line is subsampled to about this many pixels at most.
_MAX_LINE_SAMPLES = 256
# The median of a squared standard normal variable. That of n of them has a relative standard error
# of 2.3 / √n.
_MEDIAN_SQUARED_NORMAL = 0.455
_MEDIAN_RELATIVE_ERROR = 2.3

_JPEG_BLOCK = 8
_MIN_JPEG_BLOCKS = 4
# The next three numbers are heuristics.
# Blocks count as the significant majority of their vote goes through this ramp.
_MAJORITY_RAMP = 0.05, 0.15
# JPEG's rms error over the rms step between its blocks.
_ERROR_PER_STEP = 0.85
# The rms error of the coarsest compression in common use, as a fraction of the range.
_MAX_JPEG_ERROR = 0.04


def stripe_sigma(images: Sequence[np.ndarray], psfs: np.ndarray, axis: int) -> float:
    """The standard deviation of the offsets of the lines across ``axis`` of ``(C, *space)`` images.

    Such offsets differ from a scene in two ways, and each gives an upper bound: they are constant
    along a line, and they have not passed through the ``(n, *taps)`` PSFs.
    """
    common = _variance_common_to_halves(images, axis)
    if not common:
        return 0.0
    return min(common, _unblurred_variance(images, psfs, axis)) ** 0.5


def _variance_common_to_halves(images: Sequence[np.ndarray], axis: int) -> float:
    """The covariance between the two halves of the lines, after a high-pass filter across them."""
    half_sums, half_differences = [], []
    for y in images:
        other_axes = [other for other in spatial_axes(y) if other != axis]
        along = max(other_axes, key=lambda other: y.shape[other])
        length = y.shape[along]
        if min(y.shape[axis], length) < _MIN_LINES:
            continue
        subsampled = y.take(np.arange(0, length, length // _MAX_LINE_SAMPLES + 1), along)
        # A fourth difference multiplies the variance of white offsets by 1 + 16 + 36 + 16 + 1.
        high_passed = np.diff(subsampled, 4, axis) / 70**0.5
        first, second = (np.median(half, along) for half in np.array_split(high_passed, 2, along))
        half_sums.append((first + second).ravel() / 2)
        half_differences.append((first - second).ravel() / 2)
    if not half_sums:
        return 0.0
    sums, differences = np.concatenate(half_sums), np.concatenate(half_differences)
    # Without stripes the two variances agree, to a relative standard error of about 5 / √n for n
    # such correlated values. Four standard errors are taken off.
    margin = 4 * 5 / np.sqrt(len(sums))
    return float(max(_robust_variance(sums) - _robust_variance(differences) * (1 + margin), 0))


def _robust_variance(values: np.ndarray) -> float:
    return (np.median(abs(values)) / MEDIAN_ABS_NORMAL) ** 2


def _unblurred_variance(images: Sequence[np.ndarray], psfs: np.ndarray, axis: int) -> float:
    """The white part of the spectrum of the lines' means, whatever scene the rest comes from.

    The power is extrapolated to an MTF of zero, from the thirds of the frequencies where the MTF is
    lowest and highest. The scene is taken to be white, since none has more fine detail than that.
    """
    along_lines = tuple(other for other in spatial_axes(images[0]) if other != axis)
    line_spread = psfs.sum(along_lines)
    powers, transfers = [], []
    for y in images:
        n = y.shape[axis]
        first = n // 4  # Shading dominates the lower frequencies.
        powers.append(np.square(fft.dct(y.mean(along_lines), norm="ortho")[:, first:]).ravel())
        frequency = np.arange(first, n) / (2 * n)
        waves = np.exp(2j * np.pi * np.outer(np.arange(line_spread.shape[1]), frequency))
        transfers.append(np.tile((abs(line_spread @ waves) ** 2).mean(0), len(y)))
    power, mtf_squared = np.concatenate(powers), np.concatenate(transfers)

    stop_band, _, pass_band = np.array_split(np.argsort(mtf_squared), 3)
    stop_power = np.median(power[stop_band]) / _MEDIAN_SQUARED_NORMAL
    pass_power = np.median(power[pass_band]) / _MEDIAN_SQUARED_NORMAL
    attenuation = np.median(mtf_squared[stop_band]) / max(np.median(mtf_squared[pass_band]), 1e-30)
    two_standard_errors = 2 * _MEDIAN_RELATIVE_ERROR / len(pass_band) ** 0.5
    scene_power = attenuation * pass_power * (1 + two_standard_errors)
    return float(max(stop_power - scene_power, 0) / max(1 - attenuation, 0.5))


def jpeg_sigma(y: np.ndarray) -> float:
    """The standard deviation of JPEG's error in a ``(C, *space)`` image, or 0 if it has none."""
    if (min(y.shape[1:][-2:]) - 3) // _JPEG_BLOCK < _MIN_JPEG_BLOCKS:
        return 0.0
    variances = [_block_step_variance(y, axis) for axis in spatial_axes(y)[-2:]]
    rms_step = np.prod(variances) ** 0.25  # The geometric mean is 0 unless both axes have steps.
    return float(min(_ERROR_PER_STEP * rms_step, _MAX_JPEG_ERROR * np.ptp(y)))


def _block_step_variance(y: np.ndarray, axis: int) -> float:
    """The variance of the steps at every eighth pixel along ``axis``.

    Such steps give one phase of the eight an excess of power. A few bright edges can do so too, so
    the excess counts only as far as a sign test agrees. In that test, each pixel votes on whether
    its step is larger than the one half a block away.
    """
    blocks = (y.shape[axis] - 3) // _JPEG_BLOCK
    lines = np.moveaxis(y, axis, -1).reshape(-1, y.shape[axis])
    line_stride = len(lines) * blocks * _JPEG_BLOCK // 2**17 + 1  # This subsamples a large image.
    # A third difference ignores smooth detail, and turns a step of 1 into a spike of 2.
    steps = abs(np.diff(lines[::line_stride], 3))[:, : blocks * _JPEG_BLOCK]
    steps = steps.reshape(-1, blocks, _JPEG_BLOCK)

    votes = np.sign(steps - np.roll(steps, _JPEG_BLOCK // 2, 2))
    count = abs(votes).sum((0, 1)) + 1
    # The majority among n votes has a standard error of 1 / √n. Three are taken off.
    majority = (votes.sum((0, 1)) / count - 3 / count**0.5).max()
    power_by_phase = np.median(np.square(steps).mean(0), 0)
    return ramp(majority, *_MAJORITY_RAMP) * np.ptp(power_by_phase) / 4
