"""The fuzzy transform, at several scales."""

import torch
import torch.nn.functional as F
from torch import Tensor

_STEPS, _NEIGHBOURHOOD, _CAUTION = (2, 4, 8), 5, 1.3


def ftransform(noisy: Tensor) -> Tensor:
    """Keeps what each coarser transform misses, wherever that stands above the noise.

    Perfilieva, "Fuzzy Transforms: Theory and Applications". One transform alone is a linear
    smoothing, and no better than a Gaussian.
    """
    impulse = F.pad(noisy.new_ones(1, 1), (2 * _STEPS[-1],) * 4)
    finer, response, result = noisy, impulse, torch.zeros_like(noisy)
    for step in _STEPS:
        coarser, wider = smoothed(noisy, step), smoothed(impulse, step)
        detail, variance = finer - coarser, (response - wider).square().sum()
        power = F.avg_pool2d(detail.square()[None], _NEIGHBOURHOOD, 1, _NEIGHBOURHOOD // 2)[0]
        result += detail * (1 - _CAUTION * variance / power.clamp_min(1e-30)).clamp_min(0)
        finer, response = coarser, wider
    return result + finer


def smoothed(plane: Tensor, step: int) -> Tensor:
    """The transform on triangles ``step`` apart and its inverse, averaged over all their shifts."""
    hat = (step - torch.arange(1 - step, step).abs()).to(plane) / step**2
    x = F.pad(plane[None], (2 * step - 2,) * 4, "replicate")
    for shape in [(1, 1, -1, 1), (1, 1, 1, -1)] * 2:
        x = F.conv2d(x, hat.view(shape))
    return x[0]
