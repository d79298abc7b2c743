"""One block of a plane or volume: the work that a worker gets, and that survives a restart."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, is_dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pnp_sv.base.resources import usable_cores
from pnp_sv.base.storage import opened, save_tensors
from pnp_sv.digest import digest
from pnp_sv.io.lazy import Box, LazyArray
from pnp_sv.kernels.compiler import switched_on, torch_only
from pnp_sv.physics import Mosaic
from pnp_sv.physics.model import operator_info
from pnp_sv.pipeline.blocks.cut import Block
from pnp_sv.sensor import Assumptions, NoDataError
from pnp_sv.solvers import Solver
from pnp_sv.solvers.frames import Frame
from pnp_sv.solvers.inputs import binning_of
from pnp_sv.solvers.results import Progress, Result
from pnp_sv.solvers.run import torch_modes


@dataclass(frozen=True)
class Shared:
    """What tasks have in common. ``iterations`` is the count of a solver that `stops_early`."""

    given: Assumptions
    iterations: int | None = None
    #: Whether the compiled kernels were on in the process that made the tasks.
    kernels: bool = field(default_factory=switched_on)

    @contextmanager
    def modes(self) -> Iterator[None]:
        with torch_modes(), nullcontext() if self.kernels else torch_only():
            yield


@dataclass(frozen=True)
class Task:
    """``y`` holds the solved pixels of ``block`` as ``(1 or 3, *space)``, in linear light.

    ``channel`` picks the PSFs of a gray plane. ``shared`` takes the place of the solver's own.
    ``maps`` names what is wanted of the `Result` besides the image.
    """

    block: Block
    channel: int
    y: np.ndarray
    weights: Any
    background: Any
    shared: Shared
    maps: tuple[str, ...] = field(default=(), kw_only=True)

    def solver(self, common: Solver) -> tuple[Solver, Any]:
        """A copy of the ``common`` solver for this block, and the weights to solve it with."""
        physics = whole = common.physics
        if operator_info(whole).channels > 1 and len(self.y) == 1:
            name = f"channel {self.channel}"
            physics = whole.cached(name, torch.empty(0), lambda: whole.channel(self.channel))
        # All blocks are binned alike, as the whole operator supports.
        binning = binning_of(common, Frame(physics, self.shared.given))
        physics, explained = self.block.operator(physics)
        frame = Frame(physics, replace(self.shared.given, binning=binning), self.background)
        own = common.for_frames([frame], self.shared.iterations)
        return own, self.weights * explained

    def solve(self, common: Solver, callback: Callable[[Progress], object] | None = None) -> Result:
        solver, weights = self.solver(common)
        wanted = "uncertainty" in self.maps
        return solver.solve(self.y[None], weights=weights, callback=callback, uncertainty=wanted)

    def file(self, folder: Path, solver_key: str) -> Path:
        return folder / f"{digest(solver_key, vars(self))}.block"


class Done(NamedTuple):
    """The kept pixels of the image and of any further maps, by name.

    ``settings`` are those that were chosen, if there was anything to solve.
    """

    maps: dict[str, Any]
    settings: dict[str, Any] | None

    def save(self, file: Path) -> None:
        tensors = {name: torch.from_numpy(values) for name, values in self.maps.items()}
        save_tensors(file, "block", tensors, {"of": self.settings})

    @classmethod
    def load(cls, file: Path) -> "Done":
        """The pixels stay in the file until they are asked for."""

        def read(name: str, box: Box) -> np.ndarray:
            with opened(file, "block") as (content, _):
                return content.get_slice(name)[box].numpy().copy()

        with opened(file, "block") as (content, saved):
            parts = {name: content.get_slice(name) for name in list(content.keys())}
            kinds = {
                k: (tuple(v.get_shape()), v[:1, :1, :1].numpy().dtype) for k, v in parts.items()
            }
        return cls({k: LazyArray(*v, partial(read, k)) for k, v in kinds.items()}, saved["of"])


@torch.no_grad()
def solve_task(
    common: Solver, task: Task, callback: Callable[[Progress], object] | None = None
) -> Done:
    """A block without a usable pixel, such as a dropped frame, stays as it is."""
    try:
        with _seats(), task.shared.modes():
            result = task.solve(common, callback)
    except NoDataError:
        kept = task.block.trim(task.y)
        image = kept.repeat(3, 0) if isinstance(common.physics, Mosaic) else kept.copy()
        unknown = {"uncertainty": np.nan * image, "residual": np.nan * kept}
        return Done({"image": image} | {name: unknown[name] for name in task.maps}, None)
    maps = {
        name: task.block.trim(getattr(result, name)[0]).copy() for name in ("image", *task.maps)
    }
    return Done(maps, json.loads(as_json(result.settings)))


@cache
def _seats() -> threading.Semaphore:
    """More solves at once than the cores can serve would only multiply the memory."""
    return threading.Semaphore(max(usable_cores() // torch.get_num_threads(), 1))


def name_of(solver: Solver) -> str:
    """The same for `portable` solvers that give the same results, in any process."""
    return digest(type(solver), solver.identity(), [frame.physics for frame in solver.frames])


def as_json(settings: dict[str, Any]) -> str:
    def plain(value: Any) -> Any:
        return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)

    return json.dumps(settings, default=plain)
