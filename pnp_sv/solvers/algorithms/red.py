"""Regularisation by denoising."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Literal, get_args

import torch
from torch import Tensor

from pnp_sv.base.gradients import scalar, without_gradient
from pnp_sv.solvers.algorithms.hqs import penalty, usual_trade_off
from pnp_sv.solvers.numbers import number, optional
from pnp_sv.solvers.plug_and_play import PlugAndPlay, steady_sigma
from pnp_sv.solvers.problem import Fit, Problem, rms
from pnp_sv.solvers.results import Step

Method = Literal["fixed-point", "admm", "steepest-descent"]
# Each iterate, with the image that the denoiser last saw and what it made of it.
Iterates = Iterator[tuple[Fit, Tensor, Tensor]]
# The steady σ goes as this power of the noise, and so does its map.
_POWER = 0.5


@dataclass(eq=False, kw_only=True)
class RED(PlugAndPlay):
    """Minimises ½ ‖A x − y‖² + ρ/2 · xᵀ(x − D(x)), whose gradient is Aᵀ(A x − y) + ρ (x − D(x)).

    Romano, Elad and Milanfar, "The Little Engine That Could: Regularization by Denoising (RED)".

    Args:
        method: The paper's three schemes. All seek the same point; the first is quickest.
        sigma: The denoiser's fixed σ, as a share of the intensity range. By default it follows
            the noise.
        rho: The weight of the prior. By default it follows the noise.
        tolerance: Stop when an iteration moves the frame by less than this share of σ.

    See `Solver` and `PlugAndPlay` for the other settings.
    """

    method: Method = "fixed-point"
    sigma: float | None = None
    rho: float | None = None
    tolerance: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        if (method := self.method) not in get_args(Method):
            raise ValueError(f"got method={method!r}; use fixed-point, admm or steepest-descent")
        self.tolerance = number("tolerance", self.tolerance)
        self.sigma, self.rho = optional("sigma", self.sigma), optional("rho", self.rho)

    def budget(self, problem: Problem) -> int:
        return 200 if self.method == "steepest-descent" else 30

    def iterate(self, problem: Problem) -> Iterator[Step]:
        sigma = self.sigma or 0.75 * steady_sigma(problem)
        # A narrow PSF passes more of the noise, which only a heavier prior removes.
        weight = 0.24 * (1 + 13 / problem.model.spot_area)
        rho = self.rho or penalty(problem, sigma, 4, weight)
        settings = {"sigma": sigma, "rho": rho, "method": self.method}
        scheme = getattr(self, "_" + self.method.replace("-", "_"))
        # Steepest descent moves ρ times as far as the others for the same distance from the end.
        enough = self.tolerance * sigma * (min(rho, 1) if self.method == "steepest-descent" else 1)

        # A learned prior is not convex, and a few splitting steps from a larger σ find a better
        # basin. Whoever fixes σ gets the plain algorithm.
        previous, fit = problem.start, None
        warming = (4 / 3,) * 5 if problem.aspect else (6, 3.5, 2)  # A volume's also settle s.
        for k, wider in enumerate(() if self.sigma else warming):
            level = min(wider * sigma, 0.3)
            tie = penalty(problem, level, k, usual_trade_off(problem))
            fit = problem.fit(previous, tie, accuracy=0.1 * level, power=_POWER, after=fit)
            previous = problem.project(self.denoise(fit.x, problem, level, _POWER))
            problem = problem.around(previous)
        iterates = scheme(problem, previous, sigma, rho)
        for k, ((x, _, accurate), seen, denoised) in enumerate(iterates):
            residual = problem.residual(x)
            prior = without_gradient(rho / 2 * (seen * _pull(problem, seen, denoised)).sum())
            # The data hardly hold the margin, where a prior can go on drifting.
            converged = k > 0 and rms(problem.model.crop(x - previous)) < enough
            objective = problem.data_term(residual) + prior
            yield Step(problem.project(x), converged, residual, objective, accurate, settings)
            previous = x

    def _fixed_point(self, problem: Problem, x: Tensor, sigma: float, rho: float) -> Iterates:
        """x ← argmin ‖A x − y‖² + ρ ‖x − D(x)‖², with Nesterov's momentum."""
        ahead, fit, accuracy = x, Fit(x), self.tolerance * sigma / 2
        for k in count():
            denoised = self.denoise(ahead, problem, sigma, _POWER) if k else ahead
            previous, z = fit.x, problem.project(denoised)
            fit = problem.fit(z, rho, accuracy=accuracy, power=_POWER, after=fit)
            yield fit, ahead, denoised
            ahead = fit.x + min(k / (k + 3), 0.6) * (fit.x - previous)

    def _admm(self, problem: Problem, x: Tensor, sigma: float, rho: float) -> Iterates:
        """Splits x = v with a penalty of β, and takes one fixed-point step for v."""
        v, u, beta, fit, accuracy = x, 0 * x, rho / 2, Fit(x), self.tolerance * sigma / 2
        while True:
            fit = problem.fit(v - u, beta, accuracy=accuracy, power=_POWER, after=fit)
            seen, denoised = v, self.denoise(v, problem, sigma, _POWER)
            v = (rho * problem.project(denoised) + beta * (fit.x + u)) / (rho + beta)
            u = u + fit.x - v
            yield fit._replace(x=v), seen, denoised

    def _steepest_descent(self, problem: Problem, x: Tensor, sigma: float, rho: float) -> Iterates:
        stiffest = scalar(_pull(problem, torch.ones_like(x), 0 * x).max())
        step = 1.8 / (problem.lipschitz + rho * stiffest)
        while True:
            seen, denoised = x, self.denoise(x, problem, sigma, _POWER)
            pull = _pull(problem, x, problem.project(denoised))
            x = x - step * (problem.gradient(problem.residual(x)) + rho * pull)
            yield Fit(x), seen, denoised


def _pull(problem: Problem, x: Tensor, denoised: Tensor) -> Tensor:
    """The prior's gradient: x − D(x), over the square of the map by which D's σ varies."""
    spread = problem.spread(_POWER)
    return x - denoised if spread is None else (x - denoised) / spread**2
