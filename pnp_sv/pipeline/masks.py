"""Masks, weights and backgrounds, matched to the planes of an image."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.image import Index
from pnp_sv.io.lazy import Box

#: Takes the index of a plane or volume and a box in it. Returns a number, or an array that
#: broadcasts against the ``(colours, *space)`` pixels of that box.
PixelMap = Callable[[Index, Box], Any]


def pixel_map(image: Image, values: Any, name: str) -> PixelMap:
    """Return the function that reads the ``values`` which belong to any pixels of an ``image``.

    Args:
        values: A number, an array shaped as a plane, a volume or the data, or a mask. A mask is an
            `Image`, and counts as 1 wherever it is not 0, NaN or transparent.
        name: What an error calls the values.
    """
    if isinstance(values, Image):
        as_planes = replace(image, depth="")
        of_planes = _mask_map(as_planes, values.in_row_order(image.metadata.row_order))
        if not image.depth:
            return of_planes
        return _volume_map(of_planes, as_planes.stack_axes.index(image.depth))
    if not np.ndim(values):
        return lambda index, box: values
    if np.shape(values) == image.data.shape:
        stack = image.as_stack(np.asarray(values))
        return lambda index, box: stack[*index, : image.colours, *box]
    shape = image.colours, *image.shape
    try:
        plane = np.broadcast_to(values, shape)
    except ValueError:
        raise ValueError(f"got {name} of shape {np.shape(values)} for y of {shape}") from None
    return lambda index, box: plane[:, *box]


def _volume_map(of_planes: PixelMap, depth_axis: int) -> PixelMap:
    """Stack a map's planes into volumes. ``depth_axis`` is the place of depth in their index."""

    def read(index: Index, box: Box) -> np.ndarray:
        depths, area = box[0], box[1:]
        before, after = index[:depth_axis], index[depth_axis:]
        planes = [of_planes((*before, z, *after), area) for z in range(depths.start, depths.stop)]
        return np.stack(planes, 1)

    return read


def _mask_map(image: Image, mask: Image) -> PixelMap:
    if mask.data.shape == image.data.shape and set(mask.stack_axes) <= {"Q"}:
        mask = Image(mask.data, image.axes)  # Its file names no axes that could contradict these.
    if mask.shape != image.shape:
        raise ValueError(f"got a mask of {mask.shape} pixels for planes of {image.shape}")
    to_mask_index = _match_planes(image, mask)

    def read(index: Index, box: Box) -> np.ndarray:
        mask_index = to_mask_index(index)
        is_set = np.nan_to_num(mask.plane(mask_index)[: mask.colours, *box]) != 0
        if mask.colours != image.colours:
            is_set = is_set.any(0, keepdims=True)
        return is_set & mask.measured_mask(mask_index, box)

    return read


def _match_planes(image: Image, mask: Image) -> Callable[[Index], Index]:
    """Return the function from the index of an image's plane to that of the mask's plane.

    Axes are matched by their names and lengths. Failing that, equally many planes are matched in
    their order, unless both files name their axes and the mask has several of them.
    """
    mask_axes = range(len(mask.stack_shape))
    long_axes = [axis for axis in mask_axes if mask.stack_shape[axis] > 1]
    partners = {
        axis: partner
        for axis in long_axes
        if (partner := _partner_axis(image, mask, axis)) is not None
    }

    def by_axes(index: Index) -> Index:
        return tuple(index[partners[axis]] if axis in partners else 0 for axis in mask_axes)

    def by_order(index: Index) -> Index:
        position = np.ravel_multi_index(index, image.stack_shape)
        return tuple(map(int, np.unravel_index(position, mask.stack_shape)))

    if len(set(partners.values())) == len(long_axes):
        return by_axes
    has_as_many_planes = math.prod(image.stack_shape) == math.prod(mask.stack_shape)
    has_unnamed_axis = "Q" in mask.stack_axes + image.stack_axes
    if has_as_many_planes and (has_unnamed_axis or len(long_axes) == 1):
        return by_order
    raise ValueError(
        f"got a mask of axes {mask.axes} {mask.data.shape} for an image of {image.axes} "
        f"{image.data.shape}; give one plane, or one for each of the image's"
    )


def _partner_axis(image: Image, mask: Image, mask_axis: int) -> int | None:
    """Return the image's stack axis that corresponds to one of the mask's, if just one does."""
    letter, length = mask.stack_axes[mask_axis], mask.stack_shape[mask_axis]
    same_length = [axis for axis, n in enumerate(image.stack_shape) if n == length]
    same_name = [axis for axis in same_length if letter != "Q" and image.stack_axes[axis] == letter]
    candidates = same_name or same_length
    return candidates[0] if len(candidates) == 1 else None
