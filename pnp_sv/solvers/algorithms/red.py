"""Regularisation by denoising."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from pnp_sv.base.gradients import as_scalar, without_gradient
from pnp_sv.solvers.algorithms.hqs import penalty
from pnp_sv.solvers.averages import rms
from pnp_sv.solvers.checks import number, optional_number
from pnp_sv.solvers.plug_and_play import PlugAndPlay
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.results import Step

Method = Literal["fixed-point", "admm", "steepest-descent"]

# The default σ goes as the square root of the noise, so it varies over the scene in the same way.
_NOISE_EXPONENT = 0.5
# These three are heuristics. They limit the σ of the warm-up, the momentum of the fixed-point
# scheme, and the step of steepest descent, which is stable below 2 over the curvature.
_LARGEST_SIGMA = 0.3
_MOST_MOMENTUM = 0.6
_DESCENT_STEP = 1.8


class _Iterate(NamedTuple):
    """An estimate, with the image that the denoiser last saw and what it made of that."""

    x: Tensor
    noisy: Tensor
    denoised: Tensor
    accurate: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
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

    def iterate(self, problem: ImageProblem) -> Iterator[Step]:
        tuning = problem.tuning
        sigma = self.sigma or tuning.red_sigma
        # The floor on ρ is the one that splitting has at its fifth iteration.
        rho = self.rho or penalty(problem, sigma, 4, tuning.red_trade_off)
        settings = {"sigma": sigma, "rho": rho, "method": self.method}
        least_move = self.tolerance * sigma
        if self.method == "steepest-descent":  # Its steps are ρ times as long as the others'.
            least_move = least_move * min(rho, 1)

        # A user who fixes σ gets the plain algorithm.
        warm_up = () if self.sigma else tuning.red_warm_up
        problem, previous = self._warm_start(problem, [factor * sigma for factor in warm_up])
        scheme = {
            "fixed-point": self._fixed_point,
            "admm": self._admm,
            "steepest-descent": self._steepest_descent,
        }[self.method]
        for k, (x, noisy, denoised, accurate) in enumerate(scheme(problem, previous, sigma, rho)):
            residual = problem.residual(x)
            prior_term = rho / 2 * (noisy * _prior_gradient(problem, noisy, denoised)).sum()
            objective = problem.data_term(residual) + without_gradient(prior_term)
            # The data hardly constrain the margin, where a prior can go on drifting.
            converged = k > 0 and rms(problem.model.crop(x - previous)) < least_move
            yield Step(problem.project(x), converged, residual, objective, accurate, settings)
            previous = x

    def _fixed_point(
        self, problem: ImageProblem, x: Tensor, sigma: float, rho: float
    ) -> Iterator[_Iterate]:
        """x ← argmin ‖A x − y‖² + ρ ‖x − D(x)‖², with Nesterov's momentum."""
        prior, accuracy = self.prior_for(problem), self.tolerance * sigma / 2
        extrapolated, dual = x, None
        for k in count():
            denoised = problem.denoise(prior, extrapolated, sigma) if k else extrapolated
            previous = x
            z = problem.project(denoised)
            x, dual, accurate = problem.data_step(z, rho, accuracy=accuracy, warm_start=dual)
            yield _Iterate(x, extrapolated, denoised, accurate)
            extrapolated = x + min(k / (k + 3), _MOST_MOMENTUM) * (x - previous)

    def _admm(
        self, problem: ImageProblem, x: Tensor, sigma: float, rho: float
    ) -> Iterator[_Iterate]:
        """Split x = v with a penalty β and a multiplier u, and take one fixed-point step for v."""
        prior, accuracy = self.prior_for(problem), self.tolerance * sigma / 2
        beta = rho / 2
        v, u, dual = x, 0 * x, None
        while True:
            x, dual, accurate = problem.data_step(v - u, beta, accuracy=accuracy, warm_start=dual)
            noisy, denoised = v, problem.denoise(prior, v, sigma)
            v = (rho * problem.project(denoised) + beta * (x + u)) / (rho + beta)
            u = u + x - v
            yield _Iterate(v, noisy, denoised, accurate)

    def _steepest_descent(
        self, problem: ImageProblem, x: Tensor, sigma: float, rho: float
    ) -> Iterator[_Iterate]:
        """x ← x − τ (Aᵀ(A x − y) + ρ (x − D(x)))."""
        prior = self.prior_for(problem)
        prior_curvature = as_scalar(_prior_gradient(problem, torch.ones_like(x), 0 * x).max())
        step = _DESCENT_STEP / (problem.lipschitz + rho * prior_curvature)
        while True:
            noisy, denoised = x, problem.denoise(prior, x, sigma)
            prior_gradient = _prior_gradient(problem, x, problem.project(denoised))
            x = x - step * (problem.gradient(problem.residual(x)) + rho * prior_gradient)
            yield _Iterate(x, noisy, denoised)

    def _warm_start(
        self, problem: ImageProblem, sigmas: list[float]
    ) -> tuple[ImageProblem, Tensor]:
        """Take a splitting step at each σ, and return the problem near the estimate, with it.

        A learned prior is not convex, and a few steps from a larger σ find a better basin.
        """
        prior, trade_off = self.prior_for(problem), problem.tuning.trade_off
        z, dual = problem.start, None
        problem = problem.with_independent_colours().linearised_at(z, _NOISE_EXPONENT)
        for k, sigma in enumerate(sigmas):
            sigma = min(sigma, _LARGEST_SIGMA)
            rho = penalty(problem, sigma, k, trade_off)
            x, dual, _ = problem.data_step(z, rho, accuracy=0.1 * sigma, warm_start=dual)
            z = problem.project(problem.denoise(prior, x, sigma))
            problem = problem.linearised_at(z, _NOISE_EXPONENT)
        return problem, z

    def budget(self, problem: ImageProblem) -> int:
        return 200 if self.method == "steepest-descent" else 30

    def __post_init__(self) -> None:
        super().__post_init__()
        if (method := self.method) not in get_args(Method):
            raise ValueError(f"got method={method!r}; use fixed-point, admm or steepest-descent")
        self._normalise(
            tolerance=number("tolerance", self.tolerance),
            sigma=optional_number("sigma", self.sigma),
            rho=optional_number("rho", self.rho),
        )


def _prior_gradient(problem: ImageProblem, x: Tensor, denoised: Tensor) -> Tensor:
    """Return x − D(x), over the square of the map by which the denoiser's σ varies."""
    scale = problem.prior_scale
    return x - denoised if scale is None else (x - denoised) / scale**2
