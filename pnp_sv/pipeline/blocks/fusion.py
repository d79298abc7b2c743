"""The solve of one block, from the first frame and from any others that show the same place."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from pnp_sv.pipeline.blocks.inputs import BlockInput
from pnp_sv.sensor import NoDataError
from pnp_sv.solvers import Result, Solver
from pnp_sv.solvers.fusion.alignment import Alignment
from pnp_sv.solvers.fusion.measurement import PER_FRAME
from pnp_sv.solvers.results import Progress

Callback = Callable[[Progress], object]


class Registration(NamedTuple):
    """How a whole frame relates to the first.

    Attributes:
        offset: What each channel shows beyond the gain times the first frame. It is empty if the
            frame is a single block, which has no use for it.
    """

    alignment: Alignment
    offset: tuple[float, ...]


class RegisteredInput(NamedTuple):
    """What a further frame shows of a block of the first."""

    pixels: BlockInput
    registration: Registration

    def shift_from(self, reference: BlockInput) -> np.ndarray:
        """Return the shift between the two blocks' pixels, in place of that between the frames."""
        origins_apart = np.subtract(reference.block.origin, self.pixels.block.origin)
        return self.registration.alignment.shift + origins_apart


def solve_block(
    solver: Solver,
    first: BlockInput,
    others: Sequence[RegisteredInput],
    *,
    uncertainty: bool,
    callback: Callback | None,
) -> Result:
    """Restore a block on the first frame's pixels, without any frame that has no data there.

    The result's arrays are ``(1, C, *space)``. Raise `NoDataError` if no frame has any data.
    """
    try:
        return _solve_together(solver, first, others, uncertainty, callback)
    except NoDataError:
        if not others:
            raise
    usable = [other for other in others if _has_data(solver, other.pixels)]
    if usable and not _has_data(solver, first):
        return _solve_without_first(solver, first, usable, uncertainty, callback)
    return _solve_together(solver, first, usable, uncertainty, callback)


def shifted_planes(
    planes: np.ndarray, shift: Any, shape: tuple[int, ...], **interpolation: Any
) -> np.ndarray:
    """Resample another frame's ``(C, *space)`` planes on a ``shape`` of the first frame's pixels.

    ``interpolation`` has keywords of `scipy.ndimage.affine_transform`.
    """
    scale = np.ones(len(shift))
    return np.stack(
        [ndimage.affine_transform(plane, scale, shift, shape, **interpolation) for plane in planes]
    )


def _solve_together(
    solver: Solver,
    reference: BlockInput,
    others: Sequence[RegisteredInput],
    uncertainty: bool,
    callback: Callback | None,
) -> Result:
    """Solve on the pixels of the ``reference`` frame, to which the ``others`` are registered."""
    frame, weights = reference.frame_and_weights(solver)
    frames, ys, all_weights = [frame], [reference.y[None]], [weights]
    for other in others:
        frame, weights = other.pixels.frame_and_weights(solver)
        shift = tuple(other.shift_from(reference).tolist())
        frames.append(replace(frame, alignment=Alignment(shift, other.registration.alignment.gain)))
        ys.append(other.pixels.y[None])
        all_weights.append(weights)

    solve = solver.for_frames(frames, reference.shared.iterations).solve
    if not others:
        return solve(ys[0], weights=all_weights[0], callback=callback, uncertainty=uncertainty)
    result = solve(ys, weights=all_weights, callback=callback, uncertainty=uncertainty)
    settings = _for_all_frames(result.settings, reference, others, len(solver.frames))
    return replace(result, parts=[settings], residual=result.residual[0])


def _for_all_frames(
    settings: dict[str, Any],
    reference: BlockInput,
    others: Sequence[RegisteredInput],
    frame_count: int,
) -> dict[str, Any]:
    """Rewrite a block's record so that its lists cover every frame, with None for absent ones.

    Shifts become those between the whole frames.
    """
    present = [reference.frame_index, *(other.pixels.frame_index for other in others)]
    lists = {}
    for name in settings.keys() & set(PER_FRAME):
        by_index = dict(zip(present, settings[name], strict=True))
        if name == "shifts":
            for other in others:
                by_index[other.pixels.frame_index] = other.registration.alignment.shift
        lists[name] = [by_index.get(index) for index in range(frame_count)]
    return settings | lists


def _solve_without_first(
    solver: Solver,
    first: BlockInput,
    others: Sequence[RegisteredInput],
    uncertainty: bool,
    callback: Callback | None,
) -> Result:
    """Solve on the next frame's pixels, and move the result to the first's pixels and units."""
    reference, *rest = others
    rest = [_registered_to(reference, other) for other in rest]
    result = _solve_together(solver, reference.pixels, rest, uncertainty, callback)

    shift = reference.shift_from(first)
    per_channel = (-1, *(1 for _ in shift))
    gain = np.reshape(reference.registration.alignment.gain, per_channel)
    offset = np.reshape(reference.registration.offset, per_channel)

    def in_first_frame(values: np.ndarray, offset: np.ndarray | float) -> np.ndarray:
        moved = shifted_planes(values[0], shift, first.y.shape[1:], order=5, mode="nearest")
        return ((moved - offset) / gain)[None].astype(values.dtype)

    deviation = result.uncertainty
    return replace(
        result,
        image=in_first_frame(result.image, offset),
        uncertainty=None if deviation is None else in_first_frame(deviation, 0).clip(0),
        residual=np.full_like(first.y[None], np.nan),
        # The lists are dropped, since their shifts and gains are not relative to the first frame.
        parts=[{name: value for name, value in result.settings.items() if name not in PER_FRAME}],
    )


def _registered_to(reference: RegisteredInput, other: RegisteredInput) -> RegisteredInput:
    """Express the ``other`` frame's shift and gain relative to a new ``reference`` frame."""
    base, alignment = reference.registration.alignment, other.registration.alignment
    relative = Alignment(
        shift=tuple(np.subtract(alignment.shift, base.shift)),
        gain=tuple(np.divide(alignment.gain, base.gain)),
    )
    return RegisteredInput(other.pixels, Registration(relative, offset=()))


def _has_data(solver: Solver, pixels: BlockInput) -> bool:
    try:
        pixels.measurement(solver)
    except NoDataError:
        return False
    return True
