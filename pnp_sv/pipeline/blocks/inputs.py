"""What goes into the solve of one block, and where its pixels come from."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch

from pnp_sv.io.image import Index
from pnp_sv.io.lazy import Box
from pnp_sv.kernels.compiler import kernels_enabled, torch_only
from pnp_sv.physics.info import operator_info
from pnp_sv.pipeline.blocks.block import Block, relative_to
from pnp_sv.sensor import Assumptions
from pnp_sv.solvers import Solver
from pnp_sv.solvers.frames import Frame
from pnp_sv.solvers.inputs import Inputs, binning_of
from pnp_sv.solvers.measurement import FrameMeasurement
from pnp_sv.solvers.run import torch_modes


class Part(NamedTuple):
    """The channels of one plane or volume that are solved together: one, or the three of RGB.

    Attributes:
        plane: The index of the plane or volume in its stack or batch.
        first_channel: The first of these channels, among those of that plane.
    """

    plane: Index
    first_channel: int


@dataclass(frozen=True)
class SharedSettings:
    """What the blocks of a part have in common, so that no seam shows between them.

    Attributes:
        assumptions: The frame's, with any camera and intensity scale that the survey has found.
        iterations: Where all blocks stop, if the solver `stops_early` and the survey has chosen.
        use_kernels: Whether the compiled kernels were on in the process that made the plan.
    """

    assumptions: Assumptions
    iterations: int | None = None
    use_kernels: bool = field(default_factory=kernels_enabled)

    @contextmanager
    def modes(self) -> Iterator[None]:
        """Enter the modes of torch and of the kernels in which any worker is to compute."""
        with torch_modes(), nullcontext() if self.use_kernels else torch_only():
            yield


@dataclass(frozen=True)
class BlockInput:
    """One frame's pixels in one block, with all that is known of them apart from the operator.

    The operator is large, so it travels with the solver, which a worker receives only once.

    Attributes:
        frame_index: Which of the solver's frames this is. It is 0 unless frames are fused.
        channel: Which of the operator's channels blurred ``y``, if that has only one.
        y: The block's solved pixels as ``(C, *space)``, in linear light.
        weights: A number, or an array whose last axes are those of the block.
        background: The light that is not from the scene, in either form of ``weights``.
    """

    frame_index: int
    block: Block
    channel: int
    y: np.ndarray
    weights: Any
    background: Any
    shared: SharedSettings

    def frame_and_weights(self, solver: Solver) -> tuple[Frame, Any]:
        """Return the block as a frame with its part of the operator, and the pixels' weights."""
        physics = all_channels = solver.frames[self.frame_index].physics
        if operator_info(physics).channels > 1 and len(self.y) == 1:
            # The cache lets all the planes of a channel share one operator, and so its spectra.
            physics = all_channels.cached(
                f"channel {self.channel}",
                torch.empty(0),
                lambda: all_channels.channel(self.channel),
            )
        # The uncut operator decides the binning, so that all blocks are binned alike.
        binning = binning_of(solver, Frame(physics, self.shared.assumptions))
        assumptions = replace(self.shared.assumptions, binning=binning)
        block_physics, modelled = self.block.operator(physics)
        frame = Frame(block_physics, assumptions, self.background, number=self.frame_index + 1)
        return frame, self.weights * modelled

    def measurement(self, solver: Solver) -> FrameMeasurement:
        """Screen the pixels and estimate their noise. Raise `NoDataError` if none is usable."""
        frame, weights = self.frame_and_weights(solver)
        with self.shared.modes():
            measurement = next(Inputs(solver, [frame], [self.y[None]], [weights]).measurements())
        assert isinstance(measurement, FrameMeasurement)
        return measurement

    def cropped(self, box: Box) -> Self:
        """Return a copy of the pixels in a ``box`` of the frame, which must be among these."""

        def crop(values: Any) -> Any:
            if not np.ndim(values):
                return values
            return values[..., *relative_to(box, self.block.solved)].copy()

        return replace(
            self,
            block=Block.without_halo(self.block.frame_shape, box),
            y=crop(self.y),
            weights=crop(self.weights),
            background=crop(self.background),
        )


#: Reads the `BlockInput` of any block of one part. In a Dask graph it returns a delayed one.
BlockReader = Callable[[Block], Any]


class PixelSource(Protocol):
    """All the measurements that were made through one operator: an image's planes, or an array."""

    @property
    def frame(self) -> Frame:
        """The uncut operator, with what is known of the measurements before any survey."""

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The shape of one plane or volume."""

    def reader(self, part: Part, shared: SharedSettings) -> BlockReader:
        """Return the reader of one part. In a Dask graph, ``shared`` may be delayed."""
