"""The scale of one scene: the range of its values, a lower bound on them, and its resolution.

A prior expects values from 0 to 1. The range that is mapped to those is the range of the smoothed,
flat-fielded extended light, with some room for sharpening. The lower bound is the level of no
light, moved where the data show that level to be wrong.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.filters import fitted_plane
from pnp_sv.base.gradients import apply_self_adjoint, as_scalar
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor.camera import Camera
from pnp_sv.sensor.correction import CorrectedImage
from pnp_sv.sensor.resolution import supported_widths
from pnp_sv.sensor.sample import MIN_FLAT_FIELD, Sample

# These numbers are heuristics.
# Noise moves no pixel, and no local mean, by more than this many of its standard deviations.
_NOISE_SIGMAS = 5
# Sharpening widens the range, by about this fraction at each end.
_HEADROOM = 0.05
# A dip in the scene may be this many times deeper than it is in the blurred image.
_HIDDEN_DEPTH = 10
# The darkest place of a volume is sought in cubes of 2, 4, 8 and 16 voxels a side.
_PYRAMID_LEVELS = 4


@dataclass(frozen=True)
class SceneScale:
    """What all parts of one scene share. Levels are in the units of the result.

    Attributes:
        low, high: The values that a prior sees as 0 and 1.
        floor: A lower bound on the scene.
        typical_noise: The standard deviation of a typical pixel, in the units of y.
        contrast: The fraction of the range that is detail, and not a linear slope across the frame.
        resolution: The FWHM that the optics and the noise support, in pixels along each axis.
        psf_area: The `ForwardModel.psf_area` that is typical of the whole frame.
    """

    low: float
    high: float
    floor: float
    typical_noise: float
    contrast: float = 1.0
    resolution: tuple[float, ...] = ()
    psf_area: float | None = None


class _SampleScale(NamedTuple):
    """The statistics of one sample from which a `SceneScale` is pooled.

    Attributes:
        darkest, brightest: The range of the extended light, without the offset.
        detrended_range: The width of that range once a plane is subtracted.
        variances: The variances of a sample of the measured pixels.
        floor: A lower bound on the scene.
        gain: The gain of the sample's model.
        magnitude: The largest absolute value, which limits the precision.
    """

    darkest: float
    brightest: float
    detrended_range: float
    variances: np.ndarray
    floor: float
    gain: float
    magnitude: float


def estimate_scale(
    views: Iterable[tuple[Sample, CorrectedImage, ForwardModel, Tensor]],
    camera: Camera,
    data_range: tuple[float, float] | None,
    resolution: tuple[float, ...] | None = None,
) -> SceneScale:
    """Estimate the scale of a scene from samples of it.

    A ``data_range`` or a ``resolution`` that is given is used as it is.

    Each of the ``views`` is a sample, its corrected image, its model, and its flat-fielded image as
    a tensor. If the last two carry gradients, so does the result.
    """
    parts, widths, areas = [], [], []
    for sample, corrected, model, picture in views:
        parts.append(_sample_scale(camera, sample, corrected, model, picture))
        widths.append(np.array(resolution) if resolution else supported_widths(sample, corrected))
        areas.append(model.psf_area)
    psf_area = median(areas)
    typical_noise = typical_variance(np.concatenate([part.variances for part in parts])) ** 0.5
    floor = min(part.floor for part in parts)
    resolution = tuple(np.median(widths, 0).tolist())
    if data_range is not None:
        return SceneScale(
            *data_range, floor, typical_noise, resolution=resolution, psf_area=psf_area
        )

    darkest_light = min(part.darkest for part in parts)
    extent = max(part.brightest for part in parts) - darkest_light
    darkest = camera.offset + darkest_light
    headroom = _HEADROOM * extent
    low = darkest - min(max(darkest - floor, 0), headroom)
    # The range of a blank image is set by its noise, or else by the precision of its values.
    noise_range = _NOISE_SIGMAS * typical_noise / max(part.gain for part in parts)
    precision = 1e-4 * max(part.magnitude for part in parts)
    span = max(darkest + extent + headroom - low, noise_range, precision) or 1e-20
    detrended_span = span - extent + max(part.detrended_range for part in parts)
    contrast = min(max(detrended_span, noise_range) / span, 1.0)
    return SceneScale(low, low + span, floor, typical_noise, contrast, resolution, psf_area)


def typical_variance(variances: np.ndarray) -> float:
    """The mean, with a limit by the median that keeps a few very bright pixels from setting it."""
    return float(min(np.mean(variances), 2 * np.median(variances)))


def _sample_scale(
    camera: Camera, sample: Sample, corrected: CorrectedImage, model: ForwardModel, picture: Tensor
) -> _SampleScale:
    used, sampled = sample.measured, sample.at_sampled_pixels
    variances = sampled(corrected.extended_variance)
    smoothed = smooth(picture, 1)
    darkest, smoothed_max = as_scalar(smoothed.min()), as_scalar(smoothed.max())
    # Smoothing lowers a small bright object, whose peak counts as far as noise cannot explain it.
    noise = float(np.median(variances)) ** 0.5 / model.gain
    brightest = max(as_scalar(picture.max()) - _NOISE_SIGMAS * noise, smoothed_max)
    detrended = smoothed - apply_self_adjoint(fitted_plane, smoothed)

    floor = _floor_from_dark_level(sample, camera)
    if used.ndim == 4 and model.preserves_positivity:
        floor = max(floor, camera.offset + _volume_floor(sample, corrected, model, picture))
    return _SampleScale(
        darkest=darkest,
        brightest=brightest,
        detrended_range=as_scalar(detrended.max() - detrended.min()) + brightest - smoothed_max,
        variances=variances * sampled(sample.local_weight) / sampled(sample.weights),
        floor=floor,
        gain=model.gain,
        magnitude=float(abs(sample.y - sample.point_light)[used].max()) / model.gain,
    )


def _floor_from_dark_level(sample: Sample, camera: Camera) -> float:
    """The value of a scene without light, or a lower one if the data go below the dark level.

    A background was then over-subtracted, and the blur hides most of the depth of the scene's dips.
    """
    # The level keeps a fifth of the noise, so one σ of a pixel is five of the level.
    level = sample.level - sample.background + np.sqrt(camera.noise.variance(sample.level))
    undershoot = min(float(level[sample.measured].min()) - camera.dark_level, 0)
    light = (camera.dark_level + _HIDDEN_DEPTH * undershoot - camera.offset) / sample.model.gain
    return camera.offset + (light / float(sample.flat_field.max()) if light > 0 else light)


def _volume_floor(
    sample: Sample, corrected: CorrectedImage, model: ForwardModel, picture: Tensor
) -> float:
    """The lowest light that a volume's scene needs, to explain its darkest place of any size.

    Only the scene's lower bound keeps light from wandering along Z, so it must be tight even though
    an offset or a uniform glow is unknown. A place is darker than it looks by the haze that it gets
    from others, and blurring the ``picture`` once more shows how much haze that is.
    """
    picture, used = model.to_tensor(picture), model.to_tensor(sample.measured)
    flat = model.flat_field.clamp_min(MIN_FLAT_FIELD)
    reblurred = model.A(model.to_scene(picture)) / flat
    noise_variance = model.to_tensor(corrected.noise_variance) / (model.gain * flat) ** 2
    means = torch.cat([used, used * picture, used * (reblurred - picture), used * noise_variance])

    floors, voxels_per_cube = [], 1
    for _ in range(_PYRAMID_LEVELS):
        sides = [min(n, 2) for n in means.shape[2:]]
        means = F.avg_pool3d(means, sides, ceil_mode=True)
        voxels_per_cube *= math.prod(sides)
        used_fraction, *masked_means = means[:, means[0] > 0]
        level, haze, variance = (mean / used_fraction for mean in masked_means)
        margin = _NOISE_SIGMAS * (variance / (voxels_per_cube * used_fraction)).sqrt()
        upper_bound = level + margin
        darkest = upper_bound.argmin()
        significant_haze = (haze[darkest] - margin[darkest]).clamp_min(0)
        floors.append(as_scalar(upper_bound[darkest] - _HIDDEN_DEPTH * significant_haze))
    # Every bound includes its margin for noise. That of the largest cubes is taken off again.
    return min(floors) - as_scalar(margin[darkest])
