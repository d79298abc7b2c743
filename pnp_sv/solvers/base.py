"""The one loop that every solver runs in."""

import copy
import logging
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from itertools import chain, count, product
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.channels import repeats_gray
from pnp_sv.devices import has_double, pick_device
from pnp_sv.gradients import change, plain, wants_gradient
from pnp_sv.notes import held_notes
from pnp_sv.physics.lineage import LinearPhysics
from pnp_sv.physics.model import described, model_of
from pnp_sv.physics.mosaic import Mosaic
from pnp_sv.sensor import Given, PoissonGaussian, Sample, estimate
from pnp_sv.solvers.arrays import Layout
from pnp_sv.solvers.frames import Frame, check_operators, each, fused, measured
from pnp_sv.solvers.fusion import Fusion
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.numbers import NOISIEST, number
from pnp_sv.solvers.problem import Problem, rms
from pnp_sv.solvers.results import Progress, Record, Result, Step
from pnp_sv.solvers.tracking import Tracked
from pnp_sv.solvers.uncertainty import DRAWS, deviation

logger = logging.getLogger("pnp_sv")

# In standard units a scene lies within [0, 1], and a sharpened point within the area of a PSF.
_DIVERGED = 1e8
# Single precision holds no solution under a greater strength.
_STRONGEST = 1e6
_COARSEST = 1e4  # A resolution, in pixels, that leaves nothing of any frame.
_OWN = "physics", "noise", "saturation", "background"  # The settings that each frame has.


class DivergenceError(ValueError):
    """An iteration ran away from the data."""


@dataclass(eq=False)
class Solver(ABC):
    """Restores measurements made through ``physics``. A subclass writes `iterate`.

    Args:
        physics: One of our operators, or any of deepinv's linear ones. For several frames of one
            scene, a list of ours. y is then a list too, and ``noise``, ``background``,
            ``saturation`` and ``weights`` may be. The attributes keep those of the first frame.
        noise: A standard deviation in the units of y, or a `PoissonGaussian`. By default it is
            estimated from each image. ``screen`` raises one that the image shows to be too low.
        strength: Regularise as though the noise were this many times larger.
        iterations: How many to run at most. By default the solver decides.
        resolution: Restore to a round Gaussian spot of this FWHM in pixels, the same across the
            field, rather than as sharp as the data allow in each direction.
        background: Light that is not from the scene, as a number or an image in the units of y.
            It is left out of the result.
        nonnegative: Keep the scene above darkness, where the data allow.
        saturation: Pixels at or above this value are clipped. By default it is detected.
        screen: Look for faulty and clipped pixels, stripes, an offset, the operator's error and
            points. Without it, the model is the operator and the noise.
        data_range: The values that a prior sees as 0 and 1. By default they follow the image.
        colour: Whether three channels are RGB, or unrelated images, as a volume's always are.
            Three equal channels are each restored as gray.
        device: Where to compute. By default, where y is; ``"auto"`` takes CUDA if there is one.
        dtype: The working precision.
    """

    #: Whether stopping early is what regularises it. Planes and blocks must then stop together.
    stops_early: ClassVar[bool] = False
    #: Whether it can restore a part of the frame on its own.
    works_in_blocks: ClassVar[bool] = True
    #: Whether it can restore several frames together.
    fuses: ClassVar[bool] = True
    #: Whether it fits the data, so that its residual holds little but noise and faint sources.
    fits_data: ClassVar[bool] = True

    physics: LinearPhysics
    _: KW_ONLY
    noise: float | PoissonGaussian | None = None
    strength: float = 1.0
    iterations: int | None = None
    resolution: float = 0.0
    background: Any = 0.0
    nonnegative: bool = True
    saturation: float | None = None
    screen: bool = True
    data_range: tuple[float, float] | None = None
    colour: bool = True
    device: torch.device | str | None = None
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if listed := isinstance(self.physics, list | tuple):
            check_operators(self.physics)
            if len(self.physics) > 1 and not self.fuses:
                raise ValueError(f"{type(self).__name__} restores one frame; for several, use DPIR")
        own = [getattr(self, name) for name in _OWN]
        columns = (each(v, len(own[0]), name) for name, v in zip(_OWN, own, strict=True))
        rows = list(zip(*columns, strict=True)) if listed else [tuple(own)]
        vars(self).update(zip(_OWN, rows[0], strict=True))
        first, *others = (Frame.of(k, self.screen, *row) for k, row in enumerate(rows, 1))
        self.given = replace(first.given, data_range=self.data_range)
        #: Where ``physics`` was a list, the frames after the first.
        self.others = tuple(others) if listed else None
        iterations, ends = self.iterations, self.data_range
        if iterations is not None and number("iterations", iterations) % 1:
            raise ValueError(f"got iterations={iterations}; give a whole number")
        if ends is not None:
            number("the span of data_range", ends[1] - ends[0])
        # "auto" is decided where the work is done, which may be another machine.
        if self.device is not None and self.device != "auto":
            self.device = pick_device(self.device)
        self.iterations = None if iterations is None else int(iterations)
        self.strength = number("strength", self.strength, most=_STRONGEST)
        self.resolution = number("resolution", self.resolution, zero=True, most=_COARSEST)

    @abstractmethod
    def iterate(self, problem: Problem) -> Iterator[Step]:
        """Yield ever better estimates. The loop ends at convergence or at the `budget`."""

    def budget(self, problem: Problem) -> int:
        """The most iterations to run, unless the user says."""
        return 100

    def reconstruct(self, y: Any, *, weights: Any = None) -> Any:
        """The restored image: floats of the same kind, layout and units as ``y``."""
        return self.solve(y, weights=weights).image

    def uncertainty(self, y: Any, *, weights: Any = None) -> Any:
        """A standard deviation for each pixel of `reconstruct`'s image, in its layout and units.

        It covers the noise, and the detail that the blur and the prior have lost. It takes about
        five solves. For the image too, use ``solve(y, uncertainty=True)``.
        """
        with torch.no_grad():
            return self.solve(y, weights=weights, uncertainty=True).uncertainty

    def solve(
        self,
        y: Any,
        *,
        weights: Any = None,
        callback: Callable[[Progress], object] | None = None,
        uncertainty: bool = False,
    ) -> Result:
        """Restore ``y``, and report how it went.

        ``weights`` is a mask, or each pixel's trust: its noise variance is divided by its weight
        over the median one, and 0 leaves it out. ``callback`` is called after each iteration, also
        of the further solves that ``uncertainty`` takes.

        If y is a tensor, the image carries the gradients of y, the operator and the prior.
        """
        started, ys = time.perf_counter(), measured(y, self.others)
        asked: dict[str, Any] = {"weights": weights, "callback": callback}
        if torch.is_grad_enabled() and not self._carries_gradients(ys):
            with torch.no_grad():
                return self.solve(y, uncertainty=uncertainty, **asked)
        layouts = [frame.layout(own) for frame, own in zip(self.frames(), ys, strict=True)]
        batch, channels = layouts[0].counts
        # The blocks of a frame come with a camera, and keep the choice that was made for it.
        in_colour = self.colour and channels == 3 and self.given.camera is None
        if in_colour and repeats_gray(layouts[0].pack(ys[0])):
            return self.changed(colour=False).solve(y, uncertainty=uncertainty, **asked)
        solves = batch * channels // self.together(channels) * (1 + DRAWS * uncertainty)
        stages, history, maps, parts, changes, spreads = count(), [], [], [], [], []

        def run(measurement: Measurement | Fusion, part: int, problem: Problem) -> Progress:
            stage = next(stages), solves
            for progress in self._run(measurement, problem, part, stage, started):
                if problem is measurement.problem:
                    history.append(Record(*(getattr(progress, f.name) for f in fields(Record))))
                if callback is not None:
                    callback(progress)
            return progress

        def again(measurement: Measurement | Fusion, part: int, problem: Problem) -> Tensor:
            with held_notes():  # The first solve has said all that there is to say.
                return run(measurement, part, problem).step.x

        for index, measurement in enumerate(self.measurements(y, weights)):
            settings = measurement.settings() | self.describe()
            if left_out := settings["left_out"]:
                counts = ", ".join(f"{n} {cause}" for cause, n in left_out.items())
                logger.warning("pixels left out of the fit: %s", counts)
            progress = run(measurement, index, measurement.problem)
            step = progress.step
            x = measurement.conserved(step.x)
            if isinstance(measurement, Measurement) and x.requires_grad:
                changes.append(change(measurement.restored(x)))
            with torch.no_grad():
                maps.append((measurement.scene(x), *chain(*measurement.over_sensors(x))))
            converged = step.converged and step.accurate
            outcome = {"iterations": progress.iteration, "converged": converged}
            outcome["applications"] = measurement.problem.model.tally["applications"]
            parts.append(settings | {k: plain(v) for k, v in step.settings.items()} | outcome)
            if uncertainty:
                spreads.append(deviation(measurement, step.x, partial(again, measurement, index)))

        def unpacked(layout: Layout, *planes: np.ndarray) -> Any:
            return layout.unpack(np.concatenate(planes).reshape(batch, -1, *planes[0].shape[1:]))

        wanted = [layouts[0], *(layout for layout in layouts for _ in range(2))]
        image, *over_sensors = map(unpacked, wanted, *maps)
        if changes:
            joined = torch.cat(changes).unflatten(0, (batch, -1))
            image = image + layouts[0].arranged(joined).to(image)
        residual, unused = (over_sensors[::2], over_sensors[1::2]) if self.others else over_sensors
        converged = all(part["converged"] for part in parts)
        spread = unpacked(layouts[0], *spreads) if uncertainty else None
        return Result(image, residual, unused, history, converged, parts, spread)

    def solved(self, problem: Problem) -> Tensor:
        """The algorithm's last estimate."""
        return deque(self._steps(problem), 1)[0][0].x

    def measurements(self, y: Any, weights: Any = None) -> Iterator[Measurement | Fusion]:
        """Each part of ``y`` that is solved on its own, with all that is known of it."""
        frames, ys = self.frames(), measured(y, self.others)
        trusts = [weights] if self.others is None else each(weights, len(frames), "weights")
        counts = [frame.layout(own).counts for frame, own in zip(frames, ys, strict=True)]
        if len({(n, frame.together(n[1])) for frame, n in zip(frames, counts, strict=True)}) > 1:
            raise ValueError(
                f"got frames with {counts} images and channels; give all the same numbers, and "
                "operators that all mix channels or all do not"
            )
        options = (
            self.strength,
            self.nonnegative,
            self.resolution,
            self.given.screen,
            self.fits_data,
        )
        parts = zip(*map(type(self).samples, frames, ys, trusts), strict=True)
        pairs = (zip(frames, samples, strict=True) for samples in parts)
        read = ([Measurement(s, estimate([s], f.given), *options) for f, s in p] for p in pairs)
        if not self.others:
            found = chain.from_iterable(read)
            return self._tracked(found, ys[0]) if self._carries_gradients(ys) else found
        total = math.prod(counts[0]) // self.together(counts[0][1])
        return fused(read, total, self.others, self.given.data_range is not None)

    def frames(self) -> list[Self]:
        """A solver for each frame alone."""
        if self.others is None:
            return [self]
        first = self.changed(others=None)
        return [first] + [
            first.changed(physics=own.physics, given=own.given, background=own.background)
            for own in self.others
        ]

    def through(self, physics: LinearPhysics) -> Self:
        """A copy for another operator, which shares any weights that are loaded."""
        return self.changed(physics=physics)

    def changed(self, **attributes: Any) -> Self:
        """A copy with other values of its attributes."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def portable(self, channels: int) -> Self:
        """A copy for a worker: with any weights read in, and without what each task brings."""
        others = self.others and tuple(Frame(frame.physics, Given()) for frame in self.others)
        return self.changed(background=0.0, given=Given(), others=others)

    def identity(self) -> dict[str, Any]:
        """All that decides the results of a `portable` solver."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def describe(self) -> dict[str, Any]:
        """What the recorded settings should say of the solver itself."""
        return {}

    def layout(self, y: Any) -> Layout:
        return Layout.of(y, described(self.physics).shape)

    def together(self, channels: int) -> int:
        """How many of an image's channels are solved as one part."""
        physics = described(self.physics)
        if isinstance(physics, Mosaic) and channels > 1:
            raise ValueError(f"got {channels} channels; give a mosaic as (H, W) or (B, 1, H, W)")
        if physics.channels not in (1, channels):
            raise ValueError(f"got {channels} channels; the operator has {physics.channels}")
        colour = self.colour and channels == 3 and len(physics.shape or ()) != 3
        return channels if physics.mixes_channels or colour else 1

    def samples(self, y: Any, weights: Any = None) -> Iterator[Sample]:
        """Each part of ``y`` that is solved on its own, beside its operator."""
        layout, physics, given = self.layout(y), described(self.physics), self.given
        data, background = layout.pack(y), layout.pack(self.background, "background")
        trust = layout.pack(1 if weights is None else weights, "weights")
        if not (np.isfinite(trust) & (trust >= 0) & (abs(background) <= NOISIEST)).all():
            raise ValueError(
                "weights must be finite and not negative, and the background finite and within "
                f"{NOISIEST:g}"
            )
        (batch, channels), frame = data.shape[:2], data.shape[2:]
        size = self.together(channels)
        device = layout.device if self.device is None else pick_device(self.device)
        if self.dtype == torch.float64 and device is not None and not has_double(device):
            raise ValueError(f"{device} has no float64; leave out dtype, or use another device")
        like = torch.ones(1, size, *frame, dtype=self.dtype, device=device)
        for image, first in product(range(batch), range(0, channels, size)):
            with torch.no_grad():
                own = physics.channel(first) if size < channels else self.physics
                model = model_of(own, like)
                maps = (part[image, first : first + size] for part in (data, trust, background))
                raw, wanted, ground = (np.broadcast_to(m, model.like.shape[1:]) for m in maps)
                offset = np.reshape(described(own).offset, (-1, *(1 for _ in frame)))
                sample = Sample.of(
                    model,
                    raw,
                    wanted,
                    model.interpolated(ground) + offset,
                    saturation=given.saturation,
                    suspected=given.camera.saturation if given.camera else np.inf,
                    screen=given.screen,
                )
            yield sample

    def _carries_gradients(self, ys: Sequence[Any]) -> bool:
        if not torch.is_grad_enabled() or not isinstance(ys[0], Tensor):
            return False
        operators = (frame.physics for frame in self.frames())
        given = [*ys, *(t for own in operators for t in (*own.parameters(), *own.buffers()))]
        if self.others and any(map(wants_gradient, given)):
            raise ValueError("several frames pass no gradient; solve them under torch.no_grad()")
        return not self.others

    def _tracked(self, parts: Iterable[Measurement], y: Tensor) -> Iterator[Measurement]:
        """The ``parts`` of ``y``, each tied to the tensors that want gradients."""
        layout = self.layout(y)
        size, channels = self.together(layout.counts[1]), layout.counts[1]
        for index, (part, own) in enumerate(zip(parts, layout.planes(y).split(size), strict=True)):
            first = index * size % channels
            physics = described(self.physics).channel(first) if size < channels else self.physics
            model = model_of(physics, part.model.like)
            settings = {field.name: getattr(part, field.name) for field in fields(part)}
            wanted = own.requires_grad or model.learns
            yield Tracked(**settings, y=own, learning=model, given=self.given) if wanted else part

    def _run(
        self,
        measurement: Measurement | Fusion,
        problem: Problem,
        part: int,
        stage: tuple[int, int],
        started: float,
    ) -> Iterator[Progress]:
        """``stage`` is the place of this solve among all of the call, and their number."""

        def scene(x: Tensor) -> np.ndarray:
            return measurement.scene(measurement.conserved(x))

        # A mosaic's holes do not count.
        unit = plain(measurement.unit) / float(problem.model.sites.mean()) ** 0.5
        for iteration, (step, done) in enumerate(self._steps(problem), 1):
            residual = problem.residual(step.x) if step.residual is None else step.residual
            yield Progress(
                part=part,
                iteration=iteration,
                residual=unit * rms(residual * (problem.weights > 0)),
                objective=step.objective,
                inner_steps=problem.model.tally["inner_steps"],
                seconds=time.perf_counter() - started,
                fraction=(stage[0] + done) / stage[1],
                step=step,
                estimate=partial(scene, step.x),
            )

    def _steps(self, problem: Problem) -> Iterator[tuple[Step, float]]:
        """Each step of the algorithm, with the share of its work that is done."""
        budget = self.iterations or self.budget(problem)
        for iteration, step in enumerate(self.iterate(problem), 1):
            if not all(abs(end) < _DIVERGED for end in step.x.detach().aminmax()):
                raise DivergenceError(
                    f"{type(self).__name__} diverged at iteration {iteration}. Likely causes: a "
                    "prior that returns NaN or amplifies its input, too long a step, or an "
                    "A_adjoint that is not the transpose of A (see check_operator)"
                )
            last = step.converged or iteration >= budget
            yield step, 1 if last else iteration / budget
            if last:
                return
