"""Transforms whose basis is learned: a fuzzy partition, and a wavelet."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.denoisers.layers.channel_attention import Pointwise

# The nodes of the fuzzy partition lie this many pixels apart.
_SPACING = 2


class AdaptiveFTransform(nn.Module):
    """The fuzzy transform Fₖ = Σ f Aₖ / Σ Aₖ, a mixing of channels, and the inverse Σ Fₖ Aₖ.

    Perfilieva, "Fuzzy Transforms: Theory and Applications". Each channel learns its own membership
    function Aₖ. A pixel lies under four shifted copies of it, and a softmax keeps their sum at one.
    A point-wise path carries the detail that the partition is too coarse for.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        triangle = 1 - (torch.arange(2 * _SPACING) + 0.5 - _SPACING).abs() / _SPACING
        self.logits = nn.Parameter(torch.outer(triangle, triangle).log().repeat(width, 1, 1, 1))
        self.mix = Pointwise(width, width)
        self.detail = Pointwise(width, width, bias=False)

    def memberships(self) -> Tensor:
        """Each channel's membership function, as a ``(width, 1, 4, 4)`` kernel."""
        quarters = self.logits.reshape(-1, 2, _SPACING, 2, _SPACING)
        return (quarters - quarters.logsumexp((1, 3), keepdim=True)).exp().reshape_as(self.logits)

    def components(self, x: Tensor) -> Tensor:
        """The transform's components: the mean of x under each membership function."""
        height, width = x.shape[2:]
        padding = _SPACING, _SPACING + -width % _SPACING, _SPACING, _SPACING + -height % _SPACING

        def weighted_sums(image: Tensor) -> Tensor:
            padded = F.pad(image, padding)
            return F.conv2d(padded, self.memberships(), stride=_SPACING, groups=x.shape[1])

        return weighted_sums(x) / weighted_sums(torch.ones_like(x[:1]))

    def inverse(self, components: Tensor, like: Tensor) -> Tensor:
        """The image, with the shape of ``like``, that interpolates the ``components``."""
        channels, height, width = like.shape[1:]
        x = F.conv_transpose2d(components, self.memberships(), stride=_SPACING, groups=channels)
        return x[..., _SPACING : _SPACING + height, _SPACING : _SPACING + width]

    def forward(self, x: Tensor) -> Tensor:
        return self.detail(x) + self.inverse(self.mix(self.components(x)), x)


class LearnableWavelet(nn.Module):
    """One level of an orthogonal wavelet transform, a mixing of its bands, and the inverse.

    Recoskie and Mann, "Learning Sparse Wavelet Representations". One angle describes every
    orthogonal wavelet of four taps, so each channel learns an angle. π/3 is Daubechies' wavelet.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.angles = nn.Parameter(torch.full((width,), math.pi / 3))
        self.mix = Pointwise(4 * width, 4 * width)

    def filters(self) -> Tensor:
        """Each channel's low-pass and high-pass filter, as ``(width, 2, 4)``."""
        c, s = self.angles.cos(), self.angles.sin()
        low = torch.stack([1 - c + s, 1 + c + s, 1 + c - s, 1 - c - s], 1) / 8**0.5
        high = low.flip(1) * low.new_tensor([1, -1, 1, -1])
        return torch.stack([low, high], 1)

    def forward(self, x: Tensor) -> Tensor:
        channels, height, width = x.shape[1:]
        filters = self.filters()
        kernels = torch.einsum("cai,cbj->cabij", filters, filters).reshape(-1, 1, 4, 4)
        x = F.pad(x, (2, 2 + width % 2, 2, 2 + height % 2))
        bands = self.mix(F.conv2d(x, kernels, stride=2, groups=channels))
        x = F.conv_transpose2d(bands, kernels, stride=2, groups=channels)
        return x[..., 2 : 2 + height, 2 : 2 + width]
