"""The commands that turn images into images."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pnp_sv.cli import options as o
from pnp_sv.cli.blur import parse_blur_options
from pnp_sv.cli.messages import TerminalObserver, say
from pnp_sv.cli.options import option
from pnp_sv.pipeline.job import DeblurJob, SimulateJob
from pnp_sv.pipeline.parsing import parse_noise, parse_numbers, parse_psf
from pnp_sv.pipeline.settings import ComputeSettings, OutputSettings, ReadSettings, SolverChoice

if TYPE_CHECKING:
    from pnp_sv.pipeline.batch import Tally

solving = partial(option, rich_help_panel="The solver")

_PSF = "A 2-D or 3-D PSF, a stack of them, or a saved operator."
SavePsf = Annotated[
    Path | None, o.blur("Keep the operator, which then is one for all images, in this file.")
]


@o.including(parse_blur_options)
def deblur(
    images: o.Images,
    output: o.Output,
    psf: Annotated[
        list[str] | None,
        o.blur(f"{_PSF} Or auto, to estimate it. --fuse takes one for each.", metavar="FILE|auto"),
    ] = None,
    refine: Annotated[
        bool, o.blur("Improve the given blur by fitting it to the image.", "--refine")
    ] = False,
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
    **blur_options: Any,
) -> None:
    """Restore images and volumes.

    The blur is --psf, --fwhm, a lens or a microscope. By default it is the file's microscope.
    """
    from pnp_sv.pipeline.runners.deblur import run_deblur

    blur = parse_blur_options(**blur_options)
    psfs = [parse_psf(text) for text in psf] if psf else [None]
    job = DeblurJob(
        images=tuple(images),
        output=OutputSettings(
            path=output,
            suffix=suffix,
            overwrite=overwrite,
            preview=preview,
            report=report,
            save_psf=save_psf,
        ),
        blurs=tuple(blur.settings(psf=file, refine=refine) for file in psfs),
        reading=ReadSettings(
            axes=axes, mosaic=mosaic, voxel_size=blur.voxel_size, linearize=linearize
        ),
        dtype=dtype,
        solver=SolverChoice(
            name=solver,
            denoiser=denoiser,
            weights=weights,
            any_operator=any_operator,
            strength=strength,
            noise=parse_noise(noise),
            iterations=iterations,
            resolution=parse_numbers("resolution", resolution),
            textbook=textbook,
            skip=skip,
            background=background,
            saturation=saturation,
        ),
        compute=ComputeSettings(device=device, memory=memory, scheduler=scheduler),
        fuse=fuse,
        mask=mask,
        uncertainty=uncertainty,
    )
    _conclude(run_deblur(job, TerminalObserver()), save_psf)


@o.including(parse_blur_options)
def simulate(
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
    **blur_options: Any,
) -> None:
    """Blur sharp images and volumes by PSFs, a Gaussian, a lens or a microscope."""
    from pnp_sv.pipeline.runners.simulate import run_simulate

    blur = parse_blur_options(**blur_options)
    job = SimulateJob(
        images=tuple(images),
        output=OutputSettings(path=output, suffix=suffix, overwrite=overwrite, save_psf=save_psf),
        blurs=(blur.settings(psf=parse_psf(psf)),),
        reading=ReadSettings(axes=axes, voxel_size=blur.voxel_size, linearize=linearize),
        dtype=dtype,
        noise=parse_noise(noise),
        seed=seed,
    )
    _conclude(run_simulate(job, TerminalObserver()), save_psf)


def _conclude(tally: "Tally", operator_file: Path | None) -> None:
    """Sum up a run, and set a failing exit status if any image failed."""
    if operator_file and tally.any_succeeded:
        say(f"the operator is in {operator_file}")
    if tally.into_folder:
        say(
            f"{tally.written} written, {tally.skipped} skipped as already done, "
            f"{tally.failed} failed"
        )
    if tally.failed:
        raise typer.Exit(1)
