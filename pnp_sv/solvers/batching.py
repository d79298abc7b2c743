"""Running the algorithm on several small parts at once, which shares the cost of each call.

A part is one image or channel of y. Each iteration of a batch is recorded, and each part's slice of
that record is then replayed, so that histories and callbacks still see one part after another.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch import Tensor

from pnp_sv.physics.model.blur import BlurModel
from pnp_sv.solvers.loop import run_algorithm
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.problems.batch import joined
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.results import Step

if TYPE_CHECKING:
    from pnp_sv.solvers.solver import Solver

# A batch has at most so many values. An image of half that size keeps the device busy by itself.
_CPU_BATCH_VALUES, _GPU_BATCH_VALUES = 2**18, 2**21


def with_batched_steps(
    solver: "Solver", measurements: Iterable[Measurement]
) -> Iterator[tuple[Measurement, Iterator[Step] | None]]:
    """Yield each measurement in turn, with the steps of its problem if a batch has taken them."""
    remaining = iter(measurements)
    for first in remaining:
        like = first.reference.model.like
        count = (_CPU_BATCH_VALUES if like.is_cpu else _GPU_BATCH_VALUES) // like.numel()
        if count < 2 or not _suits_batch(solver, first.problem):
            yield first, None
            continue
        group = [first, *islice(remaining, count - 1)]
        steps = _steps_in_batches(solver, [measurement.problem for measurement in group])
        for measurement in group:
            yield measurement, steps.get(measurement.problem)


def _suits_batch(solver: "Solver", problem: ImageProblem) -> bool:
    model, y = problem.model, problem.y
    is_one_image = isinstance(model, BlurModel) and y.ndim == 4 and problem.frame_count == 1
    needs_gradient = model.needs_gradient or y.requires_grad
    return is_one_image and not needs_gradient and solver.takes_batches(problem)


def _steps_in_batches(
    solver: "Solver", problems: Sequence[ImageProblem]
) -> dict[ImageProblem, Iterator[Step]]:
    """Solve together the problems that have one operator and one number of iterations."""
    alike: dict[Hashable, list[ImageProblem]] = defaultdict(list)
    for problem in problems:
        if _suits_batch(solver, problem):
            model: Any = problem.model
            iterations = solver.iterations or solver.budget(problem)
            alike[model.applied_operator, iterations].append(problem)
    steps: dict[ImageProblem, Iterator[Step]] = {}
    for members in alike.values():
        if len(members) > 1:
            steps |= _steps_in_one_batch(solver, members)
    return steps


def _steps_in_one_batch(
    solver: "Solver", members: list[ImageProblem]
) -> dict[ImageProblem, Iterator[Step]]:
    batch = joined(members)
    record: list[tuple[Step, Counter[str]]] = []

    def observe(step: Step, _: float) -> None:
        record.append((step, batch.model.work_counts.copy()))
        batch.model.work_counts.clear()

    def steps_of(index: int) -> Iterator[Step]:
        for step, work in record:
            members[index].model.work_counts.update(work)
            yield _of_one_image(step, index)

    if not run_algorithm(solver, batch, observe).accurate:
        return {}  # Only solving each alone can tell which of them missed its tolerance.
    return {member: steps_of(index) for index, member in enumerate(members)}


def _of_one_image(step: Step, index: int) -> Step:
    assert step.residual is not None
    settings = {
        name: [value[index].reshape(()) if isinstance(value, Tensor) else value for value in values]
        for name, values in step.settings.items()
    }
    return step._replace(
        x=step.x[index, None], residual=step.residual[index, None], settings=settings
    )
