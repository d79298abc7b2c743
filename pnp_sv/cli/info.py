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
    from pnp_sv.io.image import SeveralArraysError
    from pnp_sv.io.summary import summary

    def show(source: Path | str) -> None:
        _print(source, summary(ps.read_image(source, axes=axes, mosaic=mosaic, large=True)))

    for file in ps.io.find_images(files):
        if file.suffix.lower() == ".safetensors":
            _print(file, _operator(ps.load_physics(file)))
            continue
        try:
            show(file)
        except SeveralArraysError as several:
            for name in several.names:
                show(f"{ps.io.files.split_path(file)[0]}::{name}")


def _operator(physics: "ps.BlurOperator") -> Iterator[tuple[str, str]]:
    yield "operator", type(physics).__name__
    yield "frame", "×".join(map(str, physics.shape))
    yield "PSFs", "×".join(map(str, physics.psf_shape))
    if physics.voxel_size:
        yield "voxel size", ", ".join(f"{side:.6g}" for side in physics.voxel_size) + " µm"
    if isinstance(physics, ps.ShiftVaryingBlur) and len(physics.shape) == 3:
        places = physics.positions.tolist()
        depths, across = len({p[0] for p in places}), len({tuple(p[1:]) for p in places})
        yield "nodes", f"{len(places)}, at {depths} depth(s) and {across} place(s) in the field"
    yield "channels", str(physics.channels)
    yield "boundary", physics.boundary
    yield "error", f"{physics.error:.2%} of an image's range"
    yield "offset", ", ".join(f"{level:.6g}" for level in physics.offset)
    for name, value in physics.report.items():
        if not isinstance(value, list):
            yield name.replace("_", " "), f"{value:.6g}" if isinstance(value, float) else str(value)


def _print(title: object, lines: Iterable[tuple[str, str]]) -> None:
    say(title)
    for label, text in lines:
        say(f"  {label:<23} {text}")
