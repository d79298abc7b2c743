"""What the spectrum of a sharp scene may be, and how that of the noise changes with the level.

The logarithm of a block's spectrum is a mix of smooth shapes. Their amounts scatter from block to
block about means which belong to the image, and which are unknown too: a scene may be soft, or
have a grain, all over or in one part of the frame. So a smooth fall of the spectrum says little
about the optics. What a scene cannot do is repeat, block after block, the dips and shoulders of a
transfer function.

The usual amounts and their spreads start from those of 115 photographs from CID22 and CLIC 2025.
Those between images are widened, since a few scenes lie far out.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from pnp_sv.calibration.blind.blocks import Blocks

# Slopes are reckoned from this frequency, in cycles a pixel.
_PIVOT = 0.15
# Steeper spectra bend less.
_CORRELATION = -0.6
# How far the slope changes from the frame's centre to its edge, as where a subject is out of focus.
_REGIONAL = 0.7
# The spread of the log of the noise's variance: between blocks, and of the terms of its parabola.
_NOISE_WITHIN, _NOISE_BETWEEN = 0.15, (5.0, 1.0, 0.5)
# Neighbouring blocks scatter by this share of the spreads below, which include their chance errors.
_WITHIN = 0.8


class _Shape(NamedTuple):
    """Its values at each frequency, its usual amount, and the spread within and between images."""

    values: Tensor
    usual: float
    within: float
    between: float


@dataclass(frozen=True, kw_only=True)
class Scene:
    """A block has k amounts of the ``basis``, and then the log of its noise's variance.

    Attributes:
        basis: ``(m, k)`` shapes, which are added to the ``base``.
        usual: The ``k + 1`` means over all images.
        design: ``(n, k + 1, j)``. The image's own j unknowns, each of unit variance, move the
            means of each block by this.
        precision: That of a block's numbers about those means.
    """

    base: Tensor
    basis: Tensor
    usual: Tensor
    design: Tensor
    precision: Tensor

    @classmethod
    def of(cls, blocks: Blocks, aspect: float = 1.0) -> Self:
        """A volume's scene is alike in all directions, and its voxel ``aspect`` times as deep."""
        frequency = blocks.frequency / torch.tensor([aspect, 1, 1][-len(blocks.cuts.sides) :])
        values, usual, within, between = zip(*_shapes(frequency), strict=True)
        count = len(values)
        common = torch.linalg.cholesky(_covariance(torch.tensor(between)))[:, 1:]

        levels = blocks.cuts.pixels.flatten(1).mean(1)
        level = (levels + 0.05 * levels.mean()).log()
        level = level - level.median()
        noise = level[:, None] ** torch.arange(3) * torch.tensor(_NOISE_BETWEEN)

        design = torch.zeros(len(levels), count + 1, count + 5)
        design[:, :count, : count - 1] = common
        design[:, 1, count - 1 : count + 2] = _REGIONAL * blocks.cuts.regions
        design[:, count, count + 2 :] = noise
        finest = blocks.frequency.norm(dim=1)
        finest = finest >= finest.quantile(0.6)
        quiet = (blocks.power / gradient_gain(blocks))[:, finest].mean(1).quantile(0.2)
        covariance = torch.block_diag(
            _covariance(_WITHIN * torch.tensor(within)), torch.tensor(_NOISE_WITHIN**2)
        )
        return cls(
            base=2 * (blocks.frequency.norm(dim=1) / frequency.norm(dim=1)).log(),
            basis=torch.stack(values, 1),
            usual=torch.tensor([*usual, math.log(quiet)]),
            design=design,
            precision=covariance.inverse(),
        )

    @cached_property
    def products(self) -> Tensor:
        """``(m, k²)``, those of each two shapes."""
        return (self.basis[:, :, None] * self.basis[:, None]).flatten(1)


def gradient_gain(blocks: Blocks) -> Tensor:
    """The power of the differences of unit white noise."""
    return 4 * (math.pi * blocks.frequency).sin().square().sum(1)


def _shapes(frequency: Tensor) -> list[_Shape]:
    """The height, the slope and the bend; ripples along the radius; and harmonics of the angle."""
    radius = frequency.norm(dim=1)
    log = (radius / _PIVOT).log()
    shapes = [
        _Shape(torch.ones_like(radius), 0, 50, 1),
        _Shape(-log, 0.9, 1, 0.9),
        _Shape(0.45 * log - 10 * (radius**2 - _PIVOT**2), 0.8, 0.5, 0.34),
    ]
    for k in range(4):
        ripple = (math.pi * (k + 2) * (2 * radius).clamp_max(1) ** 0.7).cos()
        shapes.append(_Shape(ripple, 0, 0.15 / (1 + 0.3 * k), 0.2 / (1 + 0.3 * k)))
    turn = torch.complex(frequency[:, -1], frequency[:, -2]) / radius
    for k in range(1, 7 if frequency.shape[1] == 2 else 3):
        # Scenes favour the upright and the level, so the cosines vary more than the sines.
        wave = turn ** (2 * k)
        shapes += [
            _Shape(wave.real, 0, 1.3 / k, 0.75 / k**0.7),
            _Shape(wave.imag, 0, 0.95 / k, 0.5 / k**1.5),
        ]
        if k <= 3:
            shapes += [
                _Shape(log * wave.real, 0, 0.8 / k**0.7, 0.3 / k**0.5),
                _Shape(log * wave.imag, 0, 0.55 / k**0.7, 0.3 / k),
            ]
    # Resampling and compression act along the rows and the columns, and on the finest detail.
    shapes += [_Shape(16 * radius**2 * (turn**k).real, 0, 0.05, 0.15) for k in (2, 4)]
    if frequency.shape[1] == 3:
        rise = frequency[:, 0] / radius
        tilts = 2 * rise**2 - 1, 2 * rise * turn.real, 2 * rise * turn.imag
        shapes += [_Shape(tilt, 0, 0.9, 0.4) for tilt in tilts]
        shapes += [_Shape(log * tilts[0], 0, 0.6, 0.3), _Shape(2 * tilts[0] ** 2 - 1, 0, 0.5, 0.2)]
    return shapes


def _covariance(spreads: Tensor) -> Tensor:
    correlation = torch.eye(len(spreads))
    correlation[1, 2] = correlation[2, 1] = _CORRELATION
    return correlation * spreads * spreads[:, None]
