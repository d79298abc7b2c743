"""Kernels: a Gaussian kernel in the place of the dot product."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.denoisers.layers.channel_attention import Pointwise


class KernelConv(nn.Module):
    """k(p, w) = ‖p‖ exp(α (cos(p, w) − 1)) between each 3×3 patch p and each filter w.

    Mairal, "End-to-End Kernel Learning with Supervised Convolutional Kernel Networks". A learned
    mixing stands for the paper's whitening by the filters' own Gram matrix.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.filters = nn.Parameter(torch.randn(width, width, 3, 3) / (27 * width) ** 0.5)
        self.sharpness = nn.Parameter(torch.ones(width, 1, 1))
        self.mix = Pointwise(width, width)
        # All kernels share a large common part, which the mixing starts by ignoring.
        self.mix.weight.data -= self.mix.weight.data.mean(1, keepdim=True)

    def similarities(self, x: Tensor) -> Tensor:
        energy = F.avg_pool2d(F.pad(x.square().sum(1, keepdim=True), (1,) * 4), 3, 1) * 9
        lengths = (energy + 1e-8).sqrt()
        units = F.normalize(self.filters.flatten(1)).reshape(self.filters.shape)
        cosines = F.conv2d(x, units, padding=1) / lengths
        return lengths * torch.exp(self.sharpness.abs() * (cosines - 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(self.similarities(x))
