"""A hierarchical prior for the power spectrum of a sharp scene, and for the level of the noise.

The logarithm of a block's spectrum is a sum of smooth basis functions. Their coefficients scatter
from block to block about means that belong to the image. Those hyperparameters are unknown too: a
scene may be soft, or have a direction, all over or in one part of the frame. So a smooth fall of
the spectrum says little about the optics. What a scene cannot do is repeat, block after block, the
dips and shoulders of an MTF.

The coefficients' means and standard deviations are based on 115 photographs from CID22 and
CLIC 2025. The deviations between images were then widened, since a few scenes lie far out.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pnp_sv.calibration.blind.periodograms import Periodograms

# A change of slope leaves the spectrum unchanged at this frequency, in cycles a pixel.
_PIVOT = 0.15
# The slope and the curvature have this correlation: steeper spectra bend less.
_SLOPE_CURVATURE_CORRELATION = -0.6
# The slope changes by about this much from the frame's centre to its edge, as it does where a
# subject is out of focus.
_SLOPE_TREND_STD = 0.7
# The log noise variance is a parabola in a block's log brightness, whose three coefficients have
# these standard deviations. The blocks scatter about it by the next.
_NOISE_POLYNOMIAL_STDS = 5.0, 1.0, 0.5
_NOISE_SCATTER = 0.15
# The deviations within an image were measured with sampling error, so only this fraction is used.
_WITHIN_IMAGE_SCALE = 0.8


class _BasisFunction(NamedTuple):
    """A function of frequency, and its coefficient's mean and two standard deviations."""

    values: Tensor
    mean: float
    within_image: float
    between_images: float


@dataclass(frozen=True, kw_only=True)
class SpectrumPrior:
    """The prior of each block's k coefficients and, after them, of its log noise variance.

    Attributes:
        baseline: ``(m,)``, the log spectrum of the gradients when all coefficients are 0.
        basis: ``(m, k)``, the functions that are added to the baseline.
        mean: ``(k + 1,)``, the means over all images.
        design: ``(n, k + 1, j)``, how the image's j standardised hyperparameters shift the means
            of each block.
        precision: ``(k + 1, k + 1)``, the inverse covariance of a block about its shifted means.
    """

    baseline: Tensor
    basis: Tensor
    mean: Tensor
    design: Tensor
    precision: Tensor

    @classmethod
    def for_blocks(cls, periodograms: Periodograms, voxel_aspect: float = 1.0) -> Self:
        """Build the prior. A volume's scene is taken to be isotropic in physical units."""
        frequency = periodograms.frequency
        voxel = torch.tensor([voxel_aspect, 1, 1][-frequency.shape[1] :])
        physical_frequency = frequency / voxel
        values, means, within, between = zip(*_basis_functions(physical_frequency), strict=True)
        scene_covariance = _covariance(_WITHIN_IMAGE_SCALE * torch.tensor(within))
        covariance = torch.block_diag(scene_covariance, torch.tensor(_NOISE_SCATTER**2))
        return cls(
            # The scene's power falls as 1/f² in physical units, and a gradient multiplies it by f²
            # in pixels. With square pixels the two cancel.
            baseline=2 * (frequency.norm(dim=1) / physical_frequency.norm(dim=1)).log(),
            basis=torch.stack(values, 1),
            mean=torch.tensor([*means, math.log(_rough_noise_variance(periodograms))]),
            design=_design(periodograms, torch.tensor(between)),
            precision=covariance.inverse(),
        )

    @cached_property
    def pairs(self) -> Tensor:
        """``(2, p)``, the indices of each unordered pair of basis functions."""
        return torch.triu_indices(self.basis.shape[1], self.basis.shape[1])

    @cached_property
    def basis_products(self) -> Tensor:
        """``(m, p)``, the product of each of those `pairs`."""
        return self.basis[:, self.pairs].prod(1)


def _design(periodograms: Periodograms, between_images: Tensor) -> Tensor:
    """The design matrix. Its columns are the image's mean coefficients, the slope's three trends
    over the frame, and the three terms of the noise's parabola."""
    blocks, count = periodograms.blocks, len(between_images)
    brightness = blocks.pixels.flatten(1).mean(1)
    log_brightness = (brightness + 0.05 * brightness.mean()).log()
    log_brightness = log_brightness - log_brightness.median()
    powers = log_brightness[:, None] ** torch.arange(3)

    design = torch.zeros(len(blocks), count + 1, count + 5)
    # The height needs no mean for the image, since each block's is nearly free.
    design[:, :count, : count - 1] = torch.linalg.cholesky(_covariance(between_images))[:, 1:]
    design[:, 1, count - 1 : count + 2] = _SLOPE_TREND_STD * blocks.position_terms
    design[:, count, count + 2 :] = powers * torch.tensor(_NOISE_POLYNOMIAL_STDS)
    return design


def _rough_noise_variance(periodograms: Periodograms) -> float:
    """A first estimate of the noise, from the high frequencies of the quieter blocks."""
    radius = periodograms.frequency.norm(dim=1)
    highest = radius >= radius.quantile(0.6)
    variances = (periodograms.power / periodograms.white_noise_power)[:, highest].mean(1)
    return float(variances.quantile(0.2))


def _basis_functions(frequency: Tensor) -> list[_BasisFunction]:
    """The basis at ``(m, axes)`` frequencies. The height, slope and curvature come first."""
    radius = frequency.norm(dim=1)
    log_radius = (radius / _PIVOT).log()
    basis = [
        _BasisFunction(torch.ones_like(radius), 0, 50, 1),
        _BasisFunction(-log_radius, 0.9, 1, 0.9),
        _BasisFunction(0.45 * log_radius - 10 * (radius**2 - _PIVOT**2), 0.8, 0.5, 0.34),
    ]
    # Ripples along the radius allow small departures from that smooth curve.
    for k in range(4):
        ripple = (math.pi * (k + 2) * (2 * radius).clamp_max(1) ** 0.7).cos()
        basis.append(_BasisFunction(ripple, 0, 0.15 / (1 + 0.3 * k), 0.2 / (1 + 0.3 * k)))

    # Even harmonics of the angle let the height depend on direction, and the first three let the
    # slope do so too. Scenes favour vertical and horizontal, so cosines vary more than sines.
    is_volume = frequency.shape[1] == 3
    direction = torch.complex(frequency[:, -1], frequency[:, -2]) / radius
    harmonic_count = 2 if is_volume else 6
    for k in range(1, harmonic_count + 1):
        harmonic = direction ** (2 * k)
        basis.append(_BasisFunction(harmonic.real, 0, 1.3 / k, 0.75 / k**0.7))
        basis.append(_BasisFunction(harmonic.imag, 0, 0.95 / k, 0.5 / k**1.5))
        if k <= 3:
            basis.append(_BasisFunction(log_radius * harmonic.real, 0, 0.8 / k**0.7, 0.3 / k**0.5))
            basis.append(_BasisFunction(log_radius * harmonic.imag, 0, 0.55 / k**0.7, 0.3 / k))
    # Resampling and compression act along the rows and the columns, and on the finest detail.
    for k in 2, 4:
        basis.append(_BasisFunction(16 * radius**2 * (direction**k).real, 0, 0.05, 0.15))

    # A volume also has harmonics of the elevation. Photographs cannot give their deviations, so
    # those are heuristics.
    if is_volume:
        sine = frequency[:, 0] / radius
        axial = 2 * sine**2 - 1
        for harmonic in axial, 2 * sine * direction.real, 2 * sine * direction.imag:
            basis.append(_BasisFunction(harmonic, 0, 0.9, 0.4))
        basis.append(_BasisFunction(log_radius * axial, 0, 0.6, 0.3))
        basis.append(_BasisFunction(2 * axial**2 - 1, 0, 0.5, 0.2))
    return basis


def _covariance(stds: Tensor) -> Tensor:
    """The coefficients' covariance, in which only the slope and the curvature are correlated."""
    correlation = torch.eye(len(stds))
    correlation[1, 2] = correlation[2, 1] = _SLOPE_CURVATURE_CORRELATION
    return correlation * stds * stds[:, None]
