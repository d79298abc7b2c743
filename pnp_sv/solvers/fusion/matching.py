"""The frames of each part are matched to the first, and fused."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from pnp_sv.base.notes import Topic, note
from pnp_sv.solvers.fusion.alignment import Alignment, FaintError, Match, align, match
from pnp_sv.solvers.fusion.measurement import FusedMeasurement
from pnp_sv.solvers.measurement import FrameMeasurement

Frames = TypeVar("Frames")
Aligned = TypeVar("Aligned")

# A note says when frames disagree at more than this share of their detail.
_NOTABLE_DISAGREEMENT = 0.1


def fuse(
    parts: Iterable[Sequence[FrameMeasurement]],
    part_count: int,
    alignments: Mapping[int, Alignment | None],
    keep_range: bool,
) -> Iterator[FusedMeasurement]:
    """Yield the fused measurement of each part.

    ``alignments`` has an entry under the number of each frame after the first, which is None if the
    alignment is to be estimated.
    """
    numbers = list(alignments)

    def match_frame(frames: Sequence[FrameMeasurement], number: int) -> Match:
        first, *others = frames
        other = others[numbers.index(number)]
        frame_match = match(first, other, alignments[number] or align(first, other, number))
        if frame_match.disagreement > _NOTABLE_DISAGREEMENT:
            note(
                f"frame {number} disagrees with the first in places, and counts less "
                "there; check its PSFs, and that nothing has moved or turned",
                Topic.FRAME,
            )
        return frame_match

    for frames, matches in align_each_part(parts, part_count, numbers, match_frame):
        yield FusedMeasurement(list(frames), [matches.get(n) for n in numbers], keep_range)


def align_each_part(
    parts: Iterable[Frames],
    part_count: int,
    numbers: Sequence[int],
    align_frame: Callable[[Frames, int], Aligned],
) -> Iterator[tuple[Frames, dict[int, Aligned]]]:
    """Yield each part, with ``align_frame(part, number)`` under each of the frames' ``numbers``.

    A frame is left out of a part in which it is too faint to be aligned, but it is an error if
    that holds for every part.
    """
    never_aligned = set(numbers)
    for part_number, part in enumerate(parts, 1):
        aligned = {}
        for number in numbers:
            try:
                aligned[number] = align_frame(part, number)
            except FaintError:
                if part_number == part_count and number in never_aligned:
                    raise
                note(
                    f"frame {number} is left out of planes that are too faint to be aligned",
                    Topic.FRAME,
                )
        never_aligned -= aligned.keys()
        yield part, aligned
