"""The commands that train networks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

import pnp_sv as ps
from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar, say
from pnp_sv.cli.options import option
from pnp_sv.pipeline.job import TrainJob
from pnp_sv.pipeline.parsing import parse_pair
from pnp_sv.pipeline.settings import BlurSettings

app = typer.Typer(
    help="Train a network. Run the same command again to resume.", no_args_is_help=True
)

Sources = Annotated[
    list[Path] | None,
    o.argument("Sharp images, or folders of them. Without any, synthetic scenes serve alone."),
]
Steps = Annotated[int | None, option("The budget in steps.")]
Minutes = Annotated[float | None, option("The budget in minutes. Without either budget, 10.")]
Scenes = Annotated[int, option("Synthetic scenes of each kind.", min=0)]
Unrolled = Annotated[
    bool, option("Train inside DPIR, on random blurs. Best with --start.", "--unrolled")
]
Specimens = Annotated[
    list[Path] | None,
    option("Images or stacks from microscopes and telescopes, or a folder. They may be noisy."),
]
Start = Annotated[Path | None, option("Weights to begin from.")]
Checkpoint = Annotated[Path | None, option("Where progress is kept. By default beside the output.")]


@app.command()
def denoiser(
    output: o.OutputFile,
    images: Sources = None,
    steps: Steps = None,
    minutes: Minutes = None,
    channels: Annotated[int, option("1 for gray, 3 for RGB.")] = 1,
    layer: Annotated[
        str | None, option("Train a small network around this layer, such as conv, window or svt.")
    ] = None,
    search: Annotated[
        int, option("For --layer density: trial runs to find the density.", min=0)
    ] = 7,
    unrolled: Unrolled = False,
    specimens: Specimens = None,
    untie: Annotated[
        bool, option("Free the weights from their symmetry, for a long run.", "--untie")
    ] = False,
    start: Start = None,
    widths: Annotated[
        tuple[int, int, int] | None,
        option("The channels of each level. By default those of --start, or 48 64 96."),
    ] = None,
    learning_rate: float = 1.2e-3,
    batch: Annotated[int, option("Patches a step.", min=1)] = 4,
    patch: Annotated[int, option("Their side, in pixels.", min=16)] = 80,
    scenes: Scenes = 160,
    checkpoint: Checkpoint = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    overwrite: o.Overwrite = False,
) -> None:
    """Train a denoiser like the bundled one or around a layer, for use with --denoiser FILE."""
    from pnp_sv.io.reading import read_planes, read_stacks

    inputs = start, *(specimens or ())
    job = _job(images, output, checkpoint, overwrite, steps, minutes, learning_rate, seed, *inputs)
    with _training(job) as common:
        ps.training.train_denoiser(
            read_planes(job.images),
            output,
            channels=channels,
            layer=layer,
            widths=widths,
            search=search,
            unrolled=unrolled,
            specimens=read_stacks(specimens or ()),
            untie=untie,
            start=start,
            batch=batch,
            patch=patch,
            scenes=scenes,
            device=device,
            **common,
        )


@app.command()
def volumes(
    output: o.OutputFile,
    images: Sources = None,
    steps: Steps = None,
    minutes: Minutes = None,
    unrolled: Unrolled = False,
    specimens: Specimens = None,
    start: Start = None,
    learning_rate: float = 2.5e-3,
    batch: Annotated[int, option("Patches a step.", min=1)] = 1,
    scenes: Annotated[int, option("Generated volumes of each voxel aspect.", min=1)] = 160,
    checkpoint: Checkpoint = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    overwrite: o.Overwrite = False,
) -> None:
    """Train a prior for volumes like the bundled one. Any images are warped through depth."""
    from pnp_sv.io.reading import read_planes, read_stacks

    inputs = start, *(specimens or ())
    job = _job(images, output, checkpoint, overwrite, steps, minutes, learning_rate, seed, *inputs)
    with _training(job) as common:
        planes = read_planes(job.images)
        ps.training.train_volume_prior(
            planes,
            output,
            unrolled=unrolled,
            specimens=read_stacks(specimens or ()),
            start=start,
            batch=batch,
            scenes=scenes,
            device=device,
            **common,
        )


@app.command()
def judge(
    output: o.OutputFile,
    images: Sources = None,
    steps: Steps = None,
    minutes: Minutes = None,
    learning_rate: float = 2.5e-3,
    scenes: Scenes = 60,
    checkpoint: Checkpoint = None,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
) -> None:
    """Train a network like the one by which --psf auto judges PSFs."""
    from pnp_sv.io.reading import read_planes

    job = _job(images, output, checkpoint, overwrite, steps, minutes, learning_rate, seed)
    with _training(job) as common:
        ps.training.train_judge(read_planes(job.images), output, scenes=scenes, **common)


@app.command()
def uncertainty(
    output: o.OutputFile,
    images: Sources = None,
    steps: Steps = None,
    minutes: Minutes = None,
    specimens: Specimens = None,
    start: Start = None,
    cases: Annotated[int, option("Measurements to simulate and restore first.", min=8)] = 3200,
    learning_rate: float = 2e-3,
    scenes: Annotated[int, option("Synthetic scenes of each kind.", min=1)] = 60,
    checkpoint: Checkpoint = None,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
) -> None:
    """Train a network like the one behind --uncertainty."""
    from pnp_sv.io.reading import read_planes, read_stacks

    inputs = start, *(specimens or ())
    job = _job(images, output, checkpoint, overwrite, steps, minutes, learning_rate, seed, *inputs)
    with _training(job) as common:
        planes = read_planes(job.images)
        ps.training.train_uncertainty(
            planes,
            output,
            specimens=read_stacks(specimens or ()),
            start=start,
            cases=cases,
            scenes=scenes,
            **common,
        )


@app.command()
def shivanet(
    output: o.OutputFile,
    images: Sources = None,
    psf: Annotated[Path | None, o.blur("One PSF, a stack, or a saved operator.")] = None,
    problem: Annotated[str | None, o.blur("In place of --psf: quarter-f5 or thesis-f5.")] = None,
    positions: o.Positions = None,
    grid: o.Grid = None,
    shape: o.Shape = None,
    boundary: o.Boundary = None,
    blurred: Annotated[
        Path | None,
        option("The images as measured, under the same names. By default they are simulated."),
    ] = None,
    noise: Annotated[
        list[float] | None,
        option("To simulate, as a share of the range. Give two for a span; by default 5e-5, 0.04."),
    ] = None,
    seidel_spread: Annotated[
        float, option("Simulate lenses whose coefficients are off by up to this share.")
    ] = 0,
    network: Annotated[
        str, option("shivanet, multiwienernet, nafnet, kbnet, pix2pix or cyclegan.")
    ] = "shivanet",
    preset: Annotated[str, option("small, or thesis for a GPU.")] = "small",
    steps: Steps = None,
    minutes: Minutes = None,
    channels: Annotated[
        int | None, option("1 for gray, 3 for RGB. By default the operator's.")
    ] = None,
    learning_rate: Annotated[float | None, option("By default the network's own.")] = None,
    batch: Annotated[int, option("Frames a step, in each process.", min=1)] = 1,
    scenes: Scenes = 40,
    checkpoint: Checkpoint = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    overwrite: o.Overwrite = False,
) -> None:
    """Train a network for one operator, for use with --solver shivanet --weights FILE."""
    from pnp_sv.pipeline.runners.train import PairSettings, training_pairs
    from pnp_sv.training.shivanet import default_learning_rate, train_shivanet

    if (psf is None) == (problem is None):
        raise ValueError("give either --psf or --problem, for the operator to train for")
    if problem and (positions or grid or shape or boundary):
        raise ValueError("a --problem is fixed; options for a PSF file do not apply")
    if blurred and (len(images or []) != 1 or noise or seidel_spread):
        raise ValueError("--blurred takes one folder of sharp images, and nothing to simulate")
    usual_rate = default_learning_rate(network, preset)
    learning_rate = learning_rate or usual_rate
    inputs = psf, positions, blurred
    job = _job(images, output, checkpoint, overwrite, steps, minutes, learning_rate, seed, *inputs)
    blur = None
    if psf is not None:
        blur = BlurSettings(
            psf=psf, positions=positions, grid=parse_pair("grid", grid), boundary=boundary
        )
    pair_settings = PairSettings(
        blur=blur,
        shape=parse_pair("shape", shape),
        problem=problem,
        blurred=blurred,
        noise=noise,
        seidel_spread=seidel_spread,
        channels=channels,
        scenes=scenes,
        device=device,
    )
    with _training(job) as common:
        physics, pairs = training_pairs(job.images, pair_settings)
        train_shivanet(
            physics,
            pairs,
            output,
            network=network,
            preset=preset,
            batch=batch,
            device=device,
            **common,
        )


def _job(
    images: list[Path] | None,
    output: Path,
    checkpoint: Path | None,
    overwrite: bool,
    steps: int | None,
    minutes: float | None,
    learning_rate: float,
    seed: int,
    *other_inputs: Path | None,
) -> TrainJob:
    """Build a job from the options that every command has, and any further files that it reads."""
    return TrainJob(
        images=tuple(images or ()),
        output=output,
        checkpoint=checkpoint,
        overwrite=overwrite,
        steps=steps,
        minutes=minutes,
        learning_rate=learning_rate,
        seed=seed,
        other_inputs=other_inputs,
    )


@contextmanager
def _training(job: TrainJob) -> Iterator[dict[str, Any]]:
    """Guard a training's files and show its progress. Yields the keywords of every trainer."""
    from pnp_sv.pipeline.runners.train import guarded_training
    from pnp_sv.training.trainer import TrainingProgress

    with guarded_training(job) as setup, progress_bar("Training") as progress:

        def show(state: TrainingProgress) -> None:
            progress(state.fraction)
            if state.score is not None:
                say(f"step {state.step}, {state.seconds / 60:.1f} min: {state.score:.2f} dB")

        yield {"schedule": setup.schedule, "checkpoint": setup.checkpoint, "callback": show}
    if setup.writes_files:
        say(f"wrote {job.output}")
