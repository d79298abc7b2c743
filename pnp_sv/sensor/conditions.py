"""The conditions under which a measurement was made, from samples of it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.filters import fitted_plane, smooth
from pnp_sv.base.gradients import scalar, self_adjoint
from pnp_sv.physics.lineage import LinearPhysics
from pnp_sv.physics.model import ForwardModel, forward_model
from pnp_sv.sensor.camera import Camera, fit_camera
from pnp_sv.sensor.noise import PoissonGaussian
from pnp_sv.sensor.reading import Reading, read
from pnp_sv.sensor.resolution import supported_widths
from pnp_sv.sensor.sample import Sample
from pnp_sv.sensor.stages import STAGES

# A dip in the scene may be this many times deeper than the blur shows it.
_HIDDEN = 10
# Noise takes no mean of a volume further down than this many of its standard deviations.
_CHANCE = 5


@dataclass(frozen=True)
class Scale:
    """What belongs to one scene, in the units of the result.

    Attributes:
        low, high: The values that a prior sees as 0 and 1.
        floor: The scene is nowhere darker than this.
        typical_noise: The standard deviation of a typical pixel, in the units of y.
        contrast: The share of the range that is detail, and not an even slope across the frame.
        resolution: The FWHM that the optics and the noise support, in pixels along each axis.
    """

    low: float
    high: float
    floor: float
    typical_noise: float
    contrast: float = 1.0
    resolution: tuple[float, ...] = ()


@dataclass(frozen=True)
class Conditions:
    camera: Camera
    scale: Scale


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """What is known beforehand. `Solver` documents the user's part.

    The frames of a series are given their common ``camera``, and the blocks of a frame their
    common ``scale`` and ``binning`` too. ``full_weight`` is as in `Camera`, and by default the
    median weight. ``black`` is the value of darkness that a file states. The ``stages`` are those
    that may act.
    """

    noise: PoissonGaussian | None = None
    saturation: float | None = None
    black: float | None = None
    stages: frozenset[str] = frozenset(STAGES)
    data_range: tuple[float, float] | None = None
    full_weight: float | None = None
    camera: Camera | None = None
    scale: Scale | None = None
    binning: tuple[int, ...] | None = None


@torch.no_grad()
def estimate_conditions(samples: Sequence[Sample], given: Assumptions) -> Conditions:
    """Fit the model of a measurement to ``samples``, for all that is not ``given``."""
    noise = given.noise and given.noise.scaled(1 / math.prod(samples[0].binning))
    camera = given.camera or fit_camera(
        samples, noise, given.stages, given.full_weight, given.black
    )
    readings = ((sample, read(sample, camera)) for sample in samples)
    views = ((s, reading, s.model, torch.from_numpy(reading.picture)) for s, reading in readings)
    return Conditions(camera, given.scale or scale_of(views, camera, given.data_range))


def noise_of(y: np.ndarray, model: ForwardModel | None = None) -> PoissonGaussian:
    """The noise of a ``(C, *space)`` image. Without a ``model``, its blur is taken to be slight."""

    def blur(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(smooth(x[0].numpy(), 0.6))[None]

    ones = np.ones(y.shape)
    model = model or forward_model(LinearPhysics(blur, blur), torch.ones(1, *y.shape))
    return fit_camera([Sample.of(model, y, ones, 0 * ones, screen=False)], None, ()).noise


def scale_of(
    views: Iterable[tuple[Sample, Reading, ForwardModel, Tensor]],
    camera: Camera,
    data_range: tuple[float, float] | None,
) -> Scale:
    """From each sample with its reading, and its model and picture, which may carry gradients."""
    ends, reliefs, variances, floors, gains, magnitude = [], [], [], [], [], 0.0
    widths = []
    for sample, reading, model, picture in views:
        widths.append(supported_widths(sample, reading))
        smoothed, used = self_adjoint(partial(smooth, width=1), picture), sample.measured
        noise = float(np.median(reading.extended_variance)) ** 0.5 / model.gain
        relief = smoothed - self_adjoint(fitted_plane, smoothed)
        least, most, peak = map(scalar, (smoothed.min(), smoothed.max(), picture.max()))
        ends += [least, max(peak - 5 * noise, most)]
        reliefs.append(scalar(relief.max() - relief.min()) + ends[-1] - most)
        variances.append(
            (reading.extended_variance * sample.usual_weight)[used] / sample.weights[used]
        )
        floors.append(_floor(sample, camera))
        if used.ndim == 4 and model.carries_light:
            floors[-1] = max(floors[-1], camera.offset + _ground(sample, reading, model, picture))
        gains.append(model.gain)
        magnitude = max(
            magnitude, float(abs(sample.y - sample.point_light)[used].max()) / gains[-1]
        )
    pooled, gain = np.concatenate(variances), max(gains)
    # A few very bright pixels must not set what is typical.
    deviation = float(min(pooled.mean(), 2 * np.median(pooled)) ** 0.5)
    floor, resolution = min(floors), tuple(np.median(widths, 0).tolist())
    if data_range is not None:
        return Scale(*data_range, floor, deviation, resolution=resolution)

    darkest, extent = camera.offset + min(ends), max(ends) - min(ends)
    room = 0.05 * extent  # Sharpening widens the range.
    low = darkest - min(max(darkest - floor, 0), room)
    span = max(darkest + extent + room - low, 5 * deviation / gain, 1e-4 * magnitude) or 1e-20
    contrast = min(max(span - extent + max(reliefs), 5 * deviation / gain) / span, 1.0)
    return Scale(low, low + span, floor, deviation, contrast, resolution)


def _floor(sample: Sample, camera: Camera) -> float:
    """The darkest scene: that of no light, unless the data go below it.

    A background was then over-subtracted, and the blur hides most of the scene's dips.
    """
    # Smoothing leaves a fifth of the noise, and chance takes that no more than 5 σ down.
    level = sample.level - sample.background + np.sqrt(camera.noise.variance(sample.level))
    deficit = min(float(level[sample.measured].min()) - camera.darkness, 0)
    light = (camera.darkness + _HIDDEN * deficit - camera.offset) / sample.model.gain
    return camera.offset + (light / float(sample.flat.max()) if light > 0 else light)


def _ground(sample: Sample, reading: Reading, model: ForwardModel, picture: Tensor) -> float:
    """The darkest that a volume's scene need be, to explain its darkest place of any size.

    Only the bound on the scene keeps light from wandering along Z, and neither an offset nor an
    even glow is known. A place is darker than it looks by the haze that it gets from others, and
    blurring the picture once more shows how much haze that is.
    """
    picture, used, ends = model.tensor(picture), model.tensor(sample.measured), []
    again = model.A(model.to_scene(picture)) / model.flat.clamp_min(0.05)
    noise = model.tensor(reading.noise) / (model.gain * model.flat.clamp_min(0.05)) ** 2
    sums, count = torch.cat([used, used * picture, used * (again - picture), used * noise]), 1
    for _ in range(4):
        sides = [min(n, 2) for n in sums.shape[2:]]
        sums, count = F.avg_pool3d(sums, sides, ceil_mode=True), count * int(np.prod(sides))
        share, *totals = sums[:, sums[0] > 0]
        level, haze, variance = (total / share for total in totals)
        chance = _CHANCE * (variance / (count * share)).sqrt()
        at = (level + chance).argmin()
        ends.append(scalar(level[at] + chance[at] - _HIDDEN * (haze[at] - chance[at]).clamp_min(0)))
        least = scalar(chance[at])
    return min(ends) - least
