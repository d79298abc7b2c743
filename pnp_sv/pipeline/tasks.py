"""One block of a plane or volume: the work that a worker gets, and that survives a restart."""

import json
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pnp_sv.digest import digest
from pnp_sv.io.lazy import Box, LazyArray
from pnp_sv.physics import Mosaic
from pnp_sv.physics.model import described
from pnp_sv.pipeline.blocks import Block
from pnp_sv.sensor import Given, NoDataError
from pnp_sv.solvers import Solver
from pnp_sv.solvers.results import Progress, Result
from pnp_sv.storage import opened, save_tensors


@dataclass(frozen=True)
class Shared:
    """What tasks have in common. ``iterations`` is the count of a solver that `stops_early`."""

    given: Given
    iterations: int | None = None


@dataclass(frozen=True)
class Task:
    """``y`` holds the solved pixels of ``block`` as ``(1 or 3, *space)``, in linear light.

    ``channel`` picks the PSFs of a gray plane. ``shared`` takes the place of the solver's own.
    """

    block: Block
    channel: int
    y: np.ndarray
    weights: Any
    background: Any
    shared: Shared

    def solver(self, common: Solver) -> tuple[Solver, Any]:
        """A copy of the ``common`` solver for this block, and the weights to solve it with."""
        physics = whole = common.physics
        if described(whole).channels > 1 and len(self.y) == 1:
            name = f"channel {self.channel}"
            physics = whole.cached(name, torch.empty(0), lambda: whole.channel(self.channel))
        physics, explained = self.block.operator(physics)
        own = (common if physics is whole else common.through(physics)).changed(
            given=self.shared.given,
            background=self.background,
            iterations=self.shared.iterations or common.iterations,
        )
        return own, self.weights * explained

    def solve(self, common: Solver, callback: Callable[[Progress], object] | None = None) -> Result:
        solver, weights = self.solver(common)
        return solver.solve(self.y[None], weights=weights, callback=callback)

    def file(self, folder: Path, solver_key: str) -> Path:
        return folder / f"{digest(solver_key, vars(self))}.block"


class Done(NamedTuple):
    """The kept pixels, and the settings that were chosen, if there was anything to solve."""

    image: Any
    settings: dict[str, Any] | None

    def save(self, file: Path) -> None:
        save_tensors(file, "block", {"image": torch.from_numpy(self.image)}, {"of": self.settings})

    @classmethod
    def load(cls, file: Path) -> "Done":
        """The pixels stay in the file until they are asked for."""

        def read(box: Box) -> np.ndarray:
            with opened(file, "block") as (content, _):
                return content.get_slice("image")[box].numpy().copy()

        with opened(file, "block") as (content, saved):
            image = content.get_slice("image")
            shape, dtype = tuple(image.get_shape()), image[:1, :1, :1].numpy().dtype
        return cls(LazyArray(shape, dtype, read), saved["of"])


@torch.no_grad()
def solve_task(
    common: Solver, task: Task, callback: Callable[[Progress], object] | None = None
) -> Done:
    """A block without a usable pixel, such as a dropped frame, stays as it is."""
    try:
        with _seats():
            result = task.solve(common, callback)
    except NoDataError:
        kept = task.block.trim(task.y)
        return Done(kept.repeat(3, 0) if isinstance(common.physics, Mosaic) else kept.copy(), None)
    return Done(task.block.trim(result.image[0]).copy(), json.loads(as_json(result.settings)))


@contextmanager
def held_notes(beginning: str = "") -> Iterator[list[tuple[int, str]]]:
    """Keep back this thread's messages of that ``beginning``, with their levels."""
    notes, thread, logger = [], threading.get_ident(), logging.getLogger("pnp_sv")

    def passes(record: logging.LogRecord) -> bool:
        if held := record.thread == thread and record.getMessage().startswith(beginning):
            notes.append((record.levelno, record.getMessage()))
        return not held

    logger.addFilter(passes)
    try:
        yield notes
    finally:
        logger.removeFilter(passes)


@cache
def _seats() -> threading.Semaphore:
    """More solves at once than the cores can serve would only multiply the memory."""
    return threading.Semaphore(max((os.cpu_count() or 1) // torch.get_num_threads(), 1))


def name_of(solver: Solver) -> str:
    """The same for `portable` solvers that give the same results, in any process."""
    return digest(type(solver), solver.identity())


def as_json(settings: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)

    return json.dumps(settings, default=plain)
