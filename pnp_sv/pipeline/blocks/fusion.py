"""Several images of one scene: each plane is aligned once, and then fused block by block."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from pnp_sv.base.notes import Topic, note
from pnp_sv.io import Image
from pnp_sv.pipeline.blocks.cut import Block
from pnp_sv.pipeline.blocks.survey import Plan
from pnp_sv.pipeline.blocks.tasks import Task
from pnp_sv.sensor import NoDataError, Sample
from pnp_sv.solvers import Result, Solver
from pnp_sv.solvers.fusion.alignment import Alignment, FaintError, MismatchError, align
from pnp_sv.solvers.fusion.matching import note_faint_frame
from pnp_sv.solvers.fusion.measurement import PER_FRAME

Reader = Callable[[Block], Task]

# Frames are refused once this many of their blocks have shown different scenes.
_TRIES = 3
# A frame takes part in a block if it has at least this many of its pixels along each axis.
_NARROWEST = 8


def check_images(images: Sequence[Image]) -> None:
    """Refuse images whose planes or pixels do not correspond to those of the first."""
    first = images[0]
    for number, image in enumerate(images[1:], 2):
        if first.metadata.mosaic or image.metadata.mosaic:
            raise ValueError("got a raw colour mosaic among several frames; demosaic them first")
        if _planes(image) != _planes(first):
            raise ValueError(
                f"got frame {number} with axes {image.axes} {image.data.shape}, and the first with "
                f"{first.axes} {first.data.shape}; give all the same planes and colours"
            )
        orders = {own.metadata.row_order for own in (first, image)} - {None}
        if len(orders) > 1:
            raise ValueError(f"got frames whose rows run both ways; make all {orders.pop()}")
        for kind in ("spacing", "voxel_size") if first.depth else ("spacing",):
            ours, theirs = getattr(first, kind), getattr(image, kind)
            if ours and theirs and not np.allclose(ours, theirs, rtol=0.01, atol=0):
                raise ValueError(
                    f"got frame {number} with pixels of {theirs} µm, and the first with {ours}; "
                    "resample them to one size"
                )


class Other(NamedTuple):
    """What frame ``k``, counted from 0, has of a block. ``alignment`` is that of the whole.

    ``offset`` is what each of its channels shows beyond the gain times the first frame.
    """

    k: int
    task: Task
    alignment: Alignment
    offset: tuple[float, ...]


@dataclass(frozen=True)
class FusedTask(Task):
    """A block of the first frame, with what the ``others`` show of the same place."""

    others: tuple[Other, ...]

    def solve(self, common: Solver, callback: Any = None) -> Result:
        try:
            return self._solve(common, self.others, callback)
        except NoDataError:
            frames = [common.for_frames([frame]) for frame in common.frames]
            usable = [other for other in self.others if _has_data(other.task, frames[other.k])]
            if usable and not _has_data(self, frames[0]):
                return self._without_first(common, usable, callback)
            return self._solve(common, usable, callback)

    def _without_first(self, common: Solver, others: Sequence[Other], callback: Any) -> Result:
        """Solved on the next frame's pixels, and then moved to the first's pixels and units."""
        lead, *rest = others
        shift, gain = map(np.array, lead.alignment)
        for i, other in enumerate(rest):
            apart, ratio = other.alignment.shift - shift, other.alignment.gain / gain
            rest[i] = other._replace(alignment=Alignment(tuple(apart), tuple(ratio)))
        task = FusedTask(**vars(replace(lead.task, maps=self.maps)), others=tuple(rest))
        result = task._solve(common, rest, callback, lead.k)
        within, each = shift + _apart(self.block, lead.task.block), (-1, *(1 for _ in shift))

        def converted(values: np.ndarray, offset: Any) -> np.ndarray:
            moved = _moved(values[0], within, self.y.shape, order=5, mode="nearest")
            scaled = (moved - np.reshape(offset, each)) / gain.reshape(each)
            return scaled[None].astype(values.dtype)

        spread = None if result.uncertainty is None else converted(result.uncertainty, 0).clip(0)
        settings = {name: v for name, v in result.settings.items() if name not in PER_FRAME}
        image, unseen = converted(result.image, lead.offset), np.nan * self.y[None]
        return replace(result, image=image, residual=unseen, parts=[settings], uncertainty=spread)

    def _solve(
        self, common: Solver, others: Sequence[Other], callback: Any, lead: int = 0
    ) -> Result:
        """``lead`` is the frame that this task's pixels are from."""
        singles, frames = [common.for_frames([frame]) for frame in common.frames], []
        first, trust = self.solver(singles[lead])
        ys, weights = [self.y[None]], [trust]
        for k, task, (shift, gain), _ in others:
            own, trust = task.solver(singles[k])
            within = Alignment(tuple(np.add(shift, _apart(self.block, task.block)).tolist()), gain)
            frames.append(replace(own.frames[0], number=k + 1, alignment=within))
            ys.append(task.y[None])
            weights.append(trust)
        fused, wanted = first.for_frames([*first.frames, *frames]), "uncertainty" in self.maps
        result = fused.solve(
            ys if frames else ys[0],
            weights=weights if frames else weights[0],
            callback=callback,
            uncertainty=wanted,
        )

        # The record lists every frame, and counts shifts from the corner of the whole.
        settings, present = dict(result.settings), [lead, *(other.k for other in others)]
        for name in settings.keys() & set(PER_FRAME):
            found = dict(zip(present, settings[name], strict=True))
            found |= {other.k: other.alignment.shift for other in others if name == "shifts"}
            settings[name] = [found.get(k) for k in range(len(singles))]
        return replace(
            result, parts=[settings], residual=result.residual[0] if frames else result.residual
        )


def fused_tasks(
    plans: Sequence[Plan], all_series: Sequence[Sequence[Any]]
) -> Iterator[tuple[Any, Block, FusedTask]]:
    """The tasks of all planes, from the plan of each frame alone.

    A frame is left out of a plane in which it is too faint to be aligned, but not out of all.
    """
    unmatched, remaining = set(range(1, len(plans))), sum(map(len, all_series))
    for series in all_series:
        for planes in zip(*(plan.readers(series) for plan in plans), strict=True):
            reads, found, offsets = [read for _, read in planes], {}, {}
            remaining -= 1
            for k in range(1, len(plans)):
                try:
                    found[k], offsets[k] = _aligned(
                        (plans[0], plans[k]), (reads[0], reads[k]), k + 1
                    )
                except FaintError:
                    if not remaining and k in unmatched:
                        raise
                    note_faint_frame(k + 1)
                    continue
                if k in unmatched:
                    unmatched.remove(k)
                    shift = ", ".join(f"{v:z.2f}" for v in found[k].shift)
                    gain = ", ".join(f"{v:.4g}" for v in found[k].gain)
                    note(
                        f"frame {k + 1} has a shift of ({shift}) and a gain of {gain}", Topic.FRAME
                    )
            for block in plans[0].blocks:
                shown = ((k, _facing(block, plans[k], own.shift)) for k, own in found.items())
                others = tuple(
                    Other(k, reads[k](box), found[k], offsets[k]) for k, box in shown if box
                )
                yield planes[0][0], block, FusedTask(**vars(reads[0](block)), others=others)


def _aligned(
    plans: Sequence[Plan], reads: Sequence[Reader], number: int
) -> tuple[Alignment, tuple[float, ...]]:
    """With the offset, from the most central block in which both frames show the scene."""

    def distance(block: Block) -> float:
        return float(np.hypot.reduce([s.start + s.stop for s in block.solved] - frame))

    frame, refusals = np.array(plans[0].blocks[0].frame), 0
    error: MismatchError = FaintError(
        f"frame {number} and the first have no usable pixels in common"
    )
    for block in sorted(plans[0].blocks, key=distance):
        if refusals == _TRIES or (other := _facing(block, plans[1], 0 * frame)) is None:
            continue
        tasks = reads[0](block), reads[1](other)
        try:
            first, second = map(_measured, tasks, (plan.solver for plan in plans))
            shift, gain = align(first, second, number)
            whole = Alignment(tuple(np.subtract(shift, _apart(block, other)).tolist()), gain)
            return whole, () if block.whole else _offset(first.sample, second.sample, shift, gain)
        except NoDataError:
            continue
        except FaintError as faint:
            error = error if refusals else faint
        except MismatchError as mismatch:
            error, refusals = mismatch, refusals + 1
    raise error


def _offset(first: Sample, second: Sample, shift: Any, gain: Sequence[float]) -> tuple[float, ...]:
    """Blur keeps a mean, so the means of the pixels that both have measured tell the offset."""
    ours, theirs = (np.where(s.measured, s.y / s.model.gain, np.nan) for s in (first, second))
    theirs = _moved(theirs, shift, ours.shape, order=0, cval=np.nan)
    excess = [b - factor * a for a, b, factor in zip(ours, theirs, gain, strict=True)]
    return tuple(np.ma.masked_invalid(excess).reshape(len(gain), -1).mean(1).filled(0).tolist())


def _moved(planes: np.ndarray, shift: Any, shape: tuple[int, ...], **spline: Any) -> np.ndarray:
    """Another frame's ``planes`` on the first's pixels, which have this ``shape``."""
    same = np.ones(len(shift))
    return np.stack([ndimage.affine_transform(p, same, shift, shape[1:], **spline) for p in planes])


def _facing(block: Block, plan: Plan, shift: Any) -> Block | None:
    """The part of the frame of that ``plan`` which shows the first frame's ``block``, if any."""
    if block.whole and plan.blocks[0].whole:
        return plan.blocks[0]
    frame, box = plan.blocks[0].frame, []
    for span, step, n in zip(
        block.solved, np.round(shift).astype(int).tolist(), frame, strict=True
    ):
        box.append(slice(max(span.start + step, 0), min(span.stop + step, n)))
        if box[-1].stop - box[-1].start < min(_NARROWEST, n / 2):
            return None
    return Block(frame, tuple(box), tuple(box))


def _apart(first: Block, other: Block) -> list[int]:
    return [a.start - b.start for a, b in zip(first.solved, other.solved, strict=True)]


def _measured(task: Task, common: Solver) -> Any:
    solver, weights = task.solver(common)
    return next(solver.inputs(task.y[None], weights).measurements())


def _has_data(task: Task, common: Solver) -> bool:
    with suppress(NoDataError):
        return bool(_measured(task, common))
    return False


def _planes(image: Image) -> tuple[Any, ...]:
    return image.stack_shape, image.colours, len(image.shape)
