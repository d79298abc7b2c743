"""Finished blocks, kept in a folder so that an interrupted restoration can go on from them."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np
import torch

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.storage import open_tensors, save_tensors
from pnp_sv.digest import digest
from pnp_sv.io.lazy import Box, LazyArray
from pnp_sv.pipeline.blocks.tasks import BlockResult, Task
from pnp_sv.solvers import Solver

_FILE_KIND = "block"


@dataclass(frozen=True)
class BlockCheckpoint:
    """Names each block's file by a hash of all that decides its result, so that none goes stale."""

    folder: Path
    solver_key: str

    @classmethod
    def of(cls, folder: StrPath, solver: Solver) -> Self:
        # A worker may have another working directory.
        return cls(Path(folder).absolute(), solver_digest(solver))

    def path(self, task: Task) -> Path:
        return self.folder / f"{digest(self.solver_key, task)}.block"


def solver_digest(solver: Solver) -> str:
    """Hash a `portable` solver. In any process, equal hashes mean equal results."""
    return digest(type(solver), solver.identity(), [frame.physics for frame in solver.frames])


def save_result(result: BlockResult, path: Path) -> None:
    tensors = {name: torch.from_numpy(values) for name, values in result.maps.items()}
    save_tensors(path, _FILE_KIND, tensors, {"of": result.settings})


def load_result(path: Path) -> BlockResult:
    """Open a saved result. Its pixels stay in the file until they are asked for."""
    maps = {}
    with open_tensors(path, _FILE_KIND) as (file, header):
        for name in list(file.keys()):
            stored = file.get_slice(name)
            dtype = stored[:1, :1, :1].numpy().dtype  # safetensors has its own names for types.
            maps[name] = LazyArray(tuple(stored.get_shape()), dtype, partial(_read_box, path, name))
    return BlockResult(maps, header["of"])


def _read_box(path: Path, name: str, box: Box) -> np.ndarray:
    with open_tensors(path, _FILE_KIND) as (file, _):
        return file.get_slice(name)[box].numpy().copy()
