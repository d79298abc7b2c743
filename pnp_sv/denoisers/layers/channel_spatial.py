"""Attention: first to channels, then to places."""

import torch
from torch import Tensor, nn

from pnp_sv.denoisers.layers.channel_attention import SimplifiedChannelAttention


class ChannelSpatialAttention(nn.Module):
    """A convolution, times one weight for each channel, times one for each pixel.

    Woo et al., "CBAM: Convolutional Block Attention Module", with ShiVaNet's channel attention.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolve = nn.Conv2d(width, width, 3, padding=1)
        self.channels = SimplifiedChannelAttention(width)
        self.places = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.channels(self.convolve(x))
        return x * (2 * self.places(torch.stack([x.mean(1), x.amax(1)], 1)).sigmoid())
