"""The command that says what a file holds."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import pnp_sv as ps
from pnp_sv.cli import options as o
from pnp_sv.cli.messages import say


def info(
    files: Annotated[list[Path], o.argument("Images, folders of them, or saved operators.")],
    axes: o.Axes = None,
    mosaic: o.Mosaic = None,
) -> None:
    """Print what is read from a file: axes, sizes, units and optics."""
    from pnp_sv.io.selection import SeveralArraysError
    from pnp_sv.io.summary import summary

    def show(source: Path | str) -> None:
        image = ps.read_image(source, axes=axes, mosaic=mosaic, large=True)
        _print_table(source, summary(image))

    for file in ps.io.find_images(files):
        if file.suffix.lower() == ".safetensors":
            _print_table(file, list(_operator_summary(file)))
            continue
        try:
            show(file)
        except SeveralArraysError as several:
            for name in several.names:
                show(f"{ps.io.files.split_path(file)[0]}::{name}")


def _operator_summary(file: Path) -> Iterator[tuple[str, str]]:
    """A label and a text for each property of a saved operator."""
    from pnp_sv.physics import ShiftVaryingBlur, load_operator

    physics = load_operator(file)
    yield "operator", type(physics).__name__
    yield "frame", "×".join(map(str, physics.shape))
    yield "PSFs", "×".join(map(str, physics.psf_shape))
    if physics.voxel_size:
        yield "voxel size", ", ".join(f"{side:.6g}" for side in physics.voxel_size) + " µm"
    if isinstance(physics, ShiftVaryingBlur) and len(physics.shape) == 3:
        positions = physics.positions.tolist()
        depths = len({z for z, _, _ in positions})
        lateral = len({(y, x) for _, y, x in positions})
        yield "nodes", f"{len(positions)}, at {depths} depth(s) and {lateral} place(s) in the field"
    yield "channels", str(physics.channels)
    yield "boundary", physics.boundary
    yield "error", f"{physics.error:.2%} of an image's range"
    yield "offset", ", ".join(f"{level:.6g}" for level in physics.offset)
    for name, entry in physics.report.items():
        if not isinstance(entry, list):
            yield name.replace("_", " "), f"{entry:.6g}" if isinstance(entry, float) else str(entry)


def _print_table(title: object, rows: Iterable[tuple[str, str]]) -> None:
    say(title)
    for label, text in rows:
        say(f"  {label:<23} {text}")
