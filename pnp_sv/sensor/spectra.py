"""Local power spectra of a measurement, beside those that its PSFs predict."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from pnp_sv.base.linalg import matmul
from pnp_sv.sensor.sample import Sample

# Kaiser's window of this β leaks less than 1e-5 of a frequency's power beyond 2.4 bins.
_BETA, _LOBE = 7, 2.4
# The most pixels in the blocks of one fit. That many give the noise to about 1%.
_PIXELS = 2**17


@dataclass(frozen=True)
class Spectra:
    """Those of ``n`` blocks at ``m`` frequencies. White noise of variance v has a power of v.

    Attributes:
        frequency: ``(m, axes)``, in cycles a pixel.
        values: ``(n, m)`` Fourier coefficients.
        pattern: Those of the flat field A·1, over its mean in the block.
        passed: The power that the PSF passes of a scene whose spectrum is 1 / f².
        levels: ``(n,)`` means of the blocks, above the image's darkest level.
        shares: How much of each block was measured.
        places: ``(n,)`` numbers, which are equal for the colours of one place.
        stripes: For each axis, the ``(m,)`` power of offsets of unit variance on lines across it.
    """

    frequency: np.ndarray
    values: np.ndarray
    pattern: np.ndarray
    passed: np.ndarray
    levels: np.ndarray
    shares: np.ndarray
    places: np.ndarray
    stripes: np.ndarray

    @cached_property
    def power(self) -> np.ndarray:
        return abs(self.values) ** 2 / self.shares[:, None]

    @cached_property
    def squared_frequency(self) -> np.ndarray:
        return np.square(self.frequency).sum(1)


def spectra_of(samples: Sequence[Sample], side: int, darkest: float) -> Spectra | None:
    """Those of the samples, unless they are too small or too even to have any."""
    tile = samples[0].model.sampling.tile
    sides = tuple(np.min([sample.y.shape[1:] for sample in samples], 0).clip(max=side).tolist())
    most = max(_PIXELS // int(np.prod(sides)) // len(samples), 1)
    frequency = frequencies(sides) if tile is None else _folded(frequencies(sides), tile)
    used = np.linalg.norm(frequency * sides, axis=-1) > _LOBE
    if used.sum() < 8:
        return None
    parts = [_blocks(sample, sides, used, most) for sample in samples]
    values, pattern, passed, means, shares, places = map(np.concatenate, zip(*parts, strict=True))
    places = places * len(parts) + np.repeat(range(len(parts)), [len(part[0]) for part in parts])
    if not (values != 0).any():
        return None
    levels = (means - darkest).clip(1e-6 * (np.ptp(means) + abs(values).mean()))
    windows = _windows(samples[0], sides)
    stripes = np.array([_stripe_power(windows, axis)[used] for axis in range(len(sides))])
    return Spectra(frequency[used], values, pattern, passed, levels, shares, places, stripes)


def _windows(sample: Sample, sides: tuple[int, ...]) -> np.ndarray:
    """The ``(C, *sides)`` window of each channel, with a norm of 1."""
    taper = reduce(np.multiply.outer, [np.kaiser(n + 1, _BETA)[:-1] for n in sides])
    windows = taper * sample.model.sampling.sites[:, *map(slice, sides)]
    return np.stack([window / np.linalg.norm(window) for window in windows])


def _stripe_power(windows: np.ndarray, axis: int) -> np.ndarray:
    """Each line adds the power of its own part of the window, at every frequency across it."""
    along = [other for other in range(1, windows.ndim) if other != axis + 1]
    power = (abs(fft.fftn(windows, axes=along)) ** 2).sum(axis + 1, keepdims=True).mean(0)
    return np.broadcast_to(power, windows.shape[1:])[..., : windows.shape[-1] // 2 + 1]


def _blocks(
    sample: Sample, sides: tuple[int, ...], used: np.ndarray, most: int
) -> list[np.ndarray]:
    """The fields of `Spectra` for about ``most`` blocks, which overlap by up to a half."""
    y, psfs, flat = sample.y, sample.model.psfs, sample.flat
    frame, axes = np.array(y.shape[1:]), tuple(range(1, y.ndim))
    starts = 1 + 2 * (frame - sides) // sides
    thinned = min(most / len(y) / starts.prod(), 1) ** (1 / max((starts > 1).sum(), 1))
    spans = [
        np.linspace(0, room, max(round(count * thinned), 1)).round().astype(int)
        for room, count in zip(frame - sides, starts, strict=True)
    ]
    # A mosaic's holes are part of each colour's window, so its blocks begin where its tiles do.
    pitch = 1 if sample.model.sampling.tile is None else sample.model.sampling.tile.shape[-1]
    spans = [span // pitch * pitch for span in spans]
    channel, *corner = (a.ravel() for a in np.meshgrid(range(len(y)), *spans, indexing="ij"))
    windows = _windows(sample, sides)
    window = windows[channel]

    def blocks(image: np.ndarray) -> np.ndarray:
        return sliding_window_view(image, sides, axes)[channel, *corner]

    def mean(stack: np.ndarray) -> np.ndarray:
        return (stack * window**2).sum(axes, keepdims=True)

    def transform(stack: np.ndarray) -> np.ndarray:
        return fft.rfftn((stack - mean(stack)) * window, axes=axes)[:, used]

    pixels = blocks(y)
    # Each block mixes the PSFs that were sampled in and around it.
    mix = np.ones((len(channel), 1))
    for first, side, n, count in zip(corner, sides, frame, psfs.shape, strict=False):
        distance = abs(first[:, None] + side / 2 - np.linspace(0, n, count))
        hats = (1 - distance / max(n / max(count - 1, 0.5), side / 2)).clip(0)
        mix = (mix[:, :, None] * (hats / hats.sum(1, keepdims=True))[:, None]).reshape(len(mix), -1)
    psfs = psfs.reshape(mix.shape[1], -1, *psfs.shape[-len(sides) :])
    nodes = (_passed(psfs[:, c % psfs.shape[1]], own)[:, used] for c, own in enumerate(windows))
    passed = np.concatenate([matmul(mix[channel == c], own) for c, own in enumerate(nodes)])
    # A block of one value says nothing about the noise.
    shares = mean(blocks(sample.measured)).ravel() * (np.ptp(pixels, axes) > 0)
    pattern = transform(blocks(flat) / mean(blocks(flat)).clip(1e-3))
    places = np.arange(len(channel)) % (len(channel) // len(y))
    parts = transform(pixels), pattern, passed, mean(pixels).ravel(), shares, places
    return [part[shares > 0] for part in parts]


def frequencies(sides: Sequence[int]) -> np.ndarray:
    """Those of a real FFT, in cycles a pixel, along the last axis of the result."""
    along = [*map(fft.fftfreq, sides[:-1]), fft.rfftfreq(sides[-1])]
    return np.stack(np.meshgrid(*along, indexing="ij"), -1)


def _folded(frequency: np.ndarray, tile: np.ndarray) -> np.ndarray:
    """The scene's frequency that shows at each of a mosaic's, in the colour that has most pixels.

    A mask repeats the scene's spectrum around each of its own frequencies, and the nearest rules.
    """
    strength = abs(fft.fftn(tile[tile.sum((1, 2)).argmax()]))
    carriers = np.argwhere(strength > 1e-9) / len(strength)
    offsets = (frequency[..., None, :] - carriers + 0.5) % 1 - 0.5
    nearest = np.square(offsets).sum(-1).argmin(-1)
    return np.take_along_axis(offsets, nearest[..., None, None], -2)[..., 0, :]


def _passed(psfs: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Expected periodograms: the transform of each autocovariance times the window's own."""
    sides = window.shape
    size = [n * (-(-k // n) + 1) for n, k in zip(sides, psfs.shape[1:], strict=True)]
    scene = 1 / (np.square(frequencies(size)).sum(-1) + (0.5 / max(sides)) ** 2)
    taper = fft.irfftn(abs(fft.rfftn(window, size)) ** 2, size)
    every = tuple(slice(None, None, big // n) for big, n in zip(size, sides, strict=True))
    lags = (fft.irfftn(abs(fft.rfftn(psf, size)) ** 2 * scene, size) for psf in psfs)
    return np.stack([fft.rfftn(own * taper).real[every].clip(0) for own in lags])
