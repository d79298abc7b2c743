"""How the bundled networks see an image: as octave bands, in cells of 2×2 pixels."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.denoisers.prior import Guide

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
        mean = F.pad(x, (spacing,) * 4, mode="replicate")
        for axis in (2, 3):
            before, here, after = (mean.narrow(axis, n * spacing, x.shape[axis]) for n in range(3))
            mean = before.lerp(after, 0.5).lerp(here, 0.5)
        bands.append(x - mean)
        x = mean
    return torch.stack(bands, 2).flatten(1, 2)


def signed_log(contrast: Tensor) -> Tensor:
    """±2 log(1 + |contrast| / 4), which is linear within the noise and logarithmic far above it."""
    # log1p is ten times slower, and more exact only where that does not matter.
    return contrast.abs().div_(4).add_(1).log_().mul_(2).copysign_(contrast)


def to_cells(x: Tensor) -> Tensor:
    """Pixel unshuffle by 2, stored channels last, with zero channels up to a multiple of 16."""
    batch, planes, height, width = x.shape
    if not x.is_cpu:
        x = F.pad(x, (0, 0, 0, 0, 0, -planes % 4)).view(batch, -1, height // 2, 2, width // 2, 2)
        return x.permute(0, 2, 4, 1, 3, 5).flatten(3).movedim(-1, 1)
    cells = x.new_zeros(batch, height // 2, width // 2, planes + -planes % 4, 2, 2)
    for row, col in product(range(2), repeat=2):  # This is far faster than F.pixel_unshuffle.
        cells[..., :planes, row, col] = x[..., row::2, col::2].movedim(1, -1)
    return cells.flatten(3).movedim(-1, 1)


def to_pixels(cells: Tensor) -> Tensor:
    """Pixel shuffle by 2, from ``(B, 4 C, h, w)`` to ``(B, C, 2 h, 2 w)``."""
    x = cells.unflatten(1, (-1, 2, 2)).permute(0, 1, 4, 2, 5, 3)
    return x.flatten(4).flatten(2, 3)
