"""Solvers on Z stacks, which are simulated with SciPy."""

from functools import cache

import deepinv
import numpy as np
import pytest
import torch
from scipy import ndimage, signal
from skimage import restoration

import pnp_sv as ps
from pnp_sv.denoisers import Volumetric
from tests.helpers import matrix

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")
SHAPE, TAPS = (12, 36, 36), (11, 17, 17)
INNER = tuple(slice(k // 2, k // 2 + n) for k, n in zip(TAPS, SHAPE, strict=True))
SOLVERS = [ps.DPIR, ps.HQSplitting, ps.RED, ps.FISTA, ps.RichardsonLucy, ps.Wiener]


def cone():
    """A Gaussian beam: every plane has the same light, so its spectrum has a missing cone."""
    z, row, col = (np.indices(TAPS).T - np.array(TAPS) // 2).T
    variance = 1 + (z / 1.5) ** 2
    psf = np.exp(-(row**2 + col**2) / variance / 2) / variance
    return psf / psf.sum()


@cache
def stack(photons=500, glow=2):
    """Balls and spots, some of them outside the stack, and their measurement."""
    rng, sides = np.random.default_rng(0), np.add(SHAPE, TAPS) - 1
    scene = np.zeros(sides)
    scene[*rng.integers(sides, size=(40, 3)).T] = 40
    scene = ndimage.gaussian_filter(scene, (0.6, 1, 1))
    for centre in rng.uniform(0, sides, (8, 3)):
        scene += np.linalg.norm((np.indices(sides).T - centre) * (2.5, 1, 1), axis=-1).T < 7
    scene = photons * scene / signal.convolve(scene, cone(), "valid").max() + glow
    return scene[INNER], rng.poisson(signal.convolve(scene, cone(), "valid")).astype(float)


def blur(shape=SHAPE, **settings):
    return ps.ShiftVaryingBlur(cone(), shape, **settings)


def gain(restored, truth, y):
    return 10 * np.log10(np.mean((y - truth) ** 2) / np.mean((restored - truth) ** 2))


def measurement(y, physics, **settings):
    solver = ps.DPIR(physics, **settings)
    return next(solver.inputs(y).measurements())


@pytest.mark.parametrize("solver", SOLVERS[:-1])
def test_iterative_solvers_beat_a_restoration_of_each_plane_alone(solver):
    truth, y = stack()
    flat = ps.ShiftVaryingBlur(cone()[5], SHAPE[1:])
    planes = ps.RichardsonLucy(flat).reconstruct(y[:, None])[:, 0]
    assert gain(solver(blur()).reconstruct(y), truth, y) > max(gain(planes, truth, y), 0) + 2


def test_wiener_is_the_filter_of_its_formula():
    y, psf = stack()[1], np.pad(cone(), [(1, 0), (10, 9), (10, 9)])
    physics = blur(boundary="circular", voxel_size=(2, 1, 1))
    x = ps.Wiener(physics, noise=1, rho=0.2, corner=0.1, accuracy=1e-6).reconstruct(y)
    transfer = np.fft.fftn(np.fft.ifftshift(psf))
    f2 = sum(f**2 for f in np.ix_(*map(np.fft.fftfreq, SHAPE, (2, 1, 1))))
    passed = transfer.conj() / (abs(transfer) ** 2 + 0.2 * (f2 + 0.1**2))
    expected = y.mean() + np.fft.ifftn(passed * np.fft.fftn(y - y.mean())).real
    np.testing.assert_allclose(x, expected, atol=2e-3 * y.max())


@pytest.mark.parametrize("photons", [50, 2000])
def test_the_default_beats_scikit_images_richardson_lucy_at_its_best(photons):
    truth, y = stack(photons)
    padded = np.pad(y, [(k // 2, k // 2) for k in TAPS], "reflect")
    theirs = (restoration.richardson_lucy(padded, cone(), n, False)[INNER] for n in (5, 20, 80))
    best = max(gain(x, truth, y) for x in theirs)
    assert gain(ps.DPIR(blur()).reconstruct(y), truth, y) > best + 1


def test_the_data_step_equals_a_dense_solve():
    rng = np.random.default_rng(0)
    physics = ps.ShiftVaryingBlur(cone()[3:8, 7:10, 7:10], (4, 6, 5))
    y = rng.poisson(30 * rng.random(physics.shape) ** 4).astype(float)
    known = {"noise": ps.PoissonGaussian(1, 1), "screen": False, "dtype": torch.float64}
    problem = measurement(y, physics, **known).problem
    z, dense = problem.start, matrix(physics.observe, physics.margin.scene)
    weights, s = problem.weights.numpy().ravel(), problem.prior_scale.numpy().ravel()
    normal = dense.T * weights @ dense + np.diag(0.01 / s**2)
    pull = dense.T @ (weights * problem.y.numpy().ravel()) + 0.01 * z.numpy().ravel() / s**2
    fit = problem.data_step(z, 0.01, accuracy=1e-6)
    assert fit.accurate
    np.testing.assert_allclose(fit.x.ravel(), np.linalg.solve(normal, pull), atol=1e-4)


def test_a_spots_haze_leaves_the_missing_cone_and_its_light_stays():
    scene = np.full(np.add(SHAPE, TAPS) - 1, 5.0)
    scene[INNER][6, 18, 18] += 1e5
    y = np.random.default_rng(0).poisson(signal.convolve(scene, cone(), "valid"))
    x = ps.DPIR(blur(), resolution=0).reconstruct(y) - 5
    assert x[5:8, 16:21, 16:21].sum() == pytest.approx(1e5, rel=0.05)
    assert x.min() > -2  # No dark shell: the noise of the glow is 2.2.


def test_noise_does_not_grow_into_speckle_under_an_undersampled_psf():
    psf = cone()[:, ::2, ::2] / cone()[:, ::2, ::2].sum()
    y = np.random.default_rng(0).poisson(1000, SHAPE)
    solver = ps.DPIR(ps.ShiftVaryingBlur(psf, SHAPE), data_range=(0, 1500))
    assert solver.reconstruct(y).std() < y.std() / 2


def test_an_offset_that_is_not_stated_costs_little():
    truth, y = stack(100)
    plain, raised = (ps.DPIR(blur()).reconstruct(y + offset) - offset for offset in (0, 1000))
    assert gain(raised, truth, y) > gain(plain, truth, y) - 0.5


def test_the_floor_is_a_wide_even_ground_but_not_a_hole_that_the_blur_fills():
    rng, scene = np.random.default_rng(0), np.full(np.add(SHAPE, TAPS) - 1, 300.0)

    def floor():
        y = signal.convolve(scene, cone(), "valid") + rng.normal(0, 2, SHAPE)
        return measurement(y, blur()).conditions.scale.floor

    scene[INNER][5:7, 4:8, 4:8] = 900
    assert floor() == pytest.approx(300, abs=1)
    scene[INNER][4:8, 20:28, 20:28] = 0
    assert floor() <= 0


def test_faulty_missing_and_clipped_voxels_are_left_out():
    truth, y = stack()
    spoiled = y.copy()
    spoiled[:, 9, 30] += 3000  # A hot pixel of the camera is in every plane.
    spoiled[4, 20:23], spoiled[7, 3, 3] = np.nan, 5000
    clean, result = ps.DPIR(blur()).reconstruct(y), ps.DPIR(blur()).solve(spoiled)
    assert result.left_out[spoiled != y].all()
    assert gain(result.image, truth, y) > gain(clean, truth, y) - 0.5
    clipped = ps.DPIR(blur()).solve(y.clip(max=400))
    assert (clipped.left_out == (y >= 400)).all()
    assert gain(clipped.image, truth, y) > gain(clean, truth, y) - 1


def test_layouts_and_units_are_kept_and_channels_are_unrelated():
    y, solver = stack()[1][:5, :20, :24], ps.DPIR(blur((5, 20, 24)))
    alone = solver.reconstruct(y)
    channels = np.stack([y, 1e-3 * y, 0 * y + 7])
    np.testing.assert_array_equal(solver.reconstruct(y), alone)
    for given, order in (channels, (0, 1, 2, 3)), (channels.transpose(1, 2, 3, 0), (3, 0, 1, 2)):
        first, scaled, even = solver.reconstruct(given).transpose(order)
        np.testing.assert_array_equal(first, alone)
        np.testing.assert_allclose(1e3 * scaled, alone, atol=0.01 * alone.max())
        np.testing.assert_allclose(even, 7, rtol=1e-3)
    batch = solver.reconstruct(torch.tensor(y.astype("int16")).expand(2, 1, -1, -1, -1))
    assert (batch.shape, batch.dtype) == ((2, 1, 5, 20, 24), torch.float32)
    with pytest.raises(ValueError, match=r"5×20×24 frames; give \(D, H, W\)"):
        solver.reconstruct(y[:4])


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("shape", [(1, 9, 9), (2, 1, 7)])
def test_tiny_and_empty_stacks_give_finite_results(solver, shape):
    physics = ps.ShiftVaryingBlur(cone()[4:7, 7:10, 7:10], shape)
    y = stack()[1][tuple(map(slice, shape))]
    assert np.isfinite(solver(physics).reconstruct(y)).all()
    np.testing.assert_allclose(solver(physics).reconstruct(0 * y), 0, atol=1e-6)


@pytest.mark.parametrize("boundary", ["zero", "reflect", "circular"])
@pytest.mark.parametrize("solver", [ps.DPIR, ps.Wiener])
def test_known_boundaries_are_used(solver, boundary):
    truth, mode = stack()[0], {"zero": "constant", "circular": "wrap"}.get(boundary, boundary)
    scene = np.pad(truth, [(k // 2, k // 2) for k in TAPS], mode)
    y = np.random.default_rng(0).poisson(signal.convolve(scene, cone(), "valid"))
    assert gain(solver(blur(boundary=boundary)).reconstruct(y), truth, y) > 3


@pytest.mark.parametrize("name", ["tv", "wavelet"])
def test_priors_without_training_restore_volumes(name):
    truth, y = stack(50)
    for solver in ps.HQSplitting, ps.FISTA:
        assert gain(solver(blur(), name).reconstruct(y), truth, y) > 1


def test_a_users_denoiser_sees_planes_unless_it_asks_for_volumes():
    seen = set()

    def mine(x, sigma):
        seen.add(x.ndim)
        return x

    y = stack()[1]
    ps.DPIR(blur(), mine, iterations=2).reconstruct(y)
    assert seen == {4}
    ps.DPIR(blur(), Volumetric(mine), iterations=2).reconstruct(y)
    assert seen == {4, 5}


def test_the_voxels_aspect_reaches_the_prior():
    y = stack()[1]
    for name in None, "tv":
        cubes, tall = (ps.DPIR(blur(voxel_size=(z, 1, 1)), name).reconstruct(y) for z in (1, 5))
        assert not np.allclose(cubes, tall, rtol=0.01)


def test_a_3d_operator_of_deepinv_is_solved():
    truth, psf = torch.tensor(stack()[0]).float()[None, None], cone()[3:8, 5:12, 5:12]
    physics = deepinv.physics.Blur(torch.tensor(psf / psf.sum()).float()[None, None], "circular")
    y = torch.poisson(physics.A(truth), torch.Generator().manual_seed(0))
    assert gain(*(a.numpy() for a in (ps.DPIR(physics).reconstruct(y), truth, y))) > 3
