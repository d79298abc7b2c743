"""How the bundled networks see an image: as octave bands, in cells of 2×2 pixels."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.allocation import uninitialised
from pnp_sv.denoisers.prior import Guide
from pnp_sv.kernels.cells import unshuffle
from pnp_sv.kernels.pointwise import pointwise
from pnp_sv.kernels.smoothing import binomial_mean

OCTAVES = 4
CELL_PIXELS = 2 * 2
# A solver's iterations take these (plane, row, column) shifts of the grid of cells in turn.
_GRID_SHIFTS = (0, 0, 0), (1, 1, 3), (0, 2, 1), (1, 3, 2)


def grid_padding(
    shape: Sequence[int], multiple: int, guide: Guide | None
) -> tuple[list[int], tuple[Any, ...]]:
    """The argument of ``F.pad`` that makes the sides multiples, and the index that undoes it.

    With a guide, the grid of cells shifts at each iteration, so that its pattern does not add up.
    """
    shifts = _GRID_SHIFTS[guide.stage.iteration % len(_GRID_SHIFTS) if guide else 0]
    axes = list(zip(shifts[-len(shape) :], shape, strict=True))
    padding = [n for shift, side in axes[::-1] for n in (shift, -(shift + side) % multiple)]
    return padding, (..., *(slice(shift, shift + side) for shift, side in axes))


def octave_bands(x: Tensor) -> Tensor:
    """The ``(B, 4 C, H, W)`` à trous transform: differences between ever wider binomial means."""
    bands = []
    for octave in range(OCTAVES):
        spacing = 2**octave
        mean = binomial_mean(F.pad(x, (spacing,) * 4, mode="replicate"), spacing)
        bands.append(x - mean)
        x = mean
    return torch.stack(bands, 2).flatten(1, 2)


@pointwise
def signed_log(contrast: Tensor) -> Tensor:
    """±2 log(1 + |contrast| / 4), which is linear within the noise and logarithmic far above it."""
    # log1p is ten times slower, and more exact only where that does not matter.
    return (2 * (1 + contrast.abs() * 0.25).log()).copysign(contrast)


def to_cells(maps: Sequence[Tensor], padding: Sequence[int], multiple: int = 4) -> Tensor:
    """Join ``(B, Cᵢ, *space)`` maps, pad them with zeros, and unshuffle their pixels by 2.

    Planes of zeros make their number a ``multiple``. The result is stored channels last.
    """
    like, planes = maps[0], sum(m.shape[1] for m in maps)
    axes = list(zip(padding[-2::-2], like.shape[2:], padding[::-2], strict=True))
    joined = uninitialised((len(like), planes + -planes % multiple, *map(sum, axes)), like)
    joined[:, planes:] = 0
    for axis, (before, side, after) in enumerate(axes, 2):
        joined.narrow(axis, 0, before).zero_()
        joined.narrow(axis, before + side, after).zero_()
    inside = joined[:, :, *(slice(before, before + side) for before, side, _ in axes)]
    first = 0
    for values in maps:
        inside.narrow(1, first, values.shape[1]).copy_(values)
        first += values.shape[1]
    return unshuffle(joined)
