"""ShiVaNet's first stage: Wiener filters for 16 parts of the field, and the merge of their outputs.

Equation numbers are those of Ghosh's thesis, "Shift Variant Image Deconvolution using Deep
Learning".
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fft import irfft2, rfft2

from pnp_sv.denoisers.layers.channel_attention import (
    ChannelNorm,
    Pointwise,
    SimplifiedChannelAttention,
    TransposedAttention,
)
from pnp_sv.physics.boundary import Margin, Shape
from pnp_sv.physics.engines.tiles import fast_length
from pnp_sv.physics.nodes import grid_positions, hat_functions
from pnp_sv.physics.operator import BlurOperator

_GRID_SIDE = 4
FILTERS = _GRID_SIDE**2
# The PSFs are taken at the centres of 4×4 equal cells, here as fractions of the frame's sides.
_GRID_POSITIONS = (np.arange(_GRID_SIDE) + 0.5) / _GRID_SIDE
# The maps that weigh the filters' outputs are learned at this resolution.
_MAP_SIDE = 16
# Before training, λ = 0.01 + 3 σ². Both numbers are heuristics, and each has a learned factor.
_INITIAL_REGULARISER, _INITIAL_NOISE_WEIGHT = 0.01, 3.0
# That factor is exp(10 · parameter), since it must change severalfold in the few steps in which an
# optimiser moves a parameter by a tenth.
_EXPONENT_GAIN = 10


class WienerBank(nn.Module):
    """Qᵢ = F⁻¹[H̄ᵢ F(x) / (|Hᵢ|² + λᵢ)] for 16 PSFs, Eqs. 4.1 to 4.4 of the thesis.

    Each PSF is learned as its spectrum. Adam then sizes its steps for each frequency, whereas the
    lowest frequencies would dominate steps in the taps. Unless the boundary is circular, the image
    is first extended by reflection and tapered to its mean, so that its edges do not ring.

    In an ``adaptive`` bank, λᵢ also has a term in proportion to the variance of the noise.
    """

    def __init__(self, channels: int, psf_shape: Shape, *, circular: bool, adaptive: bool) -> None:
        super().__init__()
        self.psf_shape = psf_shape[0], psf_shape[1]
        self.circular = circular
        half_spectrum = psf_shape[0], psf_shape[1] // 2 + 1
        self.spectra = nn.Parameter(torch.zeros(FILTERS, channels, *half_spectrum, 2))
        self.exponents = nn.Parameter(torch.zeros(FILTERS, channels, 1, 1))
        self.noise_exponents = nn.Parameter(torch.zeros_like(self.exponents)) if adaptive else None

    @property
    def psfs(self) -> Tensor:
        """The ``(16, C, h, w)`` learned PSFs, row by row over the field."""
        return irfft2(torch.view_as_complex(self.spectra), self.psf_shape)

    @property
    def regularisers(self) -> Tensor:
        return _INITIAL_REGULARISER * (_EXPONENT_GAIN * self.exponents).exp()

    @torch.no_grad()
    def start_from(self, physics: BlurOperator) -> None:
        """Set the PSFs to the operator's, scaled to a mean sum of one."""
        rows, cols = (_GRID_POSITIONS * n - 0.5 for n in physics.shape)
        psfs = physics.psfs_at(grid_positions(rows, cols))
        psfs = psfs / psfs.sum((2, 3)).mean()
        self.spectra.copy_(torch.view_as_real(rfft2(psfs)))

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """Filter ``(B, C, H, W)`` of zero mean and unit variance into ``(B, 16 C, H, W)``.

        ``noise`` is each image's σ, as ``(B, 1, 1, 1)``.
        """
        regularisers = self.regularisers
        if self.noise_exponents is not None and noise is not None:
            weights = _INITIAL_NOISE_WEIGHT * (_EXPONENT_GAIN * self.noise_exponents).exp()
            regularisers = regularisers + weights * noise[:, None].square()
        height, width = size = x.shape[2], x.shape[3]
        h, w = self.psf_shape
        margin = Margin(size, (1, 1) if self.circular else (h // 2 + 1, w // 2 + 1))
        if not self.circular:
            x = _mirror_and_taper(x, margin)
            size = fast_length(x.shape[2]), fast_length(x.shape[3])
        # With its centre at the margin's corner, a PSF's inverse moves the frame to the origin.
        (top, _), (left, _) = margin.widths
        shifted_psfs = _wrap_to(self.psfs, size).roll((top - h // 2, left - w // 2), (2, 3))
        transfer = rfft2(shifted_psfs)
        gain = 1 / (transfer.real.square() + transfer.imag.square() + regularisers)
        spectra = rfft2(x, size)[:, None] * (transfer.conj() * gain)
        filtered = irfft2(spectra, size).flatten(1, 2)
        return filtered[..., :height, :width]


def _mirror_and_taper(x: Tensor, margin: Margin) -> Tensor:
    """Extend x into the ``margin`` by reflection, under a sin² window that falls to zero."""
    down, across = (
        np.pad(np.ones(n), widths, "linear_ramp")
        for n, widths in zip(margin.frame, margin.widths, strict=True)
    )
    window = torch.from_numpy(np.sin(math.pi / 2 * np.outer(down, across)) ** 2)
    return margin.extend(x, "symmetric") * window.to(x)


def _wrap_to(psfs: Tensor, size: Shape) -> Tensor:
    """Pad ``psfs`` with zeros to ``size``, or wrap them around it if they are larger."""
    h, w = psfs.shape[2:]
    psfs = F.pad(psfs, (0, -w % size[1], 0, -h % size[0]))
    if psfs.shape[2:] == size:
        return psfs
    return psfs.unflatten(3, (-1, size[1])).unflatten(2, (-1, size[0])).sum((2, 4))


class WienerAttention(nn.Module):
    """Attention across the filters' outputs Q (Eqs. 4.5 and 4.6), with α and β for each channel.

    W = SCA(Q) + α x
    Y = TransposedAttention(LN(W)) + β W

    SCA is simplified channel attention, and LN is layer norm.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels = SimplifiedChannelAttention(width)
        self.attention = nn.Sequential(ChannelNorm(width), TransposedAttention(width))
        self.alpha = nn.Parameter(torch.zeros(width, 1, 1))
        self.beta = nn.Parameter(torch.ones(width, 1, 1))

    def forward(self, filtered: Tensor, x: Tensor) -> Tensor:
        w = self.channels(filtered).addcmul(self.alpha, x.repeat(1, FILTERS, 1, 1))
        return self.attention(w).addcmul(self.beta, w)


class FilterMerge(nn.Module):
    """A point-wise convolution across the filters' outputs, each first weighted by a coarse map.

    The maps are our addition. A filter is right only near its own PSF, and convolutions cannot
    tell where they are. They start as bilinear windows, so that the first ``channels`` outputs
    start as the local Wiener estimate.
    """

    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        profiles = hat_functions(_GRID_POSITIONS, (np.arange(_MAP_SIDE) + 0.5) / _MAP_SIDE)
        windows = np.einsum("ia,jb->ijab", profiles, profiles)
        windows = windows.reshape(1, FILTERS, _MAP_SIDE, _MAP_SIDE)
        self.maps = nn.Parameter(torch.tensor(windows.repeat(channels, 1), dtype=torch.float32))
        self.mix = Pointwise(FILTERS * channels, outputs, bias=False)
        self.mix.weight.data *= FILTERS**0.5
        self.mix.weight.data[:channels] = torch.eye(channels).repeat(1, FILTERS)

    def forward(self, x: Tensor) -> Tensor:
        maps = self.maps.contiguous(memory_format=torch.channels_last)
        return self.mix(x * F.interpolate(maps, x.shape[2:], mode="bilinear"))
