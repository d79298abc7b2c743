"""An image's own standard deviations, as the noise and the weights of a solver."""

from dataclasses import replace

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.image import Index
from pnp_sv.io.lazy import Box
from pnp_sv.pipeline.estimation import spread
from pnp_sv.pipeline.masks import Map
from pnp_sv.sensor import PoissonGaussian
from pnp_sv.solvers import Solver

# The noise is fitted to about so many pixels, from so many planes.
_PIXELS, _PLANES = 2**16, 8


def with_stated_errors(image: Image, solver: Solver, trust: Map) -> tuple[Solver, Map]:
    """The solver and the weights under which each pixel has the variance that the file states.

    Errors are often worked out from each pixel's own counts, and weights from those would favour
    the pixels that happen to be low. What follows the brightness is therefore fitted as photon
    noise, and the weights hold only the rest. A noise that the user gave sets the level instead.
    """
    if image.uncertainty is None:
        return solver, trust
    errors, colours = image.stacked(image.uncertainty), slice(image.colours)
    step = round((np.prod(image.shape) / _PIXELS) ** (1 / len(image.shape))) or 1
    sparse = tuple(slice(0, n, step) for n in image.shape)
    indices = spread(list(image.indices()), _PLANES)
    planes = [
        np.broadcast_arrays(image.stack[*i, colours, *sparse], errors[*i, colours, *sparse])
        for i in indices
    ]
    values, stated = np.concatenate(planes, 1, dtype=float).reshape(2, -1)
    known = np.isfinite(values) & np.isfinite(stated) & (stated > 0)
    if not known.any():  # Some programs write an extension that they never fill.
        return solver, trust
    noise = _fitted(values[known], stated[known] ** 2)

    def weights(index: Index, box: Box) -> np.ndarray:
        variance = np.square(errors[*index, colours, *box], dtype=float)
        expected = noise.variance(np.nan_to_num(image.light(index, box).astype(float)))
        # An error of 0, as for a count of 0, says nothing.
        own = np.divide(expected, variance, out=np.ones(variance.shape), where=variance != 0)
        return trust(index, box) * np.nan_to_num(own, posinf=0)

    if solver.frames[0].assumptions.noise is None:
        given = np.concatenate([np.ravel(trust(i, sparse)) for i in indices])
        full = float(np.median(given[given > 0])) if given.any() else 1.0
        stated_noise = replace(solver.frames[0].assumptions, noise=noise, full_weight=full)
        solver = solver.for_frames([replace(solver.frames[0], assumptions=stated_noise)])
    return solver, weights


def _fitted(values: np.ndarray, variances: np.ndarray) -> PoissonGaussian:
    """The line through the medians of the darker half and of the brightest hundredth."""
    groups = values <= np.median(values), values >= np.quantile(values, 0.99)
    (dark, low), (bright, high) = (np.median([values[g], variances[g]], 1).tolist() for g in groups)
    if high <= low or bright <= dark:
        return PoissonGaussian(0, low**0.5)
    gain = (high - low) / (bright - dark)
    floor = min(max(low - gain * dark, float(np.quantile(variances, 0.01)) / 2), low)
    return PoissonGaussian(gain, floor**0.5, dark - (low - floor) / gain)
