"""Carrying out a `SimulateJob`."""

import os
import zlib
from typing import Any

import pnp_sv as ps
from pnp_sv.base.atomic import resolve_parent
from pnp_sv.io import Image
from pnp_sv.physics import BlurOperator
from pnp_sv.pipeline.batch import ResultFiles, Tally
from pnp_sv.pipeline.job import SimulateJob
from pnp_sv.pipeline.operators import OperatorSource
from pnp_sv.pipeline.runners.each_image import ImageLoop
from pnp_sv.pipeline.runners.observer import Observer


def run_simulate(job: SimulateJob, observer: Observer) -> Tally:
    """Blur each image of the job, and write the results."""

    def blur(
        files: ResultFiles, image: Image, physics: BlurOperator, record: dict[str, Any]
    ) -> Image:
        seed: int | list[int] = job.seed
        if files.target != job.output.path:
            # In a folder, a file's noise follows its name, and not which other files are there.
            seed = [job.seed, zlib.crc32(os.fsencode(files.target.name))]
        return ps.pipeline.blur_image(
            image,
            physics,
            noise=job.noise,
            seed=seed,
            linearize=job.reading.linearize,
            folder=resolve_parent(files.target).parent,
            record=record,
        )

    source = OperatorSource(job.blurs[0], voxel_size=job.reading.voxel_size)
    return ImageLoop(job, source, blur, observer).run()
