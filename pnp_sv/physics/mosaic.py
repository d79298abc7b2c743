"""A colour camera's raw frame: a blurred colour image, of which each pixel records one colour."""

from math import isqrt
from operator import attrgetter
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.lineage import LinearPhysics, ZeroNoise
from pnp_sv.physics.operator import BlurOperator


class Mosaic(LinearPhysics):
    """y = Σ_c mask_c · (blur x)_c, from a ``(B, 3, H, W)`` scene to a ``(B, 1, H, W)`` frame.

    Args:
        physics: The blur, of one channel or of R, G and B.
        pattern: The square tile of filters, row by row from the frame's pixel [0, 0]: ``"RGGB"``,
            or 36 letters for X-Trans.
    """

    #: A measurement has one channel, which holds the light of three.
    channels, mixes_channels = 1, True

    def __init__(self, physics: BlurOperator, pattern: str) -> None:
        # deepinv's defaults are lambdas, which could not be sent to another process.
        super().__init__(A=None, noise_model=ZeroNoise(), sensor_model=nn.Identity())
        self.noise_model.noise_model = nn.Identity()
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
        #: The ``(3, n, n)`` pixels of each colour in one tile.
        self.tile, self.pattern = tile_of(pattern), pattern.upper()
        if not tiled(self.tile, tuple(np.minimum(self.shape, len(pattern)))).any((1, 2)).all():
            raise ValueError(f"a frame of shape {self.shape} lacks a colour of {pattern}")

    shape = property(attrgetter("blur.shape"))
    psf_shape = property(attrgetter("blur.psf_shape"))
    boundary = property(attrgetter("blur.boundary"))
    offset = property(attrgetter("blur.offset"))
    footprint = property(attrgetter("blur.footprint"))

    @property
    def croppable(self) -> bool:
        """A block can wrap round a circular frame only if the pattern does so too."""
        broken = self.boundary == "circular" and np.mod(self.shape, self.tile.shape[1:]).any()
        return self.blur.croppable and not broken

    def A(self, x: Tensor, **kwargs: Any) -> Tensor:
        """Blur an RGB frame, and keep each pixel's own colour. Keywords are for the blur."""
        return (self._mask(x, 3) * self.blur.A(x, **kwargs)).sum(1, keepdim=True)

    def A_adjoint(self, y: Tensor, **kwargs: Any) -> Tensor:
        """The exact transpose of `A`."""
        return self.blur.A_adjoint(self._mask(y, 1) * y, **kwargs)

    def update_parameters(self, **kwargs: Any) -> None:
        self.blur.update_parameters(**kwargs)

    def over(self, part: BlurOperator, offset: tuple[int, int]) -> Self:
        """The same filters on a blur whose first pixel is at ``offset``, as (row, col), of ours."""
        letters = np.reshape(list(self.pattern), self.tile.shape[1:])
        return type(self)(part, "".join(np.roll(letters, np.negative(offset), (0, 1)).flat))

    def cropped(self, offset: tuple[int, int], shape: Shape) -> Self:
        """The operator of the part of the sensor whose first pixel is ``offset``."""
        return self.over(self.blur.cropped(offset, shape), offset)

    def extra_repr(self) -> str:
        return f"pattern={self.pattern!r}"

    def _mask(self, image: Tensor, channels: int) -> Tensor:
        if not isinstance(image, Tensor) or image.shape[1:] != (channels, *self.shape):
            raise ValueError(
                f"got {type(image).__name__} of shape {tuple(np.shape(image))}; give a tensor of "
                f"shape (B, {channels}, {self.shape[0]}, {self.shape[1]})"
            )
        return torch.from_numpy(tiled(self.tile, self.shape)).to(image.device)


def tile_of(pattern: str) -> np.ndarray:
    """The ``(3, n, n)`` masks of R, G and B in a ``pattern`` of n² letters."""
    letters = list(pattern.upper()) if isinstance(pattern, str) else []
    if set(letters) != set("RGB") or (side := isqrt(len(letters))) ** 2 != len(letters):
        raise ValueError(
            f"got the pattern {pattern!r}; give a square tile of R, G and B, row by row, such as "
            "RGGB"
        )
    return np.equal.outer(list("RGB"), letters).reshape(3, side, side)


def tiled(tile: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A ``(C, *sides)`` tile, repeated over a frame of ``shape``."""
    widths = [(0, max(n - side, 0)) for n, side in zip(shape, tile.shape[1:], strict=True)]
    return np.pad(tile, [(0, 0), *widths], "wrap")[:, *map(slice, shape)]
