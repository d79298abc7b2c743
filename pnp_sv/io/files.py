"""One way to read an image, and one way to write it."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pnp_sv.io import arrays, fits, ome_zarr, pictures, tiff
from pnp_sv.io.image import MAX_SIDE, Image, guess_axes, pieces, scratch
from pnp_sv.storage import StrPath, atomic

logger = logging.getLogger("pnp_sv")

_NUMBERS = ("float32", "float64", "uint8", "uint16", "int16", "uint32", "int32")


@dataclass(frozen=True)
class Format:
    """What a format can hold: ``dtypes``, the default first, and the metadata that it ``keeps``."""

    read: Callable[..., Image]
    write: Callable[[Path, Image, str], None]
    dtypes: tuple[str, ...] = _NUMBERS
    keeps: tuple[str, ...] = ()
    alpha: bool = True
    #: Whether a plane is read and written piece by piece.
    streams: bool = False

    @property
    def picture(self) -> bool:
        """Whether it holds just one plane, of integers."""
        return "float32" not in self.dtypes


_TIFF = Format(tiff.read, tiff.write, keeps=("pixel size", "channel names", "EXIF"), streams=True)
_FITS = Format(fits.read, fits.write, keeps=("pixel size", "FITS header"))
_ZARR = Format(ome_zarr.read, ome_zarr.write, keeps=("pixel size", "channel names"), streams=True)
_JPEG = Format(pictures.read, pictures.write, ("uint8",), ("EXIF",), alpha=False)
FORMATS = {
    **dict.fromkeys([".tif", ".tiff", ".btf", ".tf8"], _TIFF),
    ".png": Format(pictures.read, pictures.write, ("uint8", "uint16"), ("pixel size", "EXIF")),
    **dict.fromkeys([".jpg", ".jpeg"], _JPEG),
    ".webp": replace(_JPEG, alpha=True),
    ".bmp": replace(_JPEG, keeps=()),
    **dict.fromkeys([".fits", ".fit", ".fts"], _FITS),
    ".npy": Format(arrays.read_npy, arrays.write_npy, streams=True),
    ".zarr": _ZARR,
    ".npz": Format(arrays.read_npz, arrays.write_npz),
    ".mat": Format(arrays.read_mat, arrays.write_mat),
}


def split_path(path: StrPath) -> tuple[Path, str | None]:
    """``stack.npz::green`` names one array of a file that holds several."""
    file, marked, array = str(path).rpartition("::")
    return (Path(file), array) if marked and not Path(path).exists() else (Path(path), None)


def format_of(path: Path) -> Format:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path} has no known image extension; use one of {' '.join(FORMATS)}")
    return FORMATS[path.suffix.lower()]


def is_folder(path: Path) -> bool:
    """A Zarr store is a folder to the system, and one image to us."""
    return path.is_dir() and not ome_zarr.is_store(path)


def find_images(sources: Iterable[StrPath], *, recursive: bool = False) -> list[Path]:
    """The files named, and the images in the folders named, less hidden ones."""
    found = []
    for source in map(Path, sources):
        if not is_folder(source):
            found.append(source)
            continue
        inside = sorted(source.rglob("*") if recursive else source.iterdir())
        images = [p for p in inside if p.suffix.lower() in FORMATS and not p.name.startswith(".")]
        if not images:
            raise ValueError(f"{source} holds no image; known extensions are {' '.join(FORMATS)}")
        found += images
    return found


def read_image(path: StrPath, *, axes: str | None = None, large: bool = False) -> Image:
    """Read any known format. ``axes``, such as ``"TYX"``, overrides what the file says.

    ``large`` admits planes that can only be worked on in blocks, from formats that allow that.
    """
    file, array = split_path(path)
    if not (file.is_file() or ome_zarr.is_store(file)):
        raise ValueError(f"{file} is not a file" if file.exists() else f"{file} does not exist")
    kind = _ZARR if file.is_dir() else format_of(file)
    if file.is_file() and file.stat().st_size == 0:
        raise ValueError(f"cannot read {file}: it is empty")
    try:
        image = kind.read(file, array, large) if kind.streams else kind.read(file, array)
        return image if axes is None else replace(image, axes=axes.upper())
    except Exception as error:  # Decoders meet damage with errors of every kind.
        raise ValueError(f"cannot read {file}: {error or type(error).__name__}") from error


def read_planes(sources: Iterable[StrPath]) -> dict[str, np.ndarray]:
    """Every gray or RGB plane of these files and folders, as ``(1 or 3, H, W)``, by name."""
    planes = {}
    for path in find_images(sources, recursive=True):
        image = read_image(path)
        for index in image.indices():
            planes[f"{path}{list(index) or ''}"] = image.stack[index][: image.colours]
    return planes


def check_writable(path: Path, image: Image, dtype: str | None = None) -> None:
    """Refuse an output whose format cannot hold ``image``, before any work is done."""
    kind = format_of(path)
    if dtype is not None and dtype not in kind.dtypes:
        raise ValueError(f"got dtype={dtype} for {path}; use one of {', '.join(kind.dtypes)}")
    if kind.picture and image.stack[..., 0, 0, 0].size > 1:
        raise ValueError(f"{path} cannot hold a stack of shape {image.data.shape}; write TIFF")
    if kind is _ZARR:
        ome_zarr.stored_axes(image)
    if not kind.streams and image.shape[0] * image.shape[1] > MAX_SIDE**2:
        raise ValueError(f"{path} cannot be written piece by piece; write TIFF, OME-Zarr or NPY")
    if not kind.alpha and image.size("S") in (2, 4):
        raise ValueError(f"{path} cannot hold an alpha channel; write PNG or TIFF")


def write_image(
    path: StrPath, image: Image | Any, *, dtype: str | None = None, overwrite: bool = False
) -> None:
    """Write an `Image`, or a bare array, in the format that the extension names.

    Scientific formats get float32 in the image's own units. An integer ``dtype`` rounds, and
    clipped pixels are counted in a message. The file appears whole or not at all.
    """
    path = Path(path)
    if not isinstance(image, Image):
        image = Image(np.asarray(image), guess_axes(np.shape(image)))
    check_writable(path, image, dtype)
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists, and overwriting was not asked for")
    if is_folder(path):
        raise ValueError(f"{path} is a folder; name a file")
    kind, meta = format_of(path), image.metadata
    held = {
        "pixel size": meta.pixel_size,
        "channel names": meta.channel_names,
        "EXIF": meta.exif,
        "FITS header": "fits" in meta.native,
    }
    if lost := [name for name, value in held.items() if value and name not in kind.keeps]:
        logger.warning("%s cannot hold the %s", path, " or the ".join(lost))
    converted = _converted(image, kind, dtype, path)
    with atomic(path) as partial:
        kind.write(partial, converted, path.name)


def _converted(image: Image, kind: Format, dtype: str | None, path: Path) -> Image:
    scale, white = 1.0, image.white
    if kind.picture:
        dtype = dtype or ("uint8" if 1 < white <= 255 else kind.dtypes[-1])
        scale = _picture_scale(image, np.iinfo(dtype).max)
        if scale != 1:
            logger.warning("%s holds the values times %.6g, to fit its integers", path, scale)
    target = np.dtype(dtype or kind.dtypes[0])
    metadata = replace(image.metadata, white=white * scale)
    if target == image.data.dtype:
        return replace(image, metadata=metadata)

    result, clipped = Image(scratch(image.data.shape, target), image.axes, metadata), 0
    for box in pieces(image.data.shape):
        plane = image.data[box].astype(np.float64) * scale
        if target.kind in "iu":
            plane, limits = plane.round(), np.iinfo(target)
            inside = np.nan_to_num(plane).clip(limits.min, limits.max)
            plane, clipped = inside, clipped + int((inside != plane).sum())
        result.data[box] = plane
    if clipped:
        logger.warning("%s: %d values were clipped to the range of %s", path, clipped, target)
    return result


def _picture_scale(image: Image, top: int) -> float:
    """Counts stay counts where they fit. Otherwise white becomes ``top``."""
    if image.white > 1:
        return min(top / image.white, 1)
    brightest = float(np.nanmax(image.data, initial=0))  # Floats are fractions of 1, or counts.
    return top if brightest <= 2 else min(top / brightest, 1)
