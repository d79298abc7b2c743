"""What was read from a file, as labelled lines for a person."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from pnp_sv.io.exif import position
from pnp_sv.io.image import Image
from pnp_sv.io.metadata import FIELDS

_STAMPS = {"time": ("times", "s"), **{axis: (f"stage {axis}", "µm") for axis in "zyx"}}


def summary(image: Image) -> Iterator[tuple[str, str]]:
    sizes = zip(image.axes, image.data.shape, strict=True)
    yield "axes", image.axes
    yield "sizes", ", ".join(f"{axis} {n}" for axis, n in sizes)
    yield "type", image.data.dtype.name
    if image.uncertainty is not None:
        yield "uncertainty", "yes"
    if image.weights is not None:
        yield "flagged pixels", str(image.flagged_count())
    if place := position(image.metadata.exif):
        yield "GPS position", place
    for name, value in image.metadata.stated().items():
        about = FIELDS[name]
        if name == "stamps":
            for column, (label, unit) in _STAMPS.items():
                if len(known := value[column][~np.isnan(value[column])]):
                    ends = dict.fromkeys(map(_text, (known.min(), known.max())))
                    yield label, f"{' to '.join(ends)} {unit}"
        elif name == "history":
            yield from ((about["label"], line) for line in value)
        elif name == "curve":
            middle = np.interp(0.5, np.linspace(0, 1, len(value)), value)
            yield about["label"], f"about gamma {-math.log2(max(middle, 1e-9)):.2f}"
        elif about.get("binary") or value is True:
            yield about["label"], "yes"
        else:
            parts = map(_text, value if isinstance(value, tuple) else [value])
            yield about["label"], f"{', '.join(parts)} {about['unit']}".strip()


def _text(value: Any) -> str:
    return "unknown" if value in (None, "") else value if isinstance(value, str) else f"{value:.6g}"
