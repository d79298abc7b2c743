"""Linear algebra for which the plain library call fails or is slow."""

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.devices import has_double

# This heuristic shift is far from underflow, and costs little accuracy in double precision.
_EIGENVALUE_SHIFT = 1e-6


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ascending eigenvalues and the eigenvectors of symmetric matrices of any rank.

    LAPACK's iteration can underflow, and then fail to converge, where many eigenvalues are zero.
    Each matrix is therefore scaled to a largest entry of 1 and shifted by a small multiple of the
    identity, in double precision. Neither changes the eigenvectors.
    """
    doubles = (matrices if has_double(matrices.device) else matrices.cpu()).double()
    scale = doubles.abs().amax((-2, -1), keepdim=True).clamp_min(1e-300)
    identity = torch.eye(doubles.shape[-1]).to(doubles)
    shifted_values, vectors = torch.linalg.eigh(doubles / scale + _EIGENVALUE_SHIFT * identity)
    values = (shifted_values - _EIGENVALUE_SHIFT) * scale[..., 0]
    return values.to(matrices), vectors.to(matrices)


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Compute ``a @ b`` on torch's threads.

    NumPy's BLAS threads keep spinning after a product, and would take cores from the solver.
    """
    return (torch.from_numpy(a) @ torch.from_numpy(b)).numpy()
