"""Noise with a fixed geometry: stripes along rows and columns, and JPEG's blocks."""

from collections.abc import Sequence

import numpy as np
from scipy import fft

from pnp_sv.base.filters import ramp, spatial_axes

_JPEG = 8
# The rms error of the coarsest compression in common use, as a share of the range.
_WORST_JPEG = 0.04


def stripe_deviation(images: Sequence[np.ndarray], psfs: np.ndarray, axis: int) -> float:
    """The standard deviation of an offset that each whole line across ``axis`` has.

    Such offsets differ from a scene in two ways, and each gives a bound: they are the same all
    along a line, and they have not passed through the ``(n, *taps)`` PSFs.
    """
    if not (common := _common_variance(images, axis)):
        return 0.0
    return min(common, _unblurred_variance(images, psfs, axis)) ** 0.5


def _common_variance(images: Sequence[np.ndarray], axis: int) -> float:
    """What the two halves of the lines have in common from one line to the next.

    Medians keep a few real edges and lines out of it.
    """
    sums, differences = [], []
    for y in images:
        along = max((other for other in spatial_axes(y) if other != axis), key=lambda a: y.shape[a])
        if min(y.shape[axis], y.shape[along]) >= 16:
            some = y.take(np.arange(0, y.shape[along], y.shape[along] // 256 + 1), along)
            steps = np.diff(some, 4, axis) / 70**0.5  # This keeps the variance of white offsets.
            first, second = (np.median(half, along) for half in np.array_split(steps, 2, along))
            sums.append((first + second).ravel() / 2)
            differences.append((first - second).ravel() / 2)
    if not sums:
        return 0.0
    common, apart = ((np.median(abs(np.concatenate(v))) / 0.6745) ** 2 for v in (sums, differences))
    # Without stripes the two agree, to a standard error of 5 / √n for n such correlated values.
    chance = 4 * 5 / np.sqrt(sum(map(len, sums)))
    return float(max(common - apart * (1 + chance), 0))


def _unblurred_variance(images: Sequence[np.ndarray], psfs: np.ndarray, axis: int) -> float:
    """The white part of the spectrum of the lines' means, whatever scene the rest comes from.

    It is extrapolated from the bands that the PSFs pass least and most, to one that they do not
    pass. The scene is taken to be white, which is the bluest that any is.
    """
    along = tuple(other for other in spatial_axes(images[0]) if other != axis)
    spread, powers, passed = psfs.sum(along), [], []
    for y in images:
        n = y.shape[axis]
        frequency = np.arange(n // 4, n) / (2 * n)  # Shading rules the frequencies below these.
        waves = np.exp(2j * np.pi * np.outer(np.arange(spread.shape[1]), frequency))
        powers.append(np.square(fft.dct(y.mean(along), norm="ortho")[:, n // 4 :]).ravel())
        passed.append(np.tile((abs(spread @ waves) ** 2).mean(0), len(y)))
    power, transfer = np.concatenate(powers), np.concatenate(passed)
    least, _, most = np.array_split(np.argsort(transfer), 3)
    # The median of a squared normal value is 0.455 of its mean, with a relative error of 2.3 / √n.
    quiet, loud = (np.median(power[band]) / 0.455 for band in (least, most))
    ratio = np.median(transfer[least]) / max(np.median(transfer[most]), 1e-30)
    scene = ratio * loud * (1 + 2 * 2.3 / len(most) ** 0.5)
    return float(max(quiet - scene, 0) / max(1 - ratio, 0.5))


def compression_deviation(y: np.ndarray) -> float:
    """JPEG's error, from the steps that it leaves at every eighth row and column.

    Their size is the excess power at one phase of eight. A few bright edges can give that too, so
    it counts only as far as a vote of all pixels agrees, in which each is compared with the pixel
    half a block further on.
    """
    variances = []
    for axis in spatial_axes(y)[-2:]:
        periods = (y.shape[axis] - 3) // _JPEG
        if periods < 4:
            return 0.0
        # A third difference ignores smooth detail, and turns a step of 1 into a spike of 2.
        steps = abs(np.diff(np.moveaxis(y, axis, -1), 3))[..., : periods * _JPEG]
        steps = steps.reshape(-1, periods, _JPEG)[:: steps.size // 2**17 + 1]
        votes = np.sign(steps - np.roll(steps, _JPEG // 2, 2))
        # Chance gives a phase a lead of about 1 / √n among n votes.
        cast = abs(votes).sum((0, 1)) + 1
        lead = (votes.sum((0, 1)) / cast - 3 / cast**0.5).max()
        power = np.median(np.square(steps).mean(0), 0)
        variances.append(ramp(lead, 0.05, 0.15) * np.ptp(power) / 4)
    return float(min(0.85 * np.prod(variances) ** 0.25, _WORST_JPEG * np.ptp(y)))
