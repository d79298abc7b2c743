"""The ``reweighting`` stage: outliers get less weight, by iteratively reweighted least squares.

The sensor's own tests find the gross faults. Milder ones, such as a weak cosmic ray across an edge,
show once the noise is known: they remain in the residual of a fit in which the scene is almost
free. The constants of this module are heuristics.
"""

from dataclasses import replace

from torch import Tensor

from pnp_sv.solvers.averages import local_mean
from pnp_sv.solvers.problems.covariance import over_weights
from pnp_sv.solvers.problems.image import ImageProblem

# This is the fit's ρ. Frequencies that the PSF passes with less power stay in the residual.
_RHO = 1e-3
# A residual keeps its full weight up to this many standard deviations. Then it falls as 1 / r⁴.
_OUTLIER_LIMIT = 3.5
# The detail that such a fit does not recover has this rms, as a share of the range.
_UNRECOVERED_DETAIL = 0.1
# The fits are run only if a quick test finds a residual of this many times the limit, at least
# this many pixels from the border.
_QUICK_TEST_LIMIT, _QUICK_TEST_BORDER = 1.4, 4
_ROUNDS = 4


def with_outliers_reweighted(problem: ImageProblem) -> ImageProblem:
    model = problem.model
    inverse = model.preconditioner(problem.y.new_tensor(_RHO))
    if inverse is None:
        return problem
    start_residual = problem.residual(problem.start)

    # The preconditioner alone approximates the fit away from the border, and usually clears it.
    dual = inverse(start_residual * (problem.weights > 0))
    interior = slice(_QUICK_TEST_BORDER, -_QUICK_TEST_BORDER)
    scores = _outlier_score(problem, _RHO * dual, model.A_adjoint(dual))
    if not (scores[:, :, *[interior] * (scores.ndim - 2)] > _QUICK_TEST_LIMIT).any():
        return problem

    reweighted = problem
    accuracy = 0.1 * problem.sigma / _RHO**0.5
    for _ in range(_ROUNDS):
        # Do not warm-start: the last solution has absorbed the outliers, and CG would stop at once.
        detail = reweighted.linear_update(start_residual, _RHO, accuracy=accuracy).x
        residual = start_residual - model.A(detail)
        robust_weights = _outlier_score(problem, residual, detail).clamp_min(1) ** -4
        reweighted = replace(problem, weights=problem.weights * robust_weights)
    # The first estimate must not keep what the data term now ignores.
    outliers = model.to_scene((1 - robust_weights) * residual)
    return replace(reweighted, start=problem.start - outliers, reweighted=True)


def _outlier_score(problem: ImageProblem, residual: Tensor, detail: Tensor) -> Tensor:
    """Return the fit's residual over the limit for an outlier.

    Besides the noise, the regularisation leaves up to √ρ / 2 of the scene's ``detail`` in it.
    """
    detail_power = problem.model.crop(local_mean(detail**2, 2)) + _UNRECOVERED_DETAIL**2
    variance = over_weights(problem.sigma**2, problem.weights) + _RHO / 4 * detail_power
    return residual.abs() / _OUTLIER_LIMIT * variance.rsqrt()
