"""The survey: estimates that all the blocks of a frame, or the frames of a series, are to share.

Blocks that each estimated the noise and the intensity scale would show seams, and a series would
flicker. Both are therefore estimated once, from windows that lie evenly over the frame and around
its brightest and darkest places. A window of a volume has a large scene, so a volume gets only a
few: they lie on a diagonal, and the volumes of a series take them in turn.

The constants of this module are heuristics.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice, product
from typing import Any, NamedTuple

import numpy as np

from pnp_sv.base.notes import Topic, collected_notes
from pnp_sv.io.lazy import Box, shape_of
from pnp_sv.physics.info import operator_info
from pnp_sv.physics.linear import AnyOperator
from pnp_sv.pipeline.blocks.block import Block, intersection, whole_box
from pnp_sv.pipeline.blocks.cut import NETWORK_STRIDE, can_be_cut
from pnp_sv.pipeline.blocks.inputs import (
    BlockInput,
    BlockReader,
    Part,
    PixelSource,
    SharedSettings,
)
from pnp_sv.pipeline.blocks.tasks import Task, solve_task
from pnp_sv.sensor import NoDataError, Sample, estimate_conditions
from pnp_sv.solvers import Solver
from pnp_sv.solvers.inputs import samples

# The camera of a series is estimated from at most this many of its parts.
_SURVEYED_PARTS = 5
_WINDOWS_PER_AXIS = 3
_IMAGE_WINDOW_SIDE = 256
_VOLUME_WINDOW_SIDE = 64
# An image is surveyed whole if it has no more pixels than about all its windows together.
_SMALL_IMAGE_PIXELS = 12 * _IMAGE_WINDOW_SIDE**2
# A volume is surveyed whole if its scene is no larger than the scenes of this many windows.
_SMALL_VOLUME_WINDOWS = 2
# The extremes of all blocks are compared in a tree, with this many branches at each node.
_TREE_BRANCHES = 8


class Caller(NamedTuple):
    """How a plan's functions are called: at once, or later as the nodes of a Dask graph.

    Attributes:
        call: ``call(function, *arguments)`` returns the result, or a delayed one that later calls
            accept in its place.
        solver: The solver in the form that these calls take as an argument.
    """

    call: Callable[..., Any]
    solver: Any


class SurveyedPart(NamedTuple):
    """One frame's view of a part, with a reader whose blocks carry the survey's estimates."""

    part: Part
    blocks: Sequence[Block]
    read: BlockReader


@dataclass(frozen=True)
class Survey:
    """Chooses the windows of one frame's ``source``, and has the ``caller`` evaluate them."""

    solver: Solver
    source: PixelSource
    blocks: Sequence[Block]
    caller: Caller

    def parts(self, series: Sequence[Part]) -> Iterator[SurveyedPart]:
        """Yield the parts of a series, which share a camera. The blocks of each share its scale."""
        of_series = SharedSettings(self.source.frame.assumptions)
        if len(series) > 1:
            chosen = np.unique(np.linspace(0, len(series) - 1, _SURVEYED_PARTS).astype(int))
            of_series = self._estimate([series[i] for i in chosen], of_series)
        for part in series:
            # A single block needs no survey, since the solver makes the same estimates.
            of_part = self._estimate([part], of_series) if len(self.blocks) > 1 else of_series
            yield SurveyedPart(part, self.blocks, self.source.reader(part, of_part))

    @property
    def _psf_shape(self) -> tuple[int, ...]:
        return operator_info(self.source.frame.physics).psf_shape

    def _estimate(self, parts: Sequence[Part], known: SharedSettings) -> SharedSettings:
        """Add to what is ``known`` the estimates from some windows of these ``parts``."""
        readers = [self.source.reader(part, known) for part in parts]
        frame_shape = self.source.frame_shape
        windows = self.blocks
        if can_be_cut(self.solver, [self.source.frame.physics]):
            windows = _even_windows(frame_shape, self._psf_shape)
        extremes = []
        if not windows[0].is_whole_frame:
            extremes = self._extremes(list(product(readers, self.blocks)))

        pairs: Iterable[tuple[BlockReader, Block]] = product(readers, windows)
        if len(frame_shape) == 3:
            pairs = islice(zip(cycle(readers), cycle(windows)), max(len(readers), len(windows)))
        inputs = [read(window) for read, window in pairs]
        is_one_scene = len(parts) == 1
        return self.caller.call(estimate_shared, self.caller.solver, inputs, extremes, is_one_scene)

    def _extremes(self, blocks: Sequence[tuple[BlockReader, Block]]) -> Any:
        """Find the extremes of all ``blocks`` in a tree, so that few windows wait in memory."""
        if len(blocks) == 1:
            read, block = blocks[0]
            return self.caller.call(extremes_of_block, read(block), self._psf_shape)
        size = math.ceil(len(blocks) / _TREE_BRANCHES)
        branches = [self._extremes(blocks[i : i + size]) for i in range(0, len(blocks), size)]
        return self.caller.call(most_extreme, *branches)


class Extreme(NamedTuple):
    """A window around the brightest or darkest place. A darker place has the higher ``score``."""

    score: float
    window: BlockInput


def extremes_of_block(pixels: BlockInput, psf_shape: tuple[int, ...]) -> list[Extreme]:
    """Return the windows at a block's brightest and darkest places, in that order."""
    # A halo that wraps round is dropped, since a window must lie within the frame.
    box = intersection(pixels.block.solved, whole_box(pixels.block.frame_shape))
    pixels = pixels.cropped(box)
    usable = np.isfinite(pixels.y) & (np.asarray(pixels.weights) > 0)
    extremes = []
    for sign in (1, -1):
        scores = np.where(usable, sign * (pixels.y - pixels.background), -np.inf).max(0)
        # A minimum filter of two pixels each way keeps a lone hot or dead pixel from counting.
        for axis in range(scores.ndim):
            scores = np.minimum(scores, np.roll(scores, 1, axis))
        centre = np.add(np.unravel_index(scores.argmax(), scores.shape), pixels.block.origin)
        window = pixels.cropped(_window_around(centre, box, psf_shape))
        extremes.append(Extreme(float(scores.max()), window))
    return extremes


def most_extreme(*pairs: list[Extreme]) -> list[Extreme]:
    """Reduce several pairs of a brightest and a darkest window to one pair."""
    return [max(rivals, key=lambda extreme: extreme.score) for rivals in zip(*pairs, strict=True)]


def estimate_shared(
    solver: Solver, windows: Sequence[BlockInput], extremes: Iterable[Extreme], is_one_scene: bool
) -> SharedSettings:
    """Estimate the camera and, if all the windows show one scene, its intensity scale.

    A solver that is regularised by stopping early also gets one number of iterations.
    """
    shared = windows[0].shared
    with shared.modes():
        screened = _screen(solver, [*windows, *(extreme.window for extreme in extremes)])
        if not screened:
            return shared
        conditions = estimate_conditions(screened, shared.assumptions)
    del screened  # The solves below need its memory.
    scale = conditions.scale if is_one_scene else None
    assumptions = replace(shared.assumptions, camera=conditions.camera, scale=scale)
    shared = replace(shared, assumptions=assumptions)
    if solver.stops_early and not (solver.iterations or shared.iterations):
        shared = replace(shared, iterations=_median_iterations(solver, windows, shared))
    return shared


def _screen(solver: Solver, windows: Sequence[BlockInput]) -> list[Sample]:
    """Return the sample of each window that has usable pixels."""
    screened: list[Sample] = []
    operators: dict[tuple[Any, ...], AnyOperator] = {}
    for window in windows:
        frame, weights = window.frame_and_weights(solver)
        if len(window.block.frame_shape) == 3:
            # A volume's operator is large, so windows with the same blur share one.
            key = _blur_key(solver.frames[window.frame_index].physics, window.block)
            frame = replace(frame, physics=operators.setdefault(key, frame.physics))
        with suppress(NoDataError):
            screened += samples(solver, frame, window.y[None], weights)
    return screened


def _blur_key(physics: AnyOperator, window: Block) -> tuple[Any, ...]:
    """Identify a window's blur by its shape, and its position along the axes where PSFs vary."""
    lengths = physics.variation_length()
    position = [at for at, length in zip(window.origin, lengths, strict=True) if length < np.inf]
    return shape_of(window.solved), *position


def _median_iterations(
    solver: Solver, windows: Sequence[BlockInput], shared: SharedSettings
) -> int | None:
    """Solve each window, and return the median of the iterations at which the solver stopped."""
    counts = []
    for window in windows:
        with collected_notes(Topic.DIAGNOSIS):  # A trial solve is no part of the user's result.
            settings = solve_task(solver, Task(replace(window, shared=shared))).settings
        if settings is not None:
            counts.append(settings["iterations"])
    return int(np.median(counts)) if counts else None


def _even_windows(frame_shape: tuple[int, ...], psf_shape: tuple[int, ...]) -> list[Block]:
    """Return a grid of windows over an image, or a diagonal through a volume, or a small frame."""
    whole = whole_box(frame_shape)
    centres_by_axis = np.outer(frame_shape, np.arange(_WINDOWS_PER_AXIS) + 0.5) / _WINDOWS_PER_AXIS
    if len(frame_shape) == 2:
        boxes = [_window_around(centre, whole, psf_shape) for centre in product(*centres_by_axis)]
        is_small = math.prod(frame_shape) <= _SMALL_IMAGE_PIXELS
    else:
        boxes = [_window_around(centre, whole, psf_shape) for centre in centres_by_axis.T]
        scene_ratios = np.add(frame_shape, psf_shape) / np.add(shape_of(boxes[0]), psf_shape)
        is_small = scene_ratios.prod() <= _SMALL_VOLUME_WINDOWS
    return [Block.without_halo(frame_shape, box) for box in ([whole] if is_small else boxes)]


def _window_around(centre: Any, outer: Box, psf_shape: tuple[int, ...]) -> Box:
    """Return a window within ``outer`` whose middle is as near to ``centre`` as it can be."""
    spans = []
    for middle, bounds, psf_side in zip(centre, outer, psf_shape, strict=True):
        if len(outer) == 2:
            side, step = max(_IMAGE_WINDOW_SIDE, 2 * psf_side), NETWORK_STRIDE
        else:
            side, step = _VOLUME_WINDOW_SIDE, 1
        side = min(side // step * step, bounds.stop - bounds.start)
        start = int(np.clip(middle - side / 2, bounds.start, bounds.stop - side)) // step * step
        spans.append(slice(start, start + side))
    return tuple(spans)
