"""Which way round a lopsided PSF lies, which no power spectrum can tell.

A PSF and the same turned by half a circle pass the same power. Restored with the wrong one, edges
are smeared into the flat places beside them, and the gradients are less sparse.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.calibration.blind.cuts import Cuts
from pnp_sv.calibration.blind.field import transfer
from pnp_sv.calibration.blind.fit import Fit

# The log odds for each standard error by which the pieces prefer one way.
_SURE = 2.5
# So many pixels at a piece's rim are spoilt by what lies outside it.
_RIM = 5


def upright_odds(fit: Fit, pieces: list[Cuts]) -> float:
    """The probability of the fitted 2-D PSFs, against the same turned by half a circle."""
    noise, turned = float(fit.spectra.own[:, -1].median().exp()), fit.psfs.flip(2, 3)
    gains = torch.cat(
        [_spread(own, fit, turned, noise) - _spread(own, fit, fit.psfs, noise) for own in pieces]
    )
    return float((_SURE * gains.sum() / (gains.norm() + 1e-12)).sigmoid())


def _spread(cuts: Cuts, fit: Fit, psfs: Tensor, noise: float) -> Tensor:
    """For each piece, the mean log of the local power of its restored gradients."""
    (height, width), slopes = cuts.sides, cuts.slopes
    shares = cuts.shares(fit.field.nodes, psfs.shape[1])
    passed = transfer(torch.tensordot(shares, psfs.flatten(0, 1), 1), cuts.sides)
    f2 = torch.fft.fftfreq(height)[:, None] ** 2 + torch.fft.rfftfreq(width) ** 2
    # A sharp scene's gradients are stronger than these, and about as strong at all frequencies.
    penalty = 5 * f2 * noise / slopes.square().mean((1, 2, 3))[:, None, None] + 0.002
    wiener = passed.conj() / (passed.abs() ** 2 + penalty)

    down, across = (
        (2 * (math.pi * (torch.arange(n) + 0.5) / n).sin()).clamp_max(1) for n in cuts.sides
    )
    restored = torch.fft.irfft2(
        torch.fft.rfft2(slopes * down[:, None] * across) * wiener[:, None], cuts.sides
    )
    rim = min(_RIM, (min(cuts.sides) - 2) // 3)
    local = F.avg_pool2d(restored.square().sum(1), 2, 1)[:, rim:-rim, rim:-rim].flatten(1)
    return (local + 0.05 * local.mean(1, keepdim=True) + 1e-12).log().mean(1)
