"""The commands that turn images into images."""

import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar, say

if TYPE_CHECKING:
    from pnp_sv.io import Image
    from pnp_sv.physics import BlurOperator
    from pnp_sv.pipeline.batch import Job

SOLVER = "The solver"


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
    solver: Annotated[
        str, Option(help="dpir, hqs, red, fista, rl, wiener or shivanet.", rich_help_panel=SOLVER)
    ] = "dpir",
    denoiser: Annotated[
        str | None,
        Option(
            help="A prior's name, such as drunet or tv, or a trained file.", rich_help_panel=SOLVER
        ),
    ] = None,
    weights: Annotated[
        Path | None, Option(help="A local file of a network's weights.", rich_help_panel=SOLVER)
    ] = None,
    any_operator: Annotated[
        bool,
        Option(
            "--any-operator",
            help="Let shivanet use weights that were trained for another operator.",
            rich_help_panel=SOLVER,
        ),
    ] = False,
    strength: Annotated[
        float, Option(help="Above 1 is smoother, below 1 sharper.", rich_help_panel=SOLVER)
    ] = 1.0,
    noise: Annotated[
        str | None,
        Option(
            help="A standard deviation, or gain=G,read_noise=R,offset=O. By default estimated.",
            rich_help_panel=SOLVER,
        ),
    ] = None,
    iterations: Annotated[
        int | None, Option(help="By default the solver decides.", rich_help_panel=SOLVER)
    ] = None,
    resolution: Annotated[
        float,
        Option(help="Restore to a round spot of this FWHM, in pixels.", rich_help_panel=SOLVER),
    ] = 0,
    background: Annotated[
        float,
        Option(help="A level that is not from the scene, to take off.", rich_help_panel=SOLVER),
    ] = 0,
    saturation: Annotated[
        float | None,
        Option(
            help="Pixels at or above this are clipped. By default detected.", rich_help_panel=SOLVER
        ),
    ] = None,
    mask: Annotated[
        Path | None,
        Option(help="An image that is 0 where pixels are to be left out.", rich_help_panel=SOLVER),
    ] = None,
    device: o.Device = "auto",
    memory: Annotated[
        str, Option(help="A plane that would need more than this is solved in blocks.")
    ] = "1.5GiB",
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="A dask.distributed cluster to solve on.")
    ] = None,
    axes: o.Axes = None,
    dtype: o.Dtype = None,
    suffix: o.Suffix = None,
    linearize: o.Linearize = None,
    preview: Annotated[
        bool,
        Option("--preview", help="Also write a before-and-after picture.", rich_help_panel=o.FILES),
    ] = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Restore images that were blurred by a known PSF field."""
    from pnp_sv.io import read_image
    from pnp_sv.pipeline import deblur_image
    from pnp_sv.pipeline.batch import check_output
    from pnp_sv.pipeline.blocks import in_bytes
    from pnp_sv.pipeline.workers import blocks_folder, workers_at
    from pnp_sv.registry import Solver, make_solver, solver_class
    from pnp_sv.reports.figures import comparison_figure, save_figure

    solver_class(solver)
    in_bytes(memory)
    settings: dict[str, Any] = {
        "denoiser": denoiser,
        "weights": weights,
        "any_operator": any_operator or None,
        "strength": strength,
        "iterations": iterations,
    }
    settings |= {
        "noise": o.noise_model(noise),
        "background": background,
        "resolution": resolution,
        "saturation": saturation,
    }
    record = {
        "psf": psf.name,
        "weights": weights and weights.name,
        "background": background,
        "resolution": resolution,
    }
    used = None if mask is None else read_image(mask, large=True).planes[0] != 0
    built: list[Solver] = []

    def restore(job: "Job", image: "Image", physics: "BlurOperator") -> "Image":
        picture = job.target.with_name(job.target.name + ".preview.png")
        if preview:
            check_output(picture, overwrite=overwrite, inputs=[job.source, psf])
        if not built:
            built.append(make_solver(solver, physics, device=device, **settings))
        with progress_bar(
            job.source.name, shown=threading.current_thread() is threading.main_thread()
        ) as progress:
            result = deblur_image(
                image,
                built[0].through(physics),
                weights=used,
                linearize=linearize,
                memory=memory,
                workers=workers,
                checkpoint=blocks_folder(job.target),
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
        _process(ctx.params, restore, [mask, weights], large=True, at_once=workers.files_at_once)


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
        Option(help="A standard deviation, or gain=G,read_noise=R,offset=O. By default none."),
    ] = None,
    seed: o.Seed = 0,
    axes: o.Axes = None,
    dtype: o.Dtype = None,
    suffix: o.Suffix = None,
    linearize: o.Linearize = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Blur sharp images through a PSF field."""
    from pnp_sv.pipeline import blur_image

    sensor, record = o.noise_model(noise), {"psf": psf.name}

    def blur(job: "Job", image: "Image", physics: "BlurOperator") -> "Image":
        return blur_image(
            image, physics, noise=sensor, seed=seed, linearize=linearize, record=record
        )

    _process(ctx.params, blur, [])


def _process(
    given: dict[str, Any],
    transform: Callable[["Job", "Image", "BlurOperator"], "Image"],
    inputs: list[Path | None],
    *,
    large: bool = False,
    at_once: int = 1,
) -> None:
    """Read, transform and write each image, with the options that both commands have."""
    from pnp_sv.io import read_image, write_image
    from pnp_sv.io.files import check_writable
    from pnp_sv.pipeline import OperatorSource
    from pnp_sv.pipeline.batch import plan, run_batch
    from pnp_sv.pipeline.workers import blocks_folder

    psf, positions = Path(given["psf"]), given["positions"] and Path(given["positions"])
    overwrite, dtype = given["overwrite"], given["dtype"]
    jobs, batch = plan(
        [Path(image) for image in given["images"]],
        Path(given["output"]),
        overwrite=overwrite,
        suffix=given["suffix"],
        others=[psf, positions, *inputs],
    )
    source = OperatorSource(
        psf=psf,
        positions=positions,
        grid=o.pair("grid", given["grid"]),
        offset=o.pair("offset", given["offset"]),
        **{name: given[name] for name in ("boundary", "normalize", "binning", "psf_background")},
    )

    files = threading.Lock()  # Only the solving is shared out.

    def work(job: "Job") -> None:
        with files:
            image = read_image(job.source, axes=given["axes"], large=large)
            check_writable(job.target, image, dtype)
            physics = source.operator(image)
        result = transform(job, image, physics)
        with files:
            write_image(job.target, result, dtype=dtype, overwrite=overwrite)
            shutil.rmtree(blocks_folder(job.target), ignore_errors=True)
            say(f"wrote {job.target}")

    if not batch:
        work(jobs[0])
        return
    outcome = run_batch(jobs, work, overwrite=overwrite, at_once=at_once)
    say(
        f"{len(outcome.done)} written, {len(outcome.skipped)} skipped as already done, "
        f"{len(outcome.failed)} failed"
    )
    if outcome.failed:
        raise typer.Exit(1)
