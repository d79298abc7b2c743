"""Finding the image files that the user's paths stand for."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pnp_sv.base.atomic import StrPath
from pnp_sv.io.formats import TIFF, extension, format_of


def split_path(path: StrPath) -> tuple[Path, str | None]:
    """Split ``stack.npz::green`` into the file and the name of an array or a scene in it.

    The name is None if the path has no ``::``, or if a file is really called that.
    """
    file, separator, array_name = str(path).rpartition("::")
    if separator and not os.path.lexists(path):
        return Path(file), array_name
    return Path(path), None


def is_zarr_store(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def is_folder(path: Path) -> bool:
    """Whether ``path`` is a folder, but not a Zarr store, which counts as one image."""
    return path.is_dir() and not is_zarr_store(path)


def files_of(source: StrPath) -> list[Path]:
    """List all files that hold the image ``source``. An OME-TIFF can be split over many."""
    file, _ = split_path(source)
    with suppress(Exception):  # Damage is reported later, when the image is read.
        if format_of(file) is TIFF and file.is_file():
            return [file, *TIFF.load().companion_files(file)]
    return [file]


def find_images(sources: Iterable[StrPath], *, recursive: bool = False) -> list[Path]:
    """List the files among ``sources``, and the images that are not hidden in their folders.

    Where several files hold one image, only the first is listed.
    """
    images = []
    companions: set[tuple[str, str | None]] = set()
    for source in map(Path, sources):
        candidates = list(_images_in(source, recursive)) if is_folder(source) else [source]
        if not candidates:
            raise ValueError(f"{source} holds no image in a known format")
        for candidate in candidates:
            file, array_name = split_path(candidate)
            real_path = os.path.realpath(file)
            if (real_path, array_name) not in companions:
                images.append(candidate)
                others = {os.path.realpath(other) for other in files_of(file)} - {real_path}
                companions |= {(other, array_name) for other in others}
    return images


def _images_in(folder: Path, recursive: bool) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if extension(path):
            yield path
        elif recursive and is_folder(path) and not path.is_symlink():
            yield from _images_in(path, recursive)
