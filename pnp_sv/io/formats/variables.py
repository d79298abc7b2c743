"""How an image is laid out in NPZ and MAT files, which both hold named variables."""

import json
from typing import Any

import numpy as np

from pnp_sv.io.image import Image
from pnp_sv.io.lazy import to_numpy
from pnp_sv.io.metadata import Metadata
from pnp_sv.io.records import image_with_record

HISTORY_VARIABLE = "pnp_sv_history"
RECORD_VARIABLE = "pnp_sv_metadata"
#: A record of more bytes than this is ignored, so that it cannot exhaust memory.
MAX_RECORD_BYTES = 2**27


def image_to_variables(image: Image) -> dict[str, Any]:
    """Return the values under the name that they were read from, the history, and the record."""
    name = image.metadata.native.get("variable", "image")
    return {
        name: to_numpy(image.data),
        HISTORY_VARIABLE: "\n".join(image.metadata.history),
        RECORD_VARIABLE: json.dumps(image.record() | {"variable": name}),
    }


def image_from_variable(name: str, data: np.ndarray, axes: str, record_json: str | None) -> Image:
    """Build an image from the variable ``name``, and from the file's record if it has one."""
    record = json.loads(record_json or "{}")
    if record.get("variable") != name:  # The user may have saved other arrays in the same file.
        record = {}
    return image_with_record(data, axes, Metadata(native={"variable": name}), record)
