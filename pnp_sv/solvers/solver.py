"""The base class of every solver: settings, frames, and the calls that a user makes."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch

from pnp_sv.physics.linear import AnyOperator
from pnp_sv.sensor import Assumptions
from pnp_sv.solvers.frames import Frame, frames_from, per_frame
from pnp_sv.solvers.inputs import Inputs
from pnp_sv.solvers.problems.image import ImageProblem
from pnp_sv.solvers.results import Progress, Result, Step
from pnp_sv.solvers.run import restore
from pnp_sv.solvers.settings import Settings


@dataclass(frozen=True, eq=False)
class Solver(Settings, ABC):
    """Restores measurements made through ``physics``. A subclass writes `iterate`.

    The keyword arguments are those of `Settings`.

    Args:
        physics: One of our operators, or any of deepinv's linear ones. For several frames of one
            scene, a list of ours. y is then a list too, and ``noise``, ``background``,
            ``saturation`` and ``weights`` may be. The attributes keep those of the first frame.
    """

    #: Whether stopping early is what regularises it. Planes and blocks must then stop together.
    stops_early: ClassVar[bool] = False
    #: Whether it can restore one block of a frame without the rest.
    works_in_blocks: ClassVar[bool] = True
    #: Whether it can restore several frames together.
    fuses: ClassVar[bool] = True
    #: The stages that do not suit it.
    skips: ClassVar[frozenset[str]] = frozenset()

    physics: AnyOperator
    frames: tuple[Frame, ...] = field(init=False, repr=False)
    #: Whether ``physics`` was a list, so that y and the weights may be lists too.
    takes_lists: bool = field(init=False, repr=False)

    @abstractmethod
    def iterate(self, problem: ImageProblem) -> Iterator[Step]:
        """Yield ever better estimates. The loop ends at convergence or at the `budget`."""

    def budget(self, problem: ImageProblem) -> int:
        """Return the most iterations to run, if the user has not set them."""
        return 100

    def takes_batches(self, problem: ImageProblem) -> bool:
        """Whether `iterate` can take a `BatchProblem` of several like this one."""
        return False

    def reconstruct(self, y: Any, *, weights: Any = None) -> Any:
        """Return the restored image: floats of the same kind, layout and units as ``y``."""
        return self.solve(y, weights=weights).image

    def uncertainty(self, y: Any, *, weights: Any = None) -> Any:
        """Return a standard deviation for each pixel of `reconstruct`'s image, in its units.

        It covers the noise, and the detail that the blur and the prior have lost. It takes about
        five solves. For the image too, use ``solve(y, uncertainty=True)``.
        """
        with torch.no_grad():
            return self.solve(y, weights=weights, uncertainty=True).uncertainty

    def solve(
        self,
        y: Any,
        *,
        weights: Any = None,
        callback: Callable[[Progress], object] | None = None,
        uncertainty: bool = False,
    ) -> Result:
        """Restore ``y``, and report how it went.

        ``weights`` is a mask, or each pixel's trust: its noise variance is divided by its weight
        over the median one, and 0 leaves it out. ``callback`` is called after each iteration, also
        of the further solves that ``uncertainty`` takes.

        If y is a tensor, the image carries the gradients of y, the operator and the prior.
        """
        return restore(self, self.inputs(y, weights), callback, uncertainty)

    def inputs(self, y: Any, weights: Any = None) -> Inputs:
        """Pair the arguments of `solve` with the frames."""
        count = len(self.frames)
        is_list = isinstance(y, list | tuple)
        ys = y if self.takes_lists and is_list else [y]
        if len(ys) != count:
            got = f"a list of {len(y)}" if is_list else f"one {type(y).__name__}"
            raise ValueError(f"got {got} as y for {count} operators; give a list of {count} frames")
        all_weights = per_frame(weights, count, "weights") if self.takes_lists else [weights]
        return Inputs(self, self.frames, ys, all_weights)

    def for_frames(self, frames: Sequence[Frame], iterations: int | None = None) -> Self:
        """Return a copy for other frames, which shares any weights that are loaded.

        ``iterations``, if it is given, takes the place of the solver's own.
        """
        other = copy.copy(self)
        other._normalise(
            frames=tuple(frames),
            takes_lists=len(frames) > 1,
            physics=frames[0].physics,
            background=frames[0].background,
            iterations=iterations or self.iterations,
        )
        return other

    def through(self, physics: AnyOperator) -> Self:
        """Return a copy whose first frame has another operator."""
        first, *others = self.frames
        other = self.for_frames([replace(first, physics=physics), *others])
        other._normalise(takes_lists=self.takes_lists)
        return other

    def portable(self, channels: int) -> Self:
        """Return a copy to send to a worker, for images of so many channels.

        Any weights are read in. The frames keep only their operators, as each task brings the rest.
        """
        return self.for_frames([Frame(frame.physics, Assumptions()) for frame in self.frames])

    def identity(self) -> dict[str, Any]:
        """Return all that decides the results of a `portable` solver, apart from its frames."""
        of_frames = "frames", "takes_lists", "physics", "background"
        public = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {name: value for name, value in public.items() if name not in of_frames}

    def describe(self) -> dict[str, Any]:
        """Return what a result's settings should say of the solver itself."""
        return {}

    def __post_init__(self) -> None:
        super().__post_init__()
        frames = frames_from(self.physics, self, self.skips)
        if len(frames) > 1 and not self.fuses:
            raise ValueError(f"{type(self).__name__} restores one frame; for several, use DPIR")
        self._normalise(frames=frames, takes_lists=isinstance(self.physics, list | tuple))
        if self.takes_lists:
            for name in "physics", "noise", "saturation", "background":
                self._normalise(**{name: per_frame(getattr(self, name), len(frames), name)[0]})
