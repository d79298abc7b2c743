"""Reading a TIFF file's values and tags."""

import json
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC, RESUNIT

from pnp_sv.io import lazy
from pnp_sv.io.axes import axes_from_names
from pnp_sv.io.colour import display_fields, encoding_fields
from pnp_sv.io.formats.tiff import imagej, ome_xml
from pnp_sv.io.formats.tiff.tags import RECORD_TAG, read_exif
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import Box, LazyArray, scratch_array, shape_of
from pnp_sv.io.limits import TRUNCATED, check_declared
from pnp_sv.io.metadata import Metadata
from pnp_sv.io.records import image_with_record
from pnp_sv.io.selection import choose_array
from pnp_sv.io.units import MICROMETRES

# By this heuristic, a resolution tag that gives larger pixels, in µm, is meant for a printer.
_MAX_SENSOR_PIXEL_SIZE = 30
_RESOLUTION_UNITS = {RESUNIT.INCH: MICROMETRES["inch"], RESUNIT.CENTIMETER: MICROMETRES["cm"]}
# tifffile gives a series one of these kinds if no instrument's software wrote it.
_ORDINARY_SERIES_KINDS = "generic", "uniform", "shaped"
_SINGLE_ALPHA = (EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)


def read(path: Path, array_name: str | None, large: bool = False) -> Image:
    with _raise_logged_errors(), tifffile.TiffFile(path) as file:
        # A later series of reduced resolution is only a thumbnail.
        numbers = [str(i) for i, s in enumerate(file.series) if not (i and s.keyframe.is_reduced)]
        index = int(choose_array(numbers, array_name))
        series = file.series[index]
        page = series.keyframe
        axes = _series_axes(series)
        check_declared(series.shape, series.dtype, axes, large=large)
        if not _is_complete(series):
            raise ValueError(TRUNCATED)
        data = _read_values(series)
        colour_table = _colour_table(page)
        record = json.loads(page.tags.valueof(RECORD_TAG, "{}"))
        fields = _tag_fields(file, page, record)
        if file.is_ome:
            ome = ome_xml.read_fields(file.ome_metadata, path.parent, index, axes, series.shape)
            # The record only has fields that OME cannot state exactly, so here it wins.
            fields |= {name: value for name, value in _drop_none(ome).items() if name not in record}
        if file.is_imagej and not record and "Z" in axes and "z_step" not in fields:
            fields["z_step"] = imagej.implied_z_step(file.imagej_metadata, path)

    inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    if record or series.kind not in _ORDINARY_SERIES_KINDS:
        # The values are measurements. A colour table or an inversion only says how to show them.
        if colour_table is not None:
            channels = data.shape[axes.index("C")] if "C" in axes else 1
            entries = np.linspace(0, colour_table.shape[1] - 1, 256, dtype=int)
            fields = display_fields([colour_table[:, entries]] * channels) | fields
        image = image_with_record(data, axes, Metadata(**fields, inverted=inverted), record)
        return _divide_out_alpha(image, page)

    # The values of an ordinary picture only stand for the colours in which they are shown.
    if page.photometric == PHOTOMETRIC.PALETTE and colour_table is not None:
        metadata = replace(Metadata(**fields), white=None)
        return Image(_apply_palette(data, colour_table), axes + "S", metadata)
    image = _divide_out_alpha(Image(data, axes, Metadata(**fields)), page)
    return _invert(image) if inverted else image


def companion_files(path: Path) -> list[Path]:
    """List the other files of an OME-TIFF that is split over several."""
    with _raise_logged_errors(), tifffile.TiffFile(path) as file:
        names = ome_xml.companion_names(file.ome_metadata) if file.is_ome else []
    return [path.parent / name for name in names]


@contextmanager
def _raise_logged_errors() -> Iterator[None]:
    """Raise the first error that tifffile logs in this thread.

    tifffile logs damage and reads what it can, which would silently drop planes.
    """
    logger = logging.getLogger("tifffile")
    handler = BufferingHandler(capacity=10**6)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    for entry in handler.buffer:
        if entry.levelno >= logging.ERROR and entry.thread == threading.get_ident():
            raise ValueError(f"it is damaged ({entry.getMessage()})")


def _is_complete(series: Any) -> bool:
    """Whether the files hold all the values that the headers of ``series`` declare."""
    if series.dataoffset is not None:  # The values are uncompressed and contiguous.
        return series.dataoffset + series.nbytes <= series.keyframe.parent.filehandle.size
    for page in series:
        if page is None or not any(page.databytecounts):
            return False
        segments = zip(page.dataoffsets, page.databytecounts, strict=True)
        if max(offset + count for offset, count in segments) > page.parent.filehandle.size:
            return False
    return True


def _series_axes(series: Any) -> str:
    """Return the axes. Samples that are not just colours and one alpha all count as channels."""
    page = series.keyframe
    axes = axes_from_names(series.axes)
    is_rgb = page.photometric == PHOTOMETRIC.RGB or (
        # tifffile converts the YCbCr of a JPEG to RGB as it decodes it.
        page.photometric == PHOTOMETRIC.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
    )
    if page.photometric > PHOTOMETRIC.PALETTE and not is_rgb:
        name = getattr(page.photometric, "name", page.photometric)
        name = "CMYK" if name == "SEPARATED" else name
        raise ValueError(f"its colours are {name}; convert it to gray or RGB")
    colours = 3 if is_rgb else 1
    if page.samplesperpixel > colours and tuple(page.extrasamples) not in _SINGLE_ALPHA:
        return axes.replace("S", "Q" if "C" in axes else "C")
    return axes


def _read_values(series: Any) -> np.ndarray:
    """Decode the values, or map them from the file if they are large and uncompressed."""
    if series.dataoffset is None or series.nbytes <= lazy.IN_MEMORY_BYTES:
        return series.asarray(out=scratch_array(series.shape, series.dtype)).reshape(series.shape)
    file = series.keyframe.parent
    dtype = np.dtype(file.byteorder + series.dtype.char)
    return np.memmap(file.filehandle.path, dtype, "r", series.dataoffset, series.shape)


def _tag_fields(file: Any, page: Any, record: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of `Metadata` that the TIFF tags and ImageJ's description state."""
    exif = read_exif(Path(file.filehandle.path), page, bytes.fromhex(record.get("exif", "")))
    icc_profile = page.tags.valueof("InterColorProfile")
    fields: dict[str, Any] = {"icc_profile": icc_profile, "exif": exif}
    # A record states any curve itself. Its values may be linear although the copied EXIF says sRGB.
    fields |= encoding_fields(icc_profile, None if record else exif)
    if page.dtype.kind == "u" and page.bitspersample not in (8, 16, 32, 64):
        fields["white"] = 2**page.bitspersample - 1
    if file.is_imagej:
        fields |= imagej.read_fields(file.imagej_metadata, page.resolution)
    elif not record.keys() & {"pixel_size", "dpi"}:
        fields |= _resolution_fields(page)
    return _drop_none(fields)


def _resolution_fields(page: Any) -> dict[str, Any]:
    """Interpret the resolution tags as a pixel size, or else as a print resolution."""
    unit = _RESOLUTION_UNITS.get(page.resolutionunit) if "XResolution" in page.tags else None
    x_resolution, y_resolution = page.resolution  # These count the pixels in one unit.
    if not (unit and x_resolution > 0 and y_resolution > 0):
        return {}
    if unit / x_resolution < _MAX_SENSOR_PIXEL_SIZE:
        return {"pixel_size": (unit / y_resolution, unit / x_resolution)}
    inch = MICROMETRES["inch"]
    return {"dpi": (x_resolution * inch / unit, y_resolution * inch / unit)}


def _drop_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _colour_table(page: Any) -> np.ndarray | None:
    """Return the page's colour table as ``(3, n)`` bytes, if it has one."""
    table = page.colormap
    if table is None:
        return None
    # TIFF asks for 16 bits. Like libtiff, we take a table that never exceeds 255 to have 8.
    return (table >> 8 if table.max() > 255 else table).astype(np.uint8)


def _apply_palette(indices: np.ndarray, table: np.ndarray) -> LazyArray:
    """Return the RGB colours of ``indices``, along a new last axis."""

    def read_box(box: Box) -> np.ndarray:
        return table.T[indices[box[:-1]].astype(int), box[-1]]

    return LazyArray((*indices.shape, 3), table.dtype, read_box)


def _invert(image: Image) -> Image:
    dtype = np.promote_types(image.data.dtype, np.uint8)
    return _map_colours(image, dtype, lambda colours, alpha: dtype.type(image.white) - colours)


def _divide_out_alpha(image: Image, page: Any) -> Image:
    """Undo associated alpha, which the file has multiplied into the colours."""
    if tuple(page.extrasamples) != (EXTRASAMPLE.ASSOCALPHA,):
        return image

    def divide(colours: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        return colours * image.white / np.where(alpha > 0, alpha, image.white)

    return _map_colours(image, np.promote_types(image.data.dtype, np.float32), divide)


def _map_colours(
    image: Image, dtype: np.dtype, function: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Image:
    """Replace the colour samples by ``function(colours, last_sample)``, as they are read."""
    source = image.with_axis("S")
    axis = source.axes.index("S")

    def read_box(box: Box) -> np.ndarray:
        source_box = box if "S" in image.axes else (*box, slice(0, 1))
        # The function needs all samples of a pixel, whichever of them were asked for.
        pixels = source.data[*source_box[:axis], :, *source_box[axis + 1 :]]
        samples = np.moveaxis(pixels, axis, 0).astype(dtype)
        samples[: image.colours] = function(samples[: image.colours], samples[-1])
        return np.moveaxis(samples[source_box[axis]], 0, axis).reshape(shape_of(box))

    metadata = replace(image.metadata, white=image.white)  # The new dtype implies another white.
    return Image(LazyArray(image.data.shape, dtype, read_box), image.axes, metadata)
