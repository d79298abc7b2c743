"""One way to find images, and one way to read them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from pnp_sv.base.atomic import StrPath
from pnp_sv.io.formats import TIFF, ZARR, extension, format_of
from pnp_sv.io.image import Image, SeveralArraysError
from pnp_sv.io.lazy import Box, LazyArray, loaded_if_small
from pnp_sv.io.ome_zarr import is_store


def split_path(path: StrPath) -> tuple[Path, str | None]:
    """``stack.npz::green`` names one array or scene of a file that holds several."""
    file, marked, array = str(path).rpartition("::")
    return (Path(file), array) if marked and not os.path.lexists(path) else (Path(path), None)


def is_folder(path: Path) -> bool:
    """A Zarr store is a folder to the system, and one image to us."""
    return path.is_dir() and not is_store(path)


def files_of(source: StrPath) -> list[Path]:
    """All files that hold an image. OME-TIFF can spread one over many."""
    file = split_path(source)[0]
    with suppress(Exception):  # Damage is reported when the image is read.
        if format_of(file) is TIFF and file.is_file():
            return [file, *TIFF.function("other_files")(file)]
    return [file]


def find_images(sources: Iterable[StrPath], *, recursive: bool = False) -> list[Path]:
    """The files named, and the images in the folders named, less hidden ones.

    The first file of a set stands for all of it.
    """
    found, in_a_set = [], set()
    for source in map(Path, sources):
        images = list(_images_in(source, recursive)) if is_folder(source) else [source]
        if not images:
            raise ValueError(f"{source} holds no image in a known format")
        for image in images:
            file, array = split_path(image)
            if (os.path.realpath(file), array) not in in_a_set:
                found.append(image)
                others = set(map(os.path.realpath, files_of(file))) - {os.path.realpath(file)}
                in_a_set |= {(other, array) for other in others}
    return found


def _images_in(folder: Path, recursive: bool) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if extension(path):
            yield path
        elif recursive and is_folder(path) and not path.is_symlink():
            yield from _images_in(path, recursive)


def read_image(
    path: StrPath, *, axes: str | None = None, mosaic: str | None = None, large: bool = False
) -> Image:
    """Read any known format.

    ``axes``, such as ``"TYX"``, and ``mosaic``, such as ``"RGGB"`` or ``"none"``, override what the
    file says. ``large`` admits planes that can only be worked on in blocks, from formats that allow
    that.
    """
    file, array = split_path(path)
    if not (file.is_file() or is_store(file)):
        if file.is_symlink() and not file.exists():
            raise ValueError(f"{file} is a link that leads nowhere, or in a circle")
        raise ValueError(f"{file} is not a file" if file.exists() else f"{file} does not exist")
    kind = ZARR if file.is_dir() else format_of(file)
    if file.is_file() and file.stat().st_size == 0:
        raise ValueError(f"cannot read {file}: it is empty")
    with _reading(file):
        read = kind.function("read")
        image = read(file, array, large) if kind.streams else read(file, array)
        image = image.viewed(loaded_if_small, axes=(axes or image.axes).upper())
    if mosaic is not None:
        pattern = None if mosaic.lower() == "none" else mosaic.upper()
        if pattern and image.size("S") > 1:
            raise ValueError(f"got a mosaic for {file}, whose pixels have several samples each")
        image = replace(image, metadata=replace(image.metadata, mosaic=pattern))
    if not isinstance(data := image.data, LazyArray):
        return image

    def later(box: Box) -> np.ndarray:
        with _reading(file):
            return data.read(box)

    return replace(image, data=replace(data, read=later))


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except SeveralArraysError as error:
        raise SeveralArraysError(f"cannot read {file}: {error}", error.names) from error
    except Exception as error:  # Decoders meet damage with errors of every kind.
        raise ValueError(f"cannot read {file}: {str(error) or type(error).__name__}") from error


def read_planes(sources: Iterable[StrPath]) -> dict[str, np.ndarray]:
    """Every gray or RGB plane of these files and folders, as ``(1 or 3, H, W)``, by name."""
    planes = {}
    for path in find_images(sources, recursive=True):
        image = read_image(path)
        if image.metadata.mosaic:
            raise ValueError(f"{path} is a colour mosaic, so it cannot serve as a sharp image")
        for index in image.indices():
            planes[f"{path}{list(index) or ''}"] = image.plane(index)[: image.colours]
    return planes
