"""Adaptive weights: taps that move with the content."""

from torch import Tensor, nn
from torchvision.ops import DeformConv2d


class DeformableConv(nn.Module):
    """Dai et al., "Deformable Convolutional Networks". The offsets start at zero."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.convolve = DeformConv2d(width, width, 3, padding=1)
        self.offsets = nn.Conv2d(width, 2 * 9, 3, padding=1)
        for parameter in self.offsets.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return self.convolve(x, self.offsets(x))
