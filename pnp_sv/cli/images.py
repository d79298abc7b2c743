"""The commands that turn images into images."""

import os
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import pnp_sv as ps
from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar, say
from pnp_sv.cli.options import option

# These options say where files are and how work is shared out. They do not make it another job.
_PLACES = {"images", "output", "suffix", "overwrite", "preview", "scheduler", "device", "memory"}

solving = partial(option, rich_help_panel="The solver")


def deblur(
    ctx: typer.Context,
    images: o.Images,
    output: o.Output,
    psf: o.Psf = None,
    positions: o.Positions = None,
    grid: o.Grid = None,
    psf_axes: o.PsfAxes = None,
    planes: o.Planes = False,
    boundary: o.Boundary = None,
    normalize: o.Normalize = True,
    offset: o.Offset = None,
    binning: o.Binning = 1,
    psf_background: o.PsfBackground = 0,
    centre_psf: o.CentrePsf = False,
    na: o.Na = None,
    wavelength: o.Wavelength = None,
    immersion: o.Immersion = None,
    sample: o.Sample = None,
    pinhole: o.Pinhole = None,
    excitation: o.Excitation = None,
    depth: o.Depth = None,
    outward: o.Outward = False,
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
        str | None,
        option("What needs more is solved in blocks. By default 1.5GiB, or 2.5GiB for a volume."),
    ] = None,
    scheduler: Annotated[
        str | None, option("A dask.distributed cluster to solve on.", metavar="ADDRESS")
    ] = None,
    axes: o.Axes = None,
    voxel_size: o.VoxelSize = None,
    mosaic: o.Mosaic = None,
    dtype: o.Dtype = None,
    suffix: o.Suffix = None,
    linearize: o.Linearize = None,
    preview: Annotated[
        bool, o.files("Also write a before-and-after picture.", "--preview")
    ] = False,
    overwrite: o.Overwrite = False,
) -> None:
    """Restore images and volumes, with a known PSF field or the microscope that they describe."""
    from pnp_sv.atomic import beside
    from pnp_sv.pipeline.blocks import in_bytes
    from pnp_sv.pipeline.workers import workers_at
    from pnp_sv.registry import make_solver, solver_class
    from pnp_sv.reports.figures import save_figure

    solver_class(solver)
    if memory is not None:
        in_bytes(memory)
    settings = o.values(ctx, "denoiser", "strength", "iterations", "saturation", "device")
    settings |= {"any_operator": any_operator or None, "noise": o.noise_model(noise)}
    recorded = {"background": background, "resolution": resolution}
    record = {"weights": weights and weights.name, **recorded}
    used = None if mask is None else ps.read_image(mask, large=True)
    built: list[ps.Solver] = []  # One solver, and so one denoiser, serves every image.

    def restore(job: Any, image: ps.Image, physics: ps.BlurOperator) -> ps.Image:
        if not built:
            built.append(make_solver(solver, physics, weights=weights, **settings, **recorded))
        with progress_bar(job.source.name) as progress:
            result = ps.pipeline.deblur_image(
                image,
                built[0].through(physics),
                weights=used,
                linearize=linearize,
                memory=memory,
                workers=workers,
                checkpoint=beside(job.target, "blocks"),
                record=_blur_record(psf, physics) | record,
                progress=progress,
                name=str(job.source),
            )
        if preview:
            save_figure(_preview(image, result, physics), job.extras[0])
        return result

    inputs = {"mask": mask, "weights": weights}
    if denoiser and Path(denoiser).is_file():
        inputs["denoiser"] = Path(denoiser)
    with workers_at(scheduler) as workers:
        extras = [".preview.png"] * preview
        _process(ctx, restore, inputs, extras=extras, large=True, at_once=workers.files_at_once)


def simulate(
    ctx: typer.Context,
    images: o.Images,
    output: o.Output,
    psf: o.Psf = None,
    positions: o.Positions = None,
    grid: o.Grid = None,
    psf_axes: o.PsfAxes = None,
    planes: o.Planes = False,
    boundary: o.Boundary = None,
    normalize: o.Normalize = True,
    offset: o.Offset = None,
    binning: o.Binning = 1,
    psf_background: o.PsfBackground = 0,
    centre_psf: o.CentrePsf = False,
    na: o.Na = None,
    wavelength: o.Wavelength = None,
    immersion: o.Immersion = None,
    sample: o.Sample = None,
    pinhole: o.Pinhole = None,
    excitation: o.Excitation = None,
    depth: o.Depth = None,
    outward: o.Outward = False,
    noise: Annotated[
        str | None,
        option("A standard deviation, or gain=G,read_noise=R,offset=O. By default none."),
    ] = None,
    seed: o.Seed = 0,
    axes: o.Axes = None,
    voxel_size: o.VoxelSize = None,
    dtype: o.Dtype = None,
    suffix: o.Suffix = None,
    linearize: o.Linearize = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Blur sharp images and volumes through a PSF field or a microscope."""
    from pnp_sv.atomic import located

    sensor = o.noise_model(noise)

    def blur(job: Any, image: ps.Image, physics: ps.BlurOperator) -> ps.Image:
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
            record=_blur_record(psf, physics),
        )

    _process(ctx, blur, {})


def _blur_record(psf: Path | None, physics: "ps.BlurOperator") -> dict[str, Any]:
    return {"psf": psf.name} if psf else {"microscope": physics.report["microscope"]}


def _preview(before: "ps.Image", after: "ps.Image", physics: "ps.BlurOperator") -> Any:
    """The middle plane of an image, or views of its middle volume, in green if it is RGB."""
    from pnp_sv.io.lazy import part
    from pnp_sv.reports.figures import comparison_figure, views_figure

    if len(physics.shape) == 3:
        before, after = before.as_volumes(), after.as_volumes()
    middle = tuple(n // 2 for n in before.stack_shape)
    shown = {"Before": before.plane(middle), "After": after.plane(middle)}
    if not before.depth:
        return comparison_figure(shown)
    volumes = {name: part(values, [before.colours // 2]) for name, values in shown.items()}
    return views_figure(volumes, physics.voxel_size, same_scale=False)


def _process(
    ctx: typer.Context,
    transform: Callable[[Any, "ps.Image", "ps.BlurOperator"], "ps.Image"],
    inputs: dict[str, Path | None],
    *,
    extras: Sequence[str] = (),
    large: bool = False,
    at_once: int = 1,
) -> None:
    """Read, transform and write each image, with the options that both commands have."""
    from pnp_sv.atomic import beside, remove
    from pnp_sv.io.writing import check_writable
    from pnp_sv.pipeline.assembly import outline
    from pnp_sv.pipeline.batch import Batch, Job

    given = ctx.params
    inputs = inputs | o.values(ctx, "psf", "positions")
    others = {name: Path(path) for name, path in inputs.items() if path}
    batch = Batch(
        list(map(Path, given["images"])),
        Path(given["output"]),
        others=others,
        settings=o.values(ctx, *given.keys() - _PLACES),
        extras=extras,
        **o.values(ctx, "overwrite", "suffix"),
    )
    settings = o.values(ctx, "boundary", "normalize", "binning", "psf_background")
    settings |= o.values(ctx, "psf_axes", "centre_psf", "planes")
    settings |= {name: o.sides(name, given[name]) for name in ("grid", "offset")}
    voxel = o.voxel(given["voxel_size"]) or ()
    geometry: dict[str, Any] = {"pixel_size": voxel[-2:]} if voxel else {}
    geometry |= {"z_step": voxel[0]} if len(voxel) == 3 else {}
    blur = ps.pipeline.OperatorSource(
        psf=others.get("psf"), positions=others.get("positions"), optics=o.optics(ctx), **settings
    )
    files = threading.Lock()  # Threads solve side by side, but read and write one at a time.

    def work(job: Job) -> None:
        with files:
            image = ps.read_image(
                job.source, axes=given["axes"], mosaic=given.get("mosaic"), large=large
            )
            image = replace(image, metadata=replace(image.metadata, **geometry))
            check_writable(job.target, outline(image), given["dtype"])
            physics = blur.operator(image)
        result = transform(job, image, physics)
        with files:
            # The batch's guard decides what may be replaced.
            ps.write_image(job.target, result, dtype=given["dtype"], overwrite=True)
            remove(beside(job.target, "blocks"))
            say(f"wrote {job.target}")

    count = batch.run(work, at_once)
    if not batch.single:
        say(
            "{written} written, {skipped} skipped as already done, {failed} failed".format_map(
                count
            )
        )
    if count["failed"]:
        raise typer.Exit(1)
