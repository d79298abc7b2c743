"""The U-Net in which each of the `LAYERS` is trained as a denoiser.

Its constants are heuristics, and saved weights depend on them.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.denoisers.images import MIN_SIGMA, OPPONENT, mix_colours
from pnp_sv.denoisers.layers import LAYERS
from pnp_sv.denoisers.networks.backbone import Backbone, limit_noise
from pnp_sv.denoisers.networks.network import BRANCH_INIT_SCALE, OUTPUT_INIT_SCALE
from pnp_sv.kernels.convolution import Conv, convolve

_LOCAL_MEAN_SIDE = 7
# The ReLU leaks, since plain ones in the deep levels can switch off for good early in training.
_LEAKY_SLOPE = 0.15
_BRANCH_GAIN = 0.3


class LayerBlock(nn.Module):
    """A residual branch of a layer and a convolution. Without gradients, x is overwritten."""

    def __init__(self, width: int, layer: str) -> None:
        super().__init__()
        self.first = LAYERS[layer](width)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second.weight.data *= BRANCH_INIT_SCALE

    def forward(self, x: Tensor) -> Tensor:
        weight = _BRANCH_GAIN * self.second.weight
        return convolve(self.first(x), weight, slope=_LEAKY_SLOPE, onto=x)


class UNet(Backbone):
    """A Gaussian denoiser for which ``f(a·x + b, a·σ) = a·f(x, σ) + b`` holds by construction.

    The network sees only local contrast in units of σ, and predicts the noise in those units. It
    therefore serves any noise level, offset and dynamic range. It works at half resolution and
    below. Its last layer is a learned shrinkage: linear filters of the input, each multiplied by
    a gate that the U-Net sets.
    """

    def __init__(
        self,
        *,
        channels: int = 1,
        widths: Sequence[int] = (48, 64, 96),
        blocks: Sequence[int] = (2, 2, 2),
        layer: str | None = None,
    ) -> None:
        settings = {"layer": layer} if layer else {}
        block = partial(LayerBlock, layer=layer or "conv")
        super().__init__(channels, block, widths=widths, blocks=blocks, **settings)
        cell_channels = 2 * 2 * channels
        self.head = Conv(cell_channels, widths[0])
        self.filters = Conv(cell_channels, widths[0], bias=False)
        self.gate = nn.Conv2d(widths[0], widths[0], 1)
        self.tail = Conv(widths[0], cell_channels, bias=False)
        self.tail.weight.data *= OUTPUT_INIT_SCALE
        self.channels_last()

    def forward(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        """Denoise ``(B, C, H, W)`` of any size, given one σ or one for each image."""
        sigma = torch.as_tensor(sigma).to(x).reshape(-1, 1, 1, 1)
        height, width = x.shape[-2:]
        contrast = mix_colours(x - _local_mean(x), OPPONENT) / sigma.clamp_min(MIN_SIGMA)
        contrast = F.pad(contrast, (0, -width % self.multiple, 0, -height % self.multiple))
        cells = F.pixel_unshuffle(contrast, 2).contiguous(memory_format=torch.channels_last)

        features = self.encode_and_decode(self.head(cells / 2))
        features = features.addcmul(self.filters(cells), self.gate(features).sigmoid_())

        noise = limit_noise(F.pixel_shuffle(self.tail(features), 2)[..., :height, :width])
        return x - sigma * mix_colours(noise, OPPONENT.T)


def _local_mean(x: Tensor) -> Tensor:
    x = F.pad(x, (_LOCAL_MEAN_SIDE // 2,) * 4, mode="replicate")
    x = F.avg_pool2d(x, (_LOCAL_MEAN_SIDE, 1), stride=1)
    return F.avg_pool2d(x, (1, _LOCAL_MEAN_SIDE), stride=1)
