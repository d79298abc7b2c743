"""The blur as an image of one PSF, or of a stack of them."""

import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pnp_sv.io import Image, Metadata
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.checks import format_shape
from pnp_sv.pipeline import focus
from pnp_sv.pipeline.channels import channel_count
from pnp_sv.pipeline.psf_stack import PSFStack
from pnp_sv.pipeline.routes.base import may_be_deep
from pnp_sv.pipeline.routes.measured import FileRoute, opposite, turned

logger = logging.getLogger("pnp_sv")

# The volume in which a 3-D PSF is shown is this deep, and any frame this wide, if nothing says.
_SOME_FRAME = 64, 512, 512


@dataclass(kw_only=True)
class PSFRoute(FileRoute):
    """See `OperatorSource` for the settings."""

    positions: Path | None = None
    grid: Shape | None = None
    psf_axes: str | None = None
    normalize: bool = True
    psf_background: float | None = None
    centre_psf: bool = False

    def __post_init__(self) -> None:
        self.stack = PSFStack.read(self.path, self.positions, self.grid, self.psf_axes)

    def unbinned(self, image: Image) -> tuple[BlurOperator, Image]:
        stack = self.stack.interpreted(channel_count(image), may_be_deep(image) or self.planes)
        if stack.image.depth and not (self.planes or image.depth_axis or image.rows == "Z"):
            raise self._too_deep(stack, image)
        view = self.volumes(image) if stack.image.depth else image
        return self._over(stack, view, channel_count(image)), view

    def standalone(self, shape: Any, guess: bool) -> BlurOperator:
        if shape is None and not guess:
            raise ValueError(f"{self.path} does not say how large the frame is; give --shape HxW")
        own = self.stack.image
        stack = self.stack.interpreted(own.colours, guess and (shape is None or len(shape) == 3))
        space, places = stack.image.depth + "YX", stack.places
        usual = _SOME_FRAME[-len(space) :]
        if places is not None:
            usual = tuple(int(end) + 1 for end in places.max(0) + places.min(0).clip(0))
        if guess and shape is not None:
            shape = (usual[0], *shape)[-len(space) :]
        channels = max(own.colours, own.size("C")) if stack.image.depth else own.colours
        shape = usual if shape is None else tuple(shape)
        blank = np.broadcast_to(0, (channels, *shape))
        axes = "C" + "ZYX"[-len(shape) :]
        image = Image(blank, axes, Metadata(z_step=own.metadata.z_step), depth=axes[1:-2])
        if len(shape) != len(space):
            raise self._too_deep(stack, image)
        return self.binned(self._over(stack, image, channels), shape)

    def note_planes(self, image: Image) -> None:
        several = len(self.stack.image.planes) > 3 or self.stack.may_be_mislabelled
        if image.depth_axis and several and not self.stack.count:
            message = "took %s as 2-D PSFs, and the image plane by plane; if it is 3-D, give %s"
            logger.warning(message, self.path, "--psf-axes, such as ZYX")
        else:
            super().note_planes(image)

    def _too_deep(self, stack: PSFStack, image: Image) -> ValueError:
        if stack.count:
            return self.not_a_volume(image)
        side = math.isqrt(count := stack.image.size("Z"))
        example = f"{side}x{side}" if side**2 == count else "RxC"
        way = f"--grid {example} or --positions for PSFs from across the field"
        return self.not_a_volume(image, f"declares {count} planes along Z", way)

    def _over(self, stack: PSFStack, image: Image, channels: int) -> BlurOperator:
        """The operator of the sensor's pixels under the image."""
        shape, axes = self.sensor(image.shape), len(image.shape)
        psfs = stack.for_image(image, channels, self.binning, self.psf_background)
        nodes = psfs.reshape(-1, *psfs.shape[-axes - 1 :])
        places = None if stack.places is None else self._placed(stack, stack.places, image)
        if self.offset and places is None and max(psfs.shape[:axes][-len(self.offset) :]) > 1:
            raise ValueError("a crop needs a saved operator or PSF positions on the sensor")
        voxel = self.voxel(image, stack.image.voxel_size) if image.depth else None
        if self.centre_psf:
            nodes = focus.centred(nodes)
            psfs = nodes.reshape(*psfs.shape[:-axes], *nodes.shape[2:])
        physics = ShiftVaryingBlur(
            psfs, shape, positions=places, normalize=self.normalize, voxel_size=voxel, pedestal=0
        )
        if image.depth and not self.planes and focus.core(nodes).any(1).all():
            logger.warning(
                "the PSF's core lies %d planes, %d rows and %d columns off its centre, which "
                "shifts the result; --centre-psf moves it there",
                *focus.off_centre(nodes),
            )
        if not image.depth:
            return physics
        stated = stack.image.metadata
        return self.along_depth(physics, image, stated.z_step, stated.z_direction)

    def _placed(self, stack: PSFStack, places: np.ndarray, image: Image) -> np.ndarray:
        """The stack's ``places``, counted from the image's first pixel."""
        shape = self.sensor(image.shape)
        if not stack.table and opposite(stack.image.metadata.row_order, image):
            if self.offset:
                raise ValueError(
                    f"the rows of {self.path} run the other way; a crop needs --positions"
                )
            places = turned(places, shape)
        if self.offset:
            return places - self.corner(len(shape))
        # Only across the field: a stack may well be shallower than the depths that were measured.
        if len(places) > 1 and (abs(places[:, -2:] / shape[-2:] - 0.5) > 0.75).any():
            raise ValueError(
                f"{stack.table or self.path} reaches x = {places[:, -1].max():g}, y = "
                f"{places[:, -2].max():g}, far outside the {format_shape(image.shape[-2:])} image; "
                "give positions in its pixels, or --offset for a crop of the sensor, or --binning"
            )
        return places
