"""One channel of a microscope: its PSF at a depth, and the box that holds it."""

import math
from dataclasses import dataclass

import numpy as np

from pnp_sv.optics.focusing import Objective
from pnp_sv.optics.radial import gauss_points, over_disc, over_pixels

#: Radial samples in λ/NA. Linear interpolation between them errs by under 0.3% of the peak.
_SAMPLES = 40
#: A PSF ends where its cone has this radius in λ/NA, or where it is this faint beside its peak.
_WIDEST_CONE, _FAINTEST = 20, 1e-3
#: The planes in which the axis has this share of the peak are kept, however wide the cone is.
_CORE = 0.1
#: The share of the kept planes' light that the box holds. A volume's margin costs far more.
_ENERGY_OF_PLANE, _ENERGY_OF_VOLUME = 0.98, 0.95
_MOST_VALUES = 2**25


@dataclass(frozen=True)
class Channel:
    """Wide-field, or confocal with a ``pinhole``: h = h_excitation · (h_emission ∗ pinhole).

    ``voxel`` is ``(z, y, x)``, with z = 0 for a single plane. A ``position`` is how far the focus
    has been driven past the coverslip's far side. Lengths are in micrometres.
    """

    objective: Objective
    voxel: tuple[float, ...]
    wavelength: float
    excitation: float
    pinhole: float | None

    @property
    def shortest(self) -> float:
        """The shortest wavelength that shapes the image."""
        return min(self.wavelength, self.excitation) if self.pinhole else self.wavelength

    @property
    def unit(self) -> float:
        """λ/NA."""
        return self.shortest / self.objective.na

    def psf(self, position: float, shape: tuple[int, ...]) -> np.ndarray:
        """The ``(d, h, w)`` image, of unit sum, of a voxel that is in focus at ``position``."""
        depth, focus = self.source(position)
        corner = np.hypot(*((np.array(shape[1:]) // 2 + 0.5) * self.voxel[1:]))
        profiles = self._slabs(depth, focus, np.arange(shape[0]) - shape[0] // 2, corner)
        period = self.unit / (4 if self.pinhole else 2)
        psf = over_pixels(profiles, self.unit / _SAMPLES, shape[1:], self.voxel[1:], period)
        return psf / psf.sum()

    def reach(self, position: float, most_planes: int) -> tuple[int, float]:
        """How many planes the PSF needs on either side of its centre, and what radius."""
        depth, focus = self.source(position)
        step, planes = self.voxel[0], 0
        if step:
            z, axis = self._axis(depth)
            core = abs(z - focus)[axis > _CORE * axis.max()].max()
            # Nine tenths of the light lie within 0.95 of the aperture.
            cone = _WIDEST_CONE * self.unit / self.objective.slope(0.95)
            planes = max(min(round(cone / step), most_planes), round(core / step))
        # Beyond the rays, diffraction leaves λ / (π² NA r) of the light outside radius r.
        rays = (planes + 0.5) * step * self.objective.slope(0.98)
        offsets = np.arange(-planes, planes + 1)
        radius = min(rays + 12 * self.unit, 1.2 * _WIDEST_CONE * self.unit)
        profiles = self._slabs(depth, focus, offsets, radius)
        bright_planes, bright_rings = np.nonzero(profiles > _FAINTEST * profiles.max())
        planes = abs(offsets[bright_planes]).max()
        rings = profiles[abs(offsets) <= planes].sum(0) * np.arange(profiles.shape[1])
        energy = _ENERGY_OF_VOLUME if step else _ENERGY_OF_PLANE
        held = max(np.searchsorted(rings.cumsum(), energy * rings.sum()), bright_rings.max())
        return int(planes), float(held * self.unit / _SAMPLES)

    def cone(self, planes: int) -> float:
        """The radius that holds nine tenths of the rays, so many planes from the focus."""
        return (planes + 0.5) * self.voxel[0] * self.objective.slope(0.95) + 4 * self.unit

    def source(self, position: float) -> tuple[float, float]:
        """The true depth of the point that is brightest at ``position``, and its focus ``z``.

        Where the indices differ, the focus moves through the sample at another pace than the
        drive. That pace changes little with depth, so a few corrections find the depth.
        """
        surface = self._focus(0.0)
        if position < 1e-3:
            return 0.0, surface
        depth = position * self.objective.sample / self.objective.immersion
        for _ in range(3):
            depth *= np.clip(position / max(self._focus(depth) - surface, 1e-9), 0.5, 2)
        return depth, self._focus(depth)

    def _focus(self, depth: float) -> float:
        """Where the axis is brightest, as an argmax that is smooth between the samples."""
        z, axis = self._axis(depth)
        return float(np.average(z, weights=(axis / axis.max()) ** 48))

    def _axis(self, depth: float) -> tuple[np.ndarray, np.ndarray]:
        """The intensity along the axis, over the stretch in which the rays cross it."""
        period = self.objective.axial_period(self.shortest)
        crossings = [self.objective.crossing(share, depth) for share in (0, 0.5, 0.9)]
        z = np.arange(min(crossings) - 3 * period, max(crossings) + 3 * period, period / 12)
        return z, self._profiles(depth, z, 1)[:, 0]

    def _slabs(self, depth: float, focus: float, planes: np.ndarray, radius: float) -> np.ndarray:
        """Radial profiles, each averaged over where in its voxel's thickness the source lies."""
        period = self.objective.axial_period(self.shortest) / (2 if self.pinhole else 1)
        offsets, weights = gauss_points(self.voxel[0], period)
        z = focus + np.add.outer(planes * self.voxel[0], offsets)
        profiles = self._profiles(depth, z.ravel(), int(radius / self.unit * _SAMPLES) + 2)
        return weights @ profiles.reshape(*z.shape, -1)

    def _profiles(self, depth: float, z: np.ndarray, count: int) -> np.ndarray:
        step = self.unit / _SAMPLES
        hole = 0.61 * (self.pinhole or 0) * self.wavelength / self.objective.na
        radii = step * np.arange(count + (math.ceil(hole / step) + 1 if hole else 0))
        if len(z) * len(radii) > _MOST_VALUES:
            raise ValueError(
                f"a PSF {np.ptp(z):.3g} µm deep and {2 * radii[-1]:.3g} µm wide is too large to "
                "compute; give lengths in micrometres, or a smaller psf_size"
            )
        emitted = self.objective.intensity(self.wavelength, depth, z, radii)
        if not hole:
            return emitted
        excited = self.objective.intensity(self.excitation, depth, z, radii[:count])
        return excited * over_disc(emitted, step, hole, count)
