"""Restoration as a lazy Dask array."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import torch
from dask import delayed, is_dask_collection
from dask.graph_manipulation import bind
from distributed import get_worker, warn

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.notes import collected_notes
from pnp_sv.io.lazy import Box, shape_of
from pnp_sv.physics import Mosaic
from pnp_sv.physics.model import operator_info
from pnp_sv.pipeline.blocks.cut import Block, cut_frame, within
from pnp_sv.pipeline.blocks.survey import Plan
from pnp_sv.pipeline.blocks.tasks import Done, Task, name_of, solve_task
from pnp_sv.solvers import Solver
from pnp_sv.solvers.arrays import Layout
from pnp_sv.solvers.inputs import channels_per_part


def reconstruct_blocks(
    solver: Solver,
    y: Any,
    *,
    memory: int | str | None = None,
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
    frame = operator_info(solver.physics).shape
    if frame is None:
        raise ValueError(f"got {type(solver.physics).__name__}; blocks need one of our operators")
    if len(solver.frames) > 1:
        raise ValueError("got a solver for several frames; use deblur_image, which takes lists")
    layout = solver.frames[0].layout(y)
    arrays = [_Source(v, layout) for v in (y, 1 if weights is None else weights, solver.background)]
    count, channels = layout.counts
    colours = channels_per_part(solver, solver.physics, channels)
    restored = 3 if isinstance(solver.physics, Mosaic) else colours
    blocks, common = cut_frame(solver, frame, restored, memory), solver.portable(restored)
    folder = None if checkpoint is None else Path(checkpoint).absolute()
    # The solver is one key of the graph, which each worker fetches once.
    sent, key = _opaque(common), name_of(common) if folder else ""
    plan = Plan(solver, blocks, partial(_tasks, arrays), _call, sent)

    planes = []
    for image, first in product(range(count), range(0, channels, colours)):
        tasks = plan.tasks([(image, slice(first, first + colours))])
        solved = [_call(_solve_block, sent, task, folder, key) for *_, task in tasks]
        planes.append(_joined(blocks, solved, restored, arrays[0].dtype))
    result = da.concatenate(planes).reshape(count, -1, *frame)
    for _ in range(result.ndim - len(layout.shape)):
        result = result[0] if len(result) == 1 else result
    return da.moveaxis(result, 0, -1) if layout.channels_last else result


class _Source:
    """An array in the user's layout, read as ``(B, C, *space)``, one part at a time."""

    def __init__(self, values: Any, layout: Layout) -> None:
        values = values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else values
        self.values: Any = (
            values if np.shape(values) and hasattr(values, "dtype") else np.asarray(values)
        )
        own, self.dtype = self.values.shape, np.float64 if layout.double else np.float32
        if self.values.dtype.kind not in "biuf":
            raise ValueError(f"got an array of type {self.values.dtype}; give real numbers")
        self.space = space = "DHW"[-layout.axes :]
        axes = f"{space}C" if layout.channels_last else f"BC{space}"[-len(layout.shape) :]
        frame = tuple(n for n, axis in zip(layout.shape, axes, strict=True) if axis in space)
        if own not in (layout.shape, frame, ()):
            raise ValueError(f"got an array of shape {own} for y of shape {layout.shape}")
        self.axes = axes if own == layout.shape else space[: len(own)]

    def again(self, after: Any) -> "_Source":
        """A Dask array is computed a second time ``after`` that task, and not held until then."""
        other = copy.copy(self)
        other.values = bind(self.values, after) if is_dask_collection(self.values) else self.values
        return other

    def pixels(self, image: int, channels: slice, block: Block, after: Any) -> Any:
        """They are not read before the task ``after``, so that they need not wait in memory."""
        read = partial(self._part, image, channels, after)
        return block.pixels(read, delayed(np.block)) if self.axes else read(block.kept)

    def _part(self, image: int, channels: slice, after: Any, box: Box) -> Any:
        places = {"B": image, "C": channels, **dict(zip(self.space, box, strict=True))}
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
    if axes.endswith("C"):
        return np.moveaxis(values, -1, 0)
    return values[None] if axes and "C" not in axes else values


def _tasks(arrays: list[_Source], plane: tuple[int, slice], shared: Any) -> Callable[[Block], Any]:
    """From a block to the promise of its `Task`. A ``plane`` is an image and its channels."""
    (image, channels), after = plane, shared if is_dask_collection(shared) else None
    arrays = arrays if after is None else [array.again(after) for array in arrays]

    def task(block: Block) -> Any:
        parts = (array.pixels(image, channels, block, after) for array in arrays)
        return delayed(Task)(_opaque(block), channels.start, *parts, _opaque(shared))

    return task


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return delayed(function)(*arguments)


def _joined(blocks: list[Block], solved: list[Any], colours: int, dtype: Any) -> da.Array:
    """Each chunk is one block, with the fading ends of those that come before it on any axis."""
    spans = [
        [slice(*ends) for ends in pairwise(sorted({b.kept[axis].start for b in blocks} | {n}))]
        for axis, n in enumerate(blocks[0].frame)
    ]
    numbers = np.arange(len(blocks)).reshape([len(along) for along in spans])
    chunks = np.empty(numbers.shape, object)
    for at in np.ndindex(numbers.shape):
        box = tuple(along[i] for along, i in zip(spans, at, strict=True))
        near = numbers[*(slice(max(i - 1, 0), i + 1) for i in at)].ravel()[::-1]
        pieces = [delayed(_faded)(solved[n], _opaque(blocks[n]), _opaque(box)) for n in near]
        chunks[at] = da.from_delayed(delayed(_added)(*pieces), (colours, *shape_of(box)), dtype)
    return da.block(chunks.tolist())


def _opaque(value: Any) -> Any:
    return delayed(value, traverse=False)


def _solve_block(solver: Solver, task: Task, folder: Path | None, key: str) -> np.ndarray:
    file = folder and task.file(folder, key)
    if file and file.exists():
        return np.asarray(Done.load(file).maps["image"])
    try:
        get_worker()
    except ValueError:  # This is the user's own process.
        done = solve_task(solver, task)
    else:
        with collected_notes() as notes:
            done = solve_task(solver, task)
        for text in notes:
            warn(str(text))  # Dask raises it in the client.
    if file:
        done.save(file)
    return done.maps["image"]


def _faded(image: np.ndarray, block: Block, box: Box) -> np.ndarray:
    part = within(box, block.kept)
    return image[(slice(None), *part)] * block.fade(part)


def _added(own: np.ndarray, *earlier: np.ndarray) -> np.ndarray:
    total = own.copy()
    for piece in earlier:
        total[*map(slice, piece.shape)] += piece
    return total
