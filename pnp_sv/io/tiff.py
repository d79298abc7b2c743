"""TIFF: plain, ImageJ and OME."""

import json
import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from pnp_sv.io import exif, imagej, lazy, ome_xml
from pnp_sv.io.colour import display, encoding, tables_of
from pnp_sv.io.image import Image, check_declared, choose, known_axes, recorded
from pnp_sv.io.lazy import Box, LazyArray, scratch, write_values
from pnp_sv.io.metadata import Metadata

# A resolution tag that makes pixels larger than this, in µm, is meant for a printer.
_LARGEST_SENSOR_PIXEL = 30
# Beyond this many bytes of values, a file is a BigTIFF, for which we write no EXIF directories.
_LARGEST_CLASSIC = 2**32 - 2**25
_OWN_TAG = 65123  # In the range that TIFF leaves for private use. It holds JSON.
_PLAIN = "generic", "uniform", "shaped"  # The kinds of series that no instrument's software made.
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)


def read(path: Path, array: str | None, large: bool = False) -> Image:
    with _errors_raised(), tifffile.TiffFile(path) as file:
        full = {str(i): s for i, s in enumerate(file.series) if not (i and s.keyframe.is_reduced)}
        index = choose(list(full), array)
        series = full[index]
        page, axes = series.keyframe, _axes(series)
        check_declared(series.shape, series.dtype, axes, large=large)
        if not _is_complete(series):
            raise ValueError("it is truncated: its header declares more data than the file holds")
        data, record = _values(series), json.loads(page.tags.valueof(_OWN_TAG, "{}"))
        fields, table = _fields(file, page, record), _table(page)
        if file.is_ome:
            ome = ome_xml.read(file.ome_metadata, path.parent, int(index), axes, series.shape)
            # Our record has the fields that OME can only hint at.
            fields |= {name: value for name, value in _known(ome).items() if name not in record}
        if file.is_imagej and not record and "Z" in axes and "z_step" not in fields:
            fields["z_step"] = imagej.implied_step(file.imagej_metadata, path)

    inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    # An instrument's values are measurements, whatever their display.
    if record or series.kind not in _PLAIN:
        if table is not None:
            count = data.shape[axes.index("C")] if "C" in axes else 1
            shown = table[:, np.linspace(0, table.shape[1] - 1, 256, dtype=int)]
            fields = display([shown] * count) | fields
        image = recorded(data, axes, Metadata(**fields, inverted=inverted), record)
        return _unmultiplied(image, page)
    # Those of a plain picture mean nothing but the colour that they are displayed in.
    if page.photometric == PHOTOMETRIC.PALETTE and table is not None:
        return Image(_looked_up(data, table), axes + "S", replace(Metadata(**fields), white=None))
    image = _unmultiplied(Image(data, axes, Metadata(**fields)), page)
    return _negative(image) if inverted else image


def other_files(path: Path) -> list[Path]:
    """The further files of an OME-TIFF set."""
    with _errors_raised(), tifffile.TiffFile(path) as file:
        names = ome_xml.other_files(file.ome_metadata) if file.is_ome else []
    return [path.parent / name for name in names]


@contextmanager
def _errors_raised() -> Iterator[None]:
    """tifffile logs damage and reads what it can, which would silently drop planes."""
    handler, logger = BufferingHandler(10**6), logging.getLogger("tifffile")
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    for record in handler.buffer:
        if record.levelno >= logging.ERROR and record.thread == threading.get_ident():
            raise ValueError(f"it is damaged ({record.getMessage()})")


def _is_complete(series: Any) -> bool:
    if series.dataoffset is not None:
        return series.dataoffset + series.nbytes <= series.keyframe.parent.filehandle.size
    return all(
        page is not None
        and any(page.databytecounts)
        and max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
        <= page.parent.filehandle.size
        for page in series
    )


def _axes(series: Any) -> str:
    """Samples beyond the colours that are not one alpha make all of them channels."""
    page, axes = series.keyframe, known_axes(series.axes)
    as_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression == tifffile.COMPRESSION.JPEG
    if page.photometric > PHOTOMETRIC.PALETTE and not as_rgb:
        name = getattr(page.photometric, "name", page.photometric)
        name = "CMYK" if name == "SEPARATED" else name
        raise ValueError(f"its colours are {name}; convert it to gray or RGB")
    colours = 3 if as_rgb or page.photometric == PHOTOMETRIC.RGB else 1
    if page.samplesperpixel > colours and tuple(page.extrasamples) not in _ALPHAS:
        return axes.replace("S", "Q" if "C" in axes else "C")
    return axes


def _values(series: Any) -> np.ndarray:
    if series.dataoffset is None or series.nbytes <= lazy.IN_MEMORY_BYTES:
        return series.asarray(out=scratch(series.shape, series.dtype)).reshape(series.shape)
    file = series.keyframe.parent
    dtype = np.dtype(file.byteorder + series.dtype.char)
    return np.memmap(file.filehandle.path, dtype, "r", series.dataoffset, series.shape)


def _table(page: Any) -> np.ndarray | None:
    """TIFF asks for 16 bits. As libtiff does, take a table that never exceeds 255 to have 8."""
    if (table := page.colormap) is None:
        return None
    return (table >> 8 if table.max() > 255 else table).astype(np.uint8)


def _looked_up(indices: np.ndarray, table: np.ndarray) -> LazyArray:
    def read(box: Box) -> np.ndarray:
        return table.T[indices[box[:-1]].astype(int), box[-1]]

    return LazyArray((*indices.shape, 3), table.dtype, read)


def _known(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _of_colours(image: Image, dtype: Any, function: Any) -> Image:
    """Replace the colours by ``function(colours, alpha)``, as they are read."""
    source = image.including("S")
    axis = source.axes.index("S")

    def read(box: Box) -> np.ndarray:
        box = (*box, slice(0, 1))[: source.data.ndim]
        values = np.moveaxis(source.data[*box[:axis], :, *box[axis + 1 :]], axis, 0).astype(dtype)
        values[: image.colours] = function(values[: image.colours], values[-1])
        return np.moveaxis(values[box[axis]], 0, axis).reshape(
            lazy.shape_of(box[: image.data.ndim])
        )

    metadata = replace(image.metadata, white=image.white)
    return Image(LazyArray(image.data.shape, np.dtype(dtype), read), image.axes, metadata)


def _negative(image: Image) -> Image:
    dtype = np.promote_types(image.data.dtype, np.uint8)
    return _of_colours(image, dtype, lambda values, _: dtype.type(image.white) - values)


def _unmultiplied(image: Image, page: Any) -> Image:
    """Associated alpha is already multiplied into the colours."""
    if tuple(page.extrasamples) != (EXTRASAMPLE.ASSOCALPHA,):
        return image

    def divided(values: np.ndarray, alpha: np.ndarray) -> np.ndarray:
        return values * image.white / np.where(alpha > 0, alpha, image.white)

    return _of_colours(image, np.promote_types(image.data.dtype, np.float32), divided)


def _fields(file: Any, page: Any, record: dict[str, Any]) -> dict[str, Any]:
    """The `Metadata` in the tags."""
    recorded_exif = bytes.fromhex(record.get("exif", ""))
    tags = exif.read_from_tiff(Path(file.filehandle.path), page, recorded_exif)
    icc = page.tags.valueof(34675)
    # Our record states the encoding, which is linear if it says nothing.
    declared = encoding(icc, None if record else tags)
    fields: dict[str, Any] = {"icc_profile": icc, "exif": tags, **declared}
    if page.dtype.kind == "u" and page.bitspersample not in (8, 16, 32, 64):
        fields["white"] = 2**page.bitspersample - 1

    across, down = page.resolution
    unit = {2: 25400.0, 3: 1e4}.get(page.resolutionunit) if 282 in page.tags else None
    if file.is_imagej:
        fields |= imagej.read(file.imagej_metadata, (across, down))
    elif unit and across > 0 and down > 0 and not record.keys() & {"pixel_size", "dpi"}:
        if unit / across < _LARGEST_SENSOR_PIXEL:
            fields["pixel_size"] = unit / down, unit / across
        else:
            fields["dpi"] = across * 25400 / unit, down * 25400 / unit
    return _known(fields)


def write(path: Path, image: Image, name: str) -> None:
    """In the input's own flavour where that can hold the result, and otherwise as plain TIFF."""
    ome = ".ome." in name.lower() or "ome" in image.metadata.native
    image, order = image.including("Y"), ome_xml.ORDER if ome else "QTZCYXS"
    numbers = np.arange(math.prod(image.plane_counts)).reshape(image.plane_counts)
    origins = numbers.transpose(image.permutation(order))
    image = image.arranged(order)
    meta, samples = image.metadata, image.size("S")
    tables = tables_of(meta.tables, meta.colours)
    options: dict[str, Any] = {"metadata": {"axes": image.axes}}
    if size := meta.pixel_size:
        options |= {"resolution": (1e4 / size[1], 1e4 / size[0]), "resolutionunit": "CENTIMETER"}
    elif meta.dpi:
        options |= {"resolution": meta.dpi, "resolutionunit": "INCH"}

    mapped_fields = {"icc_profile"}
    if ome:
        options |= {"metadata": None, "description": ome_xml.write(image)}
        mapped_fields |= ome_xml.MAPPED - ({"stamps"} if image.rows == "Z" else set())
    elif imagej.holds(image) and ("imagej" in meta.native or image.stack_axes or tables):
        options = imagej.options(image, origins)
        mapped_fields |= imagej.MAPPED
    photometric = "rgb" if image.colours == 3 else "miniswhite" if meta.inverted else "minisblack"
    if len(tables) == samples == 1 and not meta.inverted:
        if image.data.dtype == np.uint8:
            photometric = "palette"
        if photometric == "palette" or "imagej" in options:
            options["colormap"] = tables[0].astype(np.uint16) * 257

    tags: list[Any] = [(_OWN_TAG, "s", 0, json.dumps(image.record(mapped_fields)), True)]
    classic = image.data.nbytes <= _LARGEST_CLASSIC
    tags += [tag for tag in exif.tiff_tags(meta.exif) if classic or tag[1] != "I"]
    # tifffile lays out an empty file, into which the values then go piece by piece.
    offset, _ = tifffile.imwrite(
        path,
        shape=image.data.shape,
        dtype=image.data.dtype,
        ome=False,
        photometric=photometric,
        planarconfig="contig" if samples > 1 else None,
        extrasamples=["unassalpha"] if samples in (2, 4) else None,
        iccprofile=meta.icc_profile,
        extratags=tags,
        software="pnp-sv",
        returnoffset=True,
        **options,
    )
    with path.open("r+b") as file:
        file.seek(offset)
        write_values(image.data, file)
    if meta.exif:
        with tifffile.TiffFile(path) as written:
            exif.append_directories(path, written.pages.first, meta.exif)
