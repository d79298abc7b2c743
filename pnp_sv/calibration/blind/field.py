"""A field of PSFs with a few unknown numbers, and the power that it passes to each block."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor

from pnp_sv.calibration.blind.blocks import Blocks, window
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import Nodes


@dataclass(frozen=True)
class Field:
    """``psfs`` turns ``count`` numbers into the ``(n, C, *taps)`` PSFs at the ``nodes``.

    The numbers are in units of what is plausible: each has a prior mean of 0 and a variance of 1.
    """

    nodes: Nodes
    count: int
    psfs: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Passing:
    """The expected power in each block, if the scene's gradients are white.

    A block's PSF is a mix of the nodes' own, so its |H|² is a mix of the products of pairs of
    their spectra. The window smooths each product, by tapering its lags.

    Attributes:
        pairs: ``(2, p)`` indices into the nodes' PSFs, with their channels flattened.
        shares: ``(n, p)``, the weight of each pair in each block.
    """

    blocks: Blocks
    pairs: Tensor
    shares: Tensor

    @classmethod
    def of(cls, blocks: Blocks, nodes: Nodes, channels: int) -> Self:
        mixes = blocks.cuts.shares(nodes, channels)
        pairs = (mixes.T @ mixes).triu().nonzero().T
        twice = 1 + (pairs[0] != pairs[1])
        return cls(blocks, pairs, mixes[:, pairs[0]] * mixes[:, pairs[1]] * twice)

    def __call__(self, psfs: Tensor) -> Tensor:
        sides, axes = self.blocks.cuts.sides, tuple(range(1, psfs.ndim - 1))
        size = tuple(
            n * max(round(k / n) + 1, 2) for n, k in zip(sides, psfs.shape[2:], strict=True)
        )
        spectra = transfer(psfs.flatten(0, 1).float(), size)
        first, second = spectra[self.pairs]
        lags = torch.fft.irfftn(first * second.conj(), size, axes)
        lags *= _taper(sides, size)
        smoothed = torch.fft.rfftn(_wrapped(lags, sides), dim=axes).real.flatten(1)
        return (self.shares @ smoothed[:, self.blocks.used]).clamp_min(0) + 1e-6


@lru_cache(4)
def _taper(sides: Shape, size: Shape) -> Tensor:
    """The autocorrelation of a block's window, on a torus of this ``size``."""
    return torch.fft.irfftn(torch.fft.rfftn(window(sides), size).abs() ** 2, size)


def transfer(psfs: Tensor, size: Shape) -> Tensor:
    """The real FFTs of ``(n, *taps)`` PSFs about their centres, on a grid of any ``size``."""
    axes = tuple(range(1, psfs.ndim))
    centred = _wrapped(psfs, size).roll([-(k // 2) for k in psfs.shape[1:]], axes)
    return torch.fft.rfftn(centred, dim=axes)


def _wrapped(stack: Tensor, size: Shape) -> Tensor:
    """``(n, *any)`` values wound round a torus of this ``size``."""
    widths = [w for n, k in zip(size, stack.shape[1:], strict=True) for w in (-k % n, 0)]
    stack = torch.nn.functional.pad(stack, widths[::-1])
    for axis, n in enumerate(size, 1):
        if stack.shape[axis] > n:
            stack = stack.unflatten(axis, (-1, n)).sum(axis)
    return stack
