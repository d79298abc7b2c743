"""Correlated noise in the data step, against dense matrices and against ignoring it."""

import numpy as np
import pytest
import torch
from scipy import linalg, ndimage

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.sensor.correlation import NoiseCorrelation
from pnp_sv.solvers.problems.covariance import CorrelatedNoise
from tests.helpers import blurred, gaussian, matrix, photo

PSF, SHARP = gaussian(15, 1.2), photo(128)
GRAIN = np.random.default_rng(0).standard_normal(SHARP.shape)


def solve(y, **settings):
    return ps.DPIR(ps.ShiftVaryingBlur(PSF, y.shape), **settings).solve(y)


def test_the_covariance_is_the_kronecker_product_of_its_axes_and_colours():
    correlation, shape = (
        NoiseCorrelation((2.0, 0.5, 0.7, 0.0), between_colours=0.6, channels=3),
        (3, 9, 8),
    )
    share = torch.tensor(np.random.default_rng(0).uniform(0.2, 0.9, shape))[None]
    covariance = CorrelatedNoise(correlation, share)
    dense = covariance(torch.eye(216).double().view(216, *shape)).flatten(1).numpy()

    rows, cols = (
        linalg.toeplitz(np.pad(taps[6:], (0, n - 7)))
        for taps, n in zip(correlation.autocovariances, shape[1:], strict=True)
    )
    colours, a = (0.4 * np.eye(3) + 0.6) / 2.2, share.numpy().ravel()
    expected = np.sqrt(np.outer(a, a)) * np.kron(colours, np.kron(rows, cols)) + np.diag(1 - a)
    np.testing.assert_allclose(dense, expected, atol=1e-4)
    assert 0 < np.linalg.eigvalsh(dense).min() < np.linalg.eigvalsh(dense).max() <= 1


def test_the_data_step_under_correlated_noise_equals_a_dense_solve():
    physics = ps.ShiftVaryingBlur(gaussian(5, 1), (32, 32), boundary="reflect")
    noise = 0.05 * ndimage.gaussian_filter(GRAIN, (1, 0))
    y = blurred(ndimage.gaussian_filter(SHARP, 3), PSF)[:32, :32] + noise[:32, :32]
    problem = next(ps.DPIR(physics, dtype=torch.float64).inputs(y).measurements()).problem
    assert problem.correlation is not None

    dense, residual = matrix(physics.A, y.shape), problem.residual(problem.start)
    root = np.sqrt(0.1 / problem.weights.expand_as(residual).numpy().ravel())
    damping = root[:, None] * matrix(problem.correlation, y.shape) * root
    expected = dense.T @ np.linalg.solve(dense @ dense.T + damping, residual.numpy().ravel())
    step = problem.linear_update(residual, 0.1, accuracy=1e-8)
    np.testing.assert_allclose(step.x.numpy().ravel(), expected, atol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_noise_that_is_smooth_along_one_axis_is_not_taken_for_the_scene(axis):
    noise = ndimage.gaussian_filter1d(GRAIN, 0.9, axis)
    y = blurred(SHARP, PSF) + 0.02 * noise / noise.std()
    # By default each model of the noise would give its result another resolution.
    result, white = solve(y, resolution=0), solve(y, noise=0.02, screen=False, resolution=0)
    found = result.settings["noise_correlation"]
    assert (found[axis], found[1 - axis]) == pytest.approx((0.73, 0), abs=0.15)
    assert psnr(result.image, SHARP) > psnr(white.image, SHARP)


def test_a_grating_is_not_erased_as_stripes():
    grating = np.broadcast_to(0.5 + 0.3 * np.sin(np.arange(128) * 2 * np.pi / 7), SHARP.shape)
    result = solve(blurred(grating, PSF) + 0.01 * GRAIN, resolution=0)
    assert result.image[:, 8:-8].std() == pytest.approx(grating.std(), rel=0.05)
