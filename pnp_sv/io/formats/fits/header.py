"""Converting between the cards of a FITS header and `Metadata`. XISF carries the same cards."""

import json
import math
import re
import warnings
from typing import Any

import numpy as np
from astropy.io.fits import Card, Header
from astropy.wcs import WCS

from pnp_sv.io.axes import gray_stack_axes
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import Array
from pnp_sv.io.metadata import Metadata
from pnp_sv.io.parsing import pair_or_none, positive_or_none
from pnp_sv.io.records import image_with_record

_CARDS_BY_FIELD = {
    "pixel_size": ("YPIXSZ", "XPIXSZ"),
    "sky_scale": ("PIXSCALE", "PIXELSCL"),
    "mosaic": ("BAYERPAT", "XBAYROFF", "YBAYROFF", "COLORTYP"),
    "row_order": ("ROWORDER",),
}
# These cards describe the stored values, and would be wrong for a result.
_VALUE_CARDS = ("BZERO", "BSCALE", "BLANK", "DATAMIN", "DATAMAX", "CHECKSUM", "DATASUM")
# These cards give the scale of a world coordinate system (WCS). Its other cards may refer to
# distortion tables in other extensions, which are not at hand here.
_LINEAR_WCS_CARD = re.compile(r"C(DELT|ROTA|UNIT)[12]|(CD|PC)[12]_[12]")
# These two cards are pnp-sv's.
_AXES_CARD = "PNPAXES"
_RECORD_CARD = "PNPMETA"


def image_from_header(
    data: Array,
    header: Header,
    axes: str | None = None,
    native: dict[str, Any] | None = None,
    **overrides: Any,
) -> Image:
    """Build the image that ``header`` describes.

    ``overrides`` are fields of `Metadata` that the file states elsewhere, and that win unless they
    are None. ``native`` is added to `Metadata.native`.
    """
    history = tuple(map(str, header.get("HISTORY", ())))
    fields = _header_fields(header, rows=data.shape[-2])
    fields |= {name: value for name, value in overrides.items() if value}
    native = {**(native or {}), "fits header": header, "fits history": history}
    metadata = Metadata(**fields, history=history, native=native)
    record = json.loads(header.get(_RECORD_CARD, "{}"))
    if tuple(record.get("shape", ())) != data.shape:
        record = {}
    return image_with_record(data, axes or _header_axes(header, data.shape), metadata, record)


def header_for(image: Image) -> Header:
    """Return the header to write: the input's, with new cards for the fields that have changed."""
    meta = image.metadata
    rows = image.data.shape[-2]
    header = without_value_cards(meta.native.get("fits header", Header()))
    old_fields = _header_fields(header, rows)
    changed = {name for name in _CARDS_BY_FIELD if old_fields[name] != getattr(meta, name)}
    if "row_order" in changed:
        changed.add("mosaic")  # The meaning of BAYERPAT depends on the row order.
    outdated = [key for name in changed for key in _CARDS_BY_FIELD[name]]
    for key in _AXES_CARD, _RECORD_CARD, *outdated:
        header.remove(key, ignore_missing=True, remove_all=True)

    if "pixel_size" in changed and meta.pixel_size:
        header["YPIXSZ"], header["XPIXSZ"] = meta.pixel_size
    if "sky_scale" in changed and meta.sky_scale and len(set(meta.sky_scale)) == 1:
        header["PIXSCALE"] = meta.sky_scale[0], "arcsec a pixel"
    if "row_order" in changed and meta.row_order:
        header["ROWORDER"] = meta.row_order.upper()
    if "mosaic" in changed and meta.mosaic:
        # Without offsets, the conversion from BAYERPAT is its own inverse.
        header["BAYERPAT"] = _mosaic_in_array(meta.mosaic, (0, 0), meta.row_order, rows)
    if image.axes != _header_axes(header, image.data.shape):
        header[_AXES_CARD] = image.axes, "array axes, slowest first"

    in_cards = {name for name, value in _header_fields(header, rows).items() if value}
    header["LONGSTRN"] = "OGIP 1.0"  # This declares that a string may continue over several cards.
    record = image.record(without={"history", "icc_profile", "exif", *in_cards})
    header[_RECORD_CARD] = json.dumps(record)
    for line in _new_history(meta):
        header.add_history(line.encode("unicode_escape").decode())
    return header


def printable_copy(header: Header) -> Header:
    """Copy ``header`` with spaces for tabs and the like, which FITS forbids but programs write."""

    def printable(card: Card) -> Card:
        # The public `card.image` verifies the card first, and so refuses such characters.
        if not card._image or card._modified:
            return card
        return Card.fromstring(re.sub("[^ -~]", " ", card._image))

    return Header([printable(card) for card in header.cards], copy=True)


def without_value_cards(header: Header) -> Header:
    """Copy ``header`` without the scaling, the range and the checksums of the stored values."""
    header = header.copy()
    for key in _VALUE_CARDS:
        header.remove(key, ignore_missing=True, remove_all=True)
    return header


def _new_history(meta: Metadata) -> tuple[str, ...]:
    """Return the lines of the history that the input's header does not have yet."""
    old = meta.native.get("fits history", ())
    return meta.history[len(old) :] if meta.history[: len(old)] == old else meta.history


def _header_axes(header: Header, shape: tuple[int, ...]) -> str:
    """Name the axes. Stacking programs save RGB as three planes, so that is the default."""
    if len(str(header.get(_AXES_CARD, ""))) == len(shape):
        return header[_AXES_CARD]
    third_axis = str(header.get("CTYPE3", "")).strip().upper()
    is_psf_library = "DET_YX0" in header or "NXPSFS" in header
    if shape[:-2] == (3,) and third_axis in ("", "RGB") and not is_psf_library:
        return "SYX"
    return gray_stack_axes(len(shape))


def _header_fields(header: Header, rows: int) -> dict[str, Any]:
    """Return the fields of `Metadata` that the cards state, for an image of so many ``rows``."""

    def number(key: str) -> float | None:
        return positive_or_none(header.get(key))

    row_order = str(header.get("ROWORDER", "")).strip().lower()
    sky_scale = number("PIXSCALE") or number("PIXELSCL")
    holds_integers = header.get("BITPIX", 0) > 0
    return {
        "pixel_size": pair_or_none(number("YPIXSZ"), number("XPIXSZ")),
        "sky_scale": _wcs_scale(header) or pair_or_none(sky_scale, sky_scale),
        "white": number("SATURATE") if holds_integers else None,
        "row_order": row_order if row_order in ("top-down", "bottom-up") else None,
        "mosaic": _header_mosaic(header, row_order, rows),
    }


def _wcs_scale(header: Header) -> tuple[float, float] | None:
    """Return a pixel's height and width in arcseconds, if the header has a usable celestial WCS."""
    if not any(key in header for key in ("CDELT1", "CD1_1", "CD1_2", "PC1_1")):
        return None
    cards = {key: header[key] for key in header if _LINEAR_WCS_CARD.fullmatch(key)}
    # At the reference point, every projection has the scale of the tangent plane.
    cards |= {key: f"{str(header.get(key))[:5]}TAN" for key in ("CTYPE1", "CTYPE2")}
    try:
        with warnings.catch_warnings(action="ignore"):
            scales = WCS(Header(cards), naxis=2).celestial.proj_plane_pixel_scales()
        width, height = (positive_or_none(scale.to_value("arcsec")) for scale in scales)
    except (ValueError, LookupError, MemoryError):  # The cards are still passed on to a result.
        return None
    return pair_or_none(height, width)


def _header_mosaic(header: Header, row_order: str, rows: int) -> str | None:
    pattern = str(header.get("BAYERPAT", "")).strip().upper()
    if not re.fullmatch("[RGB]{4}|[RGB]{36}", pattern):  # These are Bayer and X-Trans tiles.
        return None
    row_offset, col_offset = (int(float(header.get(key, 0))) for key in ("YBAYROFF", "XBAYROFF"))
    return _mosaic_in_array(pattern, (row_offset, col_offset), row_order, rows)


def _mosaic_in_array(
    pattern: str, offset: tuple[int, int], row_order: str | None, rows: int
) -> str:
    """Convert BAYERPAT, which begins at the sensor's top left, to the array's first pixel.

    In a bottom-up file, the sensor's top row is the last of the array's ``rows``.
    """
    side = math.isqrt(len(pattern))
    tile = np.reshape(list(pattern), (side, side))
    steps = np.arange(side)
    sensor_rows = rows - 1 - steps if row_order == "bottom-up" else steps
    tile_rows = (sensor_rows + offset[0]) % side
    tile_cols = (steps + offset[1]) % side
    return "".join(tile[np.ix_(tile_rows, tile_cols)].flat)
