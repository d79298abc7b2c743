"""``prox_l2`` with a γ for each pixel of x, which deepinv defines as (AᵀA + 1/γ)⁻¹ (Aᵀy + z/γ)."""

import numpy as np
import pytest
import torch

import pnp_sv as ps
from tests.helpers import lens_blur, matrix

PHYSICS = lens_blur(12)
RNG = np.random.default_rng(0)
Z, Y = torch.tensor(RNG.standard_normal((2, 2, 2, 12, 12)))


@pytest.mark.parametrize("shape", [(2, 2, 12, 12), (1, 1, 12, 12), (2, 2, 1, 1), (2, 1, 1, 1)])
def test_any_gamma_gives_the_dense_solution(shape):
    gamma = torch.tensor(10 ** np.random.default_rng(1).uniform(-2, 3, shape))
    x, dense = PHYSICS.prox_l2(Z, Y, gamma), matrix(PHYSICS.A, PHYSICS.shape)
    for plane in np.ndindex(2, 2):
        z, y, step = (part[plane].numpy().ravel() for part in (Z, Y, gamma.expand_as(Z)))
        expected = np.linalg.solve(dense.T @ dense + np.diag(1 / step), dense.T @ y + z / step)
        np.testing.assert_allclose(x[plane].ravel(), expected, atol=1e-6)


def test_a_pixel_with_a_gamma_of_zero_keeps_its_z():
    gamma = torch.tensor(50.0 * (RNG.random(Z.shape) < 0.5))
    moved = PHYSICS.prox_l2(Z, Y, gamma) != Z
    assert moved.equal(gamma > 0)


def test_a_map_of_gamma_gets_its_gradient():
    def step(gamma):
        return PHYSICS.prox_l2(Z, Y, gamma, tol=1e-13)

    gamma = (1 + 5 * Z.abs()).requires_grad_()
    assert torch.autograd.gradcheck(step, [gamma], fast_mode=True)


def test_a_gamma_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="as many axes as x"):
        ps.ShiftVaryingBlur(np.ones((1, 1)), (12, 12)).prox_l2(Z, Y, torch.ones(12, 12))
