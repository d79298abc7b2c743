import pytest
import torch

from pnp_sv.base.linalg import eigh


@pytest.mark.parametrize("rank", [0, 1, 3, 36])
@pytest.mark.parametrize("scale", [1e-18, 1, 1e15])
def test_matrices_of_any_rank_and_scale_are_rebuilt_from_orthonormal_vectors(rank, scale):
    factors = scale * torch.randn(20, 36, rank, generator=torch.Generator().manual_seed(0))
    factors[:, 18:] = factors[:, :18]  # Repeated rows, as a padded image's patches have.
    matrices = factors @ factors.mT
    values, vectors = eigh(matrices)
    torch.testing.assert_close(vectors.mT @ vectors, torch.eye(36).expand(20, -1, -1))
    rebuilt = vectors * values[:, None] @ vectors.mT
    torch.testing.assert_close(rebuilt, matrices, atol=1e-4 * scale**2, rtol=0)
