"""Each route to a blur through the command, against the same operator built in Python."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.io import Metadata
from tests.helpers import apply, gaussian, photo

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.optics.SamplingWarning")

FAST = "--solver", "rl", "--iterations", 2, "--noise", 1
SCENE = np.float32(100 * photo(32)[:24])
STACK = np.stack([SCENE * z for z in (1, 2, 0.5, 1, 3)])
SIGMAS = np.sqrt(8 * np.log(2))


@pytest.fixture(autouse=True)
def files(run):
    scope = Metadata(z_step=0.3, pixel_size=(0.1, 0.1), na=0.8, emissions=(0.5,))
    ps.write_image("plane.tif", SCENE)
    ps.write_image("stack.ome.tif", ps.Image(STACK, "ZYX", scope))
    ps.write_image("psf.npy", gaussian(7, 1))


def record(name):
    return json.loads(ps.read_image(name).metadata.history[-1].split(" ", 3)[3])


@pytest.mark.parametrize(
    ("name", "options", "widths"),
    [
        ("plane.tif", ["2.5"], (2.5, 2.5)),
        ("plane.tif", ["1.5,4"], (1.5, 4)),
        ("stack.ome.tif", ["2,1.5,4"], (2, 1.5, 4)),
        ("stack.ome.tif", ["2,1.5,4", "--planes"], (0, 1.5, 4)),
        ("stack.ome.tif", ["3"], (0, 3, 3)),
    ],
)
def test_a_width_is_scipys_gaussian(run, name, options, widths):
    output = run("simulate", name, "--fwhm", *options, "-o", "y.tif").stderr
    expected = ndimage.gaussian_filter(ps.read_image(name).data, widths / SIGMAS, mode="mirror")
    np.testing.assert_allclose(ps.read_image("y.tif").data, expected, atol=1e-3)
    assert ("--fwhm Z,Y,X" in output) == (options == ["3"])
    assert record("y.tif")["fwhm"] == json.loads(f"[{options[0]}]")


def test_a_width_restores_as_in_python(run):
    run("deblur", "plane.tif", "--fwhm", SIGMAS, "--boundary", "reflect", *FAST, "-o", "x.npy")
    physics = ps.ShiftVaryingBlur(gaussian(9, 1), SCENE.shape, boundary="reflect")
    expected = ps.RichardsonLucy(physics, iterations=2, noise=1).reconstruct(SCENE)
    np.testing.assert_allclose(np.load("x.npy"), expected, atol=1e-3)


def test_a_lens_is_that_of_python_with_the_pixel_from_an_option_or_the_file(run):
    numbers = "--f-number", 4, "--wavelength", 0.6, "--seidel", "coma=0.5,field-curvature=-0.3"
    run("simulate", "plane.tif", *numbers, "--pixel-size", 5, "-o", "y.tif")
    lens = ps.SeidelLens(f_number=4, wavelength=0.6, pixel_size=5, coma=0.5, field_curvature=-0.3)
    physics = ps.ShiftVaryingBlur.from_lens(lens, SCENE.shape)
    y = ps.read_image("y.tif").data
    np.testing.assert_allclose(y, apply(physics, SCENE), atol=1e-3)
    assert record("y.tif")["lens"]["coma"] == 0.5
    run("deblur", "y.tif", *numbers, *FAST, "-o", "x.npy")
    expected = ps.RichardsonLucy(physics, iterations=2, noise=1).reconstruct(y)
    np.testing.assert_allclose(np.load("x.npy"), expected, atol=1e-3)


def test_each_colour_meets_the_lens_at_its_own_wavelength(run):
    np.save("rgb.npy", np.dstack([SCENE] * 3))
    numbers = "--f-number", 4, "--voxel-size", 5, "--seidel", "defocus=0.6"
    run("simulate", "rgb.npy", *numbers, "--wavelength", "0.6,0.5,0.4", "-o", "y.npy")
    for colour, light, waves in (0, 0.6, 0.5), (2, 0.4, 0.75):
        lens = ps.SeidelLens(f_number=4, wavelength=light, pixel_size=5, defocus=waves)
        expected = apply(ps.ShiftVaryingBlur.from_lens(lens, SCENE.shape), SCENE)
        np.testing.assert_allclose(np.load("y.npy")[..., colour], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("plane.tif", "--fwhm 2,3 --boundary zero"),
        ("plane.tif", "--f-number 2 --pixel-size 4"),
        ("plane.tif", "--psf psf.npy --binning 2"),
        ("stack.ome.tif", "--fwhm 2,2,3"),
        ("stack.ome.tif", "--sample 1.33 --depth 4"),
        ("stack.ome.tif", "--planes"),
    ],
)
def test_a_saved_operator_gives_the_same_result(run, name, route):
    run("deblur", name, *route.split(), *FAST, "--save-psf", "a.safetensors", "-o", "first.npy")
    run("deblur", name, "--psf", "a.safetensors", *FAST, "-o", "again.npy")
    np.testing.assert_array_equal(np.load("again.npy"), np.load("first.npy"))


def test_a_saved_operator_knows_the_rows_of_its_image(run):
    comet = np.roll(gaussian(9, 1), 1, 0)
    np.save("psf.npy", comet)
    for order in "top-down", "bottom-up":
        ps.write_image(f"{order}.fits", ps.Image(SCENE, "YX", Metadata(row_order=order)))
    run("simulate", "top-down.fits", "--psf", "psf.npy", "--save-psf", "a.safetensors", "-o", "a")
    again = "--psf", "a.safetensors", "--save-psf", "b.safetensors"
    run("simulate", "bottom-up.fits", *again, "-o", "b")
    turned = ps.load_physics("b.safetensors")
    assert turned.report["row_order"] == "bottom-up"
    assert turned.psf_at(0, 0).allclose(torch.tensor(comet).flip(0))


def test_a_batch_keeps_one_operator_and_refuses_an_image_that_needs_another(run):
    ps.write_image("in/a.tif", SCENE), ps.write_image("in/b.tif", SCENE[::-1])
    ps.write_image("in/c.tif", SCENE.T)
    command = "simulate", "in", "--fwhm", 2, "-o", "out", "--save-psf", "out/a.safetensors"
    assert "2 written" in run(*command, refused="c.tif: --save-psf keeps one").output
    assert ps.load_physics("out/a.safetensors").shape == SCENE.shape
    assert "2 skipped" in run(*command, refused="c.tif").output
    run(*command, "--fwhm", 3, refused="a.safetensors exists")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "--psf auto to have deblur estimate it, --fwhm PIXELS for a Gaussian, --f-number"),
        ("--refine", "--psf auto"),
        ("--fwhm 0", "above 0"),
        ("--fwhm nan", "positive numbers"),
        ("--fwhm 1e9", "up to 300"),
        ("--fwhm 1,2,3,4", "Z,Y,X"),
        ("--fwhm 1,2,3", "no Z axis"),
        ("--fwhm 2 --psf auto", "both --psf and --fwhm"),
        ("--fwhm 2 --outward", "both --fwhm and a microscope's --outward"),
        ("--fwhm 2 --binning 2", "options for a PSF file"),
        ("--f-number 4 --na 1", "both a lens's --f-number and a microscope's --na"),
        ("--f-number 4 --psf psf.npy", "one or the other"),
        ("--f-number 4", "--pixel-size"),
        ("--f-number -4 --pixel-size 4", "positive"),
        ("--f-number 4 --pixel-size 0", "one side"),
        ("--f-number 4 --pixel-size 4 --voxel-size 4", "one or the other"),
        ("--f-number 4 --voxel-size 1,4,5", "square"),
        ("--f-number 4 --pixel-size 4 --wavelength 550", "such as 0.55"),
        ("--f-number 4 --pixel-size 4 --wavelength 0.5,0.6", "for 1 channel"),
        ("--f-number 4 --pixel-size 4 --seidel trefoil=1", "defocus, spherical"),
        ("--f-number 4 --pixel-size 4 --seidel coma=1,coma=2", "each name once"),
        ("--f-number 4 --pixel-size 4 --seidel coma=1e9", "the limit is 1025"),
        ("--seidel coma=1", "without the lens's --f-number"),
        ("--psf auto --refine", "needs none"),
        ("--psf auto --grid 2x2", "options for a PSF file"),
        ("--psf auto --denoiser magic", "drunet"),
        ("--psf auto --boundary mirror", "reflect"),
        ("--psf ./auto", "auto does not exist"),
        ("--psf auto --save-psf a.tif", ".safetensors"),
        ("--psf auto --save-psf old.safetensors", "exists"),
        ("--psf old.safetensors --refine --save-psf old.safetensors --overwrite", "is an input"),
        ("--fwhm 2 --save-psf new.safetensors --mask stack.ome.tif", "give one plane"),
    ],
)
def test_bad_input_gives_one_line_and_no_file(run, options, cause):
    ps.ShiftVaryingBlur(gaussian(7, 1), SCENE.shape).save("old.safetensors")
    before = set(Path().iterdir())
    result = run("deblur", "plane.tif", *options.split(), "-o", "x.tif", refused=cause)
    assert not result.stdout
    assert set(Path().iterdir()) == before


def test_a_simulation_must_be_told_its_blur_and_auto_can_be_a_file(run):
    run("simulate", "plane.tif", "--psf", "auto", "-o", "y.npy", refused="must be told")
    ps.write_image("psf.zarr", gaussian(7, 1))
    Path("psf.zarr").rename("auto")
    run("simulate", "plane.tif", "--psf", "./auto", "-o", "y.npy")
    expected = ndimage.convolve(SCENE, gaussian(7, 1), mode="mirror")
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-3)
