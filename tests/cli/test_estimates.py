"""What the command hands to `estimate_blur`, and what it makes of the answers."""

from pathlib import Path

import numpy as np
import pytest

import pnp_sv as ps
from pnp_sv.io import Metadata
from tests.helpers import blurred, gaussian, photo

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.optics.SamplingWarning")

FAST = "--solver", "rl", "--iterations", 2, "--noise", 1
SCENE = np.float32(100 * photo(24))


@pytest.fixture
def calls(run, monkeypatch):
    """Stands in for the estimator. Each answer is wider than the last, in a larger box."""
    seen = []

    def estimate(y, start=None, *, mosaic=None, progress):
        seen.append({"y": y, "start": start, "mosaic": mosaic})
        psf = gaussian(5 + len(seen), 0.5 + 0.1 * len(seen))
        psf = psf if y.ndim == 4 else psf[None]
        report = {"call": len(seen)}
        return ps.ShiftVaryingBlur(psf, y.shape[2:], error=0.01 * len(seen), report=report)

    monkeypatch.setattr(ps, "estimate_blur", estimate)
    monkeypatch.setattr("pnp_sv.reports.blind.summary", lambda physics: [str(physics.report)])
    return seen


def test_each_channel_is_estimated_from_a_few_of_its_planes(run, calls):
    levels = np.arange(40).reshape(20, 2, 1, 1)
    ps.write_image("y.tif", ps.Image(np.float32(SCENE + levels), "TCYX"))
    options = "--psf", "auto", "--boundary", "reflect", "--save-psf", "a.safetensors"
    output = run("deblur", "y.tif", *options, *FAST, "-o", "x.npy").stdout
    assert "channel 1: {'call': 2}" in output
    times = np.array([1, 3, 6, 8, 11, 13, 16, 18])
    for channel, call in enumerate(calls):
        np.testing.assert_allclose(call["y"][:, 0], SCENE + levels[times, channel, None][:, 0])
    physics = ps.load_physics("a.safetensors")
    expected = np.pad(gaussian(6, 0.6), (0, 1)), gaussian(7, 0.7)
    np.testing.assert_allclose(physics.psf_at(3, 3), expected)
    assert (physics.error, physics.boundary) == (0.02, "reflect")
    run("deblur", "y.tif", "--psf", "a.safetensors", *FAST, "-o", "again.npy")
    np.testing.assert_array_equal(np.load("again.npy"), np.load("x.npy"))


def test_a_picture_is_one_estimate_from_its_linear_light_that_is_used(run, calls):
    picture, mask = np.full((24, 24, 4), 128, np.uint8), np.ones((24, 24))
    picture[0, 0, 3], mask[1, 1], picture[2, 2, :3] = 0, 0, 255
    ps.write_image("y.png", ps.Image(picture, "YXS", Metadata(srgb=True)))
    np.save("mask.npy", mask)
    options = "--psf", "auto", "--mask", "mask.npy", "--saturation", 250
    run("deblur", "y.png", *options, *FAST, "-o", "x.png")
    (call,) = calls
    expected = np.full((1, 3, 24, 24), 255 * ((128 / 255 + 0.055) / 1.055) ** 2.4)
    expected[..., range(3), range(3)] = np.nan
    np.testing.assert_allclose(call["y"], expected, rtol=1e-5)
    assert '"psf": "auto"' in ps.read_image("x.png").metadata.history[-1]


def test_a_mosaic_is_named_and_a_z_stack_is_taken_plane_by_plane(run, calls):
    ps.write_image("y.tif", ps.Image(np.stack([SCENE] * 2), "ZYX"))
    result = run("deblur", "y.tif", "--psf", "auto", "--mosaic", "GRBG", *FAST, "-o", "x.tif")
    assert "plane by plane" in result.stderr
    assert [(call["y"].shape, call["mosaic"]) for call in calls] == [((2, 1, 24, 24), "GRBG")]


def test_each_channel_of_a_microscope_is_refined_from_its_own_optics(run, calls):
    meta = Metadata(z_step=0.3, pixel_size=(0.1, 0.1), na=0.8, emissions=(0.5, None, 0.6))
    stack = np.broadcast_to(SCENE, (4, 3, 24, 24))
    ps.write_image("y.ome.tif", ps.Image(stack, "ZCYX", meta))
    run("deblur", "y.ome.tif", "--refine", *FAST, "--save-psf", "a.safetensors", "-o", "x.tif")
    for call, light in zip(calls, (0.5, 0.6), strict=True):
        assert call["y"].shape == (1, 1, 4, 24, 24)
        microscope = ps.Microscope(**call["start"].report["microscope"])
        assert microscope.wavelength == light
        expected = microscope.psf(call["start"].psf_shape)[0]
        np.testing.assert_allclose(call["start"].psf_at(0, 0, 0), expected, atol=1e-7)
    assert ps.load_physics("a.safetensors").psf_at(0, 0, 0)[1].max() == 1
    assert '"refined": true' in ps.read_image("x.tif").metadata.history[-1]


def test_files_are_estimated_apart_unless_the_operator_is_kept(run, calls):
    for i in range(3):
        ps.write_image(f"in/{i}.tif", SCENE + i)
    Path("in/bad.tif").touch()
    apart = "deblur", "in", "--psf", "auto", *FAST, "-o", "apart"
    run(*apart, refused="bad.tif"), run(*apart, refused="bad.tif")
    assert [len(call["y"]) for call in calls] == [1, 1, 1]

    calls.clear()
    pooled = *apart[:-1], "pooled", "--save-psf", "a.safetensors"
    run(*pooled, refused="bad.tif")
    first = Path("pooled/1.tif").read_bytes()
    Path("pooled/1.tif").unlink()
    assert "1 written, 2 skipped" in run(*pooled, refused="bad.tif").output
    assert Path("pooled/1.tif").read_bytes() == first
    (call,) = calls
    np.testing.assert_array_equal(call["y"][:, 0], [SCENE + i for i in range(3)])

    # Each result depends on the other files too.
    ps.write_image("in/0.tif", SCENE.T, overwrite=True)
    Path("a.safetensors").unlink()
    assert "0 skipped as already done, 4 failed" in run(*pooled, refused=...).output
    assert not Path("a.safetensors").exists()


@pytest.mark.parametrize("route", [["--psf", "auto"], ["--psf", "psf.npy", "--refine"]])
def test_the_estimate_is_that_of_python_and_can_be_used_again(run, route):
    y = np.random.default_rng(0).normal(blurred(photo(128), gaussian(11, 1.4)), 0.005)
    np.save("y.npy", y := np.float32(y)), np.save("psf.npy", psf := gaussian(11, 1.2))
    run("deblur", "y.npy", *route, *FAST, "--save-psf", "a.safetensors", "-o", "x.npy")
    physics = ps.estimate_blur(y, ps.ShiftVaryingBlur(psf, y.shape) if route[2:] else None)
    expected = ps.RichardsonLucy(physics, iterations=2, noise=1).reconstruct(y)
    np.testing.assert_allclose(np.load("x.npy"), expected, atol=1e-5)
    run("deblur", "y.npy", "--psf", "a.safetensors", *FAST, "-o", "again.npy")
    np.testing.assert_array_equal(np.load("again.npy"), np.load("x.npy"))
