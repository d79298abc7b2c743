"""The commands that make an operator from data."""

from collections.abc import Callable
from functools import partial
from itertools import chain, tee
from pathlib import Path
from typing import Annotated, Any

import typer

import pnp_sv as ps
from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar, say
from pnp_sv.cli.options import option

lens_option = partial(option, rich_help_panel="Fitting a Seidel lens: give all three")

_FOR_POINTS = "sources", "psf_depth", "bead_diameter", "voxel_size"
_LENS = "wavelength", "f_number", "pixel_size"


def calibrate(
    ctx: typer.Context,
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
    from pnp_sv.pipeline import targets
    from pnp_sv.pipeline.batch import images_among
    from pnp_sv.pipeline.keeping import check_operator_name, save_operator
    from pnp_sv.pipeline.outputs import Guard, side_files
    from pnp_sv.reports.figures import save_figure

    reports = _method(ctx)[1]
    others = [path for path in (sources, exclude) if path]
    files = images_among(images, others)
    check_operator_name(output)
    report, table = side_files(output).values()
    written = [output, report, table] if target == "points" else [output, report]
    with Guard([*files, *others], overwrite=overwrite).writing(*written):
        with progress_bar("Calibrating") as progress:
            result, frames = calibrated(ctx, files, progress)
        save_operator(result.physics, output, frames.metadata)
        save_figure(reports.figure(result), report)
        if table in written:
            targets.write_sources(table, result.table(), frames)
    for line in reports.summary(result):
        say(line)
    say(f"wrote {', '.join(map(str, written[:-1]))} and {written[-1]}")


def calibrated(
    ctx: typer.Context, files: list[Path], progress: Callable[[float], object]
) -> tuple[Any, Any]:
    """The fit that the options of `calibrate` describe, and the `Frames` that it was made from."""
    from pnp_sv.pipeline import targets

    (fit, _, settings), (frames, found) = _method(ctx), _frames(ctx, files)
    for name, read in ("sources", targets.read_sources), ("exclude", targets.read_excluded):
        found |= {name: read(Path(ctx.params[name]), frames)} if ctx.params[name] else {}
    mosaic = frames.metadata.mosaic
    return fit(frames.light, mosaic=mosaic, progress=progress, **settings, **found), frames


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
    seconds: Annotated[float, option("For adam: how long to run.")] = 120,
    seed: o.Seed = 0,
    axes: o.Axes = None,
    linearize: o.Linearize = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Learn the operator from pairs of sharp and blurred images."""
    from pnp_sv.pipeline.datasets import each_pair
    from pnp_sv.pipeline.keeping import check_operator_name, save_operator
    from pnp_sv.pipeline.outputs import Guard

    check_operator_name(output)
    settings = o.values(ctx, "rank", "max_parameters", "method", "layers", "downsample", "seconds")
    with Guard(ps.io.find_images([sharp, blurred]), overwrite=overwrite).writing(output):
        pairs = each_pair(sharp, blurred, axes=axes, linearize=linearize)
        first = next(pairs)
        lights = tee((x.light[0], y.light[0]) for x, y in chain([first], pairs))
        x, y = (x for x, _ in lights[0]), (y for _, y in lights[1])
        with progress_bar("Learning") as progress:
            physics = ps.learn_operator(x, y, psf_size, seed=seed, progress=progress, **settings)
        save_operator(physics, output, first[1].metadata)
    report = physics.report
    say("{pairs} pairs, rank {rank}, {parameters} parameters".format_map(report))
    say("held-out MSE {held_out_mse:.3g}, of which noise {noise_variance:.3g}".format_map(report))
    say(f"operator error: {physics.error:.2%} of an image's range")
    say(f"wrote {output}")


def _method(ctx: typer.Context) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
    """The fit for the ``--target``, the module that reports on it, and its settings."""
    from pnp_sv.reports import calibration, chart

    given, settings = ctx.params, o.values(ctx, "psf_size", "saturation")
    if given["target"] == "edges":
        for name in (*_FOR_POINTS, *_LENS):
            if given[name]:
                raise ValueError(
                    f"--{name.replace('_', '-')} is for points, not for --target edges"
                )
        return ps.calibration.fit_chart, chart, settings
    if given["target"] != "points":
        raise ValueError(f"got --target {given['target']}; give points or edges")
    lens = o.values(ctx, *_LENS)
    if None not in lens.values():
        settings["lens"] = ps.SeidelLens(**lens)
    elif {*lens.values()} != {None}:
        raise ValueError("to fit a lens, give all of --wavelength, --f-number and --pixel-size")
    settings |= o.values(ctx, "psf_depth", "bead_diameter")
    return ps.calibration.fit_beads, calibration, settings


def _frames(ctx: typer.Context, files: list[Path]) -> tuple[Any, dict[str, Any]]:
    """The `Frames` of the files, and the settings that say so if they are Z stacks."""
    from pnp_sv.pipeline.datasets import read_frames

    given = ctx.params
    if (voxel := o.voxel(text := given["voxel_size"])) and len(voxel) != 3:
        raise ValueError(f"got --voxel-size {text}; give Z,Y,X in µm, such as 0.3,0.1,0.1")
    # A voxel's depth says that a stack whose axis has no name is along Z.
    depth = "ZQ" if voxel else "Z"
    frames = read_frames(files, depth=depth, **o.values(ctx, "axes", "mosaic", "linearize"))
    if frames.light.ndim == 4:
        if voxel or given["psf_depth"]:
            raise ValueError(
                f"--voxel-size and --psf-depth are for Z stacks, and {files[0]} is not one; "
                "if it is, give its --axes, such as ZYX"
            )
        return frames, {}
    if given["target"] == "edges":
        raise ValueError(f"{files[0]} is a Z stack; give the chart's plane in focus")
    if not (voxel or frames.voxel_size):
        unknown = f"{files[0]} does not state its voxel size"
        if given["bead_diameter"]:
            raise ValueError(f"{unknown}, which --bead-diameter needs; give --voxel-size Z,Y,X")
        say(f"{unknown}, so the operator fits only stacks of the same Z step; see --voxel-size")
    return frames, {"volume": True, "voxel_size": voxel or frames.voxel_size}
