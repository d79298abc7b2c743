"""Layers to put in the place of a convolution, from the five families of operators.

Each is built as ``layer(width)``, and keeps the shape of a ``(B, width, H, W)`` tensor of any size.
"""

from collections.abc import Callable

from torch import nn

from pnp_sv.denoisers.layers.channel_spatial import ChannelSpatialAttention
from pnp_sv.denoisers.layers.coordconv import CoordConv
from pnp_sv.denoisers.layers.deformable import DeformableConv
from pnp_sv.denoisers.layers.density import DensityConv
from pnp_sv.denoisers.layers.dynamic import DynamicConv
from pnp_sv.denoisers.layers.ftransform import AdaptiveFTransform
from pnp_sv.denoisers.layers.kernel import KernelConv
from pnp_sv.denoisers.layers.low_rank import LowRankConv
from pnp_sv.denoisers.layers.radial_basis import RadialBasis
from pnp_sv.denoisers.layers.self_attention import NonLocalBlock, WindowAttention
from pnp_sv.denoisers.layers.wavelet import LearnableWavelet

LAYERS: dict[str, Callable[[int], nn.Module]] = {
    "conv": lambda width: nn.Conv2d(width, width, 3, padding=1),
    "lowrank": LowRankConv,
    "density": DensityConv,
    "dynamic": DynamicConv,
    "deformable": DeformableConv,
    "ftransform": AdaptiveFTransform,
    "wavelet": LearnableWavelet,
    "nonlocal": NonLocalBlock,
    "rbf": RadialBasis,
    "kernel": KernelConv,
    "coordconv": CoordConv,
    "window": WindowAttention,
    "channel-spatial": ChannelSpatialAttention,
}
