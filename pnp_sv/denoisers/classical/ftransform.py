"""Denoising by the fuzzy transform, at several scales."""

import torch
import torch.nn.functional as F
from torch import Tensor

# These settings are heuristics. The transforms have their nodes so many pixels apart.
_NODE_SPACINGS = 2, 4, 8
# A band's local power is its mean square over a window of this side.
_WINDOW_SIDE = 5
# The noise's variance is overstated by this factor, so that little of it survives.
_NOISE_OVERSUBTRACTION = 1.3


def ftransform(noisy: Tensor) -> Tensor:
    """Denoise a plane with σ = 1, by a local Wiener gain on the differences between transforms.

    Perfilieva, "Fuzzy Transforms: Theory and Applications". One transform alone is a linear
    smoothing, and no better than a Gaussian.
    """
    impulse = F.pad(noisy.new_ones(1, 1), (2 * _NODE_SPACINGS[-1],) * 4)
    finer, finer_response = noisy, impulse
    details = torch.zeros_like(noisy)
    for spacing in _NODE_SPACINGS:
        coarser = fuzzy_smoothing(noisy, spacing)
        coarser_response = fuzzy_smoothing(impulse, spacing)
        band = finer - coarser
        noise_variance = (finer_response - coarser_response).square().sum()
        power = F.avg_pool2d(band.square()[None], _WINDOW_SIDE, 1, _WINDOW_SIDE // 2)[0]
        gain = 1 - _NOISE_OVERSUBTRACTION * noise_variance / power.clamp_min(1e-30)
        details += band * gain.clamp_min(0)
        finer, finer_response = coarser, coarser_response
    return details + finer


def fuzzy_smoothing(plane: Tensor, spacing: int) -> Tensor:
    """The transform on triangles ``spacing`` apart and its inverse, averaged over all shifts.

    That average equals two convolutions with the triangle along each axis.
    """
    triangle = (spacing - torch.arange(1 - spacing, spacing).abs()).to(plane) / spacing**2
    x = F.pad(plane[None], (2 * spacing - 2,) * 4, "replicate")
    for _ in range(2):
        x = F.conv2d(x, triangle.view(1, 1, -1, 1))
        x = F.conv2d(x, triangle.view(1, 1, 1, -1))
    return x[0]
