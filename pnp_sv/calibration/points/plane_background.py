"""The light under the sources of a plane: a camera's offset, glow, clouds and unresolved stars.

    picture = sources + halos + background + noise

The background may have any detail that is broader than a source. So may a halo, but that lies
around every source in proportion to its light. The two are fitted together, so that neither takes
the other's light. What remains between the sources is the clutter, which limits how well each of
them can be measured.

The fit works on square cells whose side is about half a source's radius. Its constants are
heuristics, except where a comment derives one.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from skimage.util import view_as_blocks

from pnp_sv.base.filters import nan_quantile
from pnp_sv.calibration.points.detection import DETECTION_SIGMA, NOISE_REDUCTION
from pnp_sv.kernels.smoothing import smooth

# A halo is a sum of Gaussians with these standard deviations, in cells.
_HALO_SIGMAS = (1.5, 3.0, 6.0)
# The prior standard deviation of each Gaussian's light, as a fraction of the source's.
_HALO_PRIOR_STD = 0.1
# The model of a source may be wrong by this fraction of its value at a pixel.
_SOURCE_MODEL_ERROR = 0.3
# The clutter is correlated over about this many cells.
_CORRELATED_CELLS = 4
# The mean of √|x| for a standard normal x.
_MEAN_ROOT_OF_NORMAL = 0.822


def fit_plane_background(
    pixels: np.ndarray,
    models: np.ndarray,
    valid: np.ndarray,
    clutter: np.ndarray,
    noise_std: float,
    psf_radius: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the background to the ``valid`` pixels. Return it and a new estimate of the clutter.

    Args:
        models: The ``(groups, H, W)`` light of the sources. The strengths of the halos are fitted
            separately for each group.
        clutter: For each pixel, the standard deviation of the white noise that would disturb a
            source as much as its surroundings do. It is never below the camera's ``noise_std``.
    """
    side = max(round(psf_radius / 2), 2)
    model = models.sum(0)
    residual = np.where(valid, pixels - model, 0)
    # A pixel under a bright source says little about the background.
    weights = valid / (1 + (_SOURCE_MODEL_ERROR * model / clutter) ** 2)
    cell_weights = _bin(weights, side)
    cell_models = _bin(models, side)
    cell_residual = _bin(weights * residual, side) / cell_weights.clip(1e-12)

    # The residual and each possible halo are split into what a background could explain, and the
    # detail that it could not. Only the detail can tell how strong the halos are.
    halos = [smooth(cell_models, sigma) for sigma in _HALO_SIGMAS]
    cells = np.concatenate([cell_residual[None], *halos])
    broad = _weighted_smooth(cells, cell_weights)
    details = cells - broad
    strengths = _halo_strengths(details * side / _bin(clutter, side), cell_weights)
    background = _upsample(broad[0] - np.tensordot(strengths, broad[1:], 1), side, pixels.shape)
    with_halos = _upsample(broad[0] + np.tensordot(strengths, details[1:], 1), side, pixels.shape)

    # Detail that is below both the noise and the likely halos may be the wings of the PSF, which
    # vary over the field. There a stiff background is the better guess.
    stiff = block_background(np.where(valid, residual, background), 0.5, max(10 * side, 32))
    detail_power = smooth(_bin((background - stiff) ** 2, side)[None], _HALO_SIGMAS[-1])[0]
    likely_halos = _HALO_PRIOR_STD * smooth(cell_models, _HALO_SIGMAS[-1]).sum(0)
    threshold = np.minimum(noise_std, likely_halos) ** 2
    stiffness = threshold / np.maximum(detail_power, threshold + 1e-300)
    background += (stiff - background) * _upsample(stiffness, side, pixels.shape)

    cell_clutter = _cell_clutter(residual - with_halos, valid, weights, side).clip(noise_std)
    return background, _upsample(cell_clutter, side, pixels.shape)


def block_background(pixels: np.ndarray, quantile: float, side: int) -> np.ndarray:
    """A stiff background: a quantile of each block of ``side`` pixels, interpolated between them.

    A median filter over the blocks removes those that a source fills.
    """
    padded = np.pad(pixels, [(0, -n % side) for n in pixels.shape], constant_values=np.nan)
    squares = view_as_blocks(padded, (side, side))
    blocks = nan_quantile(squares.reshape(*squares.shape[:2], -1), quantile)
    # Odd reflection continues the slope, so that a gradient is followed up to the edge.
    blocks = ndimage.median_filter(np.pad(blocks, 2, "reflect", reflect_type="odd"), 3)
    return _upsample(blocks[1:-1, 1:-1], side, np.add(pixels.shape, side))[side:, side:]


def _halo_strengths(details: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Regress the residual's detail, ``details[0]``, on that of each halo, with a ridge prior.

    The ``details`` are in units of a cell's clutter.
    """
    rows = details.reshape(len(details), -1)
    # If the model fits worse than the clutter allows, the halos are that much less certain.
    chi_square = np.average(details[0] ** 2, weights=weights + 1e-12)
    gram = rows * weights.ravel() @ rows.T / (_CORRELATED_CELLS * max(chi_square, 1))
    prior = np.eye(len(rows) - 1) / _HALO_PRIOR_STD**2
    return np.linalg.solve(gram[1:, 1:] + prior, gram[0, 1:])


def _cell_clutter(
    residual: np.ndarray, valid: np.ndarray, weights: np.ndarray, side: int
) -> np.ndarray:
    """For each cell, the white noise that the detection filter would leave as rough as this."""
    filtered, coverage = smooth(np.stack([weights * residual, valid]), DETECTION_SIGMA)
    roughness = abs(filtered) / coverage.clip(1e-3) * weights
    # A mean of square roots is robust: a few badly fitted sources hardly move it.
    total, count = smooth(np.stack([_bin(roughness**0.5, side), _bin(weights, side)]), 4)
    return NOISE_REDUCTION * (total / count.clip(1e-12) / _MEAN_ROOT_OF_NORMAL) ** 2


def _weighted_smooth(cells: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Smooth ``(n, h, w)`` images by normalised convolution, from coarse scales to fine ones.

    Where the weights are small, the coarser scales fill the gap.
    """
    if max(weights.shape) > 1:
        coarse_weights = _bin(weights, 2)
        coarse_cells = _bin(cells * weights, 2) / coarse_weights.clip(1e-12)
        coarse = _upsample(_weighted_smooth(coarse_cells, coarse_weights), 2, weights.shape)
    elif weights.any():
        return cells
    else:
        coarse = np.zeros_like(cells)
    return coarse + smooth((cells - coarse) * weights, 1.5) / (smooth(weights[None], 1.5) + 0.1)


def _bin(images: np.ndarray, side: int) -> np.ndarray:
    """The means over squares in the last two axes. Those at the far edges may be smaller."""
    means = F.avg_pool2d(_as_planes(images), side, ceil_mode=True).numpy()
    return means.reshape(*images.shape[:-2], *means.shape[-2:])


def _upsample(cells: np.ndarray, side: int, shape: Any) -> np.ndarray:
    """Interpolate cells of ``side`` pixels bilinearly, to an image of this ``shape``."""
    fine = F.interpolate(_as_planes(cells), scale_factor=side, mode="bilinear").numpy()
    return fine.reshape(*cells.shape[:-2], *fine.shape[-2:])[..., : shape[0], : shape[1]]


def _as_planes(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(images, float)).view(-1, 1, *images.shape[-2:])
