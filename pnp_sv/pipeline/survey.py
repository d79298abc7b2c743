"""What all the blocks of a frame, or the frames of a series, are to share.

It is estimated from windows that lie evenly over the frame, and around its darkest and its
brightest place.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from pnp_sv.physics.model import described
from pnp_sv.pipeline.blocks import GRAIN, Block, Box, shape_of, within
from pnp_sv.pipeline.tasks import Shared, Task, solve_task
from pnp_sv.sensor import NoDataError, Sample, estimate
from pnp_sv.solvers import Solver

_SIDE, _EACH_WAY = 256, 3
# A frame of no more pixels than the windows together is its own window.
_SMALL = 12 * _SIDE**2


class Extreme(NamedTuple):
    height: float
    window: Task


def spread_windows(solver: Solver, frame: tuple[int, ...]) -> list[Block]:
    whole = tuple(slice(0, n) for n in frame)
    if np.prod(frame) <= _SMALL:
        return [Block(frame, whole, whole)]
    centres = product(*((np.arange(_EACH_WAY) + 0.5) / _EACH_WAY * n for n in frame))
    return [Block(frame, box, box) for box in (_around(solver, at, whole) for at in centres)]


def extremes(solver: Solver, task: Task) -> list[Extreme]:
    """Windows at a block's brightest and darkest place. Lone pixels do not count."""
    usable, solved = np.isfinite(task.y) & (np.asarray(task.weights) > 0), task.block.solved
    found = []
    for sign in (1, -1):
        light = np.where(usable, sign * (task.y - task.background), -np.inf).max(0)
        for axis in range(light.ndim):
            light = np.minimum(light, np.roll(light, 1, axis))
        place = np.add(np.unravel_index(light.argmax(), light.shape), [s.start for s in solved])
        box = _around(solver, place, solved)
        parts = {
            name: _part(getattr(task, name), within(box, solved))
            for name in ("y", "weights", "background")
        }
        window = replace(task, block=Block(task.block.frame, box, box), **parts)
        found.append(Extreme(float(light.max()), window))
    return found


def most_extreme(*pairs: list[Extreme]) -> list[Extreme]:
    return [max(same, key=lambda end: end.height) for same in zip(*pairs, strict=True)]


def agree(
    solver: Solver, spread: Sequence[Task], ends: Iterable[Extreme], one_scene: bool
) -> Shared:
    """What the windows have in common: the camera and, if they show ``one_scene``, its scale."""
    shared = spread[0].shared
    samples: list[Sample] = []
    for window in [*spread, *(end.window for end in ends)]:
        own, weights = window.solver(solver)
        with suppress(NoDataError):
            samples += own.samples(window.y[None], weights)
    if not samples:
        return shared
    found = estimate(samples, shared.given)
    given = replace(shared.given, camera=found.camera, scale=found.scale if one_scene else None)
    if not solver.stops_early or solver.iterations or shared.iterations:
        return Shared(given, shared.iterations)
    solved = (solve_task(solver, replace(window, shared=Shared(given))) for window in spread)
    counts = [done.settings["iterations"] for done in solved if done.settings]
    return Shared(given, int(np.median(counts)) if counts else None)


def _around(solver: Solver, centre: Any, outer: Box) -> Box:
    """A window as near to ``centre`` as ``outer`` allows."""
    spans, taps = [], described(solver.physics).psf_shape
    for middle, span, n, k in zip(centre, outer, shape_of(outer), taps, strict=True):
        side = min(max(_SIDE, 2 * k) // GRAIN * GRAIN, n)
        first = int(np.clip(middle - side / 2, span.start, span.stop - side)) // GRAIN * GRAIN
        spans.append(slice(first, first + side))
    return tuple(spans)


def _part(values: Any, box: Box) -> Any:
    return values[..., *box].copy() if np.ndim(values) else values
