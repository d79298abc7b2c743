"""Self-attention between pixels, within windows that keep its cost linear in the image's area."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.denoisers.layers.channel_attention import ChannelNorm, Pointwise


def window_attention(features: Tensor, side: int, heads: int, bias: Tensor | float = 0.0) -> Tensor:
    """softmax(Q Kᵀ / √d + bias) V, within windows of ``side`` × ``side`` pixels.

    ``features`` is ``(B, 3 C, H, W)``, with Q, K and V along the channels, and the result is
    ``(B, C, H, W)``. A tensor ``bias`` is ``(heads, side², side²)``.
    """
    batch, _, height, width = features.shape
    # A window shrinks to fit a small image, unless the shape of the bias fixes its size.
    h, w = (side, side) if isinstance(bias, Tensor) else (min(side, height), min(side, width))

    def to_windows(x: Tensor) -> Tensor:
        """Pad ``(B, C, H, W)`` with zeros, and cut it into ``(windows, h w, C)``."""
        x = F.pad(x, (0, -width % w, 0, -height % h))
        x = x.unflatten(3, (-1, w)).unflatten(2, (-1, h))
        return x.permute(0, 2, 4, 3, 5, 1).flatten(3, 4).flatten(0, 2)

    query, key, value = to_windows(features).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    # The logarithm of this mask is −∞ in the padding, which no pixel then attends to.
    inside = to_windows(torch.ones_like(features[:, :1])).mT[:, None]
    mixed = F.scaled_dot_product_attention(query, key, value, inside.log() + bias)

    windows_down, windows_across = -(-height // h), -(-width // w)
    mixed = mixed.transpose(1, 2).reshape(batch, windows_down, windows_across, h, w, -1)
    image = mixed.transpose(2, 3).flatten(3, 4).flatten(1, 2)
    return image[:, :height, :width].permute(0, 3, 1, 2)


class NonLocalBlock(nn.Module):
    """Adds to each pixel a weighted mean of the pixels that resemble it, within a large window.

    Wang et al., "Non-local Neural Networks", in its embedded Gaussian form.
    """

    side = 24

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = Pointwise(width, 3 * (width // 2))
        self.output = Pointwise(width // 2, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.output(window_attention(self.embed(x), self.side, heads=1))


class WindowAttention(nn.Module):
    """Multi-head attention in small windows, with a learned bias for each relative position.

    Liang et al., "SwinIR: Image Restoration Using Swin Transformer". The windows do not shift,
    since the convolution that follows joins them.
    """

    side, heads = 6, 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(ChannelNorm(width), Pointwise(width, 3 * width))
        self.output = Pointwise(width, width)
        # Near positions start with more weight.
        squared_offsets = torch.arange(1.0 - self.side, self.side).square()
        squared_distances = squared_offsets[:, None] + squared_offsets
        self.biases = nn.Parameter(-squared_distances.repeat(self.heads, 1, 1) / 2)

    def forward(self, x: Tensor) -> Tensor:
        pixels = torch.arange(self.side**2, device=x.device)
        rows, cols = pixels // self.side, pixels % self.side
        # These index the table of biases by the offset between each two pixels of a window.
        down = rows[:, None] - rows + self.side - 1
        across = cols[:, None] - cols + self.side - 1
        biases = self.biases[:, down, across]
        return self.output(window_attention(self.embed(x), self.side, self.heads, biases))
