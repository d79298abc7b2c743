"""Carrying out a `CalibrateJob`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pnp_sv as ps
from pnp_sv.base.notes import note
from pnp_sv.physics.export import without_deepinv
from pnp_sv.pipeline.batch import images_among
from pnp_sv.pipeline.datasets import Frames, read_frames
from pnp_sv.pipeline.job import CalibrateJob
from pnp_sv.pipeline.operator_files import check_operator_name, save_operator
from pnp_sv.pipeline.outputs import Guard, side_files
from pnp_sv.pipeline.runners.observer import Observer
from pnp_sv.pipeline.targets import read_excluded, read_sources, write_sources
from pnp_sv.reports import calibration as point_reports
from pnp_sv.reports import chart as chart_reports
from pnp_sv.reports.figures import save_figure


class WrittenCalibration(NamedTuple):
    """Lines of text that describe a calibration, and the files that it was written to."""

    summary: list[str]
    paths: list[Path]


def run_calibrate(job: CalibrateJob, observer: Observer) -> WrittenCalibration:
    """Fit the operator. Write it with a report picture and, for points, a table of the sources."""
    of_points = job.target == "points"
    reports: Any = point_reports if of_points else chart_reports
    files = images_among(job.images, job.input_files)
    check_operator_name(job.output)
    extras = side_files(job.output)
    outputs = [job.output, extras["report"]]
    if of_points:
        outputs.append(extras["sources"])

    with Guard([*files, *job.input_files], overwrite=job.overwrite).writing(*outputs):
        with observer.progress("Calibrating") as progress:
            calibration, frames = fit_calibration(job, files, progress)
        save_operator(calibration.physics, job.output, frames.metadata)
        save_figure(reports.figure(calibration), extras["report"])
        if of_points:
            write_sources(extras["sources"], calibration.table(), frames)
    return WrittenCalibration(list(reports.summary(calibration)), outputs)


def fit_calibration(
    job: CalibrateJob, files: list[Path], progress: Callable[[float], object]
) -> tuple[Any, Frames]:
    """The result of `fit_beads` or `fit_chart` on ``files``, and the frames that were read."""
    lens = _lens(job)
    frames = _read_pictures(job, files)
    sources = read_sources(job.sources, frames) if job.sources else None
    exclude = read_excluded(job.exclude, frames) if job.exclude else None
    if job.target == "edges":
        chart = without_deepinv(ps.calibration.fit_chart)(
            frames.light,
            psf_size=job.psf_size,
            saturation=job.saturation,
            mosaic=frames.metadata.mosaic,
            exclude=exclude,
            progress=progress,
        )
        return chart, frames
    points = without_deepinv(ps.calibration.fit_beads)(
        frames.light,
        sources=sources,
        exclude=exclude,
        volume=frames.are_volumes,
        voxel_size=job.reading.voxel_size or frames.voxel_size,
        psf_size=job.psf_size,
        psf_depth=job.psf_depth,
        bead_diameter=job.bead_diameter,
        lens=lens,
        saturation=job.saturation,
        mosaic=frames.metadata.mosaic,
        progress=progress,
    )
    return points, frames


def _lens(job: CalibrateJob) -> "ps.SeidelLens | None":
    """The lens whose aberrations are to be fitted, if the job describes one."""
    if job.wavelength is None or job.f_number is None or job.pixel_size is None:
        return None
    return ps.SeidelLens(
        wavelength=job.wavelength, f_number=job.f_number, pixel_size=job.pixel_size
    )


def _read_pictures(job: CalibrateJob, files: list[Path]) -> Frames:
    """Read planes or Z stacks, and check that the job's settings suit what they turn out to be."""
    reading = job.reading
    frames = read_frames(
        files,
        # A given voxel size says that a stack along an unnamed axis is along Z too.
        depth_axes="ZQ" if reading.voxel_size else "Z",
        axes=reading.axes,
        mosaic=reading.mosaic,
        linearize=reading.linearize,
    )
    if not frames.are_volumes:
        if reading.voxel_size or job.psf_depth:
            raise ValueError(
                f"--voxel-size and --psf-depth are for Z stacks, and {files[0]} is not one; "
                "if it is, give its --axes, such as ZYX"
            )
    elif job.target == "edges":
        raise ValueError(f"{files[0]} is a Z stack; give the chart's plane in focus")
    elif not (reading.voxel_size or frames.voxel_size):
        unknown = f"{files[0]} does not state its voxel size"
        if job.bead_diameter:
            raise ValueError(f"{unknown}, which --bead-diameter needs; give --voxel-size Z,Y,X")
        note(f"{unknown}, so the operator fits only stacks of the same Z step; see --voxel-size")
    return frames
