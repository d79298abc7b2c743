"""The simulator of untidy measurements, against closed forms and against the real solver."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage, special

import pnp_sv as ps
from pnp_sv.training.cameras import RandomCamera
from pnp_sv.training.draws import Draws
from pnp_sv.training.images import Patches
from pnp_sv.training.periodic import PeriodicGrid
from pnp_sv.training.posing import pose
from pnp_sv.training.random_psfs import ImageOptics, VolumeOptics, sensor_transfer
from pnp_sv.training.simulator import ImageSimulator, VolumeSimulator
from pnp_sv.training.specimens import Specimens
from tests.helpers import photo

CPU = torch.device("cpu")


def draws(count=1, axes=2, seed=0):
    return Draws(np.random.default_rng(seed), count, axes, CPU)


def with_values(record, **values):
    return replace(record, **{k: 0 * getattr(record, k) + value for k, value in values.items()})


def psfs(optics, side=64):
    grid, fine = (PeriodicGrid([n * side] * 2, CPU) for n in (1, 2))
    kernels = grid.image(sensor_transfer(optics.transfer(fine), fine, grid))
    return kernels.roll((side // 2,) * 2, (2, 3))[:, 0].numpy()


@pytest.fixture(scope="module")
def simulator():
    patches = Patches({"photo": photo(128)[None]}, channels=1, size=96, scenes=1)
    return ImageSimulator(patches, Specimens({}, scenes=2))


def test_a_gaussian_filter_is_scipys_and_round_in_space():
    x = np.random.default_rng(0).random((12, 20, 21), np.float32)
    found = PeriodicGrid(x.shape, CPU).smooth(torch.tensor(x), 2.0, aspect=2.5)
    np.testing.assert_allclose(
        found, ndimage.gaussian_filter(x, (0.8, 2, 2), mode="wrap"), atol=1e-3
    )


def test_a_pupil_without_aberrations_gives_airys_pattern():
    optics = ImageOptics.draw(draws(), torch.tensor(True))
    nothing = dict.fromkeys(["aberrations", "stable_width", "disc_radius", "path", "halo"], 0)
    (psf,) = psfs(with_values(optics, airy_width=6, exponent=1, stretch=0, **nothing))
    radius = np.pi * np.hypot(*np.indices(psf.shape) - 32).clip(1e-6) / 6
    np.testing.assert_allclose(psf / psf.max(), (2 * special.j1(radius) / radius) ** 2, atol=0.015)


def test_a_wide_field_psf_is_the_microscopes():
    optics = VolumeOptics.draw(draws(axes=3), 2.0, wide_field=1)
    optics = with_values(optics, pupil_radius=0.2, sine=0.5, aberrations=0)
    grid, reach = PeriodicGrid((16, 32, 32), CPU), (6, 10, 10)
    psf = grid.image(optics.transfer(grid, reach, 2.0)).roll(reach, grid.axes)[0, 0, :13, :21, :21]
    # On the axis, the intensity is about sinc²(z (1 − cos θ) n / λ).
    on_axis = np.sinc(2 * np.arange(-6, 7) * 0.4 * (1 - 0.75**0.5)) ** 2
    np.testing.assert_allclose(psf[:, 10, 10] / psf.max(), on_axis, atol=0.02)
    assert float(psf.sum()) == pytest.approx(1, abs=1e-4)


def test_psfs_span_a_pixel_to_twelve_and_true_ones_are_about_a_tenth_off():
    random = draws(300)
    optics = ImageOptics.draw(random, random.chance(0.5))
    stated, exact, true = (
        psfs(optics),
        *(psfs(optics.with_error(random, random.chance(1) * error)) for error in (0.0, 1.0)),
    )
    np.testing.assert_allclose(exact, stated, atol=1e-6)
    widths = [np.sqrt((p > p.max((1, 2), keepdims=True) / 2).sum((1, 2))) for p in (stated, true)]
    assert widths[0].min() == 1
    assert widths[0].max() > 10
    assert 0.05 < np.log(widths[1] / widths[0])[widths[0] > 4].std() < 0.2


@pytest.mark.parametrize("gain", [1e-14, 0.002, 0.1])
def test_a_camera_has_the_variance_and_the_spectrum_that_it_states(gain):
    light, grid = torch.full((1, 1, 256, 256), 0.4), PeriodicGrid((256, 256), CPU)
    number, no = torch.ones(1, 1, 1, 1), torch.tensor(False)
    camera = RandomCamera(
        gain=gain * number,
        read_variance=1e-3 * number,
        decays=[2 * number, 0 * number],
        chroma=number,
        untidy=no,
    )
    noise = (camera.record(draws(), grid, light) - light)[0, 0].numpy()
    # The mean of exp(−a sin²) is exp(−a/2) I₀(a/2), and the correlation of neighbours is I₁ / I₀.
    assert noise.var() == pytest.approx((0.4 * gain + 1e-3) * special.i0e(1), rel=0.03)
    down, across = ((noise * np.roll(noise, 1, axis)).mean() / noise.var() for axis in (0, 1))
    assert [down, across] == pytest.approx([special.i1(1) / special.i0(1), 0], abs=0.02)


@pytest.mark.parametrize("axes", [2, 3])
def test_an_exact_recording_fits_its_truth_to_within_the_noise(simulator, axes):
    source = simulator if axes == 2 else VolumeSimulator(Specimens({}, 1, axes=3), CPU)
    rng = np.random.default_rng(1)
    recording = source.record(rng, 48 if axes == 2 else 12)
    problem, truth = pose(rng, replace(recording, psf_error=0 * recording.psf_error))
    whitened = problem.residual(truth) * problem.weights.sqrt() / problem.sigma
    measured = (problem.weights > 0).flatten(1).sum(1)
    misfit = (whitened.square().flatten(1).sum(1) / measured).sqrt()
    tidy = ~recording.camera.untidy.flatten()
    assert float(misfit[tidy].median()) == pytest.approx(1, abs=0.1)
    assert misfit[~tidy].max() > 1.2


def test_a_posed_problem_has_about_the_noise_that_the_real_solver_finds(simulator):
    rng, ratios = np.random.default_rng(2), []
    recording = replace(simulator.record(rng, 12), margin=(12, 12))
    recording = replace(recording, psf_error=0 * recording.psf_error + 0.04)
    problem = pose(rng, recording).problem
    kernels = recording.grid.image(recording.transfer).roll((12, 12), (2, 3))[:, 0, :25, :25]
    for psf, y, sigma in zip(kernels, problem.y, problem.sigma, strict=True):
        physics = ps.ShiftVaryingBlur(psf.clamp_min(0), y.shape[1:], pedestal=0)
        solver = ps.DPIR(physics, data_range=(0, 1), skip="downsampling,points")
        ratios.append(next(solver.inputs(y[0]).measurements()).problem.sigma / float(sigma))
    assert np.median(ratios) == pytest.approx(1, abs=0.2)


def test_held_out_specimens_never_come_from_files():
    with_file, without = (Specimens(files, 3) for files in ({"a": photo(64)[None]}, {}))
    for held_out in True, False:
        first, second = (
            bank.draw(np.random.default_rng(0), 8, (32, 32), held_out=held_out)
            for bank in (with_file, without)
        )
        assert torch.equal(first, second) == held_out
