"""Registration of a frame to the first: its shift and gain, and where the two disagree.

The constants of this module are heuristics.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np
import scipy
import torch

from pnp_sv.base.filters import ramp, spatial_axes
from pnp_sv.solvers.averages import local_mean
from pnp_sv.solvers.fusion.comparison import LEAST_VARIANCE, Comparison, SmoothedFrame
from pnp_sv.solvers.measurement import FrameMeasurement

# Detail begins to count at the first of these multiples of the noise's power, and counts in full
# at the second.
_DETAIL_POWER = 4, 8
# Unrelated pictures agree by chance in up to this many patches, such as along one edge.
_CHANCE_PATCHES = 15
# Both frames are smoothed about as much as the wider PSF does, within these widths in pixels.
_SMOOTHING_LIMITS = 1.5, 4
_LEAST_OVERLAP = 0.25  # Both frames must show this share of the smaller one.
# The shift has converged when a step is shorter than this, in pixels.
_SHIFT_TOLERANCE = 0.01
_MOST_STEPS = 12
_TOO_FAINT = (
    "frame {} and the first show too little detail above their noise to be aligned; give frames "
    "that all show the scene"
)


class MismatchError(ValueError):
    """Two frames do not show the same scene."""


class FaintError(MismatchError):
    """Two frames show too little to tell whether it is the same scene."""


class Alignment(NamedTuple):
    """A frame shows at p + ``shift`` what the first shows at p, with a ``gain`` in each channel."""

    shift: tuple[float, ...]
    gain: tuple[float, ...]


class Match(NamedTuple):
    """How a frame compares with the first. Maps are on the first's pixels, in the other's units.

    Attributes:
        background: The smooth light that the other frame has beyond the gain times the first's.
        excess_variance: White noise of this variance would make them disagree as much as they do.
        disagreement: The share of their detail at which that excess outweighs the noise.
    """

    alignment: Alignment
    background: np.ndarray
    excess_variance: np.ndarray
    disagreement: float


def align(first: FrameMeasurement, other: FrameMeasurement, number: int) -> Alignment:
    """Register by Gauss-Newton steps from the peak of the cross-correlation.

    Messages call the ``other`` frame by its ``number``.
    """
    smoothed = _smooth_alike(first, other)
    shift = _coarse_shift(*smoothed, number)
    for _ in range(_MOST_STEPS):
        comparison = Comparison.of(*smoothed, shift)
        step = comparison.gauss_newton_step()
        shift = shift + step
        if abs(step).max() < _SHIFT_TOLERANCE:
            break
    patches = comparison.count_patches()
    agreeing = comparison.count_patches(comparison.agrees)
    if not max(agreeing, patches / 2) > _CHANCE_PATCHES:
        raise FaintError(_TOO_FAINT.format(number))
    if agreeing < patches / 2:
        raise MismatchError(
            f"frame {number} does not show the scene of the first at any shift; give frames of one "
            "scene, each with its own PSFs, that are not turned or scaled against each other"
        )
    gain = other.span / first.span * first.sample.model.to_array(comparison.gain)
    return Alignment(tuple(shift.tolist()), tuple(gain.ravel().tolist()))


def match(first: FrameMeasurement, other: FrameMeasurement, alignment: Alignment) -> Match:
    smoothed_first, smoothed_other = _smooth_alike(first, other)
    shift = np.array(alignment.shift)
    gain = np.reshape(alignment.gain, (-1, *(1 for _ in shift)))
    comparison = Comparison.of(
        smoothed_first, smoothed_other, shift, gain * first.span / other.span
    )
    model = first.sample.model
    background = other.span * model.to_array(comparison.background) + other.low - gain * first.low
    excess = other.span**2 * model.to_array(comparison.excess_power) / smoothed_first.noise_gain
    disagreeing = comparison.count_patches(comparison.excess_power > comparison.expected_power)
    patches = max(comparison.count_patches(), _CHANCE_PATCHES)
    return Match(alignment, background, excess, disagreeing / patches)


def _smooth_alike(
    first: FrameMeasurement, other: FrameMeasurement
) -> tuple[SmoothedFrame, SmoothedFrame]:
    radius = max(first.sample.model.psf_radius, other.sample.model.psf_radius)
    width = float(np.clip(radius / 2, *_SMOOTHING_LIMITS))
    return SmoothedFrame(first, width), SmoothedFrame(other, width)


def _coarse_shift(first: SmoothedFrame, other: SmoothedFrame, number: int) -> np.ndarray:
    """Return the whole-pixel shift at which the cross-correlation of the frames' detail peaks."""
    first_detail, other_detail = _normalised_detail(first, other), _normalised_detail(other, first)
    if not (first_detail.any() and other_detail.any()):
        raise FaintError(_TOO_FAINT.format(number))
    correlation = scipy.signal.correlate(
        other_detail.astype(np.float32), first_detail.astype(np.float32), method="fft"
    )
    overlaps = [
        np.convolve(np.ones(first_side), np.ones(other_side)) / min(first_side, other_side)
        for first_side, other_side in zip(first_detail.shape, other_detail.shape, strict=True)
    ]
    correlation[reduce(np.multiply.outer, overlaps) < _LEAST_OVERLAP] = -np.inf
    peak = np.unravel_index(correlation.argmax(), correlation.shape)
    return np.subtract(peak, first_detail.shape) + 1.0


def _normalised_detail(frame: SmoothedFrame, partner: SmoothedFrame) -> np.ndarray:
    """Return a frame's detail through its partner's mean PSF, summed over the channels.

    It is divided by its local contrast, so that no bright object decides the shift alone.
    """
    reach = max(frame.reach, partner.reach)

    def mean(image: np.ndarray) -> np.ndarray:
        return local_mean(torch.from_numpy(image)[None], reach)[0].numpy()

    detail = (frame.picture - mean(frame.picture)) * (frame.missing < 0.5)
    mean_psf = partner.psfs.mean(0)[None]
    detail = scipy.signal.fftconvolve(detail, mean_psf, "same", spatial_axes(detail))
    power = mean(detail**2)
    noise = partner.noise_gain * frame.variance + LEAST_VARIANCE
    return (detail * ramp(power / noise, *_DETAIL_POWER) / np.sqrt(power + noise)).sum(0)
