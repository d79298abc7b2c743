"""Transfer curves, which relate stored values to light, and colour tables for display.

Optics blur light, and not the values that encode it, so an image is decoded before it is restored.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from PIL import ExifTags

from pnp_sv.base.notes import note
from pnp_sv.io.exif import exif_tags

# Curves and colour tables are sampled at these values, from black to white.
_RAMP = np.linspace(0, 1, 256)
# ICC profiles round their curves. Two curves count as equal within this heuristic fraction of
# white, which is a quarter of one 8-bit step.
_CURVE_TOLERANCE = 1e-3
_EXIF_COLOUR_SPACE_SRGB = 1


class TransferCurve(NamedTuple):
    """Functions from values to light and back, with white at 1. Both extend beyond 0 and 1."""

    decode: Callable[[np.ndarray], np.ndarray]
    encode: Callable[[np.ndarray], np.ndarray]


# The constants in these two functions are those of the sRGB standard.
def _decode_srgb(values: np.ndarray) -> np.ndarray:
    power_law = ((np.maximum(values, 0.04045) + 0.055) / 1.055) ** 2.4
    return np.where(values > 0.04045, power_law, values / 12.92)


def _encode_srgb(light: np.ndarray) -> np.ndarray:
    power_law = 1.055 * np.maximum(light, 0.0031308) ** (1 / 2.4) - 0.055
    return np.where(light > 0.0031308, power_law, light * 12.92)


LINEAR = TransferCurve(np.asarray, np.asarray)
SRGB = TransferCurve(_decode_srgb, _encode_srgb)


def tabulated_curve(light: Sequence[float]) -> TransferCurve:
    """Interpolate a table of the ``light`` at evenly spaced values from black to white."""
    values = np.linspace(0, 1, len(light))
    increasing = np.maximum.accumulate(light) + 1e-9 * values  # Only then is there an inverse.
    return TransferCurve(
        decode=partial(_interpolate, values, increasing),
        encode=partial(_interpolate, increasing, values),
    )


def _interpolate(knots: np.ndarray, heights: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Interpolate linearly between the ``knots``, and continue with a slope of 1 beyond them."""
    return np.interp(x, knots, heights) + x - x.clip(knots[0], knots[-1])


def encoding_fields(
    icc_profile: bytes | None, exif: bytes | None, gamma: float | None = None
) -> dict[str, Any]:
    """Return the field ``srgb`` or ``curve`` of `Metadata`, or nothing for linear values.

    The ICC profile decides if there is one, then EXIF's colour space, and then ``gamma``, which
    is PNG's exponent in value = light^γ.
    """
    srgb_light = _decode_srgb(_RAMP)
    if icc_profile:
        light = _profile_curve(icc_profile)
    elif _exif_says_srgb(exif):
        light = srgb_light
    else:
        light = _RAMP ** (1 / (gamma or 1))
    if abs(light - srgb_light).max() < _CURVE_TOLERANCE:
        return {"srgb": True}
    if abs(light - _RAMP).max() < _CURVE_TOLERANCE:
        return {}
    return {"curve": tuple(light.round(7).tolist())}


def _exif_says_srgb(exif: bytes | None) -> bool:
    directory = exif_tags(exif).get_ifd(ExifTags.IFD.Exif)
    return directory.get(ExifTags.Base.ColorSpace) == _EXIF_COLOUR_SPACE_SRGB


def _profile_curve(profile: bytes) -> np.ndarray:
    """Return the luminance that an ICC profile gives to a gray ramp, with white at 1.

    The curve has to be measured, because a profile's name says nothing reliable about it.
    """
    is_gray = profile[16:20] == b"GRAY"  # These bytes of the header name the colour space.
    ramp = _RAMP[None] if is_gray else np.dstack([_RAMP] * 3)
    try:
        xyz = imagecodecs.cms_transform(
            ramp.astype(np.float32),
            profile,
            imagecodecs.cms_profile("xyz"),
            colorspace="gray" if is_gray else "rgb",
            outcolorspace="xyz",
            intent=imagecodecs.CMS.INTENT.RELATIVE_COLORIMETRIC,
        )
    except (imagecodecs.CmsError, ValueError):
        note("an ICC profile is damaged, so the values are taken to be linear")
        return _RAMP
    luminance = xyz[0, :, 1]
    return luminance.astype(float) / luminance[-1]


def hex_colour(rgb: Any) -> str:
    """Convert red, green and blue from 0 to 255 into ``"RRGGBB"``."""
    return bytes(map(int, rgb)).hex().upper()


def display_fields(tables: Sequence[np.ndarray]) -> dict[str, Any]:
    """Return the field of `Metadata` for one ``(3, 256)`` colour table of bytes for each channel.

    The field is ``colours`` if every table is a ramp from black, and otherwise ``tables``.
    """
    colours = tuple(hex_colour(table[:, -1]) for table in tables)
    deviations = (
        abs(table - _ramp_table(colour).astype(int)).max()
        for table, colour in zip(tables, colours, strict=True)
    )
    if all(deviation <= 1 for deviation in deviations):
        return {"colours": colours or None}
    return {"tables": tuple(table.tobytes() for table in tables)}


def colour_tables(
    tables: Sequence[bytes] | None, colours: Sequence[str | None] | None
) -> list[np.ndarray]:
    """Return each channel's ``(3, 256)`` colour table, from those two fields of `Metadata`."""
    if tables:
        return [np.frombuffer(table, np.uint8).reshape(3, 256) for table in tables]
    return [_ramp_table(colour or "FFFFFF") for colour in colours or ()]


def _ramp_table(colour: str) -> np.ndarray:
    """Return the ``(3, 256)`` colour table from black to ``"RRGGBB"``."""
    return np.outer(list(bytes.fromhex(colour)), _RAMP).round().astype(np.uint8)
