"""Draw thousands of PSFs a second by Fourier optics, each from ten coefficients.

`Lens.psf` is exact for any optics. These PSFs are sampled only finely enough for a search.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

#: This is the default side of a PSF's box.
PSF_SIZE = 31
# The intensity is sampled twice a pixel, which would alias badly below this λN, in pixels.
_MIN_RESOLUTION = 0.55
# A sampled pupil gives a periodic image. With this many samples across the pupil for each pixel
# across the box, the copies miss the box.
_PUPIL_SAMPLES_PER_PIXEL = 1.6


def draw_psfs(coefficients: Tensor, size: int = PSF_SIZE, binning: int = 1) -> Tensor:
    """The ``(n, size, size)`` PSFs of ``(n, 10)`` coefficients, with unit sum and no tilt.

    Each is the image of an aberrated round pupil, blurred by a Gaussian and integrated over pixels.
    The unit of length is ``binning`` pixels, and the columns of ``coefficients`` are:

        0-5  defocus, balanced spherical aberration, two of coma and two of astigmatism, all in
             waves times λN
        6    the logarithm of λN's excess over its least value
        7-9  the row, column and mixed entries of the square root of the Gaussian's covariance
    """
    resolution = _MIN_RESOLUTION + coefficients[:, 6, None, None].clamp_max(5).exp()
    samples = round(_PUPIL_SAMPLES_PER_PIXEL * size / binning)
    axis = torch.linspace(-1, 1, samples + 1)
    u, v = torch.meshgrid(axis, axis, indexing="ij")
    r2 = u**2 + v**2
    modes = torch.stack([r2, r2**2 - r2, (r2 - 1) * u, (r2 - 1) * v, (u**2 - v**2) / 2, u * v])
    phase = torch.tensordot(coefficients[:, :6], modes, 1) * (2 * math.pi / resolution)
    # The rim is anti-aliased over one sample.
    aperture = ((1 - r2.sqrt()) * samples / 2 + 0.5).clamp(0, 1)
    pupil = torch.complex(aperture * phase.cos(), aperture * phase.sin())

    # A matrix Fourier transform gives the amplitude at every half pixel. Its grid is one pixel
    # wider than the box, which suits the FFT below.
    points = (torch.arange(2 * size + 2)[:, None] / 2 - size // 2) / binning
    angle = points * axis * (math.pi / resolution)
    transform = torch.complex(angle.cos(), angle.sin())
    amplitude = transform @ pupil @ transform.mT
    intensity = amplitude.real.square().addcmul_(amplitude.imag, amplitude.imag)

    rows = torch.fft.fftfreq(len(points), 0.5)[:, None]
    cols = torch.fft.rfftfreq(len(points), 0.5)
    row_width, col_width, mixed = binning * coefficients[:, 7:].T[..., None, None]
    quadratic_form = (row_width * rows + mixed * cols) ** 2 + (mixed * rows + col_width * cols) ** 2
    gaussian_mtf = (-2 * math.pi**2 * quadratic_form).clamp_min(-30).exp()
    pixel_mtf = rows.sinc() * cols.sinc()
    oversampled = torch.fft.irfft2(torch.fft.rfft2(intensity) * (gaussian_mtf * pixel_mtf))
    psfs = oversampled[:, :-2:2, :-2:2].clamp_min(0)
    return psfs / psfs.sum((1, 2), keepdim=True)


def add_variance(psfs: Tensor, variance: Tensor | float, axes: int = 2) -> Tensor:
    """Widen PSFs along their rows and columns by ``variance`` pixels², by two steps of diffusion.

    A negative variance narrows them. The results are clipped at 0, and have unit sum over their
    last ``axes`` axes.
    """
    # A step of this rate convolves with (rate, 1 − 2 rate, rate), which adds half the variance.
    variance = torch.as_tensor(variance)
    rate = variance.reshape(variance.shape + (1,) * axes) / 4
    for _ in range(2):
        psfs = psfs + rate * F.pad(psfs, (1, 1)).diff(n=2, dim=-1)
        psfs = psfs + rate * F.pad(psfs, (0, 0, 1, 1)).diff(n=2, dim=-2)
    psfs = psfs.clamp_min(0)
    return psfs / psfs.sum(tuple(range(-axes, 0)), keepdim=True).clamp_min(1e-30)
