"""The squared MTF of each block, as a tapered periodogram measures it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.calibration.blind.periodograms import Periodograms, sine_taper
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import Nodes


@dataclass(frozen=True)
class BlockMTF:
    """The map from the nodes' PSFs to the expected periodograms of blurred white noise.

    A block's PSF is a weighted sum of the nodes', so its |H|² is a weighted sum of cross-spectra
    between pairs of nodes. Blocks far outnumber those pairs, so only the pairs are transformed. The
    taper smooths each cross-spectrum, which is to multiply its lags by the taper's autocorrelation.

    Attributes:
        pairs: ``(2, p)`` indices into the nodes' PSFs, with their channels flattened.
        pair_weights: ``(n, p)``, the weight of each pair in each block.
    """

    periodograms: Periodograms
    pairs: Tensor
    pair_weights: Tensor

    @classmethod
    def for_nodes(cls, periodograms: Periodograms, nodes: Nodes, channel_count: int) -> Self:
        weights = periodograms.blocks.psf_weights(nodes, channel_count)
        pairs = (weights.T @ weights).triu().nonzero().T
        first, second = pairs
        multiplicity = torch.where(first == second, 1, 2)
        return cls(periodograms, pairs, weights[:, first] * weights[:, second] * multiplicity)

    def squared(self, psfs: Tensor) -> Tensor:
        """The smoothed ``(n, m)`` |H|² of each block, for ``(nodes, C, *taps)`` PSFs."""
        sides = self.periodograms.blocks.sides
        axes = tuple(range(1, psfs.ndim - 1))
        # The FFT spans about a block and a PSF, so that few lags wrap into the taper's support.
        # It is a whole number of blocks, so that the lags can be folded into one.
        taps = psfs.shape[2:]
        size = tuple(n * max(round(k / n) + 1, 2) for n, k in zip(sides, taps, strict=True))
        first, second = transfer_functions(psfs.flatten(0, 1).float(), size)[self.pairs]
        lags = torch.fft.irfftn(first * second.conj(), size, axes)
        lags *= _lag_window(sides, size)
        cross_spectra = torch.fft.rfftn(_wrap(lags, sides), dim=axes).real.flatten(1)
        return (self.pair_weights @ cross_spectra[:, self.periodograms.bins]).clamp_min(0) + 1e-6


def transfer_functions(psfs: Tensor, size: Shape) -> Tensor:
    """The real FFTs of ``(n, *taps)`` PSFs about their centres, on a grid of any ``size``."""
    axes = tuple(range(1, psfs.ndim))
    centred = _wrap(psfs, size).roll([-(k // 2) for k in psfs.shape[1:]], axes)
    return torch.fft.rfftn(centred, dim=axes)


@lru_cache(4)
def _lag_window(sides: Shape, size: Shape) -> Tensor:
    """The circular autocorrelation of a block's taper, on a grid of this ``size``."""
    return torch.fft.irfftn(torch.fft.rfftn(sine_taper(sides), size).abs() ** 2, size)


def _wrap(stack: Tensor, size: Shape) -> Tensor:
    """Periodise each array of a stack: pad it to ``size``, or fold the excess back and add it."""
    padding: list[int] = []
    for period, length in zip(size, stack.shape[1:], strict=True):
        padding = [0, -length % period, *padding]
    stack = F.pad(stack, padding)
    for axis, period in enumerate(size, 1):
        if stack.shape[axis] > period:
            stack = stack.unflatten(axis, (-1, period)).sum(axis)
    return stack
