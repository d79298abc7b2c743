"""The frames of each part are matched to the first, and fused."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from pnp_sv.base.notes import Topic, note
from pnp_sv.solvers.fusion.alignment import Alignment, FaintError, Match, align, match
from pnp_sv.solvers.fusion.measurement import FusedMeasurement
from pnp_sv.solvers.measurement import FrameMeasurement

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
    alignment is to be estimated. A frame is left out of a part in which it is too faint to be
    aligned, but it is an error if that holds for every part.
    """
    never_matched = set(alignments)
    for part_number, (first, *others) in enumerate(parts, 1):
        matches: list[Match | None] = []
        for other, (number, alignment) in zip(others, alignments.items(), strict=True):
            try:
                alignment = alignment or align(first, other, number)
            except FaintError:
                if part_number == part_count and number in never_matched:
                    raise
                note_faint_frame(number)
                matches.append(None)
                continue
            frame_match = match(first, other, alignment)
            if frame_match.disagreement > _NOTABLE_DISAGREEMENT:
                note(
                    f"frame {number} disagrees with the first in places, and counts less "
                    "there; check its PSFs, and that nothing has moved or turned",
                    Topic.FRAME,
                )
            never_matched.discard(number)
            matches.append(frame_match)
        yield FusedMeasurement([first, *others], matches, keep_range)


def note_faint_frame(number: int) -> None:
    note(f"frame {number} is left out of planes that are too faint to be aligned", Topic.FRAME)
