"""Thousands of PSFs a second, from the few numbers that describe a blur at one place.

`Lens.psf` is exact for any optics. These are sampled just finely enough for a search.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

#: The usual side of each PSF's box.
SIZE = 31
# λN in pixels. Below this, two samples a pixel would alias the diffraction pattern.
_FINEST = 0.55
# A sampled pupil gives a periodic image. With so many samples a pixel, its copies miss the box.
_PUPIL = 1.6


def spots(numbers: Tensor, size: int = SIZE, zoom: int = 1) -> Tensor:
    """The PSFs of ``(n, 10)`` numbers in a box of ``size``, with unit sum and no tilt.

    Each is the image of an aberrated round pupil, spread by a Gaussian and integrated over pixels.
    The numbers are the defocus, the balanced spherical aberration, two of coma and two of
    astigmatism, all in waves times λN; the logarithm of λN's excess over its least; and the three
    entries of the root of the Gaussian's covariance. Their unit of length is ``zoom`` pixels.
    """
    resolution = _FINEST + numbers[:, 6, None, None].clamp_max(5).exp()
    samples = round(_PUPIL * size / zoom)
    axis = torch.linspace(-1, 1, samples + 1)
    u, v = torch.meshgrid(axis, axis, indexing="ij")
    r2 = u**2 + v**2
    shapes = [r2, r2**2 - r2, (r2 - 1) * u, (r2 - 1) * v, (u**2 - v**2) / 2, u * v]
    phase = torch.tensordot(numbers[:, :6], torch.stack(shapes), 1) * (2 * math.pi / resolution)
    aperture = ((1 - r2.sqrt()) * samples / 2 + 0.5).clamp(0, 1)
    pupil = torch.complex(aperture * phase.cos(), aperture * phase.sin())
    # The grid is a pixel wider than the box, which suits an FFT.
    places = (torch.arange(2 * size + 2)[:, None] / 2 - size // 2) / zoom
    angle = places * axis * (math.pi / resolution)
    transform = torch.complex(angle.cos(), angle.sin())
    field = transform @ pupil @ transform.mT

    rows, cols = torch.fft.fftfreq(len(places), 0.5)[:, None], torch.fft.rfftfreq(len(places), 0.5)
    a, b, c = zoom * numbers[:, 7:].T[..., None, None]
    spread = (a * rows + c * cols) ** 2 + (c * rows + b * cols) ** 2
    passed = (-2 * math.pi**2 * spread).clamp_min(-30).exp() * (rows.sinc() * cols.sinc())
    fine = torch.fft.irfft2(torch.fft.rfft2(field.real**2 + field.imag**2) * passed)
    psfs = fine[:, :-2:2, :-2:2].clamp_min(0)
    return psfs / psfs.sum((1, 2), keepdim=True)


def softened(psfs: Tensor, variance: Tensor | float, axes: int = 2) -> Tensor:
    """PSFs of unit sum, with ``variance`` in pixels² added along their rows and columns.

    A negative one narrows them, but never past a point, since no light is negative.
    """
    step = torch.as_tensor(variance)[(..., *[None] * axes)] / 4
    for _ in range(2):
        for axis, widths in (-1, (1, 1)), (-2, (0, 0, 1, 1)):
            psfs = psfs + step * F.pad(psfs, widths).diff(2, axis)
    psfs = psfs.clamp_min(0)
    return psfs / psfs.sum(tuple(range(-axes, 0)), keepdim=True).clamp_min(1e-30)
