"""The edge of a solver for several frames of one scene: what the user's lists must be."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np

from pnp_sv.base.notes import Topic, note
from pnp_sv.physics import BlurOperator
from pnp_sv.physics.lineage import LinearPhysics
from pnp_sv.sensor import Assumptions, PoissonGaussian
from pnp_sv.solvers.fusion.alignment import Alignment, FaintError, Match, align, match
from pnp_sv.solvers.fusion.measurement import Fusion
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.numbers import NOISIEST, number

# A note says when frames disagree at more than this share of their detail.
_NOTABLE = 0.1


@dataclass(frozen=True)
class Frame:
    """What a solver holds for a frame. Messages give its ``number``. Blocks come aligned."""

    physics: LinearPhysics
    given: Assumptions
    background: Any = 0.0
    number: int = 1
    alignment: Alignment | None = None

    @classmethod
    def of(
        cls,
        k: int,
        stages: frozenset[str],
        physics: Any,
        noise: Any,
        saturation: float | None,
        background: Any,
    ) -> Self:
        """Frame number ``k``, from the user's settings."""
        if not isinstance(physics, LinearPhysics):
            raise ValueError(
                f"got {type(physics).__name__} as the physics; give a linear operator, such "
                "as ShiftVaryingBlur(psfs, shape=(H, W))"
            )
        if noise is not None and not isinstance(noise, PoissonGaussian):
            noise = PoissonGaussian(0, number("noise", noise, zero=True, most=NOISIEST))
        if noise is not None and max(map(abs, astuple(noise))) > NOISIEST:
            raise ValueError(f"got noise={noise}; give terms of at most {NOISIEST:g}")
        given = Assumptions(noise=noise, saturation=saturation, stages=stages)
        return cls(physics, given, background, k)


def measured(y: Any, others: Sequence[Frame] | None) -> Sequence[Any]:
    """The y of each frame. ``others`` is None if the solver's operator was not in a list."""
    listed, count = isinstance(y, list | tuple), 1 + len(others or ())
    if others is None or (count == 1 and not listed):
        return [y]
    if not listed or len(y) != count:
        got = f"a list of {len(y)}" if listed else f"one {type(y).__name__}"
        raise ValueError(f"got {got} as y for {count} operators; give a list of {count} frames")
    return y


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
    parts: Iterable[list[Measurement]], count: int, frames: Sequence[Frame], own_scale: bool
) -> Iterator[Fusion]:
    """Each of ``count`` parts, with the other ``frames`` matched to the first.

    A frame is left out of a part in which it is too faint to be aligned, but not out of all.
    """
    unmatched = {frame.number for frame in frames}
    for index, (first, *others) in enumerate(parts, 1):
        matches: list[Match | None] = []
        for other, frame in zip(others, frames, strict=True):
            try:
                alignment = frame.alignment or align(first, other, frame.number)
            except FaintError:
                if index == count and frame.number in unmatched:
                    raise
                note_faint(frame.number)
                matches.append(None)
                continue
            found = match(first, other, alignment)
            if found.disagreement > _NOTABLE:
                note(
                    f"frame {frame.number} disagrees with the first in places, and counts less "
                    "there; check its PSFs, and that nothing has moved or turned",
                    Topic.FRAME,
                )
            unmatched.discard(frame.number)
            matches.append(found)
        yield Fusion([first, *others], matches, own_scale)


def note_faint(k: int) -> None:
    note(f"frame {k} is left out of planes that are too faint to be aligned", Topic.FRAME)
