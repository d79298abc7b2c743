"""The best linear estimate."""

from collections.abc import Iterator
from typing import Any

import torch
from deepinv.physics import LinearPhysics
from torch import Tensor
from torch.fft import fftfreq, irfft2, rfft2, rfftfreq

from pnp_sv.solvers.base import Solver, Step, number
from pnp_sv.solvers.problem import Problem


class Wiener(Solver):
    """x = m + C Aᵀ (A C Aᵀ + ρ)⁻¹ (y − A m), for a scene of mean m and covariance C.

    For one PSF this is the filter H̄ / (|H|² + ρ (f² + f₀²)), as C has the spectrum of photographs,
    1 / (f² + f₀²). For a varying PSF, each part of the field is filtered with its own H, and a few
    conjugate-gradient steps remove the seams between the parts and the ringing at the border.

    Args:
        rho: The noise's power over the scene's. By default it follows the noise.
        corner: f₀, in cycles a pixel.
        accuracy: A bound on the rms error, as a share of the intensity range.

    See `Solver` for the other settings.
    """

    def __init__(
        self,
        physics: LinearPhysics,
        *,
        rho: float | None = None,
        corner: float = 0.05,
        accuracy: float = 0.01,
        **settings: Any,
    ) -> None:
        super().__init__(physics, **settings)
        self.rho = None if rho is None else number("rho", rho)
        self.corner, self.accuracy = number("corner", corner), number("accuracy", accuracy)

    def iterate(self, problem: Problem) -> Iterator[Step]:
        rho = self.rho or 0.14 * (problem.sigma / 0.01) ** 1.65
        problem.chosen["rho"] = rho

        def spectrum(squared_frequency: Tensor) -> Tensor:
            """That of C, scaled to a peak of 1."""
            return 1 / (1 + squared_frequency / self.corner**2)

        height, width = problem.start.shape[2:]
        prior = spectrum(fftfreq(height)[:, None] ** 2 + rfftfreq(width) ** 2).to(problem.y)
        mean = torch.ones_like(problem.start) * problem.start.mean((2, 3), keepdim=True)
        x = mean + problem.correction(
            problem.residual(mean),
            rho * self.corner**2,
            accuracy=self.accuracy,
            covariance=lambda x: irfft2(rfft2(x) * prior, x.shape[2:]),
            spectrum=spectrum,
        )
        yield Step(problem.project(x), converged=True)
