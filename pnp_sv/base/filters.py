"""Small filters over ``(C, *space)`` arrays, with any number of spatial axes."""

from collections.abc import Iterable
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from pnp_sv.base.gradients import apply_self_adjoint

#: A Gaussian's full width at half maximum is √(8 ln 2) times its standard deviation.
FWHM_PER_SIGMA = 2.355
# This count is a heuristic. It smooths narrow gaps, and does not converge in wide ones.
_INPAINTING_STEPS = 12
# A Gaussian filter ends at this many standard deviations.
_TRUNCATION = 3
# `PlaneSmoother` filters this many lines with each matrix product.
_BLOCK = 32


def spatial_axes(image: np.ndarray) -> tuple[int, ...]:
    """Return the indices of all axes but the first, which holds the channels."""
    return tuple(range(1, image.ndim))


def smooth(image: np.ndarray, width: float) -> np.ndarray:
    """Filter each channel with a Gaussian whose standard deviation is ``width`` pixels."""
    return ndimage.gaussian_filter(image, width, axes=spatial_axes(image), truncate=_TRUNCATION)


class PlaneSmoother:
    """`smooth` for many finite ``(C, H, W)`` images of one size, at about twice its speed.

    Each block of rows is a product with one small banded matrix, and so is each block of columns.
    """

    def __init__(self, shape: tuple[int, ...], width: float) -> None:
        radius = int(_TRUNCATION * width + 0.5)
        taps = np.exp(-((np.arange(-radius, radius + 1) / width) ** 2) / 2)
        rows = [np.pad(taps / taps.sum(), (row, _BLOCK - 1 - row)) for row in range(_BLOCK)]
        self._matrix = torch.from_numpy(np.array(rows))
        # Along each axis, these indices mirror the image at its ends and fill its last block.
        self._mirrored_lines = []
        for side in shape:
            padding = radius, radius + -side % _BLOCK
            self._mirrored_lines.append(torch.tensor(np.pad(np.arange(side), padding, "symmetric")))

    def __call__(self, image: np.ndarray) -> np.ndarray:
        planes = torch.from_numpy(image)
        matrix = self._matrix.to(planes)
        for lines in self._mirrored_lines:
            blocks = planes.index_select(1, lines).unfold(1, matrix.shape[1], _BLOCK)
            filtered = (matrix @ blocks.mT).flatten(1, 2)[:, : planes.shape[1]]
            planes = filtered.mT.contiguous()
        return planes.numpy()


def neighbour_along(image: np.ndarray, steps: int, axis: int) -> np.ndarray:
    """Return each pixel's neighbour ``steps`` further along ``axis``, repeating the border."""
    return image.take(np.arange(image.shape[axis]) + steps, axis, mode="clip")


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


def largest_neighbour(image: np.ndarray) -> np.ndarray:
    """Return the maximum of each pixel's 8 neighbours, or 26 in a volume, without the pixel."""
    padded = np.pad(image, [(0, 0)] + [(1, 1)] * (image.ndim - 1), "reflect")
    # These are copies of the image at each offset, as (C, *offset, *space).
    copies = sliding_window_view(padded, image.shape[1:], spatial_axes(image))
    offsets = list(np.ndindex(copies.shape[1 : image.ndim]))
    del offsets[len(offsets) // 2]  # The middle offset is the pixel itself.
    return reduce(np.maximum, (copies[:, *offset] for offset in offsets))


def ramp(values: np.ndarray | float, start: float, end: float) -> np.ndarray:
    """Map ``values`` to 0 up to ``start``, to 1 from ``end`` on, and linearly in between."""
    return np.clip((values - start) / (end - start), 0, 1)


def fitted_plane(image: np.ndarray) -> np.ndarray:
    """Return the least-squares linear trend of ``image``, with a mean of 0.

    All channels share one slope along each axis.
    """
    plane = np.zeros(image.shape)
    for axis in spatial_axes(image):
        length = image.shape[axis]
        position = np.arange(length) - (length - 1) / 2
        position = position.reshape(-1, *(1,) * (image.ndim - 1 - axis))
        plane += position * np.mean(image * position) / (np.mean(position**2) or 1)
    return plane


def inpaint(image: Any, known: np.ndarray) -> Any:
    """Replace the pixels that are not ``known`` by a smooth continuation of those that are.

    This is biharmonic inpainting, stopped early. Each unknown pixel starts at the nearest known
    value, and gradient descent then reduces the squared Laplacian, which carries slopes and
    curvature across a narrow gap. ``image`` is an array, or a tensor that may need gradients.
    """
    if known.all():
        return image
    filled = apply_self_adjoint(lambda values: np.where(known, values, 0), image)
    for channel, channel_known in enumerate(known):
        if channel_known.any():
            nearest = ndimage.distance_transform_edt(
                ~channel_known, return_distances=False, return_indices=True
            )
            filled[channel] = filled[channel][tuple(nearest)]

    # The step is 1 / ‖L‖², and each spatial axis adds 4 to the norm of the Laplacian L. Known
    # pixels take no step.
    step_size = ~known / (4 * (image.ndim - 1)) ** 2
    previous = filled
    for k in range(_INPAINTING_STEPS):
        extrapolated = filled + k / (k + 3) * (filled - previous)  # This is Nesterov's momentum.
        gradient = apply_self_adjoint(_laplacian, apply_self_adjoint(_laplacian, extrapolated))
        previous = filled
        filled = extrapolated - apply_self_adjoint(lambda values: step_size * values, gradient)
    return filled


def _laplacian(image: np.ndarray) -> np.ndarray:
    return np.sum([ndimage.correlate1d(image, [1, -2, 1], axis) for axis in spatial_axes(image)], 0)
