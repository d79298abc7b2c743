"""The options that say what the blur is, which `deblur` and `simulate` share."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import pnp_sv as ps
from pnp_sv.cli import options as o
from pnp_sv.cli.options import blur, option

scope = partial(option, rich_help_panel="A microscope or a lens, by its numbers")
_EACH = "One value, or one for each channel."
_SEIDEL = "defocus, spherical, coma, astigmatism, field-curvature, distortion"


def options(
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
    f_number: Annotated[float | None, scope("Of a lens.")] = None,
    seidel: Annotated[
        str | None, scope(f"A lens's aberrations in waves: {_SEIDEL}.", metavar="NAME=WAVES,…")
    ] = None,
    wavelength: Annotated[
        str | None, scope(f"Of the light that is recorded, in µm. {_EACH}", metavar="µM,…")
    ] = None,
    na: Annotated[float | None, scope("A microscope's numerical aperture.")] = None,
    immersion: Annotated[float | None, scope("The immersion's refractive index.")] = None,
    sample: Annotated[
        float | None, scope("The sample's index. By default the immersion's.")
    ] = None,
    pinhole: Annotated[
        str | None, scope(f"In Airy units; 0 is wide-field. {_EACH}", metavar="AU,…")
    ] = None,
    excitation: Annotated[
        str | None, scope(f"A confocal's laser, in µm. {_EACH}", metavar="µM,…")
    ] = None,
    depth: Annotated[float | None, scope("From the coverslip to the nearest plane, in µm.")] = None,
    outward: Annotated[
        bool | None,
        scope(
            "Whether the stack runs towards the coverslip. By default the file says.",
            "--outward/--inward",
            show_default=False,
        ),
    ] = None,
    psf_size: Annotated[
        str | None,
        scope(
            "The computed PSF's box, in pixels. By default a wide-field one spans the stack.",
            metavar="SIDE|Y,X|Z,Y,X",
        ),
    ] = None,
    voxel_size: Annotated[
        str | None,
        o.files("The image's voxel in µm, if its file is wrong or silent.", metavar="Z,Y,X|PIXEL"),
    ] = None,
    pixel_size: Annotated[str | None, o.files("The same for a pixel alone.", metavar="µM")] = None,
) -> None:
    """Only this signature is used, by `including`."""


def source(ctx: typer.Context, psf: str | None, **others: Any) -> "ps.pipeline.OperatorSource":
    """The route that the running command's options name. ``psf`` is as it was typed."""
    given = ctx.params
    settings = o.values(ctx, "boundary", "normalize", "binning", "psf_background")
    settings |= o.values(ctx, "psf_axes", "centre_psf", "planes")
    settings |= {name: o.sides(name, given[name]) for name in ("grid", "offset")}
    return ps.pipeline.OperatorSource(
        psf="auto" if psf == "auto" else None if psf is None else Path(psf),
        fwhm=o.numbers("fwhm", given["fwhm"]),
        optics=_optics(ctx),
        psf_size=_box(given["psf_size"]),
        memory=given.get("memory"),
        positions=given["positions"] and Path(given["positions"]),
        **settings,
        **others,
    )


def voxel(ctx: typer.Context) -> tuple[float, ...] | None:
    """The (z, y, x) or (y, x) that is to replace the sizes in an image's file."""
    whole, pixel = ctx.params["voxel_size"], ctx.params["pixel_size"]
    if pixel is None:
        return o.voxel(whole)
    if whole is not None:
        raise ValueError("got both --voxel-size and --pixel-size; give one or the other")
    if len(sides := o.numbers("pixel-size", pixel) or ()) != 1 or not sides[0]:
        raise ValueError(f"got --pixel-size {pixel}; give a pixel's one side in µm, such as 3.9")
    return sides * 2


def _box(text: str | None) -> tuple[int, ...] | None:
    if (sides := o.numbers("psf-size", text)) is None:
        return None
    if len(sides) > 3 or not all(side >= 1 and side % 1 == 0 for side in sides):
        raise ValueError(f"got --psf-size {text}; give whole numbers of pixels, such as 63,101,101")
    return tuple(map(int, sides))


def _optics(ctx: typer.Context) -> dict[str, Any]:
    """The options that were given about a microscope or a lens."""
    given = o.values(ctx, "na", "immersion", "sample", "depth", "f_number")
    for name in "wavelength", "excitation", "pinhole":
        given[name] = o.numbers(name, ctx.params[name])
    outward = ctx.params["outward"]
    given |= {"inward": None if outward is None else not outward, "voxel_size": voxel(ctx)}
    if (text := ctx.params["seidel"]) is not None:
        try:
            given["seidel"] = o.named_numbers(text)
        except ValueError:
            raise ValueError(
                f"got --seidel {text}; give each name once, as in spherical=1.5,coma=-0.4"
            ) from None
    return {name: value for name, value in given.items() if value is not None}
