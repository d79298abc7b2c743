"""The blur as an image of one PSF, or of a stack of them."""

import math
from pathlib import Path

import numpy as np

from pnp_sv.base.notes import note
from pnp_sv.io import Image, Metadata
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.checks import format_shape
from pnp_sv.pipeline import focus
from pnp_sv.pipeline.channels import channel_count
from pnp_sv.pipeline.psf_stack import PSFStack
from pnp_sv.pipeline.routes.base import may_be_volume
from pnp_sv.pipeline.routes.file import FileRoute, flipped_positions, known_to_differ
from pnp_sv.pipeline.settings import BlurSettings

# An arbitrary (depth, height, width), in which PSFs are shown if nothing gives their frame.
_DEFAULT_SHAPE = 64, 512, 512
# A position more than this fraction of the frame outside it is taken for a mistake. A heuristic.
_MAX_OVERHANG = 0.25


class PSFRoute(FileRoute):
    """Builds a `ShiftVaryingBlur` from the PSFs in an image file."""

    def __init__(self, settings: BlurSettings, path: Path) -> None:
        super().__init__(settings, path)
        self.stack = PSFStack.read(path, settings.positions, settings.grid, settings.psf_axes)

    def unbinned_operator(self, image: Image) -> tuple[BlurOperator, Image]:
        planes = self.settings.planes
        channels = channel_count(image)
        stack = self.stack.interpreted(channels, for_volume=may_be_volume(image) or planes)
        if stack.image.depth and not (planes or image.depth_axis or image.rows == "Z"):
            raise self._flat_image_error(stack, image)
        view = self.volume_view(image) if stack.image.depth else image
        return self._sensor_operator(stack, view, channels), view

    def standalone(self, shape: Shape | None, guess: bool) -> BlurOperator:
        if shape is None and not guess:
            raise ValueError(f"{self.path} does not say how large the frame is; give --shape HxW")
        file = self.stack.image
        for_volume = guess and (shape is None or len(shape) == 3)
        stack = self.stack.interpreted(file.colours, for_volume=for_volume)
        ndim = 3 if stack.image.depth else 2

        guessed = _DEFAULT_SHAPE[-ndim:]
        if stack.positions is not None:
            # The frame reaches as far beyond the last position as the first lies from its start.
            last_pixel = stack.positions.max(0) + stack.positions.min(0).clip(0)
            guessed = tuple(int(index) + 1 for index in last_pixel)
        if shape is None:
            shape = guessed
        elif guess:
            shape = (guessed[0], *shape)[-ndim:]  # This adds or drops a depth, to suit the PSFs.
        shape = tuple(shape)

        channels = max(file.colours, file.size("C")) if stack.image.depth else file.colours
        depth_axis = "Z" if len(shape) == 3 else ""
        blank = Image(
            np.broadcast_to(0, (channels, *shape)),
            f"C{depth_axis}YX",
            Metadata(z_step=file.metadata.z_step),
            depth=depth_axis,
        )
        if len(shape) != ndim:
            raise self._flat_image_error(stack, blank)
        return self.binned_operator(self._sensor_operator(stack, blank, channels), shape)

    def note_plane_by_plane(self, image: Image) -> None:
        # Up to three planes may be the colours of one 2-D PSF.
        could_be_3d = len(self.stack.image.planes) > 3 or self.stack.colours_may_be_planes
        if image.depth_axis and could_be_3d and not self.stack.expected_count:
            note(
                f"took {self.path} as 2-D PSFs, and the image plane by plane; if it is 3-D, give "
                "--psf-axes, such as ZYX"
            )
        else:
            super().note_plane_by_plane(image)

    def _flat_image_error(self, stack: PSFStack, image: Image) -> ValueError:
        """The error for 3-D PSFs and an image without depth. They may be mislabelled 2-D PSFs."""
        if stack.expected_count:
            return self.no_depth_error(image)
        count = stack.image.size("Z")
        side = math.isqrt(count)
        example = f"{side}x{side}" if side**2 == count else "RxC"
        remedy = f"--grid {example} or --positions for PSFs from across the field"
        return self.no_depth_error(image, f"declares {count} planes along Z", remedy)

    def _sensor_operator(self, stack: PSFStack, image: Image, channels: int) -> BlurOperator:
        """The operator of the sensor's unbinned pixels under the image."""
        settings = self.settings
        ndim = len(image.shape)
        psfs = stack.for_image(image, channels, settings.binning, settings.psf_background)
        positions = None
        if stack.positions is not None:
            positions = self._positions_in_image(stack, stack.positions, image)
        elif settings.offset:
            grid = psfs.shape[:ndim]
            if max(grid[-len(settings.offset) :]) > 1:
                raise ValueError("a crop needs a saved operator or PSF positions on the sensor")

        listed = psfs.reshape(-1, *psfs.shape[-ndim - 1 :])  # This is (n, C, *psf_shape).
        if settings.centre_psf:
            listed = focus.centre_psfs(listed)
            psfs = listed.reshape(*psfs.shape[:-ndim], *listed.shape[2:])
        voxel_size = None
        if image.depth:
            voxel_size = self.unbinned_voxel_size(image, stack.image.voxel_size)
        physics = ShiftVaryingBlur(
            psfs,
            self.unbinned_shape(image.shape),
            positions=positions,
            normalize=settings.normalize,
            voxel_size=voxel_size,
            pedestal=0,
        )
        if not image.depth:
            return physics

        if not settings.planes and focus.core_misses_centre(listed):
            planes, rows, columns = focus.core_shift(listed)
            note(
                f"the PSF's core lies {planes} planes, {rows} rows and {columns} columns off its "
                "centre, which shifts the result; --centre-psf moves it there"
            )
        stated = stack.image.metadata
        return self.aligned_in_depth(physics, image, stated.z_step, stated.z_direction)

    def _positions_in_image(
        self, stack: PSFStack, positions: np.ndarray, image: Image
    ) -> np.ndarray:
        """The stack's ``positions`` on the sensor, counted from the image's first pixel."""
        shape = self.unbinned_shape(image.shape)
        # A table follows the image's rows, but positions from a header follow those of their file.
        orders = stack.image.metadata.row_order, image.metadata.row_order
        if not stack.table and known_to_differ(*orders):
            if self.settings.offset:
                raise ValueError(
                    f"the rows of {self.path} run the other way; a crop needs --positions"
                )
            positions = flipped_positions(positions, shape)
        if self.settings.offset:
            return positions - self.crop_corner(len(shape))
        # Depths are not checked, since a stack may well be shallower than the one calibrated.
        from_middle = abs(positions[:, -2:] / shape[-2:] - 0.5)
        if len(positions) > 1 and (from_middle > 0.5 + _MAX_OVERHANG).any():
            y, x = positions[:, -2:].max(0)
            raise ValueError(
                f"{stack.table or self.path} reaches x = {x:g}, y = {y:g}, far outside the "
                f"{format_shape(image.shape[-2:])} image; give positions in its pixels, or "
                "--offset for a crop of the sensor, or --binning"
            )
        return positions
