"""One channel of a microscope: its PSF at a depth, and the size of box that the PSF needs."""

import math
from dataclasses import dataclass

import numpy as np

from pnp_sv.optics.focusing import ObjectiveLens
from pnp_sv.optics.radial import averaging_quadrature, convolve_with_disc, mean_over_pixels

# A radial profile has this many samples per λ/NA. Linear interpolation between them then errs by
# under 0.3% of the peak.
_SAMPLES_PER_UNIT = 40
# This limit on planes × radii bounds the memory of one stack of profiles.
_MAX_PROFILE_VALUES = 2**25
# Nine tenths of the rays pass within this fraction of the pupil's radius, since 0.95² = 0.9.
_CONE_PUPIL_RADIUS = 0.95

# The rules for the default box are heuristics that trade lost light against the time of a solve.
# The box ends along Z where the cone of light has this radius, in λ/NA.
_MAX_CONE_RADIUS = 20
# It also ends where the PSF falls below this fraction of its peak.
_FAINT_LEVEL = 1e-3
# It keeps every plane whose axial intensity exceeds this fraction of the peak, whatever the cone.
_CORE_LEVEL = 0.1
# Its width holds this fraction of the kept planes' light. A volume's margin costs far more.
_PLANE_ENERGY = 0.98
_VOLUME_ENERGY = 0.95


@dataclass(frozen=True)
class MicroscopeChannel:
    """A wide-field channel, or a confocal one with h = h_excitation · (h_emission ∗ pinhole).

    ``voxel_size`` is ``(z, y, x)``, with z = 0 for a single plane, and ``pinhole`` is a diameter in
    Airy units. A ``position`` is how far the focus has been driven past the coverslip's far side,
    and a ``depth`` is a true distance into the sample. Lengths are in micrometres.
    """

    objective: ObjectiveLens
    voxel_size: tuple[float, ...]
    wavelength: float
    excitation: float
    pinhole: float | None

    @property
    def shortest_wavelength(self) -> float:
        """The shortest wavelength that shapes the image. Excitation does so only in a confocal."""
        return min(self.wavelength, self.excitation) if self.pinhole else self.wavelength

    @property
    def diffraction_unit(self) -> float:
        """λ/NA, the scale of the PSF's lateral detail."""
        return self.shortest_wavelength / self.objective.na

    def psf(self, position: float, shape: tuple[int, ...]) -> np.ndarray:
        """The ``(d, h, w)`` image, of unit sum, of a voxel that is in focus at ``position``."""
        depth, focus = self._depth_and_focus(position)
        planes = np.arange(shape[0]) - shape[0] // 2
        half_sides = (np.array(shape[1:]) // 2 + 0.5) * self.voxel_size[1:]
        profiles = self._plane_profiles(depth, focus, planes, radius=np.hypot(*half_sides))
        # The cutoff frequency is 2 NA/λ, and twice that for a confocal's product of two PSFs.
        period = self.diffraction_unit / (4 if self.pinhole else 2)
        psf = mean_over_pixels(profiles, self._radial_step, shape[1:], self.voxel_size[1:], period)
        return psf / psf.sum()

    def extent(self, position: float, max_planes: int) -> tuple[int, float]:
        """How many planes the PSF needs on either side of its centre, and what radius in µm."""
        depth, focus = self._depth_and_focus(position)
        z_step, unit = self.voxel_size[0], self.diffraction_unit
        half_planes = 0
        if z_step:
            z, intensity = self._axial_profile(depth)
            core_length = abs(z - focus)[intensity > _CORE_LEVEL * intensity.max()].max()
            cone_length = _MAX_CONE_RADIUS * unit / self.objective.ray_slope(_CONE_PUPIL_RADIUS)
            half_planes = min(round(cone_length / z_step), max_planes)
            half_planes = max(half_planes, round(core_length / z_step))

        # Beyond the rays, diffraction leaves λ / (π² NA r) of the light outside radius r, so a
        # further 12 λ/NA leave under 1%.
        ray_radius = (half_planes + 0.5) * z_step * self.objective.ray_slope(0.98)
        radius = min(ray_radius + 12 * unit, 1.2 * _MAX_CONE_RADIUS * unit)
        planes = np.arange(-half_planes, half_planes + 1)
        profiles = self._plane_profiles(depth, focus, planes, radius)

        bright_planes, bright_rings = np.nonzero(profiles > _FAINT_LEVEL * profiles.max())
        half_planes = abs(planes[bright_planes]).max()
        ring_energy = profiles[abs(planes) <= half_planes].sum(0) * np.arange(profiles.shape[1])
        fraction = _VOLUME_ENERGY if z_step else _PLANE_ENERGY
        enclosing_ring = np.searchsorted(ring_energy.cumsum(), fraction * ring_energy.sum())
        last_ring = max(enclosing_ring, bright_rings.max())
        return int(half_planes), float(last_ring * unit / _SAMPLES_PER_UNIT)

    def cone_radius(self, planes: int) -> float:
        """The radius of nine tenths of the rays so many planes from focus, plus a few fringes."""
        slope = self.objective.ray_slope(_CONE_PUPIL_RADIUS)
        return (planes + 0.5) * self.voxel_size[0] * slope + 4 * self.diffraction_unit

    @property
    def _radial_step(self) -> float:
        return self.diffraction_unit / _SAMPLES_PER_UNIT

    def _depth_and_focus(self, position: float) -> tuple[float, float]:
        """The true depth of the point that is brightest at ``position``, and its best focus ``z``.

        Where the indices differ, the focus moves through the sample at another rate than the
        drive. That rate changes little with depth, so three fixed-point steps find the depth.
        """
        surface = self._best_focus(0.0)
        if position < 1e-3:
            return 0.0, surface
        depth = position * self.objective.sample / self.objective.immersion
        for _ in range(3):
            travel = max(self._best_focus(depth) - surface, 1e-9)
            depth *= np.clip(position / travel, 0.5, 2)
        return depth, self._best_focus(depth)

    def _best_focus(self, depth: float) -> float:
        """The ``z`` at which a point at ``depth`` is brightest on the axis."""
        z, intensity = self._axial_profile(depth)
        # A high power gives a soft argmax, which moves smoothly between the samples.
        return float(np.average(z, weights=(intensity / intensity.max()) ** 48))

    def _axial_profile(self, depth: float) -> tuple[np.ndarray, np.ndarray]:
        """Values of ``z`` that span the foci of all rays, and the axial intensity at each."""
        period = self.objective.axial_period(self.shortest_wavelength)
        foci = [self.objective.ray_focus(pupil_radius, depth) for pupil_radius in (0, 0.5, 0.9)]
        z = np.arange(min(foci) - 3 * period, max(foci) + 3 * period, period / 12)
        return z, self._radial_profiles(depth, z, 1)[:, 0]

    def _plane_profiles(
        self, depth: float, focus: float, planes: np.ndarray, radius: float
    ) -> np.ndarray:
        """``(planes, radii)`` profiles, averaged over where in a voxel's depth the source lies."""
        z_step = self.voxel_size[0]
        period = self.objective.axial_period(self.shortest_wavelength) / (2 if self.pinhole else 1)
        offsets, weights = averaging_quadrature(z_step, period)
        z = focus + np.add.outer(planes * z_step, offsets)
        count = int(radius / self.diffraction_unit * _SAMPLES_PER_UNIT) + 2
        profiles = self._radial_profiles(depth, z.ravel(), count)
        return weights @ profiles.reshape(*z.shape, -1)

    def _radial_profiles(self, depth: float, z: np.ndarray, count: int) -> np.ndarray:
        """The ``(z, count)`` image of a point at ``depth``, at the first ``count`` radii."""
        step = self._radial_step
        # An Airy unit is a diameter of 1.22 λ/NA.
        pinhole_radius = 0.61 * (self.pinhole or 0) * self.wavelength / self.objective.na
        margin = math.ceil(pinhole_radius / step) + 1 if self.pinhole else 0
        radii = step * np.arange(count + margin)
        if len(z) * len(radii) > _MAX_PROFILE_VALUES:
            raise ValueError(
                f"a PSF {np.ptp(z):.3g} µm deep and {2 * radii[-1]:.3g} µm wide is too large to "
                "compute; give lengths in micrometres, or a smaller psf_size"
            )
        emission = self.objective.intensity(self.wavelength, depth, z, radii)
        if not self.pinhole:
            return emission
        excitation = self.objective.intensity(self.excitation, depth, z, radii[:count])
        return excitation * convolve_with_disc(emission, step, pinhole_radius, count)
