"""The light under the sources of a plane: a camera's offset, glow, clouds and unresolved stars.

    picture = sources + halos + ground + noise

The ground may have any detail that is broader than a source. So may a halo, but that lies around
every source in proportion to its light. The two are fitted together, so that neither takes the
other's light. What is left between the sources tells how well each of them can be measured.
"""

import numpy as np
from scipy import ndimage
from skimage.measure import block_reduce

from pnp_sv.base.filters import smooth

# The widths of the halos, in cells. A cell is about half a source's reach.
_HALOS = (1.5, 3.0, 6.0)
# Before the picture is seen, each halo is expected to have about this share of the light.
_LIKELY = 0.1
# The share of a source's light at a pixel by which its model may be wrong.
_DOUBT = 0.3
#: The width of the filter that sources are sought through, and how much it lessens white noise.
FILTER, QUIETER = 1.2, 4.25


def fit_ground(
    pixels: np.ndarray,
    models: np.ndarray,
    known: np.ndarray,
    clutter: np.ndarray,
    deviation: float,
    reach: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The ground under the sources, from the ``known`` pixels, and the new clutter.

    ``models`` has the light of each group of sources. Each group gets halos of its own.
    ``clutter`` is the white noise that would disturb a source as much as what lies around it does.
    It is at least the camera's own ``deviation``.
    """
    side, model = max(round(reach / 2), 2), models.sum(0)
    trust = known / (1 + (_DOUBT * model / clutter) ** 2)
    weights, left = _binned(trust, side), np.where(known, pixels - model, 0)
    lit = _binned(models, side)
    cells = np.concatenate(
        [_binned(trust * left, side)[None] / weights.clip(1e-12), *(smooth(lit, w) for w in _HALOS)]
    )
    grounds = _smoothed(cells, weights)

    shares = _halo_shares((cells - grounds) * side / _binned(clutter, side), weights)
    ground, both = (
        _enlarged(grounds[0] + np.tensordot(shares, halos, 1), side, pixels.shape)
        for halos in (-grounds[1:], cells[1:] - grounds[1:])
    )

    # Detail that is below both the noise and the likely halos may be the sources' own, which vary
    # over the field. There a stiff ground is the better guess.
    stiff = smooth_background(np.where(known, left, ground), 0.5, max(10 * side, 32))
    power = smooth(_binned((ground - stiff) ** 2, side)[None], _HALOS[-1])[0]
    least = np.minimum(deviation, _LIKELY * smooth(lit, _HALOS[-1]).sum(0)) ** 2
    stiffness = least / np.maximum(power, least + 1e-300)
    ground += (stiff - ground) * _enlarged(stiffness, side, left.shape)

    # A mean of square roots, which a few misfits hardly move. For unit Gaussian noise it is 0.822.
    rest, seen = smooth(np.stack([trust * (left - both), known]), FILTER)
    rough = abs(rest) / seen.clip(1e-3) * trust
    total, count = smooth(np.stack([_binned(rough**0.5, side), weights]), 4)
    clutter = (QUIETER * (total / count.clip(1e-12) / 0.822) ** 2).clip(deviation)
    return ground, _enlarged(clutter, side, pixels.shape)


def _halo_shares(details: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Least squares on the ``details`` that the ground leaves of the residual and of each halo.

    They are in units of the clutter, which is alike over about four cells.
    """
    flat = details.reshape(len(details), -1)
    # Where the model fits worse than the clutter says, the halos are that much less sure.
    variance = 4 * max(np.average(details[0] ** 2, weights=weights + 1e-12), 1)
    normal = flat * weights.ravel() @ flat.T / variance
    return np.linalg.solve(normal[1:, 1:] + np.eye(len(flat) - 1) / _LIKELY**2, normal[0, 1:])


def smooth_background(pixels: np.ndarray, quantile: float, side: int) -> np.ndarray:
    """A quantile of each block, cleaned of blocks that a source fills, and interpolated."""
    coarse = block_reduce(pixels, side, np.nanquantile, np.nan, {"q": quantile})
    # Continued by its slope, so that a gradient is followed up to the edge.
    coarse = ndimage.median_filter(np.pad(coarse, 2, "reflect", reflect_type="odd"), 3)
    fine = ndimage.zoom(coarse, side, order=1, mode="nearest", grid_mode=True)
    return fine[2 * side :, 2 * side :][: pixels.shape[0], : pixels.shape[1]]


def _smoothed(cells: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each of ``(n, h, w)`` images, from coarse to fine, with detail only where it has weight."""
    coarse = 0 * cells
    if max(weights.shape) > 1:
        fewer = _binned(weights, 2)
        coarse = _smoothed(_binned(cells * weights, 2) / fewer.clip(1e-12), fewer)
        coarse = _enlarged(coarse, 2, weights.shape)
    elif weights.any():
        return cells
    return coarse + smooth((cells - coarse) * weights, 1.5) / (smooth(weights[None], 1.5) + 0.1)


def _binned(images: np.ndarray, side: int) -> np.ndarray:
    """The means over squares. Those at the far edges may be smaller."""
    for _ in range(2):
        starts = np.arange(0, images.shape[-1], side)
        images = (np.add.reduceat(images, starts, -1) / np.diff(starts, append=images.shape[-1])).mT
    return images


def _enlarged(cells: np.ndarray, side: int, shape: tuple[int, ...]) -> np.ndarray:
    """The bilinear inverse of `_binned`."""
    for axis, size in zip((-2, -1), shape, strict=True):
        at = ((np.arange(size) + 0.5) / side - 0.5).clip(0, cells.shape[axis] - 1)
        below, above = (cells.take(at.astype(int) + step, axis, mode="clip") for step in (0, 1))
        cells = below + (above - below) * (at % 1).reshape(-1, *(1,) * (-1 - axis))
    return cells
