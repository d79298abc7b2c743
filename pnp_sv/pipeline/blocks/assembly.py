"""A result as one image, put together from its finished blocks only when it is read."""

import math
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.colour import LINEAR
from pnp_sv.io.image import Index
from pnp_sv.io.lazy import Array, Box, LazyArray, loaded_if_small, scratch, shape_of
from pnp_sv.pipeline.blocks.cut import Block, within
from pnp_sv.pipeline.blocks.tasks import as_json


def outline(image: Image) -> Image:
    """The layout and the description of a result, without its values.

    A mosaic becomes colour, and the axis that is solved as depth becomes Z.
    """
    if image.depth:
        image = replace(image, axes=image.axes.replace(image.depth, "Z"), depth="Z")
    mosaic = image.metadata.mosaic
    if mosaic and "S" not in image.axes:
        at, last = image.axes.index(image.rows), len(image.axes)
        image = image.including("S").transposed([*range(at), last, *range(at, last)])
    sides = zip(image.axes, image.data.shape, strict=True)
    shape = tuple(3 if mosaic and axis == "S" else n for axis, n in sides)
    blank = np.broadcast_to(np.zeros((), np.promote_types(image.data.dtype, np.float32)), shape)
    metadata = replace(image.metadata, white=image.white, mosaic=None)
    return replace(image, data=blank, metadata=metadata)


class Assembly:
    """Collects the restored ``blocks`` of each plane or volume of ``image``, in linear light.

    Those that are already in a file stay there. The rest wait in memory or, if they are large,
    in a temporary file in ``folder``.
    """

    def __init__(
        self, image: Image, blocks: Sequence[Block], linearize: bool | None, folder: Path | None
    ) -> None:
        self.image, self.output, self.curve = image, outline(image), image.curve(linearize)
        self._blocks, self._folder = blocks, folder
        self._parts: dict[Index, list[tuple[Block, int, Array]]] = defaultdict(list)
        self._room: np.ndarray | None = None

    def add(self, index: Index, block: Block, values: Array, first: int = 0) -> None:
        """``values`` hold the colours from the ``first`` on."""
        if isinstance(values, np.ndarray):
            if self._room is None:
                plane = self.output.colours * sum(math.prod(shape_of(b.kept)) for b in self._blocks)
                count = plane * math.prod(self.image.stack_shape)
                self._room = scratch([count], self.output.data.dtype, self._folder)
            place, self._room = self._room[: values.size], self._room[values.size :]
            place[:] = values.ravel()
            values = place.reshape(values.shape)
        # In order of their places, so that rounding does not depend on who was first.
        parts, part = self._parts[index], (block, first, values)
        insort(parts, part, key=lambda own: [span.start for span in own[0].kept])

    def result(self, action: str, settings: dict[str, Any], spread: Self | None = None) -> Image:
        """Its history gains a line with the ``action`` and the ``settings``.

        ``spread`` holds the standard deviations of the light.
        """
        output, record = self.output, as_json(settings | {"linearized": self.curve is not LINEAR})
        history = *output.metadata.history, f"pnp-sv {version('pnp-sv')} {action} {record}"
        data, metadata = self.values(), replace(output.metadata, history=history)
        errors = spread and self._array(partial(self._deviations, spread))
        return Image(data, output.axes, metadata, uncertainty=errors)

    def values(self) -> Array:
        return self._array(self._samples)

    def _array(self, samples: Callable[[Index, Box], np.ndarray]) -> Array:
        blank = self.output.data
        return loaded_if_small(LazyArray(blank.shape, blank.dtype, partial(self._read, samples)))

    def _read(self, samples: Callable[[Index, Box], np.ndarray], box: Box) -> np.ndarray:
        output = self.output
        result, spans = (
            np.empty(shape_of(box), output.data.dtype),
            dict(zip(output.axes, box, strict=True)),
        )
        starts = [
            s.start for axis, s in zip(output.axes, box, strict=True) if axis in output.stack_axes
        ]
        stack, area = output.stacked(result), tuple(spans[axis] for axis in output.space)
        for at in np.ndindex(stack.shape[: len(starts)]):
            index = tuple(i + start for i, start in zip(at, starts, strict=True))
            stack[at] = samples(index, area)[spans.get("S", slice(None))]
        return result

    def _samples(self, index: Index, area: Box) -> np.ndarray:
        light, colours = self._light(index, area), self.output.colours
        light[:colours] = self._encoded(light[:colours])
        if len(light) > colours:
            light[colours:] = self.image.plane(index)[colours:, *area]  # Alpha.
        return light

    def _deviations(self, spread: Self, index: Index, area: Box) -> np.ndarray:
        """Under a curve, half of the span that one standard deviation each way is encoded to."""
        deviations = spread._light(index, area)
        if self.curve is LINEAR:
            return deviations
        light = self._light(index, area)
        return (self._encoded(light + deviations) - self._encoded(light - deviations)) / 2

    def _encoded(self, light: np.ndarray) -> np.ndarray:
        white = self.image.white
        return (
            light
            if self.curve is LINEAR
            else white * self.curve.encode(light.astype(float) / white)
        )

    def _light(self, index: Index, area: Box) -> np.ndarray:
        light = np.zeros((self.output.size("S"), *shape_of(area)), self.output.data.dtype)
        for block, first, values in self._parts[index]:
            ends = (
                (max(a.start, b.start), min(a.stop, b.stop))
                for a, b in zip(area, block.kept, strict=True)
            )
            common = tuple(slice(*end) for end in ends)
            if min(shape_of(common)) > 0:
                inside, own = within(common, block.kept), slice(first, first + len(values))
                light[own, *within(common, area)] += values[:, *inside] * block.fade(inside)
        return light
