"""The network behind the bundled denoisers of images.

The constants that scale its inputs are heuristics, and saved weights depend on them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.base.devices import tensor_like
from pnp_sv.base.gradients import Scalar, piecewise_linear
from pnp_sv.denoisers.images import MIN_SIGMA, OPPONENT, mix_colours
from pnp_sv.denoisers.networks.backbone import Backbone, limit_noise
from pnp_sv.denoisers.networks.bands import (
    CELL_PIXELS,
    OCTAVES,
    grid_padding,
    octave_bands,
    signed_log,
    to_cells,
)
from pnp_sv.denoisers.networks.network import BRANCH_INIT_SCALE, OUTPUT_INIT_SCALE
from pnp_sv.denoisers.prior import Guide, Stage
from pnp_sv.kernels.cells import shuffle
from pnp_sv.kernels.convolution import Conv, convolve

# The ReLU leaks a little, since plain ones in the deep levels can switch off for good.
_LEAKY_SLOPE = 0.05
# The error of DPIR's iterates is about this multiple of DPIR's σ, as short training runs found.
ITERATE_ERROR_RATIO = 1.4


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
        guided: Also read the guide's change, margin, noise level and last iteration.
        tied: Train it to be equivariant to flips and rotations.
    """

    guidable = True
    #: Its features are at half resolution, so its tiles can be large and waste little on halos.
    tile_side = 1280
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

        band_channels = CELL_PIXELS * OCTAVES * channels
        self.head = nn.Conv2d(band_channels, widths[0], 3, padding=1)
        self.tail = Conv(widths[0], band_channels)
        self.tail.weight.data *= OUTPUT_INIT_SCALE
        if guided:
            # These two read the guide's change and its margin mask. Their names are saved keys.
            self.change = nn.Conv2d(CELL_PIXELS * channels, widths[0], 3, padding=1, bias=False)
            self.change.weight.data *= 0.1
            self.beyond = nn.Conv2d(CELL_PIXELS, widths[0], 3, padding=1, bias=False)
            self.beyond.weight.data *= 0.1
            # This matrix turns the four `_stage_features` into a bias of the first layer.
            self.stage = nn.Parameter(torch.zeros(widths[0], 4))
        self.channels_last()

    def penalty_factor(self, stage: Stage) -> Scalar:
        """Training with wrong PSFs has left a guided one more cautious than clean data need."""
        return piecewise_linear(stage.noise, [0.002, 0.02], [0.75, 1]) if self.guided else 1.0

    def takes_batches(self, channels: int) -> bool:
        """A guided network cannot, since it has one bias for the noise of all the images."""
        return not self.guided

    def forward(self, x: Tensor, sigma: Tensor | float, guide: Guide | None = None) -> Tensor:
        """Denoise ``(B, C, H, W)`` of any size, given one σ or one for each image."""
        padding, inside = grid_padding(x.shape[2:], self.multiple, guide)
        if not self.guided:
            guide = None
        stated_sigma = torch.as_tensor(sigma, dtype=x.dtype).clamp_min(MIN_SIGMA)
        sigma = tensor_like(stated_sigma, x).reshape(-1, 1, 1, 1)
        if guide:
            sigma = ITERATE_ERROR_RATIO * sigma

        bands = octave_bands(mix_colours(x, OPPONENT)) / sigma
        # A coarser band has less noise, and is amplified to match.
        band_gains = tensor_like([*range(1, OCTAVES + 1)] * self.channels, x)
        maps = [bands * band_gains.view(-1, 1, 1)]
        weight: Tensor = self.head.weight
        bias: Any = self.head.bias
        if guide:
            # The three input layers run as one convolution.
            change = mix_colours(guide.maps.change, OPPONENT) * (2 / sigma)
            maps += guide.maps.margin_mask[:, :1], change
            weight = torch.cat([weight, self.beyond.weight, self.change.weight], 1)
            bias = bias + self.stage @ tensor_like(_stage_features(guide.stage, stated_sigma), x)
        cells = signed_log(to_cells(maps, padding))
        weight = F.pad(weight, (0, 0, 0, 0, 0, cells.shape[1] - weight.shape[1]))
        outputs = shuffle(self.tail(self.encode_and_decode(convolve(cells, weight, bias))))

        # Each colour has a logit for each of the three finest bands, and then the correction.
        outputs = outputs[inside].unflatten(1, (-1, OCTAVES))
        fine_bands = bands.unflatten(1, (-1, OCTAVES))[:, :, :-1]
        noise = outputs[:, :, -1] + (outputs[:, :, :-1].sigmoid() * fine_bands).sum(2)
        return x - sigma * mix_colours(limit_noise(noise), OPPONENT.T)


def _stage_features(stage: Stage, sigma: Tensor) -> Tensor:
    """Four numbers that tell how far the solver has come, and how noisy its measurement is."""
    noise = tensor_like(stage.noise, sigma).mean()
    constant, is_last = tensor_like(1, sigma), tensor_like(stage.is_last, sigma)
    log_sigma_over_noise = (sigma.mean() / noise).log() / 2
    log_noise = (noise / 0.01).log() / 2
    return torch.stack([constant, log_sigma_over_noise, log_noise, is_last])
