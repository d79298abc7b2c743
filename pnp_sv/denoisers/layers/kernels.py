"""Layers with Gaussian kernels in place of dot products, and one that knows its position."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.denoisers.layers.channel_attention import Pointwise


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
        # Expanding ‖x − μ‖² into ‖μ‖² − 2 μ·x + ‖x‖² makes it one matrix product.
        squared_distances = F.linear(x, -2 * self.centres, self.centres.square().sum(1))
        squared_distances = squared_distances + x.square().sum(3, keepdim=True)
        squared_widths = x.shape[3] * (2 * self.log_widths).exp()
        return self.weights(torch.exp(-squared_distances / squared_widths)).permute(0, 3, 1, 2)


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
        """k(p, w) at each pixel, with one channel for each filter."""
        energy = F.avg_pool2d(F.pad(x.square().sum(1, keepdim=True), (1,) * 4), 3, 1) * 9
        patch_norms = (energy + 1e-8).sqrt()
        unit_filters = F.normalize(self.filters.flatten(1)).reshape(self.filters.shape)
        cosines = F.conv2d(x, unit_filters, padding=1) / patch_norms
        return patch_norms * torch.exp(self.sharpness.abs() * (cosines - 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(self.similarities(x))


class CoordConv(nn.Conv2d):
    """A convolution with two more input channels, which hold the row and the column in [−1, 1].

    Liu et al., "An Intriguing Failing of Convolutional Neural Networks and the CoordConv Solution".
    """

    def __init__(self, width: int) -> None:
        super().__init__(width + 2, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        axes = [torch.linspace(-1, 1, n).to(x) for n in x.shape[2:]]
        coordinates = torch.stack(torch.meshgrid(axes, indexing="ij"))
        return super().forward(torch.cat([x, coordinates.expand(len(x), -1, -1, -1)], 1))
