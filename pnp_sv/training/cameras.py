"""Random sensors for training: their noise, and the pixels that they lack.

The probabilities and the ranges are heuristics, meant to cover real measurements.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Self

import torch
from torch import Tensor

from pnp_sv.training.demosaicing import simulate_demosaicing
from pnp_sv.training.draws import Draws
from pnp_sv.training.periodic import PeriodicGrid

# The brightest part of an image has at least five photons.
_LARGEST_GAIN = 0.2


@dataclass(frozen=True, kw_only=True)
class RandomCamera:
    """A batch of sensors. Their variance is ``gain`` times the light, plus ``read_variance``.

    That variance is the noise's power at the peak of its spectrum.

    Attributes:
        decays: Along each axis, the decay a of the spectrum's factor exp(−a · sin²(π f)).
        chroma: The power of the noise in the colours' differences, relative to that in their sum.
        untidy: Whether the sensor may also quantise, flicker and demosaic.
    """

    gain: Tensor
    read_variance: Tensor
    decays: list[Tensor]
    chroma: Tensor
    untidy: Tensor

    @classmethod
    def draw(
        cls, draws: Draws, light: Tensor, noise: Tensor, counts_photons: Tensor, untidy: Tensor
    ) -> Self:
        """Draw sensors that would record this ``light`` with about this rms ``noise``."""
        mean_light = light.mean(tuple(range(1, light.ndim)), keepdim=True).clamp_min(1e-4)
        photon_share = counts_photons * (1 - draws.uniform() ** 4).clamp_max(0.999)
        correlated = untidy & draws.chance(0.5)
        decay = correlated * draws.log_uniform(0.1, 3)
        # Scanning and readout correlate the noise along one axis more than along the other.
        decays = [decay * draws.chance(0.75) * draws.log_uniform(0.5, 2) for _ in range(2)]
        shared = untidy & draws.chance(0.2 * (light.shape[1] > 1))
        return cls(
            gain=(noise**2 * photon_share / mean_light).clamp(1e-14, _LARGEST_GAIN),
            read_variance=noise**2 * (1 - photon_share),
            decays=decays,
            chroma=1 - shared * draws.uniform(0, 0.95),
            untidy=untidy,
        )

    def variance(self, light: Tensor) -> Tensor:
        return (self.gain * light + self.read_variance).clamp_min(0.1 * self.gain**2)

    def spectrum(self, grid: PeriodicGrid) -> Tensor:
        """The noise's power at each frequency, relative to its peak."""
        lateral = zip(self.decays, grid.frequencies[-2:], strict=True)
        return reduce(torch.mul, [torch.exp(-a * torch.sin(math.pi * f) ** 2) for a, f in lateral])

    def correlated(
        self, noise: Tensor, grid: PeriodicGrid, spectrum: Tensor, power: float
    ) -> Tensor:
        """Multiply by the noise's correlation matrix, raised to this ``power``."""
        if noise.shape[1] > 1:
            noise = noise.mean(1, keepdim=True).lerp(noise, self.chroma**power)
        return grid.filter(noise, spectrum**power)

    def record(self, draws: Draws, grid: PeriodicGrid, light: Tensor) -> Tensor:
        """Return the measurement of this ``light``."""
        read_noise = draws.for_each(light.shape[1]).normal(self.read_variance.sqrt(), grid.shape)
        noise = self.gain * draws.photon_noise(light / self.gain) + read_noise
        y = light + self.correlated(noise, grid, self.spectrum(grid), 0.5)

        # A scanning beam flickers, which streaks the lines. No solver is told of it.
        along_lines = torch.exp(-((grid.frequencies[-1] * draws.log_uniform(10, 300)) ** 2))
        streaks = grid.filter(draws.normal(sides=grid.shape), along_lines)
        streaks = streaks / streaks.std(grid.axes, keepdim=True)
        streaks = torch.where(draws.chance(0.3), streaks.mT, streaks)
        flicker = (self.untidy & draws.chance(0.15)) * draws.uniform(0, 0.3)
        y = y + flicker * streaks * self.variance(light.clamp_min(0)).sqrt()

        step = self.variance(light.mean(grid.axes, keepdim=True)).sqrt() * draws.uniform(0.3, 1.5)
        return torch.where(self.untidy & draws.chance(0.15), (y / step).round() * step, y)

    def demosaiced(self, draws: Draws, y: Tensor) -> Tensor:
        """Many colour images come from a mosaic, which the camera has interpolated."""
        coupling = draws.chance(0.65).to(y)
        edge_sensitivity = -5 * draws.uniform(1e-3, 1).log()
        interpolated = simulate_demosaicing(y, coupling * edge_sensitivity, coupling)
        return torch.where(self.untidy & draws.chance(0.2), interpolated, y)


def random_mask(draws: Draws, grid: PeriodicGrid) -> tuple[Tensor, Tensor]:
    """Return the pixels that are measured, and whether they form a lattice.

    Some images lack scattered pixels, some have holes, and some are decimated by 2, 3 or 4.
    """
    scattered, holed, decimated, _ = draws.one_of([0.05, 0.05, 0.06, None])
    missing = scattered & (draws.uniform(sides=grid.shape) < draws.log_uniform(0.005, 0.85))
    blobs = grid.random_field(draws, draws.log_uniform(0.7, 6))
    missing = missing | (holed & (blobs > draws.uniform(1, 2.8)))
    factor = (2 + 2.5 * draws.uniform() ** 2).floor()
    rows, columns = (offsets % len(offsets) % factor > 0 for offsets in grid.offsets[-2:])
    return ~(missing | (decimated & (rows | columns))), decimated
