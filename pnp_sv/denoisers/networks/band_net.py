"""The network behind the bundled denoisers of images."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.base.devices import tensor_like
from pnp_sv.denoisers.networks.backbone import Backbone
from pnp_sv.denoisers.planes import OPPONENT, mix_colours
from pnp_sv.denoisers.prior import Guide
from pnp_sv.kernels.convolution import Conv, convolve

_BANDS = 4
_LARGEST_NOISE = 8
# The ReLU leaks a little, since plain ones in the deep levels can switch off for good.
_SLOPE = 0.05
_OFFSETS = (0, 0), (1, 3), (2, 1), (3, 2)
# The error of DPIR's iterates over its σ, as short runs learned it.
_ERROR = 1.4


class Block(nn.Module):
    """Two convolutions on a residual branch. Without gradients, it overwrites its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = Conv(width, width)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second.weight.data *= 0.3

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self.first(x), self.second.weight, slope=_SLOPE, onto=x)


class BandNet(Backbone):
    """A Gaussian denoiser for which ``f(a·x + b, a·σ) = a·f(x, σ) + b`` holds by construction.

    The image is split into four octaves, in units of σ. A U-Net sees their logarithms, at half
    resolution and below. For each pixel it says what share of each of the finest three is noise,
    and adds a correction of its own. Flat ground and clean detail are then both easy to express.
    The noise is bounded, so even a star far brighter than any in training moves by only a few σ.

    Given a `Guide`, it lays its cells differently at each iteration, so that their pattern does
    not add up. A ``guided`` one also sees the rest of what the guide says.
    """

    guidable = True
    firsts, lasts = ("head", "beyond", "change"), ("tail",)

    def __init__(
        self,
        *,
        channels: int = 1,
        widths: Sequence[int] = (48, 64, 96),
        blocks: Sequence[int] = (2, 3, 3),
        design: str = "bands",
        guided: bool = False,
        tied: bool = True,
    ) -> None:
        if len(widths) != len(blocks) or any(width < 8 or width % 8 for width in widths):
            raise ValueError(f"got the widths {widths}; give {len(blocks)} multiples of 8")
        named = {"design": design} | ({"guided": True} if guided else {})
        named |= {} if tied else {"tied": False}
        super().__init__(channels, Block, widths=widths, blocks=blocks, **named)
        self.head = nn.Conv2d(4 * _BANDS * channels, widths[0], 3, padding=1)
        self.tail = Conv(widths[0], 4 * _BANDS * channels)
        self.tail.weight.data *= 0.1
        if guided:
            self.change = nn.Conv2d(4 * channels, widths[0], 3, padding=1, bias=False)
            self.change.weight.data *= 0.1
            self.beyond = nn.Conv2d(4, widths[0], 3, padding=1, bias=False)
            self.beyond.weight.data *= 0.1
            self.stage = nn.Parameter(torch.zeros(widths[0], 4))
        self.guided, self.tied = guided, tied
        self.channels_last()

    def forward(self, x: Tensor, sigma: Tensor | float, guide: Guide | None = None) -> Tensor:
        """Denoise ``(B, C, H, W)`` of any size, given one σ or one for each image."""
        level = torch.as_tensor(sigma, dtype=x.dtype).clamp_min(1e-12)
        sigma = tensor_like(level, x).reshape(-1, 1, 1, 1)
        height, width = x.shape[-2:]
        top, left = _OFFSETS[guide.iteration % len(_OFFSETS) if guide else 0]
        padding = left, -(left + width) % self.multiple, top, -(top + height) % self.multiple
        weight: Tensor = self.head.weight
        bias: Any = self.head.bias
        guide = guide if self.guided else None
        if guide:
            one, noise, last = (tensor_like(value, level) for value in (1, guide.noise, guide.last))
            stage = one, (level.mean() / noise).log() / 2, (noise / 0.01).log() / 2, last
            weight = torch.cat([weight, self.beyond.weight, self.change.weight], 1)
            bias, sigma = bias + self.stage @ tensor_like(torch.stack(stage), x), _ERROR * sigma

        bands = F.pad(_octaves(mix_colours(x, OPPONENT)) / sigma, padding)
        # The coarser an octave, the less noise it has.
        seen = bands * tensor_like([*range(1, _BANDS + 1)] * self.channels, x).view(-1, 1, 1)
        if guide:
            change = mix_colours(guide.change, OPPONENT) * (2 / sigma)
            seen = torch.cat(
                [seen, F.pad(torch.cat([guide.margin_mask[:, :1], change], 1), padding)], 1
            )
        seen = _cells(_compressed(seen))
        weight = F.pad(weight, (0, 0, 0, 0, 0, seen.shape[1] - weight.shape[1]))
        said = self.tail(self.through_levels(convolve(seen, weight, bias)))

        said, bands = (part.unflatten(1, (-1, _BANDS)) for part in (_pixels(said), bands))
        noise = said[:, :, -1] + (said[:, :, :-1].sigmoid() * bands[:, :, :-1]).sum(2)
        noise = noise[..., top : top + height, left : left + width]
        noise = _LARGEST_NOISE * torch.tanh(noise / _LARGEST_NOISE)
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
    # log1p is ten times slower, and exact only where that does not matter.
    return contrast.abs().div_(4).add_(1).log_().mul_(2).copysign_(contrast)


def _cells(x: Tensor) -> Tensor:
    """Each 2×2 pixels as channels side by side in memory, with zeros up to a multiple of 16."""
    count, planes, height, width = x.shape
    cells = x.new_zeros(count, height // 2, width // 2, planes + -planes % 4, 2, 2)
    for row, col in product(range(2), repeat=2):  # Far faster than pixel_unshuffle.
        cells[..., :planes, row, col] = x[..., row::2, col::2].movedim(1, -1)
    return cells.flatten(3).movedim(-1, 1)


def _pixels(cells: Tensor) -> Tensor:
    """The inverse of `_cells`."""
    x = cells.unflatten(1, (-1, 2, 2)).permute(0, 1, 4, 2, 5, 3)
    return x.flatten(4).flatten(2, 3)
