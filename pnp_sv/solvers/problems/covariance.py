"""The parts of the noise's covariance V, as maps and as operators on a residual.

    V = D^½ (√a K √a + 1 − a) D^½ + stripes

The diagonal D holds each pixel's variance. The share a of it is the sensor's noise, whose
correlation is K. The rest is the error of the PSF model, which is taken as white.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from pnp_sv.base.devices import tensor_like
from pnp_sv.physics.data_step import safe_ratio
from pnp_sv.physics.linear import Linear
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor.correlation import NoiseCorrelation

# At least this share of the variance counts as white, since a fitted spectrum is least certain
# where it is lowest. The value is a heuristic.
_LEAST_WHITE_SHARE = 0.5
# The periodogram of the lines' means is averaged over this many frequencies, also a heuristic.
_PERIODOGRAM_WINDOW = 17


def over_weights(rho: Tensor | float, weights: Tensor) -> Tensor:
    """Return ρ / weights. It is infinite where a pixel is left out, and has no gradient there."""
    return torch.where(weights > 0, safe_ratio(tensor_like(rho, weights), weights), torch.inf)


@dataclass(frozen=True, eq=False)
class NoiseMap:
    """The noise's standard deviation over its typical value, as it follows the brightness."""

    on_sensor: Tensor
    model: ForwardModel

    @cached_property
    def on_scene(self) -> Tensor:
        return self.model.to_scene(self.on_sensor)


@dataclass(frozen=True, eq=False)
class CorrelatedNoise:
    """The operator √a K √a + 1 − a, where K has a largest eigenvalue of 1 and ``share`` is a."""

    correlation: NoiseCorrelation
    share: Tensor

    @classmethod
    def of(cls, correlation: NoiseCorrelation, share: Tensor) -> Self:
        """``share`` is the sensor's part of each pixel's variance. The rest is white."""
        return cls(correlation, (1 - _LEAST_WHITE_SHARE) * share)

    def __call__(self, u: Tensor) -> Tensor:
        root = self.share.sqrt()
        correlated = root * u
        for axis, autocovariance in enumerate(self.correlation.autocovariances, 2):
            correlated = _filter_along(correlated, autocovariance, axis)
        if between_colours := self.correlation.between_colours:
            common = correlated.sum(1, keepdim=True)
            correlated = (1 - between_colours) * correlated + between_colours * common
            correlated = correlated / (1 + (u.shape[1] - 1) * between_colours)
        return (root * correlated).addcmul(1 - self.share, u)


@dataclass(frozen=True, eq=False)
class Stripes:
    """An offset that each row, column or plane has, as a term of low rank in the covariance.

    By Woodbury's identity, a fit under that term is a fit of the residual less the offsets that it
    is expected to hold. Those offsets are a Wiener filter of the lines' means. They are found anew
    for each estimate, so that once the lines and points of a scene are fitted, they are never taken
    for offsets.

    Attributes:
        gains: For each axis that has stripes, their share of the power at each frequency.
        shared: Whether all channels of a line have one offset, as the colours of a mosaic do.
    """

    gains: dict[int, Tensor]
    shared: bool

    @classmethod
    def of(cls, y: Tensor, deviations: np.ndarray, shared: bool = False) -> Self | None:
        """Build the filters from the ``(C or 1, axes)`` standard deviations of the offsets.

        Return None if all are 0.
        """
        gains = {}
        for axis, deviation in enumerate(deviations.T, 2):
            if not deviation.any():
                continue
            means = y.detach().mean(_line_axes(y, axis, shared), keepdim=True)
            periodogram = _mirrored_spectrum(means, axis).abs().square().cpu().numpy()
            periodogram = periodogram / (2 * y.shape[axis])
            power = ndimage.uniform_filter1d(periodogram, _PERIODOGRAM_WINDOW, axis)
            variance = np.square(deviation).reshape(-1, *(1,) * (y.ndim - 2))
            gains[axis] = y.new_tensor(variance / np.maximum(power, variance + 1e-30))
        return cls(gains, shared) if gains else None

    def subtracted_from(self, residual: Tensor, weights: Tensor) -> Tensor:
        """Return the ``residual`` less the offsets that it is expected to hold."""
        weights = weights.expand_as(residual)
        for axis, gain in self.gains.items():
            line_axes = _line_axes(residual, axis, self.shared)
            line_weights = weights.sum(line_axes, keepdim=True).clamp_min(1e-6)
            means = (weights * residual).sum(line_axes, keepdim=True) / line_weights
            length = residual.shape[axis]
            offsets = torch.fft.irfft(gain * _mirrored_spectrum(means, axis), 2 * length, axis)
            residual = residual - offsets.narrow(axis, 0, length)
        return residual


def noise_covariance(rho: float, weights: Tensor, correlation: Linear | None) -> Linear:
    """Return ρ V without its stripes, as an operator. It is 0 at the pixels that are left out."""
    variance = safe_ratio(tensor_like(rho, weights), weights)
    if correlation is None:
        return variance.mul
    deviation = (variance + 1e-30).sqrt()
    return lambda u: deviation * correlation(deviation * u)


def _filter_along(image: Tensor, taps: np.ndarray, axis: int) -> Tensor:
    """Correlate with symmetric ``taps`` along one axis, with zeros beyond the image."""
    reach = len(taps) // 2
    padded = F.pad(image, [0, 0] * (image.ndim - 1 - axis) + [reach, reach])
    total = torch.zeros_like(image)
    for start in np.flatnonzero(abs(taps) > 1e-4).tolist():
        total.add_(padded.narrow(axis, start, image.shape[axis]), alpha=float(taps[start]))
    return total


def _line_axes(image: Tensor, axis: int, shared: bool) -> list[int]:
    """Return the axes over which an offset is constant, if the offsets vary along ``axis``."""
    return [other for other in range(1 if shared else 2, image.ndim) if other != axis]


def _mirrored_spectrum(profile: Tensor, axis: int) -> Tensor:
    """Transform a profile joined to its mirror image, which has no step between its ends."""
    return torch.fft.rfft(torch.cat([profile, profile.flip(axis)], axis), dim=axis)
