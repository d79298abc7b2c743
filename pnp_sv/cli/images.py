"""The commands that turn images into images."""

import os
import zlib
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import pnp_sv as ps
from pnp_sv.cli import blur
from pnp_sv.cli import options as o
from pnp_sv.cli.options import option

solving = partial(option, rich_help_panel="The solver")

_PSF = "A 2-D or 3-D PSF, a stack of them, or a saved operator."
SavePsf = Annotated[
    Path | None, o.blur("Keep the operator, which then is one for all images, in this file.")
]


@o.including(blur.options)
def deblur(
    ctx: typer.Context,
    images: o.Images,
    output: o.Output,
    psf: Annotated[
        list[str] | None,
        o.blur(f"{_PSF} Or auto, to estimate it. --fuse takes one for each.", metavar="FILE|auto"),
    ] = None,
    refine: Annotated[bool, o.blur("Mend the given blur from the image.", "--refine")] = False,
    save_psf: SavePsf = None,
    fuse: Annotated[
        bool, solving("Make one result of several frames of one scene.", "--fuse")
    ] = False,
    solver: Annotated[str, solving("dpir, hqs, red, fista, rl, wiener or shivanet.")] = "dpir",
    denoiser: Annotated[
        str | None, solving("A prior's name, such as drunet or tv, or a trained file.")
    ] = None,
    weights: Annotated[Path | None, solving("A local file of a network's weights.")] = None,
    any_operator: Annotated[
        bool,
        solving(
            "Let shivanet use weights that were trained for another operator.", "--any-operator"
        ),
    ] = False,
    strength: Annotated[float, solving("Above 1 is smoother, below 1 sharper.")] = 1.0,
    noise: Annotated[
        str | None,
        solving("A standard deviation, or gain=G,read_noise=R,offset=O. By default estimated."),
    ] = None,
    iterations: Annotated[int | None, solving("By default the solver decides.")] = None,
    resolution: Annotated[
        str | None,
        solving(
            "The result's FWHM in pixels. By default what the optics and the noise support; 0 is "
            "as sharp as the prior draws.",
            metavar="WIDTH|Y,X|Z,Y,X",
        ),
    ] = None,
    textbook: Annotated[
        bool,
        solving(
            "Run the published algorithm alone: an exact PSF, white noise, and values from 0 to 1.",
            "--textbook",
        ),
    ] = False,
    skip: Annotated[
        str | None,
        solving(
            "Stages to leave out: faults, offset, noise_correlation, operator_error, downsampling, "
            "points, reweighting, misfit, faint_light, lost_light.",
            metavar="STAGE,…",
        ),
    ] = None,
    background: Annotated[float, solving("A level that is not from the scene, to take off.")] = 0,
    saturation: Annotated[
        float | None, solving("Pixels at or above this are clipped. By default detected.")
    ] = None,
    mask: Annotated[
        Path | None, solving("An image that is 0 where pixels are to be left out.")
    ] = None,
    device: o.Device = "auto",
    memory: Annotated[
        str | None,
        option("What needs more is solved in blocks. By default 1.5GiB, or 2.5GiB for a volume."),
    ] = None,
    scheduler: Annotated[
        str | None, option("A dask.distributed cluster to solve on.", metavar="ADDRESS")
    ] = None,
    axes: o.Axes = None,
    mosaic: o.Mosaic = None,
    dtype: o.Dtype = None,
    suffix: o.Suffix = None,
    linearize: o.Linearize = None,
    preview: Annotated[
        bool, o.files("Also write a before-and-after picture.", "--preview")
    ] = False,
    uncertainty: Annotated[
        bool,
        o.files("Also write each pixel's standard deviation: in FITS, as ERR.", "--uncertainty"),
    ] = False,
    report: Annotated[
        bool, o.files("Also write an HTML page by which to judge the result.", "--report")
    ] = False,
    overwrite: o.Overwrite = False,
    **_: Any,
) -> None:
    """Restore images and volumes.

    The blur is --psf, --fwhm, a lens or a microscope. By default it is the file's microscope.
    """
    from pnp_sv.cli.restoring import Restoring
    from pnp_sv.cli.running import all_images, each_image
    from pnp_sv.pipeline.blocks.executors import workers_at

    names: list[Any] = psf or [None]
    if len(names) > 1 and not fuse:
        raise ValueError(
            f"got --psf {len(names)} times; give one, or --fuse for frames of one scene"
        )
    restoring = Restoring(ctx)
    extras = restoring.extras
    sources = [blur.source(ctx, name, refine=refine, pixels=restoring.pixels) for name in names]
    with workers_at(scheduler) as workers:
        restore, inputs = partial(restoring.restore, workers), restoring.inputs
        if fuse:
            all_images(ctx, sources, restore, inputs, extras=extras)
        else:
            at_once = workers.files_at_once
            each_image(ctx, sources[0], restore, inputs, extras=extras, large=True, at_once=at_once)


@o.including(blur.options)
def simulate(
    ctx: typer.Context,
    images: o.Images,
    output: o.Output,
    psf: Annotated[str | None, o.blur(_PSF, metavar="FILE")] = None,
    save_psf: SavePsf = None,
    noise: Annotated[
        str | None,
        option("A standard deviation, or gain=G,read_noise=R,offset=O. By default none."),
    ] = None,
    seed: o.Seed = 0,
    axes: o.Axes = None,
    dtype: o.Dtype = None,
    suffix: o.Suffix = None,
    linearize: o.Linearize = None,
    overwrite: o.Overwrite = False,
    **_: Any,
) -> None:
    """Blur sharp images and volumes by PSFs, a Gaussian, a lens or a microscope."""
    from pnp_sv.base.atomic import located
    from pnp_sv.cli.running import each_image

    if psf == "auto":
        raise ValueError("--psf auto finds the blur of a blurred image; simulate must be told one")
    sensor = o.noise_model(noise)

    def blurred(job: Any, image: ps.Image, physics: Any, record: dict[str, Any]) -> ps.Image:
        # In a folder each name has noise of its own, whichever other files are there.
        own = seed if job.target == output else [seed, zlib.crc32(os.fsencode(job.target.name))]
        folder = located(job.target).parent
        return ps.pipeline.blur_image(
            image,
            physics,
            noise=sensor,
            seed=own,
            linearize=linearize,
            folder=folder,
            record=record,
        )

    each_image(ctx, blur.source(ctx, psf), blurred, {})
