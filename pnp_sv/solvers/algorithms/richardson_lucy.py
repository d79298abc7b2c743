"""Richardson-Lucy deconvolution."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pnp_sv.base.gradients import as_scalar, without_gradient
from pnp_sv.denoisers.classical.proximal import TotalVariation
from pnp_sv.kernels.pointwise import pointwise
from pnp_sv.physics.data_step import safe_ratio
from pnp_sv.solvers.plug_and_play import PlugAndPlay
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.results import Step

# These two are heuristics. The iteration stops when its cost falls by less than this share.
_LEAST_PROGRESS = 1e-3
_MOST_MOMENTUM = 0.97


@dataclass(frozen=True, eq=False, kw_only=True)
class RichardsonLucy(PlugAndPlay):
    """x ← x · Aᵀ(y / (A x + b)) / Aᵀ1, the likeliest scene under photon noise.

    b is the ``background`` if one is given, with any camera offset that is found.

    Run to the end, it fits the noise too. It therefore stops when an iteration no longer pays for
    the roughness that it adds: when ½ ‖A x − y‖² + λ Σ |∇x| turns upward. Given ``iterations``, it
    runs exactly that many.

    Args:
        denoiser: An optional prior, applied lightly after each iteration.
        accelerate: Extrapolate between iterations, which needs about ten times fewer. By default it
            is on, except with ``textbook``.

    See `Solver` and `PlugAndPlay` for the other settings.
    """

    default_denoiser = None
    stops_early = True

    accelerate: bool | None = None

    def iterate(self, problem: ImageProblem) -> Iterator[Step]:
        if not problem.model.preserves_positivity:
            raise ValueError("Richardson-Lucy needs an operator without negative entries")
        tuning = problem.tuning
        total_variation = TotalVariation(aspect=problem.voxel_sides[0])
        costs: list[float] = []
        roughness = 0.0
        for x, residual in self._updates(problem):
            # The residual is that of the step's starting point, so the roughness is a step old too.
            costs.append(
                problem.data_term(residual) + without_gradient(tuning.tv_weight) * roughness
            )
            counted = x if tuning.rl_counts_margin else problem.model.crop(x)
            roughness = without_gradient(total_variation.penalty(counted))
            stalled = len(costs) > 2 and costs[-1] > (1 - _LEAST_PROGRESS) * max(costs[-3:-1])
            converged = len(costs) == self.iterations if self.iterations else stalled
            yield Step(x, converged, residual, costs[-1])

    def _updates(self, problem: ImageProblem) -> Iterator[tuple[Tensor, Tensor]]:
        """Repeat x ← x · Aᵀ(w · counts / (A x + b)) / Aᵀw, on the light above the lower bound.

        Each scene is yielded with the residual at the point from which it stepped. Acceleration
        extrapolates along the last step, by how well the last two steps agree: Biggs and Andrews,
        "Acceleration of Iterative Image Restoration Algorithms".
        """
        model, floor = problem.model, problem.lower_bound
        light = problem.y - floor * model.flat_field
        # The ratio already allows for photon noise, so w is only the rest of the weights.
        weights = problem.reliability.expand_as(light)
        pedestal = _pedestal(problem, light, weights)
        counts = (light + pedestal).clamp_min(0)
        least_expected = 1e-7 * without_gradient(counts.max()) + 1e-30
        sensitivity = _sensitivity(problem, weights)

        mean = ((weights * light).sum() / weights.sum()).clamp_min(1e-3)
        x = torch.ones_like(problem.start) * mean
        if problem.tuning.rl_starts_from_measurement:
            x = (problem.start - floor).maximum(1e-2 * x)
        extrapolated, last_step = x, None
        while True:
            expected = model.A(extrapolated), pedestal, least_expected
            residual = problem.censored(_shortfall(counts, *expected))
            excess = model.A_adjoint(_weighted_ratio(residual, weights, *expected))
            previous = x
            step, x = _multiplied(extrapolated, excess, sensitivity)
            del expected, excess, extrapolated  # In a volume, these arrays take much memory.
            if self.denoiser:
                denoised = self.relaxed_denoise(problem, x + floor, problem.tuning.tv_weight)
                denoised = (denoised - floor).clamp_min(1e-6)
                step, x = step + denoised - x, denoised
            yield x + floor, residual

            momentum = 0.0
            if self.accelerate and last_step is not None:
                agreement = as_scalar(safe_ratio(*_overlaps(step, last_step)))
                momentum = min(max(agreement, 0), _MOST_MOMENTUM)
            extrapolated, last_step = _extrapolated(x, previous, momentum), step

    def budget(self, problem: ImageProblem) -> int:
        if self.denoiser:
            return 60
        return 300 if self.accelerate else 2000

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.accelerate is None:
            self._normalise(accelerate=not self.textbook)
        # The update is a product, so even the published algorithm keeps the scene above zero.
        if self.nonnegative is None:
            self._normalise(nonnegative=True)


@pointwise
def _shortfall(counts: Tensor, blurred: Tensor, pedestal: Tensor, least: float) -> Tensor:
    return counts - (blurred + pedestal).clamp_min(least)


@pointwise
def _weighted_ratio(
    residual: Tensor, weights: Tensor, blurred: Tensor, pedestal: Tensor, least: float
) -> Tensor:
    return weights * residual / (blurred + pedestal).clamp_min(least)


@pointwise
def _multiplied(x: Tensor, excess: Tensor, sensitivity: Tensor) -> tuple[Tensor, Tensor]:
    """Return the multiplicative step from x, and where it ends."""
    step = x * (excess / sensitivity).clamp_min(-1)
    return step, x + step


@pointwise
def _overlaps(step: Tensor, last_step: Tensor) -> tuple[Tensor, Tensor]:
    return (step * last_step).sum(), last_step.square().sum()


@pointwise
def _extrapolated(x: Tensor, previous: Tensor, momentum: float) -> Tensor:
    """Go on past x, but at most halfway to zero, from where no multiplicative step returns."""
    return x.lerp(previous, -momentum).clamp_min(0.5 * x)


def _pedestal(problem: ImageProblem, light: Tensor, weights: Tensor) -> Tensor:
    """Return the b that is added to both sides of the ratio, so that they are counts.

    It is the background, with room for read noise and for the PSF's negative lobes, both of which
    take the light below zero. The factors are safety margins.
    """
    deepest = ((-light - problem.background) * (weights > 0.1)).clamp_min(0).max()
    return problem.background + 2 * deepest + 5 * problem.model.undershoot()


def _sensitivity(problem: ImageProblem, weights: Tensor) -> Tensor:
    """Return Aᵀw with a floor, which slows the pixels of the scene that the sensor barely sees."""
    sensitivity = problem.model.A_adjoint(weights)
    return sensitivity.clamp_min(max(1e-3 * sensitivity.max(), -30 * sensitivity.min()))
