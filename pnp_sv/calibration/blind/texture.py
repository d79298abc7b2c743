"""The blur from edges and texture: the lens that explains them, less what a scene may explain."""

from collections.abc import Callable

import numpy as np
import torch
from skimage.measure import block_reduce
from torch import Tensor

from pnp_sv.calibration.blind.doubt import uncertainty
from pnp_sv.calibration.blind.evidence import Evidence
from pnp_sv.calibration.blind.field import Field
from pnp_sv.calibration.blind.judge import FREQUENCY, SIDE, sampled
from pnp_sv.calibration.blind.lenses import COMA, SEIDEL, grid_of, lens_psfs
from pnp_sv.calibration.blind.phase import upright_odds
from pnp_sv.calibration.blind.search import best_lens
from pnp_sv.calibration.blind.spots import SIZE
from pnp_sv.physics import ShiftVaryingBlur

# A photograph in perfect focus may seem to have this `_strength`: that of a Gaussian of σ = 0.63.
_SCENES_OWN = 0.18
# No camera has less than this, a quarter of that of a perfect lens at λN = 0.7 pixels. With less,
# a solver's denoising takes more detail from such a lens's image than it gives back.
_LEAST = 0.03
# Pixels are joined while less than this share of the frequencies above 0.2 shows any scene.
_SEEN, _MOST_JOINED = 0.05, 4
# The box keeps this share of the widest PSF's light.
_ENCLOSED = 0.995


def from_texture(
    y: np.ndarray, evidence: Evidence, progress: Callable[[float], object]
) -> ShiftVaryingBlur:
    """The field of `screened` ``(B, C, H, W)`` images, whose ``evidence`` is given."""
    shape, zoom = y.shape[2:], 1
    while zoom < _MOST_JOINED and min(shape) > 6 * SIDE * zoom and _is_coarse(evidence):
        joined = block_reduce(y, (1, 1, 2 * zoom, 2 * zoom), np.mean, np.nan)
        if not (coarser := Evidence.of(joined, None)):
            break
        evidence, zoom = coarser, 2 * zoom
    fit = best_lens(evidence, progress)

    # If it is in doubt which way the coma points, less of it is corrected.
    numbers = fit.numbers.clone()
    numbers[COMA] *= 2 * upright_odds(fit, evidence.pieces) - 1
    # Too narrow a PSF leaves some blur, but too wide a one draws halos. So a blur that a scene
    # could have by itself is hardly touched, and a slightly stronger one is corrected in part.
    strength = max(_strength(fit.psfs), _LEAST)
    share = max(1 - (_SCENES_OWN / strength) ** 4, _LEAST / strength)
    positions = grid_of(shape).positions
    psfs = share * lens_psfs(positions, shape, (SIZE + 1) * zoom - 1, zoom)(numbers)
    psfs[..., psfs.shape[2] // 2, psfs.shape[3] // 2] += 1 - share

    error, doubt = uncertainty(fit, np.ones(2))
    found = {"evidence": "texture", "blocks": len(fit.weights), "doubt": doubt, "corrected": share}
    return ShiftVaryingBlur(
        _trimmed(psfs),
        shape,
        positions=positions,
        error=share * error,
        report={"estimate": found},
        pedestal=0,
    )


def _is_coarse(evidence: Evidence) -> bool:
    """Whether even the sharpest blocks show only noise at fine scales."""
    shape = evidence.blocks.cuts.frame
    nodes = grid_of(shape)
    field = Field(nodes, SEIDEL, lens_psfs(nodes.positions, shape))
    spectra = evidence.fit(field, torch.zeros(SEIDEL)).spectra
    fine = evidence.blocks.frequency.norm(dim=1) > 0.2
    seen = (spectra.signal * spectra.passed > spectra.noise)[:, fine].float().mean(1)
    return float(seen.quantile(0.9)) < _SEEN


def _strength(psfs: Tensor) -> float:
    """The mean of −log |H| over the field, from 0.08 to 0.21 cycles a pixel."""
    real, imaginary = sampled(psfs).chunk(2, -1)
    middle = (FREQUENCY.norm(dim=1) - 0.145).abs() < 0.07
    return float(-(real**2 + imaginary**2 + 0.01)[..., middle].log().mean() / 2)


def _trimmed(psfs: Tensor) -> Tensor:
    """In the smallest box that holds nearly all the light of each."""
    half = psfs.shape[2] // 2
    boxes = (psfs[..., half - r : half + r + 1, half - r : half + r + 1] for r in range(1, half))
    return next((box for box in boxes if box.sum((2, 3)).min() > _ENCLOSED), psfs)
