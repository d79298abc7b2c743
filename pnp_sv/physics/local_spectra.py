"""A blur seen up close is a convolution: its power spectrum in each part of the frame."""

from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import GridNodes, grid_positions
from pnp_sv.physics.tiles import Tile, TiledFilter, fast_length, windowed_patch

_SMALLEST_STEP = 32
# Where in a tile its PSF is sampled, in steps. The mean of several has none of their deep zeros.
_SAMPLES = grid_positions(np.array([-0.3, 0.3]), np.array([-0.3, 0.3]))


class PSFField(Protocol):
    shape: Shape
    psf_shape: Shape

    def psfs_at(self, points: np.ndarray) -> Tensor: ...

    def variation_length(self) -> tuple[float, float]: ...


def local_power(field: PSFField, like: Tensor) -> TiledFilter:
    """Σⱼ √wⱼ |Hⱼ|² √wⱼ, which is close to A Aᵀ, and so is any function of it to that of A Aᵀ."""
    knots = [
        np.linspace(0, n - 1, round(n / max(length, k / 2, _SMALLEST_STEP)) + 1)
        for n, length, k in zip(field.shape, field.variation_length(), field.psf_shape, strict=True)
    ]
    steps = np.array([axis[1] if len(axis) > 1 else 0 for axis in knots])
    nodes = GridNodes(grid_positions(*knots))

    tiles = []
    for window in nodes.windows(*map(np.arange, field.shape)):
        # A window that ends at the frame's edge does not taper, so it must not wrap round.
        height, width = (
            fast_length(max(s.stop - s.start + (k // 2 if s.start == 0 or s.stop == n else 0), k))
            for s, k, n in zip(window.box, field.psf_shape, field.shape, strict=True)
        )
        patch = windowed_patch(replace(window, weights=np.sqrt(window.weights)), like)
        tiles.append(Tile(window.node, (height, width), patch, patch))

    def power(group: list[int], size: Shape) -> Tensor:
        places = (nodes.positions[group] + offset * steps for offset in _SAMPLES)
        psfs = (field.psfs_at(points.clip(0, np.array(field.shape) - 1)) for points in places)
        spectra = (torch.fft.rfft2(psf.to(like.dtype).to(like.device), size) for psf in psfs)
        return torch.stack([s.real**2 + s.imag**2 for s in spectra]).mean(0)

    return TiledFilter.build(tiles, power, (field.shape, field.shape), like.device)
