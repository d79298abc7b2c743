"""An adapter that lets deepinv call our solvers as it calls its own models."""

from typing import Any

from deepinv.models import Reconstructor
from torch import Tensor

from pnp_sv.physics.linear import AnyOperator
from pnp_sv.solvers.solver import Solver


class _SolverReconstructor(Reconstructor):
    def __init__(self, solver: type[Solver], settings: dict[str, Any]) -> None:
        super().__init__()
        self.solver, self.settings = solver, settings

    def forward(self, y: Tensor, physics: AnyOperator, **kwargs: Any) -> Tensor:
        return self.solver(physics, **self.settings).reconstruct(y)


def as_reconstructor(solver: type[Solver], **settings: Any) -> Reconstructor:
    """Return a ``model(y, physics)`` for ``deepinv.test``, from a solver class and its settings."""
    return _SolverReconstructor(solver, settings)
