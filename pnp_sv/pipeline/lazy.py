"""Restoration as a lazy Dask array."""

import copy
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import torch
from dask import delayed, is_dask_collection
from dask.graph_manipulation import bind

from pnp_sv.physics import BlurOperator
from pnp_sv.pipeline import survey
from pnp_sv.pipeline.blocks import DEFAULT_MEMORY, Block, Box, cut_frame, shape_of, within
from pnp_sv.pipeline.tasks import Done, Task, name_of, portable, solve_task
from pnp_sv.solvers import Solver
from pnp_sv.solvers.arrays import Layout
from pnp_sv.solvers.screening import Assumptions
from pnp_sv.storage import StrPath

_FAN_IN = 8


def reconstruct_blocks(
    solver: Solver,
    y: Any,
    *,
    memory: int | str = DEFAULT_MEMORY,
    weights: Any = None,
    checkpoint: StrPath | None = None,
) -> da.Array:
    """What ``solver.reconstruct(y)`` gives, as a lazy array whose blocks and planes are tasks.

    Args:
        y: A NumPy, Zarr or Dask array, in any layout that `Solver.reconstruct` takes. It is read
            twice: once to settle the noise and the scale of each plane, and once to solve.
        memory: What one block may take while it is solved, in bytes or as ``"4GB"``.
        weights: As for `Solver.solve`, in the shape of ``y`` or of its frame.
        checkpoint: A folder that all workers can reach. Finished blocks are kept there, and are not
            computed again.
    """
    physics = solver.physics
    if not isinstance(physics, BlurOperator):
        raise ValueError(f"got {type(physics).__name__}; blocks need one of our operators")
    layout = Layout.of(y, physics.shape)
    arrays = [_Source(v, layout) for v in (y, 1 if weights is None else weights, solver.background)]
    count, channels = arrays[0].shape[:2]
    if physics.channels not in (1, channels):
        raise ValueError(f"got {channels} channels; the operator has {physics.channels}")
    colours = 3 if solver.colour and channels == 3 else 1
    folder = None if checkpoint is None else Path(checkpoint).absolute()
    graph = _Graph(
        solver, arrays, cut_frame(solver, physics.shape, colours, memory), colours, folder
    )

    planes = [graph.plane(*at) for at in product(range(count), range(0, channels, colours))]
    result = da.concatenate(planes).reshape(count, channels, *physics.shape)
    result = result[(0,) * (4 - len(layout.shape))]
    return da.moveaxis(result, 0, -1) if layout.channels_last else result


class _Source:
    """An array in the user's layout, read as ``(B, C, H, W)``, one part at a time."""

    def __init__(self, values: Any, layout: Layout) -> None:
        values = values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else values
        self.values: Any = (
            values if np.shape(values) and hasattr(values, "dtype") else np.asarray(values)
        )
        own, self.dtype = self.values.shape, np.float64 if layout.double else np.float32
        if self.values.dtype.kind not in "biuf":
            raise ValueError(f"got an array of type {self.values.dtype}; give real numbers")
        axes = "HWC" if layout.channels_last else "BCHW"[-len(layout.shape) :]
        sizes = dict(zip(axes, layout.shape, strict=True))
        self.shape = tuple(sizes.get(axis, 1) for axis in "BCHW")
        if own not in (layout.shape, self.shape[2:], ()):
            raise ValueError(f"got an array of shape {own} for y of shape {layout.shape}")
        self.axes = axes if own == layout.shape else "HW"[: len(own)]

    def again(self, after: Any) -> "_Source":
        """A Dask array is computed a second time ``after`` that task, and not held until then."""
        other = copy.copy(self)
        other.values = bind(self.values, after) if is_dask_collection(self.values) else self.values
        return other

    def part(self, image: int, channels: slice, box: Box, after: Any = None) -> Any:
        """It is not read before the task ``after``, so that it need not wait in memory."""
        places = {"B": image, "C": channels, "H": box[0], "W": box[1]}
        index: Any = tuple(places[axis] for axis in self.axes)
        if isinstance(self.values, np.ndarray) and not isinstance(self.values, np.memmap):
            values = delayed(self.values[index], traverse=False)
        elif is_dask_collection(self.values):
            values = self.values[index].rechunk(-1).to_delayed(optimize_graph=False).item()
        else:
            values = delayed(_reader(self.values, index))(after)
        return delayed(_planes)(values, self.axes, self.dtype)


def _reader(values: Any, index: tuple[Any, ...]) -> Any:
    if isinstance(values, np.memmap):  # Sent to a worker, a view takes only its own pixels along.
        values, index = values[index], ()
    return lambda _: values[index]


def _planes(values: Any, axes: str, dtype: Any) -> np.ndarray:
    values = np.ma.filled(np.ma.asarray(values, dtype), np.nan)
    return np.moveaxis(values, -1, 0) if axes == "HWC" else values[None] if axes == "HW" else values


class _Graph:
    def __init__(
        self,
        solver: Solver,
        arrays: list[_Source],
        blocks: list[Block],
        colours: int,
        folder: Path | None,
    ) -> None:
        self.solver, self.arrays, self.blocks, self.colours = solver, arrays, blocks, colours
        shared, self.folder = portable(solver, colours), folder
        self.key = name_of(shared) if folder else ""
        self.shared = delayed(shared, traverse=False)  # One key, which each worker fetches once.

    def plane(self, image: int, channel: int) -> da.Array:
        def task(block: Block, settled: Any = None) -> Any:
            own = slice(channel, channel + self.colours)
            parts = (array.part(image, own, block.solved, settled) for array in arrays)
            given = _opaque(self.solver.assumptions) if settled is None else settled
            return delayed(Task)(_opaque(block), channel, *parts, given)

        arrays, settled, frame = self.arrays, None, self.blocks[0].frame
        if len(self.blocks) > 1:
            ends = [delayed(survey.extremes)(self.shared, task(block)) for block in self.blocks]
            while len(ends) > 1:
                groups = (ends[i : i + _FAN_IN] for i in range(0, len(ends), _FAN_IN))
                ends = list(map(delayed(survey.most_extreme), groups))
            spread = list(map(task, survey.spread_windows(self.solver, frame)))
            settled = delayed(survey.agree)(self.shared, spread, ends[0])
            arrays = [array.again(settled) for array in arrays]
        solved = [
            delayed(_solve_block)(self.shared, task(block, settled), self.folder, self.key)
            for block in self.blocks
        ]
        return self._joined(solved)

    def _joined(self, solved: list[Any]) -> da.Array:
        """Each chunk is one block, with the fading ends of those above it and to its left."""
        rows, cols = (
            list(pairwise(sorted({block.kept[axis].start for block in self.blocks} | {n})))
            for axis, n in enumerate(self.blocks[0].frame)
        )

        def chunk(i: int, j: int) -> da.Array:
            box, dtype = (slice(*rows[i]), slice(*cols[j])), self.arrays[0].dtype
            near = [a * len(cols) + b for a in (i, i - 1) for b in (j, j - 1) if min(a, b) >= 0]
            pieces = [
                delayed(_faded)(solved[n], _opaque(self.blocks[n]), _opaque(box)) for n in near
            ]
            return da.from_delayed(delayed(_added)(*pieces), (self.colours, *shape_of(box)), dtype)

        return da.block([[chunk(i, j) for j in range(len(cols))] for i in range(len(rows))])


def _opaque(value: Block | Box | Assumptions) -> Any:
    return delayed(value, traverse=False)


def _solve_block(solver: Solver, task: Task, folder: Path | None, key: str) -> np.ndarray:
    file = folder and task.file(folder, key)
    if file and file.exists():
        return Done.load(file).image
    done = solve_task(solver, task)
    if file:
        done.save(file)
    return done.image


def _faded(image: np.ndarray, block: Block, box: Box) -> np.ndarray:
    part = within(box, block.kept)
    return image[..., *part] * block.fade()[part]


def _added(own: np.ndarray, *earlier: np.ndarray) -> np.ndarray:
    total = own.copy()
    for piece in earlier:
        total[:, : piece.shape[1], : piece.shape[2]] += piece
    return total
