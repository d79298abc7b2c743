"""What algorithms yield, and what solvers report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pnp_sv.sensor import PoissonGaussian


class Step(NamedTuple):
    """What an algorithm yields: its estimate, and what it knows of it at no extra cost.

    ``accurate`` says whether its inner solve met its tolerance, and ``settings`` are those that
    it worked out, for the user to read.
    """

    x: Tensor
    converged: bool
    residual: Tensor | None = None
    objective: float | None = None
    accurate: bool = True
    settings: Mapping[str, Any] = MappingProxyType({})


@dataclass(frozen=True)
class Record:
    """One iteration. ``residual`` is the rms of y − A x, in the units of y."""

    part: int
    iteration: int
    residual: float
    objective: float | None
    inner_steps: int
    seconds: float


@dataclass(frozen=True)
class Progress(Record):
    """What a callback receives.

    Attributes:
        fraction: The share of the work that is done.
        estimate: Returns the ``(C, *space)`` image that this iteration would give.
    """

    fraction: float
    step: Step
    estimate: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Result:
    """A restored image, and how it came about.

    Each image of a batch, and each channel that is not part of a colour image, is a part with
    settings of its own. ``settings`` describes the first part, and ``parts`` all of them.

    Attributes:
        residual: y − A x over the standard deviation of the noise, in the layout of y. It is NaN
            where a pixel was left out.
        left_out: Those pixels: masked, missing, clipped or faulty.
        uncertainty: If it was asked for, the standard deviation of each pixel of the image.
        notes: All that the command would print: pixels left out, a misfit, no convergence.
    """

    image: Any
    residual: Any
    left_out: Any
    history: list[Record]
    converged: bool
    parts: list[dict[str, Any]]
    uncertainty: Any = None
    notes: list[str] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, Any]:
        return self.parts[0]

    @property
    def noise(self) -> float | PoissonGaussian:
        return self.settings["noise"]
