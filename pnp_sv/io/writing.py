"""One way to write an image: checked first, converted as it goes, and whole or not at all."""

import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pnp_sv.base.atomic import StrPath, atomic, claimed, located
from pnp_sv.io import image as limits
from pnp_sv.io.arrays import MOST_VALUES_AT_ONCE
from pnp_sv.io.colour import LINEAR
from pnp_sv.io.exif import position
from pnp_sv.io.files import is_folder
from pnp_sv.io.formats import FORMATS, MAT, NPY, TIFF, ZARR, Format, format_of
from pnp_sv.io.image import Image, guess_axes
from pnp_sv.io.lazy import mapped
from pnp_sv.io.metadata import FIELDS
from pnp_sv.io.ome_zarr import stored_axes

logger = logging.getLogger("pnp_sv")

# The longest side that each picture format has room for in its header.
_LONGEST_SIDES = {".webp": 16383, ".jpg": 65500, ".jpeg": 65500}


def writable_format(path: Path, dtype: str | None = None) -> Format:
    kind = format_of(path)
    if kind.output:
        raise ValueError(f"{path.suffix} files are only read; write {kind.output}")
    if dtype is not None and dtype not in kind.dtypes:
        raise ValueError(f"got dtype={dtype} for {path}; use one of {', '.join(kind.dtypes)}")
    return kind


def check_writable(path: Path, image: Image, dtype: str | None = None) -> None:
    """Refuse an output whose format cannot hold ``image``, of which no value is read."""
    kind = writable_format(path, dtype)
    if kind.picture and math.prod(image.plane_counts) > 1:
        raise ValueError(f"{path} cannot hold a stack of shape {image.data.shape}; write TIFF")
    if max(image.shape) > _LONGEST_SIDES.get(path.suffix.lower(), math.inf):
        raise ValueError(f"{path} cannot hold a side of {max(image.shape)} pixels; write TIFF")
    if kind is ZARR:
        stored_axes(image)
    if kind is MAT and image.data.size * np.dtype(dtype or kind.dtypes[0]).itemsize >= 2**31:
        raise ValueError(f"{path} can hold at most 2 GiB an array; write TIFF or NPY")
    if kind is FORMATS[".npz"] and image.data.size > MOST_VALUES_AT_ONCE:
        raise ValueError(f"{path} can hold at most 2³¹ values; write TIFF, OME-Zarr or NPY")
    if not kind.streams and math.prod(image.shape) > limits.MAX_SIDE**2:
        raise ValueError(f"{path} cannot be written piece by piece; write TIFF, OME-Zarr or NPY")
    if not kind.alpha and image.size("S") in (2, 4):
        raise ValueError(f"{path} cannot hold an alpha channel; write PNG or TIFF")


def write_image(
    path: StrPath, image: Image | Any, *, dtype: str | None = None, overwrite: bool = False
) -> None:
    """Write an `Image`, or a bare array, in the format that the extension names.

    Scientific formats get float32 in the image's own units, but a photograph in TIFF gets the full
    scale of its type. An integer ``dtype`` rounds, and clipped pixels are counted in a message.
    The file appears whole or not at all.
    """
    path = Path(path)
    if not isinstance(image, Image):
        image = Image(np.asarray(image), guess_axes(np.shape(image)))
    check_writable(path, image, dtype)
    kind = format_of(path)
    clipped: list[int] = []
    with claimed(path):
        if os.path.lexists(located(path)) and not overwrite:
            raise FileExistsError(f"{path} exists, and overwriting was not asked for")
        if is_folder(located(path)):
            raise ValueError(f"{path} is a folder; name a file")
        if lost := _lost(image, kind):
            logger.warning("%s cannot hold the %s", path, " or the ".join(lost))
        converted = _converted(image, kind, dtype, path, clipped)
        with atomic(path) as partial:
            kind.function("write")(partial, converted, path.name)
    if count := sum(clipped):
        logger.warning(
            "%s: %d values were clipped to the range of %s", path, count, converted.data.dtype
        )


def _lost(image: Image, kind: Format) -> list[str]:
    meta = image.metadata
    # A print resolution, a white level and a history say nothing about the measurement.
    held = {
        name: FIELDS[name]["label"]
        for name in meta.stated()
        if name not in ("dpi", "white", "history")
    }
    if "icc_profile" in held and "icc_profile" in kind.keeps:
        held.pop("curve", None)
    if "exif" in kind.keeps and not (kind.picture or kind is TIFF) and position(meta.exif):
        held["position"] = "GPS position"
    if "fits header" in meta.native:
        held["fits header"] = "FITS header"
    if image.uncertainty is not None:
        held["uncertainty"] = "uncertainty"
    if kind is NPY and guess_axes(image.data.shape) != image.axes:
        held["axes"] = f"axes {image.axes}"
    return [label for name, label in held.items() if name not in kind.keeps]


def _converted(
    image: Image, kind: Format, dtype: str | None, path: Path, clipped: list[int]
) -> Image:
    """As each piece is written, the number of its ``clipped`` values is added to that list."""
    scale, white = value_scale(image, path, dtype), image.white
    target = _stored_type(image, kind, dtype)
    if scale != 1:
        reason = "to make white 1" if target.kind == "f" else "to fit its integers"
        logger.warning("%s holds the values times %.6g, %s", path, scale, reason)
    black = image.metadata.black
    metadata = replace(image.metadata, white=white * scale, black=black and black * scale)
    if target == image.data.dtype and scale == 1:
        return replace(image, metadata=metadata)

    def convert(values: np.ndarray) -> np.ndarray:
        values = values.astype(np.float64) * scale
        if target.kind == "f":
            return values
        values = values.round()
        inside = np.nan_to_num(values).clip(np.iinfo(target).min, np.iinfo(target).max)
        clipped.append(int((inside != values).sum()))
        return inside

    values = mapped(image.data, target, convert)
    return Image(values, image.axes, metadata, uncertainty=image.uncertainty)


def value_scale(image: Image, path: Path, dtype: str | None) -> float:
    """The factor on the values that are written. Measurements keep their units where they can.

    A viewer shows a picture's white only at the full scale of its type, which is 1 for floats.
    """
    kind = format_of(path)
    target = _stored_type(image, kind, dtype)
    top = 1 if target.kind == "f" else np.iinfo(target).max
    for_display = image.curve() is not LINEAR or image.metadata.native.get("photograph")
    if (kind.picture or kind is TIFF) and for_display and image.white > 1:
        return top / image.white
    return _picture_scale(image, top) if kind.picture else 1.0


def _stored_type(image: Image, kind: Format, dtype: str | None) -> np.dtype:
    usual = "uint8" if 1 < image.white <= 255 else kind.dtypes[-1]
    return np.dtype(dtype or (usual if kind.picture else kind.dtypes[0]))


def _picture_scale(image: Image, top: int) -> float:
    """Counts stay counts where they fit. Otherwise white becomes ``top``."""
    if image.white > 1:
        return min(top / image.white, 1)
    brightest = float(np.nanmax(image.data, initial=0))  # Floats are fractions of 1, or counts.
    return top if brightest <= 2 else min(top / brightest, 1)
