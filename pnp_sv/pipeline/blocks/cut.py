"""Where to cut a frame so that each block fits in memory."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from pnp_sv.base.notes import note
from pnp_sv.base.resources import usable_memory
from pnp_sv.io.lazy import shape_of
from pnp_sv.physics.checks import format_shape
from pnp_sv.physics.info import operator_info
from pnp_sv.physics.linear import AnyOperator
from pnp_sv.pipeline.blocks.block import FADE_WIDTH, Block, has_light_from_outside
from pnp_sv.pipeline.blocks.memory import DEFAULT_MEMORY, in_bytes, needed_bytes
from pnp_sv.pipeline.focus import core_offsets
from pnp_sv.solvers import Solver

#: Blocks begin at multiples of this many pixels, so that a network which downsamples meets each
#: pixel in the same phase as it does in the whole frame.
NETWORK_STRIDE = 16
# These two are heuristics. The halo of a volume's block is so many widths of the PSF's core, and a
# note says when a volume's blocks are more than so many times the work of one piece.
_HALO_IN_CORE_WIDTHS = 3
_WASTEFUL_WORK_RATIO = 4


class _Spans(NamedTuple):
    """The extent of a `Block` along one axis."""

    solved: slice
    kept: slice


class _BlockGrid(NamedTuple):
    """One way to cut a frame, with the shape of its largest block and the bytes that this needs."""

    spans_by_axis: list[list[_Spans]]
    largest_shape: list[int]
    needed: float

    def blocks(self, frame_shape: tuple[int, ...]) -> list[Block]:
        return [
            Block(frame_shape, tuple(s.solved for s in spans), tuple(s.kept for s in spans))
            for spans in product(*self.spans_by_axis)
        ]


def cut_frame(
    solver: Solver, frame_shape: tuple[int, ...], colours: int, memory: int | str | None = None
) -> list[Block]:
    """Return the fewest blocks, row by row, of which each can be solved in ``memory``.

    ``colours`` is the number of channels in the result of one solve. No block gets more than half
    of the machine's memory. If no cut fits the budget, the one that needs least is taken.
    """
    machine = usable_memory()
    requested = DEFAULT_MEMORY[len(frame_shape)] if memory is None else memory
    budget = min(in_bytes(requested), machine / 2)

    tried = []
    for grid in _ever_finer_grids(solver, frame_shape, colours):
        tried.append(grid)
        if grid.needed <= budget:
            break
    best = min(tried, key=lambda grid: grid.needed)
    blocks = best.blocks(frame_shape)

    is_volume = len(frame_shape) == 3
    uncut_name = "volume" if is_volume else "plane"
    name = "block" if len(blocks) > 1 else uncut_name
    need = f"a {format_shape(best.largest_shape)} {name} needs about {best.needed / 2**30:.2g} GiB"
    if best.needed > machine:
        raise ValueError(f"{need}, and this machine allows {machine / 2**30:.3g}; crop it")
    if best.needed > budget:
        note(f"{need}, and this operator and solver cannot be cut smaller")
    if is_volume:
        _note_repeated_work(blocks, operator_info(solver.physics).psf_shape)
    return blocks


def can_be_cut(solver: Solver, operators: Sequence[AnyOperator]) -> bool:
    return solver.works_in_blocks and all(operator_info(physics).croppable for physics in operators)


def _ever_finer_grids(
    solver: Solver, frame_shape: tuple[int, ...], colours: int
) -> Iterator[_BlockGrid]:
    """Yield the uncut frame, and then grids that each have one more cut than the last."""
    operators = [frame.physics for frame in solver.frames]
    info = operator_info(solver.physics)
    halos = np.max([_halo_widths(physics) for physics in operators], 0)
    # A cut across an axis adds this much, along that axis, to the scenes that are solved.
    cost_of_cut = 2 * halos + FADE_WIDTH + info.psf_shape
    counts = np.ones(len(frame_shape), int)
    most_counts = np.ones_like(counts)
    if can_be_cut(solver, operators):
        most_counts = np.maximum(frame_shape // (halos + FADE_WIDTH), 1)

    while True:
        wraps = info.boundary == "circular" and counts.max() > 1
        spans_by_axis = [
            _cut_axis(length, count, halo, wraps)
            for length, count, halo in zip(
                frame_shape, counts.tolist(), halos.tolist(), strict=True
            )
        ]
        largest = [max(s.solved.stop - s.solved.start for s in spans) for spans in spans_by_axis]
        yield _BlockGrid(spans_by_axis, largest, needed_bytes(solver.frames, largest, colours))
        has_room = counts < most_counts
        if not has_room.any():
            return
        # The next cut goes across the axis whose blocks are longest relative to that cost.
        counts[np.argmax(np.where(has_room, largest / cost_of_cut, 0))] += 1


def _halo_widths(physics: AnyOperator) -> np.ndarray:
    """Return how many pixels along each axis a cut spoils, rounded up to whole strides.

    In an image, that is the width of the PSF and one stride more. If the pixels at a cut have to be
    left out (see `Block.operator`), another stride makes up for them.

    A volume's PSF is a small core in a wide, faint cone. A block's open boundary accounts for the
    cone's light from outside, so a cut spoils only a few widths of the core.
    """
    info = operator_info(physics)
    psf_shape = np.array(info.psf_shape)
    leaves_pixels_out = not has_light_from_outside(info)
    widths = psf_shape + NETWORK_STRIDE
    if len(psf_shape) == 2 and leaves_pixels_out:
        widths += NETWORK_STRIDE
    if len(psf_shape) == 3 and info.croppable:
        psfs = physics.psf_grid((2, 2, 2)).flatten(0, 2).detach().cpu().numpy()
        core_widths = 2 * abs(core_offsets(psfs)).max(0) + 1
        left_out = psf_shape // 2 if leaves_pixels_out else 0
        widths = np.minimum(widths, _HALO_IN_CORE_WIDTHS * core_widths + left_out)
    return NETWORK_STRIDE * np.ceil(widths / NETWORK_STRIDE).astype(int)


def _cut_axis(length: int, count: int, halo: int, wraps: bool) -> list[_Spans]:
    """Divide one axis among ``count`` blocks. If it ``wraps``, halos reach beyond its ends."""
    starts = [
        NETWORK_STRIDE * round(i * (length - FADE_WIDTH) / count / NETWORK_STRIDE)
        for i in range(count)
    ]
    # DPIR flips the image, so a block must also end a whole number of strides from the axis's end.
    end_halo = halo + length % NETWORK_STRIDE
    overhang = halo if wraps else 0
    spans = []
    for start, next_start in pairwise([*starts, length]):
        stop = next_start + FADE_WIDTH
        solved = slice(max(start - halo, -overhang), min(stop + end_halo, length + overhang))
        spans.append(_Spans(solved, kept=slice(start, min(stop, length))))
    return spans


def _note_repeated_work(blocks: Sequence[Block], psf_shape: Sequence[int]) -> None:
    """Note when the margin that the PSF adds to every block makes up most of the work."""
    block_scenes = np.add([shape_of(block.solved) for block in blocks], psf_shape)
    whole_scene = np.add(blocks[0].frame_shape, psf_shape)
    work_ratio = (block_scenes / whole_scene).prod(1).sum()
    if work_ratio > _WASTEFUL_WORK_RATIO:
        note(
            f"{len(blocks)} blocks under a {format_shape(psf_shape)} PSF are {work_ratio:.0f} "
            "times the work of one; more memory is faster"
        )
