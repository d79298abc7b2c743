"""Reading an image from a file of any known format."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from pnp_sv.base.atomic import StrPath
from pnp_sv.io.files import find_images, is_zarr_store, split_path
from pnp_sv.io.formats import ZARR, format_of
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import Box, LazyArray, load_if_small
from pnp_sv.io.selection import SeveralArraysError


def read_image(
    path: StrPath, *, axes: str | None = None, mosaic: str | None = None, large: bool = False
) -> Image:
    """Read an image, in the format that its extension names.

    Args:
        path: A file or a Zarr store. ``stack.npz::green`` chooses one array or scene of several.
        axes: Letters such as ``"TYX"``, which override the file's axes.
        mosaic: A colour filter array such as ``"RGGB"``, or ``"none"``, which overrides the file's.
        large: Admit planes so large that they can only be processed in blocks, if the format can
            be read piece by piece.
    """
    file, array_name = split_path(path)
    _check_exists(file)
    file_format = ZARR if file.is_dir() else format_of(file)
    if file.is_file() and file.stat().st_size == 0:
        raise ValueError(f"cannot read {file}: it is empty")
    with _errors_naming(file):
        options = {"large": large} if file_format.streams else {}
        image = file_format.load().read(file, array_name, **options)
        image = image.map_arrays(load_if_small, axes=(axes or image.axes).upper())
    if mosaic is not None:
        pattern = None if mosaic.lower() == "none" else mosaic.upper()
        if pattern and image.size("S") > 1:
            raise ValueError(f"got a mosaic for {file}, whose pixels have several samples each")
        image = replace(image, metadata=replace(image.metadata, mosaic=pattern))
    if isinstance(image.data, LazyArray):
        return replace(image, data=_with_errors_naming(file, image.data))
    return image


def read_planes(sources: Iterable[StrPath]) -> dict[str, np.ndarray]:
    """Read every gray or RGB plane of these files and folders, as ``(1 or 3, H, W)``, by name."""
    planes = {}
    for path, image in _read_scenes(sources):
        for index in image.indices():
            name = f"{path}{list(index)}" if index else str(path)
            planes[name] = image.plane(index)[: image.colours]
    return planes


def read_stacks(sources: Iterable[StrPath]) -> dict[str, np.ndarray]:
    """Read each channel and time point of these files and folders as ``(Z, H, W)``, by name."""
    stacks = {}
    for path, image in _read_scenes(sources):
        if image.size("Z") > 1:
            image = image.as_volumes()
        for number, stack in enumerate(np.asarray(image.planes)):
            stacks[f"{path}[{number}]"] = stack.reshape(-1, *stack.shape[-2:])
    return stacks


def _read_scenes(sources: Iterable[StrPath]) -> Iterator[tuple[Path, Image]]:
    """Read the images of these files and folders, which are to serve as true scenes."""
    for path in find_images(sources, recursive=True):
        image = read_image(path)
        if image.metadata.mosaic:
            raise ValueError(f"{path} is a colour mosaic, so it cannot serve as a sharp image")
        yield path, image


def _check_exists(file: Path) -> None:
    if file.is_file() or is_zarr_store(file):
        return
    if file.exists():
        raise ValueError(f"{file} is not a file")
    if file.is_symlink():
        raise ValueError(f"{file} is a link that leads nowhere, or in a circle")
    raise ValueError(f"{file} does not exist")


@contextmanager
def _errors_naming(file: Path) -> Iterator[None]:
    """Turn any error into a ``ValueError`` that names ``file``."""
    try:
        yield
    except SeveralArraysError as error:
        raise SeveralArraysError(f"cannot read {file}: {error}", error.names) from error
    except Exception as error:  # Decoders raise errors of every kind for a damaged file.
        raise ValueError(f"cannot read {file}: {str(error) or type(error).__name__}") from error


def _with_errors_naming(file: Path, data: LazyArray) -> LazyArray:
    """Wrap a lazy array, so that damage which only shows in a later read also names ``file``."""

    def read(box: Box) -> np.ndarray:
        with _errors_naming(file):
            return data.read(box)

    return replace(data, read=read)
