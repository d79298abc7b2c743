"""Coordinates for node PSFs in which the error of their images is about a plain sum of squares.

For scenes with the autocorrelation R, the Hessian of that error is

    H[(n, k), (m, l)] = R(k − l) · Σᵤ weight(u) wₙ(u − k) wₘ(u − l)

for taps k, l and the windows w of nodes n, m. Photographs are smooth, and the PSFs of neighbours
overlap, so it is very ill conditioned, and the more so the wider they are. The sum over u is a
product of one for the rows and one for the columns. Along each axis there is a basis that makes it
diagonal both for white scenes and for these, and in the product of the two H is nearly diagonal.
This is the fast diagonalisation of Lynch, Rice and Thomas, "Direct solution of partial difference
equations by tensor product methods".
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from pnp_sv.calibration.pairs.stored import Pairs
from pnp_sv.physics.boundary import Margin, Shape
from pnp_sv.physics.engines.tiles import fast_length
from pnp_sv.physics.nodes import hats

# A tap whose light leaves the frame is given this share of the weight of one that is seen.
_UNSEEN = 0.03
# No frequency of the scenes counts as weaker than this share of their variance.
_WEAKEST = 1e-4


class Whitening:
    """For ``(…, rows · cols, h, w)`` PSFs on a ``grid``, which is one node unless it is given."""

    def __init__(self, pairs: Pairs, grid: Shape = (1, 1)) -> None:
        lags, self.grid, self.taps = _autocorrelation(pairs.sample()), grid, pairs.margin.psf_shape
        middle = [k - 1 for k in self.taps]
        self.down = _axis(pairs, 0, grid[0], lags[:, middle[1]])
        self.across = _axis(pairs, 1, grid[1], lags[middle[0]])
        #: The diagonal of H: the scenes' power at about the frequency of each coordinate.
        self.power = (self.down.lags.T @ lags @ self.across.lags).float().clamp_min(0)
        self.power += _WEAKEST * float(lags[*middle] - lags.min())

    def whiten(self, psfs: Tensor) -> Tensor:
        """Each of these ``(R, h, w)`` PSFs of one node, as a vector."""
        return (self.down.inverse @ psfs @ self.across.inverse.T * self.power.sqrt()).flatten(1)

    def colour(self, white: Tensor) -> Tensor:
        """The inverse of `whiten`."""
        scaled = white.unflatten(1, self.taps) / self.power.sqrt()
        return self.down.basis @ scaled @ self.across.basis.T

    def solve(self, psfs: Tensor, damping: float) -> Tensor:
        """About (H + damping)⁻¹ psfs. The damping holds back what the scenes hardly show."""
        down, across = self.down.basis, self.across.basis
        sheet = psfs.unflatten(0, self.grid).transpose(1, 2).reshape(self.power.shape)
        sheet = down @ (down.T @ sheet @ across / (self.power + damping)) @ across.T
        return (
            sheet.view(self.grid[0], -1, self.grid[1], self.taps[1]).transpose(1, 2).flatten(0, 1)
        )


class _Axis(NamedTuple):
    """A column of ``basis`` holds the taps of all nodes. That of ``lags`` is its weight on R."""

    basis: Tensor
    inverse: Tensor
    lags: Tensor


def _axis(pairs: Pairs, axis: int, nodes: int, correlation: Tensor) -> _Axis:
    n, k = pairs.margin.frame[axis], pairs.margin.psf_shape[axis]
    line, weight = Margin((n,), (k,)), pairs.weights.double().mean(1 - axis)
    windows = torch.from_numpy(hats(np.linspace(0, n - 1, nodes), np.arange(n)))
    if pairs.boundary == "zero":
        windows = line.extend(windows, "constant")
    else:
        windows = line.extend_weights(windows, pairs.boundary)
    shifted = windows.unfold(1, n, 1).flip(1).flatten(0, 1)
    overlap = shifted * weight @ shifted.T / weight.sum()

    taps = torch.arange(k).repeat(nodes)
    lag = taps[:, None] - taps
    white = overlap * (lag == 0) + _UNSEEN * overlap.max() * torch.eye(len(taps))
    factor = torch.linalg.cholesky(white)
    undo = torch.linalg.inv(factor)
    turn = torch.linalg.eigh(undo @ (overlap * correlation[lag + k - 1]) @ undo.T).eigenvectors
    basis = undo.T @ turn

    own, blocks = basis.view(nodes, k, -1), overlap.view(nodes, k, nodes, k)

    def at(lag: int) -> Tensor:
        mixed = torch.einsum("nmk,mka->nka", blocks.diagonal(lag, 1, 3), own[:, lag:])
        return (mixed * own[:, : k - lag]).sum((0, 1))

    lags = torch.stack([at(lag) for lag in range(k)])
    return _Axis(basis.float(), (factor @ turn).T.float(), torch.cat([lags[1:].flip(0), lags]))


def _autocorrelation(pairs: Pairs) -> Tensor:
    """R over the lags from 1 − k to k − 1, with the scenes' means."""
    frame, taps, scenes = pairs.margin.frame, pairs.margin.psf_shape, pairs.sharp[pairs.chosen, 0]
    # Tapered, so that the edges of the images add no false detail.
    taper = torch.outer(*(torch.hann_window(n + 2, periodic=False)[1:-1] for n in frame))
    size = [fast_length(n + k) for n, k in zip(frame, taps, strict=True)]
    power = sum(rfft2(((s - s.mean()) * taper).double(), size).abs().square() for s in scenes)
    lags = irfft2(power, size) / (len(scenes) * taper.square().sum())
    rows, cols = (torch.arange(1 - k, k) for k in taps)
    return lags[rows[:, None], cols] + scenes.mean((1, 2)).square().mean()
