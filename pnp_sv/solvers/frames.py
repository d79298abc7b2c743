"""What a solver knows of each frame before it sees any pixel. Only fusion has several frames."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from pnp_sv.physics import BlurOperator
from pnp_sv.physics.info import operator_info
from pnp_sv.physics.linear import AnyOperator, is_linear_operator
from pnp_sv.sensor import Assumptions, PoissonGaussian
from pnp_sv.sensor.stages import SCREENING, STAGES
from pnp_sv.solvers.arrays import Layout
from pnp_sv.solvers.checks import LARGEST_NOISE, number
from pnp_sv.solvers.fusion.alignment import Alignment
from pnp_sv.solvers.settings import Settings


@dataclass(frozen=True)
class Frame:
    """An operator, with what is known of the measurements that are made through it.

    Attributes:
        number: The frame's place among fused frames, counted from 1, for messages.
        alignment: How it lies against the first frame, if that is known already.
    """

    physics: AnyOperator
    assumptions: Assumptions
    background: Any = 0.0
    number: int = 1
    alignment: Alignment | None = None

    def layout(self, y: Any) -> Layout:
        return Layout.of(y, operator_info(self.physics).shape)


def frames_from(physics: Any, settings: Settings, skipped: frozenset[str]) -> tuple[Frame, ...]:
    """Build a frame for an operator, or for each of a list. None gets the ``skipped`` stages."""
    values = {name: getattr(settings, name) for name in ("noise", "saturation", "background")}
    if isinstance(physics, list | tuple):
        _check_operators(physics)
        operators = physics
        columns = [per_frame(value, len(physics), name) for name, value in values.items()]
    else:
        operators = [physics]
        columns = [[value] for value in values.values()]

    stages = frozenset(STAGES) - skipped - set(settings.skip or ())
    if not settings.screen:
        stages -= SCREENING
    if len(operators) > 1:  # Frames are aligned on their own pixels.
        stages -= {"downsampling"}
    data_range = settings.data_range
    if settings.textbook:
        stages = frozenset()
        data_range = (0.0, 1.0) if data_range is None else data_range

    frames: list[Frame] = []
    for operator, noise, saturation, background in zip(operators, *columns, strict=True):
        if not is_linear_operator(operator):
            raise ValueError(
                f"got {type(operator).__name__} as the physics; give a linear operator, such "
                "as ShiftVaryingBlur(psfs, shape=(H, W))"
            )
        assumptions = Assumptions(
            noise=_checked_noise(noise),
            saturation=saturation,
            stages=stages,
            # The range is in the units of the result, which are those of the first frame.
            data_range=None if frames else data_range,
        )
        frames.append(Frame(operator, assumptions, background, len(frames) + 1))
    return tuple(frames)


def per_frame(value: Any, count: int, name: str) -> Sequence[Any]:
    """Return a setting for each frame, from a list of them or from one for all."""
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"got a list of {len(value)} as {name} for {count} frames; give one for all, or a list "
            "with one for each"
        )
    return value


def _checked_noise(noise: Any) -> PoissonGaussian | None:
    if noise is None:
        return None
    if not isinstance(noise, PoissonGaussian):
        return PoissonGaussian(0, number("noise", noise, zero=True, most=LARGEST_NOISE))
    if max(map(abs, astuple(noise))) > LARGEST_NOISE:
        raise ValueError(f"got noise={noise}; give terms of at most {LARGEST_NOISE:g}")
    return noise


def _check_operators(operators: Sequence[Any]) -> None:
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
