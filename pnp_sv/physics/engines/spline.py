"""Cubic B-spline interpolation at fixed points, with its exact transpose."""

from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.physics.boundary import Shape

# The inverse of the cubic B-spline's filter [1, 4, 1] / 6 has taps in proportion to this pole to
# the power |n|. It is cut off at a radius where they have fallen to 4e-4 of the peak.
_POLE = 3**0.5 - 2
_PREFILTER_RADIUS = 6


class SplineSampler:
    """Evaluates a spline of ``(..., *shape)`` coefficients at fixed rows and columns.

    Each point reads the 4×4 coefficients around it, which must all lie within ``shape``.
    """

    def __init__(self, rows: np.ndarray, cols: np.ndarray, shape: Shape, like: Tensor) -> None:
        def weights(coordinates: np.ndarray) -> Tensor:
            return _basis(torch.from_numpy(coordinates % 1).to(like.dtype)).to(like.device)

        self.shape = shape
        corners = (np.floor(rows) - 1) * shape[1] + np.floor(cols) - 1
        #: The flat index of the first of each point's coefficients.
        self.corners = torch.from_numpy(corners.astype(np.int64)).to(like.device)
        self.row_weights = weights(rows)
        self.col_weights = weights(cols)

    def forward(self, coefficients: Tensor) -> Tensor:
        """The ``(..., points)`` values of the spline."""
        flat = coefficients.flatten(-2)
        index = self.corners.expand(*flat.shape[:-1], -1)
        values = flat.new_zeros(index.shape)
        for i, j in product(range(4), repeat=2):
            taps = flat[..., i * self.shape[1] + j :].gather(-1, index)
            values.addcmul_(taps, self.row_weights[i] * self.col_weights[j])
        return values

    def adjoint(self, values: Tensor) -> Tensor:
        """The exact transpose of `forward`."""
        flat = values.new_zeros(*values.shape[:-1], self.shape[0] * self.shape[1])
        index = self.corners.expand(values.shape)
        for i, j in product(range(4), repeat=2):
            weighted = values * (self.row_weights[i] * self.col_weights[j])
            flat[..., i * self.shape[1] + j :].scatter_add_(-1, index, weighted)
        return flat.unflatten(-1, self.shape)


def _basis(t: Tensor) -> Tensor:
    """The ``(4, points)`` weights of the coefficients around points at the fractions ``t``."""
    u = 1 - t
    return torch.stack([u**3, 3 * t**3 - 6 * t**2 + 4, 3 * u**3 - 6 * u**2 + 4, t**3]) / 6


def prefilter(x: Tensor, axis: int) -> Tensor:
    """Convert samples to spline coefficients along a negative ``axis``, with zeros outside.

    The filter is symmetric, so it is its own transpose.
    """
    radius = _PREFILTER_RADIUS
    taps = _POLE ** abs(np.arange(-radius, radius + 1))
    padded = F.pad(x, (0, 0) * (-axis - 1) + (radius, radius))
    result = torch.zeros_like(x)
    for shift, tap in enumerate(taps / taps.sum()):
        result.add_(padded.narrow(axis, shift, x.shape[axis]), alpha=tap)
    return result
