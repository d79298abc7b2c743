"""From a problem's solution back to the user's units, with all the light that was measured."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from pnp_sv.solvers.filters import smooth
from pnp_sv.solvers.problem import Problem


@dataclass(frozen=True)
class Measurement:
    """The user's scene is ``zero + problem.scale · (x + gradient + bright)``.

    Attributes:
        gradient: A slope of the background, set aside before solving.
        bright: Outstanding sources, likewise.
        counted: The pixels whose light the scene must account for, if it is light.
        dark: Whether the scene is separate things on dark ground.
        resolution: The FWHM of the spot to restore to, or 0.
    """

    problem: Problem
    zero: float
    gradient: Tensor | float
    bright: Tensor | float
    counted: Tensor | None
    dark: bool
    resolution: float

    def scene(self, x: Tensor) -> np.ndarray:
        model = self.problem.model
        x = self._conserving(x) + self.gradient + self.bright
        if self.resolution:
            x = model.tensor(smooth(model.array(x), self.resolution / 2.355))
        return self.zero + self.problem.scale * model.array(model.crop(x))

    def _conserving(self, x: Tensor) -> Tensor:
        """Priors and weights lose light. Put it back: for each source, then for the whole frame."""
        if self.counted is None:
            return x
        problem, model = self.problem, self.problem.model
        if self.dark and model.psfs is not None:
            width = 1.5 + model.spot_radius  # For an aperture several times as wide as the PSF.
            light = (x + self.bright - problem.lower).clamp_min(0)
            missing, held = (
                smooth(model.array((problem.weights > 0) * part), width)
                for part in (problem.residual(x), model.A(light))
            )
            # Ground that holds little more than the aperture's noise is left alone.
            share = missing * held / (held**2 + (2 * problem.sigma / width) ** 2)
            x = x + light * model.lift(model.tensor(share.clip(-0.5, 1.5)))
            if isinstance(self.bright, Tensor):
                return x
        light = x - problem.lower
        missing_light = (self.counted * problem.residual(x)).sum()
        total = (self.counted * model.A(light)).sum().clamp_min(1e-30)
        return x + light * (missing_light / total).clamp(-0.25, 0.25)
