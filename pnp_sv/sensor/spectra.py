"""Periodograms of small blocks of a measurement, beside those that its PSFs predict.

The blocks are tapered and overlap, as in Welch's method, but their periodograms are not averaged:
each block has a different scene, brightness and PSF.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from pnp_sv.base.linalg import matmul
from pnp_sv.sensor.sample import Sample

# A Kaiser window of this β leaks less than 1e-5 of a frequency's power beyond its main lobe, whose
# half-width is given in frequency bins.
_KAISER_BETA = 7
_MAIN_LOBE = 2.4
# The blocks of one fit hold about this many pixels at most, which give the noise to about 1%.
_MAX_PIXELS = 2**17
_MIN_FREQUENCIES = 8


@dataclass(frozen=True)
class LocalSpectra:
    """The spectra of ``n`` blocks at ``m`` frequencies. White noise of variance v has a power of v.

    Attributes:
        frequency: ``(m, axes)`` frequencies, in cycles per pixel.
        coefficients: ``(n, m)`` Fourier coefficients of the measurement.
        flat_field: ``(n, m)`` Fourier coefficients of the flat field A·1 over its mean in a block.
        psf_power: ``(n, m)`` expected power of a blurred scene whose spectrum is 1 / f². But for
            the window's leakage, that is |H|² / f².
        levels: ``(n,)`` means of the blocks, above the image's darkest level.
        coverage: ``(n,)`` fractions of the blocks that were measured.
        locations: ``(n,)`` labels, which are equal for the colours of one block.
        stripe_power: ``(axes, m)`` power of offsets of unit variance on the lines across each axis.
    """

    frequency: np.ndarray
    coefficients: np.ndarray
    flat_field: np.ndarray
    psf_power: np.ndarray
    levels: np.ndarray
    coverage: np.ndarray
    locations: np.ndarray
    stripe_power: np.ndarray

    @cached_property
    def power(self) -> np.ndarray:
        """The ``(n, m)`` periodograms, corrected for the pixels that were not measured."""
        return abs(self.coefficients) ** 2 / self.coverage[:, None]

    @cached_property
    def squared_frequency(self) -> np.ndarray:
        return np.square(self.frequency).sum(1)


class _SampleBlocks(NamedTuple):
    """One sample's part of the `LocalSpectra`."""

    coefficients: np.ndarray
    flat_field: np.ndarray
    psf_power: np.ndarray
    means: np.ndarray
    coverage: np.ndarray
    locations: np.ndarray


def local_spectra(samples: Sequence[Sample], side: int, darkest: float) -> LocalSpectra | None:
    """The spectra of blocks of up to ``side`` pixels along each axis.

    The result is None if the samples are too small to have a spectrum, or constant.
    """
    smallest_frame = np.min([sample.y.shape[1:] for sample in samples], 0)
    shape = tuple(smallest_frame.clip(max=side).tolist())
    frequency = samples[0].model.sampling.scene_frequency(frequencies(shape))
    # A block's mean and shading leak into the frequencies within the window's main lobe.
    used = np.linalg.norm(frequency * shape, axis=-1) > _MAIN_LOBE
    if used.sum() < _MIN_FREQUENCIES:
        return None

    max_blocks = max(_MAX_PIXELS // int(np.prod(shape)) // len(samples), 1)
    parts = []
    for index, sample in enumerate(samples):
        part = _sample_blocks(sample, shape, used, max_blocks)
        parts.append(part._replace(locations=part.locations * len(samples) + index))
    blocks = _SampleBlocks(*map(np.concatenate, zip(*parts, strict=True)))
    if not blocks.coefficients.any():
        return None

    least_level = 1e-6 * (np.ptp(blocks.means) + abs(blocks.coefficients).mean())
    windows = _windows(samples[0], shape)
    return LocalSpectra(
        frequency=frequency[used],
        coefficients=blocks.coefficients,
        flat_field=blocks.flat_field,
        psf_power=blocks.psf_power,
        levels=(blocks.means - darkest).clip(least_level),
        coverage=blocks.coverage,
        locations=blocks.locations,
        stripe_power=np.array([_stripe_power(windows, axis)[used] for axis in range(len(shape))]),
    )


def frequencies(shape: Sequence[int]) -> np.ndarray:
    """The ``(..., axes)`` frequencies of the real FFT of an array, in cycles per pixel."""
    along_axes = [*map(fft.fftfreq, shape[:-1]), fft.rfftfreq(shape[-1])]
    return np.stack(np.meshgrid(*along_axes, indexing="ij"), -1)


def _windows(sample: Sample, shape: tuple[int, ...]) -> np.ndarray:
    """The ``(C, *shape)`` window of each channel, of unit norm. It is 0 in a mosaic's holes."""
    windows = _taper(shape) * sample.model.sampling.sites[:, *map(slice, shape)]
    return np.stack([window / np.linalg.norm(window) for window in windows])


@lru_cache(8)
def _taper(shape: tuple[int, ...]) -> np.ndarray:
    return reduce(np.multiply.outer, [np.kaiser(n + 1, _KAISER_BETA)[:-1] for n in shape])


def _stripe_power(windows: np.ndarray, axis: int) -> np.ndarray:
    """The expected periodogram of offsets of unit variance on the lines across ``axis``.

    Each line adds the power spectrum of its part of the window, at every frequency along ``axis``.
    """
    along_lines = [other for other in range(1, windows.ndim) if other != axis + 1]
    line_power = abs(fft.fftn(windows, axes=along_lines)) ** 2
    power = line_power.sum(axis + 1, keepdims=True).mean(0)
    return np.broadcast_to(power, windows.shape[1:])[..., : windows.shape[-1] // 2 + 1]


def _sample_blocks(
    sample: Sample, shape: tuple[int, ...], used: np.ndarray, max_blocks: int
) -> _SampleBlocks:
    """Transform about ``max_blocks`` blocks at most, and keep the ``used`` frequencies."""
    channels, axes = len(sample.y), tuple(range(1, sample.y.ndim))
    grid = np.meshgrid(range(channels), *_block_starts(sample, shape, max_blocks), indexing="ij")
    channel, *corner = (coordinate.ravel() for coordinate in grid)
    channel_windows = _windows(sample, shape)
    window = channel_windows[channel]

    def cut(image: np.ndarray) -> np.ndarray:
        return sliding_window_view(image, shape, axes)[channel, *corner]

    def mean(blocks: np.ndarray) -> np.ndarray:
        return (blocks * window**2).sum(axes, keepdims=True)

    def transform(blocks: np.ndarray) -> np.ndarray:
        return fft.rfftn((blocks - mean(blocks)) * window, axes=axes)[:, used]

    psf_weights = _psf_weights(sample, shape, corner)
    psfs = sample.model.psfs
    psfs = psfs.reshape(psf_weights.shape[1], -1, *psfs.shape[-len(shape) :])
    psf_power = []
    for index, channel_window in enumerate(channel_windows):
        channel_psfs = psfs[:, index % psfs.shape[1]]
        at_nodes = _expected_periodograms(channel_psfs, channel_window)[:, used]
        psf_power.append(matmul(psf_weights[channel == index], at_nodes))

    pixels, flat = cut(sample.y), cut(sample.flat_field)
    varies = np.ptp(pixels, axes) > 0  # A constant block says nothing about the noise.
    blocks = _SampleBlocks(
        coefficients=transform(pixels),
        flat_field=transform(flat / mean(flat).clip(1e-3)),
        psf_power=np.concatenate(psf_power),
        means=mean(pixels).ravel(),
        coverage=mean(cut(sample.measured)).ravel() * varies,
        locations=np.arange(len(channel)) % (len(channel) // channels),
    )
    return _SampleBlocks(*(field[blocks.coverage > 0] for field in blocks))


def _block_starts(sample: Sample, shape: tuple[int, ...], max_blocks: int) -> list[np.ndarray]:
    """The first pixels of evenly spaced blocks along each axis. They overlap by up to a half."""
    last_starts = np.array(sample.y.shape[1:]) - shape
    counts = 1 + 2 * last_starts // shape
    kept_fraction = min(max_blocks / len(sample.y) / counts.prod(), 1)
    kept_per_axis = kept_fraction ** (1 / max((counts > 1).sum(), 1))
    # A mosaic's holes are part of each colour's window, so its blocks begin where its tiles do.
    period = sample.model.sampling.period
    starts = []
    for last, count in zip(last_starts, counts, strict=True):
        evenly = np.linspace(0, last, max(round(count * kept_per_axis), 1)).round().astype(int)
        starts.append(evenly // period * period)
    return starts


def _psf_weights(sample: Sample, shape: tuple[int, ...], corner: list[np.ndarray]) -> np.ndarray:
    """The ``(blocks, nodes)`` weights with which each block mixes the PSFs in and around it."""
    frame, grid = sample.y.shape[1:], sample.model.psfs.shape[: len(shape)]
    weights = np.ones((len(corner[0]), 1))
    for starts, side, length, nodes in zip(corner, shape, frame, grid, strict=True):
        distance = abs(starts[:, None] + side / 2 - np.linspace(0, length, nodes))
        node_spacing = length / max(nodes - 1, 0.5)
        triangle = (1 - distance / max(node_spacing, side / 2)).clip(0)
        triangle = triangle / triangle.sum(1, keepdims=True)
        weights = (weights[:, :, None] * triangle[:, None]).reshape(len(weights), -1)
    return weights


def _expected_periodograms(psfs: np.ndarray, window: np.ndarray) -> np.ndarray:
    """The expected periodogram of a scene of spectrum 1 / f², through each of the ``psfs``.

    That is the transform of the blurred scene's autocovariance times the window's autocorrelation.
    """
    shape = window.shape
    # The FFT's size is a multiple of the block's, with room for the PSF.
    size = [n * (-(-taps // n) + 1) for n, taps in zip(shape, psfs.shape[1:], strict=True)]
    # The scene's spectrum levels off at frequencies that a block cannot resolve.
    squares = [fft.fftfreq(n) ** 2 for n in size[:-1]] + [fft.rfftfreq(size[-1]) ** 2]
    scene = 1 / reduce(np.add.outer, squares, np.array((0.5 / max(shape)) ** 2))
    # Only the lags within a block count, each way.
    doubled = [2 * n for n in shape]
    lags = np.ix_(*(np.r_[:n, -n:0] for n in shape))
    lag_window = fft.irfftn(abs(fft.rfftn(window, doubled)) ** 2, doubled)
    block_frequencies = (slice(None, None, 2),) * len(shape)
    periodograms = []
    with fft.set_workers(torch.get_num_threads()):
        for psf in psfs:
            autocovariance = fft.irfftn(abs(fft.rfftn(psf, size)) ** 2 * scene, size)[lags]
            periodogram = fft.rfftn(autocovariance * lag_window).real
            periodograms.append(periodogram[block_frequencies].clip(0))
    return np.stack(periodograms)
