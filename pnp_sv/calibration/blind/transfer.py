"""The squared MTF of each block, as a tapered periodogram measures it."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np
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
    taper smooths each cross-spectrum with its own power spectrum, one axis at a time.

    Attributes:
        pairs: ``(2, p)`` indices into the nodes' PSFs, with their channels flattened.
        block_pairs, pair_weights: ``(n, k)``, the few pairs of each block and their weights.
    """

    periodograms: Periodograms
    pairs: Tensor
    block_pairs: Tensor
    pair_weights: Tensor

    @classmethod
    def for_nodes(cls, periodograms: Periodograms, nodes: Nodes, channel_count: int) -> Self:
        weights = periodograms.blocks.psf_weights(nodes, channel_count)
        pairs = (weights.T @ weights).triu().nonzero().T
        first, second = pairs
        multiplicity = torch.where(first == second, 1, 2)
        weights = weights[:, first] * weights[:, second] * multiplicity
        pair_weights, block_pairs = weights.topk(int(weights.count_nonzero(1).max()))
        return cls(periodograms, pairs, block_pairs, pair_weights)

    def squared(self, psfs: Tensor) -> Tensor:
        """The smoothed ``(n, m)`` |H|² of each block, for ``(nodes, C, *taps)`` PSFs."""
        sides = self.periodograms.blocks.sides
        # The FFT spans about a block and a PSF, so that few lags wrap into the taper's support.
        # The FFT's side is a multiple of the block's, so its frequencies include the block's.
        taps = psfs.shape[2:]
        size = tuple(n * max(round(k / n) + 1, 2) for n, k in zip(sides, taps, strict=True))
        transfers = transfer_functions(psfs.flatten(0, 1).float(), size)
        real, imaginary = transfers.real.contiguous(), transfers.imag.contiguous()
        first, second = self.pairs
        spectra = real.index_select(0, first).mul_(real.index_select(0, second))
        spectra.addcmul_(imaginary.index_select(0, first), imaginary.index_select(0, second))
        *outer_axes, last_axis = map(_leakage, sides, size)
        for axis, leakage in enumerate(outer_axes, 1):
            spectra = (leakage @ spectra.flatten(axis + 1)).unflatten(-1, spectra.shape[axis + 1 :])
        # A real FFT holds half the spectrum. The other half adds the same at opposite frequencies.
        is_own_opposite = 2 * torch.arange(spectra.shape[-1]) % size[-1] == 0
        half = last_axis[:, : spectra.shape[-1]] / (1 + is_own_opposite)
        spectra = (spectra @ half.T).flatten(1)
        at_bins, opposite = (spectra.gather(1, i.expand(len(spectra), -1)) for i in self._bins)
        mixed = F.embedding_bag(
            self.block_pairs, at_bins + opposite, mode="sum", per_sample_weights=self.pair_weights
        )
        return mixed.clamp_min_(0).add_(1e-6)

    @cached_property
    def _bins(self) -> Tensor:
        """The flat indices in a block's whole FFT of each frequency, and of its opposite."""
        sides = self.periodograms.blocks.sides
        cycles = (self.periodograms.frequency.numpy() * sides).round().astype(int).T
        indices = [np.ravel_multi_index(sign * cycles, sides, "wrap") for sign in (1, -1)]
        return torch.from_numpy(np.stack(indices))


def transfer_functions(psfs: Tensor, size: Shape) -> Tensor:
    """The real FFTs of ``(n, *taps)`` PSFs about their centres, on a grid of any ``size``."""
    axes = tuple(range(1, psfs.ndim))
    centred = _wrap(psfs, size).roll([-(k // 2) for k in psfs.shape[1:]], axes)
    return torch.fft.rfftn(centred, dim=axes)


@lru_cache(8)
def _leakage(side: int, size: int) -> Tensor:
    """The ``(side, size)`` matrix of the taper's spectral leakage along one axis.

    It maps a power spectrum at ``size`` frequencies to the expected periodogram of a tapered block
    of ``side`` pixels.
    """
    power = torch.fft.fft(sine_taper((side,)), size).abs() ** 2 / size
    return torch.stack([power.roll(shift) for shift in range(0, size, size // side)])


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
