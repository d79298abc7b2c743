"""Adaptive weights: a fixed density over the kernel's taps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DensityConv(nn.Conv2d):
    """Convolves with Φ ⊙ w, where Φ = α αᵀ and α = (rim, 1, rim).

    Cammarasana and Patanè, "Optimal Weighted Convolution for Classification and Denoising".
    Gradient descent does not move ``rim``: `pnp_sv.training.density` searches for it.
    """

    rim: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1)
        self.register_buffer("rim", torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        alpha = torch.cat([self.rim, torch.ones_like(self.rim), self.rim])
        return F.conv2d(x, self.weight * torch.outer(alpha, alpha), self.bias, padding=1)
