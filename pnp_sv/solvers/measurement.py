"""From a sample and its conditions to a `Problem` in standard units, and from a solution back."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from pnp_sv.devices import sent
from pnp_sv.filters import smooth
from pnp_sv.gradients import plain, through
from pnp_sv.physics.model import Model
from pnp_sv.sensor import Conditions, Sample
from pnp_sv.sensor.conditions import Scale
from pnp_sv.sensor.reading import Reading, read
from pnp_sv.solvers.apertures import with_faint_light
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
#: That of a Gaussian, in standard deviations.
FWHM = 2.355


@dataclass(frozen=True, eq=False)
class Measurement:
    """The user's scene is ``low + (high − low) · x`` plus the points. `Solver` has the settings."""

    sample: Sample
    conditions: Conditions
    strength: float = 1.0
    nonnegative: bool = True
    resolution: float = 0.0
    screen: bool = True
    fits_data: bool = True

    @property
    def model(self) -> Model:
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
        return (self.scale.deviation**2 + (_SMALLEST_SIGMA * self.unit) ** 2) ** 0.5

    @property
    def conserves(self) -> bool:
        return self.screen and self.sample.model.carries_light

    @cached_property
    def reading(self) -> Reading:
        return read(self.sample, self.conditions.camera)

    @cached_property
    def problem(self) -> Problem:
        sample, reading, model = self.sample, self.reading, self.model
        (light, picture), camera, scale = self.images, self.conditions.camera, self.scale
        low, least = scale.low - camera.offset, plain(_SMALLEST_SIGMA * self.unit) ** 2
        typical = scale.deviation**2 + least

        def relative(variance: np.ndarray) -> np.ndarray:
            return np.maximum((variance + least) / typical, 1 / _HEAVIEST)

        trust = sample.weights / sample.usual_weight
        weights = trust / relative(reading.variance)
        grain = np.sqrt(relative(reading.grain))
        varies = model.carries_light and np.ptp(grain) > 1e-6
        start = model.tensor((picture - low) / self.span)
        bounded = self.nonnegative and model.carries_light
        floor = (scale.floor - scale.low) / self.span if bounded else -np.inf
        lower = sent(max(floor, _FAR_BELOW), start)
        volume = start.ndim == 5 and model.carries_light
        if volume:
            start = through(partial(smooth, width=1), start[0])[None].maximum(lower)
        problem = (VolumeProblem if volume else Problem)(
            model.simplified(
                _NEGLIGIBLE * self.deviation / self.unit / (weights.max() or 1) ** 0.5
            ),
            model.tensor((light - low * model.gain * model.flat[0].cpu().double()) / self.unit),
            sigma=self.strength * self.deviation / self.unit,
            weights=model.tensor(weights) if np.ptp(weights) > 1e-6 else model.like.new_ones(()),
            grain=model.tensor(grain) if varies else None,
            clipped=model.tensor(sample.clipped) > 0 if sample.clipped.any() else None,
            start=model.lift(start) if model.carries_light else start,
            lower=lower,
            background=model.tensor(torch.tensor(sample.background) / self.unit),
            contrast=scale.contrast,
        )
        return reweighted(problem) if self.screen and not volume else problem

    def conserved(self, x: Tensor) -> Tensor:
        """``x``, with the light that its residual still holds."""
        if self.conserves and self.fits_data and x.ndim == 4:
            x = with_faint_light(self.problem, x, self.sample.points is not None)
        return self.balanced(x)

    def balanced(self, x: Tensor) -> Tensor:
        """``x``, with the light that is missing from each point and from each wide region."""
        if not self.conserves:
            return x
        parts = self.problem.residual(x), (x - self.problem.lower).clamp_min(0)
        misfit, light = (self.unit * part for part in parts)
        return x + lost_light(self.sample, self.reading, self.model, misfit, light) / self.unit

    def restored(self, x: Tensor) -> Tensor:
        """A solution ``x`` in the user's units, as ``(C, *space)`` in double precision."""
        if self.sample.points is not None:
            x = x + self.sample.points / self.unit
        if self.resolution:
            x = through(partial(smooth, width=self.resolution / FWHM), x[0])[None]
        return self.scale.low + self.span * self.model.crop(x)[0].cpu().double()

    def scene(self, x: Tensor) -> np.ndarray:
        """The user's image of a solution ``x``."""
        image = self.restored(x).detach().numpy()
        return np.where(self.untouched, self.sample.raw, image) if self.untouched.any() else image

    @cached_property
    def untouched(self) -> np.ndarray:
        """A blank line can be bridged. Anything wider keeps its value, so nothing is invented."""
        sample = self.sample
        if (
            "blank" not in sample.left_out
            or self.model.crop(self.model.ones).shape[1:] != sample.raw.shape
        ):
            return np.array(False)
        blank = self.model.merged(sample.left_out["blank"])
        wide = ndimage.grey_opening(blank, (1,) + (4,) * (blank.ndim - 1))
        return ndimage.binary_propagation(wide, mask=blank)

    def over_sensors(self, x: Tensor) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each frame, of which there is one here, its `judged` residual."""
        return [self.judged(plain(self.unit) * self.model.array(self.problem.residual(x)))]

    def judged(self, misfit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """y − A x over the noise's standard deviation, and the pixels left out, where it is NaN."""
        deviation = np.sqrt(self.reading.noise).clip(_SMALLEST_SIGMA * plain(self.unit))
        used, merged = self.sample.measured & ~np.isnan(misfit), self.sample.model.merged
        return merged(np.where(used, misfit / deviation, np.nan)), merged(~used)

    def settings(self) -> dict[str, Any]:
        """What was given or found, for the user to read."""
        sample, camera, scale = self.sample, self.conditions.camera, self.conditions.scale
        error = (self.reading.variance - self.reading.noise)[sample.measured]
        return {
            "noise": camera.noise if camera.noise.gain else camera.noise.read_noise,
            "typical_noise": scale.deviation,
            "noise_smoothing": camera.smoothing,
            "stripes": camera.stripes,
            "offset": camera.offset,
            "saturation": sample.saturation if sample.clipped.any() else None,
            "operator_error": float(error.mean() ** 0.5),
            "light_in_points": float(sample.starlight.sum()),
            "strength": self.strength,
            "data_range": (scale.low, scale.high),
            "left_out": {cause: int(pixels.sum()) for cause, pixels in sample.left_out.items()},
        }
