"""Cubic B-spline interpolation at fixed points, with its exact transpose."""

from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.physics.boundary import Shape


class SplineSampler:
    """Reads ``(..., *shape)`` spline coefficients at points at least one pixel inside the edge."""

    def __init__(self, rows: np.ndarray, cols: np.ndarray, shape: Shape, like: Tensor) -> None:
        self.shape = shape
        first = (np.floor(rows) - 1) * shape[1] + np.floor(cols) - 1
        self.first = torch.from_numpy(first.astype(np.int64)).to(like.device)
        self.down, self.across = (
            _weights(torch.from_numpy(a % 1).to(like.dtype)).to(like.device) for a in (rows, cols)
        )

    def __call__(self, coefficients: Tensor) -> Tensor:
        flat = coefficients.flatten(-2)
        index = self.first.expand(*flat.shape[:-1], -1)
        values = flat.new_zeros(index.shape)
        for i, j in product(range(4), repeat=2):
            taps = flat[..., i * self.shape[1] + j :].gather(-1, index)
            values.addcmul_(taps, self.down[i] * self.across[j])
        return values

    def transpose(self, values: Tensor) -> Tensor:
        flat = values.new_zeros(*values.shape[:-1], self.shape[0] * self.shape[1])
        index = self.first.expand(values.shape)
        for i, j in product(range(4), repeat=2):
            weighted = values * (self.down[i] * self.across[j])
            flat[..., i * self.shape[1] + j :].scatter_add_(-1, index, weighted)
        return flat.unflatten(-1, self.shape)


def _weights(t: Tensor) -> Tensor:
    u = 1 - t
    return torch.stack([u**3, 3 * t**3 - 6 * t**2 + 4, 3 * u**3 - 6 * u**2 + 4, t**3]) / 6


def prefilter(x: Tensor, axis: int) -> Tensor:
    """Samples to spline coefficients along a negative ``axis``, with zeros outside. Symmetric."""
    reach, pole = 6, 3**0.5 - 2
    taps = pole ** abs(np.arange(-reach, reach + 1))
    padded = F.pad(x, (0, 0) * (-axis - 1) + (reach, reach))
    result = torch.zeros_like(x)
    for shift, tap in enumerate(taps / taps.sum()):
        result.add_(padded.narrow(axis, shift, x.shape[axis]), alpha=tap)
    return result
