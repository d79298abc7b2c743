"""Which plane of a mask, or of any other map, belongs to which plane of an image."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.image import Index
from pnp_sv.io.lazy import Box

#: From a plane and a box to a number, or to values that broadcast against those pixels.
Map = Callable[[Index, Box], Any]


def map_over(image: Image, values: Any, name: str) -> Map:
    """``values`` are a number, a mask, or an array shaped as a plane, a volume or the data.

    A mask is an `Image`. It is 1 wherever it is not 0, NaN or transparent.
    """
    if isinstance(values, Image):
        flat = replace(image, depth="")
        used = _mask(flat, values.in_row_order(image.metadata.row_order))
        return _through_depth(used, flat.stack_axes.index(image.depth)) if image.depth else used
    if not np.ndim(values):
        return lambda index, box: values
    if np.shape(values) == image.data.shape:
        stack = image.stacked(np.asarray(values))
        return lambda index, box: stack[*index, : image.colours, *box]
    shape = image.colours, *image.shape
    try:
        plane = np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(f"got {name} of shape {np.shape(values)} for y of {shape}") from None
    return lambda index, box: plane[:, *box]


def _through_depth(planes: Map, axis: int) -> Map:
    """A map of volumes from that of their planes, which lie along this ``axis`` of the stack."""

    def volume(index: Index, box: Box) -> np.ndarray:
        places = ((*index[:axis], z, *index[axis:]) for z in range(box[0].start, box[0].stop))
        return np.stack([planes(place, box[1:]) for place in places], 1)

    return volume


def _mask(image: Image, mask: Image) -> Map:
    if mask.data.shape == image.data.shape and set(mask.stack_axes) <= {"Q"}:
        mask = Image(mask.data, image.axes)  # Its file names no axes that could contradict these.
    if mask.shape != image.shape:
        raise ValueError(f"got a mask of {mask.shape} pixels for planes of {image.shape}")
    place = _matching(image, mask)

    def used(index: Index, box: Box) -> np.ndarray:
        own = place(index)
        values = np.nan_to_num(mask.plane(own)[: mask.colours, *box]) != 0
        values = values if mask.colours == image.colours else values.any(0, keepdims=True)
        return values & mask.measured(own, box)

    return used


def _matching(image: Image, mask: Image) -> Callable[[Index], Index]:
    """The mask's plane for each of the image's. Axes match by name, or else by their lengths."""
    ours, theirs = (dict(enumerate(i.stack_shape)) for i in (image, mask))
    long = {axis: n for axis, n in theirs.items() if n > 1}
    found = {}
    for axis, n in long.items():
        fitting = [a for a in ours if ours[a] == n]
        named = [a for a in fitting if image.stack_axes[a] == mask.stack_axes[axis] != "Q"]
        if len(named or fitting) == 1:
            found[axis] = (named or fitting)[0]
    if len(set(found.values())) == len(long):
        return lambda index: tuple(index[found[axis]] if axis in long else 0 for axis in theirs)
    sizes, own_sizes = tuple(ours.values()), tuple(theirs.values())
    unnamed = "Q" in mask.stack_axes + image.stack_axes
    if math.prod(sizes) == math.prod(own_sizes) and (unnamed or len(long) == 1):
        return lambda index: np.unravel_index(np.ravel_multi_index(index, sizes), own_sizes)  # type: ignore[return-value]
    raise ValueError(
        f"got a mask of axes {mask.axes} {mask.data.shape} for an image of {image.axes} "
        f"{image.data.shape}; give one plane, or one for each of the image's"
    )
