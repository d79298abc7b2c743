"""The parts of the noise's covariance that lie off its diagonal, as operators on a residual.

    V = D^½ (√a K √a + 1 − a) D^½ + stripes

D holds each pixel's variance, and a is the share of it that is the sensor's noise, whose
correlation is K. The rest is the operator's error, which is taken as white.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from pnp_sv.base.gradients import without_gradient
from pnp_sv.sensor.correlation import Correlation

# At least this share of the variance counts as white, since a fitted spectrum is least certain
# where it is lowest.
_WHITE = 0.5
# The spectrum of the lines' means is averaged over this many frequencies.
_AVERAGED = 17
# Deblurring raises the rms difference between the colours by less than this factor.
_COLOUR_GAIN = 10


@dataclass(frozen=True, eq=False)
class CorrelatedNoise:
    """√a K √a + 1 − a, where K has a largest eigenvalue of 1 and ``share`` is a."""

    correlation: Correlation
    share: Tensor

    @classmethod
    def of(cls, correlation: Correlation, share: Tensor) -> Self | None:
        """None if the noise is white."""
        return cls(correlation, (1 - _WHITE) * share) if correlation.peak > 1 else None

    def __call__(self, u: Tensor) -> Tensor:
        root, colours = self.share.sqrt(), self.correlation.colours
        mixed = root * u
        for axis, covariance in enumerate(self.correlation.autocovariances, 2):
            mixed = _filtered(mixed, covariance, axis)
        if colours:
            mixed = (1 - colours) * mixed + colours * mixed.sum(1, keepdim=True)
            mixed = mixed / (1 + (u.shape[1] - 1) * colours)
        return (root * mixed).addcmul(1 - self.share, u)


def with_measured_colour(scene: Tensor, picture: np.ndarray) -> Tensor:
    """A ``(C, *space)`` scene with no more colour than its measured ``picture`` can hold.

    Noise that the colours share leaves their differences known far better than the least white
    share of the covariance allows. A prior would add a tint of its own there.
    """
    gray = scene.mean(0)
    measured, drawn = (
        picture.var(0).mean() ** 0.5,
        without_gradient((scene - gray).square().mean().sqrt()),
    )
    return gray + (scene - gray) * min(_COLOUR_GAIN * measured / (drawn + 1e-300), 1)


def _filtered(image: Tensor, taps: np.ndarray, axis: int) -> Tensor:
    """The correlation with symmetric ``taps`` along one axis, with zeros beyond the image."""
    reach, length = len(taps) // 2, image.shape[axis]
    padded = F.pad(image, [0, 0] * (image.ndim - 1 - axis) + [reach, reach])
    total = torch.zeros_like(image)
    for start in np.flatnonzero(abs(taps) > 1e-4).tolist():
        total.add_(padded.narrow(axis, start, length), alpha=float(taps[start]))
    return total


@dataclass(frozen=True, eq=False)
class Stripes:
    """An offset that each line across an axis has, as a term of low rank in the covariance.

    By Woodbury's identity, a fit under that term is a fit of the residual less the offsets that it
    is expected to hold. Those are a filter of the lines' means. They are found anew for each
    estimate, so the lines and points of a scene are never taken for offsets once they are fitted.

    Attributes:
        gains: For each axis that has stripes, their share of the power at each frequency.
        shared: Whether all channels of a line have one offset, as the colours of a mosaic do.
    """

    gains: dict[int, Tensor]
    shared: bool

    @classmethod
    def of(cls, y: Tensor, deviations: np.ndarray, shared: bool = False) -> Self | None:
        """``deviations`` are those of the offsets, as ``(C or 1, axes)``. None if all are 0."""
        gains = {}
        for axis, own in enumerate(deviations.T, 2):
            if own.any():
                means = y.detach().mean(_along(y, axis, shared), keepdim=True)
                power = _spectrum(means, axis).abs().square().cpu().numpy() / (2 * y.shape[axis])
                power = ndimage.uniform_filter1d(power, _AVERAGED, axis)
                variance = np.square(own).reshape(-1, *(1,) * (y.ndim - 2))
                gains[axis] = y.new_tensor(variance / np.maximum(power, variance + 1e-30))
        return cls(gains, shared) if gains else None

    def removed(self, residual: Tensor, weights: Tensor) -> Tensor:
        """The ``residual`` less its expected offsets."""
        weights = weights.expand_as(residual)
        for axis, gain in self.gains.items():
            along, n = _along(residual, axis, self.shared), residual.shape[axis]
            total = weights.sum(along, keepdim=True).clamp_min(1e-6)
            means = (weights * residual).sum(along, keepdim=True) / total
            offsets = torch.fft.irfft(gain * _spectrum(means, axis), 2 * n, axis)
            residual = residual - offsets.narrow(axis, 0, n)
        return residual


def _along(image: Tensor, axis: int, shared: bool) -> list[int]:
    """The axes over which one line across ``axis`` extends."""
    return [other for other in range(1 if shared else 2, image.ndim) if other != axis]


def _spectrum(profile: Tensor, axis: int) -> Tensor:
    """That of a profile and its mirror image, which has no step between its ends."""
    return torch.fft.rfft(torch.cat([profile, profile.flip(axis)], axis), dim=axis)
