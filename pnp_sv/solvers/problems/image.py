"""The inverse problem of a measured image. Mosaics and volumes extend it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.gradients import call_checkpointed
from pnp_sv.denoisers.prior import Guide, GuideMaps, Stage
from pnp_sv.kernels.pointwise import pointwise
from pnp_sv.physics.boundary import trailing_index
from pnp_sv.physics.data_step import Solution, conjugate_gradients
from pnp_sv.physics.linear import Linear
from pnp_sv.physics.model import ForwardModel
from pnp_sv.solvers.averages import local_mean
from pnp_sv.solvers.problem import DataStep, Problem
from pnp_sv.solvers.problems.covariance import NoiseMap, Stripes, noise_covariance, over_weights
from pnp_sv.solvers.tuning import Tuning, for_image

# The most conjugate-gradient steps for each frame, with a preconditioner and without one.
_MOST_STEPS, _MOST_UNPRECONDITIONED_STEPS = 60, 200
_COVERAGE_CELL = 12  # The side of a region, which holds many periods of any mosaic.


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageProblem(Problem):
    """A `Problem` whose norm on the sensor is weighted by the inverse covariance of the noise.

    Attributes:
        weights: σ² over each pixel's variance. A weight is about 1, and 0 where a pixel is left
            out. If all pixels are alike, it is a single 1.
        lower_bound: The scene is nowhere below this value.
        noise_map: How the noise follows the brightness, if it does.
        clipped: The pixels at which y is only a lower bound, if there are any.
        background: Light that is already subtracted from y, but still brings its photon noise.
        contrast: About the range of x, without any uniform slope across the frame.
        frame_count: How many fused frames y holds, one after another along its channels.
        correlation: The correlation of the noise between pixels, if there is any.
        stripes: The offsets of whole lines of pixels, if there are any.
        reweighted: Whether outliers were found, and given less weight.
        psf_error: The rms error of A x that the weights allow for, as a share of the detail.
        quiet_ratio: Under a user's uneven weights, the noise of the best pixels over the typical.
        frame_psf_area: The area of the whole frame's PSF. A block's own would set other defaults.
    """

    model: ForwardModel
    y: Tensor
    weights: Tensor
    lower_bound: Tensor
    noise_map: NoiseMap | None = None
    clipped: Tensor | None = None
    background: Tensor | float = 0.0
    contrast: float = 1.0
    frame_count: int = 1
    correlation: Linear | None = None
    stripes: Stripes | None = None
    reweighted: bool = False
    psf_error: float = 0.0
    quiet_ratio: float = 1.0
    frame_psf_area: float | None = None

    #: The row of `pnp_sv.solvers.tuning` for this kind of problem.
    _defaults: ClassVar[Any] = staticmethod(for_image)
    # Training replaces these two, since it has memory to spare and many images at once.
    _checkpointed: ClassVar[Any] = staticmethod(call_checkpointed)
    _solve_dual: ClassVar[Any] = staticmethod(conjugate_gradients)

    def residual(self, x: Tensor) -> Tensor:
        return self.censored(self.y - self.model.A(x))

    def censored(self, residual: Tensor) -> Tensor:
        """Remove the stripes from y − A x, and zero it where A x reaches a clipped value."""
        if self.stripes is not None:
            weights = self.weights if self.clipped is None else self.weights * ~self.clipped
            residual = self.stripes.subtracted_from(residual, weights)
        if self.clipped is None:
            return residual
        return residual * ~(self.clipped & (residual < 0))

    def active_weights(self, residual: Tensor) -> Tensor:
        """Return the weights without the clipped pixels that a `censored` residual satisfies."""
        if self.clipped is None:
            return self.weights
        return self.weights * ~(self.clipped & (residual == 0))

    def data_term(self, residual: Tensor) -> float:
        """Return the weighted ½ ‖A x − y‖², given the `residual` of x."""
        return float(_weighted_power(residual.detach(), self.weights.detach())) / 2

    def gradient(self, residual: Tensor) -> Tensor:
        return self.model.A_adjoint(-self.weights * residual)

    def project(self, x: Tensor) -> Tensor:
        """Raise x to the lower bound, and take the light that this adds from its surroundings."""
        light = x - self.lower_bound
        if light.is_cpu and not light.min() < 0:  # To ask a GPU would cost more than it saves.
            return x
        positive = light.clamp_min(0)
        added = local_mean(positive - light, self.model.reach)
        available = local_mean(positive, self.model.reach)
        return _raised(x, self.lower_bound, added, available)

    def data_step(
        self,
        z: Tensor,
        rho: float,
        *,
        accuracy: float,
        residual: Tensor | None = None,
        warm_start: Tensor | None = None,
    ) -> DataStep:
        residual = self.residual(z) if residual is None else residual
        noise_map = self.noise_map
        update = self.linear_update(
            residual,
            rho,
            accuracy=accuracy,
            covariance=self._prior_covariance(),
            sensor_scale=None if noise_map is None else noise_map.on_sensor**self.noise_exponent,
            warm_start=warm_start,
        )
        return update._replace(x=z + update.x)

    def linear_update(
        self,
        residual: Tensor,
        rho: float,
        *,
        accuracy: float,
        covariance: Linear = lambda x: x,
        spectrum: Linear | None = None,
        sensor_scale: Tensor | None = None,
        warm_start: Tensor | None = None,
    ) -> DataStep:
        """Return C Aᵀ (A C Aᵀ + ρ V)⁻¹ residual, for a prior ``covariance`` C and the noise's V.

        The preconditioner needs to know what C is like. ``spectrum`` maps the squared frequency to
        its power, and ``sensor_scale`` is its local standard deviation as a map over the sensor.
        """
        model, weights = self.model, self.active_weights(residual)
        damping = over_weights(rho, weights)
        scale = 1.0 if sensor_scale is None else sensor_scale
        steps = _MOST_UNPRECONDITIONED_STEPS if model.squared_mtf is None else _MOST_STEPS

        def solve(residual: Tensor, start: Tensor | None) -> Solution:
            inverse = model.preconditioner(damping / scale**2, spectrum)
            return self._solve_dual(
                lambda u: model.A(covariance(model.A_adjoint(u))),
                residual,
                lambda r: inverse(r / scale) / scale if inverse else r * weights / rho,
                damping=noise_covariance(rho, weights, self.correlation),
                accuracy=accuracy * (self.frame_count * self.start[0].numel()) ** 0.5,
                steps=self.frame_count * steps,
                start=start,
            )

        start = None if warm_start is None else warm_start * (weights > 0)
        solution = self._checkpointed(solve, residual, start)
        model.work_counts["inner_steps"] += solution.steps
        return DataStep(covariance(model.A_adjoint(solution.u)), solution.u, solution.converged)

    def stage(self, iteration: int, iterations: int) -> Stage:
        psf_area = self._psf_area
        return Stage(iteration, iterations, self.sigma, psf_area, self.psf_error, self.coverage)

    def guide(self, x: Tensor, z: Tensor, rho: float, stage: Stage) -> Guide:
        box, prior_scale = self._prior_box, self._scale_in_prior_box
        x, z = x[box], z[box]
        scale = x.new_ones(()).expand_as(x) if prior_scale is None else prior_scale
        margin_mask = torch.ones_like(x[:, :1])
        margin_mask[self._frame_in_prior_box] = 0
        unmeasured = margin_mask = margin_mask.expand_as(x)
        if self.weights.ndim and x[self._frame_in_prior_box].shape == self.y.shape:
            unmeasured = margin_mask.clone()
            unmeasured[self._frame_in_prior_box] = (1 - self.reliability).clamp_min(0)
        change, progress = (x - z) / scale, (z - self.start[box]) / scale
        maps = GuideMaps(change, progress, scale.expand_as(x), margin_mask, unmeasured)
        return Guide(maps, stage, rho, self.lower_bound, wrapped_priors=[])

    def colour_covariance(self, x: Tensor) -> Tensor:
        """Apply the prior covariance between the channels, which an image takes as independent."""
        return x

    def with_independent_colours(self) -> "ImageProblem":
        """Return the problem whose data step has no covariance between the channels."""
        return self

    @cached_property
    def prior_scale(self) -> Tensor | None:
        if self.noise_map is None or not self.noise_exponent:
            return None
        return self.noise_map.on_scene**self.noise_exponent

    @property
    def is_deblurring(self) -> bool:
        return self.model.is_camera

    @cached_property
    def coverage(self) -> float:
        """The number of measured values for each unknown one in a typical region, up to 1.

        A hole, or the strip that a block leaves out at a cut, does not change what is typical.
        """
        typical = float(self._typical_measured_share().mean())
        return min(typical * self.y.numel() / self.model.crop(self.start).numel(), 1)

    def _typical_measured_share(self) -> Tensor:
        """For each image, the median over its regions of the share of values that have a weight."""
        sides = [-(-side // _COVERAGE_CELL) for side in self.y.shape[2:]]
        measured = (self.weights > 0).expand_as(self.y).mean(1, True, dtype=self.y.dtype)
        shares = F.interpolate(measured, sides, mode="area").flatten(1)
        return shares.where(shares > 0, torch.nan).nanmedian(1).values.nan_to_num()

    @cached_property
    def tuning(self) -> Tuning:
        typical, quiet = (
            self._defaults(ratio * self.sigma, self.contrast, self._psf_area)
            for ratio in (1, self.quiet_ratio)
        )
        # σ ends at the local noise, so it has furthest to fall at the quietest pixels.
        return replace(typical, conditioned_iterations=quiet.conditioned_iterations)

    @property
    def aspect(self) -> float | None:
        return self.model.aspect if self.start.ndim == 5 else None

    @property
    def voxel_sides(self) -> tuple[float, ...]:
        """The side of a pixel or voxel along each axis, in units of its width."""
        return (1, 1) if self.aspect is None else (self.aspect, 1, 1)

    @cached_property
    def lipschitz(self) -> float:
        """An upper bound on the curvature of the `data_term`."""
        return self.model.squared_norm(self.weights)

    @property
    def reliability(self) -> Tensor:
        """The weights without the part that only follows the brightness."""
        if self.noise_map is None:
            return self.weights
        return self.weights * self.noise_map.on_sensor**2

    @property
    def _psf_area(self) -> float:
        return self.model.psf_area if self.frame_psf_area is None else self.frame_psf_area

    @property
    def _prior_box(self) -> tuple[Any, ...]:
        """The index of the part of the scene that a prior sees."""
        return (...,)

    @property
    def _scale_in_prior_box(self) -> Tensor | None:
        return self.prior_scale

    @property
    def _frame_in_prior_box(self) -> tuple[Any, ...]:
        return trailing_index(self.model.frame_box([0] * (self.start.ndim - 2)))

    def _prior_covariance(self) -> Linear:
        return (lambda x: x) if self.prior_scale is None else self.prior_scale.square().mul


@pointwise
def _raised(x: Tensor, bound: Tensor, added: Tensor, available: Tensor) -> Tensor:
    """Raise x to the bound, and take off the share of the ``available`` light that was added."""
    share = added.clamp_max(available) / available.clamp_min(1e-15)
    return x.clamp_min(bound) - (x - bound).clamp_min(0) * share


@pointwise
def _weighted_power(residual: Tensor, weights: Tensor) -> Tensor:
    return (weights * residual.square()).sum()
