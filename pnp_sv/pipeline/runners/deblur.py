"""Carrying out a `DeblurJob` on files."""

import threading
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import pnp_sv as ps
from pnp_sv.base.notes import collected_notes
from pnp_sv.io import Image
from pnp_sv.io.formats import FORMATS, extension
from pnp_sv.io.lazy import lazy_index
from pnp_sv.io.writing import check_writable
from pnp_sv.physics import BlurOperator
from pnp_sv.pipeline.batch import ResultFiles, Tally, check_suffix, images_among
from pnp_sv.pipeline.blocks.assembly import result_template
from pnp_sv.pipeline.blocks.executors import Workers, workers_at
from pnp_sv.pipeline.job import DeblurJob
from pnp_sv.pipeline.operators import OperatorSource
from pnp_sv.pipeline.outputs import Guard, side_files
from pnp_sv.pipeline.runners.deblurrer import Deblurrer, estimate_findings
from pnp_sv.pipeline.runners.each_image import ImageLoop, observed_operator
from pnp_sv.pipeline.runners.image_files import checkpoint_folder, read_input, write_result
from pnp_sv.pipeline.runners.observer import Observer

_drawing = threading.Lock()  # Matplotlib is not safe in several threads.


def run_deblur(job: DeblurJob, observer: Observer) -> Tally:
    """Restore each image of the job, or fuse them all, and write the results."""
    deblurrer = Deblurrer(job)
    sources = [deblurrer.operator_source(blur) for blur in job.blurs]
    with workers_at(job.compute.scheduler) as workers:
        if job.fuse:
            _fuse(deblurrer, workers, observer, sources)
            return Tally(written=1)
        return ImageLoop(
            job,
            sources[0],
            partial(_restore_and_draw, deblurrer, workers, observer),
            observer,
            extras=partial(_extra_outputs, job),
            large=True,
            threads=workers.files_at_once,
        ).run()


def _fuse(
    deblurrer: Deblurrer, workers: Workers, observer: Observer, sources: list[OperatorSource]
) -> None:
    """Write one result for all the job's images. There is one source for each, or one for all."""
    job = deblurrer.job
    paths = images_among(job.images, job.input_files)
    if len(paths) == 1:
        raise ValueError(f"--fuse needs several frames of one scene, and got only {paths[0]}")
    if len(sources) not in (1, len(paths)):
        raise ValueError(
            f"got {len(paths)} images and --psf {len(sources)} times; give one for all, or one for "
            "each in their order"
        )
    if job.output.save_psf is not None:
        raise ValueError("--save-psf keeps one operator, and --fuse has one for each image")
    target = job.output.path
    check_suffix(target, job.output.suffix)

    files = ResultFiles(paths[0], target, _extra_outputs(job, target))
    guard = Guard([*paths, *job.input_files], overwrite=job.output.overwrite)
    with guard.writing(*files.outputs):
        images = [read_input(path, job.reading, large=True) for path in paths]
        check_writable(target, result_template(images[0]), job.dtype)
        operators, records = [], []
        for source, path, image in zip(cycle(sources), paths, images):
            operators.append(observed_operator(source, [image], path.name, observer))
            records.append({"image": path.name} | source.record(image))
        record = {"fused": records}
        result = _restore_and_draw(deblurrer, workers, observer, files, images, operators, record)
        write_result(files, result, job.dtype)
        observer.wrote(files.outputs)


def _extra_outputs(job: DeblurJob, target: Path) -> dict[str, Path]:
    """The further outputs that the job asks for, and that the result's format cannot hold."""
    ending = extension(target)
    if not ending:
        return {}
    wanted = {
        "preview": job.output.preview,
        "report": job.output.report,
        "uncertainty": job.uncertainty,
    }
    return {
        name: path
        for name, path in side_files(target).items()
        if wanted[name] and name not in FORMATS[ending].keeps
    }


def _restore_and_draw(
    deblurrer: Deblurrer,
    workers: Workers,
    observer: Observer,
    files: ResultFiles,
    image: Image | list[Image],
    physics: BlurOperator | list[BlurOperator],
    record: dict[str, Any],
) -> Image:
    """Restore an image, or fuse a list of them, and write any preview and report."""
    name = files.source.name
    residuals: list[Image] = []
    with observer.progress(name) as progress, collected_notes(log=True) as notes:
        result = deblurrer.deblur(
            image,
            physics,
            record=record,
            name=str(files.source),
            progress=progress,
            residual=residuals.append if "report" in files.extras else None,
            workers=workers,
            checkpoint=checkpoint_folder(files.target),
        )

    # Fused frames are shown by the first of them.
    before = image[0] if isinstance(image, list) else image
    blur = physics[0] if isinstance(physics, list) else physics
    with _drawing:
        if path := files.extras.get("preview"):
            _write_preview(path, before, result, blur)
        if path := files.extras.get("report"):
            # A report gets passed on to others, so it names the file without its folders.
            lines = [text.replace(str(files.source), name) for text in notes]
            lines = estimate_findings(blur, record) + lines
            ps.pipeline.write_report(
                path, before, result, residuals[0], blur, name=name, notes=lines
            )
    return result


def _write_preview(path: Path, before: Image, after: Image, physics: BlurOperator) -> None:
    """Draw the middle plane of both images, or views of their middle volume (green, if RGB)."""
    from pnp_sv.reports.figures import save_figure
    from pnp_sv.reports.previews import comparison_figure, views_figure

    if len(physics.shape) == 3:
        before, after = before.as_volumes(), after.as_volumes()
    middle = tuple(size // 2 for size in before.stack_shape)
    planes = {"Before": before.plane(middle), "After": after.plane(middle)}
    if before.depth:
        volumes = {
            title: lazy_index(colours, [before.colours // 2]) for title, colours in planes.items()
        }
        figure = views_figure(volumes, physics.voxel_size, same_scale=False)
    else:
        figure = comparison_figure(planes)
    save_figure(figure, path)
