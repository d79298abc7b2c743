"""Transfer curves and colour tables. Optics blur light, not the values that encode it."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from PIL import ExifTags

from pnp_sv.io.exif import exif_tags

logger = logging.getLogger("pnp_sv")

_VALUES = np.linspace(0, 1, 256)
# Profiles round their curves. Two that differ by less than this, as a share of white, are one.
_SAME = 1e-3


class Curve(NamedTuple):
    """From values to light and back, with white at 1. Both continue past their ends."""

    decode: Callable[[np.ndarray], np.ndarray]
    encode: Callable[[np.ndarray], np.ndarray]


def _decode_srgb(values: np.ndarray) -> np.ndarray:
    curve = ((np.maximum(values, 0.04045) + 0.055) / 1.055) ** 2.4
    return np.where(values > 0.04045, curve, values / 12.92)


def _encode_srgb(light: np.ndarray) -> np.ndarray:
    curve = 1.055 * np.maximum(light, 0.0031308) ** (1 / 2.4) - 0.055
    return np.where(light > 0.0031308, curve, light * 12.92)


LINEAR, SRGB = Curve(np.asarray, np.asarray), Curve(_decode_srgb, _encode_srgb)


def tabulated(light: Sequence[float]) -> Curve:
    """The curve through the ``light`` at evenly spaced values from black to white."""

    def through(xs: np.ndarray, ys: np.ndarray, x: np.ndarray) -> np.ndarray:
        return np.interp(x, xs, ys) + x - x.clip(xs[0], xs[-1])

    values = np.linspace(0, 1, len(light))
    rising = np.maximum.accumulate(light) + 1e-9 * values  # So that it has an inverse.
    return Curve(partial(through, values, rising), partial(through, rising, values))


def encoding(icc_profile: bytes | None, exif: bytes | None, gamma: float | None = None) -> Any:
    """The `Metadata` fields for what a picture declares. ``gamma`` is PNG's: value = light^γ."""
    if icc_profile:
        light = _profile_curve(icc_profile)
    elif exif_tags(exif).get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.ColorSpace) == 1:
        light = _decode_srgb(_VALUES)
    else:
        light = _VALUES ** (1 / (gamma or 1))
    if abs(light - _decode_srgb(_VALUES)).max() < _SAME:
        return {"srgb": True}
    return {} if abs(light - _VALUES).max() < _SAME else {"curve": tuple(light.round(7).tolist())}


def _profile_curve(profile: bytes) -> np.ndarray:
    """The luminance of a gray ramp. A profile's name says nothing reliable about it."""
    gray = profile[16:20] == b"GRAY"
    ramp = _VALUES[None] if gray else np.dstack([_VALUES] * 3)
    try:
        xyz = imagecodecs.cms_transform(
            ramp.astype(np.float32),
            profile,
            imagecodecs.cms_profile("xyz"),
            colorspace="gray" if gray else "rgb",
            outcolorspace="xyz",
            intent=imagecodecs.CMS.INTENT.RELATIVE_COLORIMETRIC,
        )
    except (imagecodecs.CmsError, ValueError):
        logger.warning("an ICC profile is damaged, so the values are taken to be linear")
        return _VALUES
    return xyz[0, :, 1].astype(float) / xyz[0, -1, 1]


def hex_colour(rgb: Any) -> str:
    return bytes(map(int, rgb)).hex().upper()


def ramp_to(colour: str) -> np.ndarray:
    """The ``(3, 256)`` colour table from black to ``"RRGGBB"``."""
    return np.outer(list(bytes.fromhex(colour)), _VALUES).round().astype(np.uint8)


def display(tables: Sequence[np.ndarray]) -> Any:
    """The `Metadata` fields for ``(3, 256)`` tables of bytes, one a channel."""
    ends = tuple(hex_colour(table[:, -1]) for table in tables)
    pairs = zip(tables, ends, strict=True)
    if all(abs(table - ramp_to(end).astype(int)).max() <= 1 for table, end in pairs):
        return {"colours": ends or None}
    return {"tables": tuple(table.tobytes() for table in tables)}


def tables_of(tables: Sequence[bytes] | None, colours: Sequence[str | None] | None) -> list[Any]:
    """The inverse of `display`."""
    if tables:
        return [np.frombuffer(table, np.uint8).reshape(3, 256) for table in tables]
    return [ramp_to(colour or "FFFFFF") for colour in colours or ()]
