"""The whole networks, from their two stages."""

from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.networks.generators import ResidualGenerator, SkipGenerator
from pnp_sv.networks.multi_wiener import FILTERS, Merge, WienerAttention, WienerBank
from pnp_sv.networks.refiner import FusionBlock, KernelBasisBlock, NAFBlock, PlainBlock, Refiner
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.operator import BlurOperator

#: A network sees the whole frame at once.
MAX_PIXELS = 2048**2
# Images that the merge hands to the U-Net, for each channel. The thesis has one.
_MERGED = 4


class Design(NamedTuple):
    """``body`` is the block of a `Refiner`, or a generator that takes its place."""

    body: type[nn.Module]
    wiener: bool = False
    attention: bool = False
    #: Whether the Wiener filters start from the operator's PSFs, or all from one Gaussian.
    informed: bool = True


_SHIVANET = Design(FusionBlock, wiener=True, attention=True)
NETWORKS = {
    "shivanet": _SHIVANET,
    "multiwienernet": Design(PlainBlock, wiener=True),
    "nafnet": Design(NAFBlock),
    "kbnet": Design(KernelBasisBlock),
    "pix2pix": Design(SkipGenerator),
    "cyclegan": Design(ResidualGenerator),
    "shivanet-no-wiener": Design(FusionBlock),
    "shivanet-no-lens": _SHIVANET._replace(informed=False),
    "shivanet-no-attention": _SHIVANET._replace(attention=False),
    "shivanet-no-fusion": _SHIVANET._replace(body=PlainBlock),
}

# The thesis gives the numbers of blocks, and refers to NAFNet for the width.
PRESETS: dict[str, dict[str, Any]] = {
    "thesis": {"width": 32, "encoder": [4, 4, 4, 8], "middle": 1, "decoder": [8, 4, 4, 4]}
    | {"stride": 1, "expansion": 4},
    "small": {"width": 24, "encoder": [1, 1, 1], "middle": 1, "decoder": [1, 1, 1]}
    | {"stride": 2, "expansion": 2},
}
#: For each preset. The large generators are those of their papers.
GENERATORS: dict[type[nn.Module], dict[str, dict[str, int]]] = {
    SkipGenerator: {"thesis": {"width": 64, "depth": 8}, "small": {"width": 16, "depth": 5}},
    ResidualGenerator: {"thesis": {"width": 64, "depth": 9}, "small": {"width": 12, "depth": 4}},
}


def check_design(name: str, preset: str) -> None:
    for what, given, known in ("network", name, NETWORKS), ("preset", preset, PRESETS):
        if given not in known:
            raise ValueError(f"got the {what} {given!r}; use one of {', '.join(known)}")


def check_frame(physics: BlurOperator) -> None:
    if physics.shape[0] * physics.shape[1] > MAX_PIXELS:
        raise ValueError(
            "got an operator for {}×{} frames; a network takes at most 2048×2048 pixels, so "
            "train it for a crop, or use DPIR".format(*physics.shape)
        )


class Restorer(nn.Module):
    """ShiVaNet, one of its comparators, or one of its ablations. `for_operator` builds one.

    ShiVaNet is chapter 4 of Ghosh's thesis, "Shift Variant Image Deconvolution using Deep
    Learning". MultiWienerNet is from Yanny et al., "Deep Learning for Fast Spatially Varying
    Deconvolution"; the others are cited with their blocks. All share every part that they can.

    The thesis leaves these open, and all the networks follow the same choices:

    - The first layer norm is over each channel's pixels, as one over a gray pixel would leave
      nothing. It is undone at the end, so any gain and any level of the scene give the same result.
    - The U-Net sees the measurement beside the merged images, and corrects the first of those.

    An ``adaptive`` network serves a range of noise. It reads the level from each frame, for its
    Wiener filters and as a further input of its U-Net.
    """

    def __init__(
        self,
        *,
        name: str,
        preset: str,
        channels: int,
        psf_shape: Shape,
        circular: bool,
        adaptive: bool = False,
    ) -> None:
        super().__init__()
        check_design(name, preset)
        if channels not in (1, 3):
            raise ValueError(f"got {channels} channels; the network takes 1 (gray) or 3 (RGB)")
        self.channels, design, sizes = channels, NETWORKS[name], dict(PRESETS[preset])
        self.settings = {"name": name, "preset": preset, "channels": channels}
        self.settings |= {"psf_shape": list(psf_shape), "circular": circular}
        self.settings |= {"adaptive": True} if adaptive else {}

        bank = partial(WienerBank, channels, psf_shape, circular=circular, adaptive=adaptive)
        self.wiener, self.adaptive = bank() if design.wiener else None, adaptive
        self.attention = WienerAttention(FILTERS * channels) if design.attention else None
        self.merge = Merge(channels, _MERGED * channels) if design.wiener else nn.Identity()
        inputs = channels * (1 + _MERGED * design.wiener) + adaptive
        if design.body in GENERATORS:
            self.refiner = design.body(inputs, channels, **GENERATORS[design.body][preset])
        else:
            block = partial(design.body, expansion=sizes.pop("expansion"))
            self.refiner = Refiner(block, inputs, channels, **sizes)

    @classmethod
    def for_operator(
        cls,
        physics: BlurOperator,
        *,
        name: str = "shivanet",
        preset: str = "small",
        channels: int | None = None,
        adaptive: bool = False,
    ) -> Self:
        """An untrained network whose Wiener filters hold the PSFs of ``physics``."""
        channels = channels or physics.channels
        if physics.channels not in (1, channels):
            raise ValueError(f"got {channels} channels; the operator has {physics.channels}")
        check_frame(physics)
        box, wraps = physics.psf_shape, physics.boundary == "circular"
        network = cls(
            name=name,
            preset=preset,
            channels=channels,
            psf_shape=box,
            circular=wraps,
            adaptive=adaptive,
        )
        if network.wiener is not None:
            network.wiener.start_from(physics if NETWORKS[name].informed else _round(physics))
        return network

    def forward(self, y: Tensor, flat: Tensor) -> Tensor:
        """The scene behind ``(B, C, H, W)`` measurements. ``flat`` is the operator's A·1."""
        level = y.sum((2, 3), keepdim=True) / flat.sum((2, 3), keepdim=True)
        contrast = (y - level * flat) / flat.mean()
        spread = contrast.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-15)
        x = contrast / spread
        noise = _noise(x) if self.adaptive else None
        if self.wiener is not None:
            filtered = self.wiener(x, noise).contiguous(memory_format=torch.channels_last)
            if self.attention is not None:
                filtered = self.attention(filtered, x)
            x = torch.cat([self.merge(filtered), x], 1)
        if noise is not None:
            x = torch.cat([x, (noise.log() / 3 + 1.5).expand_as(x[:, :1])], 1)
        return level + spread * (x[:, : self.channels] + self.refiner(x))


def _round(physics: BlurOperator) -> BlurOperator:
    """What a user without the PSFs would guess: a Gaussian of 1.5 pixels, in the same box."""
    down, across = (
        torch.exp(-(((torch.arange(k) - k // 2) / 1.5) ** 2) / 2) for k in physics.psf_shape
    )
    return ShiftVaryingBlur.rebuild({"psfs": torch.outer(down, across), "shape": physics.shape})


def _noise(x: Tensor) -> Tensor:
    """``(B, 1, 1, 1)``: the median third difference along both axes, where a blur leaves least."""
    # Those differences multiply white noise by 20, and the median of |N(0, 1)| is 0.6745.
    finest = F.pad(x, (0, 3, 0, 3)).diff(3, 2).diff(3, 3).flatten(1)
    return (finest.abs().median(1).values / (20 * 0.6745) + 1e-4).view(-1, 1, 1, 1)
