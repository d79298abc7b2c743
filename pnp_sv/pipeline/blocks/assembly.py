"""Restored blocks, faded into each other to make the result."""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.colour import LINEAR
from pnp_sv.io.image import Index
from pnp_sv.io.lazy import Array, Box, LazyArray, load_if_small, scratch_array, shape_of
from pnp_sv.pipeline.blocks.block import Block, intersection, origin_of, relative_to
from pnp_sv.pipeline.blocks.inputs import Part


class Contribution(NamedTuple):
    """The weighted ``values`` that one block adds to a ``(C, *space)`` area, at this ``place``."""

    place: tuple[slice, ...]
    values: np.ndarray


def contribution(block: Block, values: Array, area: Box, first_channel: int = 0) -> Contribution:
    """Cut out and weight what a block's kept ``values`` add to an ``area`` that they overlap."""
    overlap = intersection(area, block.kept)
    in_block = relative_to(overlap, block.kept)
    channels = slice(first_channel, first_channel + len(values))
    weighted = values[:, *in_block] * block.fade_weights(in_block)
    return Contribution((channels, *relative_to(overlap, area)), weighted)


def blend(shape: Sequence[int], dtype: Any, *contributions: Contribution) -> np.ndarray:
    """Add up the contributions to an area. They come in the blocks' order, for equal rounding."""
    total = np.zeros(shape, dtype)
    for place, values in contributions:
        total[place] += values
    return total


def result_template(image: Image) -> Image:
    """Return an image with the axes, shape, type and metadata of a result, and zeros as values.

    A mosaic becomes colour, and the axis that is solved as depth becomes Z.
    """
    if image.depth:
        image = replace(image, axes=image.axes.replace(image.depth, "Z"), depth="Z")
    is_mosaic = bool(image.metadata.mosaic)
    if is_mosaic and "S" not in image.axes:
        # The new axis of colours goes just before the rows.
        rows, appended = image.axes.index(image.rows), len(image.axes)
        image = image.with_axis("S").permute_axes([*range(rows), appended, *range(rows, appended)])
    shape = list(image.data.shape)
    if is_mosaic:
        shape[image.axes.index("S")] = 3
    dtype = np.promote_types(image.data.dtype, np.float32)
    zeros = np.broadcast_to(np.zeros((), dtype), shape)
    metadata = replace(image.metadata, white=image.white, mosaic=None)
    return replace(image, data=zeros, metadata=metadata)


class _StoredBlock(NamedTuple):
    block: Block
    first_channel: int
    values: Array


class Assembly:
    """Collects one map of all the blocks of an image, and blends them when a piece of it is read.

    Blocks that are already in a file stay there. The rest wait in memory or, if they are large,
    in a temporary file in ``folder``.

    Args:
        linearize: As for `Image.curve`. Blocks are in linear light, and the result is encoded as
            the ``image`` is.
    """

    def __init__(
        self, image: Image, blocks: Sequence[Block], linearize: bool | None, folder: Path | None
    ) -> None:
        self.template = result_template(image)
        self.curve = image.curve(linearize)
        self._image = image
        self._blocks = blocks
        self._folder = folder
        self._stored: dict[Index, list[_StoredBlock]] = defaultdict(list)
        self._free_space: np.ndarray | None = None

    def add(self, part: Part, block: Block, values: Array) -> None:
        """Take the ``(C, *space)`` values of a block's kept pixels. Blocks come in any order."""
        if isinstance(values, np.ndarray):
            values = self._copy_to_scratch(values)
        stored = _StoredBlock(block, part.first_channel, values)
        insort(self._stored[part.plane], stored, key=lambda entry: origin_of(entry.block.kept))

    def values(self) -> Array:
        """Return the whole map, with the axes of the `template`. A large one is a lazy array."""
        return self._as_array(self._encoded_plane)

    def uncertainty(self, deviations: Self) -> Array:
        """Return the standard deviations of `values`, given the assembly of those of the light."""
        return self._as_array(partial(self._encoded_deviations, deviations))

    def _copy_to_scratch(self, values: np.ndarray) -> np.ndarray:
        """Move values into one array that has room for all blocks, and that a file may back."""
        if self._free_space is None:
            kept_pixels = sum(math.prod(shape_of(block.kept)) for block in self._blocks)
            size = math.prod(self._image.stack_shape) * self.template.colours * kept_pixels
            self._free_space = scratch_array([size], self.template.data.dtype, self._folder)
        copy = self._free_space[: values.size].reshape(values.shape)
        self._free_space = self._free_space[values.size :]
        copy[...] = values
        return copy

    def _as_array(self, read_plane: Callable[[Index, Box], np.ndarray]) -> Array:
        """Make the whole array from a function that gives any area of a plane as (S, *space)."""
        template = self.template

        def read(box: Box) -> np.ndarray:
            spans = dict(zip(template.axes, box, strict=True))
            area = tuple(spans[axis] for axis in template.space)
            samples = spans.get("S", slice(None))
            # These cannot come from `spans`, since several axes may be called Q.
            first_plane = [
                span.start
                for axis, span in zip(template.axes, box, strict=True)
                if axis in template.stack_axes
            ]
            result = np.empty(shape_of(box), template.data.dtype)
            stack = template.as_stack(result)
            for place in np.ndindex(stack.shape[: len(first_plane)]):
                plane = tuple(start + i for start, i in zip(first_plane, place, strict=True))
                stack[place] = read_plane(plane, area)[samples]
            return result

        return load_if_small(LazyArray(template.data.shape, template.data.dtype, read))

    def _encoded_plane(self, plane: Index, area: Box) -> np.ndarray:
        samples = self._light(plane, area)
        colours = self.template.colours
        samples[:colours] = self._encode(samples[:colours])
        if len(samples) > colours:  # Alpha is copied from the input.
            samples[colours:] = self._image.plane(plane)[colours:, *area]
        return samples

    def _encoded_deviations(self, deviations: Self, plane: Index, area: Box) -> np.ndarray:
        """Under a curve such as sRGB, return half the encoded distance from −σ to +σ."""
        sigma = deviations._light(plane, area)
        if self.curve is LINEAR:
            return sigma
        light = self._light(plane, area)
        return (self._encode(light + sigma) - self._encode(light - sigma)) / 2

    def _encode(self, light: np.ndarray) -> np.ndarray:
        if self.curve is LINEAR:
            return light
        white = self._image.white
        return white * self.curve.encode(light.astype(float) / white)

    def _light(self, plane: Index, area: Box) -> np.ndarray:
        """Blend an area of one plane, as ``(S, *space)`` with zeros for any alpha."""
        contributions = (
            contribution(block, values, area, first_channel)
            for block, first_channel, values in self._stored[plane]
            if min(shape_of(intersection(area, block.kept))) > 0
        )
        shape = self.template.size("S"), *shape_of(area)
        return blend(shape, self.template.data.dtype, *contributions)
