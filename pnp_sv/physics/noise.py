"""Noise models, and how to read one from a blurred image."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, optimize

_BLOCK = 16
_MOST_BLOCKS = 4096
# Edges of the frequency bands, in cycles a pixel. The first band stands for the scene.
_BANDS = (0.04, 0.1, 0.16, 0.23, 0.31, 0.42, 0.71)
# Beyond this share of the intensity range, a tilted floor is more likely texture than noise.
_LARGEST_HIDDEN_NOISE = 0.025


@dataclass(frozen=True)
class PoissonGaussian:
    """A sensor: y = gain · Poisson(photons) + offset + Normal(0, read_noise²), in units of y."""

    gain: float = 1.0
    read_noise: float = 0.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        finite = np.isfinite([self.gain, self.read_noise, self.offset]).all()
        if not finite or min(self.gain, self.read_noise) < 0:
            raise ValueError(
                f"got {self}; all must be finite, and gain and read_noise not negative"
            )

    def variance(self, mean: np.ndarray) -> np.ndarray:
        """The variance of pixels whose expected value is ``mean``."""
        return self.gain * np.maximum(mean - self.offset, 0) + self.read_noise**2

    def sample(self, light: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """What the sensor records of ``light``, which is in units of y and without the offset."""
        if self.gain:
            light = self.gain * rng.poisson(np.maximum(light, 0) / self.gain)
        return light + rng.normal(self.offset, self.read_noise, np.shape(light))


def estimate_noise(y: np.ndarray, valid: np.ndarray, psfs: np.ndarray | None) -> PoissonGaussian:
    """The noise of a ``(C, H, W)`` image that was blurred by ``psfs``.

    The image is cut into blocks, and each block's energy into frequency bands. White noise shows
    in the flattest blocks as a level floor across the two highest bands, which gives its size and
    its growth with brightness. Smoothing, demosaicing and compression tilt that floor, and leave
    more noise at the middle frequencies, which are the ones that deblurring amplifies. The noise
    is then read there, less what a scene with a 1/f² spectrum explains.
    """
    means, energy = _blocks(y, valid)
    if len(means) < 4:
        return PoissonGaussian(0, _from_differences(y, valid))
    passed = _passed(psfs)
    white = _white_noise(means, energy[..., -1], energy[..., 0].mean(1) * passed[-1])
    variance = white.variance(means)
    if not variance.max() > 0:
        return white
    relative = energy / np.maximum(variance, 0.05 * variance.mean())[:, None, None]
    low, _, middle, _, high, highest = (
        _flattest(band, 0.15) for band in np.moveaxis(relative, 2, 0)
    )

    chance = 4 / np.sqrt(len(means))
    tilt = np.clip(np.log(high / max(highest, 1e-30) + 1e-30) - 0.2 - chance, 0, 0.4) / 0.4
    unexplained = 2 * middle - low * passed[2] * (sum(_BANDS[:2]) / sum(_BANDS[2:4])) ** 2
    largest = (_LARGEST_HIDDEN_NOISE * np.ptp(y)) ** 2 / variance.mean()
    factor = max(min(unexplained, largest), 1) ** tilt
    read_noise = max(white.read_noise * factor**0.5, _compression_noise(y))
    return PoissonGaussian(float(white.gain * factor), float(read_noise), white.offset)


def _blocks(y: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each usable block's mean, and its ``(blocks, 2, bands)`` energy in two independent halves."""
    if min(y.shape[1:]) < _BLOCK:
        return np.empty(0), np.empty(0)
    # An odd stride keeps the blocks out of step with JPEG's.
    stride = max(int(np.sqrt(y.size / _MOST_BLOCKS)), 7) | 1
    blocks, known = (
        sliding_window_view(a, (_BLOCK, _BLOCK), (1, 2))[:, ::stride, ::stride] for a in (y, valid)
    )
    # Blank blocks are padding or clipped, and say nothing about the noise.
    blocks = blocks[(known.mean((3, 4)) > 0.9) & (np.ptp(blocks, axis=(3, 4)) > 0)]
    power = fft.dctn(blocks, axes=(1, 2), norm="ortho") ** 2
    halves = np.indices((_BLOCK, _BLOCK)).sum(0) % 2 == np.arange(2)[:, None, None]
    masks = halves[:, None] & _band_masks()
    return blocks.mean((1, 2)), np.tensordot(power, masks, ((1, 2), (2, 3))) / masks.sum((2, 3))


def _band_masks() -> np.ndarray:
    rows, cols = np.indices((_BLOCK, _BLOCK)) / (2 * _BLOCK)
    # A plain slope fills the first row and column of a DCT, so those are left out.
    radius = np.hypot(rows, cols) * (rows * cols > 0)
    return np.digitize(radius, _BANDS) == np.arange(1, len(_BANDS))[:, None, None]


def _passed(psfs: np.ndarray | None) -> np.ndarray:
    """The share of a white scene's power that reaches each band, relative to the first."""
    masks = _band_masks()
    if psfs is None:
        return np.ones(len(masks))
    down, across = (
        np.exp(-1j * np.pi * np.outer(np.arange(_BLOCK), np.arange(n)) / _BLOCK)
        for n in psfs.shape[1:]
    )
    power = (abs(down @ psfs @ across.T) ** 2 + abs(down @ psfs @ across.conj().T) ** 2).mean(0)
    bands = (masks * power).sum((1, 2)) / masks.sum((1, 2))
    return bands / bands[0]


def _flattest(energy: np.ndarray, share: float) -> float:
    """The energy of the flattest blocks. One half picks and the other measures: no bias."""
    count = max(int(share * len(energy)), min(len(energy), 16))
    return float(np.take_along_axis(energy, energy[:, ::-1].argsort(0)[:count], 0).mean())


def _white_noise(means: np.ndarray, energy: np.ndarray, scene: np.ndarray) -> PoissonGaussian:
    """Fit variance against brightness, and keep the slope only if it is clear."""
    gaussian = PoissonGaussian(0, _flattest(energy, 0.5) ** 0.5)
    usable = scene < 3 * energy.mean(1)
    darkest = means.min()
    light = (means - darkest) / (np.ptp(means) or 1)
    groups = [usable & ((12 * np.sqrt(light)).astype(int) == i) for i in range(13)]
    groups = [group for group in groups if group.sum() >= 8]
    if len(groups) < 3:
        return gaussian
    level = np.array([light[group].mean() for group in groups])
    variance = np.array([_flattest(energy[group], 0.5) for group in groups])
    if variance.min() <= 0:
        return gaussian
    weight = np.sqrt([min(group.sum(), 100) for group in groups])
    design = (
        np.stack([np.ones_like(level), level], 1) * (weight * variance.min() / variance)[:, None]
    )
    (base, slope), misfit = optimize.nnls(design, weight)
    if slope * np.ptp(level) < 0.5 * base or misfit > 0.3 * np.linalg.norm(weight):
        return gaussian
    gain = slope * variance.min() / np.ptp(means)
    return PoissonGaussian(float(gain), float(base * variance.min()) ** 0.5, float(darkest))


def _compression_noise(y: np.ndarray) -> float:
    """JPEG's error, from the steps that it leaves between its blocks of eight pixels."""
    if min(y.shape[1:]) < 64:
        return 0.0
    steps = []
    for axis in (1, 2):
        # A third difference ignores smooth detail, and turns a step of 1 into a spike of 2.
        power = (np.diff(y, 3, axis) ** 2).mean((0, 3 - axis))
        phases = np.median(power[: len(power) // 8 * 8].reshape(-1, 8), axis=0)
        if not phases.max() > 1.4 * np.median(phases):
            return 0.0
        steps.append(np.ptp(phases) ** 0.5 / 2)
    return 0.85 * float(np.mean(steps))


def _from_differences(y: np.ndarray, valid: np.ndarray) -> float:
    """For images too small or too full of holes to hold blocks."""
    known = np.where(valid, y, np.nan)
    steps = np.concatenate([np.diff(known, 2, axis).ravel() for axis in (1, 2)])
    steps = abs(steps[np.isfinite(steps)])
    return float(np.median(steps)) / 0.6745 / 6**0.5 if len(steps) else 0.0
