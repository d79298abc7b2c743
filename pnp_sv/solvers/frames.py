"""The edge of a solver for several frames of one scene: what the user's lists must be."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from deepinv.physics import LinearPhysics

from pnp_sv.physics import BlurOperator
from pnp_sv.sensor import Given
from pnp_sv.solvers.alignment import Alignment, FaintError, Match, match
from pnp_sv.solvers.fusion import Fusion
from pnp_sv.solvers.measurement import Measurement

logger = logging.getLogger("pnp_sv")

# A note says when frames disagree at more than this share of their detail.
_NOTABLE = 0.1


@dataclass(frozen=True)
class Frame:
    """What a solver holds for each frame. Blocks are given their frame's ``alignment``."""

    physics: LinearPhysics
    given: Given = Given()
    background: Any = 0.0
    alignment: Alignment | None = None


def each(value: Any, count: int, name: str) -> Sequence[Any]:
    """A setting for each frame, from a list of them or from one for all."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"got a list of {len(value)} as {name} for {count} frames; give one for all, or a list "
            "with one for each"
        )
    return value


def check_operators(operators: Sequence[Any]) -> None:
    if not operators:
        raise ValueError("got an empty list as the physics; give an operator for each frame")
    if len(operators) == 1:
        return
    for physics in operators:
        if not isinstance(physics, BlurOperator):
            raise ValueError(
                f"got {type(physics).__name__} among several frames; give each one of our blurs, "
                "such as ShiftVaryingBlur(psfs, shape=(H, W)), and no raw mosaic"
            )
    if len({len(physics.shape) for physics in operators}) > 1:
        raise ValueError("got operators for both images and volumes; give frames of one kind")
    voxels = [physics.voxel_size for physics in operators if physics.voxel_size]
    if voxels and not np.allclose(voxels, voxels[0], rtol=1e-3, atol=0):
        raise ValueError(f"got frames with voxels of {voxels}; resample them to one size")


def fused(
    parts: Iterable[list[Measurement]], count: int, known: Sequence[Alignment | None]
) -> Iterator[Fusion]:
    """The frames of each of ``count`` parts, matched to the first.

    A frame is left out of a part in which it is too faint to be aligned, but not out of all.
    """
    unmatched = set(range(len(known)))
    for index, (first, *others) in enumerate(parts, 1):
        matches: list[Match | None] = []
        for k, (other, alignment) in enumerate(zip(others, known, strict=True)):
            name = f"frame {k + 2}"
            try:
                found = match(first, other, alignment, name)
            except FaintError:
                if index == count and k in unmatched:
                    raise
                logger.warning("%s is too faint to align in part %d, and is left out", name, index)
                matches.append(None)
                continue
            if found.disagreement > _NOTABLE:
                logger.warning(
                    "%s disagrees with the first in places, and counts less there; check its PSFs, "
                    "and that nothing has moved or turned",
                    name,
                )
            unmatched.discard(k)
            matches.append(found)
        yield Fusion([first, *others], matches)
