"""Restoration as a lazy Dask array, whose graph holds the steps of a `RestorationPlan`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise, product
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
from dask import delayed
from distributed import get_worker, warn

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.notes import collected_notes
from pnp_sv.io.lazy import shape_of
from pnp_sv.physics.info import operator_info
from pnp_sv.pipeline.blocks.array_source import ArraySource, LabelledArray, as_node
from pnp_sv.pipeline.blocks.assembly import blend, contribution
from pnp_sv.pipeline.blocks.block import Block
from pnp_sv.pipeline.blocks.checkpoint import BlockCheckpoint
from pnp_sv.pipeline.blocks.executors import Workers
from pnp_sv.pipeline.blocks.inputs import Part
from pnp_sv.pipeline.blocks.plan import RestorationPlan
from pnp_sv.pipeline.blocks.survey import Caller
from pnp_sv.pipeline.blocks.tasks import Task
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
    """Return ``solver.reconstruct(y)`` as a lazy Dask array, with a task for each block.

    Args:
        y: A NumPy, Zarr or Dask array, in any layout that `Solver.reconstruct` takes. It is read
            twice: once to estimate the noise and the scale of each plane, and once to solve.
        memory: What one block may take while it is solved, in bytes or as ``"4GB"``.
        weights: A mask or each pixel's weight, as for `Solver.solve`.
        checkpoint: A folder that all workers can reach. Finished blocks are kept there, and are not
            computed again.
    """
    frame_shape = operator_info(solver.physics).shape
    if frame_shape is None:
        raise ValueError(f"got {type(solver.physics).__name__}; blocks need one of our operators")
    if len(solver.frames) > 1:
        raise ValueError("got a solver for several frames; use deblur_image, which takes lists")
    layout = solver.frames[0].layout(y)
    plan = _plan_for_array(solver, frame_shape, layout, y, weights, memory)

    # The solver is one node of the graph, which each worker fetches once.
    caller = Caller(_delayed_call, as_node(plan.solver))
    kept = as_node(None if checkpoint is None else BlockCheckpoint.of(checkpoint, plan.solver))
    results: dict[Part, list[Any]] = defaultdict(list)
    for (part, _), task in plan.tasks(caller=caller):
        results[part].append(_delayed_call(_restore_block, caller.solver, task, kept))

    dtype = np.float64 if layout.double else np.float32
    parts = [_blended(plan.blocks, images, plan.colours, dtype) for images in results.values()]
    image_count = layout.counts[0]
    return layout.arrange(da.concatenate(parts).reshape(image_count, -1, *frame_shape))


def _plan_for_array(
    solver: Solver,
    frame_shape: tuple[int, ...],
    layout: Layout,
    y: Any,
    weights: Any,
    memory: int | str | None,
) -> RestorationPlan:
    (frame,) = solver.frames
    image_count, channel_count = layout.counts
    part_size = channels_per_part(solver, frame.physics, channel_count)
    source = ArraySource(
        frame,
        frame_shape,
        part_size,
        y=LabelledArray.of(y, layout, "y"),
        weights=LabelledArray.of(1 if weights is None else weights, layout, "weights"),
        background=LabelledArray.of(frame.background, layout, "background"),
    )
    # As in `Solver.reconstruct`, no two parts of an array are taken to share a camera.
    places = product(range(image_count), range(0, channel_count, part_size))
    series = [[Part((image,), first_channel)] for image, first_channel in places]
    return RestorationPlan.of(solver, [source], series, part_size, memory)


def _delayed_call(function: Callable[..., Any], *arguments: Any) -> Any:
    # Dask tells kinds of work apart by how their keys begin, so the key names the inner function.
    key = f"{function.__name__}-{uuid4().hex}"
    return delayed(partial(_forwarding_notes, function))(*arguments, dask_key_name=key)


def _forwarding_notes(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function. On a cluster's worker, its notes become warnings in the user's process."""
    try:
        get_worker()
    except ValueError:  # This is the user's process, whose log shows the notes.
        return function(*arguments)
    with collected_notes() as notes:
        result = function(*arguments)
    for worker_note in notes:
        warn(str(worker_note))
    return result


def _restore_block(solver: Solver, task: Task, checkpoint: BlockCheckpoint | None) -> np.ndarray:
    """Run the local executor on one task, wherever Dask has put it, and return the kept pixels."""
    [(_, result)] = Workers().run(solver, [(None, task)], checkpoint)
    return np.asarray(result.maps["image"])


def _blended(blocks: Sequence[Block], images: Sequence[Any], colours: int, dtype: Any) -> da.Array:
    """Join the delayed ``images`` of one part's blocks into a ``(C, *space)`` array.

    Each chunk runs from the first kept pixel of a block to that of the next. It therefore holds
    that block, and the fading ends of those that come just before it along any axes.
    """
    spans_by_axis = []
    for axis, length in enumerate(blocks[0].frame_shape):
        starts = sorted({block.kept[axis].start for block in blocks})
        spans_by_axis.append([slice(*ends) for ends in pairwise([*starts, length])])
    block_grid = np.arange(len(blocks)).reshape(list(map(len, spans_by_axis)))

    chunks = np.empty(block_grid.shape, object)
    for place in np.ndindex(block_grid.shape):
        area = tuple(spans[i] for spans, i in zip(spans_by_axis, place, strict=True))
        overlapping = block_grid[*(slice(max(i - 1, 0), i + 1) for i in place)]
        # Each contribution is a node, so that only a block's thin ends wait for its neighbours.
        contributions = [
            delayed(contribution)(as_node(blocks[i]), images[i], as_node(area))
            for i in overlapping.ravel().tolist()
        ]
        shape = colours, *shape_of(area)
        chunks[place] = da.from_delayed(delayed(blend)(shape, dtype, *contributions), shape, dtype)
    return da.block(chunks.tolist())
