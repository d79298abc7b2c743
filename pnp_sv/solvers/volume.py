"""The inverse problem of a volume, in which the light that is there decides what may change.

A microscope passes nothing in a cone of frequencies around the axis, so a linear data step leaves
the haze of each object above and below it. Richardson-Lucy fills that cone because it changes each
voxel in proportion to its light. The data step here does the same, with the covariance
s² = diag(z) for the present estimate z, and it is preconditioned too. In the square root of the
light that covariance is even, so that is what a prior sees.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from pnp_sv.denoisers.prior import Denoiser, as_prior
from pnp_sv.physics.boundary import ending
from pnp_sv.physics.data_step import dot, ratio
from pnp_sv.solvers.problem import Fit, Problem

# As shares of the range: the light that even a dark voxel may gain, and that at which s is 1.
_DARK, _TYPICAL = 0.008, 0.3
# A prior sees this much of the margin, in planes and in pixels. The rest only explains haze.
_HALO = 2, 4, 4
_MOST_STEPS = 30
# A threshold shrinks the sample along with the error, and does best at this share of it.
_SHRINKING = 0.6


@dataclass(frozen=True, eq=False)
class VolumeProblem(Problem):
    """``centre`` is the estimate that the covariance follows. By default it is the ``start``."""

    centre: Tensor | None = None

    @property
    def error(self) -> float:
        """About the rms error that a data step leaves in x / s, which is the σ for a prior.

        It was fitted on generated volumes, and the bundled prior was trained to it.
        """
        return 0.14 * (self.sigma / 0.03) ** 0.425 * (self.model.spot_area / 500) ** 0.15

    @property
    def few_steps(self) -> int:
        """Those of a data step before a prior that was trained to them. Low noise needs more."""
        return min(max(round(math.log(0.15 / self.sigma)), 2), 6)

    def around(self, z: Tensor) -> Self:
        return replace(self, centre=z.detach())

    def spread(self, power: float = 1.0) -> Tensor:
        return self._variance.sqrt()

    def project(self, x: Tensor) -> Tensor:
        return x.maximum(self.lower)

    def fit(
        self,
        z: Tensor,
        rho: float,
        *,
        accuracy: float,
        residual: Tensor | None = None,
        steps: int | None = None,
        **hints: Any,
    ) -> Fit:
        """x = z + s² Aᵀ u, where (A s² Aᵀ + ρ / weights) u = y − A z, in at most so many ``steps``.

        These are conjugate gradients that sum x in place of u, as in Craig, "The N-Step Iteration
        Procedures". The first step then needs no A, and the last no further Aᵀ.
        """
        model, variance = self.model, self._variance
        residual = self.residual(z) if residual is None else residual
        weights = self.weights_at(residual)
        # A s² Aᵀ is about A Aᵀ times the local mean of s², which is the light that A z expects.
        expected = self._relative((self.y - residual.detach()).maximum(self.lower))
        scale, damping = expected.rsqrt(), rho / weights
        inverse = model.preconditioner(damping / expected) or (lambda r: r)
        damping = torch.where(weights > 0, damping, 0)

        x, direction, energy = z, torch.zeros_like(residual), residual.new_zeros(())
        for step in range(steps or _MOST_STEPS):
            preconditioned = scale * inverse(scale * residual)
            previous, energy = energy, dot(residual, preconditioned)
            if not steps and step and energy < accuracy**2 * residual.numel():
                return Fit(x)
            direction = preconditioned.addcmul(ratio(energy, previous), direction)
            pull, damped = model.At(direction), damping * direction
            change = variance * pull
            length = ratio(energy, dot(change, pull) + dot(damped, direction))
            x = x.addcmul(length, change)
            model.tally["inner_steps"] += 1
            if step + 1 != steps:
                residual = residual - length * (model.A(change) + damped)
        return Fit(x, accurate=bool(steps))

    def denoised(self, prior: Denoiser, x: Tensor, sigma: float, power: float = 1.0) -> Tensor:
        """The prior sees Anscombe's transform of the light, linear about the ``centre``.

        One that was trained in DPIR is also told of the data step, and ``power`` as the progress.
        """
        box = ending(self.model.box(_HALO))
        z, variance = self._centre[box], self._variance[box]
        s = variance.sqrt()
        root, change = 2 * self._typical * s, (x[box] - z) / s
        if (prior := as_prior(prior)).unrolled:
            level = (root / (2 * sigma) + 0.05).log() / 2
            focus = 0.7 * (variance / self._relative(self.start[box])).log()
            noise, blur = math.log(self.sigma / 0.03), math.log(self.model.spot_area / 500)
            numbers = 2 * power - 1, 0.7 * max(noise, -4), 0.6 * min(blur, 3), 4 * self.doubt**0.5
            maps = torch.cat([change, level, focus], 1)
            clean = prior.refine(root + change, sigma, maps, numbers)
        else:
            clean = prior(root + change, sigma * (_SHRINKING if prior.convex else 1))
        x = x.clone()
        x[box] = z.addcmul(s, clean - root)
        return x

    @property
    def _centre(self) -> Tensor:
        return self.start if self.centre is None else self.centre

    @cached_property
    def _variance(self) -> Tensor:
        return self._relative(self._centre)

    @property
    def _typical(self) -> float:
        return _TYPICAL + max(-float(self.lower), 0)

    def _relative(self, x: Tensor) -> Tensor:
        """The light in x, over that at which s is 1."""
        return (x - (self.lower - _DARK)).div_(self._typical)
