"""ShiVaNet, its comparators and its ablations, assembled from a Wiener stage and a U-Net."""

from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.networks.generators import ResidualGenerator, SkipGenerator
from pnp_sv.networks.multi_wiener import FILTERS, FilterMerge, WienerAttention, WienerBank
from pnp_sv.networks.refiner import FusionBlock, KernelBasisBlock, NAFBlock, PlainBlock, Refiner
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.operator import BlurOperator

#: A network sees the whole frame at once, so the size of a frame is limited.
MAX_PIXELS = 2048**2
# The merge hands the U-Net this many images for each channel, where the thesis has one.
_MERGED_IMAGES = 4


class Architecture(NamedTuple):
    """The parts of one network."""

    #: The block that a `Refiner` repeats, or a generator that takes the refiner's place.
    body: type[nn.Module]
    #: Whether it begins with the Wiener filters, and whether attention follows those.
    wiener: bool = False
    attention: bool = False
    #: Whether the Wiener filters start from the operator's PSFs, or all from one Gaussian.
    knows_psfs: bool = True


_SHIVANET = Architecture(FusionBlock, wiener=True, attention=True)
NETWORKS = {
    "shivanet": _SHIVANET,
    "multiwienernet": Architecture(PlainBlock, wiener=True),
    "nafnet": Architecture(NAFBlock),
    "kbnet": Architecture(KernelBasisBlock),
    "pix2pix": Architecture(SkipGenerator),
    "cyclegan": Architecture(ResidualGenerator),
    "shivanet-no-wiener": Architecture(FusionBlock),
    "shivanet-no-lens": _SHIVANET._replace(knows_psfs=False),
    "shivanet-no-attention": _SHIVANET._replace(attention=False),
    "shivanet-no-fusion": _SHIVANET._replace(body=PlainBlock),
}

# The thesis gives the numbers of blocks, and refers to NAFNet for the width.
PRESETS: dict[str, dict[str, Any]] = {
    "thesis": {
        "width": 32,
        "encoder": [4, 4, 4, 8],
        "middle": 1,
        "decoder": [8, 4, 4, 4],
        "stride": 1,
        "expansion": 4,
    },
    "small": {
        "width": 24,
        "encoder": [1, 1, 1],
        "middle": 1,
        "decoder": [1, 1, 1],
        "stride": 2,
        "expansion": 2,
    },
}
#: Each generator's size under each preset. The large sizes are those of their papers.
GENERATOR_SIZES: dict[type[nn.Module], dict[str, dict[str, int]]] = {
    SkipGenerator: {"thesis": {"width": 64, "depth": 8}, "small": {"width": 16, "depth": 5}},
    ResidualGenerator: {"thesis": {"width": 64, "depth": 9}, "small": {"width": 12, "depth": 4}},
}


def check_design(name: str, preset: str) -> None:
    """Refuse an unknown network or preset."""
    if name not in NETWORKS:
        raise ValueError(f"got the network {name!r}; use one of {', '.join(NETWORKS)}")
    if preset not in PRESETS:
        raise ValueError(f"got the preset {preset!r}; use one of {', '.join(PRESETS)}")


def check_frame(physics: BlurOperator) -> None:
    """Refuse an operator whose frame is too large for a network."""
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

    An ``adaptive`` network serves a range of noise. It estimates σ from each frame, for its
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
        self.channels, self.adaptive = channels, adaptive
        #: The arguments that build this network again. Saved weights record them.
        self.settings: dict[str, Any] = {
            "name": name,
            "preset": preset,
            "channels": channels,
            "psf_shape": list(psf_shape),
            "circular": circular,
        }
        if adaptive:
            self.settings["adaptive"] = True

        parts = NETWORKS[name]
        self.wiener = None
        if parts.wiener:
            self.wiener = WienerBank(channels, psf_shape, circular=circular, adaptive=adaptive)
        self.attention = WienerAttention(FILTERS * channels) if parts.attention else None
        merged = _MERGED_IMAGES * channels if parts.wiener else 0
        self.merge = FilterMerge(channels, merged) if parts.wiener else nn.Identity()

        noise_planes = 1 if adaptive else 0
        inputs = merged + channels + noise_planes
        if parts.body in GENERATOR_SIZES:
            self.refiner = parts.body(inputs, channels, **GENERATOR_SIZES[parts.body][preset])
        else:
            sizes = dict(PRESETS[preset])
            block = partial(parts.body, expansion=sizes.pop("expansion"))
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
        network = cls(
            name=name,
            preset=preset,
            channels=channels,
            psf_shape=physics.psf_shape,
            circular=physics.boundary == "circular",
            adaptive=adaptive,
        )
        if network.wiener is not None:
            knows_psfs = NETWORKS[name].knows_psfs
            network.wiener.start_from(physics if knows_psfs else _gaussian_guess(physics))
        return network

    def forward(self, y: Tensor, flat: Tensor) -> Tensor:
        """The scene behind ``(B, C, H, W)`` measurements. ``flat`` is the flat field, A·1."""
        mean_level = y.sum((2, 3), keepdim=True) / flat.sum((2, 3), keepdim=True)
        contrast = (y - mean_level * flat) / flat.mean()
        rms = contrast.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-15)
        x = contrast / rms
        noise = _noise_level(x) if self.adaptive else None
        if self.wiener is not None:
            filtered = self.wiener(x, noise).contiguous(memory_format=torch.channels_last)
            if self.attention is not None:
                filtered = self.attention(filtered, x)
            x = torch.cat([self.merge(filtered), x], 1)
        if noise is not None:
            # This maps σ from 0.0005 to 0.2 onto about [−1, 1], like the other inputs.
            noise_plane = (noise.log() / 3 + 1.5).expand_as(x[:, :1])
            x = torch.cat([x, noise_plane], 1)
        return mean_level + rms * (x[:, : self.channels] + self.refiner(x))


def _gaussian_guess(physics: BlurOperator) -> BlurOperator:
    """The blur that a user without the PSFs might guess: a Gaussian of σ = 1.5 pixels."""
    offsets = [torch.arange(side) - side // 2 for side in physics.psf_shape]
    down, across = (torch.exp(-((offset / 1.5) ** 2) / 2) for offset in offsets)
    return ShiftVaryingBlur.rebuild({"psfs": torch.outer(down, across), "shape": physics.shape})


def _noise_level(x: Tensor) -> Tensor:
    """Each image's σ as ``(B, 1, 1, 1)``, from the highest frequencies, which a blur removes."""
    third_differences = F.pad(x, (0, 3, 0, 3)).diff(3, 2).diff(3, 3).flatten(1)
    # Those differences multiply white noise by 20, and the median of |N(0, 1)| is 0.6745.
    sigma = third_differences.abs().median(1).values / (20 * 0.6745)
    return (sigma + 1e-4).view(-1, 1, 1, 1)  # The floor keeps the logarithm of σ finite.
