"""The options that say what the blur is, which `deblur` and `simulate` share."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple

from pnp_sv.cli import options as o
from pnp_sv.cli.options import blur, option
from pnp_sv.pipeline import parsing
from pnp_sv.pipeline.settings import BlurSettings, OpticsSettings

optics = partial(option, rich_help_panel="A microscope or a lens, by its numbers")
_PER_CHANNEL = "One value, or one for each channel."
_SEIDEL = "defocus, spherical, coma, astigmatism, field-curvature, distortion"


class BlurOptions(NamedTuple):
    """The parsed options.

    Attributes:
        settings: Builds the `BlurSettings`, given the ``psf`` and ``refine`` that a command adds.
        voxel_size: (z, y, x) or (y, x) in µm, to replace the sizes in the images' files.
    """

    settings: Callable[..., BlurSettings]
    voxel_size: tuple[float, ...] | None


def parse_blur_options(
    fwhm: Annotated[
        str | None, blur("A Gaussian of this width, in pixels.", metavar="WIDTH|Y,X|Z,Y,X")
    ] = None,
    positions: o.Positions = None,
    grid: o.Grid = None,
    psf_axes: o.PsfAxes = None,
    planes: Annotated[
        bool, blur("Take a Z stack plane by plane, with the PSF's plane in focus.", "--planes")
    ] = False,
    boundary: o.Boundary = None,
    normalize: Annotated[bool, blur("Scale each PSF to unit sum; off keeps vignetting.")] = True,
    offset: Annotated[
        str | None,
        blur("Where on the sensor a cropped image begins.", metavar="ROW,COL|PLANE,ROW,COL"),
    ] = None,
    binning: Annotated[int, blur("Sensor pixels, each way, in one pixel of the image.", min=1)] = 1,
    psf_background: Annotated[
        float | None, blur("A level to take off the PSFs. By default any pedestal is found.")
    ] = None,
    centre_psf: Annotated[
        bool, blur("Move the PSF's core to the centre of its box.", "--centre-psf")
    ] = False,
    f_number: Annotated[float | None, optics("Of a lens.")] = None,
    seidel: Annotated[
        str | None, optics(f"A lens's aberrations in waves: {_SEIDEL}.", metavar="NAME=WAVES,…")
    ] = None,
    wavelength: Annotated[
        str | None, optics(f"Of the light that is recorded, in µm. {_PER_CHANNEL}", metavar="µM,…")
    ] = None,
    na: Annotated[float | None, optics("A microscope's numerical aperture.")] = None,
    immersion: Annotated[float | None, optics("The immersion's refractive index.")] = None,
    sample: Annotated[
        float | None, optics("The sample's index. By default the immersion's.")
    ] = None,
    pinhole: Annotated[
        str | None, optics(f"In Airy units; 0 is wide-field. {_PER_CHANNEL}", metavar="AU,…")
    ] = None,
    excitation: Annotated[
        str | None, optics(f"A confocal's laser, in µm. {_PER_CHANNEL}", metavar="µM,…")
    ] = None,
    depth: Annotated[
        float | None, optics("From the coverslip to the nearest plane, in µm.")
    ] = None,
    outward: Annotated[
        bool | None,
        optics(
            "Whether the stack runs towards the coverslip. By default the file says.",
            "--outward/--inward",
            show_default=False,
        ),
    ] = None,
    psf_size: Annotated[
        str | None,
        optics(
            "The computed PSF's box, in pixels. By default a wide-field one spans the stack.",
            metavar="SIDE|Y,X|Z,Y,X",
        ),
    ] = None,
    voxel_size: Annotated[
        str | None,
        o.files("The image's voxel in µm, if its file is wrong or silent.", metavar="Z,Y,X|PIXEL"),
    ] = None,
    pixel_size: Annotated[str | None, o.files("The same for a pixel alone.", metavar="µM")] = None,
) -> BlurOptions:
    """Parse the shared options. `including` adds this function's parameters to a command."""
    given_optics = OpticsSettings(
        f_number=f_number,
        seidel=parsing.parse_seidel(seidel),
        wavelength=parsing.parse_numbers("wavelength", wavelength),
        na=na,
        immersion=immersion,
        sample=sample,
        pinhole=parsing.parse_numbers("pinhole", pinhole),
        excitation=parsing.parse_numbers("excitation", excitation),
        depth=depth,
        inward=None if outward is None else not outward,
    )
    settings = partial(
        BlurSettings,
        fwhm=parsing.parse_numbers("fwhm", fwhm),
        optics=given_optics,
        psf_size=parsing.parse_psf_size(psf_size),
        planes=planes,
        boundary=boundary,
        positions=positions,
        grid=parsing.parse_sides("grid", grid),
        psf_axes=psf_axes,
        normalize=normalize,
        psf_background=psf_background,
        centre_psf=centre_psf,
        offset=parsing.parse_sides("offset", offset),
        binning=binning,
    )
    return BlurOptions(settings, parsing.parse_voxel_size(voxel_size, pixel_size))
