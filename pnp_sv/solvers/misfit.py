"""A second opinion on the noise, for bright things on dark ground.

There, light's being positive is a strong constraint. The best positive scene explains the
measurement down to the noise, no more and no less, if the operator is right. What it cannot explain
is the operator's error. If it explains far more, what looked like noise was the scene.
"""

from itertools import islice

import numpy as np

from pnp_sv.solvers.filters import smooth
from pnp_sv.solvers.multiplicative import richardson_lucy
from pnp_sv.solvers.problem import Problem

_ROUNDS, _ITERATIONS = 3, 15
# A fit that is merely slow keeps improving by more than this in each round.
_STALLED = 0.85


def fitted_variance(problem: Problem, noise: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """The ``noise`` variance, corrected by the residual of a positive fit at ``counted`` pixels."""
    steps, previous = richardson_lucy(problem), np.inf
    for _ in range(_ROUNDS):
        *_, (_, residual) = islice(steps, _ITERATIONS)
        power = problem.model.array(residual * (problem.weights > 0)) ** 2
        ratio = np.sqrt(power[counted].mean() / noise[counted].mean())
        if 0.5 < ratio < 1.5:
            return noise
        stalled, previous = ratio > _STALLED * previous, ratio
        if stalled and ratio > 1:
            local = np.maximum(smooth(power, 4) - 2 * noise, 0)
            return noise + local.mean() / 4 + local / 25
    return noise * min(2 * ratio, 1) ** 2
