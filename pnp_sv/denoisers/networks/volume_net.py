"""The small 3-D U-Net behind the default prior for volumes.

Its constants are heuristics, and saved weights depend on them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pnp_sv.base.devices import has_bfloat16, tensor_like
from pnp_sv.denoisers.images import MIN_SIGMA
from pnp_sv.denoisers.networks.bands import grid_padding, to_cells
from pnp_sv.denoisers.networks.network import BRANCH_INIT_SCALE, OUTPUT_INIT_SCALE, Trainable
from pnp_sv.denoisers.prior import Guide
from pnp_sv.kernels.cells import shuffle
from pnp_sv.kernels.compiler import can_use_kernels
from pnp_sv.kernels.convolution import convolve
from pnp_sv.kernels.pointwise import pointwise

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
        self,
        maps: Sequence[Tensor],
        aspect: float,
        biases: Sequence[Tensor] = (),
        guide: Guide | None = None,
    ) -> Tensor:
        """The noise in a volume of which these are ``maps``. All are in units of σ."""
        x = maps[0]
        log_aspect = tensor_like([math.log(aspect / TYPICAL_ASPECT)], x)
        # Where bfloat16 is fastest, the noise is predicted in it. x keeps its own precision.
        use_bfloat16 = (
            has_bfloat16(x.device) and not can_use_kernels(x) and x.dtype != torch.float64
        )
        # The cells begin a voxel early, so that a kernel of two cells is centred on a cell.
        padding, inside = grid_padding(x.shape[2:], _COARSEST_CELL_SIDE, guide)
        maps = [m.bfloat16() if use_bfloat16 else m for m in maps]
        cells = to_cells(maps, [width + 1 for width in padding], multiple=1)
        by_level = self.biases(log_aspect).view(-1, 1, 1, 1).split(self.widths)
        if biases:
            by_level = [first + second for first, second in zip(by_level, biases, strict=True)]
        with torch.autocast(x.device.type, torch.bfloat16, enabled=use_bfloat16):
            noise = self._predict_noise(cells, *(bias.to(cells) for bias in by_level))
        return shuffle(noise)[..., 1:, 1:, 1:][inside].to(x)

    def _predict_noise(
        self, cells: Tensor, fine_bias: Tensor, middle_bias: Tensor, coarse_bias: Tensor
    ) -> Tensor:
        fine = _residual_layer(self.encoders[0], self.head(_log_contrast(cells)).add_(fine_bias))
        middle = self.encoders[1](self.downs[0](fine).add_(middle_bias))
        coarse = self.middle(self.downs[1](middle).add_(coarse_bias))
        # A sum is laid out as its first term is, and a skip has its channels last.
        middle = self.decoders[1](middle + self.ups[1](coarse))
        fine = _residual_layer(self.decoders[0], fine + self.ups[0](middle))
        return self.tail(_plus_gated(fine, self.filters(cells), self.gate(fine)))


def _residual_layer(layer: Any, x: Tensor) -> Tensor:
    return _plus_leaky_relu(x, convolve(x, layer.weight, layer.bias))


@pointwise
def _log_contrast(cells: Tensor) -> Tensor:
    return (1 + cells.abs()).log().copysign(cells)


@pointwise
def _plus_leaky_relu(x: Tensor, branch: Tensor) -> Tensor:
    return x + branch.clamp_min(_LEAKY_SLOPE * branch)


@pointwise
def _plus_gated(x: Tensor, values: Tensor, gate: Tensor) -> Tensor:
    return x + values * gate.sigmoid()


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
