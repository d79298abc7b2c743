"""Filling the unknown pixels of ``(C, *space)`` images, with any number of spatial axes."""

import math
from typing import Any

import numpy as np
import scipy
from scipy import ndimage

from pnp_sv.base.filters import Coordinates, maximum_filter, spatial_axes
from pnp_sv.base.gradients import apply_linear, apply_self_adjoint

# This count is a heuristic. It smooths narrow gaps, and does not converge in wide ones.
_STEPS = 12


def inpaint(image: Any, known: np.ndarray) -> Any:
    """Replace the pixels that are not ``known`` by a smooth continuation of those that are.

    This is biharmonic inpainting, stopped early. Each unknown pixel starts at the nearest known
    value, and gradient descent then reduces the squared Laplacian, which carries slopes and
    curvature across a narrow gap. ``image`` is an array, or a tensor that may need gradients.
    """
    if known.all():
        return image
    filled = apply_self_adjoint(lambda values: np.where(known, values, 0.0), image)
    known = np.broadcast_to(known, filled.shape)
    lines = [_lines_near(~known, axis) for axis in spatial_axes(known)]
    box = np.ix_(np.arange(len(known)), *lines)
    filled[~known] = _descend(filled[box], known[box])
    return filled


def _lines_near(pixels: np.ndarray, axis: int) -> np.ndarray:
    """The indices along ``axis`` that the squared Laplacian reaches from a mask's ``pixels``."""
    others = tuple(other for other in range(pixels.ndim) if other != axis)
    return np.flatnonzero(maximum_filter(pixels.max(others), 2))


def _descend(image: Any, known: np.ndarray) -> Any:
    """Return the values for the pixels that are not ``known``, which are 0 in the ``image``."""
    # The Laplacian is that of the known pixels plus that of the others. Only the second changes,
    # and only at the pixels that it touches.
    laplacian = _laplacian_rows(np.nonzero(~known), known.shape)
    touched = np.flatnonzero(np.bincount(laplacian.indices))
    laplacian = laplacian[:, touched]
    forward, adjoint = laplacian.T.dot, laplacian.dot
    at_touched = _laplacian_rows(np.unravel_index(touched, known.shape), known.shape)
    of_known = apply_linear(at_touched.dot, at_touched.T.dot, image.reshape(-1))

    # The step is 1 / ‖L‖², and each spatial axis adds 4 to the norm of the Laplacian L.
    step_size = 1 / (4 * (image.ndim - 1)) ** 2
    values = previous = image[_nearest_known(known)]
    for k in range(_STEPS):
        extrapolated = values + k / (k + 3) * (values - previous)  # This is Nesterov's momentum.
        curvature = of_known + apply_linear(forward, adjoint, extrapolated)
        previous = values
        values = extrapolated - step_size * apply_linear(adjoint, forward, curvature)
    return values


def _nearest_known(known: np.ndarray) -> Coordinates:
    """For each unknown pixel, the coordinates of the nearest known one in its channel, if any."""
    coordinates = []
    for channel, unknown in enumerate(~known):
        if unknown.all() or not unknown.any():
            nearest = np.array(np.nonzero(unknown))
        else:
            nearest = ndimage.distance_transform_edt(
                unknown, return_distances=False, return_indices=True
            )[:, unknown]
        coordinates.append([np.full(nearest.shape[1], channel), *nearest])
    return tuple(np.concatenate(coordinates, 1))


def _laplacian_rows(pixels: Coordinates, shape: tuple[int, ...]) -> Any:
    """The rows for these ``pixels`` of the Laplacian, as a sparse symmetric matrix."""
    centres = np.ravel_multi_index(pixels, shape)
    columns = [centres]
    for axis in range(1, len(shape)):  # Beyond the border, a pixel is its own neighbour.
        stride = math.prod(shape[axis + 1 :])
        columns.append(centres - stride * (pixels[axis] > 0))
        columns.append(centres + stride * (pixels[axis] < shape[axis] - 1))
    taps = len(columns)
    entries = np.tile([1.0 - taps] + [1.0] * (taps - 1), len(centres))
    row_starts = taps * np.arange(len(centres) + 1)
    size = len(centres), math.prod(shape)
    return scipy.sparse.csr_array((entries, np.stack(columns, 1).ravel(), row_starts), size)
