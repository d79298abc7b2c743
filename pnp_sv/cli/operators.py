"""The commands that make an operator from data."""

from functools import partial
from pathlib import Path
from typing import Annotated

from pnp_sv.cli import options as o
from pnp_sv.cli.messages import TerminalObserver, say
from pnp_sv.cli.options import option
from pnp_sv.pipeline.job import CalibrateJob, LearnJob
from pnp_sv.pipeline.parsing import parse_stack_voxel_size
from pnp_sv.pipeline.settings import ReadSettings

lens_option = partial(option, rich_help_panel="Fitting a Seidel lens: give all three")


def calibrate(
    images: o.Images,
    output: o.OutputFile,
    target: Annotated[
        str, option("points for beads or stars; edges for slanted edges or a chequerboard.")
    ] = "points",
    sources: Annotated[
        Path | None, option("A table of the points to use, by x and y, and z in a stack.")
    ] = None,
    exclude: Annotated[
        Path | None, option("An image that is 0 everywhere but in the regions to leave out.")
    ] = None,
    psf_size: Annotated[
        int | None, option("The PSFs' box, odd. By default it follows the sources.")
    ] = None,
    psf_depth: Annotated[
        int | None, option("For a Z stack: the PSFs' planes, odd. By default all that show light.")
    ] = None,
    bead_diameter: Annotated[
        float, option("In pixels. The bead's shape is taken out of the PSFs.")
    ] = 0,
    saturation: Annotated[
        float | None, option("Pixels at or above this are saturated. By default detected.")
    ] = None,
    wavelength: Annotated[float | None, lens_option("In µm.")] = None,
    f_number: Annotated[float | None, lens_option("For a microscope, 1 / (2 NA).")] = None,
    pixel_size: Annotated[
        float | None, lens_option("In µm; for a microscope, at the sample.")
    ] = None,
    voxel_size: Annotated[
        str | None,
        o.files("A Z stack's voxel in µm, if its file is wrong or silent.", metavar="Z,Y,X"),
    ] = None,
    axes: o.Axes = None,
    mosaic: o.Mosaic = None,
    linearize: o.Linearize = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Measure the PSF field from beads, stars or a chart; in 3-D from a Z stack of beads.

    Also writes a report picture beside the output, and a table of the points that were found.
    """
    from pnp_sv.pipeline.runners.calibrate import run_calibrate

    job = CalibrateJob(
        images=tuple(images),
        output=output,
        overwrite=overwrite,
        reading=ReadSettings(
            axes=axes,
            mosaic=mosaic,
            voxel_size=parse_stack_voxel_size(voxel_size),
            linearize=linearize,
        ),
        target=target,
        sources=sources,
        exclude=exclude,
        psf_size=psf_size,
        psf_depth=psf_depth,
        bead_diameter=bead_diameter,
        saturation=saturation,
        wavelength=wavelength,
        f_number=f_number,
        pixel_size=pixel_size,
    )
    summary, paths = run_calibrate(job, TerminalObserver())
    for line in summary:
        say(line)
    say(f"wrote {', '.join(map(str, paths[:-1]))} and {paths[-1]}")


def learn(
    sharp: Annotated[Path, o.argument("A folder of sharp images, or one stack.")],
    blurred: Annotated[Path, o.argument("The same scenes blurred, under the same names.")],
    output: o.OutputFile,
    psf_size: Annotated[int, option("The side of the box that holds the PSFs.")] = 25,
    rank: Annotated[
        int | None, option("The number of terms. By default chosen on held-out pairs.")
    ] = None,
    max_parameters: int = 2_000_000,
    method: Annotated[str, option("structured, or adam for the paper's recipe.")] = "structured",
    layers: Annotated[int, option("For adam.", min=1)] = 1,
    downsample: Annotated[int, option("For adam: the frame's size over the maps'.", min=1)] = 16,
    seconds: Annotated[float, option("For adam: how long to run.")] = 120,
    seed: o.Seed = 0,
    axes: o.Axes = None,
    linearize: o.Linearize = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Learn the operator from pairs of sharp and blurred images."""
    from pnp_sv.pipeline.runners.learn import run_learn

    job = LearnJob(
        sharp=sharp,
        blurred=blurred,
        output=output,
        overwrite=overwrite,
        reading=ReadSettings(axes=axes, linearize=linearize),
        psf_size=psf_size,
        rank=rank,
        max_parameters=max_parameters,
        method=method,
        layers=layers,
        downsample=downsample,
        seconds=seconds,
        seed=seed,
    )
    physics = run_learn(job, TerminalObserver())
    report = physics.report
    say("{pairs} pairs, rank {rank}, {parameters} parameters".format_map(report))
    say("held-out MSE {held_out_mse:.3g}, of which noise {noise_variance:.3g}".format_map(report))
    say(f"PSF model error: {physics.error:.2%} of an image's range")
    say(f"wrote {output}")
