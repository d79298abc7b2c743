"""A measurement that was solved on bins, as the user sees it: on the sensor's own pixels."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.gradients import without_gradient
from pnp_sv.sensor import Sample
from pnp_sv.solvers.drawing import Canvas
from pnp_sv.solvers.fusion.measurement import Fusion
from pnp_sv.solvers.measurement import Measurement, judged, kept_as_measured


@dataclass(frozen=True, eq=False)
class Unbinned:
    """Answers for the results of a ``binned`` measurement, whose sample came from ``sample``."""

    binned: Measurement
    sample: Sample

    def restored(self, x: Tensor) -> Tensor:
        return self.binned.restored(x, self._canvas(self._pixels))

    def scene(self, x: Tensor) -> np.ndarray:
        return np.where(self._untouched, self.sample.raw, self.restored(x).detach().numpy())

    def spread(self, deviation: np.ndarray) -> np.ndarray:
        """A map of standard deviations over the bins, on the pixels."""
        canvas = self._canvas(self._pixels)
        places = [
            places - span.start for places, span in zip(canvas.places, self._box, strict=True)
        ]
        widths = [0.0 if factor == 1 else 1.0 for factor in canvas.binning]
        spread = replace(canvas, places=places).drawn(torch.from_numpy(deviation), widths)
        return np.where(self._untouched, np.nan, spread.numpy())

    def over_sensors(self, x: Tensor) -> list[tuple[np.ndarray, np.ndarray]]:
        sample, binned, camera = self.sample, self.binned, self.binned.conditions.camera
        model, points = sample.model, binned.sample.points
        scene = without_gradient(binned.span) * x[0].cpu() + (
            without_gradient(binned.scale.low) - camera.offset
        )
        scene = (
            scene
            if points is None
            else scene + points[0].cpu() / without_gradient(binned.model.gain)
        )
        scene = self._canvas(model.physics.margin.coordinates).interpolated(scene)
        light = model.gain * model.array(model.A(model.tensor(scene)))
        variance = self._count * binned.reading.noise
        for axis, (factor, n) in enumerate(zip(self._binning, sample.y.shape[1:], strict=True), 1):
            variance = variance.take(np.arange(n) // factor, axis, mode="clip")
        misfit = sample.y - camera.offset - sample.background - light
        return [judged(sample, misfit, variance, without_gradient(binned.unit))]

    def settings(self) -> dict[str, Any]:
        """The noise is that of white pixels which would give the bins theirs."""
        found, count = self.binned.settings(), self._count
        noise = self.binned.conditions.camera.noise.scaled(count)
        left_out = {cause: int(pixels.sum()) for cause, pixels in self.sample.left_out.items()}
        return found | {
            "noise": noise if noise.gain else noise.read_noise,
            "typical_noise": count**0.5 * found["typical_noise"],
            "light_in_points": count * found["light_in_points"],
            "left_out": left_out,
        }

    @property
    def _binning(self) -> tuple[int, ...]:
        return self.binned.sample.binning

    @property
    def _count(self) -> int:
        return math.prod(self._binning)

    @property
    def _box(self) -> tuple[slice, ...]:
        return self.binned.model.box([0] * len(self._binning))

    @property
    def _pixels(self) -> list[np.ndarray]:
        return [np.arange(n) for n in self.sample.y.shape[1:]]

    @cached_property
    def _untouched(self) -> np.ndarray:
        return kept_as_measured(self.sample)

    def _canvas(self, pixels: Any) -> Canvas:
        return Canvas.over(self.binned.model, pixels, self._binning)


def on_pixels(measurement: Measurement | Fusion) -> Measurement | Fusion | Unbinned:
    """What gives the results of a ``measurement`` on the sensor's own pixels."""
    if isinstance(measurement, Measurement) and measurement.sample.unbinned is not None:
        return Unbinned(measurement, measurement.sample.unbinned)
    return measurement
