"""What the cards of a FITS header say. XISF carries the same cards."""

import json
import re
import warnings
from typing import Any

import numpy as np
from astropy.io.fits import Card, Header
from astropy.wcs import WCS

from pnp_sv.io.image import Image, recorded
from pnp_sv.io.lazy import Array
from pnp_sv.io.metadata import Metadata, pair, positive

# The cards that state each field of the metadata.
_CARDS = {
    "pixel_size": ("YPIXSZ", "XPIXSZ"),
    "sky_scale": ("PIXSCALE", "PIXELSCL"),
    "mosaic": ("BAYERPAT", "XBAYROFF", "YBAYROFF", "COLORTYP"),
    "row_order": ("ROWORDER",),
}
# Cards that describe the stored values, and would be wrong for the new ones.
_STALE = ("BZERO", "BSCALE", "BLANK", "DATAMIN", "DATAMAX", "CHECKSUM", "DATASUM")
# The cards of a WCS that give its scale. Tables of distortion lie in other extensions.
_LINEAR = re.compile(r"C(DELT|ROTA|UNIT)[12]|(CD|PC)[12]_[12]")
_AXES, _RECORD = "PNPAXES", "PNPMETA"


def described(data: Array, header: Header, axes: str | None = None, **given: Any) -> Image:
    """The image that ``header`` describes. Its container may have ``given`` some fields itself."""
    history = tuple(map(str, header.get("HISTORY", ())))
    stated = _stated(header, data.shape[-2]) | {k: v for k, v in given.items() if v}
    native = stated.pop("native", {}) | {"fits header": header, "fits history": history}
    metadata = Metadata(**stated, history=history, native=native)
    record = json.loads(header.get(_RECORD, "{}"))
    if tuple(record.get("shape", ())) != data.shape:
        record = {}
    return recorded(data, axes or _axes(header, data.shape), metadata, record)


def printable(header: Header) -> Header:
    """A copy with spaces for tabs and the like, which programs write though FITS forbids them."""
    # A card's public image is verified first, and that refuses such characters.
    images = (card._image if card._image and not card._modified else None for card in header.cards)
    return Header(
        [
            Card.fromstring(re.sub("[^ -~]", " ", image)) if image else card
            for card, image in zip(header.cards, images, strict=True)
        ],
        copy=True,
    )


def for_new_values(header: Header) -> Header:
    """A copy without the cards that describe the stored values."""
    header = header.copy()
    for card in _STALE:
        header.remove(card, ignore_missing=True, remove_all=True)
    return header


def _axes(header: Header, shape: tuple[int, ...]) -> str:
    """Three planes are colour, as stacking programs save it, unless a card says what they are."""
    if len(str(header.get(_AXES, ""))) == len(shape):
        return header[_AXES]
    third = str(header.get("CTYPE3", "")).strip().upper()
    psf_library = "DET_YX0" in header or "NXPSFS" in header
    if shape[:-2] == (3,) and third in ("", "RGB") and not psf_library:
        return "SYX"
    return "Q" * (len(shape) - 2) + "YX"


def _stated(header: Header, rows: int) -> dict[str, Any]:
    order = str(header.get("ROWORDER", "")).strip().lower()
    scale = positive(header.get("PIXSCALE")) or positive(header.get("PIXELSCL"))
    return {
        "pixel_size": pair(positive(header.get("YPIXSZ")), positive(header.get("XPIXSZ"))),
        "sky_scale": _wcs_scale(header) or pair(scale, scale),
        "white": positive(header.get("SATURATE")) if header.get("BITPIX", 0) > 0 else None,
        "row_order": order if order in ("top-down", "bottom-up") else None,
        "mosaic": _mosaic(header, rows if order == "bottom-up" else None),
    }


def _wcs_scale(header: Header) -> tuple[float, float] | None:
    if not any(name in header for name in ("CDELT1", "CD1_1", "CD1_2", "PC1_1")):
        return None
    linear = {card: header[card] for card in header if _LINEAR.fullmatch(card)}
    # At the reference point, every projection has the scale of the tangent plane.
    linear |= {card: f"{str(header.get(card))[:5]}TAN" for card in ("CTYPE1", "CTYPE2")}
    try:
        with warnings.catch_warnings(action="ignore"):
            across, down = WCS(Header(linear), naxis=2).celestial.proj_plane_pixel_scales()
        return pair(positive(down.to_value("arcsec")), positive(across.to_value("arcsec")))
    except (ValueError, LookupError, MemoryError):  # No usable WCS. Its cards are still kept.
        return None


def _mosaic(header: Header, upturned_rows: int | None) -> str | None:
    pattern = str(header.get("BAYERPAT", "")).strip().upper()
    if not re.fullmatch("[RGB]{4}|[RGB]{36}", pattern):
        return None
    offset = [int(float(header.get(card, 0))) for card in ("YBAYROFF", "XBAYROFF")]
    return _as_stored(pattern, offset, upturned_rows)


def _as_stored(pattern: str, offset: list[int], upturned_rows: int | None) -> str:
    """BAYERPAT is the sensor's tile from its top left. A bottom-up file has that row last."""
    side = int(len(pattern) ** 0.5)
    rows = np.arange(side) if upturned_rows is None else upturned_rows - 1 - np.arange(side)
    tile = np.reshape(list(pattern), (side, side))
    return "".join(tile[(rows + offset[0]) % side][:, (np.arange(side) + offset[1]) % side].flat)


def header_for(image: Image) -> Header:
    """The input's header, with the cards rewritten whose subject has changed."""
    meta, rows = image.metadata, image.data.shape[-2]
    header = for_new_values(meta.native.get("fits header", Header()))
    before = _stated(header, rows)
    if before["row_order"] != meta.row_order:
        before["mosaic"] = ""
    changed = {name for name in _CARDS if before[name] != getattr(meta, name)}
    for card in _AXES, _RECORD, *(card for name in changed for card in _CARDS[name]):
        header.remove(card, ignore_missing=True, remove_all=True)
    if "pixel_size" in changed and meta.pixel_size:
        header["YPIXSZ"], header["XPIXSZ"] = meta.pixel_size
    if "sky_scale" in changed and meta.sky_scale and len(set(meta.sky_scale)) == 1:
        header["PIXSCALE"] = meta.sky_scale[0], "arcsec a pixel"
    if "row_order" in changed and meta.row_order:
        header["ROWORDER"] = meta.row_order.upper()
    if "mosaic" in changed and meta.mosaic:  # Turning a tile upside down is its own inverse.
        upturned = rows if meta.row_order == "bottom-up" else None
        header["BAYERPAT"] = _as_stored(meta.mosaic, [0, 0], upturned)

    if image.axes != _axes(header, image.data.shape):
        header[_AXES] = image.axes, "array axes, slowest first"
    in_cards = {name for name, value in _stated(header, rows).items() if value}
    header["LONGSTRN"] = "OGIP 1.0"
    header[_RECORD] = json.dumps(image.record({"history", "icc_profile", "exif", *in_cards}))
    old = meta.native.get("fits history", ())
    for line in meta.history[len(old) if meta.history[: len(old)] == old else 0 :]:
        header.add_history(line.encode("unicode_escape").decode())
    return header
