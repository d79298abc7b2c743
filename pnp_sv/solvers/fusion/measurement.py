"""Several measurements of one scene as one `Problem`, in the geometry and units of the first.

    yₖ = gainₖ · Aₖ (x, shifted) + backgroundₖ + noiseₖ

Each frame is first read as it would be alone, for its noise, its offset and its faults.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import ndimage
from torch import Tensor

from pnp_sv.base.filters import spatial_axes
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.composite import Moved, crop_or_pad_centred
from pnp_sv.physics.model.stacked import StackedModel
from pnp_sv.sensor import Conditions
from pnp_sv.sensor.points import PointFit
from pnp_sv.solvers.fusion.alignment import Alignment, Match
from pnp_sv.solvers.fusion.member import Member, ProblemMaps
from pnp_sv.solvers.measurement import FrameMeasurement
from pnp_sv.solvers.problems.covariance import NoiseMap, Stripes
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.residuals import Residuals, goodness_of_fit, residual_map
from pnp_sv.solvers.stages.faint_light import with_faint_light
from pnp_sv.solvers.stages.lost_light import with_conserved_flux

#: These settings of a result are lists, with None for a frame that was left out.
PER_FRAME = "shifts", "gains", "offsets", "shares", "frames"
# These three are heuristics. The points are fitted to all frames in so many steps, in which each
# may brighten by this factor. Where a frame ends, its share fades over about this many pixels.
_POINT_STEPS = 30
_MOST_POINT_GROWTH = 1.3
_FADE_WIDTH = 4


@dataclass(frozen=True, eq=False)
class FusedMeasurement:
    """The `Measurement` of several frames.

    Attributes:
        matches: How each frame after the first compares with it. With None, a frame is left out.
        keep_range: Whether the first frame's intensity range stands, as it does if it was given.
    """

    measurements: Sequence[FrameMeasurement]
    matches: Sequence[Match | None]
    keep_range: bool

    @cached_property
    def problem(self) -> ImageProblem:
        model, first, members = self._model, self._frames[0], self._members.values()
        by_frame = map(Member.problem_maps, members, self._frames)
        maps = ProblemMaps(*map(np.array, zip(*by_frame, strict=True)))

        def stacked(planes: np.ndarray) -> Tensor:
            return model.to_tensor(np.concatenate(list(planes)))

        y = stacked(maps.light / first.span) - first.low / first.span * model.flat_field
        if self._points is not None:
            y = y - model.A(self._points)
        start = ((self._local_shares * maps.start).sum(0) - first.low) / first.span
        noise = (self._local_shares / maps.noise_map**2).sum(0) ** -0.5
        noise_map = None
        if np.ptp(noise) > 1e-3:
            noise_map = NoiseMap(stacked(np.broadcast_to(noise, maps.light.shape)), model)
        # A bound says nothing new where another frame has the value, and would only slow the steps.
        precision = maps.precision * ~(maps.clipped & self._measured_by_any)
        clipped = maps.clipped & ~self._measured_by_any
        stripes = np.concatenate([member.stripes for member in members])
        return replace(
            first.problem,
            frame_psf_area=None,  # The area that counts is that of all the frames together.
            model=model,
            y=y,
            start=model.to_scene(model.to_tensor(start)).maximum(first.problem.lower_bound),
            sigma=first.strength * model.sigma,
            weights=stacked(precision * (model.sigma * first.span) ** 2),
            noise_map=noise_map,
            clipped=stacked(clipped) > 0 if clipped.any() else None,
            background=stacked(maps.background / first.span),
            frame_count=len(members),
            correlation=None,  # Each frame's noise counts as white, at the peak of its spectrum.
            stripes=Stripes.of(y, stripes / first.span),
        )

    @cached_property
    def reference(self) -> FrameMeasurement:
        """The first frame, whose blank regions keep their values only where no frame sees them."""
        first = self._frames[0]
        left_out = first.sample.left_out
        if "blank" not in left_out:
            return first
        left_out = left_out | {"blank": left_out["blank"] & ~self._measured_by_any}
        return replace(first, sample=replace(first.sample, left_out=left_out))

    @property
    def point_light(self) -> Tensor | float:
        return 0.0 if self._points is None else self._model.A(self._points)

    def on_reference(self, x: Tensor) -> Tensor:
        return self._model.frame_scene(0, x)

    def with_lost_light(self, problem: ImageProblem, x: Tensor) -> Tensor:
        first = self._frames[0]
        x = with_faint_light(first, problem, x, has_points=self._points is not None)
        # The result is in the units of the first frame, so the flux is that frame's.
        first_x = self.on_reference(x)
        change = with_conserved_flux(first, first.problem, first_x) - first_x
        return x + self._model.to_scene(first.sample.model.crop(change))

    def residuals(self, problem: ImageProblem, x: Tensor) -> Residuals:
        """Pixels that lie beyond the first frame count as left out, as do unmatched frames."""
        maps = [
            residual_map(frame, np.full(frame.sample.y.shape, np.nan))
            for frame in self.measurements
        ]
        residuals = self._residuals(problem, x)
        for index, frame, residual in zip(self._members, self._frames, residuals, strict=True):
            maps[index] = residual_map(frame, residual)
        by_frame = map(goodness_of_fit, self._frames, residuals)
        return Residuals(maps, max(by_frame, key=lambda figures: figures["misfit"]))

    def settings(self) -> dict[str, Any]:
        """Return the first frame's settings, with what differs from frame to frame as lists."""
        by_frame = [frame.settings() for frame in self.measurements]
        lists: dict[str, list[Any]] = {name: [None] * len(by_frame) for name in PER_FRAME}
        for (index, member), share in zip(self._members.items(), self._model.shares, strict=True):
            gain = member.gain.ravel()
            offset = member.median_background + by_frame[index]["offset"]
            offset = offset - gain * by_frame[0]["offset"]
            lists["shifts"][index] = member.match.alignment.shift
            lists["gains"][index] = gain.squeeze().tolist()
            lists["offsets"][index] = offset.squeeze().tolist()
            lists["shares"][index] = float(share)
        lists["frames"] = by_frame
        left_out = sum((Counter(settings["left_out"]) for settings in by_frame), Counter())
        return self._frames[0].settings() | lists | {"left_out": dict(left_out)}

    @cached_property
    def _members(self) -> dict[int, Member]:
        """The frames that take part, by their index."""
        channels, *sides = shape = self.measurements[0].sample.y.shape
        unmoved = Alignment(shift=(0.0,) * len(sides), gain=(1.0,) * channels)
        matches = Match(unmoved, np.zeros(shape), np.zeros(shape), 0), *self.matches
        members = {}
        for index, (frame, match) in enumerate(zip(self.measurements, matches, strict=True)):
            if match is not None:
                model = frame.sample.model
                moved = Moved(model.physics, match.alignment.shift, tuple(sides), model.gain)
                members[index] = Member(frame, match, moved)
        return members

    @cached_property
    def _conditions(self) -> Conditions:
        """The first frame's conditions, with the widest range and the finest resolution of all."""
        conditions = self.measurements[0].conditions
        if self.keep_range:
            return conditions
        scale, members = conditions.scale, self._members.values()
        finest = np.min([member.measurement.scale.resolution for member in members], 0)
        ends = conditions.camera.offset + np.array([member.intensity_range for member in members])
        low = min(scale.low, max(float(ends.min()), scale.floor))
        scale = replace(scale, low=low, high=float(ends.max()), resolution=tuple(finest.tolist()))
        return replace(conditions, scale=scale)

    @property
    def _span(self) -> float:
        return self._conditions.scale.high - self._conditions.scale.low

    @cached_property
    def _model(self) -> StackedModel:
        members = self._members.values()
        return StackedModel(
            [member.measurement.sample.model for member in members],
            [member.moved for member in members],
            np.array([self._span**2 / member.variance for member in members]),
        )

    @cached_property
    def _local_shares(self) -> np.ndarray:
        """Each member's share of what is known at each pixel, as ``(members, C, *space)``."""
        members = self._members.values()
        weights = np.array([smooth(member.agreement, _FADE_WIDTH) for member in members])
        weights[0] += 1e-3  # Where no frame has measured anything, the first stands for all.
        weights *= self._model.shares.reshape(-1, *(1,) * (weights.ndim - 1))
        return weights / weights.sum(0)

    @cached_property
    def _measured_by_any(self) -> np.ndarray:
        return np.any([member.measured for member in self._members.values()], 0)

    @cached_property
    def _points(self) -> Tensor | None:
        """One scene of point sources, fitted to all frames, in the units of x.

        Frames that each kept their own would disagree wherever one had missed a point.
        """
        model, members = self._model, self._members.values()
        guess = self._best_seen_points()
        if not guess.any():
            return None
        low = self._conditions.scale.low - self._conditions.camera.offset
        light = np.concatenate([member.light - low for member in members]) / self._span
        shares = (model.shares / model.shares.max()).tolist()
        weights = [share * member.agreement for share, member in zip(shares, members, strict=True)]
        fit = PointFit(model, model.to_tensor(light), model.to_tensor(np.concatenate(weights)))

        def on_scene(planes: np.ndarray) -> Tensor:
            return crop_or_pad_centred(model.to_tensor(planes), model.physics.sharp_shape)

        # A point may move into the next pixel, as it does by a fraction of the shift.
        support = guess + 0.2 * ndimage.uniform_filter(guess, 3, axes=spatial_axes(guess)).clip(0)
        start = on_scene(guess)
        refined = fit.refine(start, on_scene(support), _POINT_STEPS)
        # A doubtful point was given only a share of its light, and must not win the rest back.
        allowed = _MOST_POINT_GROWTH * smooth(model.to_array(start), 1)
        fitted = smooth(model.to_array(refined), 1).clip(1e-30)
        return refined * model.to_tensor((allowed / fitted).clip(0, 1))

    def _best_seen_points(self) -> np.ndarray:
        """Take the points at each pixel from the member that has the largest share there."""
        points = np.zeros(self._local_shares.shape[1:])
        best = self._local_shares.sum(1).argmax(0)
        for place, member in enumerate(self._members.values()):
            sample, moved = member.measurement.sample, member.moved
            if sample.points is not None:
                placed = moved.to_common_frame(
                    self._model.to_array(sample.model.crop(sample.points))
                )
                points += (best == place) * moved.overlap * placed / (member.unit * self._span)
        return points

    @cached_property
    def _frames(self) -> list[FrameMeasurement]:
        """Each member's measurement with the common points. The first has the common range."""
        frames = []
        for place, member in enumerate(self._members.values()):
            frame, points = member.measurement, self._points
            if points is not None:
                to_units_of_y = self._model.to_tensor(self._span * member.unit)
                points = self._model.frame_scene(place, points) * to_units_of_y
            if points is not None or frame.sample.points is not None:
                frame = replace(frame, sample=replace(frame.sample, points=points))
            frames.append(frame)
        frames[0] = replace(frames[0], conditions=self._conditions)
        return frames

    def _residuals(self, problem: ImageProblem, x: Tensor) -> list[np.ndarray]:
        """Return y − A x for each member, on its own pixels and in its own units."""
        residuals = np.split(self._model.to_array(problem.residual(x)), len(self._members))
        return [
            member.moved.to_sensor(self._span * member.unit * residual)
            for member, residual in zip(self._members.values(), residuals, strict=True)
        ]
