"""The standard deviations that a file states for its pixels, as a noise model and weights.

The constants of this module are heuristics.
"""

from dataclasses import replace

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.image import Index
from pnp_sv.io.lazy import Box
from pnp_sv.pipeline.estimation import evenly_spaced
from pnp_sv.pipeline.masks import PixelMap
from pnp_sv.sensor import PoissonGaussian
from pnp_sv.solvers.frames import Frame

# The noise is fitted to about so many pixels from each of at most so many planes.
_PIXELS_PER_PLANE = 2**16
_FITTED_PLANES = 8
# The gain comes from the neighbours whose step in brightness is above this quantile.
_STEEP_QUANTILE = 0.99
# The variance of the read noise is at least half of this quantile of the stated variances.
_QUIET_QUANTILE = 0.01


def with_stated_errors(image: Image, frame: Frame, weights: PixelMap) -> tuple[Frame, PixelMap]:
    """Return the frame and the weights under which each pixel has the variance that is stated.

    Errors are often worked out from each pixel's counts, and weights from those would favour the
    pixels that happen to be low. The part that follows the brightness is therefore fitted as photon
    noise, and the weights hold only the rest. If the user gave a noise, that sets the level.
    """
    if image.uncertainty is None:
        return frame, weights
    errors = image.as_stack(image.uncertainty)
    colours = slice(image.colours)
    planes = evenly_spaced(list(image.indices()), _FITTED_PLANES)
    grid = _sparse_grid(image.shape)
    values = np.array([image.stack[*plane, colours, *grid] for plane in planes], float)
    sigmas = np.array([errors[*plane, colours, *grid] for plane in planes], float)
    usable = np.isfinite(values) & np.isfinite(sigmas) & (sigmas > 0)
    if not usable.any():  # Some programs write an extension that they never fill.
        return frame, weights
    noise = _fit_noise(values[usable], sigmas[usable] ** 2, _fit_gain(values, sigmas**2, usable))

    def weights_with_errors(plane: Index, box: Box) -> np.ndarray:
        stated = np.square(errors[*plane, colours, *box], dtype=float)
        modelled = noise.variance(np.nan_to_num(image.light(plane, box).astype(float)))
        # An error of 0, as for a count of 0, says nothing. NaN or infinity leaves the pixel out.
        ratio = np.divide(modelled, stated, out=np.ones(stated.shape), where=stated != 0)
        return weights(plane, box) * np.nan_to_num(ratio, posinf=0)

    if frame.assumptions.noise is None:
        # A pixel with the user's typical weight is to have exactly the stated variance.
        given = np.concatenate([np.ravel(weights(plane, grid)) for plane in planes])
        reference_weight = float(np.median(given[given > 0])) if given.any() else 1.0
        assumptions = replace(frame.assumptions, noise=noise, reference_weight=reference_weight)
        frame = replace(frame, assumptions=assumptions)
    return frame, weights_with_errors


def _sparse_grid(shape: tuple[int, ...]) -> Box:
    """Return strided slices that pick about `_PIXELS_PER_PLANE` pixels of a plane or volume."""
    step = max(round((np.prod(shape) / _PIXELS_PER_PLANE) ** (1 / len(shape))), 1)
    return tuple(slice(0, length, step) for length in shape)


def _fit_gain(values: np.ndarray, variances: np.ndarray, usable: np.ndarray) -> float:
    """Return the slope of the variance against the brightness, between neighbours in a row.

    A region that is both brighter and less exposed would mislead a comparison of distant pixels.
    """
    steps, variance_steps = (np.diff(np.where(usable, v, np.nan)) for v in (values, variances))
    sizes = np.nan_to_num(abs(steps))
    if not sizes.any():
        return 0.0
    steep = sizes >= np.quantile(sizes[sizes > 0], _STEEP_QUANTILE)
    return float(np.median(variance_steps[steep] / steps[steep]))


def _fit_noise(values: np.ndarray, variances: np.ndarray, gain: float) -> PoissonGaussian:
    """Fit variance to brightness, as a line of this slope through the median of the dark pixels."""
    is_dark = values <= np.median(values)
    dark, dark_variance = float(np.median(values[is_dark])), float(np.median(variances[is_dark]))
    if gain <= 0:
        return PoissonGaussian(0, dark_variance**0.5)
    # The read noise is the line's value at zero. An offset in the data can make that too low, or
    # negative, so it has a floor, and the model's offset is where the line reaches it.
    floor = float(np.quantile(variances, _QUIET_QUANTILE)) / 2
    read_variance = min(max(dark_variance - gain * dark, floor), dark_variance)
    offset = dark - (dark_variance - read_variance) / gain
    return PoissonGaussian(gain, read_variance**0.5, offset)
