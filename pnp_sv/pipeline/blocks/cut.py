"""Where to cut a frame so that each part fits in memory, and how the parts join without a seam."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise, product
from typing import Any

import numpy as np

from pnp_sv.base.resources import usable_memory
from pnp_sv.io.lazy import Box, shape_of
from pnp_sv.physics import Mosaic
from pnp_sv.physics.checks import format_shape
from pnp_sv.physics.joined import Joined
from pnp_sv.physics.lineage import LinearPhysics
from pnp_sv.physics.model import operator_info
from pnp_sv.pipeline.focus import core
from pnp_sv.solvers import Solver

logger = logging.getLogger("pnp_sv")

#: For a plane and for a volume, whose small blocks would be mostly margin.
DEFAULT_MEMORY = {2: "1.5GiB", 3: "2.5GiB"}
# What a solve holds for each pixel of the scene, and for each of the frame, in 2-D and in 3-D.
_BYTES_IN_SCENE = {2: 400, 3: 70}
_BYTES_IN_FRAME = {2: 0, 3: 160}
_FUSING = 1.3  # Frames that are solved together take this many times what they do apart.
# The halo of a volume's block is at least this many widths of the PSF's core.
_CORE_WIDTHS = 3
# A note says when a volume's blocks do more than this many times the work of one piece.
_WASTEFUL = 4
# Blocks begin at multiples of this, where a network's strides begin too.
GRAIN = 16
_BLEND = 16
_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class Block:
    """The pixels that are ``solved`` together, and those of them that are ``kept``.

    The rest is a halo, spoiled by the cut. Each block fades into the next over its last pixels.
    With a circular boundary the halo reaches beyond the frame, and wraps round.
    """

    frame: tuple[int, ...]
    solved: Box
    kept: Box

    @property
    def whole(self) -> bool:
        return shape_of(self.kept) == self.frame

    def pixels(self, read: Callable[[Box], Any], join: Callable[[list], Any] = np.block) -> Any:
        """The solved pixels, given ``read(box)``: the array of a box in the frame.

        Where they wrap round, ``join`` gets the parts as nested lists.
        """
        parts = self._parts(read)
        return parts.item() if parts.size == 1 else join(parts.tolist())

    def trim(self, image: np.ndarray) -> np.ndarray:
        """From the solved pixels to the kept ones."""
        return image[(slice(None), *within(self.kept, self.solved))]

    def fade(self, box: Box) -> np.ndarray:
        """The weights in a ``box`` of the kept pixels. Those of all blocks add up to one."""
        rise, ramps = (np.arange(_BLEND, dtype=np.float32) + 0.5) / _BLEND, []
        for span, n in zip(self.kept, self.frame, strict=True):
            ramps.append(ramp := np.ones(span.stop - span.start, np.float32))
            if span.start > 0:
                ramp[:_BLEND] *= rise
            if span.stop < n:
                ramp[-_BLEND:] *= 1 - rise
        return reduce(
            np.multiply.outer, (ramp[span] for ramp, span in zip(ramps, box, strict=True))
        )

    def operator(self, physics: LinearPhysics) -> tuple[LinearPhysics, np.ndarray | bool]:
        """This block's part of the PSF field, and the pixels that it explains.

        A zero or mirrored boundary still holds at the frame's own edges. Along a cut it is wrong,
        so the pixels within a PSF's reach of a cut are left out.
        """
        if self.solved == tuple(slice(0, n) for n in self.frame):
            return physics, True
        if isinstance(physics, Mosaic):
            blur, explained = self.operator(physics.blur)
            return physics.over(blur, (self.solved[0].start, self.solved[1].start)), explained

        def crop(box: Box) -> LinearPhysics:
            return physics.cropped(tuple(span.start for span in box), shape_of(box))

        part = self.pixels(crop, Joined)
        if physics.boundary in ("open", "circular"):
            return part, True
        inside = tuple(
            slice(k // 2 * (span.start > 0), span.stop - span.start - k // 2 * (span.stop < n))
            for span, k, n in zip(self.solved, physics.psf_shape, self.frame, strict=True)
        )
        explained = np.zeros(part.shape, bool)
        explained[inside] = True
        return part.rebuild(part.arguments() | {"boundary": physics.boundary}), explained

    def _parts(self, make: Callable[[Box], Any]) -> np.ndarray:
        """``make(box)`` for each box of the frame that the solved pixels cover, in their order."""
        axes = [
            [
                slice(max(span.start - lap, 0), min(span.stop - lap, n))
                for lap in range(span.start // n * n, span.stop, n)
            ]
            for span, n in zip(self.solved, self.frame, strict=True)
        ]
        return np.fromiter(map(make, product(*axes)), object).reshape(list(map(len, axes)))


def within(box: Box, outer: Box) -> Box:
    """``box``, counted from the first pixel of ``outer``."""
    return tuple(
        slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True)
    )


def cut_frame(
    solver: Solver, frame: tuple[int, ...], colours: int, memory: int | str | None = None
) -> list[Block]:
    """The fewest blocks, row by row, of which each can be solved in ``memory``."""
    physics, machine = operator_info(solver.physics), usable_memory()
    memory = DEFAULT_MEMORY[len(frame)] if memory is None else memory
    budget, counts = min(in_bytes(memory), machine / 2), [1] * len(frame)
    operators = [operator_info(own.physics) for own in solver.frames]
    halos = np.max([_halos(own) for own in operators], 0).tolist()
    # What each cut along an axis adds to the scenes that are solved.
    waste = np.add(np.multiply(2, halos) + _BLEND, physics.psf_shape)
    most = [max(n // (halo + _BLEND), 1) for n, halo in zip(frame, halos, strict=True)]
    if not (solver.works_in_blocks and all(own.croppable for own in operators)):
        most = list(counts)
    circular = physics.boundary == "circular"
    plans = []
    while True:
        wraps = circular and max(counts) > 1
        axes = [_spans(*axis, wraps) for axis in zip(frame, counts, halos, strict=True)]
        sides = [max(solved.stop - solved.start for solved, _ in spans) for spans in axes]
        needed = needed_bytes(solver, sides, colours)
        plans.append((needed, sides, axes))
        if needed <= budget or counts == most:
            break
        counts[int(np.argmax(sides / waste * np.less(counts, most)))] += 1

    needed, sides, axes = min(plans, key=lambda plan: plan[0])
    what = "block" if max(map(len, axes)) > 1 else "plane" if len(frame) == 2 else "volume"
    cause = f"a {format_shape(sides)} {what} needs about {needed / 2**30:.2g} GiB"
    if needed > machine:
        raise ValueError(f"{cause}, and this machine allows {machine / 2**30:.3g}; crop it")
    if needed > budget:
        logger.warning("%s, and this operator and solver cannot be cut smaller", cause)
    blocks = [Block(frame, *zip(*spans, strict=True)) for spans in product(*axes)]
    scenes = np.add([shape_of(block.solved) for block in blocks], physics.psf_shape)
    work = (scenes / np.add(frame, physics.psf_shape)).prod(1).sum()
    if len(frame) == 3 and work > _WASTEFUL:
        message = "%d blocks under a %s PSF are %.0f times the work of one; more memory is faster"
        logger.warning(message, len(blocks), format_shape(physics.psf_shape), work)
    return blocks


def needed_bytes(solver: Solver, sides: Sequence[int], colours: int) -> float:
    if len(solver.frames) > 1:
        return _FUSING * sum(
            needed_bytes(solver.for_frames([own]), sides, colours) for own in solver.frames
        )
    physics = operator_info(solver.physics)
    return colours * image_bytes(sides, physics.psf_shape) + physics.footprint(tuple(sides))


def image_bytes(sides: Sequence[int], psf_shape: Sequence[int]) -> float:
    """What a solve of one colour holds, apart from its operator."""
    scene, frame = np.add(sides, psf_shape).prod(dtype=float), np.prod(sides, dtype=float)
    return float(_BYTES_IN_SCENE[len(sides)] * scene + _BYTES_IN_FRAME[len(sides)] * frame)


def _halos(physics: Any) -> list[int]:
    """In an image, the width of the PSF and a grain more. Where the boundary cannot explain
    light from outside, the pixels at a cut are left out, and another grain makes up for them.

    A volume's PSF is a small core in a wide, faint cone. A block's open boundary accounts for the
    cone's light from outside, so only a few widths of the core are spoiled by a cut.
    """
    taps = np.array(physics.psf_shape)
    reach, explains = taps + GRAIN, physics.boundary in ("open", "circular")
    if len(taps) == 2 and not explains:
        reach += GRAIN
    if len(taps) == 3 and physics.croppable:
        widths = (
            2 * abs(core(physics.psf_grid((2, 2, 2)).flatten(0, 2).detach().cpu().numpy())).max(0)
            + 1
        )
        unexplained = 0 if explains else taps // 2
        reach = np.minimum(reach, _CORE_WIDTHS * widths + unexplained)
    return (GRAIN * -(-reach // GRAIN)).tolist()


def _spans(n: int, count: int, halo: int, wraps: bool) -> list[tuple[slice, slice]]:
    """The solved and the kept pixels of each block along one axis.

    A block also ends a whole number of grains from the frame's end, since DPIR flips the image.
    """
    cuts = [GRAIN * round(i * (n - _BLEND) / count / GRAIN) for i in range(count)] + [n]
    beyond = halo * wraps
    return [
        (
            slice(max(first - halo, -beyond), min(last + _BLEND + halo + n % GRAIN, n + beyond)),
            slice(first, min(last + _BLEND, n)),
        )
        for first, last in pairwise(cuts)
    ]


def in_bytes(memory: int | str) -> float:
    """A number of bytes, or a size such as ``"500MB"``, ``"4 GiB"`` or ``"8G"``."""
    size = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b?)|b?)\s*", str(memory).lower())
    base = 1000 if size and size[3] == "b" else 1024
    value = float(size[1]) * base ** _UNITS.get(size[2], 0) if size else 0
    if value < 1e5:
        raise ValueError(
            f"got a memory of {memory}; give a size with its unit, such as 4GB or 500MB"
        )
    return value
