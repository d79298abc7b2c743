"""The lens that is most like a field of PSFs, which tells how those may plausibly change."""

import numpy as np
import torch
from scipy.optimize import approx_fprime, least_squares
from torch import Tensor

from pnp_sv.calibration.blind.field import Field
from pnp_sv.calibration.blind.lenses import SEIDEL, guesses, lens_psfs
from pnp_sv.calibration.stamps import centroids, reboxed, shifted
from pnp_sv.physics import ShiftVaryingBlur

_LARGEST_BOX, _MOST_NODES, _TRIED, _CLIMBING = 65, 9, 64, 6
# Each aberration may be off by this share of itself, and by this in the units of a `Field`.
_SHARE, _LEAST = 0.2, 0.01
# A lens that misses more than this share of the PSFs tells nothing about them.
_UNLIKE = 0.3


def aberrations_of(start: ShiftVaryingBlur) -> tuple[Field | None, float]:
    """What errors in that lens's aberrations add to the PSFs, and the share that it misses."""
    box = start.psf_shape
    drawable = box == (box[0] | 1,) * 2 and 5 <= box[0] <= _LARGEST_BOX
    if not drawable or len(start.positions) == 1:  # Many lenses give any one PSF.
        return None, 1.0
    psfs = start.kernels.detach().cpu().numpy().mean(1)
    lit = np.flatnonzero(psfs.sum((1, 2)) > 0)
    some = lit[np.unique(np.random.default_rng(0).permutation(len(lit))[:_MOST_NODES])]
    size = max(box[0], 15)
    few = lens_psfs(start.positions[some], start.shape, size)
    wanted = _centred(psfs[some])

    def misfit(numbers: np.ndarray) -> np.ndarray:
        drawn = _centred(reboxed(few(torch.tensor(numbers).float())[:, 0].numpy(), box))
        return np.append((drawn - wanted) / np.linalg.norm(wanted), 1e-3 * numbers)

    def slopes(numbers: np.ndarray) -> np.ndarray:
        return approx_fprime(numbers, misfit, 0.01)

    tried = guesses(_TRIED).numpy()
    tried[:, 2] = 0.01  # Coma has one best value, whatever the rest.
    starts = sorted(tried, key=lambda numbers: np.linalg.norm(misfit(numbers)))[:_CLIMBING]
    best = min(
        (least_squares(misfit, x, slopes, max_nfev=15, ftol=1e-2) for x in starts),
        key=lambda r: r.cost,
    )
    if (missed := float(np.linalg.norm(best.fun))) > _UNLIKE:
        return None, missed

    usual = torch.tensor(best.x).float()
    whole = lens_psfs(start.positions, start.shape, size)
    spread = _SHARE * usual[:-1].abs() + _LEAST
    like = reboxed(whole(usual)[:, 0].numpy(), box)
    offsets = np.nan_to_num(centroids(psfs) - centroids(like))

    def added(numbers: Tensor) -> Tensor:
        drawn = whole(usual + torch.cat([spread * numbers, torch.zeros(1)]))[:, 0].numpy()
        return torch.from_numpy(shifted(reboxed(drawn, box) - like, offsets))[:, None]

    return Field(start.nodes, SEIDEL - 1, added), missed


def _centred(psfs: np.ndarray) -> np.ndarray:
    return shifted(psfs / psfs.sum((1, 2), keepdims=True), -centroids(psfs))
