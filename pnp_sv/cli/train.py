"""The commands that train networks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar, say

if TYPE_CHECKING:
    from pnp_sv.training.trainer import Report, Schedule

app = typer.Typer(
    help="Train a network. Run the same command again to resume.", no_args_is_help=True
)

Sources = Annotated[
    list[Path] | None,
    Argument(
        help="Sharp images, or folders of them. Without any, synthetic scenes serve alone.",
        show_default=False,
    ),
]
Steps = Annotated[int | None, Option(help="The budget in steps.")]
Minutes = Annotated[float | None, Option(help="The budget in minutes. Without either budget, 10.")]
Scenes = Annotated[int, Option(help="Synthetic scenes of each kind.", min=0)]
Checkpoint = Annotated[
    Path | None, Option(help="Where progress is kept. By default beside the output.")
]


@app.command()
def denoiser(
    output: o.OutputFile,
    images: Sources = None,
    steps: Steps = None,
    minutes: Minutes = None,
    channels: Annotated[int, Option(help="1 for gray, 3 for RGB.")] = 1,
    layer: Annotated[
        str | None,
        Option(help="Train a small network around this layer, such as conv, window or svt."),
    ] = None,
    search: Annotated[
        int, Option(help="For --layer density: trial runs to find the density.", min=0)
    ] = 7,
    unrolled: Annotated[
        bool, Option("--unrolled", help="Train inside DPIR, on random blurs. Best with --start.")
    ] = False,
    start: Annotated[Path | None, Option(help="Weights to begin from.")] = None,
    learning_rate: float = 1.2e-3,
    batch: Annotated[int, Option(help="Patches a step.", min=1)] = 4,
    patch: Annotated[int, Option(help="Their side, in pixels.", min=16)] = 80,
    scenes: Scenes = 160,
    checkpoint: Checkpoint = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    overwrite: o.Overwrite = False,
) -> None:
    """Train a denoiser like the bundled one or around a layer, for use with --denoiser FILE."""
    from pnp_sv.io.files import read_planes
    from pnp_sv.training import train_denoiser

    schedule = _schedule(steps, minutes, learning_rate, seed)
    with _training(output, overwrite, images or []) as report:
        train_denoiser(
            read_planes(images or []),
            output,
            schedule,
            channels=channels,
            layer=layer,
            search=search,
            unrolled=unrolled,
            start=start,
            batch=batch,
            patch=patch,
            scenes=scenes,
            device=device,
            checkpoint=checkpoint or output.with_name(output.name + ".checkpoint"),
            callback=report,
        )


@app.command()
def shivanet(
    output: o.OutputFile,
    images: Sources = None,
    psf: Annotated[
        Path | None, Option(help="One PSF, a stack, or a saved operator.", rich_help_panel=o.BLUR)
    ] = None,
    problem: Annotated[
        str | None,
        Option(help="In place of --psf: quarter-f5 or thesis-f5.", rich_help_panel=o.BLUR),
    ] = None,
    positions: o.Positions = None,
    grid: o.Grid = None,
    shape: o.Shape = None,
    boundary: o.Boundary = None,
    blurred: Annotated[
        Path | None,
        Option(help="The images as measured, under the same names. By default they are simulated."),
    ] = None,
    noise: Annotated[
        float | None,
        Option(help="To simulate, as a share of the range. By default 0.01, or the problem's."),
    ] = None,
    seidel_spread: Annotated[
        float, Option(help="Simulate lenses whose coefficients are off by up to this share.")
    ] = 0,
    network: Annotated[str, Option(help="shivanet, multiwienernet or nafnet.")] = "shivanet",
    preset: Annotated[str, Option(help="small, or thesis for a GPU.")] = "small",
    steps: Steps = None,
    minutes: Minutes = None,
    channels: Annotated[
        int | None, Option(help="1 for gray, 3 for RGB. By default the operator's.")
    ] = None,
    learning_rate: Annotated[float | None, Option(help="By default the preset's.")] = None,
    batch: Annotated[int, Option(help="Frames a step, in each process.", min=1)] = 1,
    scenes: Scenes = 40,
    checkpoint: Checkpoint = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    overwrite: o.Overwrite = False,
) -> None:
    """Train a network for one operator, for use with --solver shivanet --weights FILE."""
    from pnp_sv.devices import pick_device
    from pnp_sv.evaluation.problems import problem as reference_problem
    from pnp_sv.io.files import read_planes
    from pnp_sv.networks.restorer import check_design
    from pnp_sv.pipeline import OperatorSource
    from pnp_sv.pipeline.datasets import read_pairs
    from pnp_sv.training.pairs import MeasuredPairs, Pairs, SimulatedPairs, random_lenses
    from pnp_sv.training.shivanet import LEARNING_RATES, train_shivanet

    if (psf is None) == (problem is None):
        raise ValueError("give either --psf or --problem, for the operator to train for")
    if problem and (positions or grid or shape or boundary):
        raise ValueError("a --problem is fixed; options for a PSF file do not apply")
    if blurred and (len(images or []) != 1 or noise is not None or seidel_spread):
        raise ValueError("--blurred takes one folder of sharp images, and nothing to simulate")
    check_design(network, preset)
    schedule = _schedule(steps, minutes, learning_rate or LEARNING_RATES[preset], seed)
    with _training(output, overwrite, [psf, positions, blurred, *(images or [])]) as report:
        measured = read_pairs(images[0], blurred) if images and blurred else None
        if psf is not None:
            source = OperatorSource(
                psf=psf, positions=positions, grid=o.pair("grid", grid), boundary=boundary
            )
            frame = measured[0].shape[2:] if measured else o.pair("shape", shape)
            physics, usual = source.standalone(frame, guess=False), 0.01
        else:
            reference = reference_problem(str(problem))
            physics, usual = reference.physics, reference.noise
        pairs: Pairs
        if measured:
            pairs = MeasuredPairs(physics, *measured)
        else:
            pairs = SimulatedPairs(
                random_lenses(physics, seidel_spread) if seidel_spread else [physics],
                read_planes(images or []),
                noise=usual if noise is None else noise,
                channels=channels or physics.channels,
                scenes=scenes,
                device=pick_device(device),
            )
        train_shivanet(
            physics,
            pairs,
            output,
            schedule,
            network=network,
            preset=preset,
            batch=batch,
            device=device,
            checkpoint=checkpoint or output.with_name(output.name + ".checkpoint"),
            callback=report,
        )


def _schedule(steps: int | None, minutes: float | None, rate: float, seed: int) -> "Schedule":
    from pnp_sv.training import Schedule

    budget = 10 if steps is None and minutes is None else minutes
    return Schedule(steps=steps, minutes=budget, learning_rate=rate, seed=seed)


@contextmanager
def _training(
    output: Path, overwrite: bool, inputs: Sequence[Path | None]
) -> Iterator[Callable[["Report"], None]]:
    from pnp_sv.pipeline.batch import check_output
    from pnp_sv.training.team import Team

    check_output(output, overwrite=overwrite, inputs=inputs)
    with progress_bar("Training") as progress:

        def report(state: "Report") -> None:
            progress(state.fraction)
            if state.score is not None:
                say(f"step {state.step}, {state.seconds / 60:.1f} min: {state.score:.2f} dB")

        yield report
    if Team.of_launcher().leads:
        say(f"wrote {output}")
