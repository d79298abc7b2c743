"""The commands that train networks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar, say

if TYPE_CHECKING:
    from pnp_sv.training.trainer import Report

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
    start: Annotated[Path | None, Option(help="Weights to begin from.")] = None,
    learning_rate: float = 1.2e-3,
    batch: Annotated[int, Option(help="Patches a step.", min=1)] = 4,
    patch: Annotated[int, Option(help="Their side, in pixels.", min=16)] = 80,
    scenes: Annotated[int, Option(help="Synthetic scenes of each kind.", min=1)] = 160,
    checkpoint: Checkpoint = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
    overwrite: o.Overwrite = False,
) -> None:
    """Train a denoiser like the bundled one, for use with --denoiser FILE."""
    from pnp_sv.io.files import read_planes
    from pnp_sv.training import Schedule, train_denoiser

    budget = 10 if steps is None and minutes is None else minutes
    schedule = Schedule(steps=steps, minutes=budget, learning_rate=learning_rate, seed=seed)
    with _training(output, overwrite) as report:
        train_denoiser(
            read_planes(images or []),
            output,
            schedule,
            channels=channels,
            start=start,
            batch=batch,
            patch=patch,
            scenes=scenes,
            device=device,
            checkpoint=checkpoint or output.with_name(output.name + ".checkpoint"),
            callback=report,
        )


@contextmanager
def _training(output: Path, overwrite: bool) -> Iterator[Callable[["Report"], None]]:
    from pnp_sv.pipeline.batch import check_output

    check_output(output, overwrite=overwrite)
    with progress_bar("Training") as progress:

        def report(state: "Report") -> None:
            progress(state.fraction)
            if state.score is not None:
                say(f"step {state.step}, {state.seconds / 60:.1f} min: {state.score:.2f} dB")

        yield report
    say(f"wrote {output}")
