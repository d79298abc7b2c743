"""Positions attend to positions. Windows keep the cost in proportion to the image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.denoisers.layers.channel_attention import ChannelNorm, Pointwise


def attend(features: Tensor, side: int, heads: int, bias: Tensor | float = 0.0) -> Tensor:
    """softmax(Q Kᵀ / √d + bias) V in each window. Q, K and V are stacked along the channels."""
    count, _, height, width = features.shape
    h, w = (side, side) if isinstance(bias, Tensor) else (min(side, height), min(side, width))

    def windows(x: Tensor) -> Tensor:
        x = F.pad(x, (0, -width % w, 0, -height % h)).unflatten(3, (-1, w)).unflatten(2, (-1, h))
        return x.permute(0, 2, 4, 3, 5, 1).flatten(3, 4).flatten(0, 2)

    query, key, value = windows(features).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    real = windows(torch.ones_like(features[:, :1])).mT[:, None]
    mixed = F.scaled_dot_product_attention(query, key, value, real.log() + bias)
    mixed = mixed.transpose(1, 2).reshape(count, -(-height // h), -(-width // w), h, w, -1)
    image = mixed.transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return image[:, :height, :width].permute(0, 3, 1, 2)


class NonLocalBlock(nn.Module):
    """Each position gains a mean of those that resemble it, wherever in its window they lie.

    Wang et al., "Non-local Neural Networks", in its embedded Gaussian form.
    """

    side = 24

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed, self.output = Pointwise(width, 3 * (width // 2)), Pointwise(width // 2, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.output(attend(self.embed(x), self.side, heads=1))


class WindowAttention(nn.Module):
    """Several heads in small windows, with a learned bias for each offset.

    Liang et al., "SwinIR: Image Restoration Using Swin Transformer". The windows do not shift,
    since the convolution that follows joins them.
    """

    side, heads = 6, 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(ChannelNorm(width), Pointwise(width, 3 * width))
        self.output = Pointwise(width, width)
        # Near positions start with more weight.
        offsets = torch.arange(1.0 - self.side, self.side).square()
        self.biases = nn.Parameter(-(offsets[:, None] + offsets).repeat(self.heads, 1, 1) / 2)

    def forward(self, x: Tensor) -> Tensor:
        places = torch.arange(self.side**2, device=x.device)
        rows, cols = places // self.side, places % self.side
        down, across = (p[:, None] - p + self.side - 1 for p in (rows, cols))
        biases = self.biases[:, down, across]
        return self.output(attend(self.embed(x), self.side, self.heads, biases))
