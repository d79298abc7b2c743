"""The blur as a Gaussian of a given width."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from pnp_sv.io import Image
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.checks import format_shape
from pnp_sv.pipeline.blocks.cut import DEFAULT_MEMORY, image_bytes, in_bytes
from pnp_sv.pipeline.routes.base import Route

logger = logging.getLogger("pnp_sv")

# The box ends this many standard deviations from the centre.
_REACH = 4
# In pixels, for a plane and for a volume. These keep a PSF within 1025² and 2²⁶ values.
_WIDEST = {2: 300, 3: 100}


@dataclass(kw_only=True)
class WidthRoute(Route):
    """``fwhm`` is the full width at half maximum in pixels: one value, (y, x) or (z, y, x).

    The Gaussian is read at the pixels' centres, so this is the width that a point shows.
    """

    fwhm: Sequence[float]
    memory: int | str | None = None
    name = "the Gaussian"

    def __post_init__(self) -> None:
        widest = _WIDEST.get(max(len(self.fwhm), 2))
        if not widest or not all(0 < width <= widest for width in self.fwhm):
            raise ValueError(
                f"got --fwhm {','.join(f'{width:g}' for width in self.fwhm)}; give one width or "
                f"Y,X, above 0 and up to {_WIDEST[2]} pixels, or Z,Y,X, up to {_WIDEST[3]}"
            )

    def operator(self, image: Image) -> BlurOperator:
        if len(self.fwhm) == 3 and not self.planes:
            image = self.volumes(image)
        widths = (self.fwhm[0], *self.fwhm)[-len(image.shape) :]
        psf = reduce(np.multiply.outer, map(_profile, widths, self._reach(widths, image.shape)))
        voxel = image.voxel_size if image.depth else None
        return ShiftVaryingBlur(psf, image.shape, voxel_size=voxel, pedestal=0)

    def record(self, physics: BlurOperator) -> dict[str, Any]:
        return {"fwhm": list(self.fwhm)}

    def note_planes(self, image: Image) -> None:
        if image.depth_axis == "Z":
            logger.warning("the Z stack is taken plane by plane; for 3-D give --fwhm Z,Y,X")

    def _reach(self, widths: Sequence[float], shape: Shape) -> list[int]:
        """From the centre to the end of the box. To fit the memory, it can shrink to the frame."""
        reach = np.round(_REACH * np.array(widths) / math.sqrt(8 * math.log(2))).astype(int)
        # The operator and its copies take about as much again as the images.
        needed = 2 * image_bytes(np.minimum(shape, reach).tolist(), 2 * reach + 1)
        if needed <= in_bytes(self.memory or DEFAULT_MEMORY[len(shape)]) or (reach < shape).all():
            return reach.tolist()
        reach = np.minimum(reach, np.subtract(shape, 1))
        logger.warning(
            "to fit the memory, the Gaussian is cut to %s, which spans the image each way",
            format_shape(2 * reach + 1),
        )
        return reach.tolist()


def _profile(fwhm: float, reach: int) -> np.ndarray:
    return 0.5 ** (2 * np.arange(-reach, reach + 1) / fwhm) ** 2
