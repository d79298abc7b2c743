"""One block of one plane: the piece of work that a worker gets, and that survives a restart."""

import copy
import json
import os
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pnp_sv.digest import digest
from pnp_sv.physics import BlurOperator, PoissonGaussian
from pnp_sv.pipeline.blocks import Block
from pnp_sv.solvers import Solver
from pnp_sv.solvers.base import Progress
from pnp_sv.solvers.plug_and_play import PlugAndPlay
from pnp_sv.solvers.screening import Assumptions, NoDataError
from pnp_sv.storage import load_tensors, save_tensors

_RECORDED = (
    "noise",
    "operator_error",
    "strength",
    "data_range",
    "iterations",
    "converged",
    "left_out",
)


@dataclass(frozen=True)
class Task:
    """``y`` holds the solved pixels of ``block`` as ``(1 or 3, h, w)``, in linear light.

    ``channel`` picks the PSFs of a gray plane. ``assumptions`` take the place of the solver's own.
    """

    block: Block
    channel: int
    y: np.ndarray
    weights: Any
    background: Any
    assumptions: Assumptions

    def solver(self, shared: Solver) -> tuple[Solver, Any]:
        """A copy of ``shared`` for this block, and the weights to solve it with."""
        physics = shared.physics
        if isinstance(physics, BlurOperator) and physics.channels > 1 and len(self.y) == 1:
            name, whole = f"channel {self.channel}", physics
            physics = whole.cached(name, torch.empty(0), lambda: whole.channel(self.channel))
        physics, explained = self.block.operator(physics)
        own = copy.copy(shared) if physics is shared.physics else shared.through(physics)
        own.assumptions, own.background = self.assumptions, self.background
        own.iterations = self.assumptions.iterations or shared.iterations
        return own, self.weights * explained

    def file(self, folder: Path, solver_key: str) -> Path:
        return folder / f"{digest(solver_key, vars(self))}.block"


class Done(NamedTuple):
    """The kept pixels, and the settings that were chosen, if there was anything to solve."""

    image: np.ndarray
    settings: dict[str, Any] | None

    def save(self, file: Path) -> None:
        save_tensors(file, "block", {"image": torch.from_numpy(self.image)}, {"of": self.settings})

    @classmethod
    def load(cls, file: Path) -> "Done":
        tensors, saved = load_tensors(file, "block")
        return cls(tensors["image"].numpy(), saved["of"])


@torch.no_grad()
def solve_task(
    shared: Solver, task: Task, callback: Callable[[Progress], object] | None = None
) -> Done:
    """A block without a usable pixel, such as a dropped frame, stays as it is."""
    try:
        with _seats():
            solver, weights = task.solver(shared)
            result = solver.solve(task.y[None], weights=weights, callback=callback)
    except NoDataError:
        return Done(task.block.trim(task.y).copy(), None)
    settings = {name: result.settings[name] for name in _RECORDED}
    return Done(task.block.trim(result.image[0]).copy(), json.loads(as_json(settings)))


@cache
def _seats() -> threading.Semaphore:
    """More solves at once than the cores can serve would only multiply the memory."""
    return threading.Semaphore(max((os.cpu_count() or 1) // torch.get_num_threads(), 1))


def portable(solver: Solver, colours: int) -> Solver:
    """A copy with its weights read in, for a worker without the files."""
    solver = copy.copy(solver)
    solver.background, solver.assumptions = 0.0, Assumptions()  # Each task has its own.
    if isinstance(solver, PlugAndPlay) and solver.denoiser is not None:
        solver.denoiser = solver.prior(colours)
    return solver


def name_of(solver: Solver) -> str:
    """The same for `portable` solvers that give the same results, in any process."""
    state = {name: value for name, value in vars(solver).items() if not name.startswith("_")}
    state["physics"] = type(solver.physics).__name__, solver.physics.arguments()
    return digest(type(solver).__qualname__, state)


def as_json(settings: dict[str, Any]) -> str:
    return json.dumps(
        settings, default=lambda v: asdict(v) if isinstance(v, PoissonGaussian) else str(v)
    )
