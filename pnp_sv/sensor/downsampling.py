"""Oversampled data, binned to the sampling that their optics support.

Pixels far finer than the PSF add no detail, and a prior then draws its own at their scale.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from pnp_sv.base.filters import inpaint
from pnp_sv.physics.lineage import LinearPhysics
from pnp_sv.physics.model import ForwardModel, forward_model
from pnp_sv.physics.shift_varying import ShiftVaryingBlur
from pnp_sv.sensor.sample import NoDataError, Sample

# The optics' cut-off is the frequency beyond which the PSF has this share of its energy. The bins'
# Nyquist frequency is this many times as high, which leaves a Gaussian PSF 2.7 bins wide.
_BEYOND_CUTOFF, _MARGIN = 1e-3, 1.55
# A bin's side is at most this many pixels, and a frame keeps so many bins along Z and across.
_LARGEST, _FEWEST = 8, (8, 24, 24)
# A bin counts if this share of its pixels is usable.
_USABLE = 0.5
#: A result is at least this many bins wide at half maximum, or the bins would show in it.
FINEST = 1.2


def supported_binning(physics: LinearPhysics) -> tuple[int, ...]:
    """The pixels in a bin along each axis. It is empty for an operator that cannot be binned."""
    if type(physics) is not ShiftVaryingBlur or physics.boundary != "open":
        return ()

    def factors() -> tuple[int, ...]:
        axes = len(physics.shape)
        psfs = physics.kernels.detach().flatten(0, 1).cpu().float().numpy()
        wanted = [0.5 / (_MARGIN * _cutoff(psfs, axis)) for axis in range(1, axes + 1)]
        if max(wanted[-2:]) < 2 * min(wanted[-2:]):  # Priors know square pixels best.
            wanted[-2:] = [min(wanted[-2:])] * 2
        most = np.minimum(np.floor_divide(physics.shape, _FEWEST[-axes:]), _LARGEST)
        return tuple(np.minimum(wanted, most).clip(1).astype(int).tolist())

    with torch.no_grad():
        return physics.cached("binning", torch.empty(0), factors)


def _cutoff(psfs: np.ndarray, axis: int) -> float:
    """The highest cut-off of the ``(n, *taps)`` PSFs along ``axis``, in cycles a pixel."""
    size = fft.next_fast_len(max(psfs.shape[axis], 128), True)
    frequency, highest = fft.rfftfreq(size), 1
    for psf in psfs:
        spectrum = np.moveaxis(fft.rfft(psf, size, axis - 1), axis - 1, 0)
        energy = np.square(abs(spectrum)).reshape(len(frequency), -1).sum(1, dtype=float)
        beyond = np.cumsum(energy[::-1])[::-1]
        highest = max(highest, int(np.sum(beyond > _BEYOND_CUTOFF * beyond[0])))
        if highest / size > 0.25 / _MARGIN:  # One sharp PSF already rules out any binning.
            break
    return highest / size


def bin_means(image: Any, factors: Sequence[int]) -> Any:
    """The mean of each whole bin of a ``(C, *space)`` array or tensor. The rest is dropped."""
    for axis, factor in enumerate(factors, 1):
        count = image.shape[axis] // factor
        whole = image[(slice(None),) * axis + (slice(count * factor),)]
        shape = *image.shape[:axis], count, factor, *image.shape[axis + 1 :]
        image = whole.reshape(shape).mean(axis + 1)
    return image


def binned_model(physics: Any, like: Tensor, factors: tuple[int, ...]) -> ForwardModel:
    """The model of the bins of a ``(1, C, *space)`` measurement."""
    operator = physics.cached(f"bins of {factors}", like, lambda: physics.downsampled(factors))
    return forward_model(operator, like.new_ones(*like.shape[:2], *operator.shape))


def binned(sample: Sample, model: ForwardModel, factors: tuple[int, ...]) -> Sample:
    """The ``sample`` on bins, whose operator has this ``model``.

    A bin's pixels that were left out count with the smooth continuation of the others. A bin with a
    clipped pixel is itself a lower bound.
    """

    def means(values: Any) -> np.ndarray:
        return bin_means(np.broadcast_to(values, sample.y.shape), factors)

    usable = means(sample.weights > 0) >= _USABLE
    clipped = usable & (means(sample.clipped) > 0)
    if not (usable & ~clipped).any():
        raise NoDataError
    y, usual = inpaint(means(sample.y), usable), sample.usual_weight
    return replace(
        sample,
        model=model,
        raw=y,
        y=y,
        weights=usable * means(sample.weights),
        usual_weight=means(usual) if np.ndim(usual) else usual,
        background=means(sample.background),
        blocking=sample.blocking / np.prod(factors) ** 0.5,
        clipped=clipped,
        left_out={},
        unbinned=sample,
        binning=factors,
    )
