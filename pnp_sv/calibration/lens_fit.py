"""Fit the aberrations of a Seidel lens to PSFs, by nonlinear least squares from several starts.

The caller supplies the residuals, since it knows how its lens is drawn and what that is compared
with: images of beads, or the PSFs of an operator. The cost has many local minima, chiefly because
intensity hardly shows the signs of the aberrations, so one start is not enough.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import approx_fprime, least_squares

from pnp_sv.physics.boundary import Shape

#: The coefficients of a `SeidelLens` that a fit can find. Distortion is not among them: it only
#: moves a PSF, and the true place of a source is unknown.
FITTED_COEFFICIENTS = ("defocus", "spherical", "coma", "astigmatism", "field_curvature")
# The step of the finite differences. Parameters are of order 1, and PSFs may be drawn in single
# precision, whose rounding would swamp SciPy's far smaller default step.
_DIFFERENCE_STEP = 0.01


@dataclass(frozen=True)
class LensFit:
    """A local minimum: its parameters, its residuals, and half the sum of their squares."""

    parameters: np.ndarray
    residuals: np.ndarray
    cost: float


def fit_lens(
    residuals: Callable[[np.ndarray], np.ndarray],
    starts: Iterable[np.ndarray],
    *,
    max_evaluations: int,
    tolerance: float,
    limits: np.ndarray | float = np.inf,
    best_starts: int | None = None,
) -> list[LensFit]:
    """Descend from each start, and return the minima in the order of their cost, lowest first.

    Args:
        residuals: From the parameters, which are scaled to be of order 1, to a flat array.
        max_evaluations: The most trial steps of one descent.
        tolerance: A descent ends when a step lowers the cost by less than this fraction.
        limits: The largest magnitude that each parameter may have.
        best_starts: If given, descend only from this many starts: those with the lowest cost.
    """

    def jacobian(parameters: np.ndarray) -> np.ndarray:
        return approx_fprime(parameters, residuals, _DIFFERENCE_STEP)

    def descend(start: np.ndarray) -> LensFit:
        minimum = least_squares(
            residuals, start, jacobian, (-limits, limits), max_nfev=max_evaluations, ftol=tolerance
        )
        return LensFit(minimum.x, minimum.fun, minimum.cost)

    if best_starts is not None:
        starts = sorted(starts, key=lambda start: np.linalg.norm(residuals(start)))[:best_starts]
    return sorted(map(descend, starts), key=lambda fit: fit.cost)


def field_points(places: np.ndarray, shape: Shape, axis: np.ndarray | None = None) -> np.ndarray:
    """Convert ``(n, 2)`` places in pixels to a lens's field points.

    A field point is measured from the optical ``axis``, by default the centre of the frame, in
    units of half the frame's diagonal.
    """
    half_frame = (np.array(shape) - 1) / 2
    return (places - (half_frame if axis is None else axis)) / np.hypot(*half_frame)
