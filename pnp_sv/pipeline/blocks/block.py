"""One block of a frame: its pixels, its part of the operator, and its weight in the result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any, Self

import numpy as np

from pnp_sv.io.lazy import Box, shape_of
from pnp_sv.physics import Mosaic
from pnp_sv.physics.composite import Joined
from pnp_sv.physics.linear import AnyOperator

#: Neighbouring blocks fade into each other over this many pixels. The width is a heuristic.
FADE_WIDTH = 16


def join_pieces(pieces: list[Any]) -> Any:
    """Join nested lists of arrays as `numpy.block` does. Pieces of a constant give that number."""
    first = pieces
    while isinstance(first, list):
        first = first[0]
    return np.block(pieces) if np.ndim(first) else first


@dataclass(frozen=True)
class Block:
    """A rectangular part of a frame. Boxes are counted from the frame's first pixel.

    Attributes:
        solved: The pixels that are solved together. With a circular boundary they reach beyond
            the frame, and wrap round.
        kept: The pixels that go into the result. The rest is a halo, which the cut spoils. The kept
            pixels of neighbours overlap by `FADE_WIDTH`.
    """

    frame_shape: tuple[int, ...]
    solved: Box
    kept: Box

    @classmethod
    def without_halo(cls, frame_shape: tuple[int, ...], box: Box) -> Self:
        return cls(frame_shape, box, box)

    @property
    def is_whole_frame(self) -> bool:
        return shape_of(self.kept) == self.frame_shape

    @property
    def origin(self) -> tuple[int, ...]:
        """The position of the first solved pixel in the frame."""
        return origin_of(self.solved)

    def gather(self, read: Callable[[Box], Any], join: Callable[[list], Any] = join_pieces) -> Any:
        """Return the solved pixels, given a function that reads any box within the frame.

        A block that wraps round is read in several pieces, which ``join`` gets as nested lists.
        """
        spans = list(map(_wrapped_spans, self.solved, self.frame_shape))
        pieces = np.fromiter(map(read, product(*spans)), object)
        if len(pieces) == 1:
            return pieces[0]
        return join(pieces.reshape(list(map(len, spans))).tolist())

    def trim(self, image: np.ndarray) -> np.ndarray:
        """Cut the halo off a ``(C, *space)`` image of the solved pixels."""
        return image[:, *relative_to(self.kept, self.solved)]

    def fade_weights(self, box: Box) -> np.ndarray:
        """Return this block's share of the result in a ``box``, counted from its first kept pixel.

        At every pixel of the frame, the shares of all blocks add up to one.
        """
        rise = (np.arange(FADE_WIDTH, dtype=np.float32) + 0.5) / FADE_WIDTH
        profiles = []
        for kept, length, wanted in zip(self.kept, self.frame_shape, box, strict=True):
            profile = np.ones(kept.stop - kept.start, np.float32)
            if kept.start > 0:
                profile[:FADE_WIDTH] *= rise
            if kept.stop < length:
                profile[-FADE_WIDTH:] *= 1 - rise
            profiles.append(profile[wanted])
        return reduce(np.multiply.outer, profiles)

    def operator(self, physics: AnyOperator) -> tuple[AnyOperator, np.ndarray | bool]:
        """Return this block's part of the frame's operator, and a mask of the pixels it models.

        A zero or mirrored boundary still holds at the frame's edges. Along a cut it is wrong, so
        the mask leaves out the pixels within a PSF's reach of a cut. True stands for all pixels.
        """
        if self.solved == whole_box(self.frame_shape):
            return physics, True
        if isinstance(physics, Mosaic):
            blur, modelled = self.operator(physics.blur)
            row, column = self.origin
            return physics.over(blur, (row, column)), modelled

        cropped = self.gather(lambda box: physics.cropped(origin_of(box), shape_of(box)), Joined)
        if has_light_from_outside(physics):
            return cropped, True
        with_boundary = cropped.rebuild(cropped.arguments() | {"boundary": physics.boundary})
        return with_boundary, self._clear_of_cuts(physics.psf_shape)

    def _clear_of_cuts(self, psf_shape: tuple[int, ...]) -> np.ndarray:
        """Return a mask of the solved pixels that get no light from beyond a cut."""
        clear = []
        for span, psf_side, length in zip(self.solved, psf_shape, self.frame_shape, strict=True):
            before = psf_side // 2 if span.start > 0 else 0
            after = psf_side // 2 if span.stop < length else 0
            clear.append(slice(before, span.stop - span.start - after))
        mask = np.zeros(shape_of(self.solved), bool)
        mask[*clear] = True
        return mask


def has_light_from_outside(physics: AnyOperator) -> bool:
    """Whether the operator's blocks get an open boundary, which models light from beyond a cut."""
    return physics.boundary in ("open", "circular")


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple(slice(0, length) for length in shape)


def origin_of(box: Box) -> tuple[int, ...]:
    return tuple(span.start for span in box)


def relative_to(box: Box, outer: Box) -> Box:
    """Count a ``box`` from the first pixel of ``outer``."""
    return tuple(
        slice(span.start - start, span.stop - start)
        for span, start in zip(box, origin_of(outer), strict=True)
    )


def intersection(first: Box, second: Box) -> Box:
    """Return the pixels that two boxes share. If there are none, a side is 0 or negative."""
    return tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop))
        for a, b in zip(first, second, strict=True)
    )


def _wrapped_spans(span: slice, length: int) -> list[slice]:
    """Split a span of a periodic axis into consecutive spans that lie within 0 to ``length``."""
    period_starts = range(span.start // length * length, span.stop, length)
    return [slice(max(span.start - at, 0), min(span.stop - at, length)) for at in period_starts]
