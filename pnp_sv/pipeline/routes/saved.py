"""The blur as a saved operator."""

from pathlib import Path

import numpy as np

from pnp_sv.base.notes import note
from pnp_sv.io import Image
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur, load_operator
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.checks import check_crop
from pnp_sv.pipeline.psf_stack import GridSpacing, match_spacing
from pnp_sv.pipeline.routes.file import (
    FileRoute,
    flipped_positions,
    known_to_differ,
    require_psf_field,
    without_optics,
)
from pnp_sv.pipeline.settings import BlurSettings


class SavedRoute(FileRoute):
    """Adapts a saved operator to an image's orientation, its crop and, in 3-D, its voxels."""

    def __init__(self, settings: BlurSettings, path: Path) -> None:
        super().__init__(settings, path)
        self.saved = load_operator(path)

    def unbinned_operator(self, image: Image) -> tuple[BlurOperator, Image]:
        physics = self._in_row_order(image)
        if len(physics.shape) == 3:
            volumes = self.volume_view(image)
            return self._fitted_to_volume(physics, volumes), volumes
        if self.settings.offset:
            full_frame = require_psf_field(physics, "be cropped or binned")
            physics = full_frame.cropped(self.crop_corner(2), self.unbinned_shape(image.shape))
        return physics, image

    def standalone(self, shape: Shape | None, guess: bool) -> BlurOperator:
        return self.saved

    def _in_row_order(self, image: Image) -> BlurOperator:
        """The saved operator, flipped if it was measured in frames whose rows run the other way."""
        saved = self.saved
        saved_order = saved.report.get("row_order")
        if not known_to_differ(saved_order, image.metadata.row_order):
            return saved
        # Flipping a PSF of even height would move its centre.
        if not isinstance(saved, ShiftVaryingBlur) or saved.psf_shape[-2] % 2 == 0:
            raise ValueError(f"{self.path} is for frames whose rows run {saved_order}")
        note("turned the operator over: its rows run the other way than the image's")
        arguments = saved.arguments()
        flipped = {
            "psfs": arguments["psfs"].flip(-2),
            "positions": flipped_positions(saved.positions, saved.shape),
            "report": without_optics(saved.report, "lens")
            | {"row_order": image.metadata.row_order},
        }
        return saved.rebuild(arguments | flipped)

    def _fitted_to_volume(self, saved: BlurOperator, image: Image) -> BlurOperator:
        """A 3-D operator, moved to the image's planes. Depths count from each stack's first plane.

        An operator whose PSF does not vary across the field fits any width and height too.
        """
        if not isinstance(saved, ShiftVaryingBlur):
            return saved
        offset, meta = self.settings.offset, image.metadata
        saved_voxel = saved.voxel_size
        saved_step = saved_voxel[0] if saved_voxel else None
        saved = self.aligned_in_depth(saved, image, saved_step, saved.report.get("z_direction"))
        arguments = saved.arguments()

        corner = self.crop_corner(3)
        positions = saved.positions - corner
        shape = self.unbinned_shape(image.shape)
        varies_across_field = len(np.unique(positions[:, 1:], axis=0)) > 1
        if varies_across_field and offset:
            check_crop(corner[1:], shape[1:], saved.shape[1:])
        elif varies_across_field:
            shape = shape[0], *saved.shape[1:]

        if saved_voxel:
            arguments["psfs"] = match_spacing(
                arguments["psfs"].numpy(),
                GridSpacing(saved_voxel[0], saved_voxel[1:]),
                GridSpacing(meta.z_step, meta.pixel_size),
                self.settings.binning,
            )
            positions[:, 0] *= saved_voxel[0] / (meta.z_step or saved_voxel[0])
        if offset or shape != saved.shape:
            arguments["place"] = None
        if offset:
            arguments["boundary"] = "open"

        voxel_size = self.unbinned_voxel_size(image, saved_voxel)
        other_voxels = saved_voxel and voxel_size and not np.allclose(voxel_size, saved_voxel)
        if corner[0] or other_voxels:
            arguments["report"] = without_optics(saved.report, "microscope")
        geometry = {"shape": shape, "positions": positions, "voxel_size": voxel_size}
        return saved.rebuild(arguments | geometry)
