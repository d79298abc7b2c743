from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from tests.helpers import lens_blur, photo


@pytest.fixture
def blurred(run):
    np.save("psfs.npy", lens_blur(48).kernels[:, 0].numpy())
    tifffile.imwrite("sharp.tif", np.round(4000 * photo(48)).astype(np.uint16))
    run(
        "simulate",
        "sharp.tif",
        "--psf",
        "psfs.npy",
        "--noise",
        "gain=0.5,read_noise=10",
        "-o",
        "y.tif",
    )
    return ["deblur", "y.tif", "--psf", "psfs.npy", "-o", "x.tif"]


@pytest.mark.parametrize(
    "options",
    [
        [],
        ["--solver", "hqs", "--denoiser", "tv"],
        ["--solver", "rl", "--strength", "0.8"],
        ["--solver", "fista", "--noise", "35"],
    ],
)
def test_simulate_then_deblur(run, blurred, options):
    run(*blurred, *options)
    before, after = (psnr(tifffile.imread(name) / 4000, photo(48)) for name in ("y.tif", "x.tif"))
    assert after > before + 2.5
    assert tifffile.imread("x.tif").dtype == np.float32


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--solver", "magic"], "dpir, hqs"),
        (["--denoiser", "magic"], "drunet"),
        (["--solver", "wiener", "--denoiser", "tv"], "takes no denoiser"),
        (["--noise", "lots"], "standard deviation"),
        (["--noise", "1e300"], "standard deviation"),
        (["--background", "1e300"], "background"),
        (["--device", "mps:9"], "try auto or cpu"),
        (["--strength", "-1"], "positive"),
        (["--grid", "3x3"], "4 PSFs"),
        (["--axes", "TYX"], "one letter"),
        (["--positions", "absent.csv"], "absent.csv"),
        (["--dtype", "int3"], "uint16"),
        (["--boundary", "mirror"], "reflect"),
    ],
)
def test_bad_options_give_one_line_and_no_file(run, blurred, options, cause):
    assert len(run(*blurred, *options, refused=cause).output.splitlines()) == 1
    assert not Path("x.tif").exists()


def test_show_draws_and_never_replaces_its_last_picture(run, blurred):
    ps.ShiftVaryingNeuralOperator.untrained((16, 16), psf_size=5, rank=3).save("n.safetensors")
    run("show", "psfs.npy")
    run("show", "--psf", "n.safetensors")
    assert [PIL.Image.open(name).width for name in ("psfs.png", "psfs-2.png")] == [600, 1800]


def test_the_demo_beats_the_centre_psf(run):
    lines = run("demo").output.splitlines()
    measured, centre, ours = (float(line.split()[-2]) for line in lines[:3])
    assert measured + 1 < centre < ours - 2
    assert Path("demo.png").exists()


def test_real_beads_get_smaller_without_rings(run, shared):
    fibre = shared / "real" / "fibre"
    run("deblur", fibre / "Beads.tif", "--psf", fibre / "Beads_mean_psf.tif", "-o", "out.tif")
    y, x = tifffile.imread(fibre / "Beads.tif").astype(float), tifffile.imread("out.tif")
    assert x.min() > -0.03 * x.max()
    assert x.sum() == pytest.approx(y.sum(), rel=0.03)
    for row, col in [(109, 231), (129, 177), (87, 195), (247, 169)]:
        before, after = (image[row - 10 : row + 11, col - 10 : col + 11] for image in (y, x))
        assert (after > after.max() / 2).sum() < 0.8 * (before > before.max() / 2).sum()
        assert ndimage.label(after > 0.05 * after.max())[1] == 1


def test_a_real_psfs_pedestal_is_found_and_keeping_it_loses_no_light(run, shared):
    fibre = shared / "real" / "fibre"
    command = "deblur", fibre / "Beads.tif", "--psf", fibre / "Beads_mean_psf.tif", "-o"
    assert "took a pedestal of 0.001" in run(*command, "clean.tif").output
    assert "does not fit" in run(*command, "kept.tif", "--psf-background", 0).output
    light = tifffile.imread(fibre / "Beads.tif").sum()
    assert tifffile.imread("kept.tif").sum() == pytest.approx(light, rel=0.01)
