"""Linear algebra that needs more care than the plain call."""

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.devices import has_double


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """The ascending eigenvalues and the eigenvectors of symmetric matrices of any rank and scale.

    LAPACK's iteration can underflow, and then fail to converge, where many eigenvalues are zero.
    Each matrix is therefore scaled to a largest entry of 1 and shifted by a small multiple of the
    identity, in double precision. Neither changes the eigenvectors.
    """
    exact, shift = (matrices if has_double(matrices.device) else matrices.cpu()).double(), 1e-6
    size = exact.abs().amax((-2, -1), keepdim=True).clamp_min(1e-300)
    identity = torch.eye(exact.shape[-1]).to(exact)
    values, vectors = torch.linalg.eigh(exact / size + shift * identity)
    return ((values - shift) * size[..., 0]).to(matrices), vectors.to(matrices)


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """``a @ b`` on torch's threads. NumPy's own would go on spinning, and slow the solver down."""
    return (torch.from_numpy(a) @ torch.from_numpy(b)).numpy()
