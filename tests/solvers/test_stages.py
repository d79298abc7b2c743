"""Stages that are skipped, the textbook algorithm, and what a result says of itself."""

import logging
from pathlib import Path

import deepinv
import numpy as np
import pytest
import torch
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.cli import command
from pnp_sv.sensor.stages import STAGES
from tests.helpers import blurred, gaussian, photo, star_field

PSF, SHARP = gaussian(15, 1.4), photo(96)
GRAIN = np.random.default_rng(0).standard_normal(SHARP.shape)
Y = blurred(SHARP, PSF) + 0.005 * GRAIN
RINGS = 2e4 * (abs(np.hypot(*np.indices(Y.shape) % 32 - 16) - 8) < 0.7)
# A measurement of those, and a PSF that is over twice as wide as its own.
MISFIT = np.random.default_rng(0).poisson(blurred(RINGS, gaussian(15, 0.9)) + 2), gaussian(15, 2)


def solve(y, psf=PSF, kind=ps.DPIR, **settings):
    return kind(ps.ShiftVaryingBlur(psf, y.shape), **settings).solve(y)


@pytest.mark.parametrize(
    "stage", ["faults", "operator_error", "points", "faint_light", "lost_light"]
)
def test_a_stage_that_acts_is_recorded_and_can_be_skipped_alone(stage):
    rng = np.random.default_rng(0)
    y = rng.poisson(blurred(100 + star_field(96, (100, 3e4), rng)[0], PSF)) * 1.0
    y[3, 50] = 1e4
    usual, without = solve(y), solve(y, skip=stage)
    assert stage in usual.settings["stages"]
    assert stage not in without.settings["stages"]
    assert abs(usual.image - without.image).max() > 0.1


def test_an_unknown_stage_is_refused_and_the_command_lists_them_all():
    with pytest.raises(ValueError, match=r"'pionts' to skip; name any of .*points"):
        solve(Y, skip=["pionts"])
    (option,) = (param for param in command("deblur").params if param.name == "skip")
    assert ", ".join(STAGES) in option.help


def test_the_textbook_algorithm_is_linear_under_a_linear_prior():
    """Any screening, bound or scaling would show in a hot pixel and in negative values."""

    def restore(y):
        prior = {"denoiser": lambda x, sigma: 0.9 * x, "accuracy": 1e-6, "dtype": torch.float64}
        return solve(y, kind=ps.HQSplitting, noise=0.05, textbook=True, **prior)

    other = -0.5 * Y.T
    other[40, 40] = 30
    both = restore(Y + other)
    np.testing.assert_allclose(both.image, restore(Y).image + restore(other).image, atol=1e-3)
    assert (both.settings["stages"], both.settings["resolution"]) == ([], (0, 0))
    assert (both.settings["textbook"], both.left_out.any()) == (True, False)


def test_an_operator_that_is_not_a_cameras_gets_the_textbook_algorithm():
    mask = torch.ones(1, 2, 32, 32)
    physics, scene = deepinv.physics.MRI(mask), torch.tensor(photo(32)).float()
    x = torch.stack([0.6 * scene, -0.7 * scene])[None]
    result = ps.DPIR(physics, noise=0.002).solve(physics.A(x))
    assert result.settings["textbook"]
    torch.testing.assert_close(result.image, x, atol=0.03, rtol=0)


def test_a_misfit_stops_richardson_lucy_sooner():
    result, trusting = (solve(*MISFIT, ps.RichardsonLucy, skip=skip) for skip in ((), "misfit"))
    assert result.settings["iterations"] < 0.7 * trusting.settings["iterations"]


def test_a_misfit_is_told_and_counted_as_noise_so_rings_stay_whole():
    result, trusting = (solve(*MISFIT, skip=skip) for skip in ((), "misfit"))
    assert "misfit" in result.settings["stages"]
    assert any("does not fit" in note and "PSF that is too wide" in note for note in result.notes)
    angles = np.linspace(0, 2 * np.pi, 100)
    circle = 48 + 8 * np.array([np.sin(angles), np.cos(angles)])
    along = [ndimage.map_coordinates(one.image, circle, order=1) for one in (result, trusting)]
    assert along[0].std() / along[0].mean() < along[1].std() / along[1].mean()


@pytest.mark.parametrize("frames", [1, 2])
def test_a_scene_that_is_already_sharp_stays_near_its_measurement(frames):
    scene = blurred(RINGS, gaussian(15, 0.9)) + 2
    physics, rng = ps.ShiftVaryingBlur(MISFIT[1], scene.shape), np.random.default_rng(1)
    ys = [rng.poisson(scene) for _ in range(frames)]
    result, trusting = (ps.DPIR([physics] * frames, skip=skip).solve(ys) for skip in ((), "misfit"))
    assert np.std(result.image - scene) < 0.5 * np.std(trusting.image - scene)
    assert result.image.sum() == pytest.approx(scene.sum(), rel=0.03)
    assert f"{result.settings['shrinkage']:.0%} of the result" in result.notes[-1]


@pytest.mark.parametrize("kind", [ps.DPIR, ps.RichardsonLucy, ps.FISTA, ps.Wiener])
def test_a_right_model_gets_no_note(kind):
    result = solve(Y, kind=kind)
    assert (result.notes, "misfit" in result.settings["stages"]) == ([], False)


def test_what_a_solver_leaves_in_the_residual_is_not_blamed_on_the_model():
    def blurring(x, sigma):
        return torch.from_numpy(ndimage.gaussian_filter(x.numpy(), 200 * sigma, axes=(2, 3)))

    result = solve(Y, kind=ps.HQSplitting, denoiser=blurring)
    assert result.settings["misfit"] > 1.5
    assert (result.notes, "misfit" in result.settings["stages"]) == ([], False)


def test_an_unfinished_solve_is_told_even_where_the_log_is_silenced(caplog):
    with caplog.at_level(logging.ERROR, "pnp_sv"):
        (note,) = solve(Y, kind=ps.FISTA, iterations=2).notes
    assert note.startswith("the solve did not converge in 2 iterations")
    assert not caplog.text


def test_the_command_tells_and_records_the_same(run):
    np.save("y.npy", MISFIT[0])
    said = run("deblur", "y.npy", "--fwhm", 4.7, "-o", "x.tif", "--report").output
    assert said.count("the model does not fit the data") == 1
    assert '"resolution": [' in ps.read_image("x.tif").metadata.history[-1]
    page = Path("x.tif.report.html").read_text(encoding="utf-8")
    assert STAGES["misfit"] in page
    assert "Gaussian FWHM" in page

    bare = "--textbook", "--noise", 0.005
    np.save("y.npy", Y)
    np.save("psf.npy", PSF)
    run("deblur", "y.npy", "--psf", "psf.npy", *bare, "-o", "x.npy")
    np.testing.assert_allclose(
        np.load("x.npy"), solve(Y, textbook=True, noise=0.005).image, atol=1e-3
    )
