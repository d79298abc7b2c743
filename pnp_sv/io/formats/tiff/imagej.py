"""ImageJ's additions to TIFF: a description of keys and values, plane labels and colour tables."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pnp_sv.base.notes import note
from pnp_sv.io.colour import colour_tables, display_fields
from pnp_sv.io.image import Image
from pnp_sv.io.metadata import Metadata
from pnp_sv.io.parsing import magnitude_or_none, pair_or_none, positive_or_none
from pnp_sv.io.units import MICROMETRES, SECONDS

#: ImageJ has a place for these fields of `Metadata`.
STANDARD_FIELDS = {"pixel_size", "z_step", "time_step"}

# These keys describe how the input lay in its file, so they are not passed on to a result.
_LAYOUT_KEYS = {"ImageJ", "SCIFIO", "images", "channels", "slices", "frames", "hyperstack", "order"}
# These keys are dropped too. The display range would clip a result, and tables are written anew.
_DISPLAY_KEYS = {"min", "max", "Ranges", "LUTs"}


class _Units(NamedTuple):
    """The size of each axis's unit, in µm or seconds. It is None for a unit such as "pixel"."""

    x: Any
    y: Any
    z: Any
    time: Any


def read_fields(entries: dict[str, Any], resolution: tuple[float, float] | None) -> dict[str, Any]:
    """Return the fields of `Metadata` that ImageJ's ``entries`` state.

    ``resolution`` is TIFF's number of pixels in one unit, along X and along Y.
    """
    kept = {key: value for key, value in entries.items() if key not in _LAYOUT_KEYS | _DISPLAY_KEYS}
    units = _units(kept)
    width, height = (1 / count if count else 0 for count in resolution or (0, 0))
    tables = np.reshape(entries.get("LUTs", np.empty(0, np.uint8)), (-1, 3, 256))
    return {
        "pixel_size": pair_or_none(
            positive_or_none(height, units.y), positive_or_none(width, units.x)
        ),
        "z_step": magnitude_or_none(kept.get("spacing"), units.z),
        "time_step": positive_or_none(kept.get("finterval"), units.time),
        "native": {"imagej": (kept, resolution)},
        **display_fields(list(tables)),
    }


def implied_z_step(entries: dict[str, Any], path: Path) -> float | None:
    """Return the Z step in µm of a stack with no ``spacing``, which ImageJ omits if it is 1."""
    unit = _units(entries).z
    if "spacing" in entries or unit is None:
        return None
    note(f"{path} is an ImageJ stack with no spacing, which means a Z step of {unit:g} µm")
    return float(unit)


def can_hold(image: Image) -> bool:
    """Whether ``image`` is gray, of uint8, uint16 or float32, and stacked only along T, Z and C."""
    return image.data.dtype.char in "BHf" and not set("QS") & set(image.axes)


def write_options(image: Image, plane_numbers: np.ndarray) -> dict[str, Any]:
    """Return the options for ``tifffile.imwrite``. Lengths and times keep the input's units.

    ``plane_numbers`` has each plane's number in the input, whose axes may have had another order.
    """
    meta = image.metadata
    entries, resolution = meta.native.get("imagej", ({}, None))
    entries = _with_steps(_with_physical_units(entries, meta), image)
    units = _units(entries)
    if meta.pixel_size:
        resolution = units.x / meta.pixel_size[1], units.y / meta.pixel_size[0]
    elif units.x:
        resolution = None  # The input's resolution would still claim a pixel size.

    # Keys in lower case go into the ASCII description, and the others into a binary tag.
    for key, value in entries.items():
        if key.islower() and isinstance(value, str):
            entries[key] = _escape(value)
    entries["axes"] = image.axes
    old_info = [entries["Info"]] if entries.get("Info") else []
    entries["Info"] = "\n".join([*old_info, *meta.history[-1:]])
    labels = np.atleast_1d(entries.pop("Labels", []))
    if len(labels) == plane_numbers.size:
        entries["Labels"] = labels[plane_numbers.ravel()].tolist()
    elif meta.channel_names:
        entries["Labels"] = list(meta.channel_names) * image.size("T") * image.size("Z")
    tables = colour_tables(meta.tables, meta.colours)
    if len(tables) > 1:
        entries = {"mode": "composite", **entries, "LUTs": tables}
    return {"imagej": True, "metadata": entries, "resolution": resolution}


def _with_physical_units(entries: dict[str, Any], meta: Metadata) -> dict[str, Any]:
    """Return a copy with µm or seconds for each axis that has a known step but no such unit."""
    entries = dict(entries)
    units = _units(entries)
    if meta.pixel_size and None in (units.x, units.y):
        entries.setdefault("zunit", entries.get("unit", "um"))  # Z must not inherit the new unit.
        entries.pop("yunit", None)
        entries["unit"] = "um"
    if meta.z_step and _units(entries).z is None:
        entries["zunit"] = "um"
    if meta.time_step and units.time is None:
        del entries["tunit"]  # The default is seconds.
    return entries


def _with_steps(entries: dict[str, Any], image: Image) -> dict[str, Any]:
    """Return a copy that states the Z step and the time step of ``image``, or omits them."""
    entries = dict(entries)
    meta = image.metadata
    units = _units(entries)
    steps = ("spacing", meta.z_step, units.z), ("finterval", meta.time_step, units.time)
    for key, step, unit in steps:
        if step:
            entries[key] = positive_or_none(step, 1 / unit)
        elif unit:
            entries.pop(key, None)
    if units.z and not meta.z_step and image.size("Z") > 1:
        entries["zunit"] = "pixel"  # With a unit of length, a missing spacing would mean 1.
    return entries


def _units(entries: dict[str, Any]) -> _Units:
    def length(key: str) -> float | None:
        return MICROMETRES.get(_unescape(entries.get(key, entries.get("unit"))))

    time = SECONDS.get(_unescape(entries.get("tunit", "s")))
    return _Units(length("unit"), length("yunit"), length("zunit"), time)


def _escape(text: str) -> str:
    """Replace the characters outside ASCII by Java's escapes, which ImageJ reads."""
    return "".join(c if c.isascii() else f"\\u{ord(c):04X}" for c in text)


def _unescape(text: Any) -> str:
    return re.sub(r"\\u([0-9A-Fa-f]{4})", lambda code: chr(int(code[1], 16)), str(text))
