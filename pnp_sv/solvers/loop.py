"""The one loop that every solver runs in, and the result that it gathers."""

import time
from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from itertools import chain, count
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.gradients import gradient_carrier, without_gradient
from pnp_sv.base.notes import collected_notes
from pnp_sv.solvers.arrays import Layout
from pnp_sv.solvers.frames import measured
from pnp_sv.solvers.fusion.measurement import Fusion
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.problem import Problem, rms
from pnp_sv.solvers.results import Progress, Record, Result, Step
from pnp_sv.solvers.unbinned import Unbinned, on_pixels
from pnp_sv.solvers.uncertainty import DRAWS, deviation

if TYPE_CHECKING:
    from pnp_sv.solvers.solver import Solver

# In standard units a scene lies within [0, 1], and a sharpened point within the area of a PSF.
_DIVERGED = 1e8


class DivergenceError(ValueError):
    """An iteration ran away from the data."""


def steps(solver: "Solver", problem: Problem) -> Iterator[tuple[Step, float]]:
    """Each step of the algorithm, with the share of its work that is done."""
    budget = solver.iterations or solver.budget(problem)
    for iteration, step in enumerate(solver.iterate(problem), 1):
        if not all(abs(end) < _DIVERGED for end in step.x.detach().aminmax()):
            raise DivergenceError(
                f"{type(solver).__name__} diverged at iteration {iteration}. Likely causes: a "
                "prior that returns NaN or amplifies its input, too long a step, or an "
                "A_adjoint that is not the transpose of A (see check_operator)"
            )
        last = step.converged or iteration >= budget
        yield step, 1 if last else iteration / budget
        if last:
            return


class Run:
    """One call of `Solver.solve`. The lists gather what each part of ``y`` gives."""

    def __init__(
        self,
        solver: "Solver",
        y: Any,
        callback: Callable[[Progress], object] | None,
        uncertainty: bool,
    ) -> None:
        self.solver, self.y, self.callback, self.uncertainty = solver, y, callback, uncertainty
        frames = zip(solver.frames(), measured(y, solver.others), strict=True)
        self.layouts = [frame.layout(own) for frame, own in frames]
        self.batch, channels = self.layouts[0].counts
        self.solves = self.batch * channels // solver.together(channels) * (1 + DRAWS * uncertainty)
        self.started, self.finished = time.perf_counter(), count()
        self.history: list[Record] = []
        self.parts: list[dict[str, Any]] = []
        #: The scene, and then the residual and the pixels left out of each frame.
        self.maps: list[tuple[np.ndarray, ...]] = []
        self.deviations: list[np.ndarray] = []
        #: Zeros that carry the gradients of the scene.
        self.changes: list[Tensor] = []

    def result(self, weights: Any) -> Result:
        for measurement in self.solver.measurements(self.y, weights):
            self._solve(measurement)
        first = self.layouts[0]
        layouts = [first, *(layout for layout in self.layouts for _ in range(2))]
        image, *maps = map(self._unpacked, layouts, *self.maps)
        if self.changes:
            joined = torch.cat(self.changes).unflatten(0, (self.batch, -1))
            image = image + first.arranged(joined).to(image)
        residual, unused = (maps[::2], maps[1::2]) if self.solver.others else maps
        converged = all(part["converged"] for part in self.parts)
        spread = self._unpacked(first, *self.deviations) if self.uncertainty else None
        return Result(image, residual, unused, self.history, converged, self.parts, spread)

    def _solve(self, measurement: Measurement | Fusion) -> None:
        settings = on_pixels(measurement).settings() | self.solver.describe()
        number = next(self.finished)
        histories: list[list[Record]] = []

        def solve(trial: Measurement | Fusion) -> Step:
            # A second solve does not move the share of the work that is done.
            first = number + len(histories)
            histories.append([])
            return self._iterated(trial, trial.problem, first, number + 1, histories[-1])

        solved = self.solver.solved_once_or_twice(measurement, solve)
        history = histories[solved.residual == "misfit"]
        self.history += history
        if solved.shrinkage is not None:
            settings["stages"] = [*settings["stages"], "misfit"]
        settings["shrinkage"] = 0.0 if solved.shrinkage is None else float(solved.shrinkage.mean())
        # Whether the residual is one that the solver leaves, whatever the model.
        settings["underfitted"] = solved.residual == "underfitted" or "misfit" in self.solver.skips

        measurement, step = solved.measurement, solved.step
        shown, x = on_pixels(solved.shown), measurement.conserved(step.x)
        if not isinstance(shown, Fusion) and x.requires_grad:
            self.changes.append(gradient_carrier(shown.restored(x)))
        with torch.no_grad():
            self.maps.append((shown.scene(x), *chain(*shown.over_sensors(x))))
            settings |= {
                k: without_gradient(v) for k, v in step.settings.items()
            } | measurement.goodness(x)
        settings["iterations"] = len(history)
        settings["converged"] = step.converged and step.accurate
        settings["applications"] = measurement.problem.model.tally["applications"]
        if self.uncertainty:
            spread = deviation(measurement, step.x, partial(self._bootstrapped, measurement))
            self.deviations.append(shown.spread(spread) if isinstance(shown, Unbinned) else spread)
        self.parts.append(settings)

    def _bootstrapped(self, measurement: Measurement | Fusion, problem: Problem) -> Tensor:
        solve = next(self.finished)
        with collected_notes():  # The first solve has said all that there is to say.
            return self._iterated(measurement, problem, solve, solve + 1, []).x

    def _iterated(
        self,
        measurement: Measurement | Fusion,
        problem: Problem,
        first: int,
        last: int,
        history: list[Record],
    ) -> Step:
        """Run the algorithm, while the number of finished solves goes from first to last."""

        def scene(x: Tensor) -> np.ndarray:
            return on_pixels(measurement).scene(measurement.conserved(x))

        # A mosaic's holes do not count.
        unit = (
            without_gradient(measurement.unit) / float(problem.model.sampling.sites.mean()) ** 0.5
        )
        for iteration, (step, done) in enumerate(steps(self.solver, problem), 1):
            residual = problem.residual(step.x) if step.residual is None else step.residual
            progress = Progress(
                part=len(self.parts),
                iteration=iteration,
                residual=unit * rms(residual * (problem.weights > 0)),
                objective=step.objective,
                inner_steps=problem.model.tally["inner_steps"],
                seconds=time.perf_counter() - self.started,
                fraction=(first + (last - first) * done) / self.solves,
                step=step,
                estimate=partial(scene, step.x),
            )
            history.append(Record(*(getattr(progress, f.name) for f in fields(Record))))
            if self.callback is not None:
                self.callback(progress)
        return step

    def _unpacked(self, layout: Layout, *planes: np.ndarray) -> Any:
        return layout.unpack(np.concatenate(planes).reshape(self.batch, -1, *planes[0].shape[1:]))
