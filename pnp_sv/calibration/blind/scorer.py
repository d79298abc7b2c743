"""A two-tower network, trained contrastively, that scores how likely a PSF is for a patch.

A spectrum cannot tell a soft scene from a soft lens, but the shapes of edges can. One tower embeds
a patch, and the other embeds an optical transfer function (OTF). Under the InfoNCE loss, the dot
product of the two embeddings tends to

    log p(patch | PSF) + a constant of the patch,

as in van den Oord et al., "Representation Learning with Contrastive Predictive Coding". Each patch
is embedded once, however many PSFs are tried.

The manual and the command call this network the judge. `pnp_sv.training.judge` trains it.
"""

import math
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.base.devices import has_bfloat16
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.denoisers.networks.unet import LayerBlock

_WEIGHTS = Path(__file__).with_name("scorer.safetensors")

# The bundled weights were trained with every number in this file, so none can change alone.
#: A patch's gradients have this side, and so the patch itself has one pixel more.
PATCH_SIDE = 48
# An OTF is sampled on a polar grid, with this many directions and these radii in cycles a pixel.
_DIRECTIONS = 8
_RADII = 0.03, 0.055, 0.08, 0.11, 0.14, 0.175, 0.21, 0.25, 0.3, 0.36, 0.43


def _polar_grid() -> Tensor:
    angles = torch.arange(_DIRECTIONS) * math.pi / _DIRECTIONS
    # The real and imaginary parts are r sin θ down the image, and r cos θ across it.
    points = 1j * torch.polar(torch.tensor(_RADII), -angles[:, None])
    return torch.view_as_real(points).flatten(0, 1)


#: Each row is the (row, col) frequency of one sample of an OTF.
OTF_FREQUENCIES = _polar_grid()


def sample_otf(psfs: Tensor) -> Tensor:
    """The OTF of ``(..., h, w)`` PSFs at `OTF_FREQUENCIES`: all real parts, then all imaginary."""
    return psfs.flatten(-2).float() @ _fourier_matrix(*psfs.shape[-2:])


@cache
def _fourier_matrix(height: int, width: int) -> Tensor:
    rows = torch.arange(height) - height // 2
    cols = torch.arange(width) - width // 2
    phase = 2 * math.pi * torch.cartesian_prod(rows, cols).float() @ OTF_FREQUENCIES.T
    return torch.cat([phase.cos(), -phase.sin()], 1)


class PSFScorer(Trainable):
    """The two towers, whose embeddings have this ``length``.

    The scales and offsets that are applied to their inputs bring each feature to about unit size.
    """

    def __init__(self, *, channels: int = 1, length: int = 96) -> None:
        super().__init__(channels, length=length)
        self.head = nn.Conv2d(5, 64, 6, stride=2, padding=2)
        self.body = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1),
            nn.LeakyReLU(0.15),
            nn.Conv2d(32, 64, 4, stride=2, padding=1),
            LayerBlock(64, "conv"),
            nn.Conv2d(64, 96, 2, stride=2),
            LayerBlock(96, "conv"),
            nn.Conv2d(96, 192, 1),
        )
        spectrum_length = (PATCH_SIDE // 2) * (PATCH_SIDE // 4)
        self.of_patch = _perceptron(2 * 192 + spectrum_length, 224, length)
        self.of_blur = _perceptron(3 * len(OTF_FREQUENCIES), 192, length)
        self.channels_last()

    def embed_patches(self, patches: Tensor) -> Tensor:
        """Embed ``(n, PATCH_SIDE + 1, PATCH_SIDE + 1)`` patches of any level and contrast."""
        gradients = torch.stack([patches.diff(dim=1)[:, :, :-1], patches.diff(dim=2)[:, :-1]], 1)
        gradients = gradients / gradients.square().mean((1, 2, 3), keepdim=True).add(1e-30).sqrt()
        maps = _contrast_maps(gradients).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16, has_bfloat16(patches.device)):
            linear, gate = self.head(maps).chunk(2, 1)
            features = self.body(linear * (1 + gate)).relu()
        means = features.mean((2, 3), dtype=torch.float32)
        maxima = features.amax((2, 3)).float()
        return self.of_patch(torch.cat([4 * means, 2 * maxima, _log_spectrum(gradients)], 1))

    def embed_otfs(self, otfs: Tensor) -> Tensor:
        """Embed transfer functions, as `sample_otf` gives them."""
        real, imaginary = otfs.chunk(2, -1)
        log_mtf = (real**2 + imaginary**2 + 1e-3).log() / 2
        return self.of_blur(torch.cat([3 * real - 1, 6 * imaginary, log_mtf + 1.3], -1))


def bundled_scorer() -> PSFScorer:
    return PSFScorer.bundled(_WEIGHTS)


def _contrast_maps(gradients: Tensor) -> Tensor:
    """Five maps: the gradients compressed, the gradients over their local rms, and its log."""
    energy = F.avg_pool2d(gradients.square().mean(1, keepdim=True), 4)
    energy = F.avg_pool2d(energy, 3, 1, 1, count_include_pad=False)
    local_rms = F.interpolate(energy, PATCH_SIDE, mode="bilinear").add(1e-4).sqrt()
    compressed = gradients * (1 + gradients.abs()).rsqrt()
    return torch.cat([compressed, gradients / local_rms, local_rms.log() + 0.3], 1)


def _log_spectrum(gradients: Tensor) -> Tensor:
    """Each patch's tapered log periodogram, binned 2×2 and flattened."""
    taper = (math.pi * (torch.arange(PATCH_SIDE) + 0.5) / PATCH_SIDE).sin()
    spectrum = torch.fft.rfft2(gradients * taper * taper[:, None], norm="ortho")
    power = (spectrum.real**2 + spectrum.imag**2).sum(1, keepdim=True)
    return F.avg_pool2d(power, 2).add(1e-6).log().flatten(1) / 3 + 0.8


def _perceptron(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.SiLU(),
        nn.Linear(width, width),
        nn.SiLU(),
        nn.Linear(width, outputs),
    )
