"""What every solver shares: its settings, and the way from a user's arrays to measurements."""

import copy
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import partial
from itertools import chain, product
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.devices import has_double, pick_device
from pnp_sv.base.gradients import wants_gradient
from pnp_sv.base.notes import Topic, collected_notes, note
from pnp_sv.kernels.compiler import switched_on, torch_only
from pnp_sv.physics.lineage import LinearPhysics
from pnp_sv.physics.model import ForwardModel, forward_model, operator_info
from pnp_sv.physics.mosaic import Mosaic
from pnp_sv.sensor import Assumptions, PoissonGaussian, Sample, estimate_conditions
from pnp_sv.sensor.downsampling import FINEST, bin_means, binned, binned_model, supported_binning
from pnp_sv.sensor.stages import SCREENING, STAGES, stage_names
from pnp_sv.solvers.arrays import Layout
from pnp_sv.solvers.frames import Frame, check_operators, each, fused, measured
from pnp_sv.solvers.fusion.measurement import Fusion
from pnp_sv.solvers.loop import Run, steps
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.misfit import Solved, solved_with_misfit
from pnp_sv.solvers.numbers import NOISIEST, number
from pnp_sv.solvers.problem import Problem
from pnp_sv.solvers.results import Progress, Result, Step
from pnp_sv.solvers.tracking import Tracked
from pnp_sv.solvers.verdict import verdicts

# Single precision holds no solution under a greater strength.
_STRONGEST = 1e6
_COARSEST = 1e4  # A resolution, in pixels, that leaves nothing of any frame.
_NEAR_ONE = 0.1, 4  # A scene whose peak lies between these suits a range of 0 to 1.
_OWN = "physics", "noise", "saturation", "background"  # The settings that each frame has.
# The settings that are checked and combined when a solver is built, and not read again.
_FIXED = "noise", "saturation", "screen", "skip", "textbook", "data_range"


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
        resolution: The result is the scene through a Gaussian spot of this FWHM in pixels: one
            number, or one for each axis. By default it is what the optics and the noise support.
            0 is as sharp as the prior draws.
        background: Light that is not from the scene, as a number or an image in the units of y.
            It is left out of the result.
        nonnegative: Keep the scene above darkness, where the data allow. By default it is on.
        saturation: Pixels at or above this value are clipped. By default it is detected.
        screen: Look for faulty and clipped pixels, correlated noise, an offset, a misfit and
            points. Without it, the model is the operator with its stated error, and the noise.
        skip: The names of single stages to leave out, from `pnp_sv.sensor.stages.STAGES`.
        textbook: Run the published algorithm and nothing else. The operator is exact, the noise is
            white, ``data_range`` is 0 to 1, and there is no stage, bound or ``resolution`` unless
            you give one. By default it is on for an operator that is not a camera's.
        data_range: The values that a prior sees as 0 and 1. By default they follow the image.
        colour: Whether three channels are RGB, or unrelated images, as a volume's always are.
        device: Where to compute. By default, where y is; ``"auto"`` takes CUDA if there is one.
        dtype: The working precision.
    """

    #: Whether stopping early is what regularises it. Planes and blocks must then stop together.
    stops_early: ClassVar[bool] = False
    #: Whether it can restore a part of the frame on its own.
    works_in_blocks: ClassVar[bool] = True
    #: Whether it can restore several frames together.
    fuses: ClassVar[bool] = True
    #: The stages that do not suit it.
    skips: ClassVar[frozenset[str]] = frozenset()
    _kernels = True

    physics: LinearPhysics
    _: KW_ONLY
    noise: float | PoissonGaussian | None = None
    strength: float = 1.0
    iterations: int | None = None
    resolution: float | Sequence[float] | None = None
    background: Any = 0.0
    nonnegative: bool | None = None
    saturation: float | None = None
    screen: bool = True
    skip: str | Iterable[str] = ()
    textbook: bool | None = None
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
        self.skip = tuple(sorted(stage_names(self.skip)))
        skipped = {*self.skip, *self.skips, *(() if self.screen else SCREENING)}
        if len(rows) > 1:  # Frames are aligned on their own pixels.
            skipped.add("downsampling")
        stages = frozenset(() if self.textbook else STAGES.keys() - skipped)
        first, *others = (Frame.of(k, stages, *row) for k, row in enumerate(rows, 1))
        data_range = (0.0, 1.0) if self.textbook and self.data_range is None else self.data_range
        self.given = replace(first.given, data_range=data_range)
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
        if (widths := self.resolution) is not None:
            width = partial(number, "resolution", zero=True, most=_COARSEST)
            checked = tuple(map(width, np.ravel(widths).tolist()))
            self.resolution = checked if np.ndim(widths) else checked[0]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "given" in vars(self):
            raise AttributeError(
                f"a solver's {name} is fixed when it is built; build another with {name}=…"
            )
        super().__setattr__(name, value)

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
        ys = measured(y, self.others)
        gradients = torch.is_grad_enabled() and self._carries_gradients(ys)
        with self.computing(gradients), collected_notes(log=True) as notes:
            result = Run(self, y, callback, uncertainty).result(weights)
            for text in verdicts(result.parts):
                note(text, Topic.DIAGNOSIS)
        return replace(result, notes=list(dict.fromkeys(notes)))

    def solved_once_or_twice(
        self, measurement: Measurement | Fusion, solve: Callable[[Measurement | Fusion], Step]
    ) -> Solved:
        """Call ``solve`` on a measurement, and again if that shows a misfit which should count."""
        fixed = self.stops_early and self.iterations  # The noise would decide nothing.
        if "misfit" not in measurement.given.stages or fixed:
            return Solved(measurement, solve(measurement))
        return solved_with_misfit(measurement, solve)

    def solved(self, problem: Problem) -> Step:
        """The algorithm's last step."""
        return deque(steps(self, problem), 1)[0][0]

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
        parts = zip(*map(type(self).samples, frames, ys, trusts), strict=True)
        read = (list(map(type(self)._measurement, frames, samples)) for samples in parts)
        if not self.others:
            found = chain.from_iterable(read)
            return self._tracked(found, ys[0]) if self._carries_gradients(ys) else found
        total = math.prod(counts[0]) // self.together(counts[0][1])
        return fused(read, total, self.others, self.given.data_range is not None)

    def _measurement(self, sample: Sample) -> Measurement:
        textbook, given = self._is_textbook(sample.model), self.given
        given = replace(given, stages=frozenset()) if textbook else given
        conditions = estimate_conditions([sample], given)
        if textbook and given.data_range is None:
            # The user did not ask for a range of 0 to 1, so it holds only if the data are near it.
            scale = conditions.scale
            if _NEAR_ONE[0] < max(-scale.low, scale.high) < _NEAR_ONE[1]:
                given = replace(given, data_range=(0.0, 1.0))
                conditions = estimate_conditions([sample], replace(given, camera=conditions.camera))
        widths = self._widths(sample.y.ndim - 1)
        widths = (0.0,) * (sample.y.ndim - 1) if textbook and widths is None else widths
        nonnegative = not textbook if self.nonnegative is None else self.nonnegative
        return Measurement(sample, conditions, given, self.strength, nonnegative, widths, textbook)

    def _is_textbook(self, model: ForwardModel) -> bool:
        return bool(self.textbook) or not (
            model.is_camera or (self.textbook is False and model.carries_light)
        )

    def _widths(self, axes: int) -> tuple[float, ...] | None:
        """The ``resolution`` along each axis, if it was given."""
        if self.resolution is None:
            return None
        if np.shape(self.resolution) not in ((), (1,), (axes,)):
            raise ValueError(
                f"got resolution={self.resolution} for {axes} axes; give one FWHM, or one for each"
            )
        return tuple(np.broadcast_to(self.resolution, axes).tolist())

    def binning(self, physics: LinearPhysics) -> tuple[int, ...]:
        """The pixels of one channel's operator that are solved as one, along each axis."""
        if self.given.binning is not None or "downsampling" not in self.given.stages:
            return self.given.binning or ()
        factors = supported_binning(physics)
        if factors and (widths := self._widths(len(factors))) is not None:
            finest = np.divide(widths, FINEST) + 1e-6
            factors = tuple(np.minimum(factors, finest).clip(1).astype(int).tolist())
        return factors if max(factors, default=1) > 1 else ()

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
        for name, value in attributes.items():
            if not hasattr(self, name):
                raise TypeError(f"got {name}=, which a {type(self).__name__} does not have")
            setattr(other, name, value)
        return other

    def portable(self, channels: int) -> Self:
        """A copy for a worker: with any weights read in, and without what each task brings."""
        others = self.others and tuple(Frame(frame.physics, Assumptions()) for frame in self.others)
        return self.changed(
            background=0.0, given=Assumptions(), others=others, _kernels=switched_on()
        )

    @contextmanager
    def computing(self, gradients: bool = False) -> Iterator[None]:
        """The modes of torch that a solve needs, whichever the caller is in.

        Its precision is its ``dtype``, and what it keeps may serve a later solve with gradients.
        The compiled kernels are off if they were where the solver was made `portable`.
        """
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.set_grad_enabled(gradients))
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
                modes.enter_context(torch.autocast(device, enabled=False))
            if not self._kernels:
                modes.enter_context(torch_only())
            yield

    def identity(self) -> dict[str, Any]:
        """All that decides the results of a `portable` solver."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def describe(self) -> dict[str, Any]:
        """What the recorded settings should say of the solver itself."""
        return {}

    def layout(self, y: Any) -> Layout:
        return Layout.of(y, operator_info(self.physics).shape)

    def together(self, channels: int) -> int:
        """How many of an image's channels are solved as one part."""
        physics = operator_info(self.physics)
        if isinstance(physics, Mosaic) and channels > 1:
            raise ValueError(f"got {channels} channels; give a mosaic as (H, W) or (B, 1, H, W)")
        if physics.channels not in (1, channels):
            raise ValueError(f"got {channels} channels; the operator has {physics.channels}")
        colour = self.colour and channels == 3 and len(physics.shape or ()) != 3
        return channels if physics.mixes_channels or colour else 1

    def samples(self, y: Any, weights: Any = None) -> Iterator[Sample]:
        """Each part of ``y`` that is solved on its own, beside its operator."""
        layout, physics, given = self.layout(y), operator_info(self.physics), self.given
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
                model = forward_model(own, like)
                maps = (part[image, first : first + size] for part in (data, trust, background))
                raw, wanted, ground = (np.broadcast_to(m, model.like.shape[1:]) for m in maps)
                offset = np.reshape(operator_info(own).offset, (-1, *(1 for _ in frame)))
                sample = Sample.of(
                    model,
                    raw,
                    wanted,
                    model.sampling.interpolated(ground) + offset,
                    saturation=given.saturation,
                    suspected=given.camera.saturation if given.camera else np.inf,
                    screen="faults" in given.stages and not self._is_textbook(model),
                )
                if factors := self.binning(own):
                    sample = binned(sample, binned_model(own, like, factors), factors)
                if "points" in given.stages and not self._is_textbook(model):
                    sample = sample.with_points()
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
            physics = (
                operator_info(self.physics).channel(first) if size < channels else self.physics
            )
            if factors := part.sample.binning:
                model = binned_model(physics, own[None].to(part.model.like), factors)
                own = bin_means(own, factors)
            else:
                model = forward_model(physics, part.model.like)
            settings = {field.name: getattr(part, field.name) for field in fields(part)}
            wanted = own.requires_grad or model.learns
            yield Tracked(**settings, y=own, learning=model) if wanted else part
