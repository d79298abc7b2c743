"""What was read from a file, as labelled lines for a person."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pnp_sv.io.exif import gps_position
from pnp_sv.io.image import Image
from pnp_sv.io.metadata import FIELDS

# This gives the label and the unit of each column of the stamps.
_STAMP_COLUMNS = {"time": ("times", "s"), **{axis: (f"stage {axis}", "µm") for axis in "zyx"}}


def summary(image: Image) -> Iterator[tuple[str, str]]:
    """Yield a label and a text for the layout of ``image``, and for each known field."""
    sizes = zip(image.axes, image.data.shape, strict=True)
    yield "axes", image.axes
    yield "sizes", ", ".join(f"{axis} {length}" for axis, length in sizes)
    yield "type", image.data.dtype.name
    if image.uncertainty is not None:
        yield "uncertainty", "yes"
    if image.weights is not None:
        yield "flagged pixels", str(image.flagged_count())
    if position := gps_position(image.metadata.exif):
        yield "GPS position", position
    for name, value in image.metadata.known_fields().items():
        info = FIELDS[name]
        if name == "stamps":
            yield from _stamp_ranges(value)
        elif name == "history":
            yield from ((info.label, line) for line in value)
        elif name == "curve":
            yield info.label, f"about gamma {_equivalent_gamma(value):.2f}"
        elif info.binary or value is True:
            yield info.label, "yes"
        else:
            entries = value if isinstance(value, tuple) else [value]
            text = ", ".join(map(_format_entry, entries))
            yield info.label, f"{text} {info.unit}".strip()


def _stamp_ranges(stamps: np.ndarray) -> Iterator[tuple[str, str]]:
    for column, (label, unit) in _STAMP_COLUMNS.items():
        known = stamps[column][~np.isnan(stamps[column])]
        if len(known):
            low, high = _format_entry(known.min()), _format_entry(known.max())
            yield label, f"{low} {unit}" if low == high else f"{low} to {high} {unit}"


def _equivalent_gamma(curve: Sequence[float]) -> float:
    """Return the exponent of the power law that agrees with a transfer curve at half of white."""
    light = np.interp(0.5, np.linspace(0, 1, len(curve)), curve)
    return -math.log2(max(light, 1e-9))


def _format_entry(entry: Any) -> str:
    if entry in (None, ""):
        return "unknown"
    return entry if isinstance(entry, str) else f"{entry:.6g}"
