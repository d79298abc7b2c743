"""Small filters over ``(C, *space)`` arrays, with any number of spatial axes."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from pnp_sv.base.devices import uninitialised

#: A Gaussian's full width at half maximum is √(8 ln 2) times its standard deviation.
FWHM_PER_SIGMA = 2.355
# A Gaussian filter ends at this many standard deviations.
_TRUNCATION = 3
# It filters this many lines with each matrix product.
_CPU_BLOCK, _GPU_BLOCK = 32, 512

#: The coordinates of some pixels, as `numpy.nonzero` gives them.
Coordinates = tuple[np.ndarray, ...]
Image = TypeVar("Image", np.ndarray, Tensor)


def spatial_axes(image: np.ndarray) -> tuple[int, ...]:
    """Return the indices of all axes but the first, which holds the channels."""
    return tuple(range(1, image.ndim))


def smooth(image: Image, width: float) -> Image:
    """Filter each channel with a Gaussian whose standard deviation is ``width`` pixels.

    The image is mirrored at its ends, and must be finite. A tensor keeps its device and gradient.
    """
    if isinstance(image, Tensor):
        return _Smooth.apply(image, float(width))
    floats = np.require(image, np.result_type(image, np.float32), ["C_CONTIGUOUS", "WRITEABLE"])
    return _smooth(torch.from_numpy(floats), float(width)).numpy()


class _Smooth(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, image: Tensor, width: float) -> Tensor:
        ctx.width = width
        return _smooth(image.contiguous(), width)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return smooth(gradient, ctx.width), None  # The filter equals its transpose.


def _smooth(image: Tensor, width: float) -> Tensor:
    """Multiply each block of lines by a small banded matrix, which is faster than a convolution."""
    radius = int(_TRUNCATION * width + 0.5)
    if not radius:
        return image.clone()
    block = _CPU_BLOCK if image.is_cpu else _GPU_BLOCK
    for axis in range(1, image.ndim):
        side, filtered = image.shape[axis], uninitialised(image.shape, image)
        lines = math.prod(image.shape[:axis]), side, math.prod(image.shape[axis + 1 :])
        source, target = image.view(lines), filtered.view(lines)
        for start in range(0, side, block):
            stop = min(start + block, side)
            low, high = max(start - radius, 0), min(stop + radius, side)
            rows = _gaussian_rows(width, high - low, start - low, stop - low).to(image)
            if axis == image.ndim - 1:
                torch.mm(source[:, low:high, 0], rows.T, out=target[:, start:stop, 0])
            elif len(source) == 1:
                torch.mm(rows, source[0, low:high], out=target[0, start:stop])
            else:
                target[:, start:stop] = rows.expand(len(source), -1, -1).bmm(source[:, low:high])
        image = filtered
    return image


@lru_cache(maxsize=256)
def _gaussian_rows(width: float, side: int, start: int, stop: int) -> Tensor:
    """Some rows of the matrix that filters a line of ``side`` pixels, mirrored at its ends."""
    radius = int(_TRUNCATION * width + 0.5)
    taps = np.exp(-((np.arange(-radius, radius + 1) / width) ** 2) / 2)
    windows = sliding_window_view(np.pad(np.arange(side), radius, "symmetric"), len(taps))
    rows = np.zeros((stop - start, side))
    np.add.at(rows, (np.arange(stop - start)[:, None], windows[start:stop]), taps / taps.sum())
    with torch.inference_mode(False):
        return torch.from_numpy(rows)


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
