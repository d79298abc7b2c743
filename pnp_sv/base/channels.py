"""Which axis of a bare array holds the channels."""

from collections.abc import Sequence

_MOST_SAMPLES = 4  # RGB and alpha.


def channels_last(shape: Sequence[int], frame: Sequence[int] | None = None) -> bool:
    """Whether one image of ``shape`` is ``(*space, C)`` rather than ``(C, *space)``.

    The operator's ``frame`` settles it. Without one, a last axis that is short enough to be a
    pixel's samples holds the channels, unless the first axis is as short.
    """
    if frame is not None:
        return tuple(shape[:-1]) == tuple(frame) != tuple(shape[1:])
    return len(shape) > 2 and shape[-1] <= _MOST_SAMPLES < shape[0]
