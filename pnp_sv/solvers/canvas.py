"""Resampling of a scene to an image at a stated resolution, on the scene's pixels or finer ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse, spatial, special
from torch import Tensor

from pnp_sv.base.filters import FWHM_PER_SIGMA, maximum_filter, ramp
from pnp_sv.base.gradients import apply_linear
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.model import ForwardModel

_GAUSSIAN_REACH = 3.5  # A Gaussian is cut off this many standard deviations from its centre.
_LANCZOS_REACH = 4
# The remaining constants are heuristics. Between these σ, in pixels, a Gaussian becomes wide enough
# to show a position between two pixels. A narrower spot is shared linearly between those two, and
# below the first σ, points stay as they were fitted.
_WELL_SAMPLED_SIGMA = 0.3, 0.5
# Between these variances, in pixels², a source's fitted size turns from that of a point between
# pixels to a real size, which its spot keeps.
_RESOLVED_VARIANCE = 0.35, 0.9
_POINT_WINDOW = 1.5  # A Gaussian of this σ covers the pixels of a fitted point.


@dataclass(frozen=True, eq=False)
class Canvas:
    """The pixels of an image, given along each axis by their ``positions`` in the scene's pixels.

    They lie 1 / ``binning`` apart. Beyond its ends the scene is mirrored, or is ``circular``.
    """

    positions: Sequence[np.ndarray]
    binning: Sequence[int]
    circular: bool = False

    @classmethod
    def over(
        cls, model: ForwardModel, pixels: Sequence[np.ndarray], binning: Sequence[int]
    ) -> Self:
        """Build the canvas of a sensor's ``pixels``, whose bins are the frame of ``model``."""
        corner = [span.start for span in model.frame_box([0] * len(pixels))] or [0] * len(pixels)
        positions = [
            (indices + 0.5) / factor - 0.5 + first
            for indices, factor, first in zip(pixels, binning, corner, strict=True)
        ]
        return cls(positions, binning, model.circular)

    def interpolate(self, scene: Tensor) -> Tensor:
        """Resample a ``(C, *space)`` scene with Lanczos' kernel, which keeps it sharp."""
        for axis, factor in enumerate(self.binning):
            scene = self._resample(scene, axis, _lanczos, _LANCZOS_REACH if factor > 1 else 0)
        return scene

    def draw(self, scene: Tensor, widths: ArrayLike, points: Tensor | None = None) -> Tensor:
        """Resample a ``(C, *space)`` scene and its ``points`` through a Gaussian of these FWHM."""
        sigmas = np.divide(widths, FWHM_PER_SIGMA)
        if points is not None and (sigmas * self.binning).min() < _WELL_SAMPLED_SIGMA[0]:
            scene, points = scene + points, None
        if points is not None:
            share = _share_left_in_scene(scene.detach().numpy(), points.numpy())
            leftover = points * torch.from_numpy(share)
            scene, points = scene - leftover, points + leftover
        for axis, sigma in enumerate(sigmas.tolist()):
            reach = min(round(_GAUSSIAN_REACH * sigma), 2 * scene.shape[axis + 1])
            kernel = _gaussian if self.binning[axis] == 1 else _blurred_triangle
            scene = self._resample(scene, axis, partial(kernel, sigma=sigma), reach)
        if points is None:
            return scene
        return scene + torch.from_numpy(self._draw_points(points.numpy(), sigmas))

    def _resample(
        self, image: Tensor, axis: int, kernel: Callable[[np.ndarray], np.ndarray], reach: int
    ) -> Tensor:
        """Resample one spatial axis, with a normalised kernel of ``reach`` pixels each way."""
        positions, length = self.positions[axis], image.shape[axis + 1]
        sources = positions.round().astype(int) + np.arange(-reach, reach + 1)[:, None]
        taps = kernel(sources - positions) if reach else np.ones(sources.shape)
        mirrored = np.minimum(sources % (2 * length), (-1 - sources) % (2 * length))
        indices = sources % length if self.circular else mirrored
        row_starts = len(sources) * np.arange(len(positions) + 1)
        entries = (taps / taps.sum(0)).T.ravel(), indices.T.ravel(), row_starts
        matrix = sparse.csr_array(entries, (len(positions), length))
        lines = image.movedim(axis + 1, 0)
        resampled = apply_linear(matrix.dot, matrix.T.dot, lines.flatten(1))
        return resampled.view(-1, *lines.shape[1:]).movedim(0, axis + 1)

    def _draw_points(self, points: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
        """Draw each source of a ``(C, H, W)`` scene as a Gaussian. Channels share its centre."""
        fluxes, centroids, variances = _source_moments(points)
        sizes = np.sqrt(variances * ramp(variances, *_RESOLVED_VARIANCE))
        (rows, row_profiles), (columns, column_profiles) = (
            self._spot_profiles(axis, centroids[:, axis], np.hypot(sigma, sizes))
            for axis, sigma in enumerate(sigmas)
        )
        image = np.zeros((len(points), *map(len, self.positions)))
        for plane, flux in zip(image, fluxes, strict=True):
            spots = np.einsum("n,ni,nj->nij", flux, row_profiles, column_profiles)
            np.add.at(plane, (rows[:, :, None], columns[:, None]), spots)
        return image

    def _spot_profiles(
        self, axis: int, centres: np.ndarray, sigmas: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the ``(spots, pixels)`` indices and values of Gaussians along one axis.

        ``centres`` and ``sigmas`` are in the scene's pixels.
        """
        length, factor = len(self.positions[axis]), self.binning[axis]
        centres = (centres - self.positions[axis][0]) * factor
        sigmas = sigmas * factor
        reach = min(round(_GAUSSIAN_REACH * sigmas.max(initial=0)), length)
        indices = centres.round().astype(int)[:, None] + np.arange(-reach, reach + 1)
        profiles = factor * _unit_profiles(indices - centres[:, None], sigmas[:, None])
        if self.circular:
            indices = indices % length
        inside = (indices >= 0) & (indices < length)
        return indices.clip(0, length - 1), profiles * inside


def _share_left_in_scene(scene: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Estimate, by local regression, the multiple of each point that the extended scene holds.

    Drawn apart from the point's own spot, that light would leave a ring.
    """
    scene_detail = scene - smooth(scene, _POINT_WINDOW)
    point_detail = points - smooth(points, _POINT_WINDOW)
    covariance = smooth(scene_detail * point_detail, _POINT_WINDOW)
    variance = smooth(point_detail**2, _POINT_WINDOW)
    return (covariance / (variance + 1e-300)).clip(-0.5, 0.5)


def _source_moments(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the ``(C, n)`` fluxes, ``(n, axes)`` centroids and ``(n,)`` variances along an axis.

    Each pixel of the ``points`` belongs to the source at its nearest peak.
    """
    light = points.sum(0)
    pixels = np.argwhere(light > 0)
    peaks = np.argwhere((light > 0) & (light == maximum_filter(light, 1)))
    if not len(pixels):
        return np.zeros((len(points), 0)), peaks, np.zeros(0)
    _, sources = spatial.KDTree(peaks).query(pixels)
    values = points[:, *pixels.T]
    fluxes = np.array([np.bincount(sources, channel) for channel in values])
    shares = values.sum(0) / fluxes.sum(0)[sources]
    centroids = np.transpose([np.bincount(sources, along * shares) for along in pixels.T])
    variances = np.bincount(sources, shares * np.square(pixels - centroids[sources]).mean(1))
    return fluxes, centroids, variances


def _unit_profiles(distances: np.ndarray, sigma: np.ndarray) -> np.ndarray:
    """Return profiles of unit sum, at the ``(spots, pixels)`` distances from their centres."""
    gaussian = _gaussian(distances, sigma)
    linear = (1 - abs(distances)).clip(0)
    share = ramp(sigma, *_WELL_SAMPLED_SIGMA)
    return share * gaussian / gaussian.sum(1, keepdims=True) + (1 - share) * linear


def _gaussian(distance: np.ndarray, sigma: np.ndarray | float) -> np.ndarray:
    return np.exp(-np.square(distance / sigma) / 2)


def _blurred_triangle(distance: np.ndarray, sigma: float) -> np.ndarray:
    """Linear interpolation's kernel, blurred by a Gaussian to the standard deviation ``sigma``.

    It is nearly a Gaussian, but its spectrum has double zeros at the multiples of the sampling
    rate. A plain Gaussian would leave a ripple with the bins' period on every slope.
    """
    blur = max(sigma**2 - 1 / 6, 1e-6) ** 0.5
    # The triangle is two unit boxes, so this is the second difference of a double integral.
    z = (np.array([1, 0, -1]) - abs(distance)[..., None]) / blur
    integral = z * special.ndtr(z) + _gaussian(z, 1) / np.sqrt(2 * np.pi)
    return blur * integral @ np.array([1, -2, 1])


def _lanczos(distance: np.ndarray) -> np.ndarray:
    return np.sinc(distance) * np.sinc(distance / _LANCZOS_REACH) * (abs(distance) < _LANCZOS_REACH)
