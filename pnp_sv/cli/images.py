"""The commands that turn images into images."""

import shutil
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import pnp_sv as ps
from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar, say
from pnp_sv.cli.options import option

solving = partial(option, rich_help_panel="The solver")


def deblur(
    ctx: typer.Context,
    images: o.Images,
    psf: o.Psf,
    output: o.Output,
    positions: o.Positions = None,
    grid: o.Grid = None,
    boundary: o.Boundary = None,
    normalize: o.Normalize = True,
    offset: o.Offset = None,
    binning: o.Binning = 1,
    psf_background: o.PsfBackground = 0,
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
    resolution: Annotated[float, solving("Restore to a round spot of this FWHM, in pixels.")] = 0,
    background: Annotated[float, solving("A level that is not from the scene, to take off.")] = 0,
    saturation: Annotated[
        float | None, solving("Pixels at or above this are clipped. By default detected.")
    ] = None,
    mask: Annotated[
        Path | None, solving("An image that is 0 where pixels are to be left out.")
    ] = None,
    device: o.Device = "auto",
    memory: Annotated[
        str, option("A plane that would need more than this is solved in blocks.")
    ] = "1.5GiB",
    scheduler: Annotated[
        str | None, option("A dask.distributed cluster to solve on.", metavar="ADDRESS")
    ] = None,
    axes: o.Axes = None,
    dtype: o.Dtype = None,
    suffix: o.Suffix = None,
    linearize: o.Linearize = None,
    preview: Annotated[
        bool, o.files("Also write a before-and-after picture.", "--preview")
    ] = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Restore images that were blurred by a known PSF field."""
    from pnp_sv.pipeline.batch import check_output
    from pnp_sv.pipeline.blocks import in_bytes
    from pnp_sv.pipeline.workers import blocks_folder, workers_at
    from pnp_sv.registry import make_solver, solver_class
    from pnp_sv.reports.figures import comparison_figure, save_figure

    solver_class(solver)
    in_bytes(memory)
    settings = o.values(ctx, "denoiser", "strength", "iterations", "saturation", "device")
    settings |= {"any_operator": any_operator or None, "noise": o.noise_model(noise)}
    recorded = {"background": background, "resolution": resolution}
    record = {"psf": psf.name, "weights": weights and weights.name, **recorded}
    used = None if mask is None else ps.read_image(mask, large=True).planes[0] != 0
    built: list[ps.Solver] = []  # One solver, and so one denoiser, serves every image.

    def restore(source: Path, target: Path, image: ps.Image, physics: ps.BlurOperator) -> ps.Image:
        picture = target.with_name(target.name + ".preview.png")
        if preview:
            check_output(picture, overwrite=overwrite, inputs=[source, psf])
        if not built:
            built.append(make_solver(solver, physics, weights=weights, **settings, **recorded))
        with progress_bar(source.name) as progress:
            result = ps.pipeline.deblur_image(
                image,
                built[0].through(physics),
                weights=used,
                linearize=linearize,
                memory=memory,
                workers=workers,
                checkpoint=blocks_folder(target),
                record=record,
                progress=progress,
            )
        if preview:
            middle = tuple(n // 2 for n in image.stack.shape[:-3])
            both = {"Before": image, "After": result}
            planes = {name: i.stack[middle][: i.colours] for name, i in both.items()}
            save_figure(comparison_figure(planes), picture)
        return result

    with workers_at(scheduler) as workers:
        _process(ctx, restore, [mask, weights], large=True, at_once=workers.files_at_once)


def simulate(
    ctx: typer.Context,
    images: o.Images,
    psf: o.Psf,
    output: o.Output,
    positions: o.Positions = None,
    grid: o.Grid = None,
    boundary: o.Boundary = None,
    normalize: o.Normalize = True,
    offset: o.Offset = None,
    binning: o.Binning = 1,
    psf_background: o.PsfBackground = 0,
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
) -> None:
    """Blur sharp images through a PSF field."""
    sensor, record = o.noise_model(noise), {"psf": psf.name}
    blur = partial(ps.pipeline.blur_image, noise=sensor, seed=seed, linearize=linearize)
    _process(ctx, lambda source, target, image, physics: blur(image, physics, record=record), [])


def _process(
    ctx: typer.Context,
    transform: Callable[[Path, Path, "ps.Image", "ps.BlurOperator"], "ps.Image"],
    inputs: list[Path | None],
    *,
    large: bool = False,
    at_once: int = 1,
) -> None:
    """Read, transform and write each image, with the options that both commands have."""
    from pnp_sv.io.files import check_writable
    from pnp_sv.pipeline.batch import plan, run_batch
    from pnp_sv.pipeline.workers import blocks_folder

    given = ctx.params
    psf, positions = Path(given["psf"]), given["positions"] and Path(given["positions"])
    images, output = [Path(image) for image in given["images"]], Path(given["output"])
    overwrite, dtype, others = given["overwrite"], given["dtype"], [psf, positions, *inputs]
    jobs, batch = plan(images, output, overwrite=overwrite, suffix=given["suffix"], others=others)
    settings = o.values(ctx, "boundary", "normalize", "binning", "psf_background")
    settings |= {name: o.pair(name, given[name]) for name in ("grid", "offset")}
    blur = ps.pipeline.OperatorSource(psf=psf, positions=positions, **settings)
    files = threading.Lock()  # Threads solve side by side, but read and write one at a time.

    def work(source: Path, target: Path) -> None:
        with files:
            image = ps.read_image(source, axes=given["axes"], large=large)
            check_writable(target, image, dtype)
            physics = blur.operator(image)
        result = transform(source, target, image, physics)
        with files:
            ps.write_image(target, result, dtype=dtype, overwrite=overwrite)
            shutil.rmtree(blocks_folder(target), ignore_errors=True)
            say(f"wrote {target}")

    if not batch:
        work(*jobs[0])
        return
    count = run_batch(jobs, work, overwrite=overwrite, at_once=at_once)
    say("{written} written, {skipped} skipped as already done, {failed} failed".format_map(count))
    if count["failed"]:
        raise typer.Exit(1)
