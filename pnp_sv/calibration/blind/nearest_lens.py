"""Fit a Seidel lens to given PSFs, to learn how errors in their aberrations would change them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pnp_sv.calibration.blind.lens_model import COMA, SEIDEL_COUNT, lens_psfs, seidel_guesses
from pnp_sv.calibration.blind.psf_model import PSFModel
from pnp_sv.calibration.lens_fit import fit_lens
from pnp_sv.calibration.stamps import centroids, fourier_shift, resize_box
from pnp_sv.physics import ShiftVaryingBlur

# A lens is fitted only to PSFs within these sizes. It is always drawn in a box of at least the
# third, because a smaller one would sample its pupil too coarsely.
_MIN_PSF_SIZE = 5
_MAX_PSF_SIZE = 65
_MIN_DRAWN_SIZE = 15
# For speed, the fit sees this many of the PSFs, and descends from the best few of many guesses.
_MAX_NODES = 9
_GUESSES = 64
_DESCENTS = 6
# This weak ridge holds the parameters that the PSFs do not determine.
_RIDGE = 1e-3
# A lens whose relative residual exceeds this says nothing about the PSFs.
_MAX_RESIDUAL = 0.3
# An aberration's error has a standard deviation of this fraction of itself, plus a floor.
_RELATIVE_STD = 0.2
_MIN_STD = 0.01


@dataclass(frozen=True)
class NearestLens:
    """The outcome of the fit.

    Attributes:
        residual: The norm of what the lens fails to explain over that of the PSFs, or 1 if no lens
            can be fitted.
        changes: A model of what errors in the lens's five aberrations add to the PSFs. It is None
            if no lens resembles them.
    """

    residual: float
    changes: PSFModel | None = None


def fit_nearest_lens(physics: ShiftVaryingBlur) -> NearestLens:
    """Find the Seidel lens whose PSFs are most like those of ``physics``, apart from shifts."""
    box = physics.psf_shape
    is_odd_square = len(box) == 2 and box[0] == box[1] and box[0] % 2 == 1
    # A lone PSF does not determine a lens, since many lenses give it.
    varies = len(physics.positions) > 1
    if not (is_odd_square and varies and _MIN_PSF_SIZE <= box[0] <= _MAX_PSF_SIZE):
        return NearestLens(residual=1.0)

    psfs = physics.kernels.detach().cpu().numpy().mean(1)
    nonzero = np.flatnonzero(psfs.sum((1, 2)) > 0)
    nodes = nonzero[np.sort(np.random.default_rng(0).permutation(len(nonzero))[:_MAX_NODES])]
    drawn_size = max(box[0], _MIN_DRAWN_SIZE)
    draw_some = lens_psfs(physics.positions[nodes], physics.shape, drawn_size)
    target = _centre_and_normalise(psfs[nodes])

    def in_box(drawn: Tensor) -> np.ndarray:
        return resize_box(drawn[:, 0].numpy(), box)

    def residuals(parameters: np.ndarray) -> np.ndarray:
        drawn = _centre_and_normalise(in_box(draw_some(torch.tensor(parameters).float())))
        return np.append((drawn - target) / np.linalg.norm(target), _RIDGE * parameters)

    guesses = seidel_guesses(_GUESSES).numpy()
    guesses[:, COMA] = 0.01  # The cost has only one minimum in coma, so that needs no search.
    fits = fit_lens(residuals, guesses, max_evaluations=15, tolerance=1e-2, best_starts=_DESCENTS)
    best = fits[0]
    residual = float(np.linalg.norm(best.residuals))
    if residual > _MAX_RESIDUAL:
        return NearestLens(residual)

    lens = torch.tensor(best.parameters).float()
    draw_all = lens_psfs(physics.positions, physics.shape, drawn_size)
    fitted_psfs = in_box(draw_all(lens))
    shifts = np.nan_to_num(centroids(psfs) - centroids(fitted_psfs))
    # The last parameter is λN, which is no aberration and stays as it is.
    stds = _RELATIVE_STD * lens[:-1].abs() + _MIN_STD

    def changes(errors: Tensor) -> Tensor:
        changed_psfs = in_box(draw_all(lens + torch.cat([stds * errors, torch.zeros(1)])))
        return torch.from_numpy(fourier_shift(changed_psfs - fitted_psfs, shifts))[:, None]

    return NearestLens(residual, PSFModel(physics.nodes, SEIDEL_COUNT - 1, changes))


def _centre_and_normalise(psfs: np.ndarray) -> np.ndarray:
    return fourier_shift(psfs / psfs.sum((1, 2), keepdims=True), -centroids(psfs))
