"""Random draws that the simulators of training data share."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

Option = TypeVar("Option")

# Above this mean, a count of photons is drawn from a normal distribution.
_MANY_PHOTONS = 1000


def log_uniform(rng: Generator, low: float, high: float) -> float:
    """A random number between ``low`` and ``high`` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def choose(rng: Generator, probabilities: Mapping[Option, float]) -> Option:
    """One of the keys, each drawn with the probability that it maps to."""
    return list(probabilities)[rng.choice(len(probabilities), p=list(probabilities.values()))]


class Draws:
    """Random numbers on a device, one for each of so many images, shaped to broadcast against them.

    Any parameter of a distribution may itself be such a tensor.
    """

    def __init__(self, rng: Generator, count: int, axes: int, device: torch.device) -> None:
        self.count, self.device = count, device
        self.shape = count, 1, *(1,) * axes
        self._generator = torch.Generator(device).manual_seed(int(rng.integers(2**63)))

    def for_each(self, channels: int) -> Self:
        """Draws of one number for each of so many channels of each image."""
        other = copy.copy(self)
        other.shape = self.count, channels, *self.shape[2:]
        return other

    def uniform(self, low: Any = 0.0, high: Any = 1.0, sides: Sequence[int] = ()) -> Tensor:
        """With ``sides``, there is a number for each pixel."""
        unit = torch.rand(self._shape(sides), generator=self._generator, device=self.device)
        return low + (high - low) * unit

    def normal(self, deviation: Any = 1.0, sides: Sequence[int] = ()) -> Tensor:
        unit = torch.randn(self._shape(sides), generator=self._generator, device=self.device)
        return deviation * unit

    def log_uniform(self, low: float, high: float) -> Tensor:
        return self.uniform(math.log(low), math.log(high)).exp()

    def chance(self, probability: Any) -> Tensor:
        """True with this probability."""
        return self.uniform() < probability

    def one_of(self, probabilities: Sequence[Any]) -> list[Tensor]:
        """A mask for each outcome, exactly one of which is true. The last gets what is left."""
        coin, masks = self.uniform(), []
        for probability in probabilities[:-1]:
            masks.append((coin >= 0) & (coin < probability))
            coin = coin - probability
        return [*masks, coin >= 0]

    def photon_noise(self, mean: Tensor) -> Tensor:
        """Poisson counts of this ``mean``, less the mean."""
        few = mean.clamp(0, _MANY_PHOTONS)
        many = self.for_each(mean.shape[1]).normal(mean.clamp_min(0).sqrt(), mean.shape[2:])
        return torch.where(mean < _MANY_PHOTONS, torch.poisson(few, self._generator) - few, many)

    def _shape(self, sides: Sequence[int]) -> tuple[int, ...]:
        return (*self.shape[:2], *sides) if sides else self.shape
