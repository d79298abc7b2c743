"""What denoisers of every kind do to their input: check σ, change colour space, and cut tiles."""

import math
from collections.abc import Callable, Collection

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.devices import tensor_like

#: The matrix from RGB to luminance and two colour differences. It is orthonormal, so white noise
#: stays white, and its transpose is its inverse.
OPPONENT = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
#: σ is raised to at least this before anything is divided by it.
MIN_SIGMA = 1e-12

#: Tiles bound the memory. This side suits a network that has many features at each pixel.
TILE_SIDE = 768
# Each tile reads this many pixels beyond the part that it keeps. Tests hold the seams negligible.
_HALO = 56


def noise_levels(x: Tensor, sigma: Tensor | float, axes: Collection[int] = (2,)) -> Tensor:
    """Check a denoiser's arguments, and return a σ for each image, shaped to broadcast against x.

    ``axes`` are the numbers of spatial axes that the denoiser takes.
    """
    if not isinstance(x, Tensor) or x.ndim - 2 not in axes or not x.is_floating_point():
        shapes = " or ".join("(B, C, D, H, W)" if count == 3 else "(B, C, H, W)" for count in axes)
        raise ValueError(
            f"got {type(x).__name__} of shape {tuple(x.shape)} and type {x.dtype}; this denoiser "
            f"takes a {shapes} tensor of floats"
        )
    ones = (1,) * (x.ndim - 1)
    # A number is checked on the host, so that a GPU is not waited for.
    levels = torch.as_tensor(sigma, dtype=x.dtype).reshape(-1, *ones)
    if len(levels) not in (1, len(x)) or not (levels >= 0).all():
        raise ValueError(f"got sigma={sigma}; give one non-negative number, or one for each image")
    return tensor_like(levels, x).expand(len(x), *ones)


def mix_colours(x: Tensor, matrix: Tensor) -> Tensor:
    """Multiply the colours of RGB images by a 3×3 matrix, and leave other images as they are."""
    if x.shape[1] != 3:
        return x
    # The rounding of mixed precision would exceed faint noise.
    with torch.autocast(x.device.type, enabled=False):
        return torch.einsum("oc,bchw->bohw", tensor_like(matrix, x), x)


def in_tiles(
    denoise: Callable[..., Tensor], *images: Tensor, side: int = TILE_SIDE, halo: int = _HALO
) -> Tensor:
    """Apply ``denoise`` to overlapping tiles of the last two axes, and join the results.

    It gets the same tile of each of the ``images``. The tiles are about equal, and no side of one
    exceeds ``side``.
    """
    height, width = images[0].shape[-2:]
    axis, length = (-2, height) if height > width else (-1, width)
    if length <= side:
        return denoise(*images)

    def denoised(start: int, stop: int) -> Tensor:
        tiles = (image.narrow(axis, start, stop - start) for image in images)
        return in_tiles(denoise, *tiles, side=side, halo=halo)

    # Cutting at a multiple of the halo keeps each tile on the same grid of a network's strides.
    count = math.ceil((length - 2 * halo) / (side - 2 * halo))
    middle = round((halo + (length - 2 * halo) * (count // 2) / count) / halo) * halo
    first, second = denoised(0, middle + halo), denoised(middle - halo, length)
    halves = first.narrow(axis, 0, middle), second.narrow(axis, halo, length - middle)
    return torch.cat(halves, axis)
