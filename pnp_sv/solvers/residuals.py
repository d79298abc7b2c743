"""The residual of a solution as a user sees it: over the noise, and on the sensor's own pixels."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from torch import Tensor

from pnp_sv.base.gradients import without_gradient
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.sensor import Sample
from pnp_sv.sensor.operator_error import detail, detail_width, stated_error
from pnp_sv.solvers.canvas import Canvas

if TYPE_CHECKING:
    from pnp_sv.solvers.measurement import FrameMeasurement


class ResidualMap(NamedTuple):
    """y − A x over the noise's standard deviation. It is NaN at the pixels that were left out."""

    standardised: np.ndarray
    left_out: np.ndarray


class Residuals(NamedTuple):
    """Each frame's residual on its own pixels, and the `goodness_of_fit` of the worst frame."""

    maps: list[ResidualMap]
    goodness: dict[str, float]


def residual_map(frame: "FrameMeasurement", residual: np.ndarray) -> ResidualMap:
    """Standardise a ``residual`` in the units of y. Its NaN pixels count as left out."""
    return _standardise(
        frame.sample, residual, frame.corrected.noise_variance, frame.rounding_noise
    )


def unbinned_residual_map(frame: "FrameMeasurement", x: Tensor) -> ResidualMap:
    """Interpolate a solution on bins to the sensor's pixels, and compare its image with them."""
    sample = frame.sample.unbinned
    assert sample is not None
    model = sample.model
    scene = without_gradient(frame.span) * x[0].cpu() + without_gradient(frame.low)
    if (points := frame.sample.points) is not None:
        scene = scene + points[0].cpu() / without_gradient(frame.model.gain)
    canvas = Canvas.over(frame.model, model.physics.margin.coordinates, frame.binning)
    light = model.gain * model.to_array(model.A(model.to_tensor(canvas.interpolate(scene))))
    residual = sample.y - frame.conditions.camera.offset - sample.background - light

    # A bin is the mean of its pixels, so each of them has that many times its variance.
    variance = math.prod(frame.binning) * frame.corrected.noise_variance
    for axis, factor in enumerate(frame.binning, 1):
        variance = variance.take(np.arange(sample.y.shape[axis]) // factor, axis, mode="clip")
    return _standardise(sample, residual, variance, frame.rounding_noise)


def goodness_of_fit(frame: "FrameMeasurement", residual: np.ndarray) -> dict[str, float]:
    """Return the rms of a ``residual`` in the units of y, over two standard deviations.

    ``"residual"`` is over the noise alone, and ``"misfit"`` over it and the PSFs' stated error.
    """
    sample = frame.sample
    used, power = sample.measured & ~np.isnan(residual), residual**2

    def rms_over(variance: np.ndarray) -> float:
        return float(np.mean((power / variance)[used]) ** 0.5)

    variance = frame.corrected.noise_variance + frame.rounding_noise**2
    over_noise = rms_over(variance)
    misfit = over_noise
    if over_noise > 1 and (error := stated_error([sample])):
        detail_power = smooth(detail(sample.y, sample.model) ** 2, detail_width(sample.model))
        misfit = rms_over(variance + error**2 * detail_power)
    return {"residual": over_noise, "misfit": misfit}


def _standardise(
    sample: Sample, residual: np.ndarray, variance: np.ndarray, least_noise: float
) -> ResidualMap:
    used = sample.measured & ~np.isnan(residual)
    standardised = np.where(used, residual / np.sqrt(variance).clip(least_noise), np.nan)
    sampling = sample.model.sampling
    return ResidualMap(sampling.merged(standardised), sampling.merged(~used))
