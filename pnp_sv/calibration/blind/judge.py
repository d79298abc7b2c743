"""A small network that says how likely each PSF is to have blurred a patch.

A spectrum cannot tell a soft scene from a soft lens, but the shapes of edges can. One half of the
network describes a patch by a vector, and the other describes a transfer function. They are
trained so that the product of the two is

    log p(patch | PSF) + a constant of the patch,

as in van den Oord et al., "Representation Learning with Contrastive Predictive Coding". Each patch
is looked at once, however many fields are tried.
"""

import math
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.base.devices import has_bfloat16
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.denoisers.networks.unet import Block

WEIGHTS = Path(__file__).with_name("judge.safetensors")
#: A patch has one pixel more than this each way, and so has this many differences.
SIDE = 48
# A transfer function is read along so many directions, at these frequencies in cycles a pixel.
_DIRECTIONS, _RADII = 8, (0.03, 0.055, 0.08, 0.11, 0.14, 0.175, 0.21, 0.25, 0.3, 0.36, 0.43)
_ANGLES = torch.arange(_DIRECTIONS) * math.pi / _DIRECTIONS
#: ``(s, 2)``, down and across.
FREQUENCY = torch.view_as_real(1j * torch.polar(torch.tensor(_RADII), -_ANGLES[:, None])).flatten(
    0, 1
)


def sampled(psfs: Tensor) -> Tensor:
    """The ``(..., 2 s)`` real and imaginary parts of the spectra of ``(..., h, w)`` PSFs."""
    return psfs.flatten(-2).float() @ _waves(*psfs.shape[-2:])


@cache
def _waves(height: int, width: int) -> Tensor:
    places = torch.cartesian_prod(
        torch.arange(height) - height // 2, torch.arange(width) - width // 2
    )
    phase = 2 * math.pi * places.float() @ FREQUENCY.T
    return torch.cat([phase.cos(), -phase.sin()], 1)


class PSFScorer(Trainable):
    def __init__(self, *, channels: int = 1, length: int = 96) -> None:
        super().__init__(channels, length=length)
        self.head = nn.Conv2d(5, 64, 6, 2, 2)
        self.body = nn.Sequential(
            *(nn.Conv2d(32, 32, 3, padding=1), nn.LeakyReLU(0.15)),
            *(nn.Conv2d(32, 64, 4, 2, 1), Block(64, "conv")),
            *(nn.Conv2d(64, 96, 2, 2), Block(96, "conv"), nn.Conv2d(96, 192, 1)),
        )
        self.of_patch = _perceptron(2 * 192 + (SIDE // 2) * (SIDE // 4), 224, length)
        self.of_blur = _perceptron(3 * len(FREQUENCY), 192, length)
        self.channels_last()

    def patches(self, pixels: Tensor) -> Tensor:
        """The vectors of ``(n, SIDE + 1, SIDE + 1)`` patches, whatever their level and contrast."""
        slopes = torch.stack([pixels.diff(dim=1)[:, :, :-1], pixels.diff(dim=2)[:, :-1]], 1)
        slopes = slopes / slopes.square().mean((1, 2, 3), keepdim=True).add(1e-30).sqrt()
        energy = F.avg_pool2d(slopes.square().mean(1, keepdim=True), 4)
        energy = F.avg_pool2d(energy, 3, 1, 1, count_include_pad=False)
        local = F.interpolate(energy, SIDE, mode="bilinear").add(1e-4).sqrt()
        maps = torch.cat(
            [slopes * (1 + slopes.abs()).rsqrt(), slopes / local, local.log() + 0.3], 1
        )

        fade = (math.pi * (torch.arange(SIDE) + 0.5) / SIDE).sin()
        spectrum = torch.fft.rfft2(slopes * fade * fade[:, None], norm="ortho")
        power = (spectrum.real**2 + spectrum.imag**2).sum(1, keepdim=True)
        spectrum = F.avg_pool2d(power, 2).add(1e-6).log().flatten(1) / 3 + 0.8
        with torch.autocast("cpu", torch.bfloat16, has_bfloat16(pixels.device)):
            first, second = self.head(maps.contiguous(memory_format=torch.channels_last)).chunk(
                2, 1
            )
            found = self.body(first * (1 + second)).relu()
        pooled = found.mean((2, 3), dtype=torch.float32), found.amax((2, 3)).float()
        return self.of_patch(torch.cat([4 * pooled[0], 2 * pooled[1], spectrum], 1))

    def blurs(self, samples: Tensor) -> Tensor:
        """The vectors of transfer functions that were `sampled`."""
        real, imaginary = samples.chunk(2, -1)
        power = (real**2 + imaginary**2 + 1e-3).log() / 2 + 1.3
        return self.of_blur(torch.cat([3 * real - 1, 6 * imaginary, power], -1))


def _perceptron(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.SiLU(),
        nn.Linear(width, width),
        nn.SiLU(),
        nn.Linear(width, outputs),
    )


def bundled_judge() -> PSFScorer:
    return PSFScorer.bundled(WEIGHTS)
