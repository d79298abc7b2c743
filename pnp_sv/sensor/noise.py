"""The noise of a sensor, and the simulation of a measurement."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.physics.operator import BlurOperator

_MAX_TERM = 1e150  # The square of a larger term could overflow double precision.


@dataclass(frozen=True)
class PoissonGaussian:
    """A sensor: y = gain · Poisson(photons) + offset + Normal(0, read_noise²), in units of y."""

    gain: float = 1.0
    read_noise: float = 0.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        terms = self.gain, self.read_noise, self.offset
        in_range = all(abs(term) <= _MAX_TERM for term in terms)
        if not in_range or self.gain < 0 or self.read_noise < 0:
            raise ValueError(
                f"got {self}; all must be finite and within {_MAX_TERM:g}, and gain and read_noise "
                "not negative"
            )

    def variance(self, mean: np.ndarray) -> np.ndarray:
        """The variance of pixels whose expected value is ``mean``."""
        return self.gain * np.maximum(mean - self.offset, 0) + self.read_noise**2

    def scaled(self, factor: float) -> Self:
        """The noise whose variance is ``factor`` times as large at every level."""
        return replace(self, gain=factor * self.gain, read_noise=factor**0.5 * self.read_noise)

    def sample(self, light: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw a noisy measurement of ``light``, which is in units of y and without the offset."""
        dtype = np.result_type(light, np.float32)
        if self.gain:
            light = self.gain * rng.poisson(np.maximum(light, 0) / self.gain)
        read_noise = self.read_noise * rng.standard_normal(np.shape(light), dtype)
        return (light + self.offset + read_noise).astype(dtype)


@torch.no_grad()
def noiseless_frames(physics: BlurOperator, scenes: Tensor) -> tuple[Tensor, Tensor]:
    """The sharp frames of ``(B, C, *space)`` ``scenes``, and their blurred light on the sensor.

    A scene either includes the margin, or is the frame alone and continues as the boundary says.
    """
    if scenes.shape[2:] == physics.shape:
        return scenes, physics.A(scenes)
    return physics.margin.crop(scenes), physics.observe(scenes)


def simulate(
    physics: BlurOperator, scenes: Tensor, noise: PoissonGaussian, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """The sharp frames of ``scenes``, as `noiseless_frames` takes them, and noisy measurements."""
    sharp, light = noiseless_frames(physics, scenes)
    channel_offsets = light.new_tensor(physics.offset).view(-1, *[1] * len(physics.shape))
    light = light + channel_offsets
    measurement = noise.sample(light.cpu().numpy(), rng)
    return sharp, torch.from_numpy(measurement).to(light)
