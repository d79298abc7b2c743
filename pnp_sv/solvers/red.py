"""Regularisation by denoising."""

from collections.abc import Iterator
from itertools import count
from typing import Any, Literal

from deepinv.physics import LinearPhysics
from torch import Tensor

from pnp_sv.denoisers.adapter import Denoiser
from pnp_sv.solvers.base import Step, number
from pnp_sv.solvers.hqs import penalty
from pnp_sv.solvers.plug_and_play import PlugAndPlay, steady_sigma
from pnp_sv.solvers.problem import Problem, rms
from pnp_sv.storage import StrPath

Method = Literal["fixed-point", "admm", "steepest-descent"]
# Each iterate, with the image that the denoiser last saw and what it made of it.
Iterates = Iterator[tuple[Tensor, Tensor, Tensor]]


class RED(PlugAndPlay):
    """Minimises ½ ‖A x − y‖² + ρ/2 · xᵀ(x − D(x)), whose gradient is Aᵀ(A x − y) + ρ (x − D(x)).

    Romano, Elad and Milanfar, "The Little Engine That Could: Regularization by Denoising (RED)".

    Args:
        method: The paper's three schemes. All seek the same point; the first is quickest.
        sigma: The denoiser's fixed σ, as a share of the intensity range. By default it follows
            the noise.
        rho: The weight of the prior. By default it follows the noise.
        tolerance: Stop when an iteration moves x by less than this share of σ.

    See `Solver` and `PlugAndPlay` for the other settings.
    """

    def __init__(
        self,
        physics: LinearPhysics,
        denoiser: StrPath | Denoiser | None = None,
        *,
        method: Method = "fixed-point",
        sigma: float | None = None,
        rho: float | None = None,
        tolerance: float = 0.05,
        **settings: Any,
    ) -> None:
        super().__init__(physics, denoiser, **settings)
        if method not in ("fixed-point", "admm", "steepest-descent"):
            raise ValueError(f"got method={method!r}; use fixed-point, admm or steepest-descent")
        self.method, self.tolerance = method, number("tolerance", tolerance)
        self.sigma = None if sigma is None else number("sigma", sigma)
        self.rho = None if rho is None else number("rho", rho)

    def budget(self, problem: Problem) -> int:
        return 200 if self.method == "steepest-descent" else 30

    def iterate(self, problem: Problem) -> Iterator[Step]:
        sigma = self.sigma or 0.75 * steady_sigma(problem)
        rho = self.rho or penalty(problem.sigma, sigma, 4, 0.24)
        problem.chosen |= {"sigma": sigma, "rho": rho, "method": self.method}
        scheme = getattr(self, "_" + self.method.replace("-", "_"))
        # Steepest descent moves ρ times as far as the others for the same distance from the end.
        enough = self.tolerance * sigma * (min(rho, 1) if self.method == "steepest-descent" else 1)

        # A learned prior is not convex, and a few splitting steps from a larger σ find a better
        # basin. Whoever fixes σ gets the plain algorithm.
        previous = problem.start
        for k, wider in enumerate(() if self.sigma else (6, 3.5, 2)):
            level = min(wider * sigma, 0.3)
            x = problem.fit(previous, penalty(problem.sigma, level, k, None), accuracy=0.1 * level)
            previous = problem.project(self.denoise(x, level))
        for k, (x, seen, denoised) in enumerate(scheme(problem, previous, sigma, rho)):
            prior = rho / 2 * float((seen * (seen - denoised)).sum())
            objective = problem.data_term(problem.residual(x)) + prior
            yield Step(
                problem.project(x),
                k > 0 and rms(x - previous) < enough,
                problem.residual(x),
                objective,
            )
            previous = x

    def _fixed_point(self, problem: Problem, x: Tensor, sigma: float, rho: float) -> Iterates:
        """x ← argmin ‖A x − y‖² + ρ ‖x − D(x)‖², with Nesterov's momentum."""
        ahead = x
        for k in count():
            denoised = self.denoise(ahead, sigma) if k else ahead
            previous, x = (
                x,
                problem.fit(problem.project(denoised), rho, accuracy=self.tolerance * sigma / 2),
            )
            yield x, ahead, denoised
            ahead = x + min(k / (k + 3), 0.6) * (x - previous)

    def _admm(self, problem: Problem, x: Tensor, sigma: float, rho: float) -> Iterates:
        """Splits x = v with a penalty of β, and takes one fixed-point step for v."""
        v, u, beta = x, 0 * x, rho / 2
        while True:
            x = problem.fit(v - u, beta, accuracy=self.tolerance * sigma / 2)
            seen, denoised = v, self.denoise(v, sigma)
            v = (rho * problem.project(denoised) + beta * (x + u)) / (rho + beta)
            u = u + x - v
            yield v, seen, denoised

    def _steepest_descent(self, problem: Problem, x: Tensor, sigma: float, rho: float) -> Iterates:
        step = 1.8 / (problem.lipschitz + rho)
        while True:
            seen, denoised = x, self.denoise(x, sigma)
            x = x - step * (
                problem.gradient(problem.residual(x)) + rho * (x - problem.project(denoised))
            )
            yield x, seen, denoised
