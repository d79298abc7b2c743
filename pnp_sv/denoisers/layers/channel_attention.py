"""Attention across channels, whose cost grows only with the number of pixels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_CHANNELS_PER_HEAD = 32


class ChannelNorm(nn.LayerNorm):
    """Layer norm over the channels of each pixel."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Pointwise(nn.Linear):
    """A 1×1 convolution. On channels-last images it is one matrix product, which is faster."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class SimplifiedChannelAttention(nn.Module):
    """x · W pool(x): each channel is multiplied by a linear mix of all the channels' means.

    Chen et al., "Simple Baselines for Image Restoration". It starts near the identity.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mix = Pointwise(width, width)
        self.mix.weight.data *= 0.1
        nn.init.ones_(self.mix.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x * self.mix(x.mean((2, 3), keepdim=True))


class ChannelSpatialAttention(nn.Module):
    """A convolution, times one weight for each channel, times one for each pixel.

    Woo et al., "CBAM: Convolutional Block Attention Module", with ShiVaNet's channel attention.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolve = nn.Conv2d(width, width, 3, padding=1)
        self.channels = SimplifiedChannelAttention(width)
        self.places = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.channels(self.convolve(x))
        pooled = torch.stack([x.mean(1), x.amax(1)], 1)
        pixel_weights = 2 * self.places(pooled).sigmoid()  # The 2 makes them start near one.
        return x * pixel_weights


class TransposedAttention(nn.Module):
    """Self-attention between channels, scored by the cosine similarity of their maps.

    Zamir et al., "Restormer: Efficient Transformer for High-Resolution Image Restoration". A head
    has 32 channels where the width divides so, and otherwise there is one head.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = 1 if width % _CHANNELS_PER_HEAD else width // _CHANNELS_PER_HEAD
        self.temperature = nn.Parameter(torch.ones(self.heads))
        self.inputs = nn.ModuleList(
            nn.Sequential(
                Pointwise(width, width, bias=False),
                nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False),
            )
            for _ in ("query", "key", "value")
        )
        self.output = Pointwise(width, width, bias=False)
        self.output.weight.data *= 0.3

    def forward(self, x: Tensor) -> Tensor:
        # The query, the key and the value are each ``(B, pixels, channels)``.
        query, key, value = (layer(x).permute(0, 2, 3, 1).flatten(1, 2) for layer in self.inputs)
        query_scale, key_scale = _inverse_column_norms(query), _inverse_column_norms(key)
        cosines = query.mT @ key * query_scale[:, :, None] * key_scale[:, None]
        # All heads share one matrix of scores, in which a channel sees only those of its own head.
        head = torch.arange(x.shape[1], device=x.device) * self.heads // x.shape[1]
        same_head = head[:, None] == head
        scores = (self.temperature[head, None] * cosines).where(same_head, -torch.inf)
        # The two small matrices are multiplied first, which saves a pass over the pixels.
        mixed = value @ (self.output.weight @ F.softmax(scores, -1)).mT
        return mixed.unflatten(1, x.shape[2:]).permute(0, 3, 1, 2)


def _inverse_column_norms(matrices: Tensor) -> Tensor:
    return (matrices.mT @ matrices).diagonal(dim1=1, dim2=2).add(1e-12).rsqrt()
