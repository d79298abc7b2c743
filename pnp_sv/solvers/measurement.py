"""A part of y with all that is known of it, and the `Problem` in standard units that it poses."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.devices import tensor_like
from pnp_sv.base.gradients import without_gradient
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor import Assumptions, Conditions, Sample
from pnp_sv.sensor.correction import CorrectedImage, Correction, correct_image
from pnp_sv.sensor.downsampling import MIN_FWHM_IN_BINS
from pnp_sv.sensor.scale import SceneScale, typical_variance
from pnp_sv.solvers.problems.covariance import CorrelatedNoise, NoiseMap, Stripes
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.problems.mosaic import MosaicProblem
from pnp_sv.solvers.problems.volume import VolumeProblem
from pnp_sv.solvers.record import settings_record
from pnp_sv.solvers.residuals import Residuals, goodness_of_fit, residual_map, unbinned_residual_map
from pnp_sv.solvers.stages.faint_light import with_faint_light
from pnp_sv.solvers.stages.lost_light import with_conserved_flux
from pnp_sv.solvers.stages.reweighting import with_outliers_reweighted

# Single precision adds about this much noise, as a share of the intensity range.
_ROUNDING_NOISE = 1e-5
_UNBOUNDED = -100.0  # A lower bound this far below the range binds nothing.
# These two are heuristics. No pixel counts for more than this many typical ones, and a faster
# operator may err by this share of the quietest pixel's noise.
_LARGEST_WEIGHT = 50
_OPERATOR_TOLERANCE = 0.03


class Measurement(Protocol):
    """What a solve needs of one frame, or of several that are fused.

    x is a solution of a ``problem``, which is the measurement's own or a copy with revised weights.
    """

    @property
    def problem(self) -> ImageProblem: ...

    @property
    def reference(self) -> "FrameMeasurement":
        """The frame whose pixels and units the result has."""

    @property
    def point_light(self) -> Tensor | float:
        """The light of the fitted points, which was subtracted from the problem's y."""

    def on_reference(self, x: Tensor) -> Tensor:
        """Return a map over the scene as one over the scene of the `reference`."""

    def with_lost_light(self, problem: ImageProblem, x: Tensor) -> Tensor:
        """Return x with the light that its residual still holds."""

    def residuals(self, problem: ImageProblem, x: Tensor) -> Residuals:
        """Return what x leaves unexplained."""

    def settings(self) -> dict[str, Any]:
        """Return what was given or estimated, for the user to read."""


@dataclass(frozen=True, eq=False)
class FrameMeasurement:
    """The `Measurement` of one frame. The user's scene is ``low + span · x``, plus the points."""

    sample: Sample
    conditions: Conditions
    assumptions: Assumptions
    strength: float = 1.0
    nonnegative: bool = True
    textbook: bool = False
    correct: Correction = correct_image

    @cached_property
    def problem(self) -> ImageProblem:
        sample, corrected, model = self.sample, self.corrected, self.model
        light, picture = self.light_and_picture
        weights = sample.weights / sample.local_weight / self._relative(corrected.variance)
        tolerance = _OPERATOR_TOLERANCE * self.typical_noise / self.unit
        problem_model = model.approximated(tolerance / (weights.max() or 1) ** 0.5)
        flat_field = model.flat_field[0].cpu().double()
        y = model.to_tensor((light - self.low * model.gain * flat_field) / self.unit)

        start = model.to_tensor((picture - self.low) / self.span)
        lower_bound = tensor_like(self._lower_bound(), start)
        kind = _problem_class(model)
        if kind is VolumeProblem:  # Its prior variance follows the start, so that must be smooth.
            start = smooth(start[0], 1)[None].maximum(lower_bound)

        stripes = np.array([self.conditions.camera.correlation.stripes])
        problem = kind(
            model=problem_model,
            y=y,
            start=model.to_scene(start) if model.preserves_positivity else start,
            sigma=self.strength * self.typical_noise / self.unit,
            weights=model.to_tensor(weights) if np.ptp(weights) > 1e-6 else model.like.new_ones(()),
            lower_bound=lower_bound,
            noise_map=self._noise_map(problem_model),
            clipped=model.to_tensor(sample.clipped) > 0 if sample.clipped.any() else None,
            background=model.to_tensor(sample.background) / self.unit,
            contrast=self.scale.contrast,
            psf_error=self.conditions.camera.operator_error,
            quiet_ratio=_quiet_ratio(sample),
            frame_psf_area=self.scale.psf_area,
            correlation=self._correlated_noise(),
            stripes=Stripes.of(y, stripes / without_gradient(self.unit), kind is MosaicProblem),
        )
        if problem.stripes is not None and y.shape == start.shape:
            offsets = y - problem.stripes.subtracted_from(y, problem.weights)
            problem = replace(problem, start=problem.start - model.to_scene(offsets))
        if "reweighting" in self.assumptions.stages and kind is not VolumeProblem:
            problem = with_outliers_reweighted(problem)
        return problem

    @property
    def reference(self) -> "FrameMeasurement":
        return self

    @property
    def point_light(self) -> Tensor:
        return self.model.to_tensor(self.sample.point_light / without_gradient(self.unit))

    def on_reference(self, x: Tensor) -> Tensor:
        return x

    def with_lost_light(self, problem: ImageProblem, x: Tensor) -> Tensor:
        x = with_faint_light(self, problem, x, has_points=self.sample.points is not None)
        return with_conserved_flux(self, problem, x)

    def residuals(self, problem: ImageProblem, x: Tensor) -> Residuals:
        residual = without_gradient(self.unit) * self.model.to_array(problem.residual(x))
        is_binned = self.sample.unbinned is not None
        on_sensor = unbinned_residual_map(self, x) if is_binned else residual_map(self, residual)
        return Residuals([on_sensor], goodness_of_fit(self, residual))

    def settings(self) -> dict[str, Any]:
        return settings_record(self)

    @property
    def model(self) -> ForwardModel:
        return self.sample.model

    @property
    def scale(self) -> SceneScale:
        return self.conditions.scale

    @cached_property
    def corrected(self) -> CorrectedImage:
        return self.correct(self.sample, self.conditions.camera)

    @property
    def light_and_picture(self) -> tuple[Tensor, Tensor]:
        """The `corrected` light and its flat-fielded picture, as tensors of double precision."""
        return torch.from_numpy(self.corrected.light), torch.from_numpy(self.corrected.flat_fielded)

    @property
    def low(self) -> float:
        """The scene at x = 0, in the units of the result and without the camera's offset."""
        return self.scale.low - self.conditions.camera.offset

    @property
    def span(self) -> float:
        """One unit of x, in the units of the result."""
        return self.scale.high - self.scale.low

    @property
    def unit(self) -> float:
        """One unit of the problem's y, in the units of the user's y."""
        return self.span * self.model.gain

    @property
    def rounding_noise(self) -> float:
        """The standard deviation that rounding adds to a pixel, in the units of the user's y."""
        return _ROUNDING_NOISE * without_gradient(self.unit)

    @property
    def typical_noise(self) -> float:
        """A typical pixel's standard deviation, in the units of the user's y. It is never 0."""
        return (self.scale.typical_noise**2 + (_ROUNDING_NOISE * self.unit) ** 2) ** 0.5

    @property
    def binning(self) -> tuple[int, ...]:
        """How many of the sensor's pixels make one of the sample's, along each axis."""
        return self.sample.binning or (1,) * (self.sample.y.ndim - 1)

    @cached_property
    def resolution(self) -> tuple[float, ...]:
        """The FWHM of the result along each axis, in the sensor's pixels."""
        if self.assumptions.resolution is not None:
            return self.assumptions.resolution
        factors = np.array(self.binning)
        in_bins = np.maximum(self.conditions.scale.resolution, MIN_FWHM_IN_BINS * (factors > 1))
        return tuple((factors * in_bins).round(2).tolist())

    def _relative(self, variance: np.ndarray) -> np.ndarray:
        """Return a map of variances over the variance of a typical pixel."""
        rounding = self.rounding_noise**2
        typical = self.scale.typical_noise**2 + rounding
        return np.maximum((variance + rounding) / typical, 1 / _LARGEST_WEIGHT)

    def _lower_bound(self) -> float:
        if not (self.nonnegative and self.model.preserves_positivity):
            return _UNBOUNDED
        return max((self.scale.floor - self.scale.low) / self.span, _UNBOUNDED)

    def _noise_map(self, model: ForwardModel) -> NoiseMap | None:
        noise = np.sqrt(self._relative(self.corrected.extended_variance))
        varies = model.preserves_positivity and np.ptp(noise) > 1e-6
        return NoiseMap(model.to_tensor(noise), model) if varies else None

    def _correlated_noise(self) -> CorrelatedNoise | None:
        correlation, corrected = self.conditions.camera.correlation, self.corrected
        if correlation.peak_factor <= 1:  # The noise is white.
            return None
        rounding = self.rounding_noise**2
        sensor_variance = correlation.peak_factor * corrected.noise_variance
        sensor_share = (sensor_variance + rounding) / (corrected.variance + rounding)
        return CorrelatedNoise.of(correlation, self.model.to_tensor(sensor_share.clip(0, 1)))


def _quiet_ratio(sample: Sample) -> float:
    """Return the rms noise with each pixel counted by its weight, over the typical noise."""
    if not np.ndim(sample.local_weight):
        return 1.0
    weights = sample.weights[sample.measured]
    ratio = 1 / weights.mean() / typical_variance(1 / weights)
    return float(np.clip(ratio, 1 / _LARGEST_WEIGHT, 1)) ** 0.5


def _problem_class(model: ForwardModel) -> type[ImageProblem]:
    if model.sampling.is_mosaic:
        return MosaicProblem
    return VolumeProblem if model.like.ndim == 5 and model.preserves_positivity else ImageProblem
