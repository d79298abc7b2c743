"""The generators of Pix2Pix and CycleGAN, and the critic that both are trained against."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEAKY_SLOPE = 0.2  # Both papers use this slope.


def _instance_norm(width: int) -> nn.Module:
    """Instance norm, which is what both papers' batches of one image amount to."""
    return nn.GroupNorm(width, width)


def _downsampling(inputs: int, outputs: int, *, normalise: bool = True) -> nn.Module:
    """A strided convolution with its activation, which halves the resolution."""
    norm = [_instance_norm(outputs)] if normalise else []
    return nn.Sequential(nn.Conv2d(inputs, outputs, 4, 2, 1), *norm, nn.LeakyReLU(_LEAKY_SLOPE))


def _upsampling(inputs: int, outputs: int) -> nn.Module:
    """A transposed convolution with its activation, which doubles the resolution."""
    convolution = nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)
    return nn.Sequential(convolution, _instance_norm(outputs), nn.ReLU())


def _pad_to_multiple(x: Tensor, multiple: int) -> Tensor:
    x = F.pad(x, (0, -x.shape[3] % multiple, 0, -x.shape[2] % multiple), "replicate")
    return x.contiguous(memory_format=torch.channels_last)


def with_small_weights(layer: nn.Module) -> nn.Module:
    """Shrink a last layer's initial weights in place, so that its network starts near zero."""
    for parameter in layer.parameters():
        parameter.data *= 0.1
    return layer


class SkipGenerator(nn.Module):
    """Pix2Pix's generator: a U-Net of strided convolutions, with concatenated skips.

    Isola et al., "Image-to-Image Translation with Conditional Adversarial Networks". This one has
    no dropout, so that its results are repeatable.
    """

    def __init__(self, inputs: int, outputs: int, *, width: int, depth: int) -> None:
        super().__init__()
        widths = [width * min(2**level, 8) for level in range(depth)]
        self.downs = nn.ModuleList(
            _downsampling(finer, coarser, normalise=0 < level < depth - 1)
            for level, (finer, coarser) in enumerate(pairwise([inputs, *widths]))
        )
        # Every layer but the deepest also reads a skip, which doubles its input.
        self.ups = nn.ModuleList(
            _upsampling(2 * coarser if level else coarser, finer)
            for level, (coarser, finer) in enumerate(pairwise(widths[::-1]))
        )
        self.tail = with_small_weights(nn.ConvTranspose2d(2 * width, outputs, 4, 2, 1))

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        skips = [_pad_to_multiple(x, 2 ** len(self.downs))]
        for down in self.downs:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for up in self.ups:
            x = torch.cat([up(x), skips.pop()], 1)
        return self.tail(x)[..., :height, :width]


class ResidualGenerator(nn.Module):
    """CycleGAN's generator: ``depth`` residual blocks at a quarter of the resolution.

    Zhu et al., "Unpaired Image-to-Image Translation using Cycle-Consistent Adversarial Networks".
    """

    def __init__(self, inputs: int, outputs: int, *, width: int, depth: int) -> None:
        super().__init__()
        inner = 4 * width

        def convolution() -> list[nn.Module]:
            return [nn.Conv2d(inner, inner, 3, padding=1), _instance_norm(inner)]

        self.down = nn.Sequential(
            nn.Conv2d(inputs, width, 7, padding=3),
            _instance_norm(width),
            nn.ReLU(),
            _downsampling(width, 2 * width),
            _downsampling(2 * width, inner),
        )
        self.blocks = nn.ModuleList(
            nn.Sequential(*convolution(), nn.ReLU(), *convolution()) for _ in range(depth)
        )
        tail = with_small_weights(nn.Conv2d(width, outputs, 7, padding=3))
        self.up = nn.Sequential(_upsampling(inner, 2 * width), _upsampling(2 * width, width), tail)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        x = self.down(_pad_to_multiple(x, 8))
        for block in self.blocks:
            x = x + block(x)
        return self.up(x)[..., :height, :width]


class PatchCritic(nn.Sequential):
    """Isola et al.'s PatchGAN, which scores how real each patch of 70×70 pixels looks."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(
            _downsampling(inputs, width, normalise=False),
            _downsampling(width, 2 * width),
            _downsampling(2 * width, 4 * width),
            nn.Conv2d(4 * width, 8 * width, 4, padding=1),
            _instance_norm(8 * width),
            nn.LeakyReLU(_LEAKY_SLOPE),
            nn.Conv2d(8 * width, 1, 4, padding=1),
        )

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(_pad_to_multiple(input, 32))
