"""The commands that draw."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import pnp_sv as ps
from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar, say
from pnp_sv.cli.options import option


def demo(
    output: Annotated[
        Path | None, o.output("The figure. By default demo.png, or the next free name.")
    ] = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Blur a photograph through a lens, restore it, and draw the result."""
    from pnp_sv.reports.demo import demo
    from pnp_sv.reports.figures import save_figure

    with _figure_path(output, "demo", overwrite) as path:
        with progress_bar("Restoring") as progress:
            figure, scores = demo(progress)
        for name, score in scores.items():
            say(f"{name:<16} PSNR {score:.2f} dB")
        save_figure(figure, path)


def show(
    file: Annotated[
        Path | None, o.argument("One PSF, a stack of them, or a saved operator.")
    ] = None,
    psf: Annotated[Path | None, option("The same, given as for deblur.")] = None,
    output: Annotated[
        Path | None, o.output("The figure. By default psfs.png, or the next free name.")
    ] = None,
    positions: o.Positions = None,
    grid: o.Grid = None,
    psf_axes: o.PsfAxes = None,
    shape: o.Shape = None,
    count: Annotated[int, option("PSFs to draw each way.", min=1, max=32)] = 7,
    overwrite: o.Overwrite = False,
) -> None:
    """Draw the PSFs across the field of view and, if they are 3-D, through its depth."""
    from pnp_sv.reports.figures import field_figure, save_figure

    if not (path := file or psf):
        raise ValueError("name a PSF file or a saved operator")
    with _figure_path(output, "psfs", overwrite, path, positions) as picture:
        source = ps.pipeline.OperatorSource(
            psf=path, positions=positions, grid=o.sides("grid", grid), psf_axes=psf_axes
        )
        save_figure(field_figure(source.standalone(o.sides("shape", shape)), count), picture)


@contextmanager
def _figure_path(
    given: Path | None, stem: str, overwrite: bool, *inputs: Path | None
) -> Iterator[Path]:
    from pnp_sv.pipeline.outputs import Guard

    path, number = given or Path(f"{stem}.png"), 1
    while given is None and os.path.lexists(path) and not overwrite:
        path = Path(f"{stem}-{(number := number + 1)}.png")
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".pdf", ".svg", ".webp"):
        raise ValueError(f"got the output {path}; name a PNG, JPEG, WebP, PDF or SVG file")
    with Guard(inputs, overwrite=overwrite).writing(path):
        yield path
    say(f"wrote {path}")
