"""Small filters over ``(C, *space)`` arrays, with any number of spatial axes."""

import itertools
import math
from collections.abc import Iterable
from functools import reduce
from typing import TypeVar

import numpy as np
from torch import Tensor

#: A Gaussian's full width at half maximum is √(8 ln 2) times its standard deviation.
FWHM_PER_SIGMA = 2.355

#: The coordinates of some pixels, as `numpy.nonzero` gives them.
Coordinates = tuple[np.ndarray, ...]
Image = TypeVar("Image", np.ndarray, Tensor)


def spatial_axes(image: np.ndarray) -> tuple[int, ...]:
    """Return the indices of all axes but the first, which holds the channels."""
    return tuple(range(1, image.ndim))


def coordinates_of(mask: np.ndarray) -> Coordinates:
    """Return `numpy.nonzero` of a mask, which is far slower with several axes than with one."""
    return np.unravel_index(np.flatnonzero(mask), mask.shape)


def sample_stride(count: int, sample_size: int) -> int:
    """Return a stride that takes about ``sample_size`` of ``count`` values, or all if fewer.

    The stride shares no factor with the count or with a mosaic's period, so it favours no column.
    """
    strides = itertools.count(max(count // sample_size, 1))
    return next(stride for stride in strides if math.gcd(stride, 6 * count) == 1)


def neighbour_along(image: np.ndarray, steps: int, axis: int) -> np.ndarray:
    """Return each pixel's neighbour ``steps`` further along ``axis``, repeating the border."""
    neighbours, side = np.empty_like(image), image.shape[axis]
    source, target = image.swapaxes(0, axis), neighbours.swapaxes(0, axis)
    if steps < 0:
        source, target = source[::-1], target[::-1]
    inside = max(side - abs(steps), 0)
    target[:inside], target[inside:] = source[side - inside :], source[-1]
    return neighbours


def maximum_filter(image: np.ndarray, radius: int, axes: Iterable[int] | None = None) -> np.ndarray:
    """Return the maximum within ``radius`` pixels along ``axes``, which default to all axes.

    The result equals that of ``scipy.ndimage.maximum_filter``, which is far slower.
    """
    window = 2 * radius + 1
    for axis in range(image.ndim) if axes is None else axes:
        padding = [(radius, radius) if other == axis else (0, 0) for other in range(image.ndim)]
        maxima = np.pad(image, padding, "edge").swapaxes(0, axis)
        # Each entry is the maximum of `covered` pixels. Joining two entries doubles that number.
        covered = 1
        while covered < window:
            step = min(covered, window - covered)
            maxima = np.maximum(maxima[step:], maxima[:-step])
            covered += step
        image = maxima.swapaxes(0, axis)
    return image


def median_of_nine(image: np.ndarray, axis: int) -> np.ndarray:
    """Return the median of the nine pixels around each along ``axis``, mirrored at the ends.

    The result equals that of ``scipy.ndimage.median_filter``, which is far slower. Of three sorted
    triples, it is the middle one of the largest low, the middle middle and the least high.
    """

    def middle(first: np.ndarray, second: np.ndarray, third: np.ndarray) -> np.ndarray:
        return np.maximum(np.minimum(first, second), np.minimum(np.maximum(first, second), third))

    def triples(values: np.ndarray, spacing: int) -> list[np.ndarray]:
        count = len(values) - 2 * spacing
        return [values[start * spacing : start * spacing + count] for start in range(3)]

    padding = [(4, 4) if other == axis else (0, 0) for other in range(image.ndim)]
    adjacent = triples(np.pad(image, padding, "reflect").swapaxes(0, axis), 1)
    largest_low = reduce(np.maximum, triples(reduce(np.minimum, adjacent), 3))
    least_high = reduce(np.minimum, triples(reduce(np.maximum, adjacent), 3))
    medians = middle(largest_low, middle(*triples(middle(*adjacent), 3)), least_high)
    return medians.swapaxes(0, axis)


def nan_quantile(values: np.ndarray, quantile: float) -> np.ndarray:
    """Return `numpy.nanquantile` along the last axis, which that takes one row at a time."""
    ordered = np.sort(values)  # NaN goes last.
    rank = quantile * ((~np.isnan(values)).sum(-1, keepdims=True) - 1)
    indices = np.floor(rank).astype(int), np.ceil(rank).astype(int)
    below, above = (np.take_along_axis(ordered, index, -1) for index in indices)
    return (below + rank % 1 * (above - below))[..., 0]


def ramp(values: np.ndarray | float, start: float, end: float) -> np.ndarray:
    """Map ``values`` to 0 up to ``start``, to 1 from ``end`` on, and linearly in between."""
    return np.clip((values - start) / (end - start), 0, 1)


def fitted_plane(image: np.ndarray) -> np.ndarray:
    """Return the least-squares linear trend of ``image``, with a mean of 0.

    All channels share one slope along each axis.
    """
    ramps = []
    for axis in spatial_axes(image):
        profile = image.mean(tuple(other for other in range(image.ndim) if other != axis))
        position = np.arange(len(profile)) - (len(profile) - 1) / 2
        ramps.append(position * (profile @ position) / (position @ position or 1))
    return np.repeat(reduce(np.add.outer, ramps)[None], len(image), 0)
