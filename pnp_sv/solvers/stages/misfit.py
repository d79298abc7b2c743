"""The ``misfit`` stage: where the residual of a solve stays above the noise, it counts as noise.

A solver that trusts such data too far bends the scene to fit them, and breaks it into dots. The
residual shows only the part of the model's error that no scene can absorb. So where it is a large
share of the detail, the deblurring as a whole is in doubt, and the result is shrunk towards the
measurement.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.gradients import without_gradient
from pnp_sv.kernels.smoothing import binomial_mean
from pnp_sv.sensor.operator_error import detail, detail_width
from pnp_sv.solvers.averages import local_mean
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.problems.covariance import NoiseMap
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.results import Step

if TYPE_CHECKING:
    from pnp_sv.solvers.solver import Solver

# The constants of the second solve are heuristics. The local power of the residual, over the
# variance, begins to count as a misfit at the first value, and counts in full at the second.
_CHANCE_POWER, _CERTAIN_POWER = 1.5, 3.0
# That power is averaged over about this many pixels each way, in 2-D and in 3-D.
_POWER_REACH = {2: 5, 3: 3}
# A second solve is worth its time if the variance grows by this factor on average.
_LEAST_GROWTH = 1.1
# A true misfit hardly depends on the noise that is assumed: by less than this power of it.
_LARGEST_EXPONENT = 0.15

# The constants of the shrinkage were chosen on simulations with wrong PSFs. It reaches half of its
# limit where the rms misfit is this share of the rms detail.
_HALF_SHRINKAGE_MISFIT = 0.2
_MOST_SHRINKAGE = 0.85
# The misfit and the detail are compared over this many times the width of the detail, each way.
_REGION_WIDTHS = 4


class FinalSolve(NamedTuple):
    """The solve that counts, and what the residual of the first one turned out to be.

    Attributes:
        problem: The problem that was solved, with any misfit counted as noise.
        residual_cause: It is ``"underfitted"`` if the solver alone left it above the noise.
        shrinkage: A map over the scene of the share of the result that is the measurement itself.
    """

    problem: ImageProblem
    step: Step
    residual_cause: Literal["noise", "misfit", "underfitted"] = "noise"
    shrinkage: Tensor | None = None


def solve_with_misfit(
    solver: "Solver", measurement: Measurement, solve: Callable[[ImageProblem], Step]
) -> FinalSolve:
    """Call ``solve`` once, and a second time if the residual stays above the noise."""
    problem, frame = measurement.problem, measurement.reference
    first = solve(problem)
    ignores_noise = solver.stops_early and solver.iterations
    if "misfit" not in frame.assumptions.stages or ignores_noise or not first.converged:
        return FinalSolve(problem, first)
    revised = _with_misfit_as_noise(problem, first.x, frame.strength)
    if revised is None:
        return FinalSolve(problem, first)
    second = solve(revised)
    if not _is_model_error(problem, first.x, revised, second.x):
        return FinalSolve(problem, first, "underfitted")
    return FinalSolve(revised, second, "misfit", _shrinkage(measurement, second.x))


def _with_misfit_as_noise(problem: ImageProblem, x: Tensor, strength: float) -> ImageProblem | None:
    """Return the problem with a larger variance where x leaves a misfit, or None if it has none."""
    with torch.no_grad():
        residual = problem.residual(x)
        weights = problem.active_weights(residual).expand_as(residual)
        # A strength above 1 is meant to leave more in the residual.
        sigma = without_gradient(problem.sigma) / min(strength, 1)
        used = weights > 0
        growth = _variance_growth(weights.sqrt() * residual / sigma, used)
        if not (growth * used).sum() > _LEAST_GROWTH * used.sum():
            return None
        counted = growth[used]
        typical_growth = float(counted.mean().minimum(2 * counted.median()))
        relative_growth = growth / typical_growth
    noise = relative_growth.sqrt()
    if problem.noise_map is not None:
        noise = problem.noise_map.on_sensor * noise
    return replace(
        problem,
        sigma=problem.sigma * typical_growth**0.5,
        weights=problem.weights / relative_growth,
        noise_map=NoiseMap(noise, problem.model),
    )


def _variance_growth(whitened: Tensor, used: Tensor) -> Tensor:
    """Return the factor by which each pixel's variance must grow to explain a whitened residual.

    A misfit is alike in neighbouring pixels, and harms as much as white noise would that had its
    power at low frequencies.
    """
    reach = _POWER_REACH[whitened.ndim - 2]
    coverage = local_mean(used.to(whitened), reach).clamp_min(0.1)
    power = local_mean(whitened**2, reach) / coverage
    low_frequency_power = local_mean(_low_pass(whitened) ** 2, reach) / coverage
    evidence = ((power - _CHANCE_POWER) / (_CERTAIN_POWER - _CHANCE_POWER)).clamp(0, 1)
    return 1 + evidence * (power.maximum(low_frequency_power) - 1)


@torch.no_grad()
def _is_model_error(
    problem: ImageProblem, first_x: Tensor, revised: ImageProblem, second_x: Tensor
) -> bool:
    """Whether the first residual was the model's fault, and not the solver's.

    What no scene explains stays when the data are trusted less. What a solver merely left grows.
    """
    first_residual = problem.residual(first_x)
    before = problem.data_term(first_residual)
    after = problem.data_term(problem.residual(second_x))
    variance_ratio = without_gradient(revised.sigma / problem.sigma) ** 2
    distrust = before / (revised.data_term(first_residual) / variance_ratio)
    return after <= before * distrust**_LARGEST_EXPONENT


@torch.no_grad()
def _shrinkage(measurement: Measurement, x: Tensor) -> Tensor:
    """Map the measurement's share of the result, from the misfit's power over the detail's."""
    problem = measurement.problem
    model = problem.model
    residual = problem.residual(x)
    weights = problem.active_weights(residual).expand_as(residual)
    by_chance = _CHANCE_POWER * without_gradient(problem.sigma) ** 2 / weights
    misfit_power = torch.where(weights > 0, residual**2 - by_chance, 0)
    light = model.sampling.interpolated(model.to_array(problem.y + measurement.point_light))
    detail_power = model.to_tensor(detail(light, model)).square() * (weights > 0)

    reach = round(_REGION_WIDTHS * detail_width(model))
    misfit_power = local_mean(misfit_power.mean(1, keepdim=True), reach).clamp_min(0)
    detail_power = local_mean(detail_power.mean(1, keepdim=True), reach)
    ratio = misfit_power / (_HALF_SHRINKAGE_MISFIT**2 * detail_power + 1e-30)
    odds = ratio.clamp_max(1e3) ** 2
    share = _MOST_SHRINKAGE * odds / (1 + odds)
    return model.to_scene(share.expand_as(residual)).clamp(0, _MOST_SHRINKAGE)


def _low_pass(residual: Tensor) -> Tensor:
    """Smooth across rows and columns, with a filter that keeps the variance of white noise."""
    return binomial_mean(F.pad(residual, (1, 1, 1, 1))) * (4**2 / (1 + 2**2 + 1))
