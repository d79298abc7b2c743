"""The small problems on which a prior is trained inside DPIR."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from pnp_sv.training.demosaicing import simulate_demosaicing
from pnp_sv.training.periodic import PeriodicProblem


@pytest.mark.parametrize("margin", [0, 3])
@pytest.mark.parametrize("rho", [1e-5, 0.2])
def test_the_data_step_is_least_squares_on_the_measured_rows(margin, rho):
    rng, shape = np.random.default_rng(0), (13, 10)
    psf, (y, z) = rng.dirichlet(np.ones(25)).reshape(5, 5), rng.random((2, *shape))
    points = np.eye(y.size).reshape(-1, *shape)
    images = np.stack([ndimage.convolve(point, psf, mode="wrap") for point in points])
    rows = slice(margin, len(y) - margin)
    blur = images[:, rows].reshape(y.size, -1).T
    normal = blur.T @ blur + rho * np.eye(y.size)
    expected = np.linalg.solve(normal, blur.T @ y[rows].ravel() + rho * z.ravel())

    start, point, near = (torch.tensor(a)[None, None] for a in (y, images[0], z))
    problem = PeriodicProblem.of(start, torch.fft.rfft2(point), 0.01, margin=margin)
    np.testing.assert_allclose(problem.data_step(near, rho).x.flatten(), expected, atol=1e-7)
    gradient = blur.T @ (blur @ z.ravel() - y[rows].ravel())
    found = problem.gradient(problem.residual(near))
    np.testing.assert_allclose(found.flatten(), gradient, atol=1e-12)
    assert problem.margin_mask.sum() == 2 * margin * shape[1]
    assert not problem.margin_mask[0, 0, rows].any()


@pytest.mark.parametrize("edge_sensitivity", [0.0, 30.0])
def test_demosaicing_keeps_the_measured_pixels_and_a_sensitive_one_follows_edges(edge_sensitivity):
    sensitivity, coupling = torch.tensor([edge_sensitivity, 1])
    image = torch.rand(1, 3, 8, 10, generator=torch.Generator().manual_seed(0))
    filled = simulate_demosaicing(image, sensitivity, coupling)
    for colour, row, col in [(0, 0, 0), (1, 0, 1), (1, 1, 0), (2, 1, 1)]:
        sites = 0, colour, slice(row, None, 2), slice(col, None, 2)
        torch.testing.assert_close(filled[sites], image[sites])
    bars = image[:, :1, :1].expand_as(image)
    error = (simulate_demosaicing(bars, sensitivity, coupling) - bars).abs().max()
    assert (error < 1e-5) == (edge_sensitivity > 0)
