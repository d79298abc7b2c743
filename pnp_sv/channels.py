"""Which axis of a bare array holds the channels, and whether they are one gray picture."""

from collections.abc import Sequence

import numpy as np

_MOST_SAMPLES = 4  # RGB and alpha.


def channels_last(shape: Sequence[int], frame: Sequence[int] | None = None) -> bool:
    """Whether one image of ``shape`` is ``(*space, C)`` rather than ``(C, *space)``.

    The operator's ``frame`` settles it. Without one, a last axis that is short enough to be a
    pixel's samples holds the channels, unless the first axis is as short.
    """
    if frame is not None:
        return tuple(shape[:-1]) == tuple(frame) != tuple(shape[1:])
    return len(shape) > 2 and shape[-1] <= _MOST_SAMPLES < shape[0]


def repeats_gray(images: np.ndarray) -> bool:
    """Whether ``(..., C, H, W)`` images are gray ones that were saved with three channels.

    Those share their noise too, which a prior for colour would take for detail.
    """
    if images.shape[-3] != 3:
        return False
    red, *others = np.moveaxis(images, -3, 0)
    return all(np.array_equal(red, other, equal_nan=True) for other in others)
