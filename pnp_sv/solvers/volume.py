"""The inverse problem of a volume, in which the light that is there decides what may change.

A microscope passes nothing in a cone of frequencies around the axis, so a linear data step leaves
the haze of each object above and below it. Richardson-Lucy fills that cone because it changes each
voxel in proportion to its light. The data step here does the same, with the covariance
s² = diag(z) for the present estimate z, and it is preconditioned too. In the square root of the
light that covariance is even, so that is what a prior sees.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.devices import tensor_like
from pnp_sv.base.filters import smooth
from pnp_sv.base.gradients import recomputed, scalar
from pnp_sv.denoisers.prior import Denoiser, as_prior
from pnp_sv.physics.boundary import trailing_index
from pnp_sv.physics.data_step import dot, safe_ratio
from pnp_sv.solvers.problem import Fit, Problem, over

# As shares of the range: the light that even a dark voxel may gain, and that at which s is 1.
_DARK, _TYPICAL = 0.008, 0.3
# A prior sees this much of the margin, in planes and in pixels. The rest only explains haze.
_HALO = 2, 4, 4
_MOST_STEPS = 30
# A threshold shrinks the sample along with the error, and does best at this share of it.
_SHRINKING = 0.5
# A prior is told at least this many times the noise, which is far from white.
_CLEARANCE, _LAST_CLEARANCE = 1.8, 1.2


@dataclass(frozen=True, eq=False)
class VolumeProblem(Problem):
    """``centre`` is the estimate that the covariance follows. By default it is the ``start``."""

    momentum: ClassVar = 0.4

    centre: Tensor | None = None

    @property
    def error(self) -> float:
        """About the rms error that the last data step leaves in x / s: the σ for a prior.

        The constants here and in `told` were fitted on simulated stacks.
        """
        return 0.17 * (self.sigma / 0.03) ** 0.425 * (self.model.spot_area / 500) ** 0.15

    def told(self, sigmas: Sequence[float], rhos: Sequence[float]) -> list[float]:
        """The σ to tell a prior after each data step, from those that the ``rhos`` stand for.

        Noise that a prior takes for detail grows with each iteration, so σ stays clear of the noise
        that a step lets in. The last σ is less under a wide PSF, where less of the error is noise.
        """
        noises = [self.sigma * self.model.noise_gain(rho) for rho in rhos]
        early = map(max, sigmas[:-1], (_CLEARANCE * noise for noise in noises))
        share = min((self.model.spot_area / 150) ** -0.15, 1)
        return [*early, max(share * sigmas[-1], _LAST_CLEARANCE * noises[-1])]

    def around(self, z: Tensor) -> Self:
        return replace(self, centre=z)

    def started(self, change: np.ndarray) -> Tensor:
        return super().started(smooth(change, 1)).maximum(self.lower)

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
        **hints: Any,
    ) -> Fit:
        """x = z + s² Aᵀ u, where (A s² Aᵀ + ρ V) u = y − A z.

        These are conjugate gradients that sum x in place of u, as in Craig, "The N-Step Iteration
        Procedures". That saves the last Aᵀ.
        """
        residual = self.residual(z) if residual is None else residual
        return recomputed(self._fit, z, residual, self._variance, rho, accuracy)

    def _fit(
        self, z: Tensor, residual: Tensor, variance: Tensor, rho: float, accuracy: float
    ) -> Fit:
        model = self.model
        weights = self.weights_at(residual)
        # A s² Aᵀ is about A Aᵀ times the local mean of s², which is the light that A z expects.
        expected = self._relative((self.y - residual).maximum(self.lower))
        scale, damping = expected.rsqrt(), safe_ratio(tensor_like(rho, weights), weights)
        inverse = model.preconditioner(over(rho / expected, weights)) or (lambda r: r)

        x, direction, energy = z.clone(), torch.zeros_like(residual), residual.new_zeros(())
        for step in range(self.frames * _MOST_STEPS):
            preconditioned = scale * inverse(scale * residual)
            previous, energy = energy, dot(residual, preconditioned)
            if step and energy < accuracy**2 * residual.numel():
                return Fit(x)
            direction = preconditioned.addcmul(safe_ratio(energy, previous), direction)
            pull, damped = model.At(direction), self.damped(direction, damping)
            change = variance * pull
            length = safe_ratio(energy, dot(change, pull) + dot(damped, direction))
            x.addcmul_(length, change)
            model.tally["inner_steps"] += 1
            residual = residual - length * (model.A(change) + damped)
            del pull, change  # Each is as large as the scene.
        return Fit(x, accurate=False)

    def denoised(self, prior: Denoiser, x: Tensor, sigma: float, power: float = 1.0) -> Tensor:
        """The prior sees Anscombe's transform of the light, linear about the ``centre``."""
        box = trailing_index(self.model.box(_HALO))
        z, s = self._centre[box], self._variance[box].sqrt()
        root, sigma = 2 * self._typical * s, sigma * (_SHRINKING if as_prior(prior).convex else 1)
        clean = self.applied(prior, root.addcdiv(x[box] - z, s), sigma)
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
        return _TYPICAL + max(-scalar(self.lower), 0)

    def _relative(self, x: Tensor) -> Tensor:
        """The light in x, over that at which s is 1."""
        return (x - (self.lower - _DARK)).div_(self._typical)
