"""Accelerated proximal gradient descent."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from pnp_sv.base.gradients import without_gradient
from pnp_sv.solvers.numbers import number, optional
from pnp_sv.solvers.plug_and_play import PlugAndPlay
from pnp_sv.solvers.problem import Problem, rms
from pnp_sv.solvers.results import Step


@dataclass(eq=False, kw_only=True)
class FISTA(PlugAndPlay):
    """Minimises ½ ‖A x − y‖² + λ g(x), by default with g the total variation.

        x ← prox(v − τ Aᵀ(A v − y), τ λ)
        v ← x + (t − 1) / t′ · (x − x_previous)

    Beck and Teboulle, "A Fast Iterative Shrinkage-Thresholding Algorithm for Linear Inverse
    Problems". The momentum restarts when it points uphill (O'Donoghue and Candès, "Adaptive
    Restart for Accelerated Gradient Schemes"). ``tv``, ``wavelet``, ``l1`` and ``nonnegative``
    are true proximal maps. Any other denoiser takes the map's place, and there is no objective.

    Args:
        regularisation: λ, for images in [0, 1]. By default it follows the noise.
        step: τ. By default 1 / ‖A‖², which is safe.
        tolerance: Stop when a step moves x by less than this share of the noise.

    See `Solver` and `PlugAndPlay` for the other settings.
    """

    default_denoiser = "tv"

    regularisation: float | None = None
    step: float | None = None
    tolerance: float = 0.007

    def __post_init__(self) -> None:
        super().__post_init__()
        self.regularisation = optional("regularisation", self.regularisation, zero=True)
        self.step = optional("step", self.step)
        self.tolerance = number("tolerance", self.tolerance, zero=True)

    def budget(self, problem: Problem) -> int:
        return 300 if self.prior_of(problem).convex else 60

    def iterate(self, problem: Problem) -> Iterator[Step]:
        prior = self.prior_of(problem)
        step = self.step or 1 / problem.lipschitz
        weight = self.regularisation
        if weight is None:
            weight = edge_weight(problem) * prior.weight
        settings = {"step": step, "regularisation": weight}

        def prox(v: Tensor) -> Tensor:
            if prior.convex:
                return problem.applied(prior.prox, v, step * weight)
            return self.nudge(v, problem, step * weight)

        # A volume's steps are shorter, by about what its PSF passes of the detail.
        passed = min(5 / problem.model.spot_area**0.5, 1) if problem.aspect else 1
        enough = self.tolerance * problem.sigma * passed
        x = v = problem.start
        residual = ahead = problem.y - problem.model.A(x)
        t = 1.0
        while True:
            downhill = v - step * problem.gradient(problem.censored(ahead))
            previous, x = x, prox(downhill).maximum(problem.lower)
            last, residual = residual, problem.y - problem.model.A(x)
            misfit = problem.censored(residual)
            penalty = without_gradient(weight * prior.penalty(x.detach())) if prior.convex else None
            objective = None if penalty is None else problem.data_term(misfit) + penalty
            converged = rms(x - v) < enough
            yield Step(x, converged, misfit, objective, settings=settings)

            t = 1.0 if ((v - x) * (x - previous)).sum() > 0 else t
            t, before = (1 + (1 + 4 * t**2) ** 0.5) / 2, t
            # A is linear, so the residual at v needs no further application of it.
            v, ahead = x.lerp(previous, (1 - before) / t), residual.lerp(last, (1 - before) / t)


def edge_weight(problem: Problem) -> float:
    """The weight of total variation that suits photographs, or generated volumes, at this noise."""
    if problem.aspect:
        return 20 * problem.sigma**1.5 / problem.model.spot_area**0.75
    deblurring = 5.5e-4 * (problem.sigma / 0.01) ** 1.5 / problem.contrast**0.5
    # Without blur, the best weight is about the noise itself.
    return deblurring + 0.75 * problem.sigma / problem.model.spot_area
