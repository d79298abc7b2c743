"""TIFF: plain, ImageJ and OME."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from pnp_sv.io.colour import declares_srgb
from pnp_sv.io.image import AXES, IN_MEMORY_BYTES, Image, Metadata, check_declared, choose, scratch
from pnp_sv.io.units import MICROMETRES

# A resolution tag that makes pixels larger than this, in µm, is meant for a printer.
_LARGEST_SENSOR_PIXEL = 30
# Make, model, orientation, date, artist and copyright: the tags that EXIF shares with TIFF.
_EXIF_TAGS = (271, 272, 274, 306, 315, 33432)
_IMAGEJ_LAYOUT = {"ImageJ", "images", "channels", "slices", "frames", "hyperstack", "min", "max"}
_OME_PIXELS = ("PhysicalSizeZ", "PhysicalSizeZUnit", "TimeIncrement", "TimeIncrementUnit")
_OME_CHANNEL = ("Color", "Fluor", "EmissionWavelength", "ExcitationWavelength")
_OWN_TAG = 65123  # In the range that TIFF leaves for private use. It holds JSON.


def read(path: Path, array: str | None, large: bool = False) -> Image:
    with _errors_raised(), tifffile.TiffFile(path) as file:
        full = {str(i): s for i, s in enumerate(file.series) if not (i and s.keyframe.is_reduced)}
        index = choose(list(full), array)
        series = full[index]
        page, axes = series.keyframe, "".join(a if a in AXES else "Q" for a in series.axes)
        check_declared(series.shape, series.dtype, axes, large=large)
        if not _is_complete(series, file):
            raise ValueError("it is truncated: its header declares more data than the file holds")
        data = series.asarray(out="memmap" if series.nbytes > IN_MEMORY_BYTES else None)
        metadata = _metadata(file, page, int(index))

    unspecified = page.extrasamples and page.extrasamples[0] == EXTRASAMPLE.UNSPECIFIED
    if page.photometric == PHOTOMETRIC.PALETTE and not file.is_imagej:  # ImageJ's is for display.
        data, axes = np.moveaxis(page.colormap[:, data], 0, -1), axes + "S"
        data, metadata = (data >> 8).astype(np.uint8), replace(metadata, white=None)
    elif page.photometric == PHOTOMETRIC.MINISWHITE:
        top = metadata.white or (np.iinfo(data.dtype).max if data.dtype.kind in "iu" else 1)
        data = np.subtract(top, data, out=scratch(data.shape, data.dtype), casting="unsafe")
    elif page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.PALETTE):
        if page.samplesperpixel > 2 or unspecified:
            axes = axes.replace("S", "Q" if "C" in axes else "C")
    elif page.photometric != PHOTOMETRIC.RGB and page.compression != tifffile.COMPRESSION.JPEG:
        raise ValueError("its colours are not gray, RGB or a palette; convert it to one of those")
    return Image(data, axes, metadata)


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
        if record.levelno >= logging.ERROR:
            raise ValueError(f"it is damaged ({record.getMessage()})")


def _is_complete(series: Any, file: Any) -> bool:
    if series.dataoffset is not None:
        return series.dataoffset + series.nbytes <= file.filehandle.size
    return all(
        page is not None
        and any(page.databytecounts)
        and max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
        <= page.parent.filehandle.size
        for page in series
    )


def _metadata(file: Any, page: Any, index: int) -> Metadata:
    across, down = page.resolution
    per_unit = {2: 25400.0, 3: 1e4}.get(page.resolutionunit) if 282 in page.tags else None
    native: dict[str, Any] = {}
    pixel_size = dpi = names = None
    if file.is_imagej:
        fields = file.imagej_metadata.items()
        native["imagej"] = {key: value for key, value in fields if key not in _IMAGEJ_LAYOUT}
        native["resolution"] = across, down
        per_unit = MICROMETRES.get(native["imagej"].get("unit"))
    if per_unit and across > 0 and down > 0:
        if file.is_imagej or per_unit / across < _LARGEST_SENSOR_PIXEL:
            pixel_size = per_unit / down, per_unit / across
        else:
            dpi = across * 25400 / per_unit, down * 25400 / per_unit
    if file.is_ome:
        native["ome"], size, names = _ome(file.ome_metadata, index)
        pixel_size = size or pixel_size

    own = json.loads(page.tags.valueof(_OWN_TAG, "{}"))
    exif = PIL.Image.Exif()
    exif.update({code: page.tags[code].value for code in _EXIF_TAGS if code in page.tags})
    if exif.get(274) == 1:
        del exif[274]
    packed = bytes.fromhex(own["exif"]) if own.get("exif") else exif.tobytes() if exif else None
    icc = page.tags.valueof(34675)
    names = names or own.get("channel_names")
    odd_depth = page.dtype.kind == "u" and page.bitspersample not in (8, 16, 32, 64)
    return Metadata(
        pixel_size=pixel_size,
        dpi=dpi,
        channel_names=tuple(names) if names else None,
        white=2**page.bitspersample - 1 if odd_depth else own.get("white"),
        srgb=own.get("srgb", declares_srgb(icc, packed)),
        icc_profile=icc,
        exif=packed,
        history=tuple(own.get("history", ())),
        native=native,
    )


def _ome(xml: str, index: int) -> tuple[dict[str, Any], Any, list[str] | None]:
    images = ElementTree.fromstring(xml).findall("{*}Image")
    pixels = images[index].find("{*}Pixels") if index < len(images) else None
    if pixels is None:
        return {}, None, None
    given, channels = pixels.attrib, [c.attrib for c in pixels.findall("{*}Channel")]
    kept: dict[str, Any] = {name: given[name] for name in _OME_PIXELS if name in given}
    kept["Name"] = images[index].get("Name", "")
    kept["Channel"] = {
        name: [channel[name] for channel in channels]
        for name in _OME_CHANNEL
        if channels and all(name in channel for channel in channels)
    }
    size = [
        float(given[name]) * MICROMETRES.get(given.get(name + "Unit", "µm"), 0)
        for name in ("PhysicalSizeY", "PhysicalSizeX")
        if name in given
    ]
    names = [channel.get("Name", "") for channel in channels]
    pixel_size = tuple(size) if len(size) == 2 and all(size) else None
    return kept, pixel_size, names if any(names) else None


def write(path: Path, image: Image, name: str) -> None:
    """In the input's own flavour where that can hold the result, and otherwise as plain TIFF."""
    meta = image.metadata
    image = image.arranged("QTZCYXS")
    size = meta.pixel_size if meta.unit == "µm" else None
    names = meta.channel_names
    options: dict[str, Any] = {"metadata": {"axes": image.axes}, "ome": False}
    if size:
        options |= {"resolution": (1e4 / size[1], 1e4 / size[0]), "resolutionunit": "CENTIMETER"}
    elif meta.dpi:
        options |= {"resolution": meta.dpi, "resolutionunit": "INCH"}

    fits_imagej = image.data.dtype.char in "BHf" and not set("QS") & set(image.axes)
    if ".ome." in name.lower() or "ome" in meta.native:
        fields = dict(meta.native.get("ome", {}))
        fields["Channel"] = fields.get("Channel", {}) | ({"Name": list(names)} if names else {})
        fields |= {"PhysicalSizeY": size[0], "PhysicalSizeX": size[1]} if size else {}
        fields |= {"Description": "\n".join(meta.history), "axes": image.axes}
        options |= {"ome": True, "metadata": fields}
    elif fits_imagej and ("imagej" in meta.native or image.stack_axes):
        fields = dict(meta.native.get("imagej", {}))
        fields.pop("Ranges", None)  # The old display range would clip the sharpened image.
        fields["Info"] = "\n".join([*filter(None, [fields.get("Info")]), *meta.history[-1:]])
        if "resolution" in meta.native:
            options |= {"resolution": meta.native["resolution"], "resolutionunit": None}
        elif size:
            options |= {"resolution": (1 / size[1], 1 / size[0]), "resolutionunit": None}
            fields["unit"] = "um"
        if names and "Labels" not in fields:
            fields["Labels"] = list(names) * (image.data.size // np.prod(image.shape) // len(names))
        options |= {"imagej": True, "metadata": fields | {"axes": image.axes}}

    own = {"history": meta.history, "channel_names": names, "white": meta.white, "srgb": meta.srgb}
    exif = PIL.Image.Exif()
    exif.load(meta.exif or b"")
    record = json.dumps(own | {"exif": meta.exif.hex()} if meta.exif else own)
    tags: list[Any] = [(_OWN_TAG, "s", 0, record, True)]
    for code in (code for code in _EXIF_TAGS if code in exif):
        value = ("H", 1, int(exif[code])) if code == 274 else ("s", 0, str(exif[code]).encode())
        tags.append((code, *value, True))
    tifffile.imwrite(
        path,
        image.data,
        photometric="rgb" if image.colours == 3 else "minisblack",
        planarconfig="contig" if image.size("S") > 1 else None,
        extrasamples=["unassalpha"] if image.size("S") in (2, 4) else None,
        iccprofile=meta.icc_profile,
        extratags=tags,
        software="pnp-sv",
        **options,
    )
