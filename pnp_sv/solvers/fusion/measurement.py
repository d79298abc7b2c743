"""Several measurements of one scene as one `Problem`, in the geometry and units of the first.

    yₖ = gainₖ · Aₖ (x, shifted) + groundₖ + noiseₖ

Each frame is read as it would be alone, for its noise, its offset and its faults.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import ndimage
from torch import Tensor

from pnp_sv.base.filters import smooth, spatial_axes
from pnp_sv.physics.stacked import Moved, StackedModel, centred
from pnp_sv.sensor import Assumptions, Conditions
from pnp_sv.sensor.points import PointFit
from pnp_sv.solvers.apertures import with_faint_light
from pnp_sv.solvers.covariance import Stripes
from pnp_sv.solvers.fusion.alignment import Alignment, Match
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.problem import Problem

#: The settings that are lists, with None for a frame that was left out.
PER_FRAME = "shifts", "gains", "offsets", "shares", "frames"
# The steps in which the points are fitted to all frames, and the most by which one may brighten.
_POINT_STEPS, _POINT_GROWTH = 30, 1.3
_FADE = 4  # Where a frame ends, its share fades over about this many pixels.


@dataclass(frozen=True, eq=False)
class Member:
    """One frame, and the way from its maps to those of the first."""

    measurement: Measurement
    match: Match
    moved: Moved

    @cached_property
    def gain(self) -> np.ndarray:
        return np.reshape(self.match.alignment.gain, (-1, *(1 for _ in self.moved.shape)))

    @cached_property
    def unit(self) -> np.ndarray:
        """One unit of the first frame's scene, in this one's y."""
        return self.gain * self.measurement.sample.model.gain

    @cached_property
    def light(self) -> np.ndarray:
        """A x for all of the first frame's scene, with its points and without its offset."""
        sample, placed = self.measurement.sample, self.moved.placed
        own = placed(self.measurement.reading.light + sample.point_light) / sample.model.gain
        return (own - self.match.ground * placed(sample.flat)) / self.gain

    @cached_property
    def used(self) -> np.ndarray:
        return self.moved.placed(self.measurement.sample.measured) & self.moved.inside

    @cached_property
    def variance(self) -> float:
        """That of a typical pixel of the `light`."""
        m = self.measurement
        return float(np.mean((m.deviation / self.unit) ** 2))

    @cached_property
    def trust(self) -> np.ndarray:
        """1 where the frame agrees with the first, and 0 where it has no measured pixel."""
        return self.used * self.variance / (self.variance + self.match.excess / self.gain**2)

    @property
    def stripes(self) -> np.ndarray:
        """The ``(C, axes)`` standard deviations of the offsets of the lines of the `light`."""
        stripes = self.measurement.conditions.camera.correlation.stripes
        return np.outer(1 / self.unit, stripes or np.zeros(len(self.moved.shape)))

    def converted(self, own: np.ndarray) -> np.ndarray:
        """This frame's scene without its offset, on the first's pixels and in its units."""
        return (self.moved.placed(own) - self.match.ground) / self.gain

    def ends(self) -> np.ndarray:
        """Those of its scale, as `converted` gives them in each channel."""
        scale, offset = self.measurement.conditions.scale, self.measurement.conditions.camera.offset
        ends = np.array([[scale.low], [scale.high]]) - offset - self.ground
        return ends / self.gain.ravel()

    @property
    def ground(self) -> np.ndarray:
        """The typical one of each channel."""
        return np.median(self.match.ground.reshape(len(self.gain), -1), 1)


@dataclass(frozen=True, eq=False)
class Fusion:
    """Answers a solver as one `Measurement` does.

    Attributes:
        matches: Those of the frames after the first. With None, a frame is left out.
        own_scale: Whether the first frame's scale stands, as it does if the user gave it.
    """

    measurements: Sequence[Measurement]
    matches: Sequence[Match | None]
    own_scale: bool

    @cached_property
    def members(self) -> dict[int, Member]:
        shape = self.measurements[0].sample.y.shape
        same = Alignment((0.0,) * (len(shape) - 1), (1.0,) * shape[0])
        matches = Match(same, np.zeros(shape), np.zeros(shape), 0), *self.matches
        members = {}
        for k, (m, match) in enumerate(zip(self.measurements, matches, strict=True)):
            if match is not None:
                model = m.sample.model
                moved = Moved(model.physics, match.alignment.shift, shape[1:], model.gain)
                members[k] = Member(m, match, moved)
        return members

    @cached_property
    def conditions(self) -> Conditions:
        """The first frame's, on a scale that holds what the others see too, and as finely."""
        own = self.measurements[0].conditions
        if self.own_scale:
            return own
        widths = [member.measurement.scale.resolution for member in self.members.values()]
        own = replace(own, scale=replace(own.scale, resolution=tuple(np.min(widths, 0).tolist())))
        ends = own.camera.offset + np.array([member.ends() for member in self.members.values()])
        low = min(own.scale.low, max(float(ends.min()), own.scale.floor))
        return replace(own, scale=replace(own.scale, low=low, high=float(ends.max())))

    @property
    def span(self) -> float:
        return self.conditions.scale.high - self.conditions.scale.low

    @property
    def unit(self) -> float:
        return self.span * self.measurements[0].sample.model.gain

    @cached_property
    def model(self) -> StackedModel:
        members = self.members.values()
        return StackedModel(
            [member.measurement.sample.model for member in members],
            [member.moved for member in members],
            np.array([self.span**2 / member.variance for member in members]),
        )

    @cached_property
    def cover(self) -> np.ndarray:
        """Each frame's share of what is known at each pixel."""
        trust = np.array([smooth(member.trust, _FADE) for member in self.members.values()])
        trust[0] += 1e-3  # Where no frame has measured anything, the first stands for all.
        trust *= self.model.shares.reshape(-1, *(1,) * (trust.ndim - 1))
        return trust / trust.sum(0)

    @cached_property
    def seen(self) -> np.ndarray:
        """The pixels that any frame has measured."""
        return np.any([member.used for member in self.members.values()], 0)

    @cached_property
    def points(self) -> Tensor | None:
        """Those of the frame that sees each place best, fitted to all, in the units of x.

        Frames that each kept their own would disagree wherever one had missed a point.
        """
        model, members = self.model, self.members.values()
        guess, best = np.zeros(self.cover.shape[1:]), self.cover.sum(1).argmax(0)
        for k, member in enumerate(members):
            if (sample := member.measurement.sample).points is not None:
                own = member.moved.placed(model.array(sample.model.crop(sample.points)))
                guess += (best == k) * member.moved.inside * own / (member.unit * self.span)
        if not guess.any():
            return None
        shares = (model.shares / model.shares.max()).tolist()
        fit = PointFit(
            model,
            np.concatenate([member.light - self._low for member in members]) / self.span,
            np.concatenate([w * member.trust for w, member in zip(shares, members, strict=True)]),
        )
        # A point may move into the next pixel, as it does by a fraction of the shift.
        guide = guess + 0.2 * ndimage.uniform_filter(guess, 3, axes=spatial_axes(guess)).clip(0)
        start, guide = (centred(model.tensor(p), model.physics.sharp_shape) for p in (guess, guide))
        refined = fit.refined(start, guide, _POINT_STEPS)
        # A doubtful point was given only a share of its light, and must not win the rest back.
        before, after = (smooth(model.array(own), 1) for own in (start, refined))
        return refined * model.tensor((_POINT_GROWTH * before / after.clip(1e-30)).clip(0, 1))

    @cached_property
    def frames(self) -> list[Measurement]:
        """Each member's measurement with the common points, and the first's on the common scale."""
        frames = []
        for k, member in enumerate(self.members.values()):
            m, points = member.measurement, self.points
            if points is not None:
                points = self.model.own(k, points) * self.model.tensor(self.span * member.unit)
            if points is not None or m.sample.points is not None:
                m = replace(m, sample=replace(m.sample, points=points))
            frames.append(m if k else replace(m, conditions=self.conditions))
        return frames

    @cached_property
    def problem(self) -> Problem:
        model, first = self.model, self.frames[0].problem
        pairs = zip(members := self.members.values(), self.frames, strict=True)
        maps = zip(*(self._maps(member, frame) for member, frame in pairs), strict=True)
        light, precision, grain, clipped, start, background = map(np.array, maps)

        def stacked(planes: np.ndarray) -> Tensor:
            return model.tensor(np.concatenate(list(planes)))

        y = stacked(light / self.span) - self._low / self.span * model.flat
        y = y if self.points is None else y - model.A(self.points)
        start = (self.cover * start).sum(0)
        grain = (self.cover / grain**2).sum(0) ** -0.5
        # A bound says nothing new where another frame has the value, and would only slow the steps.
        precision, clipped = precision * ~(clipped & self.seen), clipped & ~self.seen
        return replace(
            first,
            model=model,
            y=y,
            sigma=self.frames[0].strength * model.sigma,
            weights=stacked(precision * (model.sigma * self.span) ** 2),
            grain=stacked(np.broadcast_to(grain, light.shape)) if np.ptp(grain) > 1e-3 else None,
            clipped=stacked(clipped) > 0 if clipped.any() else None,
            start=model.to_scene(model.tensor((start - self._low) / self.span)).maximum(
                first.lower
            ),
            background=stacked(background / self.span),
            frames=model.count,
            correlation=None,  # Each frame's noise counts as white, at the peak of its spectrum.
            stripes=Stripes.of(
                y, np.concatenate([member.stripes for member in members]) / self.span
            ),
        )

    @property
    def point_light(self) -> Tensor | float:
        return 0.0 if self.points is None else self.model.A(self.points)

    def conserved(self, x: Tensor) -> Tensor:
        """``x``, with the light that its residual still holds."""
        first = self.frames[0]
        if "faint_light" in first.given.stages and x.ndim == 4:
            x = with_faint_light(self.problem, x, self.points is not None, self.widths[-1])
        own = self.model.own(0, x)
        return x + self.model.to_scene(first.sample.model.crop(first.balanced(own) - own))

    def scene(self, x: Tensor) -> np.ndarray:
        return self._shown.scene(self.model.own(0, x))

    def shrunk(self, shrinkage: Tensor) -> Self:
        """A copy whose `scene` is shrunk towards the first frame."""
        other = copy.copy(self)
        vars(other)["_shown"] = self._shown.shrunk(self.model.own(0, shrinkage).clamp(0, 1))
        return other

    @property
    def untouched(self) -> np.ndarray:
        return self._shown.untouched

    @property
    def strength(self) -> float:
        return self.measurements[0].strength

    @property
    def widths(self) -> tuple[float, ...]:
        return self.frames[0].widths

    @property
    def given(self) -> Assumptions:
        return self.measurements[0].given

    @property
    def binning(self) -> tuple[int, ...]:
        return self.frames[0].binning

    def over_sensors(self, x: Tensor) -> list[tuple[np.ndarray, np.ndarray]]:
        """Pixels that lie beyond the first frame count as left out."""
        maps = [m.judged(np.full(m.sample.y.shape, np.nan)) for m in self.measurements]
        for k, frame, misfit in zip(self.members, self.frames, self.misfits(x), strict=True):
            maps[k] = frame.judged(misfit)
        return maps

    def misfits(self, x: Tensor) -> list[np.ndarray]:
        """For each member, y − A x on its own pixels and in its units."""
        misfits = np.split(self.model.array(self.problem.residual(x)), len(self.members))
        pairs = zip(self.members.values(), misfits, strict=True)
        return [member.moved.returned(self.span * member.unit * own) for member, own in pairs]

    def goodness(self, x: Tensor) -> dict[str, float]:
        """That of the frame that fits worst."""
        each = map(Measurement.goodness_of, self.frames, self.misfits(x))
        return max(each, key=lambda found: found["misfit"])

    def settings(self) -> dict[str, Any]:
        """The first frame's, with what differs from frame to frame as lists."""
        each = [m.settings() for m in self.measurements]
        found: dict[str, list[Any]] = {name: [None] * len(each) for name in PER_FRAME}
        for (k, member), share in zip(self.members.items(), self.model.shares, strict=True):
            gain, offsets = member.gain.ravel(), [each[i]["offset"] for i in (0, k)]
            offset = member.ground + offsets[1] - gain * offsets[0]
            found["shifts"][k], found["shares"][k] = member.match.alignment.shift, float(share)
            found["gains"][k], found["offsets"][k] = (v.squeeze().tolist() for v in (gain, offset))
        left_out = sum((Counter(own["left_out"]) for own in each), Counter())
        return self.frames[0].settings() | found | {"left_out": dict(left_out), "frames": each}

    @cached_property
    def _shown(self) -> Measurement:
        """The first frame, whose blank regions keep their value only where no frame sees them."""
        first, causes = self.frames[0], self.frames[0].sample.left_out
        if "blank" not in causes:
            return first
        causes = causes | {"blank": causes["blank"] & ~self.seen}
        return replace(first, sample=replace(first.sample, left_out=causes))

    @property
    def _low(self) -> float:
        return self.conditions.scale.low - self.conditions.camera.offset

    @staticmethod
    def _maps(member: Member, frame: Measurement) -> tuple[np.ndarray, ...]:
        """What the ``frame``'s own problem has found, on the first's pixels and in its units."""
        problem, sample, moved = frame.problem, frame.sample, member.moved

        def placed(values: Tensor | None) -> np.ndarray:
            whole = sample.model.like if values is None else values.expand_as(problem.y)
            return moved.placed(sample.model.array(whole))

        weights = placed(problem.weights) * moved.inside
        variance = (frame.deviation / member.unit) ** 2
        precision = weights / (variance + weights * member.match.excess / member.gain**2)
        low = frame.conditions.scale.low - frame.conditions.camera.offset
        start = low + frame.span * sample.model.array(sample.model.crop(problem.start))
        return (
            member.light * moved.inside,
            precision,
            placed(problem.grain),
            moved.placed(sample.clipped) & moved.inside,
            member.converted(start),
            moved.placed(sample.background) / member.unit,
        )
