"""Tell the images of single points from clumps: touching beads, blended stars, dust or galaxies.

A clump is the PSF convolved with several points. So it is never narrower than the PSF, and among
beads of one kind it is also brighter. The thresholds of this module are heuristics.
"""

import numpy as np
from scipy.spatial import KDTree

from pnp_sv.base.filters import spatial_axes
from pnp_sv.calibration.points.measurements import SourceStamps
from pnp_sv.calibration.points.sources import Source, places_of
from pnp_sv.calibration.stamps import energy, gaussian_blur
from pnp_sv.physics.boundary import Shape

# From the frame's centre to a corner, the logarithm of a PSF's radius changes by at most this.
_MAX_LOG_RADIUS_SLOPE = 2.0
# That logarithm is measured with about this error.
_LOG_RADIUS_ERROR = 0.3
# A source is compared with this many of its nearest neighbours.
_NEIGHBOURS = 12
# These ratios lie halfway from one bead to two: in flux, and in the area of a pair that is half a
# FWHM apart.
_CLUMP_FLUX, _CLUMP_AREA = 1.5, 1.1
# A single source may have this many times the typical squared misfit, plus the floor.
_MISFIT_FACTOR, _MISFIT_FLOOR = 6, 1e-3


def likely_clumps(sources: list[Source], shape: Shape) -> np.ndarray:
    """A mask of the sources in a plane that look like clumps, before any field is known.

    These are wider than any smooth field through the narrowest sources could be, or are both wider
    and brighter than their neighbours.
    """
    if len(sources) < 4:
        return np.zeros(len(sources), bool)
    places = places_of(sources)
    log_radii = np.log([source.radius + 1 for source in sources])
    log_fluxes = np.log([source.flux for source in sources])
    distances, others = KDTree(places).query(places, min(len(places), 100))

    # Each other source bounds the radius here. The lowest two bounds may come from flaws.
    bounds = log_radii[others] + _MAX_LOG_RADIUS_SLOPE * distances / np.linalg.norm(shape) * 2
    too_wide = log_radii > np.sort(bounds, 1)[:, 2] + _LOG_RADIUS_ERROR

    # A low quantile stands for the single sources, even if half of the neighbours are clumps.
    neighbours = others[:, :_NEIGHBOURS]
    wider = log_radii - np.quantile(log_radii[neighbours], 0.3, 1) > np.log(_CLUMP_AREA) / 2
    brighter = log_fluxes - np.quantile(log_fluxes[neighbours], 0.3, 1) > np.log(_CLUMP_FLUX)
    return too_wide | (wider & brighter)


def badly_fitted(
    stamps: SourceStamps, expected: np.ndarray, fluxes: np.ndarray, used: np.ndarray
) -> np.ndarray:
    """A mask of the stamps that match their ``expected`` PSFs far worse than ``used`` ones nearby.

    With fewer than eight sources in a plane, or four in a stack, none is rejected.
    """
    places = stamps.places
    axes = places.shape[1]
    if len(places) < (4 if axes == 3 else 8) or used.sum() < 2:
        return np.zeros(len(places), bool)

    # A clump differs in its broad shape, while the fine detail of any source is hard to predict.
    images = gaussian_blur(stamps.images, 1)
    expected = gaussian_blur(expected, 1)
    # All squared errors are relative to this. The blur divides a variance by √(4π) for each axis.
    psf_energy = energy(expected)
    noise = stamps.noise_variance * images[0].size / (4 * np.pi) ** (axes / 2) / psf_energy
    misfit = np.maximum(energy(images - expected) / psf_energy - noise, 0)

    distances, neighbours = KDTree(places[used]).query(places, min(used.sum(), _NEIGHBOURS))
    typical = np.maximum(np.median(misfit[used][neighbours], 1), np.median(misfit[used]))
    # The expected PSF has the averaged noise of the neighbours in it.
    typical += 1 / (1 / noise[used][neighbours]).sum(1)

    # A source with neighbours on only one side has an extrapolated PSF, and so a larger misfit.
    # That error cannot be much larger than the variation of the whole field.
    offsets = places[used][neighbours].mean(1) - places
    one_sidedness = np.linalg.norm(offsets, axis=1) / distances.mean(1)
    variation = np.median((energy(expected - np.median(expected, 0)) / psf_energy)[used])
    extrapolation = np.minimum(120 * typical * one_sidedness**4, 4 * variation)
    allowed = _MISFIT_FACTOR * typical + extrapolation + _MISFIT_FLOOR

    # No allowance is made for a source that is too wide and also has the light of several.
    core_light, area = _core_light_and_area(images)
    _, expected_area = _core_light_and_area(expected)
    core_light *= fluxes
    wider = area > _CLUMP_AREA * expected_area
    brighter = core_light > _CLUMP_FLUX * np.median(core_light[used][neighbours], 1)
    allowed = np.where(wider & brighter, typical + _MISFIT_FLOOR, allowed)
    return misfit > allowed + noise


def _core_light_and_area(stamps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The light above a tenth of each stamp's peak, and its effective area, (Σx)² / Σx²."""
    cores = (stamps - stamps.max(spatial_axes(stamps), keepdims=True) / 10).clip(0)
    light = cores.sum(spatial_axes(cores), float)
    return light, light**2 / energy(cores).clip(1e-30)
