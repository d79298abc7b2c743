"""One noise level and one intensity scale for all the blocks of a frame, from a few windows of it.

The windows lie evenly over the frame, and around its darkest and its brightest place.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.pipeline.blocks import GRAIN, Block, Box, shape_of, within
from pnp_sv.pipeline.tasks import Task, solve_task
from pnp_sv.solvers import Solver
from pnp_sv.solvers.screening import Assumptions, NoDataError

_SIDE, _EACH_WAY = 256, 3
# A frame of no more pixels than the windows together is its own window.
_SMALL = 12 * _SIDE**2
# The share of the windows that must show bright things on dark ground, for the frame to.
_MOSTLY = 0.8


class Extreme(NamedTuple):
    height: float
    window: Task


def spread_windows(solver: Solver, frame: tuple[int, int]) -> list[Block]:
    if frame[0] * frame[1] <= _SMALL:
        return [_window(frame, (slice(0, frame[0]), slice(0, frame[1])))]
    centres = product(*((np.arange(_EACH_WAY) + 0.5) / _EACH_WAY * n for n in frame))
    whole = slice(0, frame[0]), slice(0, frame[1])
    return [_window(frame, _around(solver, centre, whole)) for centre in centres]


def extremes(solver: Solver, task: Task) -> list[Extreme]:
    """Windows at a block's brightest and darkest place. Lone pixels do not count."""
    usable = np.isfinite(task.y) & (np.asarray(task.weights) > 0)
    found = []
    for sign in (1, -1):
        light = np.where(usable, sign * (task.y - task.background), -np.inf).max(0)
        light = np.minimum(light, np.roll(light, 1, 0))
        light = np.minimum(light, np.roll(light, 1, 1))
        place = np.add(np.unravel_index(light.argmax(), light.shape), _corner(task.block.solved))
        box = _around(solver, place, task.block.solved)
        parts = {
            name: _part(getattr(task, name), within(box, task.block.solved))
            for name in ("y", "weights", "background")
        }
        window = replace(task, block=_window(task.block.frame, box), **parts)
        found.append(Extreme(float(light.max()), window))
    return found


def most_extreme(pairs: Iterable[list[Extreme]]) -> list[Extreme]:
    best = next(others := iter(pairs))
    for pair in others:
        best = [max(both, key=lambda e: e.height) for both in zip(best, pair, strict=True)]
    return best


def agree(solver: Solver, spread: Sequence[Task], ends: Sequence[Extreme]) -> Assumptions:
    """What every block is to assume. What the user has said stands."""
    small, given = spread[0].block.whole, spread[0].assumptions
    windows = list(spread) if small else [*(end.window for end in ends), *spread]
    if given.noise is None and not small:
        with suppress(NoDataError):
            given = replace(given, noise=_noise_of_all(solver, windows))
    if not (found := _assessed(solver, windows, given)):
        return given
    if len({chosen["gain"] for chosen in found}) > 1:  # Vignetting. Levels depend on the gain.
        given = replace(given, gain=float(np.median([chosen["gain"] for chosen in found])))
        found = _assessed(solver, windows, given)
    pedestals = [chosen["pedestal"] for chosen in found if chosen["pedestal"] is not None]
    given = replace(
        given.agreeing(found),
        gain=found[0]["gain"],
        pedestal=min(pedestals, default=None),
        dark=bool(np.mean([chosen["dark_ground"] for chosen in found]) >= _MOSTLY),
        bright=found[0]["bright_sources"],
    )
    return _stopping_together(solver, spread, given)


def agree_on_series(solver: Solver, samples: Sequence[Task]) -> Assumptions:
    """What every plane of a series is to assume, so that it does not flicker."""
    given, samples = samples[0].assumptions, [task for task in samples if np.nanstd(task.y) > 0]
    if not (found := _assessed(solver, samples, given)):
        return given
    return _stopping_together(solver, [samples[len(samples) // 2]], given.agreeing(found))


def _stopping_together(solver: Solver, windows: Sequence[Task], given: Assumptions) -> Assumptions:
    if not solver.stops_early or solver.iterations:
        return given
    solved = (solve_task(solver, replace(window, assumptions=given)).settings for window in windows)
    counts = [settings["iterations"] for settings in solved if settings]
    return replace(given, iterations=int(np.median(counts))) if counts else given


def _assessed(solver: Solver, windows: Sequence[Task], given: Assumptions) -> list[dict[str, Any]]:
    found = []
    for window in windows:
        own, weights = replace(window, assumptions=given).solver(solver)
        with suppress(NoDataError):
            found += own.assess(window.y[None], weights=weights)
    return found


def _noise_of_all(solver: Solver, windows: Sequence[Task]) -> Any:
    """From the windows side by side, as one alone has too few levels to show photon noise."""
    height, width = np.min([window.y.shape[1:] for window in windows], 0)

    def joined(of: Callable[[Task], Any]) -> np.ndarray:
        parts = [np.broadcast_to(of(w), w.y.shape)[:, :height, :width] for w in windows]
        return np.concatenate(parts, 2)

    y, solvers = joined(lambda w: w.y), [window.solver(solver)[0] for window in windows]
    psfs = np.stack([own.physics.psf_grid((1, 1))[0, 0].cpu() for own in solvers])[None]
    offset = solvers[0].physics.offset
    own = solvers[0].through(
        ShiftVaryingBlur.rebuild({"psfs": psfs, "shape": y.shape[1:], "offset": offset})
    )
    own.background = joined(lambda w: w.background)
    return own.assumptions.agreeing(own.assess(y[None], weights=joined(lambda w: w.weights))).noise


def _around(solver: Solver, centre: Any, outer: Box) -> Box:
    """A window as near to ``centre`` as ``outer`` allows."""
    spans = []
    for middle, span, n, k in zip(
        centre, outer, shape_of(outer), solver.physics.psf_shape, strict=True
    ):
        side = min(max(_SIDE, 2 * k) // GRAIN * GRAIN, n)
        first = int(np.clip(middle - side / 2, span.start, span.stop - side)) // GRAIN * GRAIN
        spans.append(slice(first, first + side))
    return spans[0], spans[1]


def _corner(box: Box) -> tuple[int, int]:
    return box[0].start, box[1].start


def _part(values: Any, box: Box) -> Any:
    return values[..., *box].copy() if np.ndim(values) else values


def _window(frame: tuple[int, int], box: Box) -> Block:
    return Block(frame, box, box)
