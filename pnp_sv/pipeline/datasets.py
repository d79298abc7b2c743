"""Reading files into the arrays that calibration and learning take."""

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

_MAX_NAMES_IN_MESSAGE = 5


class Frames(NamedTuple):
    """Planes or volumes of one size and kind.

    Attributes:
        light: ``(N, C, *space)`` values in linear light, with NaN where nothing was measured.
        metadata: The metadata of the first file.
        voxel_size: (z, y, x) in µm, if the frames are volumes and their files state it.
        files: The file of each frame.
    """

    light: np.ndarray
    metadata: Metadata
    voxel_size: tuple[float, float, float] | None
    files: list[Path]

    @property
    def are_volumes(self) -> bool:
        return self.light.ndim == 5


def read_frames(files: list[Path], **settings: Any) -> Frames:
    """All the frames of the files in one array. The ``settings`` are those of `iterate_frames`."""
    return _concatenate(iterate_frames(files, **settings))


def iterate_frames(
    files: list[Path],
    *,
    axes: str | None = None,
    mosaic: str | None = None,
    linearize: bool | None = None,
    depth_axes: str = "",
    row_order: str | None = None,
) -> Iterator[Frames]:
    """Read the frames of the files one at a time, each with all of its channels.

    Args:
        axes, mosaic: As for `read_image`.
        depth_axes: A stack along one of these axes is a single frame, a volume.
        row_order: The way in which all rows are made to run. By default the first that is stated.
    """
    first_description = None
    for file in files:
        image = read_image(file, axes=axes, mosaic=mosaic).in_row_order(row_order)
        row_order = row_order or image.metadata.row_order
        image = image.with_axis_order("QTZYCSX")  # The channels of a frame then follow each other.
        if image.depth_axis and image.depth_axis in depth_axes:
            image = image.as_volumes()
        planes = (
            np.where(image.measured_mask(index), image.light(index, linearize=linearize), np.nan)
            for index in image.indices()
        )
        voxel_size = image.voxel_size if image.depth else None
        while channels := list(islice(planes, image.size("C"))):
            light = np.array(channels, float).reshape(1, -1, *image.shape)
            frame = Frames(light, image.metadata, voxel_size, [file])
            description = _describe(frame)
            first_description = first_description or description
            if description != first_description:
                raise ValueError(f"{file} is {description}, but {files[0]} is {first_description}")
            yield frame


def read_pairs(sharp: Path, blurred: Path) -> tuple[Frames, Frames]:
    """All the sharp frames of `iterate_pairs` in one array, and all the blurred ones in another."""
    sharp_frames, blurred_frames = zip(*iterate_pairs(sharp, blurred), strict=True)
    return _concatenate(sharp_frames), _concatenate(blurred_frames)


def iterate_pairs(
    sharp: Path, blurred: Path, *, axes: str | None = None, linearize: bool | None = None
) -> Iterator[tuple[Frames, Frames]]:
    """Read (sharp, blurred) frames from two stacks, or from two folders with matching names."""
    sharp_files, blurred_files = find_images([sharp]), find_images([blurred])
    if is_folder(sharp) or is_folder(blurred):
        _check_partners(sharp_files, blurred_files)
        sharp_files, blurred_files = sorted(sharp_files, key=stem), sorted(blurred_files, key=stem)
    blurred_frames = iterate_frames(blurred_files, axes=axes, linearize=linearize)
    first = next(blurred_frames)
    sharp_frames = iterate_frames(
        sharp_files, axes=axes, linearize=linearize, row_order=first.metadata.row_order
    )
    for x, y in zip_longest(sharp_frames, chain([first], blurred_frames)):
        if x is None or y is None:
            raise ValueError(f"{(x or y).files[0]} has more frames than its partner")
        if x.metadata.mosaic or y.metadata.mosaic:
            raise ValueError(
                "pairs cannot be colour mosaics; use calibrate, or develop them linearly"
            )
        if x.light.shape != y.light.shape:
            raise ValueError(f"{x.files[0]} is {_describe(x)}, but {y.files[0]} is {_describe(y)}")
        yield x, y


def _check_partners(sharp: list[Path], blurred: list[Path]) -> None:
    """Refuse files that do not match one to one by their names without the extension."""
    unmatched = [*_without_partner(sharp, blurred), *_without_partner(blurred, sharp)]
    if not unmatched:
        return
    names = ", ".join(map(str, unmatched[:_MAX_NAMES_IN_MESSAGE]))
    if len(unmatched) > _MAX_NAMES_IN_MESSAGE:
        names += f" and {len(unmatched) - _MAX_NAMES_IN_MESSAGE} more"
    raise ValueError(f"no single file is named like {names}")


def _without_partner(files: list[Path], partners: list[Path]) -> list[Path]:
    """The files whose name no partner has, or that share their name with a later file."""
    partner_names = set(map(stem, partners))
    by_name = {stem(file): file for file in files}
    return [
        file for file in files if stem(file) not in partner_names or by_name[stem(file)] != file
    ]


def _concatenate(parts: Iterable[Frames]) -> Frames:
    frames = list(parts)
    stated_orders = [frame.metadata.row_order for frame in frames if frame.metadata.row_order]
    return Frames(
        np.concatenate([frame.light for frame in frames]),
        replace(frames[0].metadata, row_order=stated_orders[0] if stated_orders else None),
        frames[0].voxel_size,
        [file for frame in frames for file in frame.files],
    )


def _describe(frames: Frames) -> str:
    """The frames' size and kind in words. Frames with the same description can be used together."""
    channels, *shape = frames.light.shape[1:]
    mosaic = frames.metadata.mosaic
    colours = f"the mosaic {mosaic}" if mosaic else f"{channels} channel(s)"
    description = f"{format_shape(shape)} with {colours}"
    if frames.voxel_size:
        description += " and voxels of {:.3g}×{:.3g}×{:.3g} µm".format(*frames.voxel_size)
    return description
