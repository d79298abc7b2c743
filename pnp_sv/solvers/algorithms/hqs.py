"""Half-quadratic splitting."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from pnp_sv.base.gradients import larger
from pnp_sv.denoisers.prior import Prior
from pnp_sv.solvers.checks import number, optional_number, optional_numbers
from pnp_sv.solvers.plug_and_play import PlugAndPlay
from pnp_sv.solvers.problem import Problem
from pnp_sv.solvers.results import Step


@dataclass(frozen=True, eq=False, kw_only=True)
class HQSplitting(PlugAndPlay):
    """Alternates between the data and the prior, tying them ever more tightly.

        x ← argmin ‖A x − y‖² + ρₖ ‖x − z‖²
        z ← denoise(x, σₖ)

    Args:
        sigmas: The denoiser's σₖ, as shares of the intensity range. By default they fall
            geometrically from 0.25 to 1.5 times the noise. A volume has its own range.
        rhos: The penalties ρₖ. By default λ σₙ² / σₖ², where σₙ is the noise.
        trade_off: λ. By default it follows the noise, and is the 0.23 of Zhang et al. at a noise
            of 0.05. In a volume it is 0.35, or 0.15 with a bundled network. Unless it is given, a
            prior that was trained in this loop scales each ρₖ by its `Prior.penalty_factor`.
        accuracy: The rms error allowed in each data step, as a share of σₖ.

    See `Solver` and `PlugAndPlay` for the other settings.
    """

    sigmas: Sequence[float] | None = None
    rhos: Sequence[float] | None = None
    trade_off: float | None = None
    accuracy: float = 0.1

    def iterate(self, problem: Problem) -> Iterator[Step]:
        sigmas, rhos = self.schedule(problem)
        count, momentum = len(sigmas), problem.tuning.momentum
        z = previous = problem.start
        residual = dual = None
        for k in range(count):
            sigma, rho = sigmas[k], rhos[k]
            if momentum and k > 1:
                z, previous = problem.project(z.lerp(previous, -momentum)), z
                residual = None
            else:
                previous = z
            # σ starts nearly uniform over the scene, and ends in proportion to the local noise.
            local = problem.linearised_at(z, noise_exponent=(k + 1) / count)
            x, dual, accurate = local.data_step(
                z, rho, accuracy=self.accuracy * sigma, residual=residual, warm_start=dual
            )
            prior, guide = self.prior_at(problem, k), None
            if prior.guidable and problem.is_deblurring:
                guide = local.guide(x, z, rho, problem.stage(k, count))
            z = problem.project(local.denoise(prior, x, sigma, guide))
            if k == 0 and guide and guide.wrapped_priors:
                # A user's function has called a network, whose own schedule serves from here on.
                sigmas, rhos = self._with_prior(guide.wrapped_priors[0], count).schedule(problem)
                sigmas, rhos = [sigma, *sigmas[1:]], [rho, *rhos[1:]]
            del x, guide  # A volume's would hold much memory through the next data step.
            residual = problem.residual(z)
            settings = {"sigmas": sigmas, "rhos": rhos}
            yield Step(z, k == count - 1, residual, accurate=accurate, settings=settings)

    def schedule(self, problem: Problem) -> tuple[Sequence[float], Sequence[float]]:
        """Return σₖ and ρₖ for each iteration."""
        count = self.iterations or self.budget(problem)
        first, last = self.sigma_range(problem)
        falling = [first * (last / first) ** (k / max(count - 1, 1)) for k in range(count)]
        rhos = self.rhos or self._penalties(problem, self.sigmas or falling)
        return self.sigmas or problem.denoiser_sigmas(falling, list(rhos)), rhos

    def _penalties(self, problem: Problem, sigmas: Sequence[float]) -> list[float]:
        prior = self.prior_for(problem)
        trade_off = self.trade_off or prior.trade_off or problem.tuning.trade_off
        rhos = [penalty(problem, sigma, k, trade_off) for k, sigma in enumerate(sigmas)]
        if self.trade_off or not problem.is_deblurring:
            return rhos
        return [
            rho * prior.penalty_factor(problem.stage(k, len(rhos))) for k, rho in enumerate(rhos)
        ]

    def _with_prior(self, prior: Prior, iterations: int) -> Self:
        other = copy.copy(self)
        other._normalise(denoiser=prior, iterations=iterations)
        return other

    def sigma_range(self, problem: Problem) -> tuple[float, float]:
        return problem.tuning.hqs_sigmas

    def budget(self, problem: Problem) -> int:
        return problem.tuning.hqs_iterations

    def takes_batches(self, problem: Problem) -> bool:
        return self.prior_for(problem).takes_batches(problem.start.shape[1])

    def prior_at(self, problem: Problem, iteration: int) -> Prior:
        return self.prior_for(problem)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._normalise(
            sigmas=optional_numbers("sigmas", self.sigmas),
            rhos=optional_numbers("rhos", self.rhos),
            trade_off=optional_number("trade_off", self.trade_off),
            accuracy=number("accuracy", self.accuracy),
        )
        lengths = {len(values) for values in (self.sigmas, self.rhos) if values is not None}
        if self.iterations:
            lengths.add(self.iterations)
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError(
                f"got sigmas, rhos and iterations of lengths {sorted(lengths)}; give one of each "
                "for every iteration"
            )
        self._normalise(iterations=max(lengths, default=None))


def penalty(problem: Problem, sigma: float, iteration: int, trade_off: float) -> float:
    """Return ρ = λ σₙ² / σ², with a floor that halves at each iteration.

    From a poor start, a data step with a tiny ρ is slow and gains nothing.
    """
    floor = problem.tuning.least_rho * 0.5**iteration
    return larger(trade_off * (problem.sigma / sigma) ** 2, floor)
