"""Binning of oversampled data to the sampling that their optics support.

Pixels far finer than the PSF add no detail, and a prior then invents some at their scale. The bins
are as large as they can be while their Nyquist frequency stays well above the optics' cut-off.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from pnp_sv.base.inpainting import inpaint
from pnp_sv.physics.linear import AnyOperator
from pnp_sv.physics.model import ForwardModel, forward_model
from pnp_sv.physics.shift_varying import ShiftVaryingBlur
from pnp_sv.sensor.sample import NoDataError, Sample

# These numbers are heuristics.
# The optics' cut-off is the frequency beyond which the PSF has this fraction of its energy.
_ENERGY_BEYOND_CUTOFF = 1e-3
# The bins' Nyquist frequency is this many times the cut-off, so a Gaussian PSF is 2.7 bins wide.
_NYQUIST_MARGIN = 1.55
_MAX_BIN_SIDE = 8
# A frame keeps at least this many bins along Z, Y and X.
_MIN_BINS = 8, 24, 24
# A bin is used if this fraction of its pixels are.
_MIN_USED_FRACTION = 0.5
#: The FWHM of a result is at least this many bins, or the bins would show in it.
MIN_FWHM_IN_BINS = 1.2


def supported_binning(physics: AnyOperator) -> tuple[int, ...]:
    """The side of a bin along each axis, in pixels, or () if the operator cannot be binned."""
    if not (isinstance(physics, ShiftVaryingBlur) and physics.is_builtin):
        return ()
    if physics.boundary != "open":
        return ()
    with torch.no_grad():
        return physics.cached("binning", torch.empty(0), lambda: _bin_sides(physics))


def _bin_sides(physics: ShiftVaryingBlur) -> tuple[int, ...]:
    axes = len(physics.shape)
    psfs = physics.kernels.detach().flatten(0, 1).cpu().float().numpy()
    sides = [0.5 / (_NYQUIST_MARGIN * _cutoff(psfs, axis)) for axis in range(axes)]
    if max(sides[-2:]) < 2 * min(sides[-2:]):  # Priors work best on square pixels.
        sides[-2:] = [min(sides[-2:])] * 2
    max_sides = np.minimum(np.floor_divide(physics.shape, _MIN_BINS[-axes:]), _MAX_BIN_SIDE)
    return tuple(np.minimum(sides, max_sides).clip(1).astype(int).tolist())


def _cutoff(psfs: np.ndarray, axis: int) -> float:
    """The highest cut-off of ``(n, *taps)`` PSFs along an axis of the taps, in cycles per pixel."""
    size = fft.next_fast_len(max(psfs.shape[1 + axis], 128), real=True)
    highest = 1
    for psf in psfs:
        spectrum = np.moveaxis(fft.rfft(psf, size, axis), axis, 0)
        energy = np.square(abs(spectrum)).reshape(len(spectrum), -1).sum(1, dtype=float)
        energy_beyond = np.cumsum(energy[::-1])[::-1]
        cutoff = int(np.sum(energy_beyond > _ENERGY_BEYOND_CUTOFF * energy_beyond[0]))
        highest = max(highest, cutoff)
        if highest / size > 0.25 / _NYQUIST_MARGIN:  # One sharp PSF rules out even bins of 2.
            break
    return highest / size


def bin_means(image: Any, factors: Sequence[int]) -> Any:
    """The mean of each bin of a ``(C, *space)`` array or tensor. Incomplete bins are dropped."""
    for axis, factor in enumerate(factors, 1):
        count = image.shape[axis] // factor
        cropped = image[(slice(None),) * axis + (slice(count * factor),)]
        shape = *image.shape[:axis], count, factor, *image.shape[axis + 1 :]
        image = cropped.reshape(shape).mean(axis + 1)
    return image


def binned_model(physics: Any, like: Tensor, factors: tuple[int, ...]) -> ForwardModel:
    """The forward model for the bins of a ``(1, C, *space)`` measurement such as ``like``."""
    operator = physics.cached(f"bins of {factors}", like, lambda: physics.downsampled(factors))
    return forward_model(operator, like.new_ones(*like.shape[:2], *operator.shape))


def bin_sample(sample: Sample, model: ForwardModel, factors: tuple[int, ...]) -> Sample:
    """Bin a ``sample``, given the ``model`` from `binned_model`.

    Pixels that were left out count with their inpainted values. A bin with a clipped pixel is
    itself clipped, since its mean is only a lower bound.
    """

    def means(values: Any) -> np.ndarray:
        return bin_means(np.broadcast_to(values, sample.y.shape), factors)

    used = means(sample.weights > 0) >= _MIN_USED_FRACTION
    clipped = used & (means(sample.clipped) > 0)
    if not (used & ~clipped).any():
        raise NoDataError
    y = inpaint(means(sample.y), used)
    local_weight = sample.local_weight
    return replace(
        sample,
        model=model,
        raw=y,
        y=y,
        weights=used * means(sample.weights),
        local_weight=means(local_weight) if np.ndim(local_weight) else local_weight,
        background=means(sample.background),
        jpeg_error=sample.jpeg_error / np.prod(factors) ** 0.5,
        clipped=clipped,
        left_out={},
        unbinned=sample,
        binning=factors,
    )
