"""A quick look at one region of an image, with that region's part of the blur."""

from collections.abc import Callable

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.lazy import Box
from pnp_sv.physics import BlurOperator
from pnp_sv.pipeline.blocks.cut import GRAIN, Block, within

_TILE = 12  # A box that begins at a multiple of this keeps the pattern of any colour mosaic.


def restored_region(
    image: Image, physics: BlurOperator, region: Box, restore: Callable[..., Image]
) -> tuple[Image, tuple[int, ...]]:
    """``restore(image, physics, weights=…)`` of a box of the array, and the index where it begins.

    The box is held within the array, and takes in all channels, and all depths under a 3-D blur.
    The noise is estimated from the box alone.
    """
    space = (image.as_volumes() if len(physics.shape) == 3 else image).space
    kept, solved = [], []
    for axis, span, n in zip(image.axes, region, image.data.shape, strict=True):
        first, last = (0, n) if axis in "CS" + space[:-2] else (span.start or 0, span.stop or n)
        first = min(max(first, 0), n - 1)
        kept.append(slice(first, min(max(last, first + 1), n)))
        halo = (GRAIN if physics.croppable else n) * (axis in space[-2:])
        start = max(first - halo, 0) // _TILE * _TILE if halo else first
        solved.append(slice(start, min(kept[-1].stop + halo, n)))
    box = tuple(solved[image.axes.index(axis)] for axis in space)
    own, explained = Block(physics.shape, box, box).operator(physics)
    result = restore(_cut(image, tuple(solved)), own, weights=explained)
    spans = dict(zip(image.axes, within(tuple(kept), tuple(solved)), strict=True))
    inner = tuple(spans[axis] if axis in space else slice(None) for axis in result.axes)
    return _cut(result, inner), tuple(span.start for span in kept)


def _cut(image: Image, box: Box) -> Image:
    return image.viewed(lambda array: np.asarray(array[box]))
