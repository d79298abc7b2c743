"""From a sample and its conditions to a `Problem` in standard units, and from a solution back."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from pnp_sv.base.devices import tensor_like
from pnp_sv.base.filters import inpaint, smooth
from pnp_sv.base.gradients import self_adjoint, without_gradient
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor import Assumptions, Conditions, Sample
from pnp_sv.sensor.conditions import Scale
from pnp_sv.sensor.downsampling import FINEST
from pnp_sv.sensor.operator_error import detail, detail_width, stated_error
from pnp_sv.sensor.reading import Reading, read
from pnp_sv.sensor.stages import STAGES
from pnp_sv.solvers.apertures import with_faint_light
from pnp_sv.solvers.covariance import CorrelatedNoise, Stripes, with_measured_colour
from pnp_sv.solvers.drawing import Canvas
from pnp_sv.solvers.light import lost_light
from pnp_sv.solvers.problem import Problem
from pnp_sv.solvers.reweighting import reweighted
from pnp_sv.solvers.volume import VolumeProblem

# As shares of the intensity range: the noise of single precision, and a bound that binds nothing.
_SMALLEST_SIGMA, _FAR_BELOW = 1e-5, -100.0
# No pixel counts for more than this many typical ones.
_HEAVIEST = 50
# The error that a faster operator may have, as a share of the quietest pixel's noise.
_NEGLIGIBLE = 0.03


@dataclass(frozen=True, eq=False)
class Measurement:
    """The user's scene is ``low + (high − low) · x`` plus the points. `Solver` has the settings."""

    sample: Sample
    conditions: Conditions
    given: Assumptions
    strength: float = 1.0
    nonnegative: bool = True
    resolution: tuple[float, ...] | None = None
    textbook: bool = False
    #: Over the scene, the share of the result that is the measurement itself.
    shrinkage: Tensor | None = None

    @property
    def model(self) -> ForwardModel:
        return self.sample.model

    @property
    def scale(self) -> Scale:
        return self.conditions.scale

    @property
    def images(self) -> tuple[Tensor, Tensor]:
        """The reading's light and its picture, in double precision."""
        return torch.from_numpy(self.reading.light), torch.from_numpy(self.reading.picture)

    @property
    def span(self) -> float:
        """One unit of x, in the units of the result."""
        return self.scale.high - self.scale.low

    @property
    def unit(self) -> float:
        """One unit of the problem's y, in the units of the user's."""
        return self.span * self.model.gain

    @property
    def deviation(self) -> float:
        """That of a typical pixel's noise, in the units of y. It is never 0."""
        return (self.scale.typical_noise**2 + (_SMALLEST_SIGMA * self.unit) ** 2) ** 0.5

    @property
    def binning(self) -> tuple[int, ...]:
        """The sensor's pixels in one of the sample's, along each axis."""
        return self.sample.binning or (1,) * (self.sample.y.ndim - 1)

    @cached_property
    def widths(self) -> tuple[float, ...]:
        """The FWHM of the result along each axis, in the sensor's pixels."""
        if self.resolution is not None:
            return self.resolution
        factors = np.array(self.binning)
        widths = np.maximum(self.conditions.scale.resolution, FINEST * (factors > 1))
        return tuple((factors * widths).round(2).tolist())

    @cached_property
    def reading(self) -> Reading:
        return read(self.sample, self.conditions.camera)

    @property
    def point_light(self) -> Tensor:
        """The light of the points, which the problem's y is without, in its units."""
        return self.model.tensor(self.sample.point_light / without_gradient(self.unit))

    @cached_property
    def problem(self) -> Problem:
        sample, reading, model = self.sample, self.reading, self.model
        (light, picture), camera, scale = self.images, self.conditions.camera, self.scale
        low, least = scale.low - camera.offset, without_gradient(_SMALLEST_SIGMA * self.unit) ** 2
        typical = scale.typical_noise**2 + least

        def relative(variance: np.ndarray) -> np.ndarray:
            return np.maximum((variance + least) / typical, 1 / _HEAVIEST)

        trust = sample.weights / sample.usual_weight
        weights = trust / relative(reading.variance)
        grain = np.sqrt(relative(reading.extended_variance))
        varies = model.carries_light and np.ptp(grain) > 1e-6
        start = model.tensor((picture - low) / self.span)
        bounded = self.nonnegative and model.carries_light
        floor = (scale.floor - scale.low) / self.span if bounded else -np.inf
        lower = tensor_like(max(floor, _FAR_BELOW), start)
        volume = start.ndim == 5 and model.carries_light
        if volume:
            start = self_adjoint(partial(smooth, width=1), start[0])[None].maximum(lower)
        y = model.tensor((light - low * model.gain * model.flat[0].cpu().double()) / self.unit)
        correlation, shared = camera.correlation, model.sampling.tile is not None
        share = (correlation.peak * reading.noise + least) / (reading.variance + least)
        problem = (VolumeProblem if volume else Problem)(
            model.simplified(
                _NEGLIGIBLE * self.deviation / self.unit / (weights.max() or 1) ** 0.5
            ),
            y,
            sigma=self.strength * self.deviation / self.unit,
            weights=model.tensor(weights) if np.ptp(weights) > 1e-6 else model.like.new_ones(()),
            grain=model.tensor(grain) if varies else None,
            clipped=model.tensor(sample.clipped) > 0 if sample.clipped.any() else None,
            start=model.to_scene(start) if model.carries_light else start,
            lower=lower,
            background=model.tensor(torch.tensor(sample.background) / self.unit),
            contrast=scale.contrast,
            correlation=CorrelatedNoise.of(correlation, model.tensor(share.clip(0, 1))),
            stripes=Stripes.of(
                y, np.array([correlation.stripes]) / without_gradient(self.unit), shared
            ),
        )
        if problem.stripes is not None and problem.y.shape == start.shape:
            offsets = y - problem.stripes.removed(y, problem.weights)
            problem = replace(problem, start=problem.start - model.to_scene(offsets))
        return reweighted(problem) if "reweighting" in self.given.stages and not volume else problem

    def conserved(self, x: Tensor) -> Tensor:
        """``x``, with the light that its residual still holds."""
        if "faint_light" in self.given.stages and x.ndim == 4:
            resolution = self.widths[-1] / self.binning[-1]
            x = with_faint_light(self.problem, x, self.sample.points is not None, resolution)
        return self.balanced(x)

    def balanced(self, x: Tensor) -> Tensor:
        """``x``, with the light that is missing from each point and from each wide region."""
        if "lost_light" not in self.given.stages:
            return x
        parts = self.problem.residual(x), (x - self.problem.lower).clamp_min(0)
        misfit, light = (self.unit * part for part in parts)
        return x + lost_light(self.sample, self.reading, self.model, misfit, light) / self.unit

    def restored(self, x: Tensor, canvas: Canvas | None = None) -> Tensor:
        """A solution ``x`` in the user's units, as ``(C, *space)`` in double precision.

        By default the ``canvas`` has the sample's pixels.
        """
        if canvas is None:
            pixels = [np.arange(n) for n in self.model.crop(x).shape[2:]]
            canvas = Canvas.over(self.model, pixels, [1] * len(pixels))
        points = self.sample.points
        if points is not None:
            points = points[0].detach().cpu().double() / without_gradient(self.model.gain)
        widths = np.divide(self.widths, self.binning)
        scene = self.span * x[0].cpu().double()
        if self.conditions.camera.correlation.colours:
            scene = with_measured_colour(scene, self.reading.picture)
        image = canvas.drawn(scene, widths, points)
        if self.shrinkage is not None:
            share = canvas.interpolated(self.shrinkage[0].cpu().double())
            image = image.lerp(canvas.interpolated(self._unrestored()), share)
        return self.scale.low + image

    def shrunk(self, shrinkage: Tensor) -> Self:
        """A copy with this ``shrinkage``, which keeps all that has been computed."""
        other = copy.copy(self)
        vars(other)["shrinkage"] = shrinkage
        return other

    def _unrestored(self) -> Tensor:
        """The measurement with its points, as a ``(C, *space)`` scene above the scale's low end."""
        sample = self.sample
        # The reading's picture is smooth under the points, so with them it would hold more light.
        light = self.images[0] + torch.from_numpy(sample.point_light)
        flattened = inpaint(light / torch.from_numpy(sample.flat.clip(0.05)), ~sample.model.blind)
        picture = flattened / self.model.gain - (self.scale.low - self.conditions.camera.offset)
        return self.model.to_scene(self.model.tensor(picture))[0].cpu().double()

    def scene(self, x: Tensor) -> np.ndarray:
        """The user's image of a solution ``x``."""
        image = self.restored(x).detach().numpy()
        return np.where(self.untouched, self.sample.raw, image) if self.untouched.any() else image

    @cached_property
    def untouched(self) -> np.ndarray:
        return kept_as_measured(self.sample)

    def over_sensors(self, x: Tensor) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each frame, of which there is one here, its `judged` residual."""
        return [self.judged(self.misfits(x)[0])]

    def misfits(self, x: Tensor) -> list[np.ndarray]:
        """For each frame, y − A x in the units of y."""
        return [without_gradient(self.unit) * self.model.array(self.problem.residual(x))]

    def judged(self, misfit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return judged(self.sample, misfit, self.reading.noise, without_gradient(self.unit))

    def goodness(self, x: Tensor) -> dict[str, float]:
        """The rms residual: over the noise, and over the noise with the PSFs' stated error."""
        return self.goodness_of(self.misfits(x)[0])

    def goodness_of(self, misfit: np.ndarray) -> dict[str, float]:
        sample, model = self.sample, self.sample.model
        used = sample.measured & ~np.isnan(misfit)
        noise = self.reading.noise + (_SMALLEST_SIGMA * without_gradient(self.unit)) ** 2
        found = {"residual": float(np.mean((misfit**2 / noise)[used]) ** 0.5)}
        if found["residual"] > 1 and (error := stated_error([sample])):
            noise = noise + error**2 * smooth(detail(sample.y, model) ** 2, detail_width(model))
        return found | {"misfit": float(np.mean((misfit**2 / noise)[used]) ** 0.5)}

    def settings(self) -> dict[str, Any]:
        """What was given or found, for the user to read."""
        sample, camera, scale = self.sample, self.conditions.camera, self.conditions.scale
        correlation = camera.correlation
        error = (self.reading.variance - correlation.peak * self.reading.noise)[sample.measured]
        no_axes = (0.0,) * len(self.binning)
        return {
            "textbook": self.textbook,
            "resolution": self.widths,
            "downsampling": self.binning,
            "noise": camera.noise if camera.noise.gain else camera.noise.read_noise,
            "typical_noise": scale.typical_noise,
            "noise_correlation": correlation.neighbours or no_axes,
            "colour_correlation": correlation.colours,
            "stripes": correlation.stripes or no_axes,
            "offset": camera.offset,
            "saturation": sample.saturation if sample.clipped.any() else None,
            "operator_error": float(max(error.mean(), 0) ** 0.5),
            "light_in_points": float(sample.point_light.sum()),
            "strength": self.strength,
            "data_range": (scale.low, scale.high),
            "left_out": {cause: int(pixels.sum()) for cause, pixels in sample.left_out.items()},
            "stages": self._acted(),
        }

    def _acted(self) -> list[str]:
        """The stages that change this result. That of the misfit is decided later."""
        sample, camera, given = self.sample, self.conditions.camera, self.given
        found = (sample.unbinned or sample).left_out.keys() - {"NaN"}
        acted = {
            "faults": bool(found),
            "offset": camera.offset != (given.noise.offset if given.noise else 0),
            "noise_correlation": bool(camera.correlation),
            "operator_error": camera.operator_error > 0,
            "downsampling": sample.unbinned is not None,
            "points": sample.points is not None,
            "reweighting": self.problem.reweighted,
            "faint_light": sample.y.ndim == 3,
            "lost_light": True,
        }
        return [name for name in STAGES if name in given.stages and acted.get(name)]


def kept_as_measured(sample: Sample) -> np.ndarray:
    """A blank line can be bridged. Anything wider keeps its value, so nothing is invented."""
    model = sample.model
    if "blank" not in sample.left_out or model.crop(model.ones).shape[1:] != sample.raw.shape:
        return np.array(False)
    blank = model.sampling.merged(sample.left_out["blank"])
    wide = ndimage.grey_opening(blank, (1,) + (4,) * (blank.ndim - 1))
    return ndimage.binary_propagation(wide, mask=blank)


def judged(
    sample: Sample, misfit: np.ndarray, variance: np.ndarray, unit: float
) -> tuple[np.ndarray, np.ndarray]:
    """y − A x over the noise's standard deviation, and the pixels left out, where it is NaN."""
    deviation = np.sqrt(variance).clip(_SMALLEST_SIGMA * unit)
    used, merged = sample.measured & ~np.isnan(misfit), sample.model.sampling.merged
    return merged(np.where(used, misfit / deviation, np.nan)), merged(~used)
