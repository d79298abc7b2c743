"""Files as the arrays that calibration and learning take."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pnp_sv.io import Metadata, find_images, read_image
from pnp_sv.io.files import is_folder
from pnp_sv.io.formats import stem
from pnp_sv.physics.checks import by


class Frames(NamedTuple):
    """``(N, C, *space)`` in linear light, NaN where transparent, and the first file's record."""

    light: np.ndarray
    metadata: Metadata
    #: That of volumes, if the files state it.
    voxel_size: tuple[float, float, float] | None
    #: The file of each frame.
    files: list[Path]


def read_frames(
    files: list[Path],
    *,
    linearize: bool | None = None,
    depth: str = "",
    row_order: str | None = None,
    **overrides: str | None,
) -> Frames:
    """Every frame of the files, all the same way up.

    A stack along one of the axes in ``depth`` is one frame, a volume.
    ``overrides`` are for `read_image`.
    """
    found: list[Frames] = []
    for file in files:
        image = read_image(file, large=False, **overrides).in_row_order(row_order)
        row_order = row_order or image.metadata.row_order
        image = image.arranged("QTZYCSX")
        if image.depth_axis and image.depth_axis in depth:
            image = image.as_volumes()
        planes = [
            np.where(image.opaque(index), image.light(index, linearize=linearize), np.nan)
            for index in image.indices()
        ]
        light = np.array(planes, float).reshape(-1, image.size("C") * image.colours, *image.shape)
        voxel = image.voxel_size if image.depth else None
        found.append(Frames(light, image.metadata, voxel, [file] * len(light)))
        if _kind(found[-1]) != _kind(found[0]):
            raise ValueError(f"{file} is {_kind(found[-1])}, but {files[0]} is {_kind(found[0])}")
    light = np.concatenate([frames.light for frames in found])
    metadata = replace(found[0].metadata, row_order=row_order)
    return Frames(light, metadata, found[0].voxel_size, [f for one in found for f in one.files])


def read_pairs(
    sharp: Path, blurred: Path, *, axes: str | None = None, linearize: bool | None = None
) -> tuple[Frames, Frames]:
    """Two stacks, or two folders whose files are matched by name, whatever their extensions."""
    sides = [find_images([sharp]), find_images([blurred])]
    if is_folder(sharp) or is_folder(blurred):
        named = [{stem(file): file for file in files} for files in sides]
        lonely = [
            file
            for files, own, other in zip(sides, named, named[::-1], strict=True)
            for file in files
            if stem(file) not in other or own[stem(file)] != file
        ]
        if lonely:
            more = f" and {len(lonely) - 5} more" * (len(lonely) > 5)
            names = ", ".join(map(str, lonely[:5]))
            raise ValueError(f"no single file is named like {names}{more}")
        sides = [[files[name] for name in sorted(files)] for files in named]
    y = read_frames(sides[1], axes=axes, linearize=linearize)
    x = read_frames(sides[0], axes=axes, linearize=linearize, row_order=y.metadata.row_order)
    if x.metadata.mosaic or y.metadata.mosaic:
        raise ValueError("pairs cannot be colour mosaics; use calibrate, or develop them linearly")
    if x.light.shape != y.light.shape:
        raise ValueError(
            f"{sides[0][0]} is one of {len(x.light)} frames of {_kind(x)}, "
            f"but {sides[1][0]} one of {len(y.light)} of {_kind(y)}"
        )
    return x, y


def _kind(frames: Frames) -> str:
    channels, *shape = frames.light.shape[1:]
    mosaic, voxel = frames.metadata.mosaic, frames.voxel_size
    kind = f"{by(shape)} with " + (f"the mosaic {mosaic}" if mosaic else f"{channels} channel(s)")
    return kind + (" and voxels of {:.3g}×{:.3g}×{:.3g} µm".format(*voxel) if voxel else "")
