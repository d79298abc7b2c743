"""Pixels that do not follow the model of a measurement: no scene could make them through the PSF.

Each test compares a step between neighbouring pixels with the steps beside it. Optics spread a
step over several pixels, and a fault of the sensor does not.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from pnp_sv.base.filters import (
    inpaint,
    largest_neighbour,
    maximum_filter,
    ramp,
    shifted,
    spatial_axes,
)

# Faults are sought that are up to this many pixels across, and of any length.
_WIDEST = 3
# Noise exceeds this many standard deviations about once in a billion pixels.
_SIGNIFICANT = 6
# How many times sharper than its PSF real detail may be. A PSF that is a third too wide does that.
_MARGIN = 3
# Noise does not repeat one value this many times in a row.
_RUN = 9
# In a recorded plane, at least this share of the pixels differ from their neighbours.
_RECORDED = 0.02


def roughness(y: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
    """The standard deviation of white noise that would be as rough as ``y`` is around each pixel.

    It is a mean of square roots, which a few wild pixels hardly move, and at least the step in
    which the values are rounded or counted. Only the ``known`` pixels have noise to count.
    """
    axes = [axis for axis in spatial_axes(y) if y.shape[axis] > 2] or spatial_axes(y)
    steps = (np.sqrt(abs(ndimage.correlate1d(y, [1, -2, 1], axis))) for axis in axes)
    mean, averaged = (
        sum(steps) / len(axes),
        partial(ndimage.uniform_filter, size=15, axes=spatial_axes(y)),
    )
    if known is None or known.all():
        mean = averaged(mean)
    else:
        mean = averaged(mean * known) / averaged(known.astype(np.float32)).clip(1e-4)
    # E √|n| is 0.822 for unit Gaussian noise, and a second difference has a variance of 6.
    return np.maximum((mean / 0.822) ** 2 / 6**0.5, max(quantum(y) / 2, 1e-5 * np.ptp(y)))


def grain(y: np.ndarray) -> float:
    """The least that the noise of ``y`` can be: the `roughness` of its smoothest places."""
    return float(np.quantile(roughness(y).flat[:: y.size // 50_000 + 1], 0.1))


def quantum(y: np.ndarray) -> float:
    """The step between the levels of rounded values. Next to nothing for continuous ones."""
    steps = np.diff(np.unique(y.flat[:: y.size // 50_000 + 1]))
    return float(steps.min()) if len(steps) > 2 else 0.0


def faultiness(
    y: np.ndarray, psfs: np.ndarray, least: float = 0.0, known: np.ndarray | None = None
) -> np.ndarray:
    """From 0 to 1, how surely each pixel is a hot or dead one, or part of a line or a cosmic ray.

    It rises from 0 where a pixel stands out by all that noise and the ``(n, *taps)`` PSFs
    allow, to 1 at twice that. The noise is taken to be at ``least`` so large.
    """
    scale = float(np.ptp(y)) or 1.0
    y = ((y - y.mean()) / scale).astype(np.float32)
    worst, deviation = np.zeros_like(y), np.maximum(roughness(y, known), least / scale + 1e-30)
    for run, limit in zip(_runs(y), _sharpness(psfs), strict=True):
        allowed = _SIGNIFICANT * deviation + _MARGIN * limit * (run.shoulder + deviation)
        excess = np.maximum(run.rise, run.fall) / allowed
        for step in range(run.width if excess.max() > 1 else 0):
            np.maximum(worst, shifted(excess, -step, run.axis), out=worst)
    return ramp(worst, 1, 2)


def with_lines(
    faults: np.ndarray,
    y: np.ndarray,
    psfs: np.ndarray,
    least: float,
    sites: np.ndarray,
    known: np.ndarray,
) -> np.ndarray:
    """Adds the `faultiness` of whole rows and columns, whose means show a far smaller fault.

    The means are over the ``sites``, which leave out the holes in a mosaic's planes. A line
    without a ``known`` pixel has no mean of its own, by which its neighbours could be judged.
    """
    worst = faults
    for axis in spatial_axes(y):
        along = tuple(other for other in spatial_axes(y) if other != axis)
        # A few hot pixels must not condemn their line.
        lone = (faults == 1) & (faults.mean(along, keepdims=True) < 0.05)
        counts = sites.sum(along)
        profile = (inpaint(y, ~lone) * sites).sum(along) / counts.clip(1)
        profile = inpaint(profile, (known & sites).any(along))
        means = faultiness(profile, psfs.sum(along), least)
        worst = np.maximum(worst, np.expand_dims(means, along))
    return worst


class _Run(NamedTuple):
    """For the ``width`` pixels from each one on: how far they stand above all their neighbours,
    how far below, and the step from those neighbours to the pixels beyond."""

    axis: int
    width: int
    rise: np.ndarray
    fall: np.ndarray
    shoulder: np.ndarray


def _runs(y: np.ndarray) -> Iterator[_Run]:
    """A single pixel among all its neighbours, and then the runs of each width along each axis."""
    axes, high, low = spatial_axes(y), largest_neighbour(y), -largest_neighbour(-y)
    beyond = -maximum_filter(-y, 2, axes), maximum_filter(y, 2, axes)
    yield _Run(1, 1, y - high, low - y, np.where(y > high, high - beyond[0], beyond[1] - low))
    for axis in axes:
        at = {step: shifted(y, step, axis) for step in range(-2, _WIDEST + 2)}
        low, high, before = y, y, abs(at[-1] - at[-2])
        for width in range(1, _WIDEST + 1):
            low, high = np.minimum(low, at[width - 1]), np.maximum(high, at[width - 1])
            rise, fall = low - np.maximum(at[-1], at[width]), np.minimum(at[-1], at[width]) - high
            yield _Run(axis, width, rise, fall, (before + abs(at[width] - at[width + 1])) / 2)


def _sharpness(psfs: np.ndarray) -> list[float]:
    """For each of the `_runs`, the largest rise over its shoulder in the image of any point."""
    psfs = np.pad(psfs, [(0, 0)] + [(2, 2)] * (psfs.ndim - 1)).astype(np.float32)
    psfs /= psfs.max(spatial_axes(psfs), keepdims=True).clip(1e-30)
    # Only what holds a twentieth of the peak is looked at, which saves time on wide wings.
    box = ndimage.find_objects(maximum_filter(psfs.max(0) > 0.05, 3).astype(int))
    psfs = psfs[:, *box[0]] if box else psfs
    # A point between two pixels is the sharpest thing of even width.
    psfs = np.concatenate(
        [psfs, *((psfs + shifted(psfs, 1, axis)) / 2 for axis in spatial_axes(psfs))]
    )
    # The top of any smooth peak is a parabola, for which the ratio is w / (w + 2).
    return [
        max(float((run.rise / (run.shoulder + 3e-3)).max()), run.width / (run.width + 2))
        for run in _runs(psfs)
    ]


def blank_pixels(y: np.ndarray, known: np.ndarray, least: float = 0.0) -> np.ndarray:
    """Regions that were filled in, not measured: they have one exact value, and a sharp outline.

    Darkness has one value too, but light fades into it. Steps up to ``least`` are noise.
    """
    return _blank_regions(y, known, least) | _beside_lone_planes(y, known)


def _beside_lone_planes(y: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The planes of a volume that were never recorded, where those that were lie singly.

    Such a plane has no neighbour of its kind by which to judge how fast light fades.
    """
    if y.ndim < 4:
        return np.zeros(y.shape, bool)
    changes = np.mean((y != shifted(y, 1, 3)) & known, (2, 3), keepdims=True)
    empty, recorded = changes == 0, changes > _RECORDED
    lone = recorded & shifted(empty, 1, 1) & shifted(empty, -1, 1)
    return known & empty & lone.any(1, keepdims=True)


def _blank_regions(y: np.ndarray, known: np.ndarray, least: float) -> np.ndarray:
    flat = np.zeros(y.shape, bool)
    for axis in spatial_axes(y):
        same = known & (y == shifted(y, 1, axis)) & (y == shifted(y, -1, axis))
        if y.shape[axis] >= _RUN:
            middles = ~maximum_filter(~same, _RUN // 2 - 1, [axis])
            flat |= maximum_filter(middles, _RUN // 2, [axis])
    if not flat.any():
        return flat
    labels, count = ndimage.label(flat, _within_channels(y.ndim))
    excess, step = np.zeros(count + 1), max(quantum(y[known]), least)
    for axis in spatial_axes(y):
        for way in (1, -1):
            near, far = shifted(y, way, axis), shifted(y, 2 * way, axis)
            outside = known & ~flat
            rim = flat & shifted(outside, way, axis) & shifted(outside, 2 * way, axis)
            first, second = abs(near - y)[rim], abs(far - near)[rim]
            excess += np.bincount(labels[rim], first - _MARGIN * (second + step), count + 1)
    return (excess > 0)[labels]


def _within_channels(ndim: int) -> np.ndarray:
    structure = ndimage.generate_binary_structure(ndim, 1)
    structure[[0, 2]] = False
    return structure
