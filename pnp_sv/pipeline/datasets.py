"""Files as the arrays that calibration and learning take."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pnp_sv.io import Metadata, find_images, read_image
from pnp_sv.io.files import is_folder
from pnp_sv.io.formats import stem
from pnp_sv.physics.checks import format_shape


class Frames(NamedTuple):
    """``(N, C, *space)`` in linear light, NaN where transparent, and the first file's record."""

    light: np.ndarray
    metadata: Metadata
    #: That of volumes, if the files state it.
    voxel_size: tuple[float, float, float] | None
    #: The file of each frame.
    files: list[Path]


def read_frames(files: list[Path], **settings: Any) -> Frames:
    """All that `each_frame` gives, in one array."""
    return _joined(each_frame(files, **settings))


def each_frame(
    files: list[Path],
    *,
    linearize: bool | None = None,
    depth: str = "",
    row_order: str | None = None,
    **overrides: str | None,
) -> Iterator[Frames]:
    """The frames of the files one at a time, all the same way up.

    A stack along one of the axes in ``depth`` is one frame, a volume.
    ``overrides`` are for `read_image`.
    """
    first = None
    for file in files:
        image = read_image(file, large=False, **overrides).in_row_order(row_order)
        row_order = row_order or image.metadata.row_order
        image = image.arranged("QTZYCSX")
        if image.depth_axis and image.depth_axis in depth:
            image = image.as_volumes()
        planes = (
            np.where(image.measured(index), image.light(index, linearize=linearize), np.nan)
            for index in image.indices()
        )
        voxel = image.voxel_size if image.depth else None
        while channels := list(islice(planes, image.size("C"))):
            light = np.array(channels, float).reshape(1, -1, *image.shape)
            frame = Frames(light, image.metadata, voxel, [file])
            if _kind(frame) != (first := first or _kind(frame)):
                raise ValueError(f"{file} is {_kind(frame)}, but {files[0]} is {first}")
            yield frame


def read_pairs(sharp: Path, blurred: Path, **settings: Any) -> tuple[Frames, Frames]:
    """All that `each_pair` gives, in two arrays."""
    x, y = map(_joined, zip(*each_pair(sharp, blurred, **settings), strict=True))
    return x, y


def each_pair(
    sharp: Path, blurred: Path, *, axes: str | None = None, linearize: bool | None = None
) -> Iterator[tuple[Frames, Frames]]:
    """From two stacks, or two folders whose files are matched by name without the extension."""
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
    ys = each_frame(sides[1], axes=axes, linearize=linearize)
    first = next(ys)
    xs = each_frame(sides[0], axes=axes, linearize=linearize, row_order=first.metadata.row_order)
    for x, y in zip_longest(xs, chain([first], ys)):
        if x is None or y is None:
            raise ValueError(f"{(x or y).files[0]} has more frames than its partner")
        if x.metadata.mosaic or y.metadata.mosaic:
            raise ValueError(
                "pairs cannot be colour mosaics; use calibrate, or develop them linearly"
            )
        if x.light.shape != y.light.shape:
            raise ValueError(f"{x.files[0]} is {_kind(x)}, but {y.files[0]} is {_kind(y)}")
        yield x, y


def _joined(frames: Iterable[Frames]) -> Frames:
    found = list(frames)
    order = next(filter(None, (frame.metadata.row_order for frame in found)), None)
    return Frames(
        np.concatenate([frame.light for frame in found]),
        replace(found[0].metadata, row_order=order),
        found[0].voxel_size,
        [file for frame in found for file in frame.files],
    )


def _kind(frames: Frames) -> str:
    channels, *shape = frames.light.shape[1:]
    mosaic, voxel = frames.metadata.mosaic, frames.voxel_size
    kind = f"{format_shape(shape)} with " + (
        f"the mosaic {mosaic}" if mosaic else f"{channels} channel(s)"
    )
    return kind + (" and voxels of {:.3g}×{:.3g}×{:.3g} µm".format(*voxel) if voxel else "")
