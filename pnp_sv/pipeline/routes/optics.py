"""The blur of a microscope or a lens, computed from its numbers."""

import math
import statistics
from typing import Any

from pnp_sv.base.notes import note
from pnp_sv.io import Image
from pnp_sv.optics import SeidelLens
from pnp_sv.optics.microscope import Microscope
from pnp_sv.optics.seidel import COEFFICIENTS
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.physics.boundary import Shape
from pnp_sv.pipeline.blocks.memory import DEFAULT_MEMORY, in_bytes
from pnp_sv.pipeline.channels import join_channels, per_channel
from pnp_sv.pipeline.microscope import microscope_of
from pnp_sv.pipeline.psf_stack import SIZE_TOLERANCE
from pnp_sv.pipeline.routes.base import Route, may_be_volume
from pnp_sv.pipeline.settings import BlurSettings

# A wavelength outside this range, in µm, was probably given in another unit.
_MIN_WAVELENGTH, _MAX_WAVELENGTH = 0.1, 20


class MicroscopeRoute(Route):
    """The microscope that an image's file describes, completed by the settings' optics."""

    name = "the microscope"

    def __init__(
        self, settings: BlurSettings, voxel_size: tuple[float, ...] | None, memory: int | str | None
    ) -> None:
        super().__init__(settings)
        self.voxel_size = voxel_size
        self.memory = memory

    def operator(self, image: Image) -> BlurOperator:
        microscope = self._microscope(image)
        if image.rows == "Z":
            return self._section_operator(microscope, image)
        if may_be_volume(image) and not self.settings.planes:
            if len(microscope.voxel_size) == 3:
                image = self.volume_view(image)
            elif image.depth_axis == "Z":
                raise ValueError("the Z step is not known; give --voxel-size Z,Y,X, or --planes")
        return self._frame_operator(microscope, image.shape)

    def record(self, physics: BlurOperator) -> dict[str, Any]:
        return {"microscope": physics.report["microscope"]}

    def note_plane_by_plane(self, image: Image) -> None:
        note("taken plane by plane; for a Z stack give --voxel-size Z,Y,X")

    def _microscope(self, image: Image) -> Microscope:
        voxel_size = self.voxel_size
        if voxel_size is None and self.settings.planes and not image.metadata.z_step:
            voxel_size = image.metadata.pixel_size  # Planes on their own need no Z step.
        optics = self.settings.optics
        return microscope_of(
            image,
            na=optics.na,
            wavelength=optics.wavelength,
            excitation=optics.excitation,
            voxel_size=voxel_size,
            immersion=optics.immersion,
            sample=optics.sample,
            pinhole=optics.pinhole,
            depth=optics.depth,
            inward=optics.inward,
        )

    def _frame_operator(self, microscope: Microscope, shape: Shape) -> ShiftVaryingBlur:
        """The operator of a frame. Any sides that the user gave replace the default PSF's."""
        psf_size = microscope.psf_size(shape, in_bytes(self.memory or DEFAULT_MEMORY[3]))
        given = self.settings.psf_size
        if given is not None:
            if len(given) > len(psf_size):
                raise ValueError("got --psf-size with a depth for a 2-D image; give a side, or Y,X")
            last_sides = given * 2 if len(given) == 1 else given
            psf_size = (*psf_size[: -len(last_sides)], *last_sides)
        return ShiftVaryingBlur.from_lens(microscope, shape, psf_size=psf_size)

    def _section_operator(self, microscope: Microscope, image: Image) -> BlurOperator:
        """The operator of a vertical section, whose PSFs are a volume's summed along Y.

        That is exact for a specimen that does not change along Y.
        """
        if len(microscope.voxel_size) < 3:
            raise ValueError("the section's Z step is not known; give --voxel-size Z,Y,X")
        note("the image is a vertical section, so the PSF is summed along Y")
        depth, width = image.shape
        volume = self._frame_operator(microscope, (depth, width, width))
        z_and_x = slice(None, None, 2)
        section = {
            "psfs": volume.kernels.sum(-2),
            "shape": image.shape,
            "positions": volume.positions[:, z_and_x],
            "voxel_size": microscope.voxel_size[z_and_x],
        }
        return volume.rebuild(volume.arguments() | section)


class LensRoute(Route):
    """A `SeidelLens` whose axis meets the middle of the frame, sampled on the image's pixels."""

    name = "a lens"

    def __init__(self, settings: BlurSettings, f_number: float) -> None:
        super().__init__(settings)
        self.f_number = f_number
        self.seidel: dict[str, Any] = dict(settings.optics.seidel or {})
        if unknown := self.seidel.keys() - COEFFICIENTS:
            raise ValueError(f"got --seidel {min(unknown)}; name any of {', '.join(COEFFICIENTS)}")
        sides = settings.psf_size
        if sides and (len(sides) > 2 or len(set(sides)) > 1):
            raise ValueError("a lens's PSF is square; give --psf-size as one side")
        self.psf_side = sides[0] if sides else None

    def operator(self, image: Image) -> BlurOperator:
        if image.rows == "Z":
            raise ValueError("the image is a vertical section, and a lens blurs whole planes")
        pixel_size = _square_pixel_size(image)
        wavelengths = self._wavelengths(image)
        operators = []
        for wavelength in wavelengths:
            lens = SeidelLens(
                wavelength=wavelength, f_number=self.f_number, pixel_size=pixel_size, **self.seidel
            )
            # An aberration is a path length, so it amounts to more waves at a shorter wavelength.
            lens = lens.scaled(statistics.median(wavelengths) / wavelength)
            operators.append(ShiftVaryingBlur.from_lens(lens, image.shape, psf_size=self.psf_side))
        listed = "/".join(f"{wavelength:.4g}" for wavelength in wavelengths)
        note(
            f"lens f/{self.f_number:g}, for light of {listed} µm (--wavelength) on pixels of "
            f"{pixel_size:.4g} µm (--pixel-size)"
        )
        return join_channels(operators)

    def record(self, physics: BlurOperator) -> dict[str, Any]:
        lenses = [report["lens"] for report in physics.report.get("parts", [physics.report])]
        return {"lens": lenses if len(lenses) > 1 else lenses[0]}

    def _wavelengths(self, image: Image) -> list[float]:
        """One wavelength in µm, or one for each channel: the user's, the file's, or else green."""
        given = per_channel(image, "wavelength", self.settings.optics.wavelength)
        stated = given or image.metadata.emissions or [None]
        wavelengths = [SeidelLens.wavelength if length is None else length for length in stated]
        if not all(_MIN_WAVELENGTH <= length <= _MAX_WAVELENGTH for length in wavelengths):
            listed = ",".join(f"{length:g}" for length in wavelengths)
            raise ValueError(
                f"got --wavelength {listed}; give {_MIN_WAVELENGTH} to {_MAX_WAVELENGTH} µm, "
                "such as 0.55"
            )
        return wavelengths


def _square_pixel_size(image: Image) -> float:
    """The side of the image's pixels in µm. They must be square."""
    if image.metadata.pixel_size is None:
        raise ValueError("the file does not state its pixel size; give --pixel-size, in µm")
    height, width = image.metadata.pixel_size
    if not math.isclose(height, width, rel_tol=SIZE_TOLERANCE):
        raise ValueError(
            f"got pixels of {height:g}×{width:g} µm; a lens needs square ones, by --pixel-size"
        )
    return width
