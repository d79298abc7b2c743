"""How much a fit leaves open."""

import numpy as np
import torch
from torch import Tensor

from pnp_sv.calibration.blind.fit import Fit
from pnp_sv.calibration.points.channel import natural_variance
from pnp_sv.physics.boundary import trailing_index

# The error lies at edges, which a prior restores from less, so it harms less than noise would.
_HARM = 0.3
_FEW_NODES = 9


def uncertainty(fit: Fit, steps: np.ndarray) -> tuple[float, float]:
    """The operator's ``error``, and its standard error over all that the blur does to a photograph.

    ``steps`` is the length of a pixel along a row, in steps along each axis.
    """
    some = np.random.default_rng(0).permutation(len(fit.psfs))[:_FEW_NODES]

    def variance(kernels: Tensor) -> float:
        return float(natural_variance(kernels[some].flatten(0, 1).double().numpy(), steps).mean())

    values, vectors = torch.linalg.eigh(fit.covariance)
    axes = (vectors * values.clamp_min(0).sqrt()).T
    error = sum(variance(fit.field.psfs(fit.numbers + axis) - fit.psfs) for axis in axes) ** 0.5
    effect = fit.psfs.clone()
    effect[trailing_index(n // 2 for n in effect.shape[2:])] -= 1
    return _HARM * error, error / (variance(effect) ** 0.5 + 1e-12)
