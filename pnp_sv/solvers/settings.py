"""The settings that every solver has."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pnp_sv.base.devices import pick_device
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor import PoissonGaussian
from pnp_sv.sensor.stages import stage_names
from pnp_sv.solvers.checks import number

# Single precision holds no solution under a greater strength.
_LARGEST_STRENGTH = 1e6
# A resolution of this many pixels leaves nothing of any frame.
_COARSEST_RESOLUTION = 1e4


@dataclass(frozen=True, eq=False, kw_only=True)
class Settings:
    """The keyword arguments of every solver. They are fixed once it is built.

    Args:
        noise: A standard deviation in the units of y, or a `PoissonGaussian`. By default it is
            estimated from each image. ``screen`` raises one that the image shows to be too low.
        strength: Regularise as though the noise were this many times larger.
        iterations: How many to run at most. By default the solver decides.
        resolution: The result is the scene through a Gaussian spot of this FWHM in pixels: one
            number, or one for each axis. By default it is what the optics and the noise support.
            0 is as sharp as the prior draws.
        background: Light that is not from the scene, as a number or an image in the units of y.
            It is left out of the result.
        nonnegative: Keep the scene above darkness, where the data allow. By default it is on.
        saturation: Pixels at or above this value are clipped. By default it is detected.
        screen: Look for faulty and clipped pixels, correlated noise, an offset, a misfit and
            points. Without it, the model is the operator with its stated error, and the noise.
        skip: The names of single stages to leave out, from `pnp_sv.sensor.stages.STAGES`.
        textbook: Run the published algorithm and nothing else. The operator is exact, the noise is
            white, ``data_range`` is 0 to 1, and there is no stage, bound or ``resolution`` unless
            you give one. By default it is on for an operator that is not a camera's.
        data_range: The values that a prior sees as 0 and 1. By default they follow the image.
        colour: Whether three channels are RGB, or unrelated images, as a volume's always are.
        device: Where to compute. By default, where y is; ``"auto"`` takes CUDA if there is one.
        dtype: The working precision.
    """

    noise: float | PoissonGaussian | None = None
    strength: float = 1.0
    iterations: int | None = None
    resolution: float | Sequence[float] | None = None
    background: Any = 0.0
    nonnegative: bool | None = None
    saturation: float | None = None
    screen: bool | None = True
    skip: str | Iterable[str] | None = ()
    textbook: bool | None = None
    data_range: tuple[float, float] | None = None
    colour: bool = True
    device: torch.device | str | None = None
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        self._normalise(
            skip=tuple(sorted(stage_names(self.skip or ()))),
            iterations=_checked_iterations(self.iterations),
            strength=number("strength", self.strength, most=_LARGEST_STRENGTH),
            resolution=_checked_resolution(self.resolution),
        )
        if self.data_range is not None:
            number("the span of data_range", self.data_range[1] - self.data_range[0])
        # "auto" is decided where the work is done, which may be another machine.
        if self.device is not None and self.device != "auto":
            self._normalise(device=pick_device(self.device))

    def resolution_per_axis(self, axes: int) -> tuple[float, ...] | None:
        """Return the ``resolution`` along each of so many axes, if it was given."""
        if self.resolution is None:
            return None
        if np.shape(self.resolution) not in ((), (1,), (axes,)):
            raise ValueError(
                f"got resolution={self.resolution} for {axes} axes; give one FWHM, or one for each"
            )
        return tuple(np.broadcast_to(self.resolution, axes).tolist())

    def is_textbook_for(self, model: ForwardModel) -> bool:
        """Whether a measurement through this model gets the published algorithm alone."""
        if self.textbook is None:
            return not model.is_camera
        return self.textbook or not model.preserves_positivity

    def _normalise(self, **settings: Any) -> None:
        """Store the checked form of some settings. This is only for an object being built."""
        for name, value in settings.items():
            object.__setattr__(self, name, value)


def _checked_iterations(iterations: Any) -> int | None:
    if iterations is None:
        return None
    if number("iterations", iterations) % 1:
        raise ValueError(f"got iterations={iterations}; give a whole number")
    return int(iterations)


def _checked_resolution(resolution: Any) -> float | tuple[float, ...] | None:
    if resolution is None:
        return None
    widths = tuple(
        number("resolution", width, zero=True, most=_COARSEST_RESOLUTION)
        for width in np.ravel(resolution).tolist()
    )
    return widths if np.ndim(resolution) else widths[0]
