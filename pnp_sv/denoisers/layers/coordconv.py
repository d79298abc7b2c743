"""Kernels: a convolution that knows where it is."""

import torch
from torch import Tensor, nn


class CoordConv(nn.Conv2d):
    """Two more input channels hold the row and the column, from −1 to 1.

    Liu et al., "An Intriguing Failing of Convolutional Neural Networks and the CoordConv Solution".
    """

    def __init__(self, width: int) -> None:
        super().__init__(width + 2, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        axes = [torch.linspace(-1, 1, n).to(x) for n in x.shape[2:]]
        places = torch.stack(torch.meshgrid(axes, indexing="ij")).expand(len(x), -1, -1, -1)
        return super().forward(torch.cat([x, places], 1))
