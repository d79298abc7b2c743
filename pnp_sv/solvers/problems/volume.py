"""The inverse problem of a volume, in which each voxel may change in proportion to its light.

A microscope passes nothing in a cone of frequencies around the axis, so a linear data step leaves
the haze of each object above and below it. Richardson-Lucy fills that cone because it changes each
voxel in proportion to its light. The data step here does the same, with the prior covariance
s² = diag(z) for the present estimate z, and it is preconditioned too. In the square root of the
light that covariance is uniform, so the square root is what a prior sees.

The constants of this module were fitted on simulated stacks.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from torch import Tensor

from pnp_sv.base.gradients import larger, safe_to_overwrite
from pnp_sv.denoisers.functions import as_prior
from pnp_sv.denoisers.prior import Denoiser, Guide
from pnp_sv.physics.boundary import trailing_index
from pnp_sv.physics.data_step import Solution
from pnp_sv.solvers.problem import DataStep
from pnp_sv.solvers.problems.covariance import noise_covariance, over_weights
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.tuning import for_volume

# The prior variance is (intensity + 0.008) / 0.3. The floor lets dark voxels brighten.
_INTENSITY_FLOOR, _TYPICAL_INTENSITY = 0.008, 0.3
# A prior sees this many planes, rows and columns of the margin. The rest only explains haze.
_PRIOR_HALO = 2, 4, 4
_MOST_STEPS = 30  # This limits the conjugate-gradient steps for each frame.
# A convex prior shrinks the specimen along with the error, and does best at this share of σ.
_CONVEX_SIGMA_SHARE = 0.5
# The noise that a data step lets in is far from white. The denoiser's σ is at least this many times
# that noise, in the early iterations and in the last.
_NOISE_CLEARANCE, _LAST_NOISE_CLEARANCE = 1.8, 1.2


@dataclass(frozen=True, eq=False, kw_only=True)
class VolumeProblem(ImageProblem):
    """The prior variance follows the ``estimate``, which by default is the ``start``."""

    estimate: Tensor | None = None

    _defaults = staticmethod(for_volume)

    def linearised_at(self, z: Tensor, noise_exponent: float) -> Self:
        return replace(self, estimate=z)

    def project(self, x: Tensor) -> Tensor:
        return x.maximum(self.lower_bound)

    def data_step(
        self,
        z: Tensor,
        rho: float,
        *,
        accuracy: float,
        residual: Tensor | None = None,
        warm_start: Tensor | None = None,
    ) -> DataStep:
        """Solve x = z + s² Aᵀ u, where (A s² Aᵀ + ρ V) u = y − A z.

        s changes from step to step, so the ``warm_start`` is not used.
        """
        model = self.model

        def solve(residual: Tensor, variance: Tensor) -> Solution:
            weights = self.active_weights(residual)
            # A s² Aᵀ is about A Aᵀ times the local mean of s², which follows the light A z.
            mean_variance = self._variance_at((self.y - residual).maximum(self.lower_bound))
            scale = mean_variance.rsqrt()
            inverse = model.preconditioner(over_weights(rho / mean_variance, weights))
            return self._solve_dual(
                model.A,
                residual,
                lambda r: scale * (inverse(scale * r) if inverse else scale * r),
                backward=lambda u: safe_to_overwrite(model.A_adjoint(u)).mul_(variance),
                damping=noise_covariance(rho, weights, self.correlation),
                accuracy=accuracy * residual[0].numel() ** 0.5,
                least_steps=1,
                steps=self.frame_count * _MOST_STEPS,
            )

        residual = self.residual(z) if residual is None else residual
        solution = self._checkpointed(solve, residual, self._prior_variance)
        model.work_counts["inner_steps"] += solution.steps
        change = solution.u  # The `backward` operator has made it s² Aᵀ u.
        return DataStep(safe_to_overwrite(change).add_(z), accurate=solution.converged)

    def denoise(
        self, denoiser: Denoiser, x: Tensor, sigma: float, guide: Guide | None = None
    ) -> Tensor:
        """Denoise Anscombe's transform of the light, linearised about the ``estimate``."""
        if as_prior(denoiser).convex:
            sigma = sigma * _CONVEX_SIGMA_SHARE
        box = self._prior_box
        z = self._estimate[box]
        scale = self._scale_in_prior_box
        transformed_z = 2 * self._typical_intensity * scale
        transformed_x = transformed_z.addcdiv(x[box] - z, scale)
        denoised = self.apply_prior(denoiser, transformed_x, sigma, guide)
        x = x.clone()
        x[box] = z.addcmul(scale, denoised - transformed_z)
        return x

    def denoiser_sigmas(self, sigmas: list[float], rhos: list[float]) -> list[float]:
        """Keep each σ clear of the noise that its data step lets in.

        Noise that a prior takes for detail would grow with each iteration. The last σ is lower
        under a wide PSF, where less of the error is noise.
        """
        noises = [self.sigma * self.model.noise_gain(rho) for rho in rhos]
        early = [
            larger(sigma, _NOISE_CLEARANCE * noise)
            for sigma, noise in zip(sigmas[:-1], noises[:-1], strict=True)
        ]
        last = larger(self._psf_area / 150, 1) ** -0.15 * sigmas[-1]
        return [*early, larger(last, _LAST_NOISE_CLEARANCE * noises[-1])]

    @property
    def prior_scale(self) -> Tensor:
        return self._prior_variance.sqrt()

    @property
    def _prior_box(self) -> tuple[Any, ...]:
        return trailing_index(self.model.frame_box(_PRIOR_HALO))

    @cached_property
    def _scale_in_prior_box(self) -> Tensor:
        return self._prior_variance[self._prior_box].sqrt()

    @property
    def _frame_in_prior_box(self) -> tuple[Any, ...]:
        spans = zip(self.model.frame_box([0, 0, 0]), self.model.frame_box(_PRIOR_HALO), strict=True)
        return trailing_index(
            slice(frame.start - box.start, frame.stop - box.start) for frame, box in spans
        )

    @property
    def _estimate(self) -> Tensor:
        return self.start if self.estimate is None else self.estimate

    @cached_property
    def _prior_variance(self) -> Tensor:
        return self._variance_at(self._estimate)

    @property
    def _typical_intensity(self) -> float:
        return _TYPICAL_INTENSITY + larger(-self.lower_bound, 0)

    def _variance_at(self, x: Tensor) -> Tensor:
        return (x - (self.lower_bound - _INTENSITY_FLOOR)).div_(self._typical_intensity)
