"""A user's NumPy, Zarr or Dask arrays as a source of blocks, which a Dask graph reads later."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from dask import delayed, is_dask_collection
from dask.graph_manipulation import bind

from pnp_sv.io.lazy import Box, shape_of
from pnp_sv.pipeline.blocks.block import Block, join_pieces
from pnp_sv.pipeline.blocks.inputs import BlockInput, BlockReader, Part, SharedSettings
from pnp_sv.solvers.arrays import Layout
from pnp_sv.solvers.frames import Frame


def as_node(value: Any) -> Any:
    """Put a value into a Dask graph as one node. Dask would otherwise take a dataclass apart."""
    return delayed(value, traverse=False)


@dataclass(frozen=True)
class LabelledArray:
    """An array that broadcasts against y, and that is read one block at a time.

    Attributes:
        axes: A letter for each axis of the ``values``: B for the batch, C for channels, or one of
            ``space``.
        space: The letters of y's spatial axes, ``"HW"`` or ``"DHW"``.
    """

    values: Any
    axes: str
    space: str

    @classmethod
    def of(cls, values: Any, layout: Layout, name: str) -> Self:
        """Accept what `Layout.pack` accepts, without reading it. Errors use the ``name``."""
        if isinstance(values, torch.Tensor):
            # NumPy lacks some of torch's narrow types.
            is_narrow = values.is_floating_point() and values.element_size() < 4
            values = (values.float() if is_narrow else values).detach().cpu().numpy()
        # Any other array stays as it is, since converting one of Zarr or Dask would read it.
        if not (hasattr(values, "dtype") and np.shape(values)):
            values = np.asarray(values)
        if values.dtype.kind not in "biuf":
            raise ValueError(f"got {name} of type {values.dtype}; give real numbers")

        space = "DHW"[-layout.axes :]
        y_axes = f"{space}C" if layout.channels_last else f"BC{space}"[-len(layout.shape) :]
        y_lengths = dict(zip(y_axes, layout.shape, strict=True))
        rank = len(values.shape)
        # Axes match from the last, as in NumPy, but an array of a frame's rank has its axes.
        axes = space if rank == len(space) else y_axes[max(len(y_axes) - rank, 0) :]
        lengths = zip(axes, values.shape, strict=False)
        if rank > len(y_axes) or any(n not in (1, y_lengths[axis]) for axis, n in lengths):
            raise ValueError(f"got {name} of shape {values.shape} for y of shape {layout.shape}")
        return cls(values, axes, space)

    def computed_after(self, node: Any) -> Self:
        """Have a Dask array computed anew after a ``node``, so that it is not held until then."""
        if node is None or not is_dask_collection(self.values):
            return self
        return replace(self, values=bind(self.values, node))

    def read(self, image: int, channels: slice, block: Block, after: Any) -> Any:
        """Return a block's solved pixels as a delayed ``(C, *space)`` array, or a delayed number.

        An array in a file is not read before the node ``after``, if there is one.
        """
        if not self.axes:
            return as_node(_as_floats(self.values))
        return block.gather(partial(self._read_box, image, channels, after), delayed(join_pieces))

    def _read_box(self, image: int, channels: slice, after: Any, box: Box) -> Any:
        spans = {"B": slice(image, image + 1), "C": channels}
        spans.update(zip(self.space, box, strict=True))
        index = tuple(
            spans[axis] if length > 1 else slice(0, 1)
            for axis, length in zip(self.axes, self.values.shape, strict=True)
        )
        if isinstance(self.values, np.memmap):
            # Indexing first makes a view, which takes only the block's pixels to a worker.
            piece = delayed(_deferred_read(self.values[index], ()))(after)
        elif isinstance(self.values, np.ndarray):
            piece = as_node(self.values[index])
        elif is_dask_collection(self.values):
            piece = self.values[index].rechunk(-1).to_delayed(optimize_graph=False).item()
        else:
            piece = delayed(_deferred_read(self.values, index))(after)
        return delayed(_channels_first)(piece, self.axes, self.space, shape_of(box))


@dataclass(frozen=True)
class ArraySource:
    """The `PixelSource` of `reconstruct_blocks`. A part's ``plane`` is its place in the batch."""

    frame: Frame
    frame_shape: tuple[int, ...]
    channels_per_part: int
    y: LabelledArray
    weights: LabelledArray
    background: LabelledArray

    def reader(self, part: Part, shared: SharedSettings) -> BlockReader:
        frame_index = 0  # Arrays are never fused.
        (image,) = part.plane
        channels = slice(part.first_channel, part.first_channel + self.channels_per_part)
        # Pixels that were read before the survey has ended would all wait for it in memory.
        survey = shared if is_dask_collection(shared) else None
        arrays = [array.computed_after(survey) for array in (self.y, self.weights, self.background)]

        def read(block: Block) -> Any:
            y, weights, background = (
                array.read(image, channels, block, survey) for array in arrays
            )
            # The arguments are positional, since Dask copies the graphs of keyword arguments.
            return delayed(BlockInput)(
                frame_index,
                as_node(block),
                part.first_channel,
                y,
                weights,
                background,
                as_node(shared),
            )

        return read


def _deferred_read(values: Any, index: tuple[slice, ...]) -> Any:
    """Return a function that reads ``values[index]``. Its argument only makes Dask wait."""
    return lambda _: values[index]


def _as_floats(values: Any) -> np.ndarray:
    """Convert to the narrowest floats that hold the values, with NaN for masked entries."""
    dtype = np.promote_types(values.dtype, np.float32)
    return np.ma.filled(np.ma.asarray(values, dtype), np.nan)


def _channels_first(piece: Any, axes: str, space: str, shape: tuple[int, ...]) -> np.ndarray:
    """Rearrange one image's piece with these ``axes`` as ``(C, *shape)``, by broadcasting."""
    wanted = f"BC{space}"
    missing = "".join(axis for axis in wanted if axis not in axes)
    expanded = _as_floats(piece).reshape(piece.shape + (1,) * len(missing))
    planes = expanded.transpose([(axes + missing).index(axis) for axis in wanted])[0]
    return np.broadcast_to(planes, (len(planes), *shape))
