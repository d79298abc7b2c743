"""Quick, robust estimates of the noise from differences between pixels. They need no PSF.

Fine detail of the scene counts as noise in them. They serve the screening of pixels, which must
come before the noise can be fitted properly.
"""

from functools import reduce

import numpy as np

from pnp_sv.base.filters import neighbour_along, sample_stride, spatial_axes
from pnp_sv.kernels.smoothing import box_mean

#: The median of |n| for a standard normal n. A median absolute deviation over this estimates σ.
MEDIAN_ABS_NORMAL = 0.6745
# The mean of √|n| for a standard normal n.
_MEAN_ROOT_NORMAL = 0.822
# The roughness is averaged over this many pixels each way, which is a heuristic.
_RADIUS = 7
# Statistics of a whole image use about this many of its pixels, for speed.
_MAX_PIXELS = 50_000


def local_roughness(y: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
    """The standard deviation of white noise that would be as rough as ``y`` is around each pixel.

    The estimate averages the square roots of second differences, which a few outliers hardly move.
    It is at least half the quantisation step. Only the ``known`` pixels count.
    """
    axes = [axis for axis in spatial_axes(y) if y.shape[axis] > 2] or spatial_axes(y)
    roots = reduce(np.add, [_root_curvature(y, axis) for axis in axes]) / len(axes)
    if known is None or known.all():
        mean_root = box_mean(roots, _RADIUS)
    else:
        known_share = box_mean(known.astype(np.float32), _RADIUS)
        mean_root = box_mean(roots * known, _RADIUS) / known_share.clip(1e-4)
    # A second difference multiplies the variance of white noise by 1 + 4 + 1.
    sigma = (mean_root / _MEAN_ROOT_NORMAL) ** 2 / 6**0.5
    return np.maximum(sigma, max(quantisation_step(y) / 2, 1e-5 * np.ptp(y)))


def _root_curvature(y: np.ndarray, axis: int) -> np.ndarray:
    """The square root of the absolute second difference along an axis."""
    curvature = neighbour_along(y, 1, axis) - y
    curvature += neighbour_along(y, -1, axis) - y
    return np.sqrt(abs(curvature))


def noise_lower_bound(y: np.ndarray) -> float:
    """About the least that the noise's σ can be: the roughness of the smoothest tenth of ``y``."""
    image_range, scaled = in_single_precision(y)
    return image_range * float(np.quantile(_subsample(local_roughness(scaled)), 0.1))


def in_single_precision(y: np.ndarray) -> tuple[float, np.ndarray]:
    """The range of ``y``, and its values as shares of that, counted from the lowest."""
    lowest = y.min()
    image_range = float(y.max() - lowest) or 1.0
    return image_range, ((y - lowest) / image_range).astype(np.float32)


def quantisation_step(y: np.ndarray) -> float:
    """The smallest step between the values of ``y``. It is negligible unless they were rounded."""
    steps = np.diff(np.unique(_subsample(y)))
    return float(steps.min()) if len(steps) > 2 else 0.0


def _subsample(image: np.ndarray) -> np.ndarray:
    return image.flat[:: sample_stride(image.size, _MAX_PIXELS)]
