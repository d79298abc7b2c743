"""A quick restoration of one region of an image, with that region's part of the blur."""

from collections.abc import Callable

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.lazy import Box
from pnp_sv.physics import BlurOperator
from pnp_sv.pipeline.blocks.block import Block, relative_to
from pnp_sv.pipeline.blocks.cut import NETWORK_STRIDE

# A crop that begins at a multiple of this keeps the pattern of a mosaic with a period of 2, 4 or 6.
_MOSAIC_ALIGNMENT = 12


def restore_region(
    image: Image, physics: BlurOperator, region: Box, restore: Callable[..., Image]
) -> tuple[Image, tuple[int, ...]]:
    """Restore a ``region`` of the image's array by ``restore(image, physics, weights=…)``.

    The region is clipped to the array, and widened to all channels and, under a 3-D blur, to all
    depths. The noise is estimated from the region alone.

    Returns:
        The restored region, and the index in the image's array at which it begins.
    """
    space = (image.as_volumes() if len(physics.shape) == 3 else image).space
    uncut_axes = "CS" + space[:-2]
    kept, solved = [], []
    for axis, span, size in zip(image.axes, region, image.data.shape, strict=True):
        clipped = slice(0, size) if axis in uncut_axes else _clipped(span, size)
        kept.append(clipped)
        if axis in space[-2:]:
            # The solve includes a halo. An operator that cannot be cropped needs the whole frame.
            halo = NETWORK_STRIDE if physics.croppable else size
            start = max(clipped.start - halo, 0) // _MOSAIC_ALIGNMENT * _MOSAIC_ALIGNMENT
            solved.append(slice(start, min(clipped.stop + halo, size)))
        else:
            solved.append(clipped)

    box = tuple(solved[image.axes.index(axis)] for axis in space)
    cropped_physics, valid_pixels = Block.without_halo(physics.shape, box).operator(physics)
    result = restore(_crop(image, tuple(solved)), cropped_physics, weights=valid_pixels)

    # The result's axes can differ from the image's, as when a mosaic becomes RGB.
    spans = dict(zip(image.axes, relative_to(tuple(kept), tuple(solved)), strict=True))
    without_halo = tuple(spans[axis] if axis in space else slice(None) for axis in result.axes)
    return _crop(result, without_halo), tuple(span.start for span in kept)


def _clipped(span: slice, size: int) -> slice:
    """The part of a span that lies within an axis of this size, or else the nearest element."""
    start = min(max(span.start or 0, 0), size - 1)
    stop = min(max(span.stop or size, start + 1), size)
    return slice(start, stop)


def _crop(image: Image, box: Box) -> Image:
    return image.map_arrays(lambda array: np.asarray(array[box]))
