"""The levels of a U-Net, between whatever first and last layers a denoiser gives it."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from pnp_sv.denoisers.networks.network import Trainable


class Backbone(Trainable):
    """Each level has half the resolution of the one before, its own width, and so many ``blocks``
    on the way down and again on the way up. ``block(width)`` builds one.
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
        if max(widths) > 2048 or sum(blocks) > 64 or len(widths) > 8:
            raise ValueError(f"got widths {widths} and blocks {blocks}; the limits are 2048 and 64")

        def stage(level: int) -> nn.Module:
            return nn.Sequential(*(block(widths[level]) for _ in range(blocks[level])))

        outer = range(len(widths) - 1)
        self.encoders = nn.ModuleList(map(stage, outer))
        self.downs = nn.ModuleList(nn.Conv2d(a, b, 2, 2, bias=False) for a, b in pairwise(widths))
        self.middle = stage(-1)
        self.ups = nn.ModuleList(
            nn.ConvTranspose2d(b, a, 2, 2, bias=False) for a, b in pairwise(widths)
        )
        self.decoders = nn.ModuleList(map(stage, outer))
        #: What an image's sides must be a multiple of, when the first level has cells of 2×2.
        self.multiple = 2 ** len(widths)

    def through_levels(self, features: Tensor) -> Tensor:
        skips = []
        for encoder, down in zip(self.encoders, self.downs, strict=True):
            skips.append(encoder(features))
            features = down(skips[-1])
        features = self.middle(features)
        for up, decoder in zip(reversed(self.ups), reversed(self.decoders), strict=True):
            features = decoder(up(features).add_(skips.pop()))
        return features
