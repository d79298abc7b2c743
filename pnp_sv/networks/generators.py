"""The generators of Pix2Pix and CycleGAN, and the critic that both are trained against."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _norm(width: int) -> nn.Module:
    """Instance norm, which is what both papers' batches of one image amount to."""
    return nn.GroupNorm(width, width)


def _halving(inputs: int, outputs: int, *, normed: bool = True) -> nn.Module:
    norm = [_norm(outputs)] if normed else []
    return nn.Sequential(nn.Conv2d(inputs, outputs, 4, 2, 1), *norm, nn.LeakyReLU(0.2))


def _doubling(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.ConvTranspose2d(inputs, outputs, 4, 2, 1), _norm(outputs), nn.ReLU())


def _padded(x: Tensor, multiple: int) -> Tensor:
    x = F.pad(x, (0, -x.shape[3] % multiple, 0, -x.shape[2] % multiple), "replicate")
    return x.contiguous(memory_format=torch.channels_last)


def _quiet(layer: nn.Module) -> nn.Module:
    """A last layer that starts with a small output."""
    for parameter in layer.parameters():
        parameter.data *= 0.1
    return layer


class SkipGenerator(nn.Module):
    """Isola et al., "Image-to-Image Translation with Conditional Adversarial Networks".

    A U-Net of strided convolutions, with joined skips. It has no dropout, so that a result repeats.
    """

    def __init__(self, inputs: int, outputs: int, *, width: int, depth: int) -> None:
        super().__init__()
        widths = [width * min(2**level, 8) for level in range(depth)]
        self.downs = nn.ModuleList(
            _halving(a, b, normed=0 < level < depth - 1)
            for level, (a, b) in enumerate(pairwise([inputs, *widths]))
        )
        self.ups = nn.ModuleList(
            _doubling(a * (2 if level else 1), b)
            for level, (a, b) in enumerate(pairwise(widths[::-1]))
        )
        self.tail = _quiet(nn.ConvTranspose2d(2 * width, outputs, 4, 2, 1))

    def forward(self, x: Tensor) -> Tensor:
        (height, width), skips = x.shape[2:], [_padded(x, 2 ** len(self.downs))]
        for down in self.downs:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for up in self.ups:
            x = torch.cat([up(x), skips.pop()], 1)
        return self.tail(x)[..., :height, :width]


class ResidualGenerator(nn.Module):
    """Zhu et al., "Unpaired Image-to-Image Translation using Cycle-Consistent Adversarial
    Networks": ``depth`` residual blocks at a quarter of the resolution, and no skips around them.
    """

    def __init__(self, inputs: int, outputs: int, *, width: int, depth: int) -> None:
        super().__init__()
        wide = 4 * width

        def convolution() -> list[nn.Module]:
            return [nn.Conv2d(wide, wide, 3, padding=1), _norm(wide)]

        head = nn.Conv2d(inputs, width, 7, padding=3), _norm(width), nn.ReLU()
        self.down = nn.Sequential(*head, _halving(width, 2 * width), _halving(2 * width, wide))
        self.blocks = nn.ModuleList(
            nn.Sequential(*convolution(), nn.ReLU(), *convolution()) for _ in range(depth)
        )
        tail = _quiet(nn.Conv2d(width, outputs, 7, padding=3))
        self.up = nn.Sequential(_doubling(wide, 2 * width), _doubling(2 * width, width), tail)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        x = self.down(_padded(x, 8))
        for block in self.blocks:
            x = x + block(x)
        return self.up(x)[..., :height, :width]


class PatchCritic(nn.Sequential):
    """Isola et al.'s PatchGAN: one score of realness for each patch of 70×70 pixels."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__(
            _halving(inputs, width, normed=False),
            _halving(width, 2 * width),
            _halving(2 * width, 4 * width),
            nn.Conv2d(4 * width, 8 * width, 4, padding=1),
            _norm(8 * width),
            nn.LeakyReLU(0.2),
            nn.Conv2d(8 * width, 1, 4, padding=1),
        )

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(_padded(input, 32))
