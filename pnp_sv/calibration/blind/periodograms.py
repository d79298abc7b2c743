"""Tapered periodograms of the image's gradients in small blocks.

Taking gradients prewhitens a natural scene, whose power falls about as 1/f², and so limits leakage.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.calibration.blind.crops import Crops
from pnp_sv.physics.boundary import Shape
from pnp_sv.sensor.spectra import frequencies

# Frequencies below this many cycles a block are left out, since what lies outside it rules them.
_MIN_CYCLES = 2.5


@dataclass(frozen=True, kw_only=True)
class Periodograms:
    """The power of ``n`` blocks at ``m`` frequencies.

    Attributes:
        frequency: ``(m, axes)``, in cycles a pixel.
        power: ``(n, m)``, summed over the components of the gradient.
        weights: ``(n,)``, each block's effective sample size relative to Gaussian noise. A lone
            edge gives far fewer independent values than a texture does.
    """

    blocks: Crops
    frequency: Tensor
    power: Tensor
    weights: Tensor

    @classmethod
    def from_crops(cls, blocks: Crops, carriers: np.ndarray | None = None) -> Self:
        """Transform the ``blocks``, and leave out frequencies near the ``(k, axes)`` carriers."""
        dimensions = len(blocks.sides)
        axes = tuple(range(-dimensions, 0))
        taper = sine_taper(blocks.sides)
        gradients = blocks.gradients
        gradients = gradients - (gradients * taper**2).sum(axes, keepdim=True)
        power = torch.fft.rfftn(gradients * taper, dim=axes).abs().square().sum(1)

        # The participation ratio of the gradients' energy is 1 / (1 + 2 / d) for d independent
        # Gaussian components, and less if the gradients are sparse.
        energy = gradients.square().sum(1) + 1e-9
        participation = (energy * taper**2).sum(axes) ** 2 / (energy * taper).square().sum(axes)

        frequency = frequencies(blocks.sides).reshape(-1, dimensions)
        usable = np.linalg.norm(frequency * blocks.sides, axis=1) > _MIN_CYCLES
        # A real FFT's first and last columns hold each value twice.
        usable &= (frequency[:, -1] % 0.5 > 0) | (frequency[:, -2] >= 0)
        for carrier in () if carriers is None else carriers:
            distance = np.linalg.norm((frequency - carrier + 0.5) % 1 - 0.5, axis=1)
            usable &= distance > np.linalg.norm(frequency, axis=1) / 2
        return cls(
            blocks=blocks,
            frequency=torch.from_numpy(frequency[usable]).float(),
            power=power.flatten(1)[:, usable] + 1e-9,
            weights=(participation * (1 + 2 / dimensions)).clamp_max(1),
        )

    @property
    def white_noise_power(self) -> Tensor:
        """The ``(m,)`` power of the gradients of white noise with a variance of 1."""
        return 4 * (torch.pi * self.frequency).sin().square().sum(1)

    def subsample(self, count: int) -> Self:
        """At most ``count`` of the blocks, weighted to count for as much as all of them."""
        kept = self.blocks.random_indices(count)
        weights = self.weights[kept] * len(self.blocks) / len(kept)
        return replace(self, blocks=self.blocks[kept], power=self.power[kept], weights=weights)


def sine_taper(sides: Shape) -> Tensor:
    """Half a sine along each axis, of unit norm. Gradients are too white to need a softer taper."""
    tapers = [np.sin(np.pi * (np.arange(n) + 0.5) / n) * (2 / n) ** 0.5 for n in sides]
    return torch.from_numpy(reduce(np.multiply.outer, tapers)).float()
