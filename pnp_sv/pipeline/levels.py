"""The black and white levels that a file states, as a frame's offset and saturation."""

import math
from dataclasses import replace

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.colour import LINEAR
from pnp_sv.io.image import Index
from pnp_sv.io.lazy import chunk_boxes, lazy_index
from pnp_sv.sensor.clipping import level_near_white
from pnp_sv.solvers.frames import Frame

# The histogram is made from at most this many planes, which is a heuristic.
_COUNTED_PLANES = 8


def with_stated_levels(image: Image, frame: Frame, linearize: bool | None) -> Frame:
    """Add the file's levels to a frame. What the user gave, or turned off, takes precedence."""
    if image.curve(linearize) is not LINEAR:
        return frame
    assumptions = frame.assumptions
    if assumptions.saturation is None and "faults" in assumptions.stages:
        assumptions = replace(assumptions, saturation=stated_saturation(image))
    # A known background, or an operator's offset, may already stand for the black level.
    has_offset = np.any(frame.background) or np.any(getattr(frame.physics, "offset", 0))
    if image.metadata.black and "offset" in assumptions.stages and not has_offset:
        assumptions = replace(assumptions, black=image.metadata.black)
    return replace(frame, assumptions=assumptions)


def stated_saturation(image: Image, index: Index | None = None) -> float | None:
    """Return the level from which a sensor's counts are clipped, if any are near its white level.

    The level is sought in the plane or volume at ``index``, or by default in a few from all over
    the stack. Only raw counts of up to 16 bits have one, and a result of ours never does.
    """
    metadata = image.metadata
    dtype = image.data.dtype
    is_our_result = any(line.startswith("pnp-sv") for line in metadata.history)
    holds_counts = dtype.kind == "u" and dtype.itemsize <= 2 and image.curve() is LINEAR
    if not metadata.white or not holds_counts or is_our_result:
        return None
    indices = list(image.indices()) if index is None else [index]
    step = math.ceil(len(indices) / _COUNTED_PLANES)
    histogram = np.zeros(2**16, np.int64)
    for plane_index in indices[::step]:
        for colour in range(image.colours):
            counts = lazy_index(image.plane(plane_index), [colour])
            for box in chunk_boxes(counts.shape):
                histogram += np.bincount(np.ravel(counts[box]), minlength=len(histogram))
    return level_near_white(histogram, metadata.white, metadata.black or 0)
