"""Adaptive bases: a wavelet whose filters are learned."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.denoisers.layers.channel_attention import Pointwise


class LearnableWavelet(nn.Module):
    """One level of an orthogonal wavelet transform, a mixing of its bands, and the inverse.

    Recoskie and Mann, "Learning Sparse Wavelet Representations". One angle describes every
    orthogonal wavelet of four taps, so each channel learns an angle, from that of Daubechies.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.angles = nn.Parameter(torch.full((width,), math.pi / 3))
        self.mix = Pointwise(4 * width, 4 * width)

    def filters(self) -> Tensor:
        """``(width, 2, 4)``: each channel's low pass and high pass."""
        c, s = self.angles.cos(), self.angles.sin()
        low = torch.stack([1 - c + s, 1 + c + s, 1 + c - s, 1 - c - s], 1) / 8**0.5
        return torch.stack([low, low.flip(1) * low.new_tensor([1, -1, 1, -1])], 1)

    def forward(self, x: Tensor) -> Tensor:
        channels, height, width = x.shape[1:]
        kernels = torch.einsum("cai,cbj->cabij", self.filters(), self.filters()).reshape(
            -1, 1, 4, 4
        )
        x = F.pad(x, (2, 2 + width % 2, 2, 2 + height % 2))
        bands = self.mix(F.conv2d(x, kernels, stride=2, groups=channels))
        x = F.conv_transpose2d(bands, kernels, stride=2, groups=channels)
        return x[..., 2 : 2 + height, 2 : 2 + width]
