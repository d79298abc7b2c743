"""Which axis of a bare array holds the channels."""

from collections.abc import Sequence

#: A pixel has at most this many samples: red, green, blue and alpha.
MAX_SAMPLES_PER_PIXEL = 4


def channels_last(shape: Sequence[int], frame: Sequence[int] | None = None) -> bool:
    """Whether one image of ``shape`` is ``(*space, C)`` rather than ``(C, *space)``.

    ``frame`` is the spatial shape that the operator expects, and settles the question. Without
    it, the last axis holds the channels if it is at most 4 long and the first axis is longer.
    """
    if frame is not None:
        fits_channels_last = tuple(shape[:-1]) == tuple(frame)
        fits_channels_first = tuple(shape[1:]) == tuple(frame)
        return fits_channels_last and not fits_channels_first
    return len(shape) > 2 and shape[-1] <= MAX_SAMPLES_PER_PIXEL < shape[0]
