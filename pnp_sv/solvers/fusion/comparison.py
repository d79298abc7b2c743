"""Two frames, each blurred by the PSFs of the other.

Blurs commute, so two frames of one scene are equal once each is blurred by the other's PSFs:

    A₁ yₖ = gain · Aₖ y₁ + ground + noise,    where Aₖ includes the shift.

No scene has to be estimated for that, and a lopsided PSF is not taken for a shift.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.filters import smooth, spatial_axes
from pnp_sv.physics.model import ForwardModel
from pnp_sv.physics.stacked import Moved
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.problem import local_mean

# The ground is the mean difference over about this many pixels each way.
_GROUND = 32
# A misfit is expected up to this many times the noise's power, plus this share of the detail's.
_CHANCE, _PSF_ERROR = 4, 0.05**2
# Frames agree where they differ by less than this share of their detail's power.
_AGREEING = 0.2
# A pixel is compared while it gets about this share of its light from pixels that were not
# measured. Those are filled in well, but a clipped one can be wrong by many times as much.
_UNKNOWN, _CLIPPED = 0.05, 30
LEAST_NOISE = 1e-8  # As a variance, in a range of 1.


@dataclass(frozen=True, eq=False)
class View:
    """A frame as a picture in about [0, 1], smoothed by a Gaussian of ``width``."""

    measurement: Measurement
    width: float

    @property
    def low(self) -> float:
        conditions = self.measurement.conditions
        return conditions.scale.low - conditions.camera.offset

    @cached_property
    def picture(self) -> np.ndarray:
        m = self.measurement
        light = (m.reading.light + m.sample.point_light) / m.sample.model.gain
        return smooth((light / m.sample.flat.clip(0.05) - self.low) / m.span, self.width)

    @cached_property
    def variance(self) -> np.ndarray:
        m = self.measurement
        return smooth(m.reading.noise / (m.unit * m.sample.flat.clip(0.05)) ** 2, 2 * self.width)

    @cached_property
    def doubt(self) -> np.ndarray:
        sample = self.measurement.sample
        return smooth(~sample.measured + float(_CLIPPED) * sample.clipped, self.width)

    @cached_property
    def psfs(self) -> np.ndarray:
        psfs = self.measurement.sample.model.psfs
        psfs = psfs.reshape(-1, *psfs.shape[1 - self.picture.ndim :])
        return psfs / psfs.sum(spatial_axes(psfs), keepdims=True).clip(1e-30)

    @cached_property
    def passed(self) -> float:
        """The share of white noise's power that the smoothing and the sharpest PSF leave."""
        padded = np.pad(self.psfs, [(0, 0)] + [(round(2 * self.width),) * 2] * (self.psfs.ndim - 1))
        return float(np.square(smooth(padded, self.width)).sum(spatial_axes(padded)).max())

    @property
    def reach(self) -> int:
        """The scale of the finest detail that is left."""
        return round(self.passed ** (-1 / (self.picture.ndim - 1)) / 2)


@dataclass(frozen=True, eq=False)
class Pair:
    """Both sides of the equation at one shift, as ``(1, C, *space)`` tensors on the first frame.

    Attributes:
        a, b: Aₖ y₁ and A₁ yₖ, less their local means.
        noise_a, noise_b: The variance of each.
        known: How far each pixel is made of pixels that both frames measured, from 0 to 1.
    """

    a: Tensor
    b: Tensor
    noise_a: Tensor
    noise_b: Tensor
    known: Tensor
    gain: Tensor
    ground: Tensor
    reach: int

    @classmethod
    def of(
        cls, first: View, other: View, shift: np.ndarray, gain: np.ndarray | None = None
    ) -> "Pair":
        """Fit the ground, and the ``gain`` if it is not given, by reweighted least squares."""
        model, theirs = first.measurement.sample.model, other.measurement.sample.model
        shape = model.physics.shape
        still = Moved(model.physics, 0 * shift, shape, model.gain)
        moved = Moved(theirs.physics, shift, shape, theirs.gain)
        a, doubt_a = _blurred(moved, first.picture, first.doubt, model)
        doubt = np.where(moved.inside, moved.placed(other.doubt), 1)
        b, doubt_b = _blurred(still, moved.placed(other.picture), doubt, model)
        weights = known = model.tensor(moved.inside) / (1 + ((doubt_a + doubt_b) / _UNKNOWN) ** 4)
        noise_a = model.tensor(other.passed * first.variance + LEAST_NOISE)
        noise_b = model.tensor(first.passed * moved.placed(other.variance) + LEAST_NOISE)
        for _ in range(3):
            mean_a, mean_b = _ground(a, weights), _ground(b, weights)
            sides = a - mean_a, b - mean_b, noise_a, noise_b
            own = _ratio(*sides, weights) if gain is None else model.tensor(gain)
            own = own.view(1, -1, *(1 for _ in shape))
            pair = cls(*sides, known, own, mean_b - own * mean_a, max(first.reach, other.reach))
            weights = pair.weights
        return pair

    @cached_property
    def residual(self) -> Tensor:
        return self.b - self.gain * self.a

    @cached_property
    def noise(self) -> Tensor:
        return self.noise_b + self.gain**2 * self.noise_a

    @cached_property
    def misfit(self) -> Tensor:
        return self._power(self.residual)

    @cached_property
    def allowed(self) -> Tensor:
        """The `misfit` that the noise and slightly wrong PSFs explain."""
        return _CHANCE * self.noise + _PSF_ERROR * self._power(self.gain * self.a)

    @cached_property
    def weights(self) -> Tensor:
        return self.known / (self.allowed + _CHANCE * self.misfit)

    @property
    def excess(self) -> Tensor:
        """Near a border, where the frames cannot be compared, it is that of the surroundings."""
        seen = self.known * (self.misfit - self.allowed).clamp_min(0)
        return seen + 2 * (1 - self.known) * local_mean(seen, 2 * self.reach)

    def step(self) -> np.ndarray:
        """The change of the shift that lessens the residual most, up to two pixels each way."""
        # The likeliest value that both sides have in common.
        common = self.gain * (self.a + self.gain * self.noise_a / self.noise * self.residual)
        axes = range(2, common.ndim)
        slopes = torch.stack([_slope(common, axis).flatten() for axis in axes])
        weighted = slopes * self.weights.flatten()
        sums = (weighted @ slopes.T, weighted @ self.residual.flatten())
        curvature, pull = (part.cpu().double().numpy() for part in sums)
        return -np.linalg.lstsq(curvature, pull, rcond=1e-4)[0].clip(-2, 2)

    def patches(self, where: Tensor | bool = True) -> float:
        """About how many independent patches of detail there are, ``where`` something holds."""
        clear = self.known * (self.fine[0] > _CHANCE * self.noise) * where
        return float(clear.sum() / self.known.max()) / self.reach ** (clear.ndim - 2)

    @property
    def agrees(self) -> Tensor:
        detail, misfit = self.fine
        return (misfit - 2 * self.noise < _AGREEING * detail) & (self.gain > 0)

    @cached_property
    def fine(self) -> tuple[Tensor, Tensor]:
        """The power of the finest detail on both sides together, and that of its residual."""
        a, b = (side - self._mean(side) for side in (self.gain * self.a, self.b))
        return self._power(a) + self._power(b), self._power(b - a)

    def _power(self, image: Tensor) -> Tensor:
        return self._mean(image**2)

    def _mean(self, image: Tensor) -> Tensor:
        return local_mean(self.known * image, self.reach) / self._coverage

    @cached_property
    def _coverage(self) -> Tensor:
        return local_mean(self.known, self.reach).clamp_min(1e-30)


def _blurred(
    blur: Moved, picture: np.ndarray, doubt: np.ndarray, model: ForwardModel
) -> tuple[Tensor, Tensor]:
    """A ``picture`` through the ``blur``, flat-fielded, and its ``doubt``, which is 1 outside."""
    scene = blur.margin.extend(model.tensor(picture), "edge")
    unsure = 1 + blur.margin.extend(model.tensor(doubt - 1), "constant")
    *blurred, flat = blur.observe(torch.cat([scene, unsure, torch.ones_like(scene)])).split(1)
    return blurred[0] / flat.clamp_min(0.05), blurred[1] / flat.clamp_min(0.05)


def _ground(image: Tensor, weights: Tensor) -> Tensor:
    """A weighted local mean, which turns into that of the whole where there are no weights."""
    axes = tuple(range(2, image.ndim))
    total, held = (
        local_mean(part, _GROUND) + 1e-3 * part.mean(axes, keepdim=True)
        for part in (weights * image, weights)
    )
    return total / held.clamp_min(1e-30)


def _ratio(a: Tensor, b: Tensor, noise_a: Tensor, noise_b: Tensor, weights: Tensor) -> Tensor:
    """b over a in each channel, by Deming's regression, which allows for the noise in both.

    A channel that is empty takes the ratio of all together.
    """
    terms = a * a, a * b, b * b, noise_a, noise_b
    sums = torch.stack([(weights * term).flatten(2).sum(2)[0] for term in terms])
    sums = sums + 1e-3 * sums.mean(1, keepdim=True)
    aa, ab, bb, var_a, var_b = sums.clamp_min(1e-30)
    angle = torch.atan2(2 * ab / (var_a.sqrt() * var_b.sqrt()), aa / var_a - bb / var_b) / 2
    return (angle.tan() * (var_b / var_a).sqrt()).clamp(0, 1e6)


def _slope(image: Tensor, axis: int) -> Tensor:
    return torch.gradient(image, dim=axis)[0] if image.shape[axis] > 1 else 0 * image
