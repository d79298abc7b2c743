"""PixInsight's XISF, through ``xisf``."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import xisf
from astropy.io import fits

from pnp_sv.io.fits_cards import described
from pnp_sv.io.image import Image, check_declared, choose_scene
from pnp_sv.io.lazy import by_frames
from pnp_sv.io.metadata import pair, positive

# Cards that described the array of the FITS file which this one was made from.
_LAYOUT = ("SIMPLE", "XTENSION", "BITPIX", "NAXIS", "EXTEND", "BZERO", "BSCALE", "END")


def read(path: Path, array: str | None) -> Image:
    file = xisf.XISF(str(path))
    images = file.get_images_metadata()
    index = choose_scene([image.get("id") for image in images], array)
    about, node = images[index], file.get_metadata_xml().findall("{*}Image")[index]
    (width, height, count), space = about["geometry"], about.get("colorSpace", "Gray")
    if space not in ("Gray", "RGB"):
        raise ValueError(f"its colours are {space}; convert it to gray or RGB")
    # Any channel beyond those of the colour space is alpha.
    shape, axes = ((height, width), "YX") if count == 1 else ((count, height, width), "SYX")
    check_declared(shape, about["dtype"], axes)
    size = math.prod(shape) * about["dtype"].itemsize
    if about.get("compression", (None, size))[1] != size:
        raise ValueError("it declares another number of bytes than its pixels need")
    if about["location"][0] == "attachment" and sum(about["location"][1:]) > path.stat().st_size:
        raise ValueError("it is truncated: its header declares more data than the file holds")

    def whole(at: tuple[int, ...]) -> np.ndarray:
        """The reader takes every file to be little-endian, and to hold one plane after another."""
        values = file.read_image(index, "channels_first")
        values = values.byteswap() if about.get("byteOrder") == "big" else values
        if about.get("pixelStorage") == "Normal":
            return np.moveaxis(values.reshape(height, width, count), -1, 0)
        return values

    filters = node.find("{*}ColorFilterArray")
    square = filters is not None and filters.get("width") == filters.get("height")
    properties = {name: entry.get("value") for name, entry in about["XISFProperties"].items()}
    pitch = (positive(properties.get(f"Instrument:Sensor:{axis}PixelSize")) for axis in "YX")
    data = by_frames(shape, about["dtype"], 0, whole)
    mosaic = filters.get("pattern") if square else None
    return described(data, _header(node), axes, pixel_size=pair(*pitch), mosaic=mosaic)


def _header(node: Any) -> fits.Header:
    header = fits.Header()
    for keyword in node.findall("{*}FITSKeyword"):
        name, value, comment = (
            keyword.get(key, "").encode("unicode_escape").decode().strip()
            for key in ("name", "value", "comment")
        )
        if name in ("HISTORY", "COMMENT"):
            header[name] = comment or value
        elif name and not name.startswith(_LAYOUT):
            card = fits.Card.fromstring(f"VALUE   = {value}")
            card.verify("silentfix+ignore")
            header.append((name, card.value, comment))
    return header
