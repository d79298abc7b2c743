"""Stage one: many Wiener filters, each right for one part of the field, and their merging."""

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
from pnp_sv.physics.nodes import grid_positions, hats
from pnp_sv.physics.operator import BlurOperator

_SIDE, _MAP_SIDE = 4, 16
FILTERS = _SIDE**2
# Where the PSFs are taken, as shares of the frame: the centres of 4×4 equal cells.
_PLACES = (np.arange(_SIDE) + 0.5) / _SIDE
_REGULARISER, _NOISE_WEIGHT = 0.01, 3.0
# These must move by whole units in the few steps that other weights need to move by tenths.
_HASTE = 10


class WienerBank(nn.Module):
    """Qᵢ = F⁻¹[H̄ᵢ F(x) / (|Hᵢ|² + λᵢ)] for 16 PSFs, Eqs. 4.1 to 4.4 of the thesis.

    Each PSF is learned as its own DFT. Adam then sizes its steps frequency by frequency, where
    steps in the taps would be ruled by the lowest. Unless the boundary is circular, the image is
    first mirrored outward and faded to its mean, so that its edges do not ring.

    In an ``adaptive`` bank, λᵢ also has a part that follows the variance of the noise.
    """

    def __init__(self, channels: int, psf_shape: Shape, *, circular: bool, adaptive: bool) -> None:
        super().__init__()
        self.psf_shape, self.circular = (psf_shape[0], psf_shape[1]), circular
        half = psf_shape[0], psf_shape[1] // 2 + 1
        self.spectra = nn.Parameter(torch.zeros(FILTERS, channels, *half, 2))
        self.exponents = nn.Parameter(torch.zeros(FILTERS, channels, 1, 1))
        self.noise_exponents = nn.Parameter(torch.zeros_like(self.exponents)) if adaptive else None

    @property
    def psfs(self) -> Tensor:
        """``(16, C, h, w)``, row by row over the field."""
        return irfft2(torch.view_as_complex(self.spectra), self.psf_shape)

    @property
    def regularisers(self) -> Tensor:
        return _REGULARISER * (_HASTE * self.exponents).exp()

    @torch.no_grad()
    def start_from(self, physics: BlurOperator) -> None:
        psfs = physics.psfs_at(grid_positions(*(_PLACES * n - 0.5 for n in physics.shape)))
        psfs = psfs / psfs.sum((2, 3)).mean()
        self.spectra.copy_(torch.view_as_real(rfft2(psfs)))

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """From ``(B, C, H, W)`` of zero mean and unit variance to ``(B, 16 C, H, W)``."""
        regularisers = self.regularisers
        if self.noise_exponents is not None and noise is not None:
            weights = _NOISE_WEIGHT * (_HASTE * self.noise_exponents).exp()
            regularisers = regularisers + weights * noise[:, None].square()
        height, width = size = x.shape[2], x.shape[3]
        h, w = self.psf_shape
        margin = Margin(size, (1, 1) if self.circular else (h // 2 + 1, w // 2 + 1))
        if not self.circular:
            x = _faded(x, margin)
            size = fast_length(x.shape[2]), fast_length(x.shape[3])
        # With its centre at the margin's corner, a PSF's inverse moves the frame to the origin.
        (top, _), (left, _) = margin.widths
        transfer = rfft2(_wrapped(self.psfs, size).roll((top - h // 2, left - w // 2), (2, 3)))
        gain = 1 / (transfer.real.square() + transfer.imag.square() + regularisers)
        filtered = irfft2(rfft2(x, size)[:, None] * (transfer.conj() * gain), size).flatten(1, 2)
        return filtered[..., :height, :width]


def _faded(x: Tensor, margin: Margin) -> Tensor:
    down, across = (
        np.pad(np.ones(n), widths, "linear_ramp")
        for n, widths in zip(margin.frame, margin.widths, strict=True)
    )
    fade = torch.from_numpy(np.sin(math.pi / 2 * np.outer(down, across)) ** 2)
    return margin.extend(x, "symmetric") * fade.to(x)


def _wrapped(psfs: Tensor, size: Shape) -> Tensor:
    """Padded to ``size``, or wound round it if they are larger."""
    h, w = psfs.shape[2:]
    psfs = F.pad(psfs, (0, -w % size[1], 0, -h % size[0]))
    if psfs.shape[2:] == size:
        return psfs
    return psfs.unflatten(3, (-1, size[1])).unflatten(2, (-1, size[0])).sum((2, 4))


class WienerAttention(nn.Module):
    """Eqs. 4.5 and 4.6, with one α and one β for each channel.

    W = SCA(Q) + α x
    Y = TransposedAttention(LN(W)) + β W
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


class Merge(nn.Module):
    """A point-wise convolution across the filters' outputs, each first weighted by a coarse map.

    The maps are our addition. A filter is right only near its own PSF, and convolutions cannot
    tell where they are. They start as bilinear windows, so that the first ``channels`` outputs
    start as the local Wiener estimate.
    """

    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        axis = hats(_PLACES, (np.arange(_MAP_SIDE) + 0.5) / _MAP_SIDE)
        windows = np.einsum("ia,jb->ijab", axis, axis).reshape(1, FILTERS, _MAP_SIDE, _MAP_SIDE)
        self.maps = nn.Parameter(torch.tensor(windows.repeat(channels, 1), dtype=torch.float32))
        self.mix = Pointwise(FILTERS * channels, outputs, bias=False)
        self.mix.weight.data *= FILTERS**0.5
        self.mix.weight.data[:channels] = torch.eye(channels).repeat(1, FILTERS)

    def forward(self, x: Tensor) -> Tensor:
        maps = self.maps.contiguous(memory_format=torch.channels_last)
        return self.mix(x * F.interpolate(maps, x.shape[2:], mode="bilinear"))
