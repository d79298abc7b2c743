"""The commands that draw figures."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import pnp_sv as ps
from pnp_sv.cli import options as o
from pnp_sv.cli.messages import progress_bar, say
from pnp_sv.cli.options import option
from pnp_sv.pipeline.parsing import parse_sides
from pnp_sv.pipeline.settings import BlurSettings

_FIGURE_FORMATS = ".png", ".jpg", ".jpeg", ".pdf", ".svg", ".webp"


def demo(
    output: Annotated[
        Path | None, o.output("The figure. By default demo.png, or the next free name.")
    ] = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Blur a photograph through a lens, restore it, and draw the result."""
    from pnp_sv.reports.demo import demo
    from pnp_sv.reports.figures import save_figure

    with _writing_figure(output, "demo", overwrite) as path:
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
    from pnp_sv.reports.figures import save_figure
    from pnp_sv.reports.psfs import field_figure

    path = file or psf
    if not path:
        raise ValueError("name a PSF file or a saved operator")
    blur = BlurSettings(
        psf=path, positions=positions, grid=parse_sides("grid", grid), psf_axes=psf_axes
    )
    with _writing_figure(output, "psfs", overwrite, *blur.input_files) as picture:
        physics = ps.pipeline.OperatorSource(blur).standalone(parse_sides("shape", shape))
        save_figure(field_figure(physics, count), picture)


@contextmanager
def _writing_figure(
    output: Path | None, default_stem: str, overwrite: bool, *inputs: Path
) -> Iterator[Path]:
    """Yield the guarded path of a figure, and say afterwards that it was written."""
    from pnp_sv.pipeline.outputs import Guard

    path = output or _default_figure_path(default_stem, overwrite)
    if path.suffix.lower() not in _FIGURE_FORMATS:
        raise ValueError(f"got the output {path}; name a PNG, JPEG, WebP, PDF or SVG file")
    with Guard(inputs, overwrite=overwrite).writing(path):
        yield path
    say(f"wrote {path}")


def _default_figure_path(stem: str, overwrite: bool) -> Path:
    """STEM.png or, if that must not be replaced, the first free name of STEM-2.png and so on."""
    path = Path(f"{stem}.png")
    number = 1
    while os.path.lexists(path) and not overwrite:
        number += 1
        path = Path(f"{stem}-{number}.png")
    return path
