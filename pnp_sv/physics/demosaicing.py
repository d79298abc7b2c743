"""Linear interpolation of each colour of a mosaic, between the pixels that record it.

A missing value is that of the thin-plate spline through the nearest pixels of its colour. That
spline is what biharmonic inpainting tends to, and its weights repeat with the mosaic's tile.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from pnp_sv.base.filters import Image

# A spline passes through so many pixels, and through any others that are as near as those.
_NEIGHBOURS = 12


class _Stencil(NamedTuple):
    """The value of a ``colour`` at a ``place`` in the tile, from the pixels at some ``offsets``.

    It is a running mean, which moves towards each pixel by its share. Unlike a weighted sum, that
    leaves an even colour exactly even.
    """

    colour: int
    place: np.ndarray
    offsets: np.ndarray
    shares: list[float]


def interpolate_colours(planes: Image, tile: np.ndarray) -> Image:
    """Fill in ``(C, H, W)`` planes, which are measured where a repeating ``(C, n, n)`` mask is.

    The frame must hold a whole tile. A tensor keeps its gradient.
    """
    if not isinstance(planes, Tensor):
        return interpolate_colours(torch.from_numpy(planes), tile).numpy()
    period, reach = tile.shape[-1], interpolation_reach(tile)
    padded, result = (
        _extended(_extended(planes, 1, reach, period), 2, reach, period),
        planes.clone(),
    )
    for colour, place, offsets, shares in _stencils(tile):
        target = result[colour, place[0] :: period, place[1] :: period]
        total = torch.zeros_like(target)
        for (top, left), share in zip((place + offsets + reach).tolist(), shares, strict=True):
            source = padded[colour, top::period, left::period]
            total.lerp_(source[: len(total), : total.shape[1]], share)
        target.copy_(total)
    return result


def interpolation_reach(tile: np.ndarray) -> int:
    """How far along an axis `interpolate_colours` carries the value of a pixel."""
    return max(int(abs(stencil.offsets).max()) for stencil in _stencils(tile))


def _extended(planes: Tensor, axis: int, reach: int, period: int) -> Tensor:
    """Add ``reach`` pixels at each end of an axis, by repeating the tile that lies there."""
    steps = torch.arange(reach, device=planes.device)
    before = planes.index_select(axis, (steps - reach) % period)
    after = planes.index_select(axis, planes.shape[axis] - period + steps % period)
    return torch.cat([before, planes, after], axis)


def _stencils(tile: np.ndarray) -> list[_Stencil]:
    return _cached_stencils(tile.astype(bool).tobytes(), tile.shape)


@cache
def _cached_stencils(masks: bytes, shape: tuple[int, ...]) -> list[_Stencil]:
    tile, period = np.frombuffer(masks, bool).reshape(shape), shape[-1]
    around = np.argwhere(np.ones((4 * period + 1,) * 2)) - 2 * period
    stencils = []
    for colour, *place in np.argwhere(~tile).tolist():
        offsets = around[tile[colour, *((place + around) % period).T]]
        distances = np.square(offsets).sum(1)
        offsets = offsets[distances <= np.sort(distances)[_NEIGHBOURS - 1]]
        weights = scipy.interpolate.RBFInterpolator(offsets, np.eye(len(offsets)))([[0, 0]])[0]
        order = np.argsort(-weights)  # No partial sum is then near zero.
        shares = weights[order] / weights[order].cumsum()
        stencils.append(_Stencil(colour, np.array(place), offsets[order], shares.tolist()))
    return stencils
