"""What every way to apply a blur offers."""

from typing import Protocol

from torch import Tensor


class Engine(Protocol):
    """One blur, prepared for tensors of one dtype and device."""

    def forward(self, scene: Tensor, /) -> Tensor:
        """Blur a ``(B, C, *space)`` scene, margin included, to the frame."""

    def adjoint(self, frame: Tensor, /) -> Tensor:
        """The exact transpose of `forward`."""

    @property
    def cost(self) -> float:
        """An estimate of the time that `forward` takes for one channel of one image.

        The unit is the time that one term of a product convolution takes for one pixel.
        """
