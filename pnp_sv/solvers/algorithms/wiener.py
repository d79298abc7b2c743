"""The best linear estimate."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fft import fftfreq, irfftn, rfftfreq, rfftn

from pnp_sv.base.filters import fitted_plane
from pnp_sv.base.gradients import self_adjoint
from pnp_sv.physics.lineage import LinearPhysics
from pnp_sv.solvers.numbers import number, optional
from pnp_sv.solvers.problem import Problem, shared_detail
from pnp_sv.solvers.results import Step
from pnp_sv.solvers.solver import Solver


class Wiener(Solver):
    """x = m + C Aᵀ (A C Aᵀ + ρ)⁻¹ (y − A m), for a scene of mean m and covariance C.

    For one PSF this is the filter H̄ / (|H|² + ρ (f² + f₀²)), as C has the spectrum of photographs,
    1 / (f² + f₀²). For a varying PSF, each part of the field is filtered with its own H, and a few
    conjugate-gradient steps remove the seams between the parts and the ringing at the border.
    In a volume, f is in cycles a lateral pixel on every axis.

    Given a ``noise`` without a gain, it is a linear filter: ``screen``, ``nonnegative``, the
    ``resolution`` and the operator's error are then off by default. Only the scene's power is still
    read from the image, unless ``rho`` or ``data_range`` states it.

    Args:
        rho: The noise's power over the scene's. By default it follows the noise.
        corner: f₀, in cycles a pixel.
        accuracy: A bound on the rms error, as a share of the intensity range. By default 0.01,
            or 0.0001 for the linear filter.

    See `Solver` for the other settings.
    """

    # A linear filter fits any data, and what it leaves is from raising the result to the floor.
    skips = frozenset({"misfit"})

    def __init__(
        self,
        physics: LinearPhysics,
        *,
        rho: float | None = None,
        corner: float = 0.05,
        accuracy: float | None = None,
        **settings: Any,
    ) -> None:
        noise = settings.get("noise")
        noises = noise if isinstance(noise, list | tuple) else [noise]
        linear = all(own is not None and not getattr(own, "gain", 0) for own in noises)
        if linear:
            skip = () if settings.get("screen") else "operator_error"
            plain = {"screen": False, "nonnegative": False, "resolution": 0, "skip": skip}
            settings = plain | settings
        accuracy = (1e-4 if linear else 1e-2) if accuracy is None else accuracy
        super().__init__(physics, **settings)
        self.rho = optional("rho", rho)
        self.corner, self.accuracy = number("corner", corner), number("accuracy", accuracy)

    def iterate(self, problem: Problem) -> Iterator[Step]:
        # The wider a volume's PSF, the more of the scene's power the image hides.
        hidden = problem.model.spot_area**0.5 / 2 if problem.aspect else 1
        rho = self.rho or 0.14 * (problem.sigma / problem.contrast / 0.01) ** 1.65 / max(hidden, 1)

        def spectrum(squared_frequency: Tensor) -> Tensor:
            """That of C, scaled to a peak of 1."""
            return 1 / (1 + squared_frequency / self.corner**2)

        sides, axes = problem.start.shape[2:], tuple(range(2, problem.start.ndim))
        steps = (problem.aspect or 1, 1)[3 - len(sides) :]
        along = torch.meshgrid(*map(fftfreq, sides[:-1], steps), rfftfreq(sides[-1]), indexing="ij")
        prior = spectrum(torch.stack(along).square().sum(0)).to(problem.y)
        mean = torch.ones_like(problem.start) * problem.start.mean(axes, keepdim=True)
        if sides != problem.y.shape[2:]:  # The scene goes on beyond the frame, and so may a slope.
            mean = mean + self_adjoint(fitted_plane, problem.start[0])

        def covariance(x: Tensor) -> Tensor:
            # The colours of a mosaic share their detail, and each keeps about its own variance.
            x = x if problem.model.sampling.tile is None else 2 * shared_detail(x)
            return irfftn(rfftn(x, dim=axes) * prior, sides, axes)

        step = problem.correction(
            problem.residual(mean),
            rho * self.corner**2,
            accuracy=self.accuracy,
            covariance=covariance,
            spectrum=spectrum,
        )
        x = problem.project(mean + step.x)
        yield Step(x, converged=True, accurate=step.accurate, settings={"rho": rho})
