"""Adaptive weights: a kernel for each image."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_KERNELS = 4


class DynamicConv(nn.Module):
    """Convolves with Σₖ πₖ wₖ, where the shares π come from the image's pooled features.

    Chen et al., "Dynamic Convolution: Attention over Convolution Kernels".
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.kernels = nn.Conv2d(width, _KERNELS * width, 3)
        self.shares = nn.Sequential(
            nn.Linear(width, width // 4), nn.GELU(), nn.Linear(width // 4, _KERNELS), nn.Softmax(1)
        )

    def forward(self, x: Tensor) -> Tensor:
        shares = self.shares(x.mean((2, 3)))
        kernels, biases = (
            torch.tensordot(shares, bank.unflatten(0, (_KERNELS, -1)), 1)
            for bank in self.kernels.parameters()
        )
        images = zip(x.split(1), kernels, biases, strict=True)
        return torch.cat([F.conv2d(*arguments, padding=1) for arguments in images])
