"""The blur as a saved operator."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from pnp_sv.io import Image
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur, load_physics
from pnp_sv.physics.checks import check_crop
from pnp_sv.pipeline.psf_stack import resampled
from pnp_sv.pipeline.routes.measured import FileRoute, of_psfs, opposite, turned, without_optics

logger = logging.getLogger("pnp_sv")


@dataclass(kw_only=True)
class SavedRoute(FileRoute):
    def __post_init__(self) -> None:
        self.saved = load_physics(self.path)

    def unbinned(self, image: Image) -> tuple[BlurOperator, Image]:
        physics = self._upright(image)
        if len(physics.shape) == 3:
            return self._refitted(physics, view := self.volumes(image)), view
        if self.offset:
            whole = of_psfs(physics, "be cropped or binned")
            physics = whole.cropped(self.corner(2), self.sensor(image.shape))
        return physics, image

    def standalone(self, shape: Any, guess: bool) -> BlurOperator:
        return self.saved

    def _upright(self, image: Image) -> BlurOperator:
        """An operator has the row order of the frames that it was measured in."""
        saved = self.saved
        if not opposite(order := saved.report.get("row_order"), image):
            return saved
        if not isinstance(saved, ShiftVaryingBlur) or saved.psf_shape[-2] % 2 == 0:
            raise ValueError(f"{self.path} is for frames whose rows run {order}")
        logger.warning("turned the operator over: its rows run the other way than the image's")
        arguments, places = saved.arguments(), turned(saved.positions, saved.shape)
        report = without_optics(saved.report, "lens") | {"row_order": image.metadata.row_order}
        changes = {"psfs": arguments["psfs"].flip(-2), "positions": places, "report": report}
        return saved.rebuild(arguments | changes)

    def _refitted(self, saved: BlurOperator, image: Image) -> BlurOperator:
        """A 3-D operator on the image's planes. Depths count from the first plane of each.

        One that is the same across the field fits any width and height too.
        """
        if not isinstance(saved, ShiftVaryingBlur):
            return saved
        own, meta = saved.voxel_size, image.metadata
        saved = self.along_depth(
            saved, image, own[0] if own else None, saved.report.get("z_direction")
        )
        arguments = saved.arguments()
        places, shape = saved.positions - self.corner(3), self.sensor(image.shape)
        if len(np.unique(places[:, 1:], axis=0)) > 1:
            if self.offset:
                check_crop(self.corner(3)[1:], shape[1:], saved.shape[1:])
            else:
                shape = shape[0], *saved.shape[1:]
        if own:
            sampling = (own[0], own[1:]), (meta.z_step, meta.pixel_size)
            arguments["psfs"] = resampled(arguments["psfs"].numpy(), *sampling, self.binning)
            places[:, 0] *= own[0] / (meta.z_step or own[0])
        if shape != saved.shape or self.offset:
            arguments |= {"place": None} | ({"boundary": "open"} if self.offset else {})
        voxel = self.voxel(image, own)
        if self.corner(3)[0] or (own and voxel and not np.allclose(voxel, own)):
            arguments["report"] = without_optics(saved.report, "microscope")
        return saved.rebuild(arguments | {"shape": shape, "positions": places, "voxel_size": voxel})
