"""The history of a solve, and what its callback is told."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from pnp_sv.base.gradients import without_gradient
from pnp_sv.solvers.averages import rms
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.rendering import result_image
from pnp_sv.solvers.results import Progress, Record, Step


class Monitor:
    """Follows the runs of the algorithm in one call of `Solver.solve`.

    The work is counted in ``runs``: one for each part, and one for each draw of its uncertainty.
    """

    def __init__(self, runs: int, callback: Callable[[Progress], object] | None) -> None:
        self._runs = runs
        self._callback = callback
        self._finished_runs = 0
        self._started = time.perf_counter()

    def observer(
        self,
        part: int,
        measurement: Measurement,
        problem: ImageProblem,
        history: list[Record],
        counts: bool = True,
    ) -> Callable[[Step, float], None]:
        """Return the function that observes the next run, and appends its steps to ``history``.

        ``counts`` is false for a run that was not planned, which does not advance the progress.
        """
        runs_before = self._finished_runs
        runs_added = 1 if counts else 0
        self._finished_runs += runs_added
        # The rms is over the recorded pixels, and not over the holes of a mosaic.
        recorded_share = float(problem.model.sampling.sites.mean())
        unit = without_gradient(measurement.reference.unit) / recorded_share**0.5
        used = None if problem.weights.min() > 0 else problem.weights.sign()

        def image(step: Step) -> np.ndarray:
            return result_image(measurement, measurement.with_lost_light(problem, step.x))

        def observe(step: Step, share_done: float) -> None:
            residual = problem.residual(step.x) if step.residual is None else step.residual
            record = Record(
                part=part,
                iteration=len(history) + 1,
                residual=unit * rms(residual if used is None else residual * used),
                objective=step.objective,
                inner_steps=problem.model.work_counts["inner_steps"],
                seconds=time.perf_counter() - self._started,
            )
            history.append(record)
            if self._callback is not None:
                fraction = (runs_before + runs_added * share_done) / self._runs
                estimate = partial(image, step)
                self._callback(
                    Progress(**vars(record), fraction=fraction, step=step, estimate=estimate)
                )

        return observe
