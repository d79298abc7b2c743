"""ShiVaNet's second stage: a U-Net, and the blocks that it can repeat at each level.

Each block is built as ``block(width, expansion)``, and keeps the shape of its input.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.denoisers.layers.channel_attention import (
    ChannelNorm,
    Pointwise,
    SimplifiedChannelAttention,
    TransposedAttention,
)
from pnp_sv.networks.generators import with_small_weights

# Residual branches start at this heuristic scale. At zero, their weights would get no gradient.
_BRANCH_SCALE = 0.3
# Kernel basis attention convolves groups of this many channels with 3×3 kernels.
_GROUP_CHANNELS = 4
_GROUP_TAPS = _GROUP_CHANNELS * 3 * 3


class Refiner(nn.Module):
    """A U-Net whose levels halve the resolution and double the width. Pixel shuffle undoes both.

    ``encoder`` and ``decoder`` count the blocks of each level, in the order that they run. With a
    ``stride`` of 2, the first level is already at half resolution.
    """

    def __init__(
        self,
        block: Callable[[int], nn.Module],
        inputs: int,
        outputs: int,
        *,
        width: int,
        encoder: Sequence[int],
        middle: int,
        decoder: Sequence[int],
        stride: int,
    ) -> None:
        super().__init__()

        def stage(width: int, count: int) -> nn.Module:
            return nn.Sequential(*(block(width) for _ in range(count)))

        widths = [width * 2**level for level in range(len(encoder))]
        self.stride = stride
        #: The input is padded until its sides are multiples of this.
        self.multiple = stride * 2 ** len(encoder)
        self.head = nn.Conv2d(inputs * stride**2, width, 3, padding=1)
        self.encoders = nn.ModuleList(map(stage, widths, encoder))
        self.downs = nn.ModuleList(nn.Conv2d(w, 2 * w, 2, 2) for w in widths)
        self.middle = stage(2 * widths[-1], middle)
        self.ups = nn.ModuleList(Pointwise(2 * w, 4 * w, bias=False) for w in widths[::-1])
        self.decoders = nn.ModuleList(map(stage, widths[::-1], decoder))
        self.tail = with_small_weights(nn.Conv2d(width, outputs * stride**2, 3, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        x = F.pad(x, (0, -width % self.multiple, 0, -height % self.multiple))
        x = F.pixel_unshuffle(x, self.stride).contiguous(memory_format=torch.channels_last)
        x = self.head(x)
        skips = []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skips.append(encoder(x))
            x = down(skips[-1])
        x = self.middle(x)
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(F.pixel_shuffle(up(x), 2) + skips.pop())
        return F.pixel_shuffle(self.tail(x), self.stride)[..., :height, :width]


class GlobalResponseNorm(nn.Module):
    """Scales each channel by its norm over the mean of all the norms, so that channels compete.

    Woo et al., "ConvNeXt V2: Co-designing and Scaling ConvNets with Masked Autoencoders".
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(width, 1, 1))
        self.bias = nn.Parameter(torch.zeros(width, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        norms = (x.square().mean((2, 3), keepdim=True) + 1e-12).sqrt()
        return self.bias.addcmul(x, 1 + self.gain * norms / norms.mean(1, keepdim=True))


class FusionBlock(nn.Module):
    """ShiVaNet's block (section 4.3.2.1 of the thesis).

        u = x + project(ConvNeXt(n) · SCA(n)),  n = LN(x)
        y = u + TransposedAttention(LN(u))

    SCA is simplified channel attention, and LN is layer norm. The thesis does not say where the
    norms and skips are. Here each half is a residual branch that begins with a norm, as in
    Restormer, and ConvNeXt keeps its own skip.
    """

    def __init__(self, width: int, expansion: int) -> None:
        super().__init__()
        self.norm = ChannelNorm(width)
        self.convnext = nn.Sequential(
            nn.Conv2d(width, width, 7, padding=3, groups=width),
            ChannelNorm(width),
            Pointwise(width, expansion * width),
            nn.GELU(),
            GlobalResponseNorm(expansion * width),
            Pointwise(expansion * width, width),
        )
        self.channels = SimplifiedChannelAttention(width)
        self.project = Pointwise(width, width)
        self.attention = nn.Sequential(ChannelNorm(width), TransposedAttention(width))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        fused = (normed + self.convnext(normed)) * self.channels(normed)
        x = x.add(self.project(fused), alpha=_BRANCH_SCALE)
        return x + self.attention(x)


class _SimpleGate(nn.Module):
    """NAFNet's activation: the first half of the channels times the second."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.mul(*x.chunk(2, 1))


class NAFBlock(nn.Module):
    """NAFNet's block, whose expansion is always two.

    Chen et al., "Simple Baselines for Image Restoration".
    """

    def __init__(self, width: int, expansion: int) -> None:
        super().__init__()
        self.spatial = nn.Sequential(
            ChannelNorm(width),
            Pointwise(width, 2 * width),
            nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=2 * width),
            _SimpleGate(),
            SimplifiedChannelAttention(width),
            Pointwise(width, width),
        )
        self.pointwise = nn.Sequential(
            ChannelNorm(width), Pointwise(width, 2 * width), _SimpleGate(), Pointwise(width, width)
        )
        self.scales = nn.Parameter(torch.full((2, width, 1, 1), _BRANCH_SCALE))

    def forward(self, x: Tensor) -> Tensor:
        x = x.addcmul(self.scales[0], self.spatial(x))
        return x.addcmul(self.scales[1], self.pointwise(x))


class KernelBasisAttention(nn.Module):
    """Convolves each pixel with its own kernel, Σₙ cₙ(pixel) · basisₙ, in groups of 4 channels."""

    def __init__(self, width: int, bases: int) -> None:
        super().__init__()
        shape = width // _GROUP_CHANNELS, _GROUP_TAPS, _GROUP_CHANNELS * bases
        self.bases = nn.Parameter(torch.randn(shape) / (_GROUP_TAPS * bases) ** 0.5)
        self.bias = Pointwise(bases, width, bias=False)

    def forward(self, x: Tensor, coefficients: Tensor) -> Tensor:
        # Convolution is linear, so the bases' outputs are mixed in place of the bases.
        patches = F.unfold(x, 3, padding=1).unflatten(1, (-1, _GROUP_TAPS))
        outputs = (self.bases.mT @ patches).view(*x.shape[:2], -1, *x.shape[2:])
        return (outputs * coefficients.contiguous()[:, None]).sum(2) + self.bias(coefficients)


class KernelBasisBlock(NAFBlock):
    """KBNet's block: NAFNet's, with multi-axis feature fusion as its first half.

    Zhang et al., "KBNet: Kernel Basis Network for Image Restoration". It has 8 bases for each unit
    of ``expansion``.
    """

    def __init__(self, width: int, expansion: int) -> None:
        super().__init__(width, expansion)
        self.spatial = nn.Sequential(
            ChannelNorm(width), _MultiAxisFusion(width, 8 * expansion), Pointwise(width, width)
        )


class _MultiAxisFusion(nn.Module):
    """The product of kernel basis attention, a fixed convolution and channel attention."""

    def __init__(self, width: int, bases: int) -> None:
        super().__init__()

        def separable(side: int) -> list[nn.Module]:
            depthwise = nn.Conv2d(width, width, side, padding=side // 2, groups=width)
            return [Pointwise(width, width), depthwise]

        self.fixed = nn.Sequential(*separable(5))
        self.features = nn.Sequential(*separable(3))
        self.coefficients = nn.Sequential(
            *separable(3), _SimpleGate(), Pointwise(width // 2, bases)
        )
        self.attention = KernelBasisAttention(width, bases)
        self.channels = SimplifiedChannelAttention(width)

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x)
        adaptive = features + self.attention(features, self.coefficients(x))
        return adaptive * self.fixed(x) * self.channels.mix(x.mean((2, 3), keepdim=True))


class PlainBlock(nn.Module):
    """Two convolutions, as in MultiWienerNet's U-Net, with a skip in place of its batch norm."""

    def __init__(self, width: int, expansion: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = F.leaky_relu_(self.first(x), negative_slope=0.15)
        return x.add(self.second(hidden), alpha=_BRANCH_SCALE)
