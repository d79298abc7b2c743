"""Writing a TIFF file, in the flavour of the input where that can hold the result."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from pnp_sv.io.colour import colour_tables
from pnp_sv.io.formats.tiff import imagej, ome_xml
from pnp_sv.io.formats.tiff.tags import RECORD_TAG, append_exif_directories, exif_extratags
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import write_values
from pnp_sv.io.metadata import Metadata
from pnp_sv.io.units import MICROMETRES

# Beyond this many bytes of values, tifffile writes a BigTIFF, which gets no EXIF directories.
_MAX_CLASSIC_BYTES = 2**32 - 2**25


def write(path: Path, image: Image, final_name: str) -> None:
    is_ome = ".ome." in final_name.lower() or "ome" in image.metadata.native
    axis_order = ome_xml.AXIS_ORDER if is_ome else "QTZCYXS"
    image = image.with_axis("Y")
    # ImageJ has a label for each plane, which must follow it when the axes are sorted.
    plane_numbers = np.arange(math.prod(image.plane_counts)).reshape(image.plane_counts)
    plane_numbers = plane_numbers.transpose(image.permutation(axis_order))
    image = image.with_axis_order(axis_order)
    meta = image.metadata

    # Each flavour has options for tifffile, and fields that the record need not repeat.
    options: dict[str, Any]
    has_colour_tables = meta.tables or meta.colours
    if is_ome:
        options = {"metadata": None, "description": ome_xml.description(image)}
        options |= _resolution_options(meta)
        standard_fields = ome_xml.standard_fields(image)
    elif imagej.can_hold(image) and (
        "imagej" in meta.native or image.stack_axes or has_colour_tables
    ):
        options = imagej.write_options(image, plane_numbers)
        standard_fields = imagej.STANDARD_FIELDS
    else:
        options = {"metadata": {"axes": image.axes}, **_resolution_options(meta)}
        standard_fields = set()
    options |= _colour_options(image, is_imagej="imagej" in options)

    record = json.dumps(image.record(without={"icc_profile", *standard_fields}))
    is_classic = image.data.nbytes <= _MAX_CLASSIC_BYTES
    extratags = [
        (RECORD_TAG, "s", 0, record, True),
        *exif_extratags(meta.exif, with_directories=is_classic),
    ]
    # tifffile lays out an empty file, into which the values then go piece by piece.
    data_offset, _ = tifffile.imwrite(
        path,
        shape=image.data.shape,
        dtype=image.data.dtype,
        ome=False,
        iccprofile=meta.icc_profile,
        extratags=extratags,
        software="pnp-sv",
        returnoffset=True,
        **options,
    )
    with path.open("r+b") as file:
        file.seek(data_offset)
        write_values(image.data, file)
    if meta.exif:
        with tifffile.TiffFile(path) as tiff:
            append_exif_directories(path, tiff.pages.first, meta.exif)


def _resolution_options(meta: Metadata) -> dict[str, Any]:
    if meta.pixel_size:
        height, width = meta.pixel_size
        pixels_per_cm = MICROMETRES["cm"] / width, MICROMETRES["cm"] / height
        return {"resolution": pixels_per_cm, "resolutionunit": "CENTIMETER"}
    if meta.dpi:
        return {"resolution": meta.dpi, "resolutionunit": "INCH"}
    return {}


def _colour_options(image: Image, *, is_imagej: bool) -> dict[str, Any]:
    """Return tifffile's options for the samples of a pixel, and for a single colour table."""
    meta = image.metadata
    samples = image.size("S")
    gray = "miniswhite" if meta.inverted else "minisblack"
    options: dict[str, Any] = {
        "photometric": "rgb" if image.colours == 3 else gray,
        "planarconfig": "contig" if samples > 1 else None,
        "extrasamples": ["unassalpha"] if samples > image.colours else None,
    }
    tables = colour_tables(meta.tables, meta.colours)
    if len(tables) == 1 and samples == 1 and not meta.inverted:
        # An 8-bit image gets the table as its palette. ImageJ also reads one beside other types.
        if image.data.dtype == np.uint8:
            options["photometric"] = "palette"
        if image.data.dtype == np.uint8 or is_imagej:
            options["colormap"] = tables[0].astype(np.uint16) * 257  # This maps 255 to 65535.
    return options
