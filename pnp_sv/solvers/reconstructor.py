"""Our solvers in deepinv's clothes."""

from typing import Any

from deepinv.models import Reconstructor
from torch import Tensor

from pnp_sv.physics.lineage import LinearPhysics
from pnp_sv.solvers.solver import Solver


class _SolverReconstructor(Reconstructor):
    def __init__(self, solver: type[Solver], settings: dict[str, Any]) -> None:
        super().__init__()
        self.solver, self.settings = solver, settings

    def forward(self, y: Tensor, physics: LinearPhysics, **kwargs: Any) -> Tensor:
        return self.solver(physics, **self.settings).reconstruct(y)


def as_reconstructor(solver: type[Solver], **settings: Any) -> Reconstructor:
    """A ``model(y, physics)`` for ``deepinv.test``: ``as_reconstructor(DPIR, noise=0.01)``."""
    return _SolverReconstructor(solver, settings)
