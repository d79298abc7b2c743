"""The power spectra of the gradients in small blocks."""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.calibration.blind.cuts import Cuts
from pnp_sv.physics.boundary import Shape
from pnp_sv.sensor.spectra import frequencies

# Frequencies below this many cycles a block are ruled by what lies outside it.
_LOWEST = 2.5


@dataclass(frozen=True, kw_only=True)
class Blocks:
    """``n`` blocks at ``m`` frequencies.

    Attributes:
        used: Where the frequencies lie in a block's flattened real FFT.
        frequency: ``(m, axes)``, in cycles a pixel.
        power: ``(n, m)``, summed over the directions of the gradient.
        weights: The share of each block that its gradients fill, which is 1 for Gaussian noise.
            One lone edge gives far fewer independent values than a texture does.
    """

    cuts: Cuts
    used: Tensor
    frequency: Tensor
    power: Tensor
    weights: Tensor

    @classmethod
    def of(cls, cuts: Cuts, carriers: np.ndarray | None = None) -> Self:
        """Frequencies near the ``(k, axes)`` ``carriers`` are left out."""
        sides, slopes, taper = cuts.sides, cuts.slopes, window(cuts.sides)
        axes = tuple(range(-len(sides), 0))
        slopes = slopes - (slopes * taper**2).sum(axes, keepdim=True)
        power = torch.fft.rfftn(slopes * taper, dim=axes).abs().square().sum(1)
        energy = slopes.square().sum(1) + 1e-9
        filled = (energy * taper**2).sum(axes) ** 2 / (energy * taper).square().sum(axes)

        frequency = frequencies(sides).reshape(-1, len(sides))
        used = np.linalg.norm(frequency * sides, axis=1) > _LOWEST
        # A real FFT's first and last columns hold each value twice.
        used &= (frequency[:, -1] % 0.5 > 0) | (frequency[:, -2] >= 0)
        for carrier in () if carriers is None else carriers:
            distance = np.linalg.norm((frequency - carrier + 0.5) % 1 - 0.5, axis=1)
            used &= distance > np.linalg.norm(frequency, axis=1) / 2
        return cls(
            cuts=cuts,
            used=torch.from_numpy(np.flatnonzero(used)),
            frequency=torch.from_numpy(frequency[used]).float(),
            power=power.flatten(1)[:, used] + 1e-9,
            weights=(filled * (1 + 2 / len(sides))).clamp_max(1),
        )

    def thinned(self, most: int) -> Self:
        """At most so many, which together count for as much as all."""
        keep = self.cuts.sample(most)
        weights = self.weights[keep] * len(self.cuts) / len(keep)
        return replace(self, cuts=self.cuts.taken(keep), power=self.power[keep], weights=weights)


def window(sides: Shape) -> Tensor:
    """Half a sine along each axis, of unit norm. Gradients are too white to need a softer one."""
    halves = [np.sin(np.pi * (np.arange(n) + 0.5) / n) * (2 / n) ** 0.5 for n in sides]
    return torch.from_numpy(reduce(np.multiply.outer, halves)).float()
