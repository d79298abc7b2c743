"""Means over ``(B, C, *space)`` tensors."""

import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm

_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def rms(x: Tensor) -> float:
    return float(vector_norm(vector_norm(x.detach(), dim=-1))) / x.numel() ** 0.5


def local_mean(x: Tensor, reach: int) -> Tensor:
    """Average over about ``reach`` pixels each way, at the same cost for any reach.

    The image is binned, smoothed by a box of three bins, and interpolated back.
    """
    sides = x.shape[2:]
    coarse = F.interpolate(x, [-(-side // reach) for side in sides], mode="area")
    coarse = F.pad(coarse, (1, 1) * len(sides), "replicate")
    for axis in range(2, x.ndim):
        coarse = coarse.unfold(axis, 3, 1).mean(-1)
    return F.interpolate(coarse, sides, mode=_LINEAR_MODES[len(sides)])
