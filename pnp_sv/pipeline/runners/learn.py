"""Carrying out a `LearnJob`."""

from itertools import chain, tee

import pnp_sv as ps
from pnp_sv.io import find_images
from pnp_sv.physics import BlurOperator
from pnp_sv.physics.export import without_deepinv
from pnp_sv.pipeline.datasets import iterate_pairs
from pnp_sv.pipeline.job import LearnJob
from pnp_sv.pipeline.operator_files import check_operator_name, save_operator
from pnp_sv.pipeline.outputs import Guard
from pnp_sv.pipeline.runners.observer import Observer


def run_learn(job: LearnJob, observer: Observer) -> BlurOperator:
    """Learn an operator from the job's pairs, save it, and return it."""
    check_operator_name(job.output)
    guard = Guard(find_images([job.sharp, job.blurred]), overwrite=job.overwrite)
    with guard.writing(job.output):
        pairs = iterate_pairs(
            job.sharp, job.blurred, axes=job.reading.axes, linearize=job.reading.linearize
        )
        first_sharp, first_blurred = next(pairs)
        # The fit takes the two sides as separate streams, so that the files are read one by one.
        for_sharp, for_blurred = tee(chain([(first_sharp, first_blurred)], pairs))
        with observer.progress("Learning") as progress:
            physics = without_deepinv(ps.learn_operator)(
                (sharp.light[0] for sharp, _ in for_sharp),
                (blurred.light[0] for _, blurred in for_blurred),
                job.psf_size,
                rank=job.rank,
                max_parameters=job.max_parameters,
                method=job.method,  # type: ignore[arg-type]  # `learn_operator` checks it.
                layers=job.layers,
                downsample=job.downsample,
                seconds=job.seconds,
                seed=job.seed,
                progress=progress,
            )
        save_operator(physics, job.output, first_blurred.metadata)
    return physics
