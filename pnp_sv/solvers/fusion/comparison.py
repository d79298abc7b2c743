"""The comparison of two frames, each blurred by the PSFs of the other.

Blurs commute, so two frames of one scene are equal once each is blurred by the other's PSFs:

    A₁ yₖ = gain · Aₖ y₁ + background + noise,    where Aₖ includes the shift.

No scene has to be estimated for that, and a lopsided PSF is not taken for a shift. The constants of
this module are heuristics.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.filters import spatial_axes
from pnp_sv.kernels.smoothing import smooth
from pnp_sv.physics.composite import Moved
from pnp_sv.physics.model import ForwardModel
from pnp_sv.sensor.sample import MIN_FLAT_FIELD
from pnp_sv.solvers.averages import local_mean
from pnp_sv.solvers.measurement import FrameMeasurement

# The background is the mean difference over about this many pixels each way.
_BACKGROUND_REACH = 32
# The residual is expected to have up to this many times the noise's power, plus this share of the
# detail's power, which is what PSFs with an error of 5% leave.
_NOISE_ALLOWANCE = 4
_PSF_ERROR_ALLOWANCE = 0.05**2
# Frames agree where they differ by less than this share of their detail's power.
_AGREEMENT_LIMIT = 0.2
# A pixel is compared while it gets no more than about this share of its light from pixels that were
# not measured. Those are inpainted well, but a clipped one can be wrong by so many times as much.
_MOST_MISSING = 0.05
_CLIPPED_PENALTY = 30.0
_REWEIGHTINGS = 3
#: No variance is taken to be lower than this, in a range of 1.
LEAST_VARIANCE = 1e-8


@dataclass(frozen=True, eq=False)
class SmoothedFrame:
    """A frame as a flat-fielded picture in about [0, 1], smoothed by a Gaussian of σ ``width``."""

    frame: FrameMeasurement
    width: float

    @cached_property
    def picture(self) -> np.ndarray:
        frame, sample = self.frame, self.frame.sample
        light = (frame.corrected.light + sample.point_light) / sample.model.gain
        flat_fielded = light / sample.flat_field.clip(MIN_FLAT_FIELD)
        return smooth((flat_fielded - frame.low) / frame.span, self.width)

    @cached_property
    def variance(self) -> np.ndarray:
        """The variance of the picture's pixels before they were smoothed."""
        frame = self.frame
        unit = frame.unit * frame.sample.flat_field.clip(MIN_FLAT_FIELD)
        variance = frame.corrected.noise_variance / unit**2
        return smooth(variance, 2 * self.width)

    @cached_property
    def missing(self) -> np.ndarray:
        """The share of each smoothed pixel that was not measured. Clipped pixels count for more."""
        sample = self.frame.sample
        return smooth(~sample.measured + _CLIPPED_PENALTY * sample.clipped, self.width)

    @cached_property
    def psfs(self) -> np.ndarray:
        """A list of PSFs from all over the field, each with a sum of 1."""
        psfs = self.frame.sample.model.psfs
        psfs = psfs.reshape(-1, *psfs.shape[1 - self.picture.ndim :])
        return psfs / psfs.sum(spatial_axes(psfs), keepdims=True).clip(1e-30)

    @cached_property
    def noise_gain(self) -> float:
        """The share of white noise's power that the smoothing and the sharpest PSF leave."""
        padded = np.pad(self.psfs, [(0, 0)] + [(round(2 * self.width),) * 2] * (self.psfs.ndim - 1))
        return float(np.square(smooth(padded, self.width)).sum(spatial_axes(padded)).max())

    @property
    def reach(self) -> int:
        """The radius in pixels of the finest detail that the smoothing and the PSF leave."""
        return round(self.noise_gain ** (-1 / (self.picture.ndim - 1)) / 2)


@dataclass(frozen=True, eq=False)
class Comparison:
    """Both sides of the equation at one shift, as ``(1, C, *space)`` tensors on the first frame.

    Attributes:
        first, other: Aₖ y₁ and A₁ yₖ, less their local means.
        validity: How far each pixel is made of pixels that both frames measured, from 0 to 1.
        reach: Local powers are averaged over this many pixels each way.
    """

    first: Tensor
    other: Tensor
    first_variance: Tensor
    other_variance: Tensor
    validity: Tensor
    gain: Tensor
    background: Tensor
    reach: int

    @classmethod
    def of(
        cls,
        first: SmoothedFrame,
        other: SmoothedFrame,
        shift: np.ndarray,
        gain: np.ndarray | None = None,
    ) -> "Comparison":
        """Fit the background, and the ``gain`` if it is not given, by reweighted least squares."""
        model, other_model = first.frame.sample.model, other.frame.sample.model
        shape = model.physics.shape
        first_blur = Moved(model.physics, 0 * shift, shape, model.gain)
        other_blur = Moved(other_model.physics, shift, shape, other_model.gain)
        placed, inside = other_blur.to_common_frame, other_blur.overlap

        first_side, first_missing = _blur(other_blur, first.picture, first.missing, model)
        missing = np.where(inside, placed(other.missing), 1)
        other_side, other_missing = _blur(first_blur, placed(other.picture), missing, model)
        both_missing = first_missing + other_missing
        validity = model.to_tensor(inside) / (1 + (both_missing / _MOST_MISSING) ** 4)
        variances = (
            model.to_tensor(other.noise_gain * first.variance + LEAST_VARIANCE),
            model.to_tensor(first.noise_gain * placed(other.variance) + LEAST_VARIANCE),
        )

        weights, reach = validity, max(first.reach, other.reach)
        for _ in range(_REWEIGHTINGS):
            first_mean = _weighted_background(first_side, weights)
            other_mean = _weighted_background(other_side, weights)
            sides = first_side - first_mean, other_side - other_mean
            if gain is None:
                slope = _deming_slope(*sides, *variances, weights)
            else:
                slope = model.to_tensor(gain)
            slope = slope.view(1, -1, *(1 for _ in shape))
            background = other_mean - slope * first_mean
            comparison = cls(*sides, *variances, validity, slope, background, reach)
            weights = comparison.robust_weights
        return comparison

    @cached_property
    def residual(self) -> Tensor:
        return self.other - self.gain * self.first

    @cached_property
    def residual_variance(self) -> Tensor:
        """The variance that the noise alone gives the residual."""
        return self.other_variance + self.gain**2 * self.first_variance

    @cached_property
    def residual_power(self) -> Tensor:
        return self._local_power(self.residual)

    @cached_property
    def expected_power(self) -> Tensor:
        """The `residual_power` that the noise and slightly wrong PSFs explain."""
        detail_power = self._local_power(self.gain * self.first)
        return _NOISE_ALLOWANCE * self.residual_variance + _PSF_ERROR_ALLOWANCE * detail_power

    @cached_property
    def robust_weights(self) -> Tensor:
        return self.validity / (self.expected_power + _NOISE_ALLOWANCE * self.residual_power)

    @cached_property
    def excess_power(self) -> Tensor:
        """The unexplained power. Where the frames cannot be compared, it is that found nearby."""
        excess = self.validity * (self.residual_power - self.expected_power).clamp_min(0)
        return excess + 2 * (1 - self.validity) * local_mean(excess, 2 * self.reach)

    @property
    def agrees(self) -> Tensor:
        """The mask of the pixels around which both frames show the same fine detail."""
        detail_power, difference_power = self._fine_powers
        unexplained = difference_power - 2 * self.residual_variance
        return (unexplained < _AGREEMENT_LIMIT * detail_power) & (self.gain > 0)

    def gauss_newton_step(self) -> np.ndarray:
        """Return the change of the shift that lessens the residual most, up to two pixels."""
        # The derivatives are those of the likeliest image that both sides have in common.
        first_share = self.gain * self.first_variance / self.residual_variance
        common = self.gain * (self.first + first_share * self.residual)
        axes = range(2, common.ndim)
        jacobian = torch.stack([_derivative(common, axis).flatten() for axis in axes])
        weighted = jacobian * self.robust_weights.flatten()
        hessian = (weighted @ jacobian.T).cpu().double().numpy()
        gradient = (weighted @ self.residual.flatten()).cpu().double().numpy()
        return -np.linalg.lstsq(hessian, gradient, rcond=1e-4)[0].clip(-2, 2)

    def count_patches(self, where: Tensor | bool = True) -> float:
        """Count the independent patches of detail above the noise, ``where`` a mask holds."""
        detail_power, _ = self._fine_powers
        counted = self.validity * (detail_power > _NOISE_ALLOWANCE * self.residual_variance) * where
        return float(counted.sum() / self.validity.max()) / self.reach ** (counted.ndim - 2)

    @cached_property
    def _fine_powers(self) -> tuple[Tensor, Tensor]:
        """The power of the finest detail of both sides together, and that of their difference."""
        first, other = (side - self._mean(side) for side in (self.gain * self.first, self.other))
        return self._local_power(first) + self._local_power(other), self._local_power(other - first)

    def _local_power(self, image: Tensor) -> Tensor:
        return self._mean(image**2)

    def _mean(self, image: Tensor) -> Tensor:
        return local_mean(self.validity * image, self.reach) / self._coverage

    @cached_property
    def _coverage(self) -> Tensor:
        return local_mean(self.validity, self.reach).clamp_min(1e-30)


def _blur(
    blur: Moved, picture: np.ndarray, missing: np.ndarray, model: ForwardModel
) -> tuple[Tensor, Tensor]:
    """Blur and flat-field a picture, and its ``missing`` share, which is 1 outside the frame."""
    scene = blur.margin.extend(model.to_tensor(picture), "edge")
    scene_missing = 1 + blur.margin.extend(model.to_tensor(missing - 1), "constant")
    batch = torch.cat([scene, scene_missing, torch.ones_like(scene)])
    blurred, blurred_missing, flat_field = blur.observe(batch).split(1)
    flat_field = flat_field.clamp_min(MIN_FLAT_FIELD)
    return blurred / flat_field, blurred_missing / flat_field


def _weighted_background(image: Tensor, weights: Tensor) -> Tensor:
    """Return a weighted local mean, which turns into the global one where there are no weights."""
    axes = tuple(range(2, image.ndim))

    def mean(values: Tensor) -> Tensor:
        return local_mean(values, _BACKGROUND_REACH) + 1e-3 * values.mean(axes, keepdim=True)

    return mean(weights * image) / mean(weights).clamp_min(1e-30)


def _deming_slope(
    a: Tensor, b: Tensor, variance_a: Tensor, variance_b: Tensor, weights: Tensor
) -> Tensor:
    """Return b over a in each channel by Deming's regression, which allows for the noise in both.

    A channel that is empty takes the slope of all together.
    """
    terms = a * a, a * b, b * b, variance_a, variance_b
    sums = torch.stack([(weights * term).flatten(2).sum(2)[0] for term in terms])
    sums = sums + 1e-3 * sums.mean(1, keepdim=True)
    aa, ab, bb, noise_a, noise_b = sums.clamp_min(1e-30)
    # The slope is that of the principal axis, once each side is in units of its noise.
    angle = torch.atan2(2 * ab / (noise_a.sqrt() * noise_b.sqrt()), aa / noise_a - bb / noise_b) / 2
    return (angle.tan() * (noise_b / noise_a).sqrt()).clamp(0, 1e6)


def _derivative(image: Tensor, axis: int) -> Tensor:
    return torch.gradient(image, dim=axis)[0] if image.shape[axis] > 1 else 0 * image
