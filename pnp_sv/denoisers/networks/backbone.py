"""What the U-Nets of 2-D denoisers share, between their own first and last layers."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.kernels.convolution import upsample_onto

# The predicted noise saturates at this many σ, far beyond any sample of Gaussian noise.
_MAX_NOISE = 8
# These limits keep the header of a file from asking for an enormous network.
_MAX_WIDTH, _MAX_BLOCKS, _MAX_LEVELS = 2048, 64, 8


class Backbone(Trainable):
    """The levels of a U-Net, each at half the resolution of the one before.

    Args:
        block: A function that builds one block, given its width.
        widths: The number of channels at each level.
        blocks: The number of blocks at each level, on the way down and again on the way up.
    """

    def __init__(
        self,
        channels: int,
        block: Callable[[int], nn.Module],
        *,
        widths: Sequence[int],
        blocks: Sequence[int],
        **settings: Any,
    ) -> None:
        super().__init__(channels, widths=list(widths), blocks=list(blocks), **settings)
        if max(widths) > _MAX_WIDTH or sum(blocks) > _MAX_BLOCKS or len(widths) > _MAX_LEVELS:
            raise ValueError(
                f"got widths {widths} and blocks {blocks}; the limits are {_MAX_WIDTH} and "
                f"{_MAX_BLOCKS}"
            )

        def stage(level: int) -> nn.Module:
            return nn.Sequential(*(block(widths[level]) for _ in range(blocks[level])))

        upper_levels = range(len(widths) - 1)
        self.encoders = nn.ModuleList(map(stage, upper_levels))
        self.downs = nn.ModuleList(
            nn.Conv2d(finer, coarser, 2, 2, bias=False) for finer, coarser in pairwise(widths)
        )
        self.middle = stage(-1)
        self.ups = nn.ModuleList(
            nn.ConvTranspose2d(coarser, finer, 2, 2, bias=False)
            for finer, coarser in pairwise(widths)
        )
        self.decoders = nn.ModuleList(map(stage, upper_levels))
        #: An image's sides must be multiples of this, since the first level has cells of 2×2.
        self.multiple = 2 ** len(widths)

    def encode_and_decode(self, features: Tensor, biases: Sequence[Tensor] = ()) -> Tensor:
        """Pass ``(B, widths[0], h, w)`` features down the levels and up again, to that shape.

        Any ``biases``, one for each level, are added to the features as they go down into it.
        """

        def entering(level: int, features: Tensor) -> Tensor:
            return features.add_(biases[level]) if biases else features

        skips = []
        for level, (encoder, down) in enumerate(zip(self.encoders, self.downs, strict=True)):
            skips.append(encoder(entering(level, features)))
            features = down(skips[-1])
        features = self.middle(entering(len(skips), features))
        ups: Any = reversed(self.ups)
        for up, decoder in zip(ups, reversed(self.decoders), strict=True):
            features = decoder(upsample_onto(features, up.weight, skips.pop()))
        return features


def limit_noise(noise: Tensor) -> Tensor:
    """Softly clip noise in units of σ, so that even a very bright star moves by only a few σ."""
    return _MAX_NOISE * torch.tanh(noise / _MAX_NOISE)
