"""The commands that make an operator from data."""

from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import pnp_sv as ps
from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar, say
from pnp_sv.cli.options import option

lens_option = partial(option, rich_help_panel="Fitting a Seidel lens: give all three")


def calibrate(
    ctx: typer.Context,
    images: o.Images,
    output: o.OutputFile,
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
    """Measure the PSF field from beads or stars, in 3-D from a Z stack.

    Also writes a report picture beside the output.
    """
    from pnp_sv.pipeline.datasets import read_frames
    from pnp_sv.pipeline.keeping import save_operator
    from pnp_sv.reports import calibration as calibration_report
    from pnp_sv.reports.figures import save_figure

    lens = None
    if wavelength is not None and f_number is not None and pixel_size is not None:
        lens = ps.SeidelLens(wavelength=wavelength, f_number=f_number, pixel_size=pixel_size)
    elif (wavelength, f_number, pixel_size) != (None, None, None):
        raise ValueError("to fit a lens, give all of --wavelength, --f-number and --pixel-size")
    files, report = ps.io.find_images(images), output.with_suffix(".report.png")
    settings = o.values(ctx, "psf_size", "psf_depth", "bead_diameter", "saturation")
    if (voxel := o.voxel(voxel_size)) and len(voxel) != 3:
        raise ValueError(f"got --voxel-size {voxel_size}; give Z,Y,X in µm, such as 0.3,0.1,0.1")
    with _writing([output, report], overwrite, files):
        # A voxel's depth says that a stack whose axis has no name is along Z.
        depth = "ZQ" if voxel else "Z"
        light, read, own = read_frames(
            files, axes=axes, mosaic=mosaic, linearize=linearize, depth=depth
        )
        if light.ndim == 5:
            settings |= {"volume": True, "voxel_size": voxel or own}
            if not (voxel or own):
                _without_voxel(files[0], bead_diameter)
        elif voxel or psf_depth:
            raise ValueError(
                f"--voxel-size and --psf-depth are for Z stacks, and {files[0]} is not one; "
                "if it is, give its --axes, such as ZYX"
            )
        with progress_bar("Calibrating") as progress:
            calibration = ps.calibration.fit_beads(
                light, lens=lens, mosaic=read.mosaic, progress=progress, **settings
            )
        save_operator(calibration.physics, output, read.row_order)
        save_figure(calibration_report.figure(calibration), report)
    for line in calibration_report.summary(calibration):
        say(line)
    say(f"wrote {output} and {report}")


def learn(
    ctx: typer.Context,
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
    seconds: Annotated[float, option("For adam: how long to run.")] = 60,
    seed: o.Seed = 0,
    axes: o.Axes = None,
    linearize: o.Linearize = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Learn the operator from pairs of sharp and blurred images."""
    from pnp_sv.pipeline.datasets import read_pairs
    from pnp_sv.pipeline.keeping import save_operator

    settings = o.values(ctx, "rank", "max_parameters", "method", "layers", "downsample", "seconds")
    with _writing([output], overwrite, ps.io.find_images([sharp, blurred])):
        (x, *_), (y, read, _) = read_pairs(sharp, blurred, axes=axes, linearize=linearize)
        with progress_bar("Learning") as progress:
            physics = ps.learn_operator(x, y, psf_size, seed=seed, progress=progress, **settings)
        save_operator(physics, output, read.row_order)
    report = physics.report
    say("{pairs} pairs, rank {rank}, {parameters} parameters".format_map(report))
    say("held-out MSE {held_out_mse:.3g}, of which noise {noise_variance:.3g}".format_map(report))
    say(f"operator error: {physics.error:.2%} of an image's range")
    say(f"wrote {output}")


def _without_voxel(file: Path, bead_diameter: float) -> None:
    unknown = f"{file} does not state its voxel size"
    if bead_diameter:
        raise ValueError(f"{unknown}, which --bead-diameter needs; give --voxel-size Z,Y,X")
    say(f"{unknown}, so the operator fits only stacks of the same Z step; see --voxel-size")


def _writing(paths: list[Path], overwrite: bool, inputs: list[Path]) -> AbstractContextManager:
    from pnp_sv.pipeline.keeping import check_operator_name
    from pnp_sv.pipeline.outputs import Guard

    check_operator_name(paths[0])
    return Guard(inputs, overwrite=overwrite).writing(*paths)
