"""The blur as a Gaussian of a given width."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from pnp_sv.base.notes import note
from pnp_sv.io import Image
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.checks import format_shape
from pnp_sv.pipeline.blocks.memory import DEFAULT_MEMORY, image_bytes, in_bytes
from pnp_sv.pipeline.routes.base import Route
from pnp_sv.pipeline.settings import BlurSettings

_FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))
# The PSF is truncated at this many standard deviations, as in SciPy's Gaussian filters.
_TRUNCATE = 4
# The largest FWHM in pixels, for a plane and a volume. They keep a PSF within 1025² and 2²⁶ values.
_MAX_FWHM = {2: 300, 3: 100}


class GaussianRoute(Route):
    """``fwhm`` is the full width at half maximum in pixels: one value, (y, x) or (z, y, x).

    The Gaussian is sampled at the pixels' centres, so this is the width that a point shows.
    """

    name = "the Gaussian"

    def __init__(
        self, settings: BlurSettings, fwhm: Sequence[float], memory: int | str | None
    ) -> None:
        limit = _MAX_FWHM.get(max(len(fwhm), 2))
        if not limit or not all(0 < width <= limit for width in fwhm):
            raise ValueError(
                f"got --fwhm {','.join(f'{width:g}' for width in fwhm)}; give one width or "
                f"Y,X, above 0 and up to {_MAX_FWHM[2]} pixels, or Z,Y,X, up to {_MAX_FWHM[3]}"
            )
        super().__init__(settings)
        self.fwhm = tuple(fwhm)
        self.memory = memory

    def operator(self, image: Image) -> BlurOperator:
        if len(self.fwhm) == 3 and not self.settings.planes:
            image = self.volume_view(image)
        widths = self.fwhm * 2 if len(self.fwhm) == 1 else self.fwhm[-len(image.shape) :]
        profiles = map(_gaussian_profile, widths, self._radii(widths, image.shape))
        psf = reduce(np.multiply.outer, profiles)
        voxel_size = image.voxel_size if image.depth else None
        return ShiftVaryingBlur(psf, image.shape, voxel_size=voxel_size, pedestal=0)

    def record(self, physics: BlurOperator) -> dict[str, Any]:
        return {"fwhm": list(self.fwhm)}

    def note_plane_by_plane(self, image: Image) -> None:
        if image.depth_axis == "Z":
            note("the Z stack is taken plane by plane; for 3-D give --fwhm Z,Y,X")

    def _radii(self, widths: Sequence[float], shape: Shape) -> list[int]:
        """The PSF's radius along each axis, which is cut to the frame if memory is short."""
        radii = np.round(_TRUNCATE * np.array(widths) / _FWHM_PER_SIGMA).astype(int)
        # The operator and its copies take about as much memory again as the images.
        needed = 2 * image_bytes(np.minimum(shape, radii).tolist(), 2 * radii + 1)
        available = in_bytes(self.memory or DEFAULT_MEMORY[len(shape)])
        if needed <= available or (radii < shape).all():
            return radii.tolist()
        radii = np.minimum(radii, np.subtract(shape, 1))
        note(
            f"to fit the memory, the Gaussian is cut to {format_shape(2 * radii + 1)}, which spans "
            "the image each way"
        )
        return radii.tolist()


def _gaussian_profile(fwhm: float, radius: int) -> np.ndarray:
    """A Gaussian with a peak of 1, at the pixels from ``-radius`` to ``radius``."""
    half_widths = 2 * np.arange(-radius, radius + 1) / fwhm
    return 0.5 ** (half_widths**2)
