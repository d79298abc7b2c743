"""Writing an image in any known format: the checks, the conversion, and the notes on losses."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pnp_sv.base.atomic import StrPath, atomic, resolve_parent, write_lock
from pnp_sv.base.notes import note
from pnp_sv.io import limits
from pnp_sv.io.axes import guess_axes
from pnp_sv.io.colour import LINEAR
from pnp_sv.io.exif import gps_position
from pnp_sv.io.files import is_folder
from pnp_sv.io.formats import MAT, NPY, NPZ, TIFF, ZARR, FileFormat, format_of
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import lazy_map
from pnp_sv.io.metadata import FIELDS

# The WebP and JPEG encoders accept no longer side than this, in pixels.
_MAX_SIDES = {".webp": 16383, ".jpg": 65500, ".jpeg": 65500}
_MAX_MAT_BYTES = 2**31
# These fields say nothing about the measurement, so losing them is not worth a note.
_DISPENSABLE_FIELDS = "dpi", "white", "history"
# By this heuristic, floats that stay at or below 2 are fractions of white, with some overshoot.
# Larger ones are counts.
_MAX_FRACTION_OF_WHITE = 2


def write_image(
    path: StrPath, image: Image | Any, *, dtype: str | None = None, overwrite: bool = False
) -> None:
    """Write an `Image`, or a bare array, in the format that the extension names.

    Scientific formats get float32 in the image's units, but a photograph in TIFF gets the full
    scale of its type. An integer ``dtype`` rounds the values, and a note counts any that are
    clipped. The file appears complete or not at all.
    """
    path = Path(path)
    if not isinstance(image, Image):
        image = Image(np.asarray(image), guess_axes(np.shape(image)))
    check_writable(path, image, dtype)
    file_format = format_of(path)
    clipped_counts: list[int] = []
    with write_lock(path):
        if os.path.lexists(resolve_parent(path)) and not overwrite:
            raise FileExistsError(f"{path} exists, and overwriting was not asked for")
        if is_folder(resolve_parent(path)):
            raise ValueError(f"{path} is a folder; name a file")
        if lost := _lost_metadata(image, file_format):
            note(f"{path} cannot hold the {' or the '.join(lost)}")
        converted = _convert(image, path, dtype, on_clipped=clipped_counts.append)
        with atomic(path) as temporary:
            file_format.load().write(temporary, converted, path.name)
    if clipped := sum(clipped_counts):
        note(f"{path}: {clipped} values were clipped to the range of {converted.data.dtype}")


def writable_format(path: Path, dtype: str | None = None) -> FileFormat:
    """Return the format of ``path``, after checking that it can be written with ``dtype``."""
    file_format = format_of(path)
    if file_format.output:
        raise ValueError(f"{path.suffix} files are only read; write {file_format.output}")
    if dtype is not None and dtype not in file_format.dtypes:
        allowed = ", ".join(file_format.dtypes)
        raise ValueError(f"got dtype={dtype} for {path}; use one of {allowed}")
    return file_format


def check_writable(path: Path, image: Image, dtype: str | None = None) -> None:
    """Refuse an output whose format cannot hold ``image``. None of its values is read."""
    file_format = writable_format(path, dtype)
    if file_format.is_picture and math.prod(image.plane_counts) > 1:
        raise ValueError(f"{path} cannot hold a stack of shape {image.data.shape}; write TIFF")
    if max(image.shape) > _MAX_SIDES.get(path.suffix.lower(), math.inf):
        raise ValueError(f"{path} cannot hold a side of {max(image.shape)} pixels; write TIFF")
    if file_format is ZARR:
        ZARR.load().stored_axes(image)  # This raises an error for axes that do not fit.
    nbytes = image.data.size * _stored_dtype(image, file_format, dtype).itemsize
    if file_format is MAT and nbytes >= _MAX_MAT_BYTES:
        raise ValueError(f"{path} can hold at most 2 GiB an array; write TIFF or NPY")
    if file_format is NPZ and image.data.size > limits.MAX_VALUES_IN_MEMORY:
        raise ValueError(f"{path} can hold at most 2³¹ values; write TIFF, OME-Zarr or NPY")
    if not file_format.streams and math.prod(image.shape) > limits.MAX_SIDE**2:
        raise ValueError(f"{path} cannot be written piece by piece; write TIFF, OME-Zarr or NPY")
    if not file_format.has_alpha and image.size("S") > image.colours:
        raise ValueError(f"{path} cannot hold an alpha channel; write PNG or TIFF")


def value_scale(image: Image, path: Path, dtype: str | None) -> float:
    """Return the factor by which the values of ``image`` are multiplied when they are written.

    Measurements keep their units where they can. A photograph is scaled so that its white is the
    full scale of the new type, which is 1 for floats, because that is what viewers show as white.
    """
    file_format = format_of(path)
    stored_dtype = _stored_dtype(image, file_format, dtype)
    full_scale = 1 if stored_dtype.kind == "f" else np.iinfo(stored_dtype).max
    is_photograph = image.curve() is not LINEAR or image.metadata.native.get("photograph")
    if (file_format.is_picture or file_format is TIFF) and is_photograph and image.white > 1:
        return full_scale / image.white
    return _picture_scale(image, full_scale) if file_format.is_picture else 1.0


def _picture_scale(image: Image, full_scale: int) -> float:
    """Return the factor that fits a measurement into integers. Counts that fit are not scaled."""
    if image.white > 1:
        return min(full_scale / image.white, 1)
    brightest = float(np.nanmax(image.data, initial=0))
    if brightest <= _MAX_FRACTION_OF_WHITE:
        return full_scale
    return min(full_scale / brightest, 1)


def _stored_dtype(image: Image, file_format: FileFormat, dtype: str | None) -> np.dtype:
    """Return ``dtype``, or the format's default. A picture gets its most bits unless 8 suffice."""
    if dtype:
        return np.dtype(dtype)
    if not file_format.is_picture:
        return np.dtype(file_format.dtypes[0])
    return np.dtype("uint8" if 1 < image.white <= 255 else file_format.dtypes[-1])


def _convert(
    image: Image, path: Path, dtype: str | None, on_clipped: Callable[[int], None]
) -> Image:
    """Return ``image`` in the type and on the scale with which it is stored.

    The values are converted as the writer reads them. ``on_clipped`` then receives the number of
    clipped values in each piece.
    """
    scale = value_scale(image, path, dtype)
    stored_dtype = _stored_dtype(image, format_of(path), dtype)
    if scale != 1:
        reason = "to make white 1" if stored_dtype.kind == "f" else "to fit its integers"
        note(f"{path} holds the values times {scale:.6g}, {reason}")
    black = image.metadata.black
    metadata = replace(image.metadata, white=image.white * scale, black=black and black * scale)
    if stored_dtype == image.data.dtype and scale == 1:
        return replace(image, metadata=metadata)

    def convert_piece(values: np.ndarray) -> np.ndarray:
        scaled = values.astype(np.float64) * scale
        if stored_dtype.kind == "f":
            return scaled
        rounded = scaled.round()
        bounds = np.iinfo(stored_dtype)
        clipped = np.nan_to_num(rounded).clip(bounds.min, bounds.max)
        on_clipped(int((clipped != rounded).sum()))
        return clipped

    data = lazy_map(image.data, stored_dtype, convert_piece)
    return Image(data, image.axes, metadata, uncertainty=image.uncertainty)


def _lost_metadata(image: Image, file_format: FileFormat) -> list[str]:
    """List, in words, what ``image`` has and the format cannot hold."""
    meta = image.metadata
    labels = {
        name: FIELDS[name].label for name in meta.known_fields() if name not in _DISPENSABLE_FIELDS
    }
    if "icc_profile" in labels and "icc_profile" in file_format.keeps:
        labels.pop("curve", None)  # The profile contains the curve.
    has_standard_exif = file_format.is_picture or file_format is TIFF
    if "exif" in file_format.keeps and not has_standard_exif and gps_position(meta.exif):
        labels["position"] = "GPS position"  # `Metadata.record` leaves it out.
    if "fits header" in meta.native:
        labels["fits header"] = "FITS header"
    if image.uncertainty is not None:
        labels["uncertainty"] = "uncertainty"
    if file_format is NPY and guess_axes(image.data.shape) != image.axes:
        labels["axes"] = f"axes {image.axes}"
    return [label for name, label in labels.items() if name not in file_format.keeps]
