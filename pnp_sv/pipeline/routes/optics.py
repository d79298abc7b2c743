"""The blur of a microscope or a lens, from its numbers."""

import logging
import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pnp_sv.io import Image
from pnp_sv.optics import SeidelLens
from pnp_sv.optics.microscope import Microscope, PerChannel
from pnp_sv.optics.seidel import COEFFICIENTS
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.pipeline.blocks.cut import DEFAULT_MEMORY, in_bytes
from pnp_sv.pipeline.channels import each_channel, joined
from pnp_sv.pipeline.microscope import microscope_of
from pnp_sv.pipeline.routes.base import Route, may_be_deep

logger = logging.getLogger("pnp_sv")


@dataclass(kw_only=True)
class MicroscopeRoute(Route):
    """The microscope that an image describes. ``optics`` are arguments of `microscope_of`."""

    optics: Mapping[str, Any]
    psf_size: Shape | None = None
    memory: int | str | None = None
    name = "the microscope"

    def operator(self, image: Image) -> BlurOperator:
        meta, optics = image.metadata, dict(self.optics)
        if self.planes and not meta.z_step:
            optics.setdefault("voxel_size", meta.pixel_size)
        scope = microscope_of(image, **optics)
        if image.rows == "Z":
            return self._section(scope, image)
        if may_be_deep(image) and not self.planes:
            if len(scope.voxel_size) == 3:
                image = self.volumes(image)
            elif image.depth_axis == "Z":
                raise ValueError("the Z step is not known; give --voxel-size Z,Y,X, or --planes")
        return self._over(scope, image.shape)

    def _over(self, scope: Microscope, shape: Shape) -> ShiftVaryingBlur:
        box = scope.psf_size(shape, in_bytes(self.memory or DEFAULT_MEMORY[3]))
        if (given := self.psf_size) is not None:
            if len(given) > len(box):
                raise ValueError("got --psf-size with a depth for a 2-D image; give a side, or Y,X")
            across = given * 2 if len(given) == 1 else given
            box = (*box[: -len(across)], *across)
        return ShiftVaryingBlur.from_lens(scope, shape, psf_size=box)

    def _section(self, scope: Microscope, image: Image) -> BlurOperator:
        """The PSFs of a volume summed along Y, which is exact for a specimen that is even there."""
        if len(scope.voxel_size) < 3:
            raise ValueError("the section's Z step is not known; give --voxel-size Z,Y,X")
        logger.warning("the image is a vertical section, so the PSF is summed along Y")
        depth, width = image.shape
        volume = self._over(scope, (depth, width, width))
        section = {
            "psfs": volume.kernels.sum(-2),
            "shape": image.shape,
            "positions": volume.positions[:, ::2],
            "voxel_size": scope.voxel_size[::2],
        }
        return volume.rebuild(volume.arguments() | section)

    def record(self, physics: BlurOperator) -> dict[str, Any]:
        return {"microscope": physics.report["microscope"]}

    def note_planes(self, image: Image) -> None:
        logger.warning("taken plane by plane; for a Z stack give --voxel-size Z,Y,X")


@dataclass(kw_only=True)
class LensRoute(Route):
    """A `SeidelLens` whose axis meets the middle of the frame, on the image's pixels.

    Attributes:
        wavelength: In µm, for all channels or for each. By default the image's, or else green.
        seidel: Coefficients by name, in waves of the median wavelength.
    """

    f_number: float
    wavelength: PerChannel = None
    seidel: Mapping[str, Any] = field(default_factory=dict)
    psf_size: Shape | None = None
    name = "a lens"

    def __post_init__(self) -> None:
        if unknown := self.seidel.keys() - COEFFICIENTS:
            raise ValueError(f"got --seidel {min(unknown)}; name any of {', '.join(COEFFICIENTS)}")
        if self.psf_size and (len(self.psf_size) > 2 or len(set(self.psf_size)) > 1):
            raise ValueError("a lens's PSF is square; give --psf-size as one side")

    def operator(self, image: Image) -> BlurOperator:
        if image.rows == "Z":
            raise ValueError("the image is a vertical section, and a lens blurs whole planes")
        if (pixel := image.metadata.pixel_size) is None:
            raise ValueError("the file does not state its pixel size; give --pixel-size, in µm")
        if not math.isclose(*pixel, rel_tol=0.005):
            sides = "{:g}×{:g} µm".format(*pixel)
            raise ValueError(f"got pixels of {sides}; a lens needs square ones, by --pixel-size")
        lights, parts = self._lights(image), []
        for light in lights:
            # A lens's errors are lengths, so they are more waves of a shorter light.
            lens = SeidelLens(
                wavelength=light, f_number=self.f_number, pixel_size=pixel[1], **self.seidel
            ).scaled(statistics.median(lights) / light)
            parts.append(
                ShiftVaryingBlur.from_lens(
                    lens, image.shape, psf_size=self.psf_size and self.psf_size[0]
                )
            )
        shown = "/".join(f"{light:.4g}" for light in lights)
        message = "lens f/%g, for light of %s µm (--wavelength) on pixels of %.4g µm (--pixel-size)"
        logger.warning(message, self.f_number, shown, pixel[1])
        return joined(parts)

    def record(self, physics: BlurOperator) -> dict[str, Any]:
        lenses = [part["lens"] for part in physics.report.get("parts", [physics.report])]
        return {"lens": lenses if len(lenses) > 1 else lenses[0]}

    def _lights(self, image: Image) -> tuple[float, ...]:
        stated = each_channel(image, "wavelength", self.wavelength) or image.metadata.emissions
        lights = tuple(SeidelLens.wavelength if v is None else v for v in stated or [None])
        if not all(0.1 <= light <= 20 for light in lights):
            shown = ",".join(f"{light:g}" for light in lights)
            raise ValueError(f"got --wavelength {shown}; give 0.1 to 20 µm, such as 0.55")
        return lights
