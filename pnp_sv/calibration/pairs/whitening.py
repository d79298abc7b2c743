"""The preconditioner for node PSFs: coordinates in which the fit's Hessian is nearly the identity.

For scenes with the autocorrelation R, the Hessian of the blurred images' squared error is

    H[(n, k), (m, l)] = R(k − l) · Σᵤ weight(u) wₙ(u − k) wₘ(u − l)

for taps k, l and the windows w of nodes n, m. Photographs are smooth, and the PSFs of neighbours
overlap, so H is very ill conditioned, and the more so the wider the PSFs are. The sum over u is a
product of one sum for the rows and one for the columns. Along each axis, a generalised eigenproblem
gives a basis that makes H diagonal both for white scenes and for these. In the tensor product of
the two bases, H is nearly diagonal. This is the fast diagonalisation of Lynch, Rice and Thomas,
"Direct solution of partial difference equations by tensor product methods".
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from pnp_sv.calibration.pairs.image_pairs import ImagePairs
from pnp_sv.physics.boundary import Margin, Shape
from pnp_sv.physics.engines.tiles import fast_length
from pnp_sv.physics.nodes import hat_functions

# Two heuristic ridges keep the preconditioner finite. The first is for taps whose light leaves the
# frame, as a fraction of the weight of the best-measured tap.
_TAP_RIDGE = 0.03
# The second is for frequencies that the scenes lack, as a fraction of their variance.
_POWER_RIDGE = 1e-4


class Whitening:
    """The approximate eigendecomposition of H, for PSFs on a ``grid`` of nodes.

    `whiten` and `unwhiten` need the default grid of one node.
    """

    def __init__(self, pairs: ImagePairs, grid: Shape = (1, 1)) -> None:
        self._grid = grid
        self._psf_shape = pairs.margin.psf_shape
        correlation = _autocorrelation(pairs.subset())
        zero_row, zero_col = (k - 1 for k in self._psf_shape)
        self._rows = _diagonalise_axis(pairs, 0, grid[0], correlation[:, zero_col])
        self._cols = _diagonalise_axis(pairs, 1, grid[1], correlation[zero_row])
        # The diagonal of H is the scenes' power at about the frequency of each coordinate.
        diagonal = self._rows.lag_weights.T @ correlation @ self._cols.lag_weights
        variance = float(correlation[zero_row, zero_col] - correlation.min())
        self._power = diagonal.float().clamp_min(0) + _POWER_RIDGE * variance

    def whiten(self, psfs: Tensor) -> Tensor:
        """``(R, h, w)`` PSFs as ``(R, h · w)`` vectors, whose squared norms are about pᵀ H p."""
        return (self._rows.inverse @ psfs @ self._cols.inverse.T * self._power.sqrt()).flatten(1)

    def unwhiten(self, vectors: Tensor) -> Tensor:
        """The ``(R, h, w)`` PSFs that `whiten` would turn into these vectors."""
        coefficients = vectors.unflatten(1, self._psf_shape) / self._power.sqrt()
        return self._rows.basis @ coefficients @ self._cols.basis.T

    def solve(self, psfs: Tensor, damping: float) -> Tensor:
        """About (H + damping)⁻¹ psfs. The damping holds back what the scenes hardly show."""
        rows, cols = self._rows.basis, self._cols.basis
        # The PSFs are laid side by side as on their grid, so each basis acts along one axis.
        montage = psfs.unflatten(0, self._grid).transpose(1, 2).reshape(self._power.shape)
        montage = rows @ (rows.T @ montage @ cols / (self._power + damping)) @ cols.T
        montage = montage.view(self._grid[0], -1, self._grid[1], self._psf_shape[1])
        return montage.transpose(1, 2).flatten(0, 1)


class _AxisBasis(NamedTuple):
    """The generalised eigenvectors of H along one axis, for PSFs of k taps.

    Attributes:
        basis: Each column is a vector v, with the k taps of every node in turn.
        inverse: The inverse of ``basis``.
        lag_weights: ``(2k − 1, vectors)``, the weight of each lag of R in vᵀ H v.
    """

    basis: Tensor
    inverse: Tensor
    lag_weights: Tensor


def _diagonalise_axis(pairs: ImagePairs, axis: int, nodes: int, correlation: Tensor) -> _AxisBasis:
    """Solve the 1-D problem along ``axis``, where R has the values ``correlation``."""
    n, k = pairs.margin.frame[axis], pairs.margin.psf_shape[axis]
    margin = Margin((n,), (k,))
    weight = pairs.weights.double().mean(1 - axis)
    windows = torch.from_numpy(hat_functions(np.linspace(0, n - 1, nodes), np.arange(n)))
    if pairs.boundary == "zero":
        windows = margin.extend(windows, "constant")
    else:
        windows = margin.extend_weights(windows, pairs.boundary)
    # Row (node, tap) holds the node's window, shifted by that tap. ``overlap`` is the sum over u.
    shifted = windows.unfold(1, n, 1).flip(1).flatten(0, 1)
    overlap = shifted * weight @ shifted.T / weight.sum()

    taps = torch.arange(k).repeat(nodes)
    lags = taps[:, None] - taps
    hessian = overlap * correlation[lags + k - 1]
    white_hessian = overlap * (lags == 0) + _TAP_RIDGE * overlap.max() * torch.eye(len(taps))
    # Cholesky's factor reduces the generalised eigenproblem to an ordinary one.
    factor = torch.linalg.cholesky(white_hessian)
    inverse_factor = torch.linalg.inv(factor)
    rotation = torch.linalg.eigh(inverse_factor @ hessian @ inverse_factor.T).eigenvectors
    basis = inverse_factor.T @ rotation

    basis_by_node = basis.view(nodes, k, -1)
    overlap_by_node = overlap.view(nodes, k, nodes, k)

    def weight_of_lag(lag: int) -> Tensor:
        diagonal = overlap_by_node.diagonal(lag, 1, 3)
        product = torch.einsum("nmk,mka->nka", diagonal, basis_by_node[:, lag:])
        return (product * basis_by_node[:, : k - lag]).sum((0, 1))

    one_sided = torch.stack([weight_of_lag(lag) for lag in range(k)])
    lag_weights = torch.cat([one_sided[1:].flip(0), one_sided])
    return _AxisBasis(basis.float(), (factor @ rotation).T.float(), lag_weights)


def _autocorrelation(pairs: ImagePairs) -> Tensor:
    """The scenes' R over the lags from 1 − k to k − 1 along each axis, including their means."""
    frame, psf_shape = pairs.margin.frame, pairs.margin.psf_shape
    scenes = pairs.sharp[pairs.indices, 0]
    # A taper keeps the edges of the images from adding false detail.
    taper = torch.outer(*(torch.hann_window(n + 2, periodic=False)[1:-1] for n in frame))
    size = [fast_length(n + k) for n, k in zip(frame, psf_shape, strict=True)]

    def periodogram(scene: Tensor) -> Tensor:
        return rfft2(((scene - scene.mean()) * taper).double(), size).abs().square()

    covariance = irfft2(sum(map(periodogram, scenes)), size) / (len(scenes) * taper.square().sum())
    rows, cols = (torch.arange(1 - k, k) for k in psf_shape)
    return covariance[rows[:, None], cols] + scenes.mean((1, 2)).square().mean()
