"""How a frame lies against the first: its shift and gain, and where the two disagree.

Blurs commute, so two frames of one scene are equal once each is blurred by the other's PSFs:

    A₁ yₖ = gain · Aₖ y₁ + ground + noise,    where Aₖ includes the shift.

No scene has to be estimated for that, and a lopsided PSF is not taken for a shift.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from scipy import signal
from torch import Tensor

from pnp_sv.filters import ramp, smooth, space
from pnp_sv.physics.model import Model
from pnp_sv.physics.stacked import Moved
from pnp_sv.solvers.measurement import Measurement
from pnp_sv.solvers.problem import local_mean

# The ground is the mean difference over about this many pixels each way.
_GROUND = 32
# Detail counts from, and fully at, these multiples of the noise's power.
_CLEAR = 4, 8
# A misfit is expected up to this many times the noise's power, plus this share of the detail's.
_CHANCE, _PSF_ERROR = 4, 0.05**2
# Frames agree where they differ by less than this share of their detail's power.
_AGREEING = 0.2
# Unrelated pictures agree by chance in up to this many patches, such as along one edge.
_FEWEST = 15
# A pixel is compared while it gets about this share of its light from pixels that were not
# measured. Those are filled in well, but a clipped one can be wrong by many times as much.
_UNKNOWN, _CLIPPED = 0.05, 30
# Both frames are smoothed about as much as the wider PSF does, within these widths in pixels.
_SMOOTHING = 1.5, 4
_OVERLAP = 0.25  # The least share of the smaller frame that both must show.
_LEAST_NOISE = 1e-8  # As a variance, in a range of 1.
# The shift is settled when a step is shorter than this, in pixels.
_SETTLED, _MOST_STEPS = 0.01, 12
_FAINT = (
    "frame {} and the first show too little detail above their noise to be aligned; give frames "
    "that all show the scene"
)


class MismatchError(ValueError):
    """Two frames do not show the same scene."""


class FaintError(MismatchError):
    """Two frames show too little to tell whether it is the same scene."""


class Alignment(NamedTuple):
    """A frame shows at p + ``shift`` what the first shows at p, with a ``gain`` in each channel."""

    shift: tuple[float, ...]
    gain: tuple[float, ...]


class Match(NamedTuple):
    """Both maps lie on the first frame, and are in the units of the other's scene.

    Attributes:
        ground: The smooth light that the other frame has beyond the gain times the first's.
        excess: The variance of white noise that would make them disagree as much as they do.
        disagreement: The share of their detail at which that excess outweighs the noise.
    """

    alignment: Alignment
    ground: np.ndarray
    excess: np.ndarray
    disagreement: float


def align(first: Measurement, other: Measurement, number: int) -> Alignment:
    """By Gauss-Newton steps from the correlation's peak. Messages give the frame's ``number``."""
    views = _views(first, other)
    shift = _coarse_shift(*views, number)
    for _ in range(_MOST_STEPS):
        pair = _Pair.of(*views, shift)
        shift = shift + (step := pair.step())
        if abs(step).max() < _SETTLED:
            break
    agreeing, patches = pair.patches(pair.agrees), pair.patches()
    if not max(agreeing, patches / 2) > _FEWEST:
        raise FaintError(_FAINT.format(number))
    if agreeing < patches / 2:
        raise MismatchError(
            f"frame {number} does not show the scene of the first at any shift; give frames of one "
            "scene, each with its own PSFs, that are not turned or scaled against each other"
        )
    gain = other.span / first.span * first.sample.model.array(pair.gain)
    return Alignment(tuple(shift.tolist()), tuple(gain.ravel().tolist()))


def match(first: Measurement, other: Measurement, alignment: Alignment) -> Match:
    ours, theirs = _views(first, other)
    gain = np.reshape(alignment.gain, (-1, *(1 for _ in alignment.shift)))
    pair = _Pair.of(ours, theirs, np.array(alignment.shift), gain * first.span / other.span)
    ground, excess = map(first.sample.model.array, (pair.ground, pair.excess))
    return Match(
        alignment,
        other.span * ground + theirs.low - gain * ours.low,
        other.span**2 * excess / ours.passed,
        pair.patches(pair.excess > pair.allowed) / max(pair.patches(), _FEWEST),
    )


def _views(first: Measurement, other: Measurement) -> tuple["_View", "_View"]:
    radius = max(m.sample.model.spot_radius for m in (first, other))
    width = float(np.clip(radius / 2, *_SMOOTHING))
    return _View(first, width), _View(other, width)


@dataclass(frozen=True, eq=False)
class _View:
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
        light = (m.reading.light + m.sample.starlight) / m.sample.model.gain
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
        return psfs / psfs.sum(space(psfs), keepdims=True).clip(1e-30)

    @cached_property
    def passed(self) -> float:
        """The share of white noise's power that the smoothing and the sharpest PSF leave."""
        padded = np.pad(self.psfs, [(0, 0)] + [(round(2 * self.width),) * 2] * (self.psfs.ndim - 1))
        return float(np.square(smooth(padded, self.width)).sum(space(padded)).max())

    @property
    def reach(self) -> int:
        """The scale of the finest detail that is left."""
        return round(self.passed ** (-1 / (self.picture.ndim - 1)) / 2)


def _coarse_shift(first: _View, other: _View, number: int) -> np.ndarray:
    """Each frame's detail is scaled to its local contrast, so that no bright object decides."""

    def mean(image: np.ndarray) -> np.ndarray:
        return local_mean(torch.from_numpy(image)[None], max(first.reach, other.reach))[0].numpy()

    details = []
    for view, partner in (first, other), (other, first):
        detail = (view.picture - mean(view.picture)) * (view.doubt < 0.5)
        detail = signal.fftconvolve(detail, partner.psfs.mean(0)[None], "same", space(detail))
        power, noise = mean(detail**2), partner.passed * view.variance + _LEAST_NOISE
        details.append((detail * ramp(power / noise, *_CLEAR) / np.sqrt(power + noise)).sum(0))
    if not all(detail.any() for detail in details):
        raise FaintError(_FAINT.format(number))
    scores = signal.correlate(*(d.astype(np.float32) for d in details[::-1]), method="fft")
    shares = [
        np.convolve(np.ones(n), np.ones(m)) / min(n, m)
        for n, m in zip(*(detail.shape for detail in details), strict=True)
    ]
    scores[reduce(np.multiply.outer, shares) < _OVERLAP] = -np.inf
    return np.subtract(np.unravel_index(scores.argmax(), scores.shape), details[0].shape) + 1.0


@dataclass(frozen=True, eq=False)
class _Pair:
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
        cls, first: _View, other: _View, shift: np.ndarray, gain: np.ndarray | None = None
    ) -> "_Pair":
        """Fit the ground, and the ``gain`` if it is not given, by reweighted least squares."""
        model, theirs = first.measurement.sample.model, other.measurement.sample.model
        shape = model.physics.shape
        still = Moved(model.physics, 0 * shift, shape, model.gain)
        moved = Moved(theirs.physics, shift, shape, theirs.gain)
        a, doubt_a = _blurred(moved, first.picture, first.doubt, model)
        doubt = np.where(moved.inside, moved.placed(other.doubt), 1)
        b, doubt_b = _blurred(still, moved.placed(other.picture), doubt, model)
        weights = known = model.tensor(moved.inside) / (1 + ((doubt_a + doubt_b) / _UNKNOWN) ** 4)
        noise_a = model.tensor(other.passed * first.variance + _LEAST_NOISE)
        noise_b = model.tensor(first.passed * moved.placed(other.variance) + _LEAST_NOISE)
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
    blur: Moved, picture: np.ndarray, doubt: np.ndarray, model: Model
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
