"""Stamps: ``(n, *box)`` pictures of one source each, in a box whose sides are odd."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import fft, ndimage

from pnp_sv.base.filters import spatial_axes
from pnp_sv.physics.boundary import Shape

#: Even the brightest source differs from the smooth field by about this share of its PSF.
MODEL_FLOOR = 0.03


@dataclass(frozen=True)
class Stamps:
    """Sources, each alone, centred and at unit flux.

    ``variance`` is that of their pixels' noise. ``doubt`` adds the roughness of their background.
    ``misfit`` is what a field did not predict of each. It lessens the weight too.
    """

    places: np.ndarray
    images: np.ndarray
    variance: np.ndarray
    doubt: np.ndarray
    misfit: np.ndarray

    def __getitem__(self, which: np.ndarray) -> "Stamps":
        return Stamps(*(values[which] for values in vars(self).values()))

    @property
    def weights(self) -> np.ndarray:
        size = self.images[0].size
        power = abs(energy(self.images) - self.variance * size)
        if self.images.ndim == 3:  # A source lights about 200 pixels of its box.
            return 1 / (self.doubt * 200 + self.misfit + MODEL_FLOOR**2 * np.median(power))
        # A volume's are cut to the core, and may be too few for a median.
        return 1 / (self.variance * size + MODEL_FLOOR**2 * power[self.variance.argmin()])

    def support(self) -> np.ndarray:
        """The square within which the sources together show light above their noise."""
        mean, size = np.average(self.images, 0, 1 / self.doubt), self.images.shape[1]
        ring = abs(np.indices(mean.shape) - size // 2).max(0)
        light, pixels = np.bincount(ring.ravel(), mean.ravel()), np.bincount(ring.ravel())
        faint = light < 3 * np.sqrt(pixels / (1 / self.doubt).sum())
        # A faint ring counts only outside half of the light, since a PSF may be hollow.
        lost = faint & (light.cumsum() > 0.5 * light.sum())
        return ring <= max(lost.argmax() if lost.any() else size, 2)


def shifted(stamps: np.ndarray, offsets: np.ndarray, box: Shape | None = None) -> np.ndarray:
    """Stamps moved by fractions of a pixel, without the blur of interpolation.

    Along each axis, a phase ramp is a circulant matrix. With ``box``, only the `middle` is made.
    """
    for axis, (size, kept) in enumerate(
        zip(stamps.shape[1:], box or stamps.shape[1:], strict=True)
    ):
        kernels = fft.irfft(np.exp(-2j * np.pi * offsets[:, [axis]] * fft.rfftfreq(size)), size)
        lags = np.arange(kept) + (size - kept) // 2 - np.arange(size)[:, None]
        matrices = np.ascontiguousarray(kernels[:, lags], stamps.dtype)
        # The first axis of the box comes out as its last, so that each has its turn.
        moved = stamps.reshape(len(stamps), size, -1).mT @ matrices
        stamps = moved.reshape(len(moved), *stamps.shape[2:], kept)
    return stamps


def middle(stamps: np.ndarray, box: Shape) -> np.ndarray:
    """A view of the smaller ``box`` with the same centre."""
    sides = zip(stamps.shape[-len(box) :], box, strict=True)
    index: Any = ..., *(slice((n - k) // 2, (n + k) // 2) for n, k in sides)
    return stamps[index]


def reboxed(stamps: np.ndarray, box: Shape) -> np.ndarray:
    """In another ``box`` with the same centre, and with zeros where that is larger."""
    more = np.subtract(box, stamps.shape[1:]).clip(0) // 2
    return middle(
        np.pad(stamps, [(0, 0), *zip(more, more, strict=True)]) if more.any() else stamps, box
    )


def each(values: np.ndarray | list, stamps: np.ndarray) -> np.ndarray:
    """One value a stamp, shaped to broadcast against them."""
    return np.asarray(values, stamps.dtype).reshape(-1, *(1 for _ in spatial_axes(stamps)))


def energy(stamps: np.ndarray) -> np.ndarray:
    return np.square(stamps).sum(spatial_axes(stamps), float)


def smoothed(stamps: np.ndarray, width: float) -> np.ndarray:
    return ndimage.gaussian_filter(stamps, width, axes=spatial_axes(stamps))


def profiles(stamps: np.ndarray) -> list[np.ndarray]:
    """For each axis, the ``(n, side)`` sums over all the others."""
    axes = spatial_axes(stamps)
    return [stamps.sum(tuple(other for other in axes if other != axis)) for axis in axes]


def centroids(psfs: np.ndarray) -> np.ndarray:
    moments = [p @ (np.arange(p.shape[1]) - p.shape[1] // 2) / p.sum(1) for p in profiles(psfs)]
    return np.stack(moments, 1)


def crest(image: np.ndarray, share: float) -> np.ndarray:
    """How far the region around the brightest pixel stands above ``share`` of that pixel."""
    above = image - share * image.max()
    labels, _ = ndimage.label(above >= 0, np.ones((3,) * image.ndim))
    return np.where(labels == labels.flat[image.argmax()], above, 0)


def fwhm(image: np.ndarray) -> tuple[float, ...]:
    """For each axis, the length over which the brightest pixel across it is above half the peak.

    Unlike a line through the peak, this follows a PSF that is tilted or bent.
    """
    widths = []
    for axis, size in enumerate(image.shape):
        profile = np.pad(np.moveaxis(image, axis, 0).reshape(size, -1).max(1), 1)
        fine = ndimage.map_coordinates(profile, [np.arange(0, size + 1, 0.02)], float)
        widths.append(0.02 * np.count_nonzero(crest(fine, 0.5)))
    return tuple(widths)


def enclosing(psf: np.ndarray, in_depth: float, in_width: float) -> Shape:
    """The box, square from above, that holds these shares of a 3-D PSF's light."""
    planes, rows, cols = (abs(np.arange(n) - n // 2) for n in psf.shape)
    depth, radius = (
        int(np.searchsorted(np.bincount(far.ravel(), light.ravel()).cumsum(), share * psf.sum()))
        for far, light, share in (
            (planes, psf.sum((1, 2)), in_depth),
            (np.maximum(rows[:, None], cols), psf.sum(0), in_width),
        )
    )
    # Two more voxels each way hold the rest of a compact PSF.
    return tuple(np.minimum(2 * np.array([depth, radius, radius]) + 5, psf.shape).tolist())


def nearest_positive(psfs: np.ndarray) -> np.ndarray:
    """The nearest to these unit-sum PSFs that are not negative. Clipping leaves a pedestal."""
    ranked = -np.sort(-psfs.reshape(len(psfs), -1))
    levels = ((ranked.cumsum(1) - 1) / np.arange(1, ranked.shape[1] + 1)).max(1).clip(0)
    return (psfs - each(levels, psfs)).clip(0)
