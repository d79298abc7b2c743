"""Sparsity in a shearlet frame, whose elements are long and thin, like edges."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import fftfreq, irfft2, rfft2, rfftfreq

# The number of directions at each scale, from the finest.
_DIRECTIONS = (16, 16, 8, 8)
_THRESHOLD, _MARGIN = 3.0, 15


def shearlet(noisy: Tensor) -> Tensor:
    """Hard thresholds, whose result then guides a Wiener filter of the same coefficients.

    Easley, Labate and Lim, "Sparse Directional Image Representations Using the Discrete Shearlet
    Transform".
    """
    # An odd size has no Nyquist frequency, whose direction would be ambiguous.
    height, width = noisy.shape
    padding = _MARGIN, _MARGIN - 1 + width % 2, _MARGIN, _MARGIN - 1 + height % 2
    plane = F.pad(noisy[None], padding, "reflect")[0]
    spectrum = rfft2(plane)
    coarse, *bands = (band.to(plane) for band in frame(plane.shape))
    guide, result = (coarse.square() * spectrum for _ in range(2))
    for band in bands:
        limit = _THRESHOLD * float(band.square().mean().sqrt())
        guide += band * rfft2(F.hardshrink(irfft2(band * spectrum, plane.shape), limit))
    for band in bands:
        power = irfft2(band * guide, plane.shape).square()
        gain = power / (power + band.square().mean()).clamp_min(1e-30)
        result += band * rfft2(irfft2(band * spectrum, plane.shape) * gain)
    return irfft2(result, plane.shape)[_MARGIN:, _MARGIN:][:height, :width]


def frame(shape: torch.Size) -> Iterator[Tensor]:
    """The filters' half spectra, the low pass first. Their squares sum to one."""
    down, across = fftfreq(shape[0])[:, None], rfftfreq(shape[1])
    octave = -torch.maximum(down.abs(), across).clamp_min(1e-9).log2() - 1.2
    # The shear runs from −1 to 1 through the horizontal cone, and on to 3 through the vertical.
    shear = torch.where(down.abs() <= across, down / across, 2 - across / down).nan_to_num()
    passed = [torch.ones_like(octave), *(_rise(octave - j) for j in range(len(_DIRECTIONS)))]
    yield passed[-1].sqrt()
    for (finer, coarser), count in zip(pairwise(passed), _DIRECTIONS, strict=True):
        for direction in range(count):
            distance = (shear * count / 4 - direction + count / 2) % count - count / 2
            yield ((finer - coarser) * _rise(1 - distance.abs())).sqrt()


def _rise(t: Tensor) -> Tensor:
    return torch.sin(math.pi / 2 * t.clamp(0, 1)).square()
