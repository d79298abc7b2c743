"""Kernels beyond the dot product: Gaussians of features or patches, and CoordConv."""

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
        squares = F.linear(x, -2 * self.centres, self.centres.square().sum(1))
        squares = squares + x.square().sum(3, keepdim=True)
        scales = x.shape[3] * (2 * self.log_widths).exp()
        return self.weights(torch.exp(-squares / scales)).permute(0, 3, 1, 2)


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
