"""Stage two: the U-Net."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.denoisers.layers.channel_attention import Pointwise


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
