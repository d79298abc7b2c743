"""Half-quadratic splitting."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from pnp_sv.base.gradients import piecewise_linear, without_gradient
from pnp_sv.denoisers.prior import Guide, Prior
from pnp_sv.solvers.numbers import number, optional
from pnp_sv.solvers.plug_and_play import PlugAndPlay
from pnp_sv.solvers.problem import Problem
from pnp_sv.solvers.results import Step
from pnp_sv.solvers.volume import VolumeProblem


@dataclass(eq=False, kw_only=True)
class HQSplitting(PlugAndPlay):
    """Alternates between the data and the prior, tying them ever more tightly.

        x ← argmin ‖A x − y‖² + ρₖ ‖x − z‖²
        z ← denoise(x, σₖ)

    In a volume, z is carried on along its last step, which speeds the filling of the missing cone.

    Args:
        sigmas: The denoiser's σₖ, as shares of the intensity range. By default they fall
            geometrically from 0.25 to 1.5 times the noise. A volume has its own range.
        rhos: The penalties ρₖ. By default λ σₙ² / σₖ², where σₙ is the noise.
        trade_off: λ. By default the 0.23 of Zhang et al. at a noise of 0.05. It falls to 0.185 at
            low noise, and rises to 0.33 where there is hardly anything else. At low noise it is
            up to a quarter less for a prior that was trained in this loop.
            In a volume it is 0.35, or 0.15 with the bundled network.
        accuracy: The rms error allowed in each data step, as a share of σₖ.

    See `Solver` and `PlugAndPlay` for the other settings.
    """

    sigmas: Sequence[float] | None = None
    rhos: Sequence[float] | None = None
    trade_off: float | None = None
    accuracy: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sigmas = None if self.sigmas is None else [number("sigmas", s) for s in self.sigmas]
        self.rhos = None if self.rhos is None else [number("rhos", rho) for rho in self.rhos]
        self.trade_off = optional("trade_off", self.trade_off)
        self.accuracy = number("accuracy", self.accuracy)
        lengths = {len(given) for given in (self.sigmas, self.rhos) if given is not None}
        lengths |= {self.iterations} if self.iterations else set()
        if len(lengths) > 1 or 0 in lengths:
            raise ValueError(
                f"got sigmas, rhos and iterations of lengths {sorted(lengths)}; give one of each "
                "for every iteration"
            )
        self.iterations = max(lengths, default=None)

    def iterate(self, problem: Problem) -> Iterator[Step]:
        count = self.iterations or self.budget(problem)
        first, last = self.sigma_range(problem)
        falling = [first * (last / first) ** (k / max(count - 1, 1)) for k in range(count)]
        sigmas = self.sigmas or falling
        own = self.prior_of(problem)
        trade_off = self.trade_off or own.trade_off or usual_trade_off(problem, own.unrolled)
        rhos = self.rhos or [
            penalty(problem, sigma, k, trade_off) for k, sigma in enumerate(sigmas)
        ]
        if isinstance(problem, VolumeProblem) and not self.sigmas:
            sigmas = problem.told(sigmas, rhos)
        settings = {"sigmas": sigmas, "rhos": rhos}

        z = before = problem.start
        fit, residual = None, None
        for k, (sigma, rho) in enumerate(zip(sigmas, rhos, strict=True)):
            ahead, accuracy = z, self.accuracy * sigma
            if problem.momentum and k > 1:
                ahead, residual = problem.project(z.lerp(before, -problem.momentum)), None
            # σ starts nearly the same everywhere, and ends in proportion to the local noise.
            power, near, before = (k + 1) / count, problem.around(ahead), z
            fit = near.fit(
                ahead, rho, accuracy=accuracy, power=power, residual=residual, after=fit, tied=True
            )
            prior: Any = self.prior_at(problem, k)
            if prior.guidable:
                change = near.evened(fit.x - ahead, power)
                guide = Guide(change, problem.margin_mask, problem.sigma, k, k == count - 1)
                prior = partial(prior, guide=guide)
            z = problem.project(near.denoised(prior, fit.x, sigma, power))
            residual, fit = problem.residual(z), fit._replace(x=z)  # That frees the old x.
            yield Step(z, k == count - 1, residual, accurate=fit.accurate, settings=settings)

    def sigma_range(self, problem: Problem) -> tuple[float, float]:
        """The first and the last σ."""
        if isinstance(problem, VolumeProblem):
            return 1.5 * problem.error, problem.error
        return max(0.25, 3 * problem.sigma), 1.5 * problem.sigma

    def budget(self, problem: Problem) -> int:
        """Eight iterations, and more when the noise is so low that σ would fall too fast."""
        first, last = self.sigma_range(problem)
        return max(8, math.ceil(2.5 * math.log(without_gradient(first / last)))) + demosaicing(
            problem
        )

    def prior_at(self, problem: Problem, iteration: int) -> Prior:
        return self.prior_of(problem)


def demosaicing(problem: Problem) -> int:
    """The further iterations in which the prior fills in the colours that a mosaic lacks."""
    return 0 if problem.model.sampling.tile is None else 7


def usual_trade_off(problem: Problem, unrolled: bool = False) -> float:
    if isinstance(problem, VolumeProblem):
        return 0.35
    usual = piecewise_linear(problem.sigma, [0.012, 0.05, 0.2], [0.185, 0.23, 0.33])
    # Training with wrong PSFs and wrong noise leaves a prior more cautious than clean data need.
    bolder = piecewise_linear(problem.sigma, [0.002, 0.02], [0.75, 1]) if unrolled else 1
    return usual * bolder


def penalty(problem: Problem, sigma: float, iteration: int, trade_off: float) -> float:
    """ρ = λ σₙ² / σ². It is eased in: a tiny ρ from a poor start is slow and gains nothing."""
    least = 0 if isinstance(problem, VolumeProblem) else 3e-4 * 0.5**iteration
    return max(trade_off * (problem.sigma / sigma) ** 2, least)
