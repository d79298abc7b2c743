"""Resolve the 180° ambiguity of an asymmetric PSF, by the sparsity of the restored gradients.

A PSF and its rotation by 180° have the same MTF, so no power spectrum can tell them apart. For a
lens, they differ in the sign of coma. Deconvolution with the wrong one smears edges into the flat
places beside them, which makes the gradients less sparse.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.calibration.blind.crops import Crops
from pnp_sv.calibration.blind.transfer import transfer_functions
from pnp_sv.physics.nodes import Nodes

# The log odds grow by this for each standard error by which the crops prefer one orientation.
_LOG_ODDS_PER_SIGMA = 2.5
# Light from outside a crop spoils this many pixels at its border.
_BORDER = 5


def orientation_probability(
    psfs: Tensor, nodes: Nodes, crop_sets: list[Crops], noise_variance: float
) -> float:
    """The probability that ``(nodes, C, h, w)`` PSFs blurred the crops, and not their rotations."""
    rotated = psfs.flip(2, 3)
    advantages = torch.cat(
        [
            _sparsity_cost(crops, rotated, nodes, noise_variance)
            - _sparsity_cost(crops, psfs, nodes, noise_variance)
            for crops in crop_sets
        ]
    )
    # The sum over the norm is a z-score, if each crop's advantage has a random sign.
    log_odds = _LOG_ODDS_PER_SIGMA * advantages.sum() / (advantages.norm() + 1e-12)
    return float(log_odds.sigmoid())


def _sparsity_cost(crops: Crops, psfs: Tensor, nodes: Nodes, noise_variance: float) -> Tensor:
    """For each crop, the mean log energy of its Wiener-filtered gradients. Lower is sparser."""
    height, width = crops.sides
    gradients = crops.gradients
    local_psfs = torch.tensordot(crops.psf_weights(nodes, psfs.shape[1]), psfs.flatten(0, 1), 1)
    otfs = transfer_functions(local_psfs, crops.sides)
    # The noise's gradients have power in proportion to f². A sharp scene's are about white, and
    # stronger than the blurred ones. The factor that allows for that, and the floor, are heuristic.
    squared_frequency = torch.fft.fftfreq(height)[:, None] ** 2 + torch.fft.rfftfreq(width) ** 2
    gradient_power = gradients.square().mean((1, 2, 3))[:, None, None]
    inverse_snr = 5 * squared_frequency * noise_variance / gradient_power + 0.002
    wiener = otfs.conj() / (otfs.abs() ** 2 + inverse_snr)

    tapered = gradients * _flat_topped_taper(height)[:, None] * _flat_topped_taper(width)
    restored = torch.fft.irfft2(torch.fft.rfft2(tapered) * wiener[:, None], crops.sides)
    border = min(_BORDER, (min(crops.sides) - 2) // 3)
    energy = F.avg_pool2d(restored.square().sum(1), 2, 1)
    energy = energy[:, border:-border, border:-border].flatten(1)
    # The floor keeps the noise in flat places from ruling the logarithm.
    return (energy + 0.05 * energy.mean(1, keepdim=True) + 1e-12).log().mean(1)


def _flat_topped_taper(length: int) -> Tensor:
    return (2 * (math.pi * (torch.arange(length) + 0.5) / length).sin()).clamp_max(1)
