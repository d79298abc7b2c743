"""Where the residual of a solve stays above the noise, that misfit is the noise.

A solver that trusts such data too far bends the scene to fit them, and breaks it into dots. The
residual shows only the part of the model's error that no scene can absorb. So where it is a large
share of the detail, the deblurring as a whole is in doubt, and the result is shrunk towards the
measurement.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.gradients import without_gradient
from pnp_sv.sensor.operator_error import detail, detail_width
from pnp_sv.solvers.fusion.measurement import Fusion
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.problem import Problem, local_mean
from pnp_sv.solvers.results import Step

Part = TypeVar("Part", bound=Measurement | Fusion)

# The local power of the residual over the variance: where it begins to count, and counts in full.
_CHANCE, _CERTAIN = 1.5, 3.0
# The residual's power is averaged over about this many pixels each way, in 2-D and in 3-D.
_REACH = {2: 5, 3: 3}
# A second solve is worth its time if the variance grows by this factor on average.
_WORTHWHILE = 1.1
# A true misfit hardly follows the noise that is assumed: by less than this power of it.
_RESPONSE = 0.15
_TAPS = 1.0, 2.0, 1.0  # The taps of the low-pass filter for a residual.
# The measurement's share of a result is a half where the rms misfit is this share of the rms
# detail, and it never exceeds the second number. Both were chosen on simulations with wrong PSFs.
_HALF_TRUSTED, _MOST_MEASURED = 0.2, 0.85
# The misfit and the detail are compared over this many times the width of the detail, each way.
_REGION = 4


class Solved(NamedTuple):
    """The solve that counts, and what the residual of the first one turned out to be.

    Attributes:
        measurement: With any misfit counted as noise.
        residual: ``"underfitted"`` if it was above the noise, but only because of the solver.
        shrinkage: Over the scene, the share of the result that is the measurement itself.
    """

    measurement: Measurement | Fusion
    step: Step
    residual: Literal["noise", "misfit", "underfitted"] = "noise"
    shrinkage: Tensor | None = None

    @property
    def shown(self) -> Measurement | Fusion:
        """The measurement whose `scene` is the result."""
        if self.shrinkage is None:
            return self.measurement
        return self.measurement.shrunk(self.shrinkage)


def solved_with_misfit(
    measurement: Measurement | Fusion, solve: Callable[[Measurement | Fusion], Step]
) -> Solved:
    """Solve once, and a second time if the residual stays above the noise."""
    first = solve(measurement)
    revised = first.converged and _with_misfit(measurement, first.x)
    if not revised:
        return Solved(measurement, first)
    second = solve(revised)
    if not _is_confirmed(measurement.problem, first.x, revised.problem, second.x):
        return Solved(measurement, first, "underfitted")
    return Solved(revised, second, "misfit", _shrinkage(measurement, second.x))


def _with_misfit(measurement: Part, x: Tensor) -> Part | None:
    """The measurement with the misfit of its solution ``x`` as noise, if there is any to count."""
    problem = measurement.problem
    with torch.no_grad():
        # A strength above 1 is meant to leave more in the residual.
        sigma = without_gradient(problem.sigma) / min(measurement.strength, 1)
        residual = problem.residual(x)
        weights = problem.weights_at(residual).expand_as(residual)
        used, reach = (weights > 0).to(residual), _REACH[x.ndim - 2]
        whitened, share = weights.sqrt() * residual / sigma, local_mean(used, reach).clamp_min(0.1)
        power, coherent = (
            local_mean(part**2, reach) / share for part in (whitened, _low_frequencies(whitened))
        )
        evidence = ((power - _CHANCE) / (_CERTAIN - _CHANCE)).clamp(0, 1)
        growth = 1 + evidence * (power.maximum(coherent) - 1)
        counted = growth[used > 0]
        if not counted.mean() > _WORTHWHILE:
            return None
        typical = float(counted.mean().minimum(2 * counted.median()))
        relative = growth / typical
    grain = relative.sqrt() if problem.grain is None else problem.grain * relative.sqrt()
    revised = copy.copy(measurement)
    vars(revised)["problem"] = replace(
        problem, sigma=problem.sigma * typical**0.5, weights=problem.weights / relative, grain=grain
    )
    return revised


def _is_confirmed(first: Problem, x: Tensor, revised: Problem, second: Tensor) -> bool:
    """Whether the residual of ``x`` was the model's, judged by the ``second`` solution.

    What no scene explains stays when the data are trusted less. What a solver merely left grows.
    """
    with torch.no_grad():
        residuals = [first.residual(scene) for scene in (x, second)]
        before, after = map(first.data_term, residuals)
        as_revised = (
            revised.data_term(residuals[0]) / without_gradient(revised.sigma / first.sigma) ** 2
        )
    return after <= before * (before / as_revised) ** _RESPONSE


@torch.no_grad()
def _shrinkage(measurement: Measurement | Fusion, x: Tensor) -> Tensor:
    """It follows the residual's power beyond the variance, over that of the detail nearby."""
    problem = measurement.problem
    model, residual = problem.model, problem.residual(x)
    weights = problem.weights_at(residual).expand_as(residual)
    variance = _CHANCE * without_gradient(problem.sigma) ** 2 / weights
    excess = torch.where(weights > 0, residual**2 - variance, 0)
    light = model.sampling.interpolated(model.array(problem.y + measurement.point_light))
    power = model.tensor(detail(light, model)).square() * (weights > 0)
    reach = round(_REGION * detail_width(model))
    excess, power = (local_mean(part.mean(1, True), reach) for part in (excess, power))
    unexplained = (excess.clamp_min(0) / (_HALF_TRUSTED**2 * power + 1e-30)).clamp_max(1e3) ** 2
    share = _MOST_MEASURED * unexplained / (1 + unexplained)
    return model.to_scene(share.expand_as(residual)).clamp(0, _MOST_MEASURED)


def _low_frequencies(residual: Tensor) -> Tensor:
    """A low-pass filter across rows and columns that keeps the variance of white noise.

    A misfit is alike in neighbouring pixels, and harms as white noise of its power there would.
    """
    taps = residual.new_tensor(_TAPS)
    kernel = torch.outer(taps, taps) / taps.square().sum()
    planes = residual.reshape(-1, 1, *residual.shape[-2:])
    return F.conv2d(planes, kernel[None, None], padding="same").view_as(residual)
