"""The unit of work that a worker gets: one block of one plane or volume."""

import json
import threading
from dataclasses import asdict, dataclass, is_dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from pnp_sv.base.resources import usable_cores
from pnp_sv.physics import Mosaic
from pnp_sv.pipeline.blocks.fusion import Callback, RegisteredInput, solve_block
from pnp_sv.pipeline.blocks.inputs import BlockInput
from pnp_sv.sensor import NoDataError
from pnp_sv.solvers import Solver


@dataclass(frozen=True)
class Task:
    """One block to restore.

    Attributes:
        first: The block in the first frame, whose pixels the result has.
        others: What any further frames show of the same place.
        extra_maps: Which of ``"uncertainty"`` and ``"residual"`` are wanted besides the image.
    """

    first: BlockInput
    others: tuple[RegisteredInput, ...] = ()
    extra_maps: tuple[str, ...] = ()


class BlockResult(NamedTuple):
    """What a worker returns for a task.

    Attributes:
        maps: The kept pixels of the ``"image"`` and of the extra maps, each as ``(C, *space)``.
        settings: `Result.settings` in the types of JSON, or None if no pixel was usable.
    """

    maps: dict[str, Any]
    settings: dict[str, Any] | None


@torch.no_grad()
def solve_task(solver: Solver, task: Task, callback: Callback | None = None) -> BlockResult:
    """Restore a block. One without a usable pixel, such as a dropped frame, stays as it is."""
    uncertainty = "uncertainty" in task.extra_maps
    try:
        with _solve_slots(), task.first.shared.modes():
            result = solve_block(
                solver, task.first, task.others, uncertainty=uncertainty, callback=callback
            )
    except NoDataError:
        return _unrestored(task, is_mosaic=isinstance(solver.physics, Mosaic))
    # Each map is copied, so that its halo can be freed.
    maps = {
        name: task.first.block.trim(getattr(result, name)[0]).copy()
        for name in ("image", *task.extra_maps)
    }
    return BlockResult(maps, json.loads(to_json(result.settings)))


def to_json(settings: dict[str, Any]) -> str:
    """Write settings as JSON, with a dataclass as its fields, and any other object as text."""

    def encode(value: Any) -> Any:
        is_instance = is_dataclass(value) and not isinstance(value, type)
        return asdict(value) if is_instance else str(value)

    return json.dumps(settings, default=encode)


def _unrestored(task: Task, is_mosaic: bool) -> BlockResult:
    """Return the measurement as the image, with NaN for its uncertainty and its residual."""
    y = task.first.block.trim(task.first.y)
    image = y.repeat(3, 0) if is_mosaic else y.copy()
    unknown = {"uncertainty": np.full_like(image, np.nan), "residual": np.full_like(y, np.nan)}
    return BlockResult({"image": image} | {name: unknown[name] for name in task.extra_maps}, None)


@cache
def _solve_slots() -> threading.Semaphore:
    """Limit this process's simultaneous solves to what its cores can serve, to save memory."""
    return threading.Semaphore(max(usable_cores() // torch.get_num_threads(), 1))
