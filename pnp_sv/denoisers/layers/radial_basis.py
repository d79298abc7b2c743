"""Kernels: Gaussian bumps in the space of features."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class RadialBasis(nn.Module):
    """y = Σₖ cₖ exp(−‖x − μₖ‖² / sₖ²) at each pixel, with learned centres, widths and weights.

    Broomhead and Lowe, "Multivariable Functional Interpolation and Adaptive Networks".
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.centres = nn.Parameter(0.5 * torch.randn(2 * width, width))
        self.log_widths = nn.Parameter(torch.zeros(2 * width))
        self.weights = nn.Linear(2 * width, width)
        self.weights.weight.data *= 4

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)
        squares = F.linear(x, -2 * self.centres, self.centres.square().sum(1))
        squares = squares + x.square().sum(3, keepdim=True)
        scales = x.shape[3] * (2 * self.log_widths).exp()
        return self.weights(torch.exp(-squares / scales)).permute(0, 3, 1, 2)
