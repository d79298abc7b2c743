"""The plan of a restoration: its blocks, what they share, and a task for each."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from pnp_sv.io.lazy import shape_of
from pnp_sv.physics import Mosaic
from pnp_sv.pipeline.blocks.alignment import read_other_frames, register_frames
from pnp_sv.pipeline.blocks.block import Block
from pnp_sv.pipeline.blocks.cut import cut_frame
from pnp_sv.pipeline.blocks.inputs import Part, PixelSource
from pnp_sv.pipeline.blocks.memory import SMALLEST_BUDGET, needed_bytes
from pnp_sv.pipeline.blocks.survey import Caller, Survey, SurveyedPart
from pnp_sv.pipeline.blocks.tasks import Task
from pnp_sv.solvers import Solver


@dataclass(frozen=True)
class RestorationPlan:
    """All the work of one restoration, whoever is to do it.

    Attributes:
        solver: The `portable` solver that every task is solved with.
        sources: The pixels of each frame. There are several only if frames are fused.
        series: Every part, in groups that one camera took.
        colours: The number of channels in the result of one part.
        blocks_by_shape: The blocks for each shape of frame among the sources.
    """

    solver: Solver
    sources: Sequence[PixelSource]
    series: Sequence[Sequence[Part]]
    colours: int
    blocks_by_shape: Mapping[tuple[int, ...], Sequence[Block]]

    @classmethod
    def of(
        cls,
        solver: Solver,
        sources: Sequence[PixelSource],
        series: Sequence[Sequence[Part]],
        channels_per_part: int,
        memory: int | str | None,
    ) -> Self:
        """Cut the ``sources`` into blocks that fit in ``memory``. No pixel is read yet."""
        frames = [source.frame for source in sources]
        colours = 3 if isinstance(frames[0].physics, Mosaic) else channels_per_part
        solver = solver.for_frames(frames).portable(colours)
        shapes = dict.fromkeys(source.frame_shape for source in sources)
        blocks_by_shape = {shape: cut_frame(solver, shape, colours, memory) for shape in shapes}
        return cls(solver, sources, series, colours, blocks_by_shape)

    @property
    def blocks(self) -> Sequence[Block]:
        """The blocks of the first frame, and so of the result."""
        return self.blocks_by_shape[self.sources[0].frame_shape]

    @property
    def part_count(self) -> int:
        return sum(map(len, self.series))

    @property
    def task_count(self) -> int:
        return self.part_count * len(self.blocks)

    def with_half_the_memory(self) -> Self:
        """Return a plan whose blocks need half as much, as far as the frame can be cut."""
        shapes = [shape_of(block.solved) for block in self.blocks]
        needed = max(needed_bytes(self.solver.frames, shape, self.colours) for shape in shapes)
        budget = max(int(needed / 2), SMALLEST_BUDGET)
        frame_shape = self.sources[0].frame_shape
        smaller = cut_frame(self.solver, frame_shape, self.colours, budget)
        return replace(self, blocks_by_shape={**self.blocks_by_shape, frame_shape: smaller})

    def tasks(
        self, extra_maps: tuple[str, ...] = (), caller: Caller | None = None
    ) -> Iterator[tuple[tuple[Part, Block], Any]]:
        """Yield each `Task`, labelled with its part and its block. A part's blocks come in order.

        By default, each part is surveyed and each block is read when its turn comes. A ``caller``
        can delay all that, and the tasks with it, unless there are several frames to align.
        """
        caller = caller or Caller(operator.call, self.solver)
        parts = register_frames(self.solver, self._surveyed_parts(caller), self.part_count)
        for views, registrations in parts:
            first = views[0]
            for block in self.blocks:
                others = read_other_frames(block, views, registrations)
                yield (first.part, block), caller.call(Task, first.read(block), others, extra_maps)

    def _surveyed_parts(self, caller: Caller) -> Iterator[Sequence[SurveyedPart]]:
        """Yield, for each part, the view that each frame has of it."""
        surveys = [
            Survey(self.solver, source, self.blocks_by_shape[source.frame_shape], caller)
            for source in self.sources
        ]
        for series in self.series:
            yield from zip(*(survey.parts(series) for survey in surveys), strict=True)
