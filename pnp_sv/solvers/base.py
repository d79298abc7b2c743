"""The one loop that every solver runs in."""

import copy
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from itertools import product
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from deepinv.physics import LinearPhysics
from torch import Tensor

from pnp_sv.devices import pick_device
from pnp_sv.physics.noise import PoissonGaussian
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.solvers.arrays import Layout
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.model import model_of
from pnp_sv.solvers.preparation import prepare
from pnp_sv.solvers.problem import Problem, rms
from pnp_sv.solvers.screening import Assumptions

logger = logging.getLogger("pnp_sv")

# In standard units a scene lies within [0, 1], and a sharpened point within the area of a PSF.
_DIVERGED = 1e8


class DivergenceError(ValueError):
    """An iteration ran away from the data."""


class Step(NamedTuple):
    """What an algorithm yields: its estimate, and what it knows of it at no extra cost."""

    x: Tensor
    converged: bool
    residual: Tensor | None = None
    objective: float | None = None


@dataclass(frozen=True)
class Record:
    """One iteration. ``residual`` is the rms of y − A x, in the units of y."""

    part: int
    iteration: int
    residual: float
    objective: float | None
    inner_steps: int
    seconds: float


@dataclass(frozen=True)
class Progress(Record):
    """What a callback receives. ``fraction`` is the share of the work that is done."""

    fraction: float
    estimate: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Result:
    """A restored image, and how it came about.

    Each image of a batch, and each channel that is not part of a colour image, is a part with
    settings of its own. ``settings`` describes the first part, and ``parts`` all of them.
    """

    image: Any
    history: list[Record]
    converged: bool
    parts: list[dict[str, Any]]

    @property
    def settings(self) -> dict[str, Any]:
        return self.parts[0]

    @property
    def noise(self) -> float | PoissonGaussian:
        return self.settings["noise"]


class Solver(ABC):
    """Restores measurements made through ``physics``. A subclass writes `iterate`.

    Args:
        physics: One of our operators, or any of deepinv's linear ones.
        noise: A standard deviation in the units of y, or a `PoissonGaussian`. By default it is
            estimated from each image.
        strength: Regularise as though the noise were this many times larger.
        iterations: How many to run at most. By default the solver decides.
        resolution: Restore to a round Gaussian spot of this FWHM in pixels, the same across the
            field, rather than as sharp as the data allow in each direction.
        background: Light that is not from the scene, as a number or an image in the units of y.
            It is left out of the result.
        nonnegative: Keep the scene above zero, or above a dark background, where the data allow.
        saturation: Pixels at or above this value are left out. By default it is detected.
        screen: Look for saturated pixels, hot pixels and outstandingly bright sources.
        data_range: The values that a prior sees as 0 and 1. By default they follow the image.
        colour: Whether three channels are RGB, or unrelated images.
        device: Where to compute. By default, where y is; ``"auto"`` takes CUDA if there is one.
        dtype: The working precision.
    """

    #: Whether stopping early is what regularises it. Planes and blocks must then stop together.
    stops_early: ClassVar[bool] = False

    def __init__(
        self,
        physics: LinearPhysics,
        *,
        noise: float | PoissonGaussian | None = None,
        strength: float = 1.0,
        iterations: int | None = None,
        resolution: float = 0.0,
        background: Any = 0.0,
        nonnegative: bool = True,
        saturation: float | None = None,
        screen: bool = True,
        data_range: tuple[float, float] | None = None,
        colour: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if not isinstance(physics, LinearPhysics):
            raise ValueError(
                f"got {type(physics).__name__} as the physics; give a linear operator, such as "
                "ShiftVaryingBlur(psfs, shape=(H, W))"
            )
        if noise is not None and not isinstance(noise, PoissonGaussian):
            noise = PoissonGaussian(0, number("noise", noise, zero=True))
        if iterations is not None and number("iterations", iterations) % 1:
            raise ValueError(f"got iterations={iterations}; give a whole number")
        if data_range is not None:
            number("the span of data_range", data_range[1] - data_range[0])
        self.physics, self.colour, self.dtype = physics, colour, dtype
        # "auto" is decided where the work is done, which may be another machine.
        self.device = device if device in (None, "auto") else pick_device(device)
        self.background = background
        self.iterations = None if iterations is None else int(iterations)
        self.assumptions = Assumptions(
            noise=noise,
            strength=number("strength", strength),
            resolution=number("resolution", resolution, zero=True),
            nonnegative=nonnegative,
            saturation=saturation,
            screen=screen,
            data_range=data_range,
        )

    @abstractmethod
    def iterate(self, problem: Problem) -> Iterator[Step]:
        """Yield ever better estimates. The loop ends at convergence or at the `budget`."""

    def budget(self, problem: Problem) -> int:
        """The most iterations to run, unless the user says."""
        return 100

    def reconstruct(self, y: Any, *, weights: Any = None) -> Any:
        """The restored image: floats of the same kind, layout and units as ``y``."""
        return self.solve(y, weights=weights).image

    @torch.no_grad()
    def solve(
        self, y: Any, *, weights: Any = None, callback: Callable[[Progress], object] | None = None
    ) -> Result:
        """Restore ``y``, and report how it went.

        ``weights`` is a mask, or each pixel's share of trust: its noise variance is divided by
        it, and 0 leaves it out. ``callback`` is called after each iteration.
        """
        layout, started = self._layout(y), time.perf_counter()
        history, planes = [], []
        parts: list[dict[str, Any]] = []
        for measurement, count in self._parts(layout, y, weights):
            for progress in self._run(measurement, len(parts), count, started):
                history.append(Record(*(getattr(progress, field.name) for field in fields(Record))))
                if callback is not None:
                    callback(progress)
            planes.append(progress.estimate())
            parts.append(measurement.problem.chosen)
        batch = layout.shape[0] if len(layout.shape) == 4 else 1
        image = np.concatenate(planes).reshape(batch, -1, *planes[0].shape[1:])
        return Result(layout.unpack(image), history, all(p["converged"] for p in parts), parts)

    def through(self, physics: LinearPhysics) -> Self:
        """A copy for another operator, which shares any weights that are loaded."""
        other = copy.copy(self)
        other.physics = physics
        return other

    @torch.no_grad()
    def assess(self, y: Any, *, weights: Any = None) -> list[dict[str, Any]]:
        """The noise and the levels that `solve` would choose for each part, without solving."""
        return [part.problem.chosen for part, _ in self._parts(self._layout(y), y, weights)]

    def _layout(self, y: Any) -> Layout:
        return Layout.of(y, self.physics.shape if isinstance(self.physics, BlurOperator) else None)

    def _parts(self, layout: Layout, y: Any, weights: Any) -> Iterator[tuple[Measurement, int]]:
        """Each part of ``y`` that is solved on its own, with the number of parts."""
        data, background = layout.pack(y), layout.pack(self.background, "background")
        trust = layout.pack(1 if weights is None else weights, "weights")
        if not (np.isfinite(trust) & (trust >= 0)).all() or not np.isfinite(background).all():
            raise ValueError("weights must be finite and not negative, and the background finite")
        channels = size = data.shape[1]
        if isinstance(self.physics, BlurOperator):
            if self.physics.channels not in (1, channels):
                raise ValueError(
                    f"got {channels} channels; the operator has {self.physics.channels}"
                )
            size = 3 if self.colour and channels == 3 else 1
            if any(self.physics.offset):
                background = background + np.reshape(self.physics.offset, (-1, 1, 1))
        device = layout.device if self.device is None else pick_device(self.device)
        like = torch.ones(1, size, *data.shape[2:], dtype=self.dtype, device=device)
        for image, first in product(range(len(data)), range(0, channels, size)):
            physics = self.physics.channel(first) if size < channels else self.physics
            model = model_of(physics, like, self.assumptions.gain)
            maps = (part[image, first : first + size] for part in (data, trust, background))
            yield prepare(model, self.assumptions, *maps), len(data) * channels // size

    def _run(
        self, measurement: Measurement, part: int, parts: int, started: float
    ) -> Iterator[Progress]:
        problem = measurement.problem
        if left_out := problem.chosen["left_out"]:
            counts = ", ".join(f"{n} {cause}" for cause, n in left_out.items())
            logger.warning("pixels left out of the fit: %s", counts)
        budget = self.iterations or self.budget(problem)
        unit = problem.scale * problem.model.gain
        for iteration, step in enumerate(self.iterate(problem), 1):
            if not step.x.abs().max() < _DIVERGED:
                raise DivergenceError(
                    f"{type(self).__name__} diverged at iteration {iteration}. Likely causes: a "
                    "prior that returns NaN or amplifies its input, too long a step, or an "
                    "A_adjoint that is not the transpose of A (see check_operator)"
                )
            residual = problem.residual(step.x) if step.residual is None else step.residual
            last = step.converged or iteration >= budget
            problem.chosen |= {
                "iterations": iteration,
                "applications": problem.model.applications,
                "converged": step.converged and problem.converged,
            }
            yield Progress(
                part=part,
                iteration=iteration,
                residual=unit * rms(residual * (problem.weights > 0)),
                objective=step.objective,
                inner_steps=problem.inner_steps,
                seconds=time.perf_counter() - started,
                fraction=(part + (1 if last else iteration / budget)) / parts,
                estimate=partial(measurement.scene, step.x),
            )
            if last:
                return


def number(name: str, value: Any, *, zero: bool = False) -> float:
    """``value`` as a finite float above zero, or at zero if that is allowed."""
    try:
        result = float(value)
    except (TypeError, ValueError):
        result = math.nan
    if not (0 < result < math.inf or (zero and result == 0)):
        raise ValueError(
            f"got {name}={value!r}; give a {'non-negative' if zero else 'positive'} number"
        )
    return result
