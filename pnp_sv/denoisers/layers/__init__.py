"""Layers to put in the place of a convolution.

They cover the five families of Cammarasana, "Beyond Convolution: A Taxonomy of Structured Operators
for Learning-Based Image Processing".

Each is built as ``layer(width)``, and keeps the shape of a ``(B, width, H, W)`` tensor of any size.
"""

from collections.abc import Callable

from torch import nn

from pnp_sv.denoisers.layers.adaptive_bases import AdaptiveFTransform, LearnableWavelet
from pnp_sv.denoisers.layers.adaptive_weights import DeformableConv, DensityConv, DynamicConv
from pnp_sv.denoisers.layers.channel_attention import ChannelSpatialAttention
from pnp_sv.denoisers.layers.kernels import CoordConv, KernelConv, RadialBasis
from pnp_sv.denoisers.layers.low_rank import LowRankConv
from pnp_sv.denoisers.layers.self_attention import NonLocalBlock, WindowAttention
from pnp_sv.kernels.convolution import Conv

LAYERS: dict[str, Callable[[int], nn.Module]] = {
    "conv": lambda width: Conv(width, width),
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
