"""Small filters over ``(C, *space)`` arrays, with any number of spatial axes."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from pnp_sv.base.gradients import self_adjoint

#: The full width at half maximum of a Gaussian, in standard deviations.
FWHM = 2.355


def spatial_axes(image: np.ndarray) -> tuple[int, ...]:
    """The spatial axes."""
    return tuple(range(1, image.ndim))


def smooth(image: np.ndarray, width: float) -> np.ndarray:
    """A Gaussian filter with a standard deviation of ``width``."""
    return ndimage.gaussian_filter(image, width, axes=spatial_axes(image), truncate=3)


def shifted(image: np.ndarray, steps: int, axis: int) -> np.ndarray:
    """Each pixel's neighbour ``steps`` further along ``axis``. The border's value continues."""
    return image.take(np.arange(image.shape[axis]) + steps, axis, mode="clip")


def maximum_filter(image: np.ndarray, reach: int, axes: Iterable[int] | None = None) -> np.ndarray:
    """The maximum within ``reach`` pixels along the ``axes``, or all. Far faster than SciPy's."""
    for axis in range(image.ndim) if axes is None else axes:
        widths = [(reach * (other == axis),) * 2 for other in range(image.ndim)]
        lines, covered = np.pad(image, widths, "edge").swapaxes(0, axis), 1
        while step := min(covered, 2 * reach + 1 - covered):
            lines, covered = np.maximum(lines[step:], lines[:-step]), covered + step
        image = lines.swapaxes(0, axis)
    return image


def largest_neighbour(image: np.ndarray) -> np.ndarray:
    """The maximum of the pixels that touch each one."""
    padded = np.pad(image, [(0, 0)] + [(1, 1)] * (image.ndim - 1), "reflect")
    windows = sliding_window_view(padded, image.shape[1:], spatial_axes(image))
    places = list(np.ndindex(windows.shape[1 : image.ndim]))
    del places[len(places) // 2]
    return reduce(np.maximum, (windows[:, *place] for place in places))


def ramp(values: np.ndarray | float, start: float, end: float) -> np.ndarray:
    """0 up to ``start``, 1 from ``end`` on, and linear in between."""
    return np.clip((values - start) / (end - start), 0, 1)


def fitted_plane(image: np.ndarray) -> np.ndarray:
    """The plane that fits ``image`` best, about its mean."""
    plane = np.zeros(image.shape)
    for axis in spatial_axes(image):
        place = np.arange(n := image.shape[axis]) - (n - 1) / 2
        place = place.reshape(-1, *(1,) * (image.ndim - 1 - axis))
        plane += place * np.mean(image * place) / (np.mean(place**2) or 1)
    return plane


def inpaint(image: Any, known: np.ndarray) -> Any:
    """Replace the pixels that are not ``known`` by a smooth continuation of those that are.

    They start at their nearest known value, and then move to lessen the squared Laplacian. That
    carries slopes and curvature across a narrow gap. ``image`` is an array or a tensor.
    """
    if known.all():
        return image
    filled = self_adjoint(lambda values: np.where(known, values, 0), image)
    for channel, own in enumerate(known):
        if own.any():
            nearest = ndimage.distance_transform_edt(~own, None, False, True)
            filled[channel] = filled[channel][tuple(nearest)]
    # Nesterov's accelerated descent. The Laplacian's norm is 4 for each axis.
    step, previous = ~known / (4 * (image.ndim - 1)) ** 2, filled
    for k in range(12):
        ahead = filled + k / (k + 3) * (filled - previous)
        bending = self_adjoint(laplacian, self_adjoint(laplacian, ahead))
        previous, filled = filled, ahead - self_adjoint(step.__mul__, bending)
    return filled


def laplacian(image: np.ndarray) -> np.ndarray:
    return np.sum([ndimage.correlate1d(image, [1, -2, 1], axis) for axis in spatial_axes(image)], 0)
