"""One call of `Solver.solve`: each part is solved and rendered, and the parts are joined."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.allocation import reusing_memory
from pnp_sv.base.gradients import gradient_carrier, without_gradient
from pnp_sv.base.notes import Topic, collected_notes, note
from pnp_sv.kernels.convolution import keeping_weights
from pnp_sv.solvers.arrays import Layout
from pnp_sv.solvers.batching import with_batched_steps
from pnp_sv.solvers.diagnosis import diagnoses
from pnp_sv.solvers.error_features import BOOTSTRAP_DRAWS
from pnp_sv.solvers.inputs import Inputs
from pnp_sv.solvers.loop import run_algorithm
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.progress import Monitor
from pnp_sv.solvers.rendering import differentiable_image, result_image
from pnp_sv.solvers.residuals import ResidualMap
from pnp_sv.solvers.results import Progress, Record, Result, Step
from pnp_sv.solvers.stages.misfit import solve_with_misfit
from pnp_sv.solvers.uncertainty import standard_deviation

if TYPE_CHECKING:
    from pnp_sv.solvers.solver import Solver


class _PartResult(NamedTuple):
    """Maps are ``(C, *space)``. ``gradient`` is zero, and carries the gradient of the ``image``."""

    image: np.ndarray
    gradient: Tensor | None
    uncertainty: np.ndarray | None
    residuals: list[ResidualMap]
    history: list[Record]
    settings: dict[str, Any]


def restore(
    solver: "Solver",
    inputs: Inputs,
    callback: Callable[[Progress], object] | None,
    uncertainty: bool,
) -> Result:
    runs_per_part = 1 + BOOTSTRAP_DRAWS if uncertainty else 1
    modes = torch_modes(inputs.carries_gradients())
    with modes, keeping_weights(), reusing_memory(), collected_notes(log=True) as notes:
        monitor = Monitor(inputs.part_count * runs_per_part, callback)
        measurements = with_batched_steps(solver, inputs.measurements())
        parts = [
            _restore_part(solver, measurement, steps, index, monitor, uncertainty)
            for index, (measurement, steps) in enumerate(measurements)
        ]
        for text in diagnoses([part.settings for part in parts]):
            note(text, Topic.DIAGNOSIS)
        return _join(parts, inputs.layouts, list(dict.fromkeys(map(str, notes))))


@contextmanager
def torch_modes(gradients: bool = False) -> Iterator[None]:
    """Enter the modes of torch that a solve needs, whichever the caller is in.

    A solve's precision is its ``dtype``, so autocast is off. Inference mode is off because what a
    solve caches may serve a later one with gradients.
    """
    with ExitStack() as modes:
        modes.enter_context(torch.inference_mode(False))
        modes.enter_context(torch.set_grad_enabled(gradients))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            modes.enter_context(torch.autocast(device, enabled=False))
        yield


def _restore_part(
    solver: "Solver",
    measurement: Measurement,
    first_steps: Iterator[Step] | None,
    index: int,
    monitor: Monitor,
    uncertainty: bool,
) -> _PartResult:
    histories: list[list[Record]] = []

    def solve(problem: ImageProblem) -> Step:
        histories.append([])
        is_first = len(histories) == 1
        observer = monitor.observer(index, measurement, problem, histories[-1], counts=is_first)
        return run_algorithm(solver, problem, observer, first_steps if is_first else None)

    def solve_bootstrap(problem: ImageProblem) -> Tensor:
        with collected_notes():  # The first solve has said all that there is to say.
            observer = monitor.observer(index, measurement, problem, [])
            return run_algorithm(solver, problem, observer).x

    settings = measurement.settings() | solver.describe()
    problem, step, residual_cause, shrinkage = solve_with_misfit(solver, measurement, solve)
    history = histories[1 if residual_cause == "misfit" else 0]
    x = measurement.with_lost_light(problem, step.x)
    gradient = None
    if x.requires_grad:
        gradient = gradient_carrier(differentiable_image(measurement, x, shrinkage))
    with torch.no_grad():
        image = result_image(measurement, x, shrinkage)
        residuals, goodness = measurement.residuals(problem, x)

    if residual_cause == "misfit":
        settings["stages"] = [*settings["stages"], "misfit"]
    settings |= {
        "shrinkage": 0.0 if shrinkage is None else float(shrinkage.mean()),
        # An underfitted residual is one that the solver leaves, whatever the model.
        "underfitted": residual_cause == "underfitted" or "misfit" in solver.skips,
        **{name: without_gradient(value) for name, value in step.settings.items()},
        **goodness,
        "iterations": len(history),
        "converged": step.converged and step.accurate,
        "applications": problem.model.work_counts["applications"],
    }
    deviation = None
    if uncertainty:
        deviation = standard_deviation(measurement, problem, step.x, solve_bootstrap)
    return _PartResult(image, gradient, deviation, residuals, history, settings)


def _join(parts: Sequence[_PartResult], layouts: Sequence[Layout], notes: list[str]) -> Result:
    """Put the parts together in the layout of y. Fused frames have a residual each, in a list."""
    first = layouts[0]
    image = first.unpack([part.image for part in parts])
    if gradients := [part.gradient for part in parts if part.gradient is not None]:
        batch = torch.cat(gradients).unflatten(0, (first.counts[0], -1))
        image = image + first.arrange(batch).to(image)
    residuals, left_out = [], []
    for frame, layout in enumerate(layouts):
        residuals.append(layout.unpack([part.residuals[frame].standardised for part in parts]))
        left_out.append(layout.unpack([part.residuals[frame].left_out for part in parts]))
    deviations = [part.uncertainty for part in parts if part.uncertainty is not None]
    return Result(
        image=image,
        residual=residuals if len(layouts) > 1 else residuals[0],
        left_out=left_out if len(layouts) > 1 else left_out[0],
        history=[record for part in parts for record in part.history],
        converged=all(part.settings["converged"] for part in parts),
        parts=[part.settings for part in parts],
        uncertainty=first.unpack(deviations) if deviations else None,
        notes=notes,
    )
