"""Stage two: the U-Net, and the blocks that it repeats at each level, which keep their shape."""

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

# Residual branches start small, yet not at zero, where their weights would get no gradient.
_BRANCH = 0.3


class Refiner(nn.Module):
    """Each level halves the resolution and doubles the width; pixel shuffle undoes both.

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
        self.stride, self.multiple = stride, stride * 2 ** len(encoder)
        self.head = nn.Conv2d(inputs * stride**2, width, 3, padding=1)
        self.encoders = nn.ModuleList(map(stage, widths, encoder))
        self.downs = nn.ModuleList(nn.Conv2d(w, 2 * w, 2, 2) for w in widths)
        self.middle = stage(2 * widths[-1], middle)
        self.ups = nn.ModuleList(Pointwise(2 * w, 4 * w, bias=False) for w in widths[::-1])
        self.decoders = nn.ModuleList(map(stage, widths[::-1], decoder))
        self.tail = nn.Conv2d(width, outputs * stride**2, 3, padding=1)
        for parameter in self.tail.parameters():
            parameter.data *= 0.1

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        x = F.pad(x, (0, -width % self.multiple, 0, -height % self.multiple))
        x = F.pixel_unshuffle(x, self.stride).contiguous(memory_format=torch.channels_last)
        x, skips = self.head(x), []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skips.append(encoder(x))
            x = down(skips[-1])
        x = self.middle(x)
        for up, decoder in zip(self.ups, self.decoders, strict=True):
            x = decoder(F.pixel_shuffle(up(x), 2) + skips.pop())
        return F.pixel_shuffle(self.tail(x), self.stride)[..., :height, :width]


class GlobalResponseNorm(nn.Module):
    """Channels compete: each is scaled by its norm over the mean of all the norms.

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

    The thesis does not say where the norms and skips are. Here each half is a residual branch
    that begins with a norm, as in Restormer, and ConvNeXt keeps its own skip.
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
        n = self.norm(x)
        x = x.add(self.project((n + self.convnext(n)) * self.channels(n)), alpha=_BRANCH)
        return x + self.attention(x)


class _Gate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.mul(*x.chunk(2, 1))


class NAFBlock(nn.Module):
    """Chen et al., "Simple Baselines for Image Restoration". Its expansion is always two."""

    def __init__(self, width: int, expansion: int) -> None:
        super().__init__()
        self.spatial = nn.Sequential(
            ChannelNorm(width),
            Pointwise(width, 2 * width),
            nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=2 * width),
            _Gate(),
            SimplifiedChannelAttention(width),
            Pointwise(width, width),
        )
        self.pointwise = nn.Sequential(
            ChannelNorm(width), Pointwise(width, 2 * width), _Gate(), Pointwise(width, width)
        )
        self.scales = nn.Parameter(torch.full((2, width, 1, 1), _BRANCH))

    def forward(self, x: Tensor) -> Tensor:
        x = x.addcmul(self.scales[0], self.spatial(x))
        return x.addcmul(self.scales[1], self.pointwise(x))


class KernelBasisAttention(nn.Module):
    """Convolves each pixel with its own kernel, Σₙ cₙ(pixel) · basisₙ, in groups of 4 channels."""

    def __init__(self, width: int, bases: int) -> None:
        super().__init__()
        self.bases = nn.Parameter(torch.randn(width // 4, 4 * 9, 4 * bases) / (36 * bases) ** 0.5)
        self.bias = Pointwise(bases, width, bias=False)

    def forward(self, x: Tensor, coefficients: Tensor) -> Tensor:
        # Convolution is linear, so the bases' outputs are mixed in place of the bases.
        patches = F.unfold(x, 3, padding=1).unflatten(1, (-1, 4 * 9))
        outputs = (self.bases.mT @ patches).view(*x.shape[:2], -1, *x.shape[2:])
        return (outputs * coefficients.contiguous()[:, None]).sum(2) + self.bias(coefficients)


class KernelBasisBlock(NAFBlock):
    """Zhang et al., "KBNet: Kernel Basis Network for Image Restoration".

    NAFNet's block, whose first half is now the product of three views: a fixed convolution, channel
    attention and kernel basis attention. It has 8 bases for each unit of ``expansion``.
    """

    def __init__(self, width: int, expansion: int) -> None:
        super().__init__(width, expansion)
        self.spatial = nn.Sequential(
            ChannelNorm(width), _ThreeViews(width, 8 * expansion), Pointwise(width, width)
        )


class _ThreeViews(nn.Module):
    def __init__(self, width: int, bases: int) -> None:
        super().__init__()

        def local(side: int) -> list[nn.Module]:
            spatial = nn.Conv2d(width, width, side, padding=side // 2, groups=width)
            return [Pointwise(width, width), spatial]

        self.fixed, self.features = nn.Sequential(*local(5)), nn.Sequential(*local(3))
        self.coefficients = nn.Sequential(*local(3), _Gate(), Pointwise(width // 2, bases))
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
        return x.add(self.second(F.leaky_relu_(self.first(x), 0.15)), alpha=_BRANCH)
