"""From the files that describe a blur to the operator for one image."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pnp_sv.io import Image
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur, load_physics
from pnp_sv.pipeline.psf_stack import PSFStack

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
            self.stack = PSFStack.read(self.psf, self.positions, self.grid)
            if self.offset and self.stack.places is None and self.stack.count > 1:
                raise ValueError("a crop needs a saved operator or PSF positions on the sensor")
        elif self.positions or self.grid or self.psf_background or not self.normalize:
            raise ValueError(
                f"{self.psf} is a saved operator; options for a PSF stack do not apply"
            )
        else:
            self.saved = load_physics(self.psf)

    def operator(self, image: Image) -> BlurOperator:
        meta = image.metadata
        channels = 3 if meta.mosaic else max(image.size("C"), image.colours)
        key = image.shape, channels, image.spacing, meta.sky_scale, meta.row_order
        if self._latest is None or self._latest[0] != key:
            saved = self.saved
            whole = (
                self._from_stack(image, channels) if saved is None else self._upright(saved, image)
            )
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
            places = self.stack.places
            ends = (511, 511) if places is None else places.max(0) + places.min(0).clip(0)
            shape = int(ends[0]) + 1, int(ends[1]) + 1
        return self.operator(Image(np.broadcast_to(0, (self.stack.image.colours, *shape)), "SYX"))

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
        stack, shape = self.stack, self._sensor(image.shape)
        psfs, places = (
            stack.for_image(image, channels, self.binning, self.psf_background),
            stack.places,
        )
        if (
            places is not None
            and not stack.table
            and _opposite(stack.image.metadata.row_order, image)
        ):
            if self.offset:
                raise ValueError(
                    f"the rows of {self.psf} run the other way; a crop needs --positions"
                )
            places = _turned(places, shape)
        if places is not None and self.offset:
            places = places - self.offset
        elif places is not None and len(places) > 1 and (abs(places / shape - 0.5) > 0.75).any():
            raise ValueError(
                f"{stack.table or self.psf} reaches x = {places[:, 1].max():g}, y = "
                f"{places[:, 0].max():g}, far outside the {image.shape[0]}×{image.shape[1]} image; "
                "give positions in its pixels, or --offset for a crop of the sensor, or --binning"
            )
        return ShiftVaryingBlur(psfs, shape, positions=places, normalize=self.normalize)

    def _upright(self, saved: BlurOperator, image: Image) -> BlurOperator:
        """An operator has the row order of the frames that it was measured in."""
        if not _opposite(saved.report.get("row_order"), image):
            return saved
        if not isinstance(saved, ShiftVaryingBlur) or saved.psf_shape[0] % 2 == 0:
            raise ValueError(f"{self.psf} is for frames whose rows run {saved.report['row_order']}")
        logger.warning("turned the operator over: its rows run the other way than the image's")
        arguments, places = saved.arguments(), _turned(saved.positions, saved.shape)
        return saved.rebuild(arguments | {"psfs": arguments["psfs"].flip(-2), "positions": places})


def _opposite(order: str | None, image: Image) -> bool:
    return len({order, image.metadata.row_order} - {None}) == 2


def _turned(places: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return places * (-1, 1) + (shape[0] - 1, 0)
