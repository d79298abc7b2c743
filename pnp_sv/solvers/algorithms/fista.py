"""Accelerated proximal gradient descent."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from pnp_sv.base.gradients import without_gradient
from pnp_sv.solvers.averages import rms
from pnp_sv.solvers.checks import number, optional_number
from pnp_sv.solvers.plug_and_play import PlugAndPlay
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.results import Step


@dataclass(frozen=True, eq=False, kw_only=True)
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

    def iterate(self, problem: ImageProblem) -> Iterator[Step]:
        prior = self.prior_for(problem)
        step = self.step or 1 / problem.lipschitz
        weight = self.regularisation
        if weight is None:
            weight = problem.tuning.tv_weight * prior.weight
        settings = {"step": step, "regularisation": weight}
        least_move = self.tolerance * problem.sigma * problem.tuning.fista_step_length

        def prox(v: Tensor) -> Tensor:
            if prior.convex:
                return problem.apply_prior(prior.prox, v, step * weight)
            return self.relaxed_denoise(problem, v, step * weight)

        def objective(x: Tensor, residual: Tensor) -> float | None:
            if not prior.convex:
                return None
            penalty = without_gradient(weight * prior.penalty(x.detach()))
            return problem.data_term(residual) + penalty

        x = v = problem.start
        x_residual = v_residual = problem.y - problem.model.A(x)
        t = 1.0
        while True:
            previous, previous_residual = x, x_residual
            gradient = problem.gradient(problem.censored(v_residual))
            x = prox(v - step * gradient).maximum(problem.lower_bound)
            x_residual = problem.y - problem.model.A(x)
            residual = problem.censored(x_residual)
            converged = rms(x - v) < least_move
            yield Step(x, converged, residual, objective(x, residual), settings=settings)

            if ((v - x) * (x - previous)).sum() > 0:
                t = 1.0
            next_t = (1 + (1 + 4 * t**2) ** 0.5) / 2
            momentum = (t - 1) / next_t
            v = x.lerp(previous, -momentum)
            # A is linear, so the residual at v needs no further application of it.
            v_residual = x_residual.lerp(previous_residual, -momentum)
            t = next_t

    def budget(self, problem: ImageProblem) -> int:
        return 300 if self.prior_for(problem).convex else 60

    def __post_init__(self) -> None:
        super().__post_init__()
        self._normalise(
            regularisation=optional_number("regularisation", self.regularisation, zero=True),
            step=optional_number("step", self.step),
            tolerance=number("tolerance", self.tolerance, zero=True),
        )
