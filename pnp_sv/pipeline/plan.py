"""The one plan of a restoration: survey what is to be shared, and then solve block by block.

The plan only says which function is called on what. Its `Reader` decides whether a call is made
at once or becomes a task in a Dask graph.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from pnp_sv.pipeline import survey
from pnp_sv.pipeline.blocks import Block
from pnp_sv.pipeline.tasks import Shared
from pnp_sv.solvers import Solver

Plane = TypeVar("Plane")
Read = TypeVar("Read", contravariant=True)

# A series is surveyed in this many frames. Blocks' extremes are compared in groups of this many.
_FRAMES, _FAN_IN = 5, 8


class Reader(Protocol[Read]):
    """Each method gives its result, or a promise of it that the other methods accept."""

    #: The solver, or a promise of it.
    solver: Any

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any: ...

    def tasks(self, plane: Read, shared: Any) -> Callable[[Block], Any]:
        """From a block to the `Task` that holds its pixels of ``plane``, and ``shared``."""


@dataclass(frozen=True)
class Plan(Generic[Plane]):
    solver: Solver
    blocks: Sequence[Block]
    reader: Reader[Plane]

    def tasks(self, series: Sequence[Plane]) -> Iterator[tuple[Plane, Block, Any]]:
        """The tasks of planes that one camera took. The blocks of a plane also share its scale."""
        common: Any = Shared(self.solver.given)
        if len(series) > 1:
            picks = np.unique(np.linspace(0, len(series) - 1, _FRAMES).astype(int))
            common = self._survey([series[i] for i in picks], common)
        for plane in series:
            own = self._survey([plane], common) if len(self.blocks) > 1 else common
            task = self.reader.tasks(plane, own)
            yield from ((plane, block, task(block)) for block in self.blocks)

    def _survey(self, planes: Sequence[Plane], known: Any) -> Any:
        reader, frame = self.reader, self.blocks[0].frame
        tasks = [reader.tasks(plane, known) for plane in planes]
        windows = survey.spread_windows(self.solver, frame) if self.blocks[1:] else self.blocks
        ends: Any = []
        if not windows[0].whole:
            ends = self._reduced([*product(tasks, self.blocks)])
        spread = [task(window) for task, window in product(tasks, windows)]
        return reader.call(survey.agree, reader.solver, spread, ends, len(planes) == 1)

    def _reduced(self, parts: Sequence[tuple[Callable[[Block], Any], Block]]) -> Any:
        """The extremes of all ``parts``, as a tree, so that few windows wait in memory."""
        reader = self.reader
        if len(parts) == 1:
            task, block = parts[0]
            return reader.call(survey.extremes, reader.solver, task(block))
        size = -(-len(parts) // _FAN_IN)
        groups = (self._reduced(parts[i : i + size]) for i in range(0, len(parts), size))
        return reader.call(survey.most_extreme, *groups)
