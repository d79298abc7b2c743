"""Denoising by sparsity in a shearlet frame, whose elements are long and thin, like edges."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import fftfreq, irfft2, rfft2, rfftfreq

# These settings are heuristics. Each scale, from the finest, has so many directions.
_DIRECTIONS = 16, 16, 8, 8
# The hard threshold is this multiple of the noise's σ in each band.
_THRESHOLD = 3.0
# The plane is mirrored by this many pixels, since the FFT wraps around.
_MARGIN = 15


def shearlet(noisy: Tensor) -> Tensor:
    """Denoise a plane with σ = 1, by shrinking its shearlet coefficients.

    Easley, Labate and Lim, "Sparse Directional Image Representations Using the Discrete Shearlet
    Transform". Hard thresholds give a pilot estimate, which then sets the gains of a Wiener filter.
    """
    # The padded sides are odd, since the direction of a Nyquist frequency would be ambiguous.
    height, width = noisy.shape
    padding = _MARGIN, _MARGIN - 1 + width % 2, _MARGIN, _MARGIN - 1 + height % 2
    plane = F.pad(noisy[None], padding, "reflect")[0]
    spectrum = rfft2(plane)
    low_pass, *bands = (band.to(plane) for band in shearlet_filters(plane.shape))

    pilot = low_pass.square() * spectrum
    for band in bands:
        band_sigma = float(band.square().mean().sqrt())
        coefficients = irfft2(band * spectrum, plane.shape)
        pilot += band * rfft2(F.hardshrink(coefficients, _THRESHOLD * band_sigma))

    result = low_pass.square() * spectrum
    for band in bands:
        power = irfft2(band * pilot, plane.shape).square()
        gain = power / (power + band.square().mean()).clamp_min(1e-30)
        coefficients = irfft2(band * spectrum, plane.shape)
        result += band * rfft2(coefficients * gain)
    return irfft2(result, plane.shape)[_MARGIN : _MARGIN + height, _MARGIN : _MARGIN + width]


def shearlet_filters(shape: torch.Size) -> Iterator[Tensor]:
    """The half spectra of a tight frame, the low pass first. Their squares sum to one."""
    down, across = fftfreq(shape[0])[:, None], rfftfreq(shape[1])
    # This counts octaves downward from 0.44 cycles a pixel, above which the finest scale is alone.
    octave = -torch.maximum(down.abs(), across).clamp_min(1e-9).log2() - 1.2
    # The shear runs from −1 to 1 through the horizontal cone, and on to 3 through the vertical.
    shear = torch.where(down.abs() <= across, down / across, 2 - across / down).nan_to_num()
    low_passes = [torch.ones_like(octave)]
    low_passes += [_smooth_step(octave - scale) for scale in range(len(_DIRECTIONS))]
    yield low_passes[-1].sqrt()
    for (finer, coarser), count in zip(pairwise(low_passes), _DIRECTIONS, strict=True):
        for direction in range(count):
            distance = (shear * count / 4 - direction + count / 2) % count - count / 2
            yield ((finer - coarser) * _smooth_step(1 - distance.abs())).sqrt()


def _smooth_step(t: Tensor) -> Tensor:
    """Rises as sin² from 0 at t = 0 to 1 at t = 1."""
    return torch.sin(math.pi / 2 * t.clamp(0, 1)).square()
