"""Views of a mosaic in which the sensor's own flaws show at the scale of its pixels.

A hot pixel or a stripe is blurred in an interpolated colour plane, and in the raw frame it hides
among the steps from one colour to the next.
"""

import numpy as np
from scipy import ndimage

from pnp_sv.base.filters import ramp, spatial_axes
from pnp_sv.physics.model import ForwardModel

# The span of the medians. It is over twice that of one pixel in an interpolated plane.
_SPAN = 9
# A pixel that gets less than this share of a point's peak says little about it.
_TELLING = 0.05


def gray(y: np.ndarray, model: ForwardModel) -> np.ndarray:
    """Of a mosaic's planes, each measured pixel less its local colour. Any other ``y`` as it is."""
    if model.sampling.tile is None:
        return y
    ground = _ground(y)
    return model.sampling.merged(y - ground) + ground.mean(0)


def lines(y: np.ndarray, model: ForwardModel, axis: int) -> np.ndarray:
    """A mosaic's densest colour, with its holes filled only along each line across ``axis``.

    Every line then keeps its own offset. Any other ``y`` is returned as it is.
    """
    if model.sampling.tile is None:
        return y
    densest, span = [model.sampling.tile.sum((1, 2)).argmax()], model.sampling.tile.shape[-1]
    plane, sites = y[densest], 1.0 * model.sampling.sites[densest]
    total, count = (ndimage.uniform_filter1d(a, span, 3 - axis) for a in (plane * sites, sites))
    return np.divide(total, count, out=plane, where=count > 0.5 / span)


def unconfirmed(y: np.ndarray, model: ForwardModel) -> np.ndarray:
    """From 0 to 1, how far each pixel stands out by more than the others of its colour explain.

    A point of one pure colour looks like a hot pixel in `gray`, but it also lights the nearest
    pixels of that colour. Least squares on those predicts its peak; half of it is enough.
    """
    spot = np.exp(-2 * np.square(np.indices((1, 7, 7))[1:] - 3).sum(0) / model.spot_radius**2)
    spot[0, 3, 3] = 0
    excess = (y - _ground(y)) * model.sampling.sites
    weight = ndimage.correlate(1.0 * model.sampling.sites, spot**2, mode="constant") + _TELLING**2
    predicted = ndimage.correlate(excess, spot, mode="constant") / weight
    return 1 - ramp(predicted * excess / (excess**2 + 1e-300), 0.25, 0.5)


def _ground(y: np.ndarray) -> np.ndarray:
    """Medians along each axis in turn, which keep edges and ignore lone pixels and lines."""
    for axis in spatial_axes(y):
        y = ndimage.median_filter(y, _SPAN, axes=axis, mode="mirror")
    return y
