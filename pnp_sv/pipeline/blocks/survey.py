"""What all the blocks of a frame, or the frames of a series, are to share.

It is estimated from windows that lie evenly over the frame, and around its darkest and its
brightest place. A window of a volume has a large scene, so there are few: they lie on a diagonal,
and the volumes of a series take them in turn.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice, product
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pnp_sv.io.lazy import Box, shape_of
from pnp_sv.physics.model import operator_info
from pnp_sv.pipeline.blocks.cut import GRAIN, Block, within
from pnp_sv.pipeline.blocks.tasks import Shared, Task, solve_task
from pnp_sv.sensor import NoDataError, Sample, estimate_conditions
from pnp_sv.solvers import Solver
from pnp_sv.solvers.inputs import samples as samples_of

Plane = TypeVar("Plane")

# A series is surveyed in this many frames. Blocks' extremes are compared in groups of this many.
_FRAMES, _FAN_IN = 5, 8
# The side of a window in an image and in a volume, and how many lie along each axis.
_SIDE, _VOLUME_SIDE, _EACH_WAY = 256, 64, 3
# A frame of no more pixels than the windows together is its own window.
_SMALL = 12 * _SIDE**2


@dataclass(frozen=True)
class Plan:
    """Says which function is called on what, whether at once or as a task in a Dask graph.

    Attributes:
        read: ``read(plane, shared)(block)`` is the `Task` of that block, or a promise of it.
        call: ``call(function, *arguments)`` is its result, or a promise that later calls accept.
        sent: The solver as those calls get it.
    """

    solver: Solver
    blocks: Sequence[Block]
    read: Callable[[Any, Any], Callable[[Block], Any]]
    call: Callable[..., Any]
    sent: Any

    def tasks(self, series: Sequence[Plane]) -> Iterator[tuple[Plane, Block, Any]]:
        """The tasks of planes that one camera took."""
        for plane, task in self.readers(series):
            yield from ((plane, block, task(block)) for block in self.blocks)

    def readers(self, series: Sequence[Plane]) -> Iterator[tuple[Plane, Callable[[Block], Any]]]:
        """For each plane, from a block to its task. The blocks of a plane also share its scale."""
        common: Any = Shared(self.solver.frames[0].assumptions)
        if len(series) > 1:
            picks = np.unique(np.linspace(0, len(series) - 1, _FRAMES).astype(int))
            common = self._survey([series[i] for i in picks], common)
        for plane in series:
            own = self._survey([plane], common) if len(self.blocks) > 1 else common
            yield plane, self.read(plane, own)

    def _survey(self, planes: Sequence[Plane], known: Any) -> Any:
        tasks, frame = [self.read(plane, known) for plane in planes], self.blocks[0].frame
        cuttable = operator_info(self.solver.physics).croppable and self.solver.works_in_blocks
        windows = spread_windows(self.solver, frame) if cuttable else self.blocks
        ends = [] if windows[0].whole else self._reduced([*product(tasks, self.blocks)])
        pairs: Iterable[Any] = product(tasks, windows)
        if len(frame) == 3:
            pairs = islice(zip(cycle(tasks), cycle(windows)), max(len(tasks), len(windows)))
        spread = [task(window) for task, window in pairs]
        return self.call(agree, self.sent, spread, ends, len(planes) == 1)

    def _reduced(self, parts: Sequence[tuple[Callable[[Block], Any], Block]]) -> Any:
        """The extremes of all ``parts``, as a tree, so that few windows wait in memory."""
        if len(parts) == 1:
            task, block = parts[0]
            return self.call(extremes, self.sent, task(block))
        size = -(-len(parts) // _FAN_IN)
        groups = (self._reduced(parts[i : i + size]) for i in range(0, len(parts), size))
        return self.call(most_extreme, *groups)


class Extreme(NamedTuple):
    height: float
    window: Task


def spread_windows(solver: Solver, frame: tuple[int, ...]) -> list[Block]:
    whole = tuple(slice(0, n) for n in frame)
    places = np.outer(frame, np.arange(_EACH_WAY) + 0.5) / _EACH_WAY
    centres = product(*places) if len(frame) == 2 else places.T
    boxes = [_around(solver, at, whole) for at in centres]
    # A volume is its own window if its scene is no larger than those of two windows.
    sides, taps = shape_of(boxes[0]), operator_info(solver.physics).psf_shape
    small = np.prod(np.add(frame, taps) / np.add(sides, taps)) <= 2
    if small if len(frame) == 3 else np.prod(frame) <= _SMALL:
        boxes = [whole]
    return [Block(frame, box, box) for box in boxes]


def extremes(solver: Solver, task: Task) -> list[Extreme]:
    """Windows at a block's brightest and darkest place. Lone pixels do not count."""
    frame, solved = task.block.frame, task.block.solved
    ends = zip(solved, frame, strict=True)
    task = _window(task, tuple(slice(max(span.start, 0), min(span.stop, n)) for span, n in ends))
    usable, solved = np.isfinite(task.y) & (np.asarray(task.weights) > 0), task.block.solved
    found = []
    for sign in (1, -1):
        light = np.where(usable, sign * (task.y - task.background), -np.inf).max(0)
        for axis in range(light.ndim):
            light = np.minimum(light, np.roll(light, 1, axis))
        place = np.add(np.unravel_index(light.argmax(), light.shape), [s.start for s in solved])
        found.append(Extreme(float(light.max()), _window(task, _around(solver, place, solved))))
    return found


def most_extreme(*pairs: list[Extreme]) -> list[Extreme]:
    return [max(same, key=lambda end: end.height) for same in zip(*pairs, strict=True)]


def agree(
    solver: Solver, spread: Sequence[Task], ends: Iterable[Extreme], one_scene: bool
) -> Shared:
    """What the windows have in common: the camera and, if they show ``one_scene``, its scale."""
    shared = spread[0].shared
    samples: list[Sample] = []
    operators: dict[Any, Any] = {}
    for window in [*spread, *(end.window for end in ends)]:
        own, weights = window.solver(solver)
        if len(window.block.frame) == 3:  # A volume's operator is large, so equal ones are shared.
            own = own.through(operators.setdefault(_blur_of(solver, window.block), own.physics))
        with suppress(NoDataError), shared.modes():
            samples += samples_of(own, own.frames[0], window.y[None], weights)
    if not samples:
        return shared
    with shared.modes():
        found = estimate_conditions(samples, shared.given)
    given = replace(shared.given, camera=found.camera, scale=found.scale if one_scene else None)
    if not solver.stops_early or solver.iterations or shared.iterations:
        return replace(shared, given=given)
    del samples, operators, own  # Their memory is needed for the solves.
    solved = (
        solve_task(solver, replace(window, shared=replace(shared, given=given)))
        for window in spread
    )
    counts = [done.settings["iterations"] for done in solved if done.settings]
    return replace(shared, given=given, iterations=int(np.median(counts)) if counts else None)


def _blur_of(solver: Solver, window: Block) -> tuple[Any, ...]:
    """The same for windows of one shape that lie apart only where the PSF does not change."""
    spans = zip(window.solved, solver.physics.variation_length(), strict=True)
    return shape_of(window.solved), *(span.start for span, length in spans if length < np.inf)


def _around(solver: Solver, centre: Any, outer: Box) -> Box:
    """A window as near to ``centre`` as ``outer`` allows."""
    spans, taps = [], operator_info(solver.physics).psf_shape
    for middle, span, n, k in zip(centre, outer, shape_of(outer), taps, strict=True):
        side, grain = (max(_SIDE, 2 * k), GRAIN) if len(outer) == 2 else (_VOLUME_SIDE, 1)
        side = min(side // grain * grain, n)
        first = int(np.clip(middle - side / 2, span.start, span.stop - side)) // grain * grain
        spans.append(slice(first, first + side))
    return tuple(spans)


def _window(task: Task, box: Box) -> Task:
    """The task of a box within the solved pixels of ``task``."""
    index = ..., *within(box, task.block.solved)
    whole = {name: getattr(task, name) for name in ("y", "weights", "background")}
    parts = {name: values[index].copy() for name, values in whole.items() if np.ndim(values)}
    return replace(task, block=Block(task.block.frame, box, box), **parts)
