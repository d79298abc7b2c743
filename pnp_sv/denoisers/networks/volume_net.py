"""The small 3-D U-Net behind the default prior for volumes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.base.devices import has_bfloat16
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.kernels.compiler import serves
from pnp_sv.kernels.convolution import convolve

# The network's coarsest cells are this many voxels on a side.
_STRIDE = 8
_CELL = 8  # The voxels in one of the finest cells.
_SLOPE = 0.15


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv3d(width, width, 3, padding=1)
        self.second = nn.Conv3d(width, width, 3, padding=1, bias=False)
        self.second.weight.data *= 0.3

    def forward(self, x: Tensor) -> Tensor:
        hidden = convolve(x, self.first.weight, self.first.bias)
        return convolve(hidden, 0.5 * self.second.weight, slope=_SLOPE, onto=x)


class VolumeNet(Trainable):
    """Denoises ``(B, 1, D, H, W)``. It is told the voxel's aspect, and never mistakes Z for X or Y.

    It works on cells of 2×2×2 voxels, and on two coarser levels. A volume's contrast spans several
    decades, so the U-Net sees only its logarithm, and sets gates. They weigh linear filters of the
    contrast itself, which therefore suit a bright spot as they do a faint one.
    """

    axes = 3

    def __init__(
        self, *, channels: int = 1, axes: int = 3, widths: Sequence[int] = (32, 48, 64)
    ) -> None:
        super().__init__(channels, axes=axes, widths=list(widths))
        if channels != 1 or max(widths) > 1024:
            raise ValueError(
                f"got {channels} channels and widths {widths}; a network for volumes takes one "
                "channel, and widths up to 1024"
            )
        fine, middle, coarse = self.widths = list(widths)
        self.head = nn.Conv3d(_CELL, fine, 2)
        self.biases = nn.Linear(1, sum(widths))
        self.encoders = nn.ModuleList([nn.Conv3d(fine, fine, 3, padding=1), _Block(middle)])
        self.downs = nn.ModuleList([nn.Conv3d(fine, middle, 2, 2), nn.Conv3d(middle, coarse, 2, 2)])
        self.middle = nn.Sequential(_Block(coarse), _Block(coarse))
        self.ups = nn.ModuleList(
            [nn.ConvTranspose3d(middle, fine, 2, 2), nn.ConvTranspose3d(coarse, middle, 2, 2)]
        )
        self.decoders = nn.ModuleList([nn.Conv3d(fine, fine, 3, padding=1), _Block(middle)])
        self.filters = nn.Conv3d(_CELL, fine, 2, bias=False)
        self.gate = nn.Conv3d(fine, fine, 1)
        self.tail = nn.Conv3d(fine, _CELL, 2, padding=1, bias=False)
        self.tail.weight.data *= 0.1
        self.channels_last()

    def forward(self, x: Tensor, sigma: Tensor | float, aspect: float = 3.0) -> Tensor:
        sigma = torch.as_tensor(sigma, dtype=x.dtype).to(x).reshape(-1, 1, 1, 1, 1).clamp_min(1e-12)
        contrast, biases = (
            (x - _local_mean(x)) / sigma,
            self.biases(x.new_tensor([math.log(aspect / 3)])),
        )

        # Only the correction is computed in bfloat16, where that is fastest. x keeps its own.
        fast = has_bfloat16(x.device) and not serves(x) and x.dtype != torch.float64
        cells = _cells(contrast.bfloat16() if fast else contrast)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=fast):
            first, second, third = biases.to(cells).view(-1, 1, 1, 1).split(self.widths)
            fine = self.head(cells.abs().add(1).log().copysign(cells)).add_(first)
            fine = _residual(self.encoders[0], fine)
            middle = self.encoders[1](self.downs[0](fine).add_(second))
            coarse = self.middle(self.downs[1](middle).add_(third))
            fine = self.ups[0](self.decoders[1](self.ups[1](coarse).add_(middle))).add_(fine)
            fine = _residual(self.decoders[0], fine)
            noise = self.tail(fine.addcmul(self.filters(cells), self.gate(fine).sigmoid_()))
        return x.addcmul(sigma, _voxels(noise, x.shape[2:]).to(x), value=-1)


def _residual(layer: Any, x: Tensor) -> Tensor:
    return x + F.leaky_relu_(convolve(x, layer.weight, layer.bias), _SLOPE)


def _local_mean(x: Tensor) -> Tensor:
    """Means over 3×5×5 voxels, of those that lie inside."""
    for axis, reach in enumerate((1, 2, 2), 2):
        total, n = x.clone(), x.shape[axis]
        for step in range(1, min(reach + 1, n)):
            total.narrow(axis, step, n - step).add_(x.narrow(axis, 0, n - step))
            total.narrow(axis, 0, n - step).add_(x.narrow(axis, step, n - step))
        place = torch.arange(n, device=x.device).view(-1, *(1,) * (4 - axis))
        x = total / (1 + place.clamp_max(reach) + (n - 1 - place).clamp_max(reach))
    return x


def _cells(x: Tensor) -> Tensor:
    """Each 2×2×2 voxels as channels. They begin a voxel early, so that kernels of 2 are centred."""
    x = F.pad(x, [width for n in reversed(x.shape[2:]) for width in (1, 1 + -n % _STRIDE)])
    batch, channels, depth, height, width = x.shape
    x = x.view(batch, channels, depth // 2, 2, height // 2, 2, width // 2, 2)
    return x.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4).movedim(-1, 1)


def _voxels(cells: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `_cells`, for one channel."""
    x = cells.movedim(1, -1).unflatten(-1, (2, 2, 2)).permute(0, 1, 4, 2, 5, 3, 6)
    x = x.reshape(len(x), 1, *(2 * n for n in cells.shape[2:]))
    return x[(..., *(slice(1, n + 1) for n in shape))]
