"""A colour camera's raw frame: a blurred colour image, of which each pixel records one colour."""

from math import isqrt
from operator import attrgetter
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.linear import LinearOperator
from pnp_sv.physics.operator import BlurOperator


class Mosaic(LinearOperator):
    """y = Σ_c mask_c · (blur x)_c, from a ``(B, 3, H, W)`` scene to a ``(B, 1, H, W)`` frame.

    Args:
        physics: The blur, of one channel or of R, G and B.
        pattern: The square tile of filters, row by row from the frame's pixel [0, 0]: ``"RGGB"``,
            or 36 letters for X-Trans.
    """

    #: A measurement has one channel, which holds the light of three.
    channels = 1
    mixes_channels = True

    def __init__(self, physics: BlurOperator, pattern: str) -> None:
        super().__init__()
        if not isinstance(physics, BlurOperator):
            raise ValueError(
                f"got {type(physics).__name__} for a mosaic's blur; give one of our operators, "
                "such as ShiftVaryingBlur(psfs, shape=(H, W))"
            )
        if len(physics.shape) != 2:
            raise ValueError("got a 3-D blur for a mosaic; give one for (H, W) frames")
        if physics.channels not in (1, 3):
            raise ValueError(f"got a blur of {physics.channels} channels; a mosaic needs 1 or 3")
        self.blur = physics
        #: The ``(3, n, n)`` masks of the pixels of each colour in one tile.
        self.tile = pattern_masks(pattern)
        self.pattern = pattern.upper()
        height, width = self.shape
        if not self.tile[:, :height, :width].any((1, 2)).all():
            raise ValueError(f"a frame of shape {self.shape} lacks a colour of {pattern}")

    shape = property(attrgetter("blur.shape"))
    psf_shape = property(attrgetter("blur.psf_shape"))
    voxel_size = property(attrgetter("blur.voxel_size"))
    boundary = property(attrgetter("blur.boundary"))
    offset = property(attrgetter("blur.offset"))
    footprint = property(attrgetter("blur.footprint"))

    @property
    def croppable(self) -> bool:
        """Whether the frame can be solved in blocks. A circular one must hold whole tiles."""
        has_partial_tiles = np.mod(self.shape, self.tile.shape[1:]).any()
        return self.blur.croppable and not (self.boundary == "circular" and has_partial_tiles)

    def A(self, x: Tensor, **kwargs: Any) -> Tensor:
        """Blur an RGB frame, and keep each pixel's own colour. Keywords are for the blur."""
        self._check_shape(x, channels=3)
        return (self._masks(x.device) * self.blur.A(x, **kwargs)).sum(1, keepdim=True)

    def A_adjoint(self, y: Tensor, **kwargs: Any) -> Tensor:
        """The exact transpose of `A`."""
        self._check_shape(y, channels=1)
        return self.blur.A_adjoint(self._masks(y.device) * y, **kwargs)

    def channel(self, index: int) -> Self:
        """The operator of the measurement's only channel, which is the mosaic itself."""
        return self

    def over(self, part: BlurOperator, offset: tuple[int, int]) -> Self:
        """A mosaic of these filters on a blur whose first pixel is our (row, col) ``offset``."""
        letters = np.reshape(list(self.pattern), self.tile.shape[1:])
        shifted = np.roll(letters, np.negative(offset), (0, 1))
        return type(self)(part, "".join(shifted.flat))

    def cropped(self, offset: tuple[int, int], shape: Shape) -> Self:
        """The operator of the part of the sensor whose first pixel is ``offset``."""
        return self.over(self.blur.cropped(offset, shape), offset)

    def extra_repr(self) -> str:
        return f"pattern={self.pattern!r}"

    def _masks(self, device: torch.device) -> Tensor:
        return torch.from_numpy(repeat_tile(self.tile, self.shape)).to(device)

    def _check_shape(self, image: Tensor, *, channels: int) -> None:
        if not isinstance(image, Tensor) or image.shape[1:] != (channels, *self.shape):
            raise ValueError(
                f"got {type(image).__name__} of shape {tuple(np.shape(image))}; give a tensor of "
                f"shape (B, {channels}, {self.shape[0]}, {self.shape[1]})"
            )


def pattern_masks(pattern: str) -> np.ndarray:
    """The ``(3, n, n)`` masks of R, G and B in a ``pattern`` of n² letters."""
    letters = list(pattern.upper()) if isinstance(pattern, str) else []
    side = isqrt(len(letters))
    if set(letters) != set("RGB") or side**2 != len(letters):
        raise ValueError(
            f"got the pattern {pattern!r}; give a square tile of R, G and B, row by row, such as "
            "RGGB"
        )
    return np.equal.outer(list("RGB"), letters).reshape(3, side, side)


def repeat_tile(tile: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Repeat a ``(C, *sides)`` tile to fill ``(C, *shape)``."""
    widths = [(0, max(n - side, 0)) for n, side in zip(shape, tile.shape[1:], strict=True)]
    return np.pad(tile, [(0, 0), *widths], "wrap")[:, *map(slice, shape)]
