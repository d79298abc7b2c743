"""How a frame lies against the first: its shift and gain, and where the two disagree."""

from functools import reduce
from typing import NamedTuple

import numpy as np
import scipy
import torch

from pnp_sv.base.filters import ramp, spatial_axes
from pnp_sv.solvers.fusion.comparison import LEAST_NOISE, Pair, View
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.problem import local_mean

# Detail counts from, and fully at, these multiples of the noise's power.
_CLEAR = 4, 8
# Unrelated pictures agree by chance in up to this many patches, such as along one edge.
_FEWEST = 15
# Both frames are smoothed about as much as the wider PSF does, within these widths in pixels.
_SMOOTHING = 1.5, 4
_OVERLAP = 0.25  # The least share of the smaller frame that both must show.
# The shift is settled when a step is shorter than this, in pixels.
_SETTLED, _MOST_STEPS = 0.01, 12
_FAINT = (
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
    """Both maps lie on the first frame, and are in the units of the other's scene.

    Attributes:
        ground: The smooth light that the other frame has beyond the gain times the first's.
        excess: The variance of white noise that would make them disagree as much as they do.
        disagreement: The share of their detail at which that excess outweighs the noise.
    """

    alignment: Alignment
    ground: np.ndarray
    excess: np.ndarray
    disagreement: float


def align(first: Measurement, other: Measurement, number: int) -> Alignment:
    """By Gauss-Newton steps from the correlation's peak. Messages give the frame's ``number``."""
    views = _views(first, other)
    shift = _coarse_shift(*views, number)
    for _ in range(_MOST_STEPS):
        pair = Pair.of(*views, shift)
        shift = shift + (step := pair.step())
        if abs(step).max() < _SETTLED:
            break
    agreeing, patches = pair.patches(pair.agrees), pair.patches()
    if not max(agreeing, patches / 2) > _FEWEST:
        raise FaintError(_FAINT.format(number))
    if agreeing < patches / 2:
        raise MismatchError(
            f"frame {number} does not show the scene of the first at any shift; give frames of one "
            "scene, each with its own PSFs, that are not turned or scaled against each other"
        )
    gain = other.span / first.span * first.sample.model.array(pair.gain)
    return Alignment(tuple(shift.tolist()), tuple(gain.ravel().tolist()))


def match(first: Measurement, other: Measurement, alignment: Alignment) -> Match:
    ours, theirs = _views(first, other)
    gain = np.reshape(alignment.gain, (-1, *(1 for _ in alignment.shift)))
    pair = Pair.of(ours, theirs, np.array(alignment.shift), gain * first.span / other.span)
    ground, excess = map(first.sample.model.array, (pair.ground, pair.excess))
    return Match(
        alignment,
        other.span * ground + theirs.low - gain * ours.low,
        other.span**2 * excess / ours.passed,
        pair.patches(pair.excess > pair.allowed) / max(pair.patches(), _FEWEST),
    )


def _views(first: Measurement, other: Measurement) -> tuple[View, View]:
    radius = max(m.sample.model.spot_radius for m in (first, other))
    width = float(np.clip(radius / 2, *_SMOOTHING))
    return View(first, width), View(other, width)


def _coarse_shift(first: View, other: View, number: int) -> np.ndarray:
    """Each frame's detail is scaled to its local contrast, so that no bright object decides."""

    def mean(image: np.ndarray) -> np.ndarray:
        return local_mean(torch.from_numpy(image)[None], max(first.reach, other.reach))[0].numpy()

    details = []
    for view, partner in (first, other), (other, first):
        detail = (view.picture - mean(view.picture)) * (view.doubt < 0.5)
        detail = scipy.signal.fftconvolve(
            detail, partner.psfs.mean(0)[None], "same", spatial_axes(detail)
        )
        power, noise = mean(detail**2), partner.passed * view.variance + LEAST_NOISE
        details.append((detail * ramp(power / noise, *_CLEAR) / np.sqrt(power + noise)).sum(0))
    if not all(detail.any() for detail in details):
        raise FaintError(_FAINT.format(number))
    scores = scipy.signal.correlate(*(d.astype(np.float32) for d in details[::-1]), method="fft")
    shares = [
        np.convolve(np.ones(n), np.ones(m)) / min(n, m)
        for n, m in zip(*(detail.shape for detail in details), strict=True)
    ]
    scores[reduce(np.multiply.outer, shares) < _OVERLAP] = -np.inf
    return np.subtract(np.unravel_index(scores.argmax(), scores.shape), details[0].shape) + 1.0
