"""What surrounds the training of a network: its schedule, its guarded files and its data."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pnp_sv as ps
from pnp_sv.base.atomic import resolve_parent
from pnp_sv.base.devices import pick_device
from pnp_sv.io import find_images
from pnp_sv.io.reading import read_planes
from pnp_sv.physics import BlurOperator
from pnp_sv.physics.export import without_deepinv
from pnp_sv.pipeline.datasets import read_pairs
from pnp_sv.pipeline.job import TrainJob
from pnp_sv.pipeline.outputs import Guard
from pnp_sv.pipeline.settings import BlurSettings
from pnp_sv.training.processes import Processes
from pnp_sv.training.schedule import Schedule

if TYPE_CHECKING:
    from pnp_sv.training.pairs import Pairs

_DEFAULT_MINUTES = 10  # The budget of a job that states none.


class TrainingSetup(NamedTuple):
    """What a trainer needs of a job, and whether this process is the one that writes the files."""

    schedule: Schedule
    checkpoint: Path
    writes_files: bool


@contextmanager
def guarded_training(job: TrainJob) -> Iterator[TrainingSetup]:
    """Hold the job's output and its checkpoint while a trainer runs."""
    minutes = _DEFAULT_MINUTES if job.steps is None and job.minutes is None else job.minutes
    schedule = Schedule(
        steps=job.steps, minutes=minutes, learning_rate=job.learning_rate, seed=job.seed
    )
    checkpoint = job.checkpoint or Path(f"{job.output}.checkpoint")
    inputs = find_images(filter(None, [*job.other_inputs, *job.images]), recursive=True)
    writes_files = Processes.from_launcher().is_main
    with ExitStack() as guards:
        if writes_files:
            if resolve_parent(job.output) == resolve_parent(checkpoint):
                raise ValueError(
                    f"got {job.output} as output and as checkpoint; give each its own name"
                )
            guards.enter_context(Guard(inputs, overwrite=job.overwrite).writing(job.output))
            # The trainer replaces a checkpoint only after it has checked that it is from this run.
            guards.enter_context(Guard(inputs, overwrite=True).writing(checkpoint))
        yield TrainingSetup(schedule, checkpoint, writes_files)


@dataclass(frozen=True, kw_only=True)
class PairSettings:
    """The operator that a network is trained for, and the image pairs that it learns from.

    Attributes:
        blur: A PSF file or a saved operator, for a frame of this ``shape``.
        problem: The name of a reference problem, in place of a ``blur``.
        blurred: The job's images as they were measured. By default they are simulated.
        noise: The noise to simulate, as a fraction of the range: one level, or the ends of a span.
        seidel_spread: Simulate lenses whose coefficients are off by up to this fraction.
        scenes: How many synthetic scenes of each kind to add to the images.
    """

    blur: BlurSettings | None
    shape: tuple[int, ...] | None
    problem: str | None
    blurred: Path | None
    noise: Sequence[float] | None
    seidel_spread: float
    channels: int | None
    scenes: int
    device: str


def training_pairs(images: Sequence[Path], settings: PairSettings) -> "tuple[BlurOperator, Pairs]":
    """The operator to train for, and the measured or simulated pairs of the sharp ``images``."""
    from pnp_sv.training.pairs import (
        DEFAULT_NOISE_RANGE,
        MeasuredPairs,
        SimulatedPairs,
        random_lenses,
    )

    if settings.blurred:
        sharp, blurred = read_pairs(images[0], settings.blurred)
        physics = _operator(settings, sharp.light.shape[2:])
        return physics, MeasuredPairs(physics, sharp.light, blurred.light)
    physics = _operator(settings, settings.shape)
    perturbation = settings.seidel_spread
    return physics, SimulatedPairs(
        random_lenses(physics, perturbation) if perturbation else [physics],
        read_planes(images),
        noise=settings.noise or DEFAULT_NOISE_RANGE,
        channels=settings.channels or physics.channels,
        scenes=settings.scenes,
        device=pick_device(settings.device),
    )


def _operator(settings: PairSettings, shape: tuple[int, ...] | None) -> BlurOperator:
    if settings.blur is None:
        return without_deepinv(ps.evaluation.problem)(str(settings.problem)).physics
    return ps.pipeline.OperatorSource(settings.blur).standalone(shape, guess=False)
