"""Less weight for pixels that no scene explains, by iteratively reweighted least squares.

The sensor's own tests find the gross faults. Milder ones, such as a weak cosmic ray across an edge,
show once the noise is known: as residuals of a fit in which the scene is almost free.
"""

from dataclasses import replace

from torch import Tensor

from pnp_sv.solvers.problem import Problem, local_mean, over

# The fit's ρ. Frequencies that the PSF passes with less power than this stay in the residual.
_RHO = 1e-3
# A residual keeps its full weight up to this many standard deviations. Then it falls as 1 / r⁴.
_LIMIT = 3.5
# The rms of the detail that such a fit does not recover, as a share of the range.
_UNSEEN = 0.1
_ROUNDS = 4


def reweighted(problem: Problem) -> Problem:
    model = problem.model
    if (inverse := model.preconditioner(problem.y.new_tensor(_RHO))) is None:
        return problem
    residual = problem.residual(problem.start)

    def excess(misfit: Tensor, detail: Tensor) -> Tensor:
        """Over the limit. The fit's ρ leaves up to √ρ / 2 of the scene's ``detail`` in it too."""
        leak = _RHO / 4 * (model.crop(local_mean(detail**2, 2)) + _UNSEEN**2)
        return misfit.abs() / _LIMIT * (over(problem.sigma**2, problem.weights) + leak).rsqrt()

    # One filter approximates the fit away from the border, and usually shows that all is well.
    dual = inverse(residual * (problem.weights > 0))
    inner = slice(None), slice(None), *(slice(4, -4) for _ in residual.shape[2:])
    if not (excess(_RHO * dual, model.At(dual))[inner] > 1.4).any():
        return problem
    trial, accuracy = problem, 0.1 * problem.sigma / _RHO**0.5
    for _ in range(_ROUNDS):
        # Each fit starts afresh. The last one holds the faults, and is too near to be moved.
        fit = trial.correction(residual, _RHO, accuracy=accuracy)
        misfit = residual - model.A(fit.x)
        trust = excess(misfit, fit.x).clamp_min(1) ** -4
        trial = replace(problem, weights=problem.weights * trust)
    # The first guess must not keep what the data term now ignores.
    return replace(
        trial, start=problem.start - model.to_scene((1 - trust) * misfit), reweighted=True
    )
