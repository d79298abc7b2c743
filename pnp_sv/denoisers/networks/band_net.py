"""The network behind the bundled denoisers of images.

The constants that scale its inputs are heuristics, and saved weights depend on them.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.base.devices import tensor_like
from pnp_sv.denoisers.images import MIN_SIGMA, OPPONENT, mix_colours
from pnp_sv.denoisers.networks.backbone import Backbone, limit_noise
from pnp_sv.denoisers.networks.network import BRANCH_INIT_SCALE, OUTPUT_INIT_SCALE
from pnp_sv.denoisers.prior import Guide
from pnp_sv.kernels.convolution import Conv, convolve

_OCTAVES = 4
_CELL_PIXELS = 2 * 2
# The ReLU leaks a little, since plain ones in the deep levels can switch off for good.
_LEAKY_SLOPE = 0.05
# A solver's iterations take these (row, column) shifts of the grid of cells in turn.
_GRID_SHIFTS = (0, 0), (1, 3), (2, 1), (3, 2)
# The error of DPIR's iterates is about this multiple of DPIR's σ, as short training runs found.
_ITERATE_ERROR_RATIO = 1.4


class _ResidualBlock(nn.Module):
    """Two convolutions on a residual branch. Without gradients, the block overwrites its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = Conv(width, width)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second.weight.data *= BRANCH_INIT_SCALE

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self.first(x), self.second.weight, slope=_LEAKY_SLOPE, onto=x)


class BandNet(Backbone):
    """A Gaussian denoiser for which ``f(a·x + b, a·σ) = a·f(x, σ) + b`` holds by construction.

    The image is split into four octave bands, in units of σ. A U-Net sees them on a logarithmic
    scale, at half resolution and below. For each pixel it predicts what fraction of each of the
    three finest bands is noise, and adds a correction. Both a flat background and clean detail are
    then easy to express.

    Given a `Guide`, the network shifts its grid of 2×2 cells at each iteration, so that the grid's
    pattern does not accumulate.

    Args:
        design: The name by which a saved file selects this class.
        guided: Also read the guide's maps, noise level and last iteration.
        tied: Train it to be equivariant to flips and rotations.
    """

    guidable = True
    input_layers = "head", "beyond", "change"
    output_layers = ("tail",)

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
        # Files record the two options only where they differ from their defaults.
        settings: dict[str, Any] = {"design": design}
        if guided:
            settings["guided"] = True
        if not tied:
            settings["tied"] = False
        super().__init__(channels, _ResidualBlock, widths=widths, blocks=blocks, **settings)
        self.guided, self.tied = guided, tied

        band_channels = _CELL_PIXELS * _OCTAVES * channels
        self.head = nn.Conv2d(band_channels, widths[0], 3, padding=1)
        self.tail = Conv(widths[0], band_channels)
        self.tail.weight.data *= OUTPUT_INIT_SCALE
        if guided:
            # These two read the guide's change and its margin mask. Their names are saved keys.
            self.change = nn.Conv2d(_CELL_PIXELS * channels, widths[0], 3, padding=1, bias=False)
            self.change.weight.data *= 0.1
            self.beyond = nn.Conv2d(_CELL_PIXELS, widths[0], 3, padding=1, bias=False)
            self.beyond.weight.data *= 0.1
            # This matrix turns the four `_stage_features` into a bias of the first layer.
            self.stage = nn.Parameter(torch.zeros(widths[0], 4))
        self.channels_last()

    def forward(self, x: Tensor, sigma: Tensor | float, guide: Guide | None = None) -> Tensor:
        """Denoise ``(B, C, H, W)`` of any size, given one σ or one for each image."""
        height, width = x.shape[-2:]
        top, left = _GRID_SHIFTS[guide.iteration % len(_GRID_SHIFTS) if guide else 0]
        padding = left, -(left + width) % self.multiple, top, -(top + height) % self.multiple
        if not self.guided:
            guide = None
        stated_sigma = torch.as_tensor(sigma, dtype=x.dtype).clamp_min(MIN_SIGMA)
        sigma = tensor_like(stated_sigma, x).reshape(-1, 1, 1, 1)
        if guide:
            sigma = _ITERATE_ERROR_RATIO * sigma

        bands = F.pad(_octave_bands(mix_colours(x, OPPONENT)) / sigma, padding)
        # A coarser band has less noise, and is amplified to match.
        band_gains = tensor_like([*range(1, _OCTAVES + 1)] * self.channels, x)
        inputs = bands * band_gains.view(-1, 1, 1)
        weight: Tensor = self.head.weight
        bias: Any = self.head.bias
        if guide:
            # The three input layers run as one convolution.
            change = mix_colours(guide.change, OPPONENT) * (2 / sigma)
            guide_maps = F.pad(torch.cat([guide.margin_mask[:, :1], change], 1), padding)
            inputs = torch.cat([inputs, guide_maps], 1)
            weight = torch.cat([weight, self.beyond.weight, self.change.weight], 1)
            bias = bias + self.stage @ tensor_like(_stage_features(guide, stated_sigma), x)
        cells = _to_cells(_signed_log(inputs))
        weight = F.pad(weight, (0, 0, 0, 0, 0, cells.shape[1] - weight.shape[1]))
        outputs = _to_pixels(self.tail(self.encode_and_decode(convolve(cells, weight, bias))))

        # Each colour has a logit for each of the three finest bands, and then the correction.
        outputs = outputs.unflatten(1, (-1, _OCTAVES))
        fine_bands = bands.unflatten(1, (-1, _OCTAVES))[:, :, :-1]
        noise = outputs[:, :, -1] + (outputs[:, :, :-1].sigmoid() * fine_bands).sum(2)
        noise = limit_noise(noise[..., top : top + height, left : left + width])
        return x - sigma * mix_colours(noise, OPPONENT.T)


def _stage_features(guide: Guide, sigma: Tensor) -> Tensor:
    """Four numbers that tell how far the solver has come, and how noisy its measurement is."""
    noise = tensor_like(guide.noise, sigma)
    constant, is_last = tensor_like(1, sigma), tensor_like(guide.last, sigma)
    log_sigma_over_noise = (sigma.mean() / noise).log() / 2
    log_noise = (noise / 0.01).log() / 2
    return torch.stack([constant, log_sigma_over_noise, log_noise, is_last])


def _octave_bands(x: Tensor) -> Tensor:
    """The ``(B, 4 C, H, W)`` à trous transform: differences between ever wider binomial means."""
    bands = []
    for octave in range(_OCTAVES):
        spacing = 2**octave
        mean = F.pad(x, (spacing,) * 4, mode="replicate")
        for axis in (2, 3):
            before, here, after = (mean.narrow(axis, n * spacing, x.shape[axis]) for n in range(3))
            mean = before.lerp(after, 0.5).lerp(here, 0.5)
        bands.append(x - mean)
        x = mean
    return torch.stack(bands, 2).flatten(1, 2)


def _signed_log(contrast: Tensor) -> Tensor:
    """±2 log(1 + |contrast| / 4), which is linear within the noise and logarithmic far above it."""
    # log1p is ten times slower, and more exact only where that does not matter.
    return contrast.abs().div_(4).add_(1).log_().mul_(2).copysign_(contrast)


def _to_cells(x: Tensor) -> Tensor:
    """Pixel unshuffle by 2, stored channels last, with zero channels up to a multiple of 16."""
    batch, planes, height, width = x.shape
    cells = x.new_zeros(batch, height // 2, width // 2, planes + -planes % 4, 2, 2)
    for row, col in product(range(2), repeat=2):  # This is far faster than F.pixel_unshuffle.
        cells[..., :planes, row, col] = x[..., row::2, col::2].movedim(1, -1)
    return cells.flatten(3).movedim(-1, 1)


def _to_pixels(cells: Tensor) -> Tensor:
    """Pixel shuffle by 2, from ``(B, 4 C, h, w)`` to ``(B, C, 2 h, 2 w)``."""
    x = cells.unflatten(1, (-1, 2, 2)).permute(0, 1, 4, 2, 5, 3)
    return x.flatten(4).flatten(2, 3)
