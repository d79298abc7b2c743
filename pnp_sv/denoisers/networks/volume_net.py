"""The small 3-D U-Net behind the default prior for volumes.

Its constants are heuristics, and saved weights depend on them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.base.devices import has_bfloat16, tensor_like
from pnp_sv.denoisers.images import MIN_SIGMA
from pnp_sv.denoisers.networks.network import BRANCH_INIT_SCALE, OUTPUT_INIT_SCALE, Trainable
from pnp_sv.kernels.compiler import can_use_kernels
from pnp_sv.kernels.convolution import convolve

#: A voxel's depth over its width, where that is not known.
TYPICAL_ASPECT = 3.0
# The finest level has cells of 2×2×2 voxels, and each of two further levels doubles their side.
_CELL_VOXELS = 2 * 2 * 2
_COARSEST_CELL_SIDE = 8
_LEAKY_SLOPE = 0.15
_BRANCH_GAIN = 0.5
# The local mean reaches this many voxels each way, along Z, Y and X.
_LOCAL_MEAN_RADII = 1, 2, 2


class _ResidualBlock3d(nn.Module):
    """Two convolutions on a residual branch. Without gradients, the block overwrites its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv3d(width, width, 3, padding=1)
        self.second = nn.Conv3d(width, width, 3, padding=1, bias=False)
        self.second.weight.data *= BRANCH_INIT_SCALE

    def forward(self, x: Tensor) -> Tensor:
        hidden = convolve(x, self.first.weight, self.first.bias)
        return convolve(hidden, _BRANCH_GAIN * self.second.weight, slope=_LEAKY_SLOPE, onto=x)


class VolumeNet(Trainable):
    """A Gaussian denoiser for ``(B, 1, D, H, W)``, which is told the aspect of the voxels.

    The U-Net works on cells of 2×2×2 voxels, and on two coarser levels. A volume's contrast spans
    several decades, so the U-Net sees only its logarithm, and sets gates. The gates weigh linear
    filters of the contrast itself, which therefore suit a bright spot as they do a faint one.
    """

    axes = 3
    #: The number of maps that it reads.
    maps = 1

    def __init__(
        self,
        *,
        channels: int = 1,
        axes: int = 3,
        widths: Sequence[int] = (32, 48, 64),
        **settings: Any,
    ) -> None:
        super().__init__(channels, axes=axes, widths=list(widths), **settings)
        if channels != 1 or max(widths) > 1024:
            raise ValueError(
                f"got {channels} channels and widths {widths}; a network for volumes takes one "
                "channel, and widths up to 1024"
            )
        self.widths = list(widths)
        fine, middle, coarse = widths
        self.head = nn.Conv3d(self.maps * _CELL_VOXELS, fine, 2)
        # This layer turns the logarithm of the aspect into a bias for each level.
        self.biases = nn.Linear(1, sum(widths))
        self.encoders = nn.ModuleList(
            [nn.Conv3d(fine, fine, 3, padding=1), _ResidualBlock3d(middle)]
        )
        self.downs = nn.ModuleList([nn.Conv3d(fine, middle, 2, 2), nn.Conv3d(middle, coarse, 2, 2)])
        self.middle = nn.Sequential(_ResidualBlock3d(coarse), _ResidualBlock3d(coarse))
        self.ups = nn.ModuleList(
            [nn.ConvTranspose3d(middle, fine, 2, 2), nn.ConvTranspose3d(coarse, middle, 2, 2)]
        )
        self.decoders = nn.ModuleList(
            [nn.Conv3d(fine, fine, 3, padding=1), _ResidualBlock3d(middle)]
        )
        self.filters = nn.Conv3d(self.maps * _CELL_VOXELS, fine, 2, bias=False)
        self.gate = nn.Conv3d(fine, fine, 1)
        self.tail = nn.Conv3d(fine, _CELL_VOXELS, 2, padding=1, bias=False)
        self.tail.weight.data *= OUTPUT_INIT_SCALE
        self.channels_last()

    def forward(self, x: Tensor, sigma: Tensor | float, aspect: float = TYPICAL_ASPECT) -> Tensor:
        sigma = torch.as_tensor(sigma, dtype=x.dtype).to(x)
        sigma = sigma.reshape(-1, 1, 1, 1, 1).clamp_min(MIN_SIGMA)
        contrast = (x - local_mean(x)) / sigma
        return x.addcmul(sigma, self._noise([contrast], aspect), value=-1)

    def _noise(
        self, maps: Sequence[Tensor], aspect: float, biases: Sequence[Tensor] = ()
    ) -> Tensor:
        """The noise in a volume of which these are ``maps``. All are in units of σ."""
        x = maps[0]
        log_aspect = tensor_like([math.log(aspect / TYPICAL_ASPECT)], x)
        # Where bfloat16 is fastest, the noise is predicted in it. x keeps its own precision.
        use_bfloat16 = (
            has_bfloat16(x.device) and not can_use_kernels(x) and x.dtype != torch.float64
        )
        cells = _to_cells(torch.cat([m.bfloat16() if use_bfloat16 else m for m in maps], 1))
        by_level = self.biases(log_aspect).view(-1, 1, 1, 1).split(self.widths)
        if biases:
            by_level = [first + second for first, second in zip(by_level, biases, strict=True)]
        with torch.autocast(x.device.type, torch.bfloat16, enabled=use_bfloat16):
            noise = self._predict_noise(cells, *(bias.to(cells) for bias in by_level))
        return _to_voxels(noise, x.shape[2:]).to(x)

    def _predict_noise(
        self, cells: Tensor, fine_bias: Tensor, middle_bias: Tensor, coarse_bias: Tensor
    ) -> Tensor:
        log_contrast = cells.abs().add(1).log().copysign(cells)
        fine = _residual_layer(self.encoders[0], self.head(log_contrast).add_(fine_bias))
        middle = self.encoders[1](self.downs[0](fine).add_(middle_bias))
        coarse = self.middle(self.downs[1](middle).add_(coarse_bias))
        middle = self.decoders[1](self.ups[1](coarse).add_(middle))
        fine = self.ups[0](middle).add_(fine)
        fine = _residual_layer(self.decoders[0], fine)
        return self.tail(fine.addcmul(self.filters(cells), self.gate(fine).sigmoid_()))


def _residual_layer(layer: Any, x: Tensor) -> Tensor:
    return x + F.leaky_relu_(convolve(x, layer.weight, layer.bias), _LEAKY_SLOPE)


def local_mean(x: Tensor) -> Tensor:
    """The mean over each 3×5×5 neighbourhood, of the voxels that lie inside the volume."""
    for axis, radius in enumerate(_LOCAL_MEAN_RADII, 2):
        length = x.shape[axis]
        total = x.clone()
        for shift in range(1, min(radius + 1, length)):
            overlap = length - shift
            total.narrow(axis, shift, overlap).add_(x.narrow(axis, 0, overlap))
            total.narrow(axis, 0, overlap).add_(x.narrow(axis, shift, overlap))
        index = torch.arange(length, device=x.device).view(-1, *(1,) * (4 - axis))
        count = 1 + index.clamp_max(radius) + (length - 1 - index).clamp_max(radius)
        x = total / count
    return x


def _to_cells(x: Tensor) -> Tensor:
    """Pad ``(B, C, D, H, W)``, and make each 2×2×2 voxels the 8 C channels of a cell.

    The cells begin a voxel early, so that a kernel of two cells is centred on a cell of the volume.
    """
    padding = []
    for side in reversed(x.shape[2:]):
        padding += [1, 1 + -side % _COARSEST_CELL_SIDE]
    x = F.pad(x, padding)
    batch, channels, depth, height, width = x.shape
    x = x.view(batch, channels, depth // 2, 2, height // 2, 2, width // 2, 2)
    return x.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4).movedim(-1, 1)


def _to_voxels(cells: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo `_to_cells`, into a volume of ``(B, 1, *shape)``."""
    x = cells.movedim(1, -1).unflatten(-1, (2, 2, 2)).permute(0, 1, 4, 2, 5, 3, 6)
    x = x.reshape(len(x), 1, *(2 * n for n in cells.shape[2:]))
    return x[(..., *(slice(1, n + 1) for n in shape))]
