"""What ImageJ keeps in a TIFF: fields of text, labels and colour tables."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from pnp_sv.base.notes import note
from pnp_sv.io.colour import display, tables_of
from pnp_sv.io.image import Image
from pnp_sv.io.metadata import magnitude, pair, positive
from pnp_sv.io.units import MICROMETRES, SECONDS

#: The `Metadata` fields that it has a place for.
MAPPED = {"pixel_size", "z_step", "time_step"}
# These describe how the old values lay in the file, or a display range that would clip the new.
_STALE = {"ImageJ", "SCIFIO", "images", "channels", "slices", "frames", "hyperstack", "order"}
_STALE |= {"min", "max", "Ranges", "LUTs"}


def read(given: dict[str, Any], resolution: tuple[float, float] | None) -> dict[str, Any]:
    """The `Metadata` fields. ``resolution`` is the pixels in one unit, across and down."""
    kept = {key: value for key, value in given.items() if key not in _STALE}
    across, down, deep, time = _units(kept)
    width, height = (count and 1 / count for count in resolution or (0, 0))
    tables = np.reshape(given.get("LUTs", np.empty(0, np.uint8)), (-1, 3, 256))
    return {
        "pixel_size": pair(positive(height, down), positive(width, across)),
        "z_step": magnitude(kept.get("spacing"), deep),
        "time_step": positive(kept.get("finterval"), time),
        "native": {"imagej": (kept, resolution)},
        **display(list(tables)),
    }


def implied_step(given: dict[str, Any], path: Path) -> float | None:
    """ImageJ leaves a stack's ``spacing`` out where it is 1 unit. This is that step, in µm."""
    if "spacing" in given or (step := _units(given)[2]) is None:
        return None
    note(f"{path} is an ImageJ stack with no spacing, which means a Z step of {step:g} µm")
    return float(step)


def holds(image: Image) -> bool:
    """ImageJ has no other stacks than T, Z and C, and no colour samples of more than 8 bits."""
    return image.data.dtype.char in "BHf" and not set("QS") & set(image.axes)


def options(image: Image, origins: np.ndarray) -> dict[str, Any]:
    """For ``tifffile.imwrite``. Lengths and times stay in the units that the input had.

    ``origins`` are the planes' numbers in the input, which may have had them in another order.
    """
    meta = image.metadata
    kept, resolution = meta.native.get("imagej", ({}, None))
    fields = dict(kept)
    if meta.pixel_size and None in _units(fields)[:2]:
        fields["zunit"] = fields.get("zunit", fields.get("unit", "um"))
        fields = {k: v for k, v in fields.items() if k != "yunit"} | {"unit": "um"}
    if meta.z_step and _units(fields)[2] is None:
        fields["zunit"] = "um"
    if meta.time_step and _units(fields)[3] is None:
        del fields["tunit"]
    across, down, deep, time = _units(fields)
    if meta.pixel_size:
        resolution = across / meta.pixel_size[1], down / meta.pixel_size[0]
    elif across:
        resolution = None
    for key, step, unit in ("spacing", meta.z_step, deep), ("finterval", meta.time_step, time):
        if step:
            fields[key] = positive(step, 1 / unit)
        elif unit:
            fields.pop(key, None)
    if deep and not meta.z_step and image.size("Z") > 1:
        fields["zunit"] = "pixel"  # With a length as its unit, no spacing would mean 1.

    described = {k: _escaped(v) for k, v in fields.items() if k.islower() and isinstance(v, str)}
    fields |= described | {"axes": image.axes}
    fields["Info"] = "\n".join([*filter(None, [fields.get("Info")]), *meta.history[-1:]])
    if len(labels := np.atleast_1d(fields.pop("Labels", []))) == origins.size:
        fields["Labels"] = labels[origins.ravel()].tolist()
    elif meta.channel_names:
        fields["Labels"] = list(meta.channel_names) * image.size("T") * image.size("Z")
    tables = tables_of(meta.tables, meta.colours)
    if len(tables) > 1:
        fields = {"mode": "composite"} | fields | {"LUTs": tables}
    return {"imagej": True, "metadata": fields, "resolution": resolution}


def _units(fields: dict[str, Any]) -> tuple[Any, ...]:
    """Those of X, Y and Z in µm, and that of time in seconds. None if they are not such units."""
    names = (fields.get(key, fields.get("unit")) for key in ("unit", "yunit", "zunit"))
    lengths = (MICROMETRES.get(_unescaped(name)) for name in names)
    return *lengths, SECONDS.get(_unescaped(fields.get("tunit", "s")))


def _escaped(text: str) -> str:
    """The description is ASCII, and ImageJ reads Java's escapes in it."""
    return "".join(c if c.isascii() else f"\\u{ord(c):04X}" for c in text)


def _unescaped(text: Any) -> str:
    return re.sub(r"\\u([0-9A-Fa-f]{4})", lambda code: chr(int(code[1], 16)), str(text))
