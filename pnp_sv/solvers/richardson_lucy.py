"""Richardson-Lucy deconvolution."""

from collections.abc import Iterator
from typing import Any

from deepinv.physics import LinearPhysics
from torch import Tensor

from pnp_sv.denoisers.adapter import Denoiser
from pnp_sv.denoisers.proximal import gradient
from pnp_sv.solvers.base import Step
from pnp_sv.solvers.fista import edge_weight
from pnp_sv.solvers.multiplicative import richardson_lucy
from pnp_sv.solvers.plug_and_play import PlugAndPlay
from pnp_sv.solvers.problem import Problem
from pnp_sv.storage import StrPath


class RichardsonLucy(PlugAndPlay):
    """x ← x · Aᵀ(y / (A x + b)) / Aᵀ1, the likeliest scene under photon noise.

    b is the ``background`` if one is given, with any camera offset or dark ground that is found.

    Run to the end, it fits the noise too. It therefore stops when an iteration no longer pays for
    the roughness that it adds: when ½ ‖A x − y‖² + λ Σ |∇x| turns upward. Given ``iterations``, it
    runs exactly that many.

    Args:
        denoiser: An optional prior, applied lightly after each iteration.
        accelerate: Extrapolate between iterations, which needs about ten times fewer.

    See `Solver` and `PlugAndPlay` for the other settings.
    """

    default_denoiser, stops_early = None, True

    def __init__(
        self,
        physics: LinearPhysics,
        denoiser: StrPath | Denoiser | None = None,
        *,
        accelerate: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(physics, denoiser, **settings)
        self.accelerate = accelerate

    def budget(self, problem: Problem) -> int:
        return 60 if self.denoiser else 300 if self.accelerate else 2000

    def iterate(self, problem: Problem) -> Iterator[Step]:
        if not problem.model.carries_light:
            raise ValueError("Richardson-Lucy needs an operator without negative entries")
        weight = edge_weight(problem)

        def prior(x: Tensor) -> Tensor:
            return self.nudge(x, problem, weight)

        steps = richardson_lucy(
            problem, accelerate=self.accelerate, prior=prior if self.denoiser else None
        )
        costs: list[float] = []
        roughness = 0.0
        for x, residual in steps:
            costs.append(problem.data_term(residual) + weight * roughness)
            roughness = float(gradient(x).square().sum((0, 2)).sqrt().sum())
            stalled = len(costs) > 4 and costs[-1] > (1 - 1e-3) * max(costs[-3:-1])
            yield Step(
                x,
                len(costs) == self.iterations if self.iterations else stalled,
                residual,
                costs[-1],
            )
