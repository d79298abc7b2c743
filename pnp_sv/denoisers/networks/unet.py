"""The U-Net behind the ``unrolled`` prior, and the backbone for every layer."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.denoisers.layers import LAYERS
from pnp_sv.denoisers.networks.backbone import Backbone
from pnp_sv.denoisers.planes import OPPONENT, mix_colours
from pnp_sv.kernels.convolution import Conv, convolve

_LOCAL_MEAN = 7
_LARGEST_NOISE = 8


class Block(nn.Module):
    """A layer and a convolution on a residual branch. Without gradients, it overwrites its input.

    The ReLU leaks: plain ones in the deep levels, which are of little use early in training,
    switch off for good.
    """

    def __init__(self, width: int, layer: str) -> None:
        super().__init__()
        self.first = LAYERS[layer](width)
        self.second = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.second.weight.data *= 0.3

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self.first(x), 0.3 * self.second.weight, slope=0.15, onto=x)


class UNet(Backbone):
    """A Gaussian denoiser for which ``f(a·x + b, a·σ) = a·f(x, σ) + b`` holds by construction.

    The network sees only local contrast in units of σ, and predicts the noise in those units. It
    therefore serves any noise level, offset and dynamic range. It works at half resolution and
    below. Its last layer is a learned shrinkage: linear filters of the input, each multiplied by
    a gate that the U-Net sets. The predicted noise is bounded, so even a star far brighter than
    any in training moves by only a few σ.
    """

    def __init__(
        self,
        *,
        channels: int = 1,
        widths: Sequence[int] = (48, 64, 96),
        blocks: Sequence[int] = (2, 2, 2),
        layer: str | None = None,
    ) -> None:
        named = {"layer": layer} if layer else {}
        block = partial(Block, layer=layer or "conv")
        super().__init__(channels, block, widths=widths, blocks=blocks, **named)
        self.head = Conv(4 * channels, widths[0])
        self.filters = Conv(4 * channels, widths[0], bias=False)
        self.gate = nn.Conv2d(widths[0], widths[0], 1)
        self.tail = Conv(widths[0], 4 * channels, bias=False)
        self.tail.weight.data *= 0.1
        self.channels_last()

    def forward(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        """Denoise ``(B, C, H, W)`` of any size, given one σ or one for each image."""
        sigma = torch.as_tensor(sigma).to(x).reshape(-1, 1, 1, 1)
        height, width = x.shape[-2:]
        contrast = mix_colours(x - _local_mean(x), OPPONENT) / sigma.clamp_min(1e-12)
        contrast = F.pad(contrast, (0, -width % self.multiple, 0, -height % self.multiple))
        cells = F.pixel_unshuffle(contrast, 2).contiguous(memory_format=torch.channels_last)

        features = self.through_levels(self.head(cells / 2))
        features = features.addcmul(self.filters(cells), self.gate(features).sigmoid_())

        noise = F.pixel_shuffle(self.tail(features), 2)[..., :height, :width]
        noise = _LARGEST_NOISE * torch.tanh(noise / _LARGEST_NOISE)
        return x - sigma * mix_colours(noise, OPPONENT.T)


def _local_mean(x: Tensor) -> Tensor:
    x = F.pad(x, (_LOCAL_MEAN // 2,) * 4, mode="replicate")
    return F.avg_pool2d(F.avg_pool2d(x, (_LOCAL_MEAN, 1), 1), (1, _LOCAL_MEAN), 1)
