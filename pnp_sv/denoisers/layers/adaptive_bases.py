"""Transforms whose basis is learned: a fuzzy partition, and a wavelet."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.denoisers.layers.channel_attention import Pointwise

_STEP = 2


class AdaptiveFTransform(nn.Module):
    """Fₖ = Σ f Aₖ / Σ Aₖ. The components are mixed, and Σ Fₖ Aₖ spreads them back.

    Perfilieva, "Fuzzy Transforms: Theory and Applications". Each channel learns its own membership
    function. A pixel lies under four of them, and a softmax keeps their sum at one. A point-wise
    path carries the detail that the partition is too coarse for.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        hat = 1 - (torch.arange(2 * _STEP) + 0.5 - _STEP).abs() / _STEP
        self.logits = nn.Parameter(torch.outer(hat, hat).log().repeat(width, 1, 1, 1))
        self.mix, self.detail = Pointwise(width, width), Pointwise(width, width, bias=False)

    def memberships(self) -> Tensor:
        quarters = self.logits.reshape(-1, 2, _STEP, 2, _STEP)
        return (quarters - quarters.logsumexp((1, 3), keepdim=True)).exp().reshape_as(self.logits)

    def components(self, x: Tensor) -> Tensor:
        padding = _STEP, _STEP + -x.shape[3] % _STEP, _STEP, _STEP + -x.shape[2] % _STEP
        sums, sizes = (
            F.conv2d(F.pad(f, padding), self.memberships(), stride=_STEP, groups=x.shape[1])
            for f in (x, torch.ones_like(x[:1]))
        )
        return sums / sizes

    def inverse(self, components: Tensor, like: Tensor) -> Tensor:
        x = F.conv_transpose2d(components, self.memberships(), stride=_STEP, groups=like.shape[1])
        return x[..., _STEP:, _STEP:][..., : like.shape[2], : like.shape[3]]

    def forward(self, x: Tensor) -> Tensor:
        return self.detail(x) + self.inverse(self.mix(self.components(x)), x)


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
        filters = self.filters()
        kernels = torch.einsum("cai,cbj->cabij", filters, filters).reshape(-1, 1, 4, 4)
        x = F.pad(x, (2, 2 + width % 2, 2, 2 + height % 2))
        bands = self.mix(F.conv2d(x, kernels, stride=2, groups=channels))
        x = F.conv_transpose2d(bands, kernels, stride=2, groups=channels)
        return x[..., 2 : 2 + height, 2 : 2 + width]
