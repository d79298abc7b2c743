"""Reading, transforming and writing the files of `deblur` and `simulate`."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import typer
from PIL.ExifTags import Base

import pnp_sv as ps
from pnp_sv.base.atomic import beside, remove
from pnp_sv.cli import blur
from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar, say
from pnp_sv.io.exif import exif_tags, orientation_alone
from pnp_sv.io.lazy import mapped
from pnp_sv.io.writing import check_writable, value_scale
from pnp_sv.pipeline.batch import Batch, Extras, Job, check_suffix, images_among
from pnp_sv.pipeline.blocks.assembly import outline
from pnp_sv.pipeline.estimation import summary
from pnp_sv.pipeline.keeping import check_operator_name, keeping, save_operator
from pnp_sv.pipeline.operators import OperatorSource
from pnp_sv.pipeline.outputs import Guard

# These options say where files are and how work is shared out. They do not make it another job.
_PLACES = {"images", "output", "suffix", "overwrite", "preview", "report", "save_psf"}
_PLACES |= {"scheduler", "device", "memory"}

#: From a job, its image, its operator and what the history says of that, to the result. Frames
#: that are fused come as a list of images and a list of operators.
Transform = Callable[[Job, Any, Any, dict[str, Any]], ps.Image]


def each_image(
    ctx: typer.Context,
    source: OperatorSource,
    transform: Transform,
    inputs: dict[str, Path | None],
    *,
    extras: Extras = lambda target: {},
    large: bool = False,
    at_once: int = 1,
) -> None:
    """Give each image a result of its own. ``inputs`` are other files that decide it."""
    given, read = ctx.params, partial(_read, ctx, large=large)
    inputs = inputs | {"psf": _file(source), "positions": source.positions}
    if kept := given["save_psf"] and Path(given["save_psf"]):
        check_operator_name(kept)
    batch = Batch(
        list(map(Path, given["images"])),
        Path(given["output"]),
        others={name: path for name, path in inputs.items() if path},
        settings=o.values(ctx, *given.keys() - _PLACES),
        extras=extras,
        operator=kept,
        **o.values(ctx, "overwrite", "suffix"),
    )
    files = threading.Lock()  # Threads solve side by side, but read and write one at a time.

    def work(job: Job) -> None:
        with files:
            image = read(job.source)
            check_writable(job.target, outline(image), given["dtype"])
            physics = one(image) if one else _operator(source, job.source.name, image)
            record = source.record(image)
        result = transform(job, image, physics, record)
        with files:
            if "operator" in job.extras:
                save_operator(physics, job.extras["operator"], image.metadata)
            _write(ctx, job, result)

    build = partial(_operator, source, "all images")
    shared = None if batch.single else kept
    with keeping(shared, batch, source, read, build) if shared else nullcontext() as one:
        batch.run(work, at_once)
    if kept and batch.count["failed"] < len(batch.jobs):
        say(f"the operator is in {kept}")
    if not batch.single:
        counts = "{written} written, {skipped} skipped as already done, {failed} failed"
        say(counts.format_map(batch.count))
    if batch.count["failed"]:
        raise typer.Exit(1)


def all_images(
    ctx: typer.Context,
    sources: list[OperatorSource],
    transform: Transform,
    inputs: dict[str, Path | None],
    *,
    extras: Extras,
) -> None:
    """Make one result of all the images. Each has its own source, unless there is only one."""
    given, target = ctx.params, Path(ctx.params["output"])
    named = [*inputs.values(), *map(_file, sources), sources[0].positions]
    others = [path for path in named if path]
    paths = images_among(list(map(Path, given["images"])), others)
    if len(paths) == 1:
        raise ValueError(f"--fuse needs several frames of one scene, and got only {paths[0]}")
    if len(sources) not in (1, len(paths)):
        raise ValueError(
            f"got {len(paths)} images and --psf {len(sources)} times; give one for all, or one for "
            "each in their order"
        )
    if given["save_psf"] is not None:
        raise ValueError("--save-psf keeps one operator, and --fuse has one for each image")
    check_suffix(target, given["suffix"])
    job = Job(paths[0], target, extras(target))
    with Guard([*paths, *others], overwrite=given["overwrite"]).writing(
        target, *job.extras.values()
    ):
        images = [_read(ctx, path, large=True) for path in paths]
        check_writable(target, outline(images[0]), given["dtype"])
        operators, records = [], []
        for source, path, image in zip(cycle(sources), paths, images):
            operators.append(_operator(source, path.name, image))
            records.append({"image": path.name} | source.record(image))
        _write(ctx, job, transform(job, images, operators, {"fused": records}))


def described(ctx: typer.Context, image: ps.Image) -> ps.Image:
    """With the sizes that the options give."""
    voxel = blur.voxel(ctx) or ()
    geometry: dict[str, Any] = {"pixel_size": voxel[-2:]} if voxel else {}
    geometry |= {"z_step": voxel[0]} if len(voxel) == 3 else {}
    return replace(image, metadata=replace(image.metadata, **geometry))


def _read(ctx: typer.Context, path: Path, *, large: bool) -> ps.Image:
    given = ctx.params
    image = ps.read_image(path, axes=given["axes"], mosaic=given.get("mosaic"), large=large)
    return described(ctx, image)


def _operator(source: OperatorSource, name: str, *images: ps.Image) -> ps.BlurOperator:
    """The images' operator. Of one that is estimated, what was found is told."""
    if not source.estimates:
        return source.operator(*images)
    with progress_bar(f"{name}: the blur") as progress:
        physics = source.operator(*images, progress=progress)
    for line in summary(physics):
        say(f"{name}: {line}")
    return physics


def _write(ctx: typer.Context, job: Job, result: ps.Image) -> None:
    # The guard has decided what may be replaced.
    if apart := job.extras.get("uncertainty"):
        scale = value_scale(result, job.target, ctx.params["dtype"])
        ps.write_image(apart, _as_errors(result, scale), overwrite=True)
        result = replace(result, uncertainty=None)
    ps.write_image(job.target, result, dtype=ctx.params["dtype"], overwrite=True)
    remove(beside(job.target, "blocks"))
    say(f"wrote {', '.join(map(str, [job.target, *job.extras.values()]))}")


def _as_errors(result: ps.Image, scale: float) -> ps.Image:
    """Standard deviations with the result's geometry, and without its encoding and its header.

    They are in the units of the result's file, whose values are multiplied by ``scale``.
    """
    spread = mapped(result.uncertainty, np.float32, lambda values: values * scale)
    history = *result.metadata.history, "pnp-sv: one standard deviation of that result"
    plain: dict[str, Any] = {"srgb": False, "curve": None, "icc_profile": None, "black": None}
    orientation = exif_tags(result.metadata.exif).get(Base.Orientation)
    plain |= {"exif": orientation_alone(orientation), "white": result.white * scale}
    native = {
        k: v for k, v in result.metadata.native.items() if not k.startswith(("fits", "photo"))
    }
    return ps.Image(
        spread, result.axes, replace(result.metadata, history=history, native=native, **plain)
    )


def _file(source: OperatorSource) -> Path | None:
    return source.psf if isinstance(source.psf, Path) else None
