"""From a solution to a picture at a stated resolution, on the solution's pixels or finer ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import spatial
from torch import Tensor

from pnp_sv.base.filters import FWHM, maximum_filter, ramp, smooth
from pnp_sv.physics.model import ForwardModel

# A Gaussian is cut off this many standard deviations from its centre.
_GAUSSIAN_REACH = 3.5
_LANCZOS_REACH = 4
# Between these σ, in pixels, a Gaussian becomes wide enough to show a place between two pixels. A
# narrower spot is shared between those two. Below the first, points stay as they were fitted.
_NARROW = 0.3, 0.5
# Between these variances, in pixels², a source's fitted size turns from that of a point between
# pixels to one that the data cannot rule out, and which its spot keeps.
_SIZED = 0.35, 0.9
_POINT = 1.5  # The σ of a Gaussian that covers the pixels of a fitted point.


@dataclass(frozen=True, eq=False)
class Canvas:
    """The pixels of a picture: along each axis, their ``places`` among the pixels of the scene.

    They lie 1 / ``binning`` apart. Beyond its ends the scene is mirrored, or is ``circular``.
    """

    places: Sequence[np.ndarray]
    binning: Sequence[int]
    circular: bool = False

    @classmethod
    def over(
        cls, model: ForwardModel, pixels: Sequence[np.ndarray], binning: Sequence[int]
    ) -> Self:
        """For the ``pixels`` of a sensor, whose bins are those of the frame of ``model``."""
        corner = [span.start for span in model.box([0] * len(pixels))] or [0] * len(pixels)
        axes = zip(pixels, binning, corner, strict=True)
        places = [(own + 0.5) / factor - 0.5 + first for own, factor, first in axes]
        return cls(places, binning, model.circular)

    def interpolated(self, scene: Tensor) -> Tensor:
        """A ``(C, *space)`` scene, as sharp as it is, by Lanczos' kernel."""
        for axis in range(len(self.places)):
            scene = self._resampled(
                scene, axis, _lanczos, _LANCZOS_REACH * (self.binning[axis] > 1)
            )
        return scene

    def drawn(self, scene: Tensor, widths: ArrayLike, points: Tensor | None = None) -> Tensor:
        """A ``(C, *space)`` scene and its ``points``, through a Gaussian of these FWHM."""
        sigmas = np.divide(widths, FWHM)
        if points is not None and (sigmas * self.binning).min() < _NARROW[0]:
            scene, points = scene + points, None
        if points is not None:
            moved = points * torch.from_numpy(_likeness(scene.detach().numpy(), points.numpy()))
            scene, points = scene - moved, points + moved
        for axis, sigma in enumerate(sigmas.tolist()):
            reach = min(round(_GAUSSIAN_REACH * sigma), 2 * scene.shape[axis + 1])
            scene = self._resampled(scene, axis, partial(_gaussian, sigma=sigma), reach)
        if points is None:
            return scene
        return scene + torch.from_numpy(self._spots(points.numpy(), sigmas))

    def _resampled(
        self, image: Tensor, axis: int, kernel: Callable[[np.ndarray], np.ndarray], reach: int
    ) -> Tensor:
        places, n = self.places[axis], image.shape[axis + 1]
        sources = places.round().astype(int) + np.arange(-reach, reach + 1)[:, None]
        taps = kernel(sources - places) if reach else np.ones(sources.shape)
        weights = image.new_tensor(taps / taps.sum(0))
        weights = weights.view(*sources.shape, *(1,) * (image.ndim - 2 - axis))
        mirrored = np.minimum(sources % (2 * n), (-1 - sources) % (2 * n))
        indices = torch.from_numpy(sources % n if self.circular else mirrored)
        total = weights[0] * image.index_select(axis + 1, indices[0])
        for weight, index in zip(weights[1:], indices[1:], strict=True):
            total.addcmul_(weight, image.index_select(axis + 1, index))
        return total

    def _spots(self, points: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
        """Each point of a ``(C, H, W)`` scene as one Gaussian, at its centroid in all channels."""
        fluxes, centroids, variances = _sources(points)
        sizes = np.sqrt(variances * ramp(variances, *_SIZED))
        pixels, profiles = [], []
        axes = zip(centroids.T, self.places, self.binning, sigmas, strict=True)
        for centres, places, factor, sigma in axes:
            centres, own = (centres - places[0]) * factor, np.hypot(sigma, sizes) * factor
            reach = min(round(_GAUSSIAN_REACH * own.max(initial=0)), len(places))
            near = centres.round().astype(int)[:, None] + np.arange(-reach, reach + 1)
            profile = factor * _spot(near - centres[:, None], own[:, None])
            near = near % len(places) if self.circular else near
            profiles.append(profile * ((near >= 0) & (near < len(places))))
            pixels.append(near.clip(0, len(places) - 1))
        picture = np.zeros((len(points), *map(len, self.places)))
        for plane, flux in zip(picture, fluxes, strict=True):
            spots = np.einsum("n,ni,nj->nij", flux, *profiles)
            np.add.at(plane, (pixels[0][:, :, None], pixels[1][:, None]), spots)
        return picture


def _likeness(scene: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The share of each point that the extended ``scene`` holds in that point's very shape.

    Drawn apart from the point's own spot, it would leave a ring. It is found by local regression.
    """
    held, pattern = (part - smooth(part, _POINT) for part in (scene, points))
    share = smooth(held * pattern, _POINT) / (smooth(pattern**2, _POINT) + 1e-300)
    return share.clip(-0.5, 0.5)


def _sources(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ``(C, n)`` fluxes, ``(n, axes)`` centroids and ``(n,)`` variances along an axis.

    Each pixel belongs to its nearest peak.
    """
    light = points.sum(0)
    lit, peaks = (
        np.argwhere(light > 0),
        np.argwhere((light > 0) & (light == maximum_filter(light, 1))),
    )
    if not len(lit):
        return np.zeros((len(points), 0)), peaks, np.zeros(0)
    owners, values = spatial.KDTree(peaks).query(lit)[1], points[:, *lit.T]
    fluxes = np.array([np.bincount(owners, own) for own in values])
    shares = values.sum(0) / fluxes.sum(0)[owners]
    centroids = np.transpose([np.bincount(owners, own * shares) for own in lit.T])
    variances = np.bincount(owners, shares * np.square(lit - centroids[owners]).mean(1))
    return fluxes, centroids, variances


def _spot(distances: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Profiles of unit sum, at the ``(spots, pixels)`` distances from their centres."""
    gaussian, shared = _gaussian(distances, sigma), (1 - abs(distances)).clip(0)
    wide = ramp(sigma, *_NARROW)
    return wide * gaussian / gaussian.sum(1, keepdims=True) + (1 - wide) * shared


def _gaussian(distance: np.ndarray, sigma: np.ndarray | float) -> np.ndarray:
    return np.exp(-np.square(distance / sigma) / 2)


def _lanczos(distance: np.ndarray) -> np.ndarray:
    return np.sinc(distance) * np.sinc(distance / _LANCZOS_REACH) * (abs(distance) < _LANCZOS_REACH)
