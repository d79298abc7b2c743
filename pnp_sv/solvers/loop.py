"""The one loop that every algorithm runs in."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.results import Step

if TYPE_CHECKING:
    from pnp_sv.solvers.solver import Solver

# In standard units a scene lies within [0, 1], and a sharpened point within the area of a PSF.
_DIVERGED = 1e8


class DivergenceError(ValueError):
    """An iteration ran away from the data."""


def run_algorithm(
    solver: "Solver",
    problem: ImageProblem,
    observe: Callable[[Step, float], object] | None = None,
    steps: Iterator[Step] | None = None,
) -> Step:
    """Iterate until the algorithm converges or its budget is spent, and return the last step.

    ``observe`` is called with each step, and with the share of the work that is done. ``steps``
    are those of the algorithm, if it has already taken them.
    """
    budget = solver.iterations or solver.budget(problem)
    for iteration, step in enumerate(steps or solver.iterate(problem), 1):
        least, most = step.x.detach().aminmax()
        if not most.maximum(-least) < _DIVERGED:
            raise DivergenceError(
                f"{type(solver).__name__} diverged at iteration {iteration}. Likely causes: a "
                "prior that returns NaN or amplifies its input, too long a step, or an "
                "A_adjoint that is not the transpose of A (see check_operator)"
            )
        is_last = step.converged or iteration >= budget
        if observe is not None:
            observe(step, 1 if is_last else iteration / budget)
        if is_last:
            break
    return step
