"""The network behind the bundled denoisers of images."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.denoisers.backbone import Backbone
from pnp_sv.denoisers.planes import OPPONENT, mix_colours
from pnp_sv.kernels.convolution import convolve

_BANDS = 4
_LARGEST_NOISE = 8
# The ReLU leaks a little, since plain ones in the deep levels can switch off for good.
_SLOPE = 0.05


class Block(nn.Module):
    """Two convolutions on a residual branch. Without gradients, it overwrites its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second.weight.data *= 0.3

    def forward(self, x: Tensor) -> Tensor:
        hidden = convolve(x, self.first.weight, self.first.bias)
        return convolve(hidden, self.second.weight, slope=_SLOPE, onto=x)


class BandNet(Backbone):
    """A Gaussian denoiser for which ``f(a·x + b, a·σ) = a·f(x, σ) + b`` holds by construction.

    The image is split into four octaves, in units of σ. A U-Net sees their logarithms, at half
    resolution and below. For each pixel it says what share of each of the finest three is noise,
    and adds a correction of its own. Flat ground and clean detail are then both easy to express.
    The noise is bounded, so even a star far brighter than any in training moves by only a few σ.
    """

    #: The layers that read cells of 2×2 pixels, and those that write them.
    firsts, lasts = ("head",), ("tail",)

    def __init__(
        self,
        *,
        channels: int = 1,
        widths: Sequence[int] = (48, 64, 96),
        blocks: Sequence[int] = (2, 3, 3),
        design: str = "bands",
    ) -> None:
        super().__init__(channels, Block, widths=widths, blocks=blocks, design=design)
        self.head = nn.Conv2d(4 * _BANDS * channels, widths[0], 3, padding=1)
        self.tail = nn.Conv2d(widths[0], 4 * _BANDS * channels, 3, padding=1)
        self.tail.weight.data *= 0.1
        self.channels_last()

    def forward(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        """Denoise ``(B, C, H, W)`` of any size, given one σ or one for each image."""
        sigma = torch.as_tensor(sigma).to(x).reshape(-1, 1, 1, 1)
        height, width = x.shape[-2:]
        bands = _octaves(mix_colours(x, OPPONENT)).div_(sigma.clamp_min(1e-12))
        bands = F.pad(bands, (0, -width % self.multiple, 0, -height % self.multiple))
        # The coarser an octave, the less noise it has.
        gains = torch.arange(1, _BANDS + 1).to(x).repeat(self.channels).view(-1, 1, 1)
        features = convolve(_cells(_compressed(bands * gains)), self.head.weight, self.head.bias)
        said = convolve(self.through_levels(features), self.tail.weight, self.tail.bias)

        said, bands = (part.unflatten(1, (-1, _BANDS)) for part in (_pixels(said), bands))
        noise = said[:, :, -1] + (said[:, :, :-1].sigmoid() * bands[:, :, :-1]).sum(2)
        noise = _LARGEST_NOISE * torch.tanh(noise[..., :height, :width] / _LARGEST_NOISE)
        return x - sigma * mix_colours(noise, OPPONENT.T)


def _octaves(x: Tensor) -> Tensor:
    """Each channel's differences between ever wider binomial means, as further channels."""
    bands = []
    for reach in (2**level for level in range(_BANDS)):
        mean = F.pad(x, (reach,) * 4, mode="replicate")
        for axis in (2, 3):
            before, here, after = (mean.narrow(axis, n * reach, x.shape[axis]) for n in range(3))
            mean = before.lerp(after, 0.5).lerp(here, 0.5)
        bands.append(x - mean)
        x = mean
    return torch.stack(bands, 2).flatten(1, 2)


def _compressed(contrast: Tensor) -> Tensor:
    """Linear about the noise, and logarithmic far above it."""
    return 2 * (contrast.abs() / 4).log1p().copysign(contrast)


def _cells(x: Tensor) -> Tensor:
    """Each 2×2 pixels as channels, which lie side by side in memory."""
    x = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    return x.permute(0, 2, 4, 1, 3, 5).flatten(3).movedim(3, 1)


def _pixels(cells: Tensor) -> Tensor:
    """The inverse of `_cells`."""
    x = cells.unflatten(1, (-1, 2, 2)).permute(0, 1, 4, 2, 5, 3)
    return x.flatten(4).flatten(2, 3)
