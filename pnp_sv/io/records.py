"""Reading back the JSON record in which a writer keeps what its format has no place for."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pnp_sv.io.axes import stamps_shape
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import Array
from pnp_sv.io.metadata import Metadata


def image_with_record(
    data: Array, axes: str, metadata: Metadata, record: Mapping[str, Any]
) -> Image:
    """Build an image from what a file's format states, and from the `Image.record` in the file.

    The record restores the original axes and shape, and fills in the fields that ``metadata``
    lacks. It is ignored if it describes another number of values, because other programs copy
    headers to data that they have cropped or binned.
    """
    shape = tuple(record.get("shape", data.shape))
    if math.prod(shape) != data.size:
        return Image(data, axes, metadata)
    axes = record.get("axes", axes)
    if metadata.stamps is not None:
        counts = stamps_shape(axes, shape)
        stamps_fit = math.prod(counts) == metadata.stamps.size
        metadata = replace(metadata, stamps=metadata.stamps.reshape(counts) if stamps_fit else None)
    if shape != data.shape:
        data = data.reshape(shape)
    return Image(data, axes, metadata.with_record(record))
