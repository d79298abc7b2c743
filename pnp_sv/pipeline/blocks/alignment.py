"""Registration of further frames to the first, once for each part and not for each block.

The constants of this module are heuristics.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pnp_sv.base.notes import Topic, note
from pnp_sv.io.lazy import shape_of
from pnp_sv.pipeline.blocks.block import Block, intersection, whole_box
from pnp_sv.pipeline.blocks.fusion import RegisteredInput, Registration, shifted_planes
from pnp_sv.pipeline.blocks.survey import SurveyedPart
from pnp_sv.sensor import NoDataError, Sample
from pnp_sv.solvers import Solver
from pnp_sv.solvers.fusion.alignment import Alignment, FaintError, MismatchError, align
from pnp_sv.solvers.fusion.matching import align_each_part

# A frame is refused once this many of its blocks have shown another scene than the first frame's.
_MOST_MISMATCHES = 3
# A frame takes part in a block if it shows at least this many of its pixels along each axis.
_NARROWEST_OVERLAP = 8


def register_frames(
    solver: Solver, parts: Iterable[Sequence[SurveyedPart]], part_count: int
) -> Iterator[tuple[Sequence[SurveyedPart], dict[int, Registration]]]:
    """Yield each part with the registrations of its further frames, by their numbers from 2 on.

    Each of the ``parts`` is a sequence of views, one from each frame. The first alignment that is
    found for a frame is reported in a note.
    """

    def register(views: Sequence[SurveyedPart], number: int) -> Registration:
        return _register(solver, views[0], views[number - 1], number)

    numbers = range(2, len(solver.frames) + 1)
    reported: set[int] = set()
    for views, registrations in align_each_part(parts, part_count, numbers, register):
        for number in sorted(registrations.keys() - reported):
            _note_alignment(number, registrations[number].alignment)
        reported.update(registrations)
        yield views, registrations


def read_other_frames(
    block: Block, views: Sequence[SurveyedPart], registrations: Mapping[int, Registration]
) -> tuple[RegisteredInput, ...]:
    """Read what each registered frame shows of a ``block`` of the first, if it shows enough."""
    others = []
    for number, registration in registrations.items():
        view = views[number - 1]
        if counterpart := _counterpart(block, view.blocks, registration.alignment.shift):
            others.append(RegisteredInput(view.read(counterpart), registration))
    return tuple(others)


def _register(
    solver: Solver, first: SurveyedPart, other: SurveyedPart, number: int
) -> Registration:
    """Align two frames in the most central block in which both show the scene."""
    mismatches: list[MismatchError] = []
    too_faint = FaintError(f"frame {number} and the first have no usable pixels in common")
    for block in sorted(first.blocks, key=_distance_from_centre):
        counterpart = _counterpart(block, other.blocks, np.zeros(len(block.frame_shape)))
        if counterpart is None:
            continue
        try:
            first_measurement = first.read(block).measurement(solver)
            other_measurement = other.read(counterpart).measurement(solver)
            alignment = align(first_measurement, other_measurement, number)
        except NoDataError:
            continue
        except FaintError as error:
            too_faint = error
            continue
        except MismatchError as error:
            mismatches.append(error)
            if len(mismatches) == _MOST_MISMATCHES:
                break
            continue
        offset: tuple[float, ...] = ()
        if not block.is_whole_frame:
            offset = _offset(first_measurement.sample, other_measurement.sample, alignment)
        frame_shift = alignment.shift + np.subtract(counterpart.origin, block.origin)
        return Registration(Alignment(tuple(frame_shift.tolist()), alignment.gain), offset)
    raise mismatches[-1] if mismatches else too_faint


def _distance_from_centre(block: Block) -> float:
    middle = np.add(block.origin, np.divide(shape_of(block.solved), 2))
    return float(np.hypot.reduce(middle - np.divide(block.frame_shape, 2)))


def _counterpart(block: Block, other_blocks: Sequence[Block], shift: Any) -> Block | None:
    """Return the box of another frame that shows a ``block`` of the first, or None if too little.

    ``other_blocks`` are those into which the other frame is cut.
    """
    if block.is_whole_frame and other_blocks[0].is_whole_frame:
        return other_blocks[0]
    other_shape = other_blocks[0].frame_shape
    steps = np.round(shift).astype(int).tolist()
    moved = tuple(
        slice(span.start + step, span.stop + step)
        for span, step in zip(block.solved, steps, strict=True)
    )
    box = intersection(moved, whole_box(other_shape))
    narrowest = np.minimum(_NARROWEST_OVERLAP, np.divide(other_shape, 2))
    if np.any(shape_of(box) < narrowest):
        return None
    return Block.without_halo(other_shape, box)


def _offset(first: Sample, other: Sample, alignment: Alignment) -> tuple[float, ...]:
    """Return each channel's mean of other − gain · first, over the pixels that both measured.

    Blur preserves a mean, so it does not matter that the two frames have different PSFs.
    """
    first_light = np.where(first.measured, first.y / first.model.gain, np.nan)
    other_light = np.where(other.measured, other.y / other.model.gain, np.nan)
    shape = first_light.shape[1:]
    other_light = shifted_planes(other_light, alignment.shift, shape, order=0, cval=np.nan)
    gain = np.reshape(alignment.gain, (-1, *(1 for _ in shape)))
    excess = np.ma.masked_invalid(other_light - gain * first_light)
    return tuple(excess.reshape(len(gain), -1).mean(1).filled(0).tolist())


def _note_alignment(number: int, alignment: Alignment) -> None:
    shift = ", ".join(f"{pixels:z.2f}" for pixels in alignment.shift)
    gain = ", ".join(f"{factor:.4g}" for factor in alignment.gain)
    note(f"frame {number} has a shift of ({shift}) and a gain of {gain}", Topic.FRAME)
