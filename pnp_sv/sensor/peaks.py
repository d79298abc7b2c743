"""Tests of whether the peaks of a matched filter's response are point sources.

A point source is isolated in every direction, stands far above the texture around it, and is fitted
better by the PSF than by a small resolved object. Each test gives a score from 0 to 1, and a peak's
score is their product. That fraction of its light is fitted as a point. The prior gets the rest.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import ndimage

from pnp_sv.base.filters import Coordinates, coordinates_of, maximum_filter, nan_quantile, ramp
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor.roughness import MEDIAN_ABS_NORMAL

# These thresholds are heuristics. Each ramp goes from a score of 0 to a score of 1.
# A peak's SNR is its height over the standard deviation of the response around it. It is tested
# when the peak is detected, and again once all peaks have been fitted and subtracted.
_DETECTION_SNR_RAMP = 3, 5
_CONFIRMATION_SNR_RAMP = 8, 14
# No points are accepted unless the strongest peak has an SNR over 7.
_STRONGEST_SNR_RAMP = 7, 10
# The response falls by this fraction on opposite sides of a point. Along a line it does not.
_ISOLATION_RAMP = 0.5, 0.75
# This fraction of a point's light must fall in the frame, since the end of a line outside the frame
# looks like a point. Less is asked in a star field, which an image becomes at 2 to 5 points.
_VISIBILITY_RAMP = 0.8, 0.95
_STAR_FIELD_VISIBILITY_RAMP = 0.45, 0.6
_STAR_FIELD_COUNT_RAMP = 2, 5
# This fraction of the pixels around a point must have been measured, since gaps make false peaks.
_COVERAGE_RAMP = 0.6, 0.8
# The profile of a true point may have some variance: this much, in pixels², from lying between
# pixels, and this fraction of the PSF's if that is 8% too narrow (1.08² − 1).
_SUBPIXEL_VARIANCE = 0.2
_PSF_VARIANCE_ERROR = 0.17
# A source is a point as its variance falls from 1.5 to 1 times that allowance.
_SIZE_RAMP = 1.5, 1
# A fit has settled once a round changes the response by less than this many standard deviations.
_SETTLED_CHANGE = 0.25
# The variance is taken this many standard errors high.
_SIZE_STANDARD_ERRORS = 2


@dataclass(frozen=True, eq=False)
class PeakTests:
    """The tests of a peak's height. Their maps, arguments and results all cover the 2-D scene.

    Attributes:
        visibility: The fraction of each scene pixel's light that falls in the frame.
        coverage: The fraction of the scene's pixels around each for which there is a measurement.
        radius: The radius of the PSF's spot, in pixels.
        min_noise: A lower bound on the noise's standard deviation.
    """

    visibility: np.ndarray
    coverage: np.ndarray
    radius: float
    min_noise: float

    @classmethod
    def for_model(cls, model: ForwardModel, known: np.ndarray, min_noise: float) -> Self:
        """The tests for a measurement through ``model`` whose ``known`` pixels have values."""
        sensitivity = model.A_adjoint(torch.ones_like(model.like))[0].mean(0).cpu().numpy()
        full_sensitivity = maximum_filter(sensitivity, 2 * round(model.psf_radius) + 1)
        visibility = sensitivity / full_sensitivity.clip(1e-6)

        measurements_per_unknown = model.like.numel() / model.crop(model.unit_scene).numel()
        coverage = np.full_like(visibility, min(measurements_per_unknown, 1))
        sites = model.sampling.sites
        if (known != sites).any():
            known_fraction = known.sum(0, keepdims=True) / sites.sum(0)
            nearby = model.to_tensor(smooth(known_fraction, 2 * model.psf_radius + 1))
            coverage *= model.to_array(model.to_scene(nearby.expand_as(model.like))).mean(0)
        return cls(visibility, coverage, model.psf_radius, min_noise)

    @property
    def ring_radius(self) -> float:
        """The distance at which the response to a point has fallen to about zero (a heuristic)."""
        return 1.2 * self.radius + 0.7

    def detect(self, response: np.ndarray, points_so_far: float) -> np.ndarray:
        """Score the local maxima of the ``response``. The map is 0 everywhere else."""
        threshold = _DETECTION_SNR_RAMP[0] * self.min_noise / self._root_area
        at = coordinates_of((response == maximum_filter(response, 1)) & (response > threshold))

        # Reversing the ring pairs each of its pixels with the opposite one.
        ring = _neighbourhoods(response, at, _ring_offsets(self.ring_radius, response.ndim))
        isolation = 1 - (ring + ring[:, ::-1]).max(1) / 2 / response[at]
        star_field = ramp(points_so_far, *_STAR_FIELD_COUNT_RAMP)
        visible = np.maximum(
            ramp(self.visibility[at], *_VISIBILITY_RAMP),
            ramp(self.visibility[at], *_STAR_FIELD_VISIBILITY_RAMP) * star_field,
        )
        scores = np.zeros_like(response)
        scores[at] = ramp(isolation, *_ISOLATION_RAMP) * visible
        scores[at] *= ramp(self.coverage[at], *_COVERAGE_RAMP)

        at = coordinates_of(scores > 0)
        snr = response[at] / self._local_sigma(response, at)
        # Subtracting points lowers the texture around others, but only if one is clear to start.
        strongest = np.inf if points_so_far else (scores[at] * snr).max(initial=0)
        scores[at] *= ramp(snr, *_DETECTION_SNR_RAMP) * ramp(strongest, *_STRONGEST_SNR_RAMP)
        return scores

    def confirm(
        self, scores: np.ndarray, heights: np.ndarray, residual_response: np.ndarray
    ) -> np.ndarray:
        """Lower the ``scores`` of peaks whose ``heights`` do not stand far above the residual."""
        at = coordinates_of(scores > 0)
        snr = heights[at] / self._local_sigma(residual_response, at)
        confirmed = np.zeros_like(scores)
        confirmed[at] = scores[at] * ramp(snr, *_CONFIRMATION_SNR_RAMP)
        return confirmed

    def have_settled(self, scores: np.ndarray, response: np.ndarray, previous: np.ndarray) -> bool:
        """Whether the residual's response has changed by far less than its texture, at each point.

        Each change counts by the point's score, which is the share of its light that is kept.
        """
        at = coordinates_of(scores > 0)
        spot = _offsets(_ball(self.ring_radius, scores.ndim))
        changes = abs(_neighbourhoods(response, at, spot) - _neighbourhoods(previous, at, spot))
        allowed = _SETTLED_CHANGE * self._local_sigma(response, at)
        return bool((scores[at] * changes.max(1) < allowed).all())

    def smallest_resolved_width(
        self, scores: np.ndarray, heights: np.ndarray, residual_response: np.ndarray
    ) -> float:
        """The σ in pixels of the smallest Gaussian spot that the data can tell from a point.

        A spot of variance v changes the image of a point by about v / radius² of its height, which
        is hidden if it is below the median misfit. A point between pixels has v ≤ 1/4 anyway.
        """
        at = coordinates_of(scores > 0)
        ring = _neighbourhoods(residual_response, at, _ring_offsets(self.radius, scores.ndim))
        misfits = np.square(ring).mean(1) ** 0.5 / heights[at]
        median = np.quantile(misfits, 0.5, weights=scores[at] * heights[at], method="inverted_cdf")
        variance = min(median, 0.25) * self.radius**2
        return float(max(variance - 1 / 4, 0) ** 0.5)

    @property
    def _root_area(self) -> float:
        """The root of the number of pixels under a PSF, by which the filter lowers the noise."""
        return ((2 * self.radius + 1) ** self.visibility.ndim) ** 0.5

    def _local_sigma(self, response: np.ndarray, at: Coordinates) -> np.ndarray:
        """The response's standard deviation within five ring radii of each peak, by the MAD."""
        lattice = (_offsets(_ball(6, response.ndim)) * 5 / 6 * self.ring_radius).round().astype(int)
        outside_frame = _neighbourhoods(self.visibility, at, lattice) < 0.5
        values = np.where(outside_frame, np.nan, _neighbourhoods(response, at, lattice))
        deviations = abs(values - nan_quantile(values, 0.5)[:, None])
        sigma = nan_quantile(deviations, 0.5) / MEDIAN_ABS_NORMAL
        return np.fmax(sigma, self.min_noise / self._root_area)


def reject_resolved(
    model: ForwardModel,
    scores: np.ndarray,
    points: np.ndarray,
    residual: np.ndarray,
    known_share: np.ndarray,
) -> np.ndarray:
    """Lower the ``scores`` of the peaks that are small resolved objects and not points.

    Each peak has been fitted as one pixel of the scene ``points``. To second order, a source of
    flux F, shift d and variance v has the image F · (k − d · ∇k + (v + d²) · ∇²k / 2) under the
    PSF k. Regressing the ``residual`` on those terms and on a plane gives v.
    """
    at = coordinates_of(scores > 0)
    remaining = np.zeros_like(scores)
    if not len(at[0]):
        return remaining
    core_width = max(model.core_width, 0.6)
    offsets = _offsets(_ball(2.5 * core_width + 1.5, scores.ndim))
    frame = model.crop(model.unit_scene).shape[2:]
    frame_origin = [side.start for side in model.frame_box([0, 0])] or 0
    in_frame = np.transpose(at) - frame_origin
    on_sensor = tuple(np.transpose(in_frame * np.divide(residual.shape[1:], frame)).astype(int))

    design = _taylor_design(model, in_frame / np.maximum(np.subtract(frame, 1), 1), offsets)
    # The padding gives no weight to pixels beyond the frame.
    padded_known = np.pad(known_share, 1)
    weights = _neighbourhoods(padded_known, tuple(c + 1 for c in on_sensor), offsets)
    values = _neighbourhoods(residual.mean(0), on_sensor, offsets)[..., None]
    weighted = design * weights[:, None]
    estimator = np.linalg.inv(weighted @ design.mT + 1e-12 * np.eye(design.shape[1])) @ weighted
    coefficients = estimator @ values
    unexplained = (values - design.mT @ coefficients)[..., 0]

    flux = np.maximum(points.mean(0)[at] + coefficients[:, 0, 0], 1e-30)
    shift = (coefficients[:, 1:3, 0] / flux[:, None]).clip(-1, 1)
    # This is the sandwich estimate of the standard error, which needs no model of the noise.
    standard_error = np.linalg.norm(estimator[:, 3] * unexplained, axis=1)
    second_moment = (coefficients[:, 3, 0] + _SIZE_STANDARD_ERRORS * standard_error) / flux
    variance = second_moment - np.square(shift).mean(1)
    allowance = _SUBPIXEL_VARIANCE + _PSF_VARIANCE_ERROR * core_width**2
    remaining[at] = scores[at] * ramp(variance / allowance, *_SIZE_RAMP)
    return remaining


def _taylor_design(model: ForwardModel, positions: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The ``(peaks, 7, offsets)`` regressors: k, its two slopes, ∇²k / 2, and a plane.

    k is the sampled PSF nearest to each of the ``positions``, which run from 0 to 1 in the frame.
    """
    psfs = np.pad(model.psfs.mean(2), [(0, 0), (0, 0), (1, 1), (1, 1)])
    grid, taps = np.array(psfs.shape[:2]), np.array(psfs.shape[2:])
    nodes = (positions.clip(0, 1) * (grid - 1)).round().astype(int).T[..., None]

    def psf_at(*step: int) -> np.ndarray:
        return psfs[*nodes, *(offsets + step + taps // 2).clip(0, taps - 1).T]

    centre = psf_at(0, 0)
    below, above, right, left = psf_at(1, 0), psf_at(-1, 0), psf_at(0, 1), psf_at(0, -1)
    slopes = (above - below) / 2, (left - right) / 2
    half_laplacian = (below + above + right + left) / 2 - 2 * centre
    return np.stack(np.broadcast_arrays(centre, *slopes, half_laplacian, 1, *offsets.T), 1)


def _neighbourhoods(image: np.ndarray, at: Coordinates, offsets: np.ndarray) -> np.ndarray:
    """The ``(pixels, offsets)`` values of ``image`` around some pixels. Its border is repeated."""
    axes = zip(at, offsets.T, image.shape, strict=True)
    return image[*((centres[:, None] + steps).clip(0, n - 1) for centres, steps, n in axes)]


def _ball(radius: float, axes: int) -> np.ndarray:
    """A mask of the pixels within ``radius`` of its centre."""
    half = int(radius)
    return np.square(np.indices((2 * half + 1,) * axes) - half).sum(0) <= radius**2


def _ring_offsets(radius: float, axes: int) -> np.ndarray:
    """The ``(n, axes)`` offsets of the pixels at about ``radius``."""
    ball = _ball(max(radius, 1) + 0.5, axes)
    return _offsets(ball & ~ndimage.binary_erosion(ball, np.ones((3,) * axes)))


def _offsets(footprint: np.ndarray) -> np.ndarray:
    """The ``(n, axes)`` offsets of a mask's pixels from its centre."""
    return np.argwhere(footprint) - len(footprint) // 2
