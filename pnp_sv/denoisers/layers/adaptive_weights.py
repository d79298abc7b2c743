"""Convolutions whose taps are weighted by a density, mixed for each image, or moved."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# A dynamic convolution mixes this many kernels.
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
    """Convolves with Σₖ πₖ wₖ, where the weights π come from the image's pooled features.

    Chen et al., "Dynamic Convolution: Attention over Convolution Kernels".
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.kernels = nn.Conv2d(width, _KERNELS * width, 3)
        self.shares = nn.Sequential(
            nn.Linear(width, width // 4), nn.GELU(), nn.Linear(width // 4, _KERNELS), nn.Softmax(1)
        )

    def forward(self, x: Tensor) -> Tensor:
        mixture = self.shares(x.mean((2, 3)))

        def mix(parameter: Tensor) -> Tensor:
            return torch.einsum("bk,k...->b...", mixture, parameter.unflatten(0, (_KERNELS, -1)))

        kernels, biases = map(mix, self.kernels.parameters())
        outputs = [
            F.conv2d(image, kernel, bias, padding=1)
            for image, kernel, bias in zip(x.split(1), kernels, biases, strict=True)
        ]
        return torch.cat(outputs)


class DeformableConv(nn.Module):
    """A convolution whose taps move by offsets that depend on the image, and start at zero.

    Dai et al., "Deformable Convolutional Networks".
    """

    def __init__(self, width: int) -> None:
        from torchvision.ops import DeformConv2d  # torchvision takes a second to import.

        super().__init__()
        self.convolve = DeformConv2d(width, width, 3, padding=1)
        self.offsets = nn.Conv2d(width, 2 * 9, 3, padding=1)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        offsets = self.offsets(x)
        weight = self.convolve.weight
        with torch.autocast(x.device.type, enabled=False):  # torchvision has no bfloat16 kernel.
            return self.convolve(x.to(weight), offsets.to(weight))
