"""Each algorithm against something independent."""

import deepinv
import numpy as np
import pytest
import skimage
import torch
from deepinv import optim
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.registry import SOLVERS
from pnp_sv.solvers import DivergenceError
from tests.helpers import apply, gaussian, lens_blur, matrix, observe, photo

# The bare algorithm: no scaling, bound or screening.
BARE = {"textbook": True, "noise": 0.01, "dtype": torch.float64}
PSF = np.outer([1, 4, 2], [1, 5, 3]) / 63
CIRCULAR = ps.ShiftVaryingBlur(PSF, (16, 16), boundary="circular")
Y = apply(CIRCULAR, photo(16)) + np.random.default_rng(0).normal(0, 0.01, (16, 16))
TENSOR = torch.from_numpy(Y)[None, None]
THEIRS = deepinv.physics.BlurFFT((1, 16, 16), torch.from_numpy(PSF)[None, None])


def smoothing(x, sigma):
    """A symmetric linear denoiser."""
    return x + 2 * sigma * (x.roll(1, 2) + x.roll(-1, 2) + x.roll(1, 3) + x.roll(-1, 3) - 4 * x)


def from_the_measurement(y, physics):
    return {"est": (y, y)}


def test_hqs_equals_deepinvs():
    sigmas, rhos = [0.1, 0.07, 0.03], [0.01, 0.1, 0.5]
    theirs = optim.HQS(
        data_fidelity=optim.L2(),
        prior=optim.PnP(smoothing),
        stepsize=[1 / rho for rho in rhos],
        sigma_denoiser=sigmas,
        max_iter=3,
        custom_init=from_the_measurement,
    )
    ours = ps.HQSplitting(CIRCULAR, smoothing, sigmas=sigmas, rhos=rhos, accuracy=1e-7, **BARE)
    torch.testing.assert_close(ours.reconstruct(TENSOR), theirs(TENSOR, THEIRS), atol=1e-5, rtol=0)


def test_dpir_follows_the_published_schedule_through_all_eight_orientations():
    seen = []

    def watch(x, sigma):
        seen.append((x[0, 0].argmax().item(), sigma))
        return x

    y = np.zeros((16, 16))
    y[2, 5] = 1
    result = ps.DPIR(ps.ShiftVaryingBlur([[1]], (16, 16)), watch, trade_off=0.23, **BARE).solve(y)
    sigmas, steps, _ = deepinv.optim.dpir.get_DPIR_params(0.01)
    np.testing.assert_allclose([sigma for _, sigma in seen], sigmas, rtol=1e-4)
    np.testing.assert_allclose(result.settings["rhos"], 1 / steps, rtol=1e-4)
    assert len({place for place, _ in seen}) == 8
    np.testing.assert_allclose(result.image, y, atol=1e-9)


def test_fista_reaches_deepinvs_minimum():
    theirs = optim.FISTA(
        data_fidelity=optim.L2(),
        prior=optim.L1Prior(),
        lambda_reg=0.02,
        stepsize=1.0,
        max_iter=4000,
    )
    result = ps.FISTA(
        CIRCULAR, "l1", regularisation=0.02, iterations=4000, tolerance=1e-6, **BARE
    ).solve(TENSOR)
    expected = theirs(TENSOR, THEIRS)
    cost = (THEIRS.A(expected) - TENSOR).square().sum() / 2 + 0.02 * expected.abs().sum()
    assert result.history[-1].objective == pytest.approx(float(cost), rel=1e-5)
    torch.testing.assert_close(result.image, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("prior", ["tv", "wavelet", "l1", "nonnegative"])
def test_fista_lowers_its_objective(prior):
    history = ps.FISTA(CIRCULAR, prior).solve(Y).history
    assert history[-1].objective < history[len(history) // 4].objective < history[0].objective


def test_richardson_lucy_equals_scikit_images():
    # It does not divide by Aᵀ1, so they agree where that is 1: when nothing lies near the border.
    physics = ps.ShiftVaryingBlur(PSF, (24, 24), boundary="zero")
    y = apply(physics, np.pad(photo(16), 4)).clip(0)
    ours = ps.RichardsonLucy(physics, iterations=12, textbook=True).reconstruct(y)
    np.testing.assert_allclose(
        ours, skimage.restoration.richardson_lucy(y, PSF, 12, clip=False), atol=1e-3
    )


def test_richardson_lucy_with_a_background_follows_its_formula():
    physics = lens_blur(12, boundary="zero")
    dense, y = matrix(physics.A, (12, 12)), apply(physics, photo(12)) + 0.3
    x = np.full(144, (y - 0.3).mean() / np.median(dense.sum(1)))
    for _ in range(8):
        x *= dense.T @ (y.ravel() / (dense @ x + 0.3)) / dense.sum(0)
    ours = ps.RichardsonLucy(physics, iterations=8, background=0.3, textbook=True)
    np.testing.assert_allclose(ours.reconstruct(y).ravel(), x, atol=3e-4)


def test_acceleration_gets_further():
    slow, fast = (
        ps.RichardsonLucy(CIRCULAR, iterations=15, accelerate=a).solve(Y) for a in (False, True)
    )
    assert fast.history[-1].residual < 0.8 * slow.history[-1].residual


@pytest.mark.parametrize("method", ["fixed-point", "admm", "steepest-descent"])
def test_red_with_a_linear_denoiser_reaches_its_closed_form(method):
    physics = lens_blur(16, boundary="reflect")
    dense, denoiser = matrix(physics.A, (16, 16)), matrix(lambda x: smoothing(x, 0.06), (16, 16))
    expected = np.linalg.solve(
        dense.T @ dense + 0.3 * (np.eye(256) - denoiser), dense.T @ Y.ravel()
    )
    solver = ps.RED(
        physics,
        smoothing,
        method=method,
        sigma=0.06,
        rho=0.3,
        tolerance=1e-6,
        iterations=2000,
        **BARE,
    )
    result = solver.solve(Y)
    assert result.converged
    np.testing.assert_allclose(result.image.ravel(), expected, atol=2e-4)


def test_wiener_equals_the_textbook_filter():
    transfer = np.fft.fft2(np.roll(np.pad(PSF, (0, 13)), (-1, -1), (0, 1)))
    f2 = np.fft.fftfreq(16)[:, None] ** 2 + np.fft.fftfreq(16) ** 2
    gain = transfer.conj() / (abs(transfer) ** 2 + 0.2 * (f2 + 0.05**2))
    expected = np.fft.ifft2(gain * np.fft.fft2(Y - Y.mean())).real + Y.mean()
    np.testing.assert_allclose(
        ps.Wiener(CIRCULAR, rho=0.2, accuracy=1e-8, **BARE).reconstruct(Y), expected, atol=1e-6
    )


def test_the_weighted_data_step_at_an_open_border_equals_a_dense_solve():
    physics, weights = (
        ps.ShiftVaryingBlur(PSF, (16, 16)),
        np.random.default_rng(0).uniform(0.2, 1, (16, 16)),
    )
    weights[4:7, 5] = 0
    solver = ps.HQSplitting(
        physics, lambda x, sigma: x, sigmas=[0.1], rhos=[0.05], accuracy=1e-7, **BARE
    )
    y = ndimage.gaussian_filter(Y, 1)
    y[4:7, 5] = y[4:7, 5].mean()
    start = ps.HQSplitting(
        physics, lambda x, sigma: x, sigmas=[0.1], rhos=[1e12], **BARE
    ).reconstruct(y, weights=weights)
    dense, w = (
        matrix(physics.observe, (18, 18)),
        weights.ravel() * np.mean(1 / weights[weights > 0]),
    )
    expected = np.linalg.solve(
        dense.T @ (w[:, None] * dense) + 0.05 * np.eye(324),
        dense.T @ (w * y.ravel()) + 0.05 * np.pad(start, 1, "edge").ravel(),
    )
    np.testing.assert_allclose(
        solver.reconstruct(y, weights=weights), expected.reshape(18, 18)[1:-1, 1:-1], atol=1e-5
    )


def test_photon_noise_is_better_served_by_its_own_data_term():
    physics = lens_blur(112)
    sharp, light = observe(physics, 50 * photo(128) ** 2)
    y = np.random.default_rng(0).poisson(light)
    photon, plain = (
        ps.DPIR(physics, noise=n).reconstruct(y) for n in (ps.PoissonGaussian(), y.mean() ** 0.5)
    )
    assert psnr(photon, sharp) > psnr(plain, sharp)


def test_a_wrong_psf_on_dark_ground_is_noticed_and_leaves_no_rings(monkeypatch):
    scene = np.zeros((112, 112))
    scene[np.ix_([20, 45, 70, 92], [22, 50, 88])] = 2000
    _, y = observe(lens_blur(96), scene, noise=0.1)
    monkeypatch.setattr(ps.ShiftVaryingBlur, "least_error", 0.0)  # Only what is found counts.
    right, wrong = (ps.DPIR(lens_blur(96, widen=w)).solve(y + 20) for w in (1, 1.25))
    assert 10 * right.settings["operator_error"] < wrong.settings["operator_error"]
    assert wrong.image.min() > 19
    assert wrong.image.max() > 1.5 * y.max()
    assert (wrong.image - 20).sum() == pytest.approx(y.sum(), rel=0.02)


def test_the_result_and_the_callback_tell_the_story():
    steps = []
    result = ps.DPIR(CIRCULAR, noise=0.01).solve(np.stack([Y, 2 * Y]), callback=steps.append)
    assert (result.converged, result.noise, len(result.parts)) == (True, 0.01, 2)
    assert [step.fraction for step in steps] == sorted(step.fraction for step in steps)
    assert steps[-1].fraction == 1
    np.testing.assert_array_equal(steps[-1].estimate()[0], result.image[1])
    last = result.history[-1]
    assert last.residual == pytest.approx(np.std(apply(CIRCULAR, result.image[1]) - 2 * Y), rel=0.1)
    assert last.seconds > result.history[0].seconds
    assert not ps.FISTA(CIRCULAR, iterations=2).solve(Y).converged


@pytest.mark.parametrize(
    "solver",
    [
        ps.DPIR(CIRCULAR, lambda x, sigma: x * np.nan),
        ps.RED(CIRCULAR, lambda x, sigma: 50 * x, rho=1),
        ps.FISTA(CIRCULAR, step=30, nonnegative=False),
        ps.FISTA(CIRCULAR, step=5),
    ],
)
def test_divergence_stops_with_its_cause(solver):
    with pytest.raises(DivergenceError, match="diverged at iteration"):
        solver.reconstruct(Y)


def foreign_operators():
    kernel = torch.from_numpy(gaussian(7, 1.3)).float()[None, None]
    mask = torch.rand(1, 48, 48, generator=torch.Generator().manual_seed(0)) < 0.7
    return {
        "valid": deepinv.physics.Blur(kernel),
        "dim": deepinv.physics.Blur(0.01 * kernel, padding="circular"),
        "inpainting": deepinv.physics.Inpainting((1, 48, 48), mask.float()),
        "downsampling": deepinv.physics.Downsampling((1, 48, 48), factor=2, filter="bicubic"),
    }


@pytest.mark.parametrize("solver", SOLVERS.values())
@pytest.mark.parametrize("name", foreign_operators())
def test_solvers_run_on_deepinvs_operators(solver, name):
    physics, x = foreign_operators()[name], torch.from_numpy(photo(48)).float()[None, None]
    y = physics.A(x)
    y = y + 0.005 * y.max() * torch.randn(y.shape, generator=torch.Generator().manual_seed(0))
    # So small an image of so sharp a scene does not show its noise.
    restored = solver(physics, noise=0.005 if name == "downsampling" else None).reconstruct(y)
    assert restored.shape == x.shape
    backprojection = physics.A_adjoint(y) / physics.A_adjoint(
        physics.A(torch.ones_like(x))
    ).clamp_min(1e-9)
    assert psnr(restored, x) > psnr(backprojection, x) + 0.5


def test_solvers_run_in_deepinvs_test():
    physics, x = lens_blur(32), torch.from_numpy(photo(32)).float()[None, None]
    loader = torch.utils.data.DataLoader(deepinv.datasets.TensorDataset(x=x, y=physics.A(x)))
    scores = deepinv.test(
        ps.as_reconstructor(ps.DPIR, noise=0.005),
        loader,
        physics,
        device="cpu",
        verbose=False,
        show_progress_bar=False,
    )
    assert scores["PSNR"] > scores["PSNR no learning"] + 3
