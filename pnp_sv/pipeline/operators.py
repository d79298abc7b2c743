"""From the files that describe a blur to the operator for one image."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pnp_sv.io import Image, read_image, read_positions
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur, load_physics
from pnp_sv.physics.resampling import resample_psfs

logger = logging.getLogger("pnp_sv")


@dataclass(kw_only=True)
class OperatorSource:
    """A saved operator, or an image of one PSF or a stack of them. It is read once.

    Attributes:
        positions: A table with the place of each PSF of a stack.
        grid: The rows and columns of a stack without positions, if they are not equal.
        boundary: By default the saved one, or ``"open"``.
        offset: Where on the sensor a cropped image begins, as (row, col) in unbinned pixels.
        binning: How many sensor pixels each way make one pixel of the image.
        psf_background: A level to take off the PSFs, whose values then stop at zero.
    """

    psf: Path
    positions: Path | None = None
    grid: tuple[int, int] | None = None
    boundary: str | None = None
    normalize: bool = True
    offset: tuple[int, int] | None = None
    binning: int = 1
    psf_background: float = 0.0

    def __post_init__(self) -> None:
        self._latest: tuple[Any, BlurOperator] | None = None
        self.saved: BlurOperator | None = None
        if self.psf.suffix.lower() != ".safetensors":
            self.stack = read_image(self.psf)
            self.places = None if self.positions is None else read_positions(self.positions)
            if self.grid and self.positions:
                raise ValueError("got both a grid and positions; give one of them")
            if self.offset and self.places is None and self.stack.planes.shape[0] > 1:
                raise ValueError("a crop needs a saved operator or PSF positions on the sensor")
        elif self.positions or self.grid or self.psf_background or not self.normalize:
            raise ValueError(
                f"{self.psf} is a saved operator; options for a PSF stack do not apply"
            )
        else:
            self.saved = load_physics(self.psf)

    def operator(self, image: Image) -> BlurOperator:
        meta = image.metadata
        channels = max(image.size("C"), image.colours)
        key = image.shape, channels, meta.pixel_size, meta.unit
        if self._latest is None or self._latest[0] != key:
            whole = self._from_stack(image, channels) if self.saved is None else self.saved
            physics = self._fitted(whole, image.shape)
            if physics.channels not in (1, channels):
                raise ValueError(
                    f"the image has {channels} channels and {self.psf} has {physics.channels}"
                )
            self._latest = key, physics
        return self._latest[1]

    def standalone(self, shape: Any = None, *, guess: bool = True) -> BlurOperator:
        """The operator with no image to fit. To ``guess`` a frame, positions lie evenly in it."""
        if self.saved is not None:
            return self._fitted(self.saved, self.saved.shape)
        if shape is None and not guess:
            raise ValueError(f"{self.psf} does not say how large the frame is; give --shape HxW")
        if shape is None:
            places = self.places
            ends = (511, 511) if places is None else places.max(0) + places.min(0).clip(0)
            shape = int(ends[0]) + 1, int(ends[1]) + 1
        return self.operator(Image(np.broadcast_to(0, (self.stack.colours, *shape)), "SYX"))

    def _sensor(self, shape: tuple[int, int]) -> tuple[int, int]:
        return shape[0] * self.binning, shape[1] * self.binning

    def _fitted(self, physics: BlurOperator, shape: tuple[int, int]) -> BlurOperator:
        size = physics.shape
        if self.offset or self.binning != 1:
            if not isinstance(physics, ShiftVaryingBlur):
                raise ValueError(f"a {type(physics).__name__} cannot be cropped or binned")
            if self.offset and self.saved is not None:
                physics = physics.cropped(self.offset, self._sensor(shape))
            physics = physics.binned(self.binning)
        if physics.shape != shape:
            raise ValueError(
                f"the image is {shape[0]}×{shape[1]}, but {self.psf} is for {size[0]}×{size[1]}; "
                "for a crop of the sensor give --offset, and for a binned frame --binning"
            )
        if self.boundary not in (None, physics.boundary):
            physics = physics.rebuild(physics.arguments() | {"boundary": self.boundary})
        return physics

    def _from_stack(self, image: Image, channels: int) -> BlurOperator:
        psfs = self._arranged(channels).astype(float)
        if self.psf_background:
            psfs = np.maximum(psfs - self.psf_background, 0)
        own, wanted = self.stack.metadata, image.metadata
        convertible = own.unit == wanted.unit and np.isfinite(psfs).all()
        if own.pixel_size and wanted.pixel_size and convertible:
            down, across = np.divide(wanted.pixel_size, own.pixel_size) / self.binning
            if max(abs(down - 1), abs(across - 1)) > 0.005:
                psfs = resample_psfs(psfs, (down, across))
                message = "resampled the PSF from pixels of %.4g %s to the image's %.4g"
                logger.warning(message, own.pixel_size[1], own.unit, wanted.pixel_size[1])

        shape, places = self._sensor(image.shape), self.places
        if places is None:
            psfs = psfs.reshape(*self._grid(len(psfs)), *psfs.shape[1:])
        elif len(places) != len(psfs):
            raise ValueError(
                f"{self.psf} has {len(psfs)} PSFs, but {self.positions} has {len(places)} positions"
            )
        elif self.offset:
            places = places - self.offset
        elif (abs(places / shape - 0.5) > 0.75).any():
            raise ValueError(
                f"{self.positions} reaches x = {places[:, 1].max():g}, y = {places[:, 0].max():g}, "
                f"far outside the {image.shape[0]}×{image.shape[1]} image; give positions in its "
                "pixels, or --offset for a crop of the sensor, or --binning"
            )
        return ShiftVaryingBlur(psfs, shape, positions=places, normalize=self.normalize)

    def _arranged(self, channels: int) -> np.ndarray:
        """The PSFs as ``(n, C, h, w)``."""
        stack, placed = self.stack, self.grid or self.positions
        if stack.axes == "SYX" and (placed or stack.size("S") != channels):
            return stack.data[:, None]  # Some writers label any three or four planes as colour.
        one_for_each_place = self.places is not None and len(self.places) == len(stack.data)
        if stack.axes == "QQQYX" or (stack.axes == "QQYX" and one_for_each_place):
            return stack.data.reshape(-1, *stack.data.shape[-3:])
        if stack.colours == 3:
            psfs = stack.planes.reshape(-1, 3, *stack.shape)
            return psfs if channels == 3 else psfs.mean(1, keepdims=True)
        # Others label a plain stack as channels, so that counts only where the image agrees.
        alone = stack.stack_axes == "C" and (placed or stack.size("C") != channels)
        own = 1 if alone else stack.size("C")
        return stack.arranged("QTZCSYX").planes.reshape(-1, own, *stack.shape)

    def _grid(self, count: int) -> tuple[int, int]:
        side = math.isqrt(count)
        bare_grid = self.stack.axes in ("QQYX", "QQQYX")
        rows, cols = self.grid or (self.stack.data.shape[:2] if bare_grid else (side, side))
        if rows * cols != count:
            square = "a square grid; give --grid RxC or --positions"
            wanted = f"a {rows}×{cols} grid" if self.grid else square
            raise ValueError(f"{self.psf} has {count} PSFs, which do not fill {wanted}")
        return rows, cols
