"""Reference problems: an operator, a noise level and the way a measurement is made."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pnp_sv.optics import SeidelLens
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.physics.export import returns_linear_physics
from pnp_sv.sensor import PoissonGaussian, simulate


@dataclass(frozen=True)
class ReferenceProblem:
    """An operator with a level of noise.

    Attributes:
        physics: The true operator.
        noise: The standard deviation of Gaussian noise, for scenes whose peak is 1.
        photons: The number of photons at a value of 1, or 0 for no photon noise.
    """

    physics: BlurOperator
    noise: float
    photons: float = 0.0

    @property
    def scene_shape(self) -> tuple[int, ...]:
        """The size of the sharp images that `measure` takes."""
        return self.physics.sharp_shape

    def measure(
        self, scene: Any, *, seed: int = 0, noise: float | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The sharp frame and the noisy measurement of a scene with or without a channel axis."""
        scene = np.asarray(scene, np.float32)
        axes = len(self.scene_shape)
        if scene.shape[-axes:] != self.scene_shape:
            raise ValueError(f"got a scene of shape {scene.shape}; give {self.scene_shape}")
        batch = torch.tensor(scene).view(1, -1, *self.scene_shape)
        gain = 1 / self.photons if self.photons else 0
        sensor = PoissonGaussian(gain, self.noise if noise is None else noise)
        sharp, y = simulate(self.physics, batch, sensor, np.random.default_rng(seed))
        shape = *scene.shape[:-axes], *self.physics.shape
        return sharp.numpy().reshape(shape), y.numpy().reshape(shape)


def _quarter_f5(scale: float = 1) -> ReferenceProblem:
    """A mild lens on a 512² scene, of which the sensor sees the central 472²."""
    lens = SeidelLens.zemax_f5().scaled(0.25 * scale)
    uncropped = ShiftVaryingBlur.from_lens(lens, (512, 512), psf_size=41)
    return ReferenceProblem(uncropped.cropped((20, 20), (472, 472)), noise=0.01)


def _thesis_f5(scale: float = 1) -> ReferenceProblem:
    """The simulation of the ShiVaNet thesis: severe blur and almost no noise."""
    lens = SeidelLens.zemax_f5(sampling="thesis").scaled(scale)
    physics = ShiftVaryingBlur.from_lens(lens, (256, 256), psf_size=129, boundary="zero")
    return ReferenceProblem(physics, noise=1e-4)


#: Each function takes a ``scale`` for its lens's aberrations.
PROBLEMS: dict[str, Callable[..., ReferenceProblem]] = {
    "quarter-f5": _quarter_f5,
    "thesis-f5": _thesis_f5,
}


@returns_linear_physics
def problem(name: str) -> ReferenceProblem:
    """Build a reference problem by name."""
    if name not in PROBLEMS:
        raise ValueError(f"got the problem {name!r}; use one of {', '.join(PROBLEMS)}")
    return PROBLEMS[name]()
