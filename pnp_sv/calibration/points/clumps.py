"""Which sources are the image of one point.

Anything else (touching beads, a blend of stars, dust, a galaxy) is the PSF spread over several
points. So it is never narrower than the PSF, and among beads of one kind it is also brighter.
"""

import numpy as np
from scipy.spatial import KDTree

from pnp_sv.base.filters import spatial_axes
from pnp_sv.calibration.points.measurements import Stamps
from pnp_sv.calibration.points.sources import Source
from pnp_sv.calibration.stamps import energy, gaussian_blur
from pnp_sv.physics.boundary import Shape

# The logarithm of a PSF's reach changes by at most about this from the frame's centre to a corner,
# and is measured to about this.
_STEEPEST, _SCATTER = 2.0, 0.3
_NEIGHBOURS = 12
# Halfway from one bead to two: in light, and in the area of two that are half a FWHM apart.
_BRIGHTER, _WIDER = 1.5, 1.1


def suspect(sources: list[Source], shape: Shape) -> np.ndarray:
    """Sources that should not shape the first field, which would then explain them.

    They are wider than any smooth field through the narrowest could be, or are both wider and
    brighter than those around them.
    """
    if len(sources) < 4:
        return np.zeros(len(sources), bool)
    places = np.array([source.place for source in sources])
    sizes, fluxes = np.log([(source.reach + 1, source.flux) for source in sources]).T
    distances, near = KDTree(places).query(places, min(len(places), 100))
    bounds = sizes[near] + _STEEPEST * distances / np.linalg.norm(shape) * 2
    # The third lowest bound, since one or two may come from flaws.
    wide = sizes > np.sort(bounds, 1)[:, 2] + _SCATTER
    wider, brighter = (a - np.quantile(a[near[:, :_NEIGHBOURS]], 0.3, 1) for a in (sizes, fluxes))
    return wide | (wider > np.log(_WIDER) / 2) & (brighter > np.log(_BRIGHTER))


def misfitting(
    stamps: Stamps, expected: np.ndarray, flux: np.ndarray, used: np.ndarray
) -> np.ndarray:
    """Sources that fit what is ``expected`` of them far worse than the ``used`` ones nearby do."""
    places, axes = stamps.places, stamps.places.shape[1]
    if len(places) < (4 if axes == 3 else 8) or used.sum() < 2:
        return np.zeros(len(places), bool)
    # Smoothed, since a clump differs in its broad shape, and the fine detail is hard to predict.
    images, expected = gaussian_blur(stamps.images, 1), gaussian_blur(expected, 1)
    size = energy(expected)
    noise = stamps.variance * images[0].size / (4 * np.pi) ** (axes / 2) / size
    misfit = np.maximum(energy(images - expected) / size - noise, 0)
    distances, near = KDTree(places[used]).query(places, min(used.sum(), _NEIGHBOURS))
    usual = np.maximum(np.median(misfit[used][near], 1), np.median(misfit[used]))
    usual += 1 / (1 / noise[used][near]).sum(1)  # What is expected has their noise in it.

    # With neighbours on one side only, a source is predicted less well through no fault of its own.
    # That error is not much more than the field changes.
    exposed = np.linalg.norm(places[used][near].mean(1) - places, axis=1) / distances.mean(1)
    change = np.median((energy(expected - np.median(expected, 0)) / size)[used])
    allowed = 6 * usual + np.minimum(120 * usual * exposed**4, 4 * change) + 1e-3

    # No such doubt is due to a source that is wider than expected and has the light of several.
    (light, area), (_, due) = _core(images), _core(expected)
    light *= flux
    several = (area > _WIDER * due) & (light > _BRIGHTER * np.median(light[used][near], 1))
    allowed = np.where(several, usual + 1e-3, allowed)
    return misfit > allowed + noise


def _core(stamps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The light above a tenth of each stamp's peak, and the area over which it is spread."""
    above = (stamps - stamps.max(spatial_axes(stamps), keepdims=True) / 10).clip(0)
    light = above.sum(spatial_axes(above), float)
    return light, light**2 / energy(above).clip(1e-30)
