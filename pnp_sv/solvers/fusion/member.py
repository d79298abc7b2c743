"""One of several fused frames, seen on the pixels and in the units of the first."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pnp_sv.physics.composite import Moved
from pnp_sv.solvers.fusion.alignment import Match
from pnp_sv.solvers.measurement import FrameMeasurement


class ProblemMaps(NamedTuple):
    """The ``(C, *space)`` maps of a frame's own problem. ``precision`` is the inverse variance."""

    light: np.ndarray
    precision: np.ndarray
    noise_map: np.ndarray
    clipped: np.ndarray
    start: np.ndarray
    background: np.ndarray


@dataclass(frozen=True, eq=False)
class Member:
    """A frame, how it compares with the first, and its operator on the first frame's pixels."""

    measurement: FrameMeasurement
    match: Match
    moved: Moved

    @cached_property
    def gain(self) -> np.ndarray:
        """This frame's scene over the first's, for each channel, shaped to broadcast."""
        return np.reshape(self.match.alignment.gain, (-1, *(1 for _ in self.moved.shape)))

    @cached_property
    def unit(self) -> np.ndarray:
        """One unit of the first frame's scene, in the units of this frame's y."""
        return self.gain * self.measurement.sample.model.gain

    @cached_property
    def light(self) -> np.ndarray:
        """This frame's y, with its points and without its offset and its extra background."""
        sample, placed = self.measurement.sample, self.moved.to_common_frame
        light = placed(self.measurement.corrected.light + sample.point_light) / sample.model.gain
        return (light - self.match.background * placed(sample.flat_field)) / self.gain

    @cached_property
    def measured(self) -> np.ndarray:
        return self.moved.to_common_frame(self.measurement.sample.measured) & self.moved.overlap

    @cached_property
    def variance(self) -> float:
        """The variance of a typical pixel of the `light`."""
        return float(np.mean((self.measurement.typical_noise / self.unit) ** 2))

    @cached_property
    def agreement(self) -> np.ndarray:
        """A map that is 1 where the frame agrees with the first, and 0 where it has no pixel."""
        excess = self.match.excess_variance / self.gain**2
        return self.measured * self.variance / (self.variance + excess)

    @property
    def stripes(self) -> np.ndarray:
        """The ``(C, axes)`` standard deviations of the offsets of the lines of the `light`."""
        stripes = self.measurement.conditions.camera.correlation.stripes
        return np.outer(1 / self.unit, stripes or np.zeros(len(self.moved.shape)))

    @property
    def median_background(self) -> np.ndarray:
        """Each channel's typical background beyond the first frame's, in this frame's units."""
        return np.median(self.match.background.reshape(len(self.gain), -1), 1)

    @property
    def intensity_range(self) -> np.ndarray:
        """The ``(2, C)`` low and high ends of this frame's range, without the camera's offset."""
        conditions = self.measurement.conditions
        ends = np.array([[conditions.scale.low], [conditions.scale.high]])
        return (ends - conditions.camera.offset - self.median_background) / self.gain.ravel()

    def problem_maps(self, frame: FrameMeasurement) -> ProblemMaps:
        """Convert the problem of ``frame``, which is this member with the points of all frames."""
        problem, sample, moved = frame.problem, frame.sample, self.moved
        model = sample.model

        def placed(values: Tensor) -> np.ndarray:
            return moved.to_common_frame(model.to_array(values.expand_as(problem.y)))

        weights = placed(problem.weights) * moved.overlap
        variance = (frame.typical_noise / self.unit) ** 2
        noise_map = model.like if problem.noise_map is None else problem.noise_map.on_sensor
        start = frame.low + frame.span * model.to_array(model.crop(problem.start))
        return ProblemMaps(
            light=self.light * moved.overlap,
            precision=weights / (variance + weights * self.match.excess_variance / self.gain**2),
            noise_map=placed(noise_map),
            clipped=moved.to_common_frame(sample.clipped) & moved.overlap,
            start=(moved.to_common_frame(start) - self.match.background) / self.gain,
            background=moved.to_common_frame(sample.background) / self.unit,
        )
