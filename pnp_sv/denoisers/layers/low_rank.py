"""A convolution whose kernel is a product of two thin ones."""

from torch import nn


class LowRankConv(nn.Sequential):
    """W = W₁ W₂: a 3×1 convolution into half the channels, and a 1×3 one out of them.

    Jaderberg, Vedaldi and Zisserman, "Speeding up Convolutional Neural Networks with Low Rank
    Expansions".
    """

    def __init__(self, width: int) -> None:
        super().__init__(
            nn.Conv2d(width, width // 2, (3, 1), padding=(1, 0), bias=False),
            nn.Conv2d(width // 2, width, (1, 3), padding=(0, 1)),
        )
