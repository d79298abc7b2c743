"""Convolutions whose taps are weighted by a density, mixed for each image, or moved."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_KERNELS = 4


class DensityConv(nn.Conv2d):
    """Convolves with Φ ⊙ w, where Φ = α αᵀ and α = (rim, 1, rim).

    Cammarasana and Patanè, "Optimal Weighted Convolution for Classification and Denoising".
    Gradient descent does not move ``rim``: `pnp_sv.training.denoiser` searches for it.
    """

    rim: Tensor

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1)
        self.register_buffer("rim", torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        alpha = torch.cat([self.rim, torch.ones_like(self.rim), self.rim])
        return F.conv2d(x, self.weight * torch.outer(alpha, alpha), self.bias, padding=1)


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
            torch.einsum("bk,k...->b...", shares, bank.unflatten(0, (_KERNELS, -1)))
            for bank in self.kernels.parameters()
        )
        images = zip(x.split(1), kernels, biases, strict=True)
        return torch.cat([F.conv2d(*arguments, padding=1) for arguments in images])


class DeformableConv(nn.Module):
    """Taps move with the content, from zero (Dai et al., "Deformable Convolutional Networks")."""

    def __init__(self, width: int) -> None:
        from torchvision.ops import DeformConv2d  # It takes a second to import.

        super().__init__()
        self.convolve = DeformConv2d(width, width, 3, padding=1)
        self.offsets = nn.Conv2d(width, 2 * 9, 3, padding=1)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        offsets, weight = self.offsets(x), self.convolve.weight
        with torch.autocast(x.device.type, enabled=False):  # It has no bfloat16 kernel.
            return self.convolve(x.to(weight), offsets.to(weight))
