"""The extended light of one sample, with a variance for each pixel.

The offset, the known background and the point sources are subtracted. The variance is the sum of
three terms: the sensor's noise, the error of the subtracted points, and the operator's error.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pnp_sv.kernels.smoothing import smooth
from pnp_sv.sensor.camera import Camera
from pnp_sv.sensor.operator_error import detail, detail_width
from pnp_sv.sensor.points import local_background_width
from pnp_sv.sensor.sample import MIN_FLAT_FIELD, Sample

# These numbers are heuristics.
# The relative error of the image of a point lies between these bounds.
_MIN_POINT_ERROR, _MAX_POINT_ERROR = 0.01, 0.3
# A misfit is correlated between pixels, and so does the harm of noise of this many times its power.
_COHERENCE = 4
# Even a pixel that caught no photon has the variance of this many.
_MIN_PHOTONS = 0.1


@dataclass(frozen=True, eq=False)
class CorrectedImage:
    """The extended light of a sample and its variance, as ``(C, *space)`` maps in the units of y.

    Attributes:
        light: The measurement without its offset, background and points.
        flat_fielded: That light as a blurred picture of the scene: divided by A·1, and smooth
            under the points. For an operator that does not just move light, it is Aᵀ of the light.
        noise_variance: The variance of the sensor's noise, allowing for the user's weights.
        variance: The noise's power at the peak of its spectrum, plus the variances of the errors of
            the points and of the operator.
        extended_variance: The ``variance`` that the extended light would have without the points.
    """

    light: np.ndarray
    flat_fielded: np.ndarray
    noise_variance: np.ndarray
    variance: np.ndarray
    extended_variance: np.ndarray


#: `correct_image`, or a cache of it.
Correction = Callable[[Sample, Camera], CorrectedImage]


def correct_image(sample: Sample, camera: Camera) -> CorrectedImage:
    """Subtract from a ``sample`` what is not extended light, and work out each pixel's variance."""
    model, point_light = sample.model, sample.point_light
    peak_factor = camera.correlation.peak_factor
    light = sample.y - camera.offset - sample.background - point_light

    if sample.points is None:
        extended = light
        noise_variance = _noise_variance(sample, camera, sample.level)
        variance = extended_variance = peak_factor * noise_variance
    else:
        extended = model.sampling.inpainted(light, sample.measured)
        extended_level = sample.level - sample.local_mean(point_light)
        noise_variance = _noise_variance(sample, camera, extended_level + point_light)
        point_variance = _point_error_variance(sample, camera, extended, noise_variance)
        variance = peak_factor * noise_variance + point_variance
        extended_variance = peak_factor * _noise_variance(sample, camera, extended_level)
        extended = _smooth_under_points(sample, extended, variance, extended_variance)

    if camera.operator_error:
        detail_power = detail(extended, model) ** 2 - extended_variance / peak_factor
        detail_power = smooth(detail_power, detail_width(model)).clip(0)
        operator_variance = camera.operator_error**2 * detail_power
        variance = variance + operator_variance
        extended_variance = extended_variance + operator_variance

    if model.preserves_positivity:
        picture = model.sampling.inpainted(
            extended / np.maximum(sample.flat_field, MIN_FLAT_FIELD), ~model.unobserved
        )
    else:
        picture = model.to_array(model.A_adjoint(model.to_tensor(extended)))
    return CorrectedImage(light, picture / model.gain, noise_variance, variance, extended_variance)


def _noise_variance(sample: Sample, camera: Camera, level: np.ndarray) -> np.ndarray:
    """The variance of the sensor's noise at pixels whose expected value is ``level``."""
    variance = np.maximum(camera.noise.variance(level), _MIN_PHOTONS * camera.noise.gain**2)
    return camera.reference_weight / sample.local_weight * variance


def _point_error_variance(
    sample: Sample, camera: Camera, extended: np.ndarray, noise_variance: np.ndarray
) -> np.ndarray:
    """The variance of the error in the points' image, from the detail left in ``extended``.

    The relative error is at least the operator's, and at most twice the median of all points. A
    source that fits far worse than the others is not quite a point, and the prior should see what
    is left of it.
    """
    width = local_background_width(sample.model)
    point_power = smooth(sample.point_light**2, width / 2)
    high_passed = extended - smooth(extended, width)
    misfit = _COHERENCE * smooth(high_passed**2 - noise_variance, width)

    lit = point_power >= 1e-6 * point_power.max()
    ratios = misfit[lit] / point_power[lit].clip(1e-300)
    weights = np.sqrt(point_power[lit]) + 1e-300
    median = np.quantile(ratios, 0.5, weights=weights, method="inverted_cdf")
    lowest = np.clip(
        _COHERENCE * camera.operator_error**2, _MIN_POINT_ERROR**2, _MAX_POINT_ERROR**2
    )
    highest = np.clip(2**2 * median, lowest, _MAX_POINT_ERROR**2)
    return np.clip(misfit, lowest * point_power, highest * point_power)


def _smooth_under_points(
    sample: Sample, extended: np.ndarray, variance: np.ndarray, extended_variance: np.ndarray
) -> np.ndarray:
    """Move the ``extended`` light towards its surroundings where points dominate the variance."""
    width = 2 * local_background_width(sample.model)
    tiny = 1e-12 * variance.max() + 1e-300
    reliability = sample.measured * np.minimum((extended_variance + tiny) / (variance + tiny), 1)
    surroundings = smooth(reliability * extended, width) / smooth(reliability, width).clip(1e-300)
    # A difference beyond three standard deviations is real light, and stays.
    limit = np.where(sample.measured, 3 * np.sqrt(variance), np.inf)
    change = np.clip(surroundings - extended, -limit, limit)
    has_surroundings = surroundings != 0
    smoothed = extended + has_surroundings * (1 - reliability) * change
    return sample.model.sampling.interpolated(smoothed)
