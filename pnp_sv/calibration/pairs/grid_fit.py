"""Fit PSFs on a grid to the pairs of one channel, with every choice made by hold-out validation.

The held-out error decides when conjugate gradients stop, how fine the grid is, which boundary
condition holds, and whether shrinkage helps. The thresholds for those decisions are heuristics.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pnp_sv.calibration.pairs.image_pairs import ImagePairs
from pnp_sv.calibration.pairs.least_squares import PSFRegression
from pnp_sv.calibration.pairs.shrinkage import shrink_psfs
from pnp_sv.physics.boundary import Boundary, Shape
from pnp_sv.physics.neural import upsample

#: A finer model is worth refining again only if it leaves under this fraction of the held-out MSE.
WORTHWHILE_RATIO = 0.9
#: No camera could tell this MSE from none, for images with a peak of 1.
NEGLIGIBLE_MSE = 1e-9

# Each grid has this many nodes along a side, and halves the spacing of the one before.
_FIRST_GRID = 3
_FINER_GRIDS = 5, 9, 17
# Conjugate gradients restart after each of these runs, until one leaves over this part of the MSE.
_STEPS_PER_RUN = 8, 8, 10, 12, 16, 20, 25, 30, 40, 40
_STALLED_RATIO = 0.8
# This is the preconditioner's damping, per tap of a PSF and per unit of the remaining rms error.
# While that error is large, an undamped step would fill the PSFs' fine detail with it.
_DAMPING = 1.5e-3
# With the damping for this MSE, a few steps correct the low frequencies and leave the others.
_LOW_FREQUENCY_MSE = 1e-4
_SHRINKAGE_ROUNDS = 3
# A zero or circular boundary is accepted only if an open one has this many times its MSE.
_BOUNDARY_EVIDENCE = 1.5
# A pixel near the border keeps its full weight up to this many times the interior's MSE, since a
# varying PSF is hardest to fit there even when no unknown light comes in.
_TOLERATED_BORDER_EXCESS = 4


@dataclass(frozen=True)
class GridFit:
    """``(rows · cols, h, w)`` PSFs on a ``grid``, and the assumptions under which they were fitted.

    Attributes:
        border_weights: ``(H, W)``, below 1 where unknown light from outside the frame has come in.
        mse: The error on the held-out pairs.
    """

    psfs: Tensor
    grid: Shape
    boundary: Boundary
    border_weights: Tensor
    mse: float = math.inf

    def apply_border(self, pairs: ImagePairs) -> ImagePairs:
        """The ``pairs`` with this fit's boundary condition and its weights near the border."""
        return replace(pairs, boundary=self.boundary, weights=pairs.weights * self.border_weights)

    def regression(self, pairs: ImagePairs) -> PSFRegression:
        """The least-squares problem of the ``pairs``, on this grid and with this border."""
        return PSFRegression(self.apply_border(pairs), self.grid)

    def validate(self, held_out: ImagePairs) -> Self:
        """A copy whose ``mse`` is measured on the ``held_out`` pairs."""
        return replace(self, mse=self.regression(held_out).mse(self.psfs))


def fit_grid(
    training: ImagePairs, held_out: ImagePairs, progress: Callable[[float], object]
) -> GridFit:
    """Solve on ever finer grids, and denoise the PSFs. ``progress`` is called up to 0.6."""
    grid = grid_shape(training, _FIRST_GRID)
    zeros = torch.zeros(math.prod(grid), *training.margin.psf_shape)
    subset = training.subset()
    fit = _solve(GridFit(zeros, grid, "open", training.interior_mask()), subset, held_out)
    fit = _choose_boundary(fit, subset, held_out)
    fit = _refine_grid(fit, subset, held_out, progress)
    # With the subset's solution as a warm start, all pairs need be read only a few dozen times.
    if len(subset) < len(training):
        fit = _solve(fit, training, held_out)
        fit = _refine_grid(fit, training, held_out, lambda fraction: None)
    progress(0.6)
    return _denoise(fit, training, held_out)


def grid_shape(pairs: ImagePairs, count: int) -> Shape:
    """A grid of ``count`` nodes each way, or fewer if they would be under two pixels apart."""
    return tuple(min(count, n // 2 + 1) for n in pairs.margin.frame)


def _solve(start: GridFit, training: ImagePairs, held_out: ImagePairs) -> GridFit:
    """Least squares with early stopping, which ends the fit before it reaches the noise."""
    regression, validation = start.regression(training), start.regression(held_out)
    psfs = start.psfs
    best_mse = validation.mse(psfs)
    damping = math.inf
    for steps in _STEPS_PER_RUN:
        damping = min(_damping(psfs, best_mse), damping / 2)
        candidate = regression.solve(psfs, steps, damping)
        mse = validation.mse(candidate)
        stalled = mse > _STALLED_RATIO * best_mse
        if mse < best_mse:
            psfs, best_mse = candidate, mse
        if stalled or mse < NEGLIGIBLE_MSE:
            break
    return replace(start, psfs=psfs, mse=best_mse)


def _damping(psfs: Tensor, mse: float) -> float:
    return _DAMPING * psfs[0].numel() * mse**0.5


def _refine_grid(
    fit: GridFit, training: ImagePairs, held_out: ImagePairs, progress: Callable[[float], object]
) -> GridFit:
    """Move to finer grids while there are enough data, and the held-out error falls."""
    measurements = len(training) * training.weights.sum()
    for stage, count in enumerate(_FINER_GRIDS):
        progress(0.1 + 0.15 * stage)
        grid = grid_shape(training, count)
        unknowns = math.prod(grid) * math.prod(training.margin.psf_shape)
        if grid <= fit.grid or fit.mse < NEGLIGIBLE_MSE or unknowns >= 2 * measurements:
            continue
        maps_of_taps = fit.psfs.permute(1, 2, 0).unflatten(2, fit.grid)
        psfs = upsample(maps_of_taps, grid).flatten(2).permute(2, 0, 1)
        candidate = _solve(replace(fit, psfs=psfs, grid=grid), training, held_out)
        # The first refinement is kept whatever it gains.
        if stage > 0 and candidate.mse > WORTHWHILE_RATIO * fit.mse:
            break
        fit = _choose_boundary(candidate, training, held_out)
    return fit


def _denoise(fit: GridFit, training: ImagePairs, held_out: ImagePairs) -> GridFit:
    """Alternate shrinkage with a few steps of least squares, while the held-out error falls."""
    regression, validation = fit.regression(training), fit.regression(held_out)
    fit = replace(fit, mse=validation.mse(fit.psfs))
    if fit.mse <= NEGLIGIBLE_MSE:
        return fit
    damping = _damping(fit.psfs, _LOW_FREQUENCY_MSE)
    for _ in range(_SHRINKAGE_ROUNDS):
        psfs = shrink_psfs(fit.psfs, regression.pairs, fit.grid, noise_variance=fit.mse)
        psfs = regression.solve(psfs, steps=12, damping=damping)
        mse = validation.mse(psfs)
        if mse >= fit.mse:
            break
        fit = replace(fit, psfs=psfs, mse=mse)
    return fit


def _choose_boundary(fit: GridFit, training: ImagePairs, held_out: ImagePairs) -> GridFit:
    """Decide whether the surroundings were dark, periodic or unknown, and weight the border.

    Wide PSFs adapt to the boundary condition under which they were fitted, even a wrong one. They
    are therefore refitted briefly under each condition before the held-out errors are compared.
    """
    border_weights = _border_weights(fit, held_out)
    if fit.boundary != "open" and border_weights.min() == 1:
        return fit

    def short_fit(boundary: Boundary) -> GridFit:
        trial = replace(fit, boundary=boundary, border_weights=torch.ones_like(border_weights))
        damping = _damping(trial.psfs, trial.validate(held_out).mse)
        psfs = trial.regression(training.subset()).solve(trial.psfs, steps=8, damping=damping)
        return replace(trial, psfs=psfs).validate(held_out)

    closed = min(short_fit("zero"), short_fit("circular"), key=lambda trial: trial.mse)
    if _BOUNDARY_EVIDENCE * closed.mse < short_fit("open").mse:
        return fit if closed.boundary == fit.boundary else _solve(closed, training, held_out)
    if fit.boundary == "open":
        return replace(fit, border_weights=border_weights).validate(held_out)
    fit = replace(fit, boundary="open")
    fit = replace(fit, border_weights=_border_weights(fit, held_out))
    return _solve(fit, training, held_out)


def _border_weights(fit: GridFit, held_out: ImagePairs) -> Tensor:
    """Each pixel's weight, from the held-out MSE at its distance from the frame's edge."""
    validation = fit.regression(held_out)
    residual = held_out.frames - validation.predict(fit.psfs)
    squares = (residual - validation.pairs.weighted_mean(residual)).square().mean((0, 1))
    rows, cols = (torch.minimum(torch.arange(n), torch.arange(n).flip(0)) for n in squares.shape)
    # All pixels beyond the reach of outside light share the last distance.
    distance = torch.minimum(rows[:, None], cols).clamp_max(max(held_out.margin.psf_shape) // 2)
    bins = distance.flatten()
    mse = bins.bincount(squares.flatten()) / bins.bincount() + NEGLIGIBLE_MSE
    weights = (_TOLERATED_BORDER_EXCESS * mse[-1] / mse).clamp_max(1).square()
    return weights.float()[distance]
