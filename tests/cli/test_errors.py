"""`deblur --uncertainty`, and files that state their own errors."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from astropy.io import fits
from astropy.nddata import CCDData, InverseVariance
from PIL import ImageCms

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from tests.helpers import at_resolution, blurred, gaussian, photo

SHARP, PSF = 1000 * photo(96), gaussian(13, 1.3)
LIGHT, UNIT_NOISE = blurred(SHARP, PSF), np.random.default_rng(0).standard_normal(SHARP.shape)
Y = np.float32(LIGHT + 5 * UNIT_NOISE)
ERRORS = np.where(np.arange(96) < 48, 3.0, 40.0) * np.ones((96, 1))
UNEVEN = np.float32(LIGHT + ERRORS * UNIT_NOISE)


@pytest.fixture
def deblur(run):
    np.save("psf.npy", PSF)
    return lambda source, target, *more: run(
        "deblur", source, "--psf", "psf.npy", "-o", target, *more
    )


def write(path, *extensions, **cards):
    hdus = [fits.ImageHDU(data, fits.Header(cards), name=name) for name, data in extensions]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto(path)


def resolution(path):
    history = "".join(ps.read_image(path).metadata.history)
    return json.loads(re.search(r'"resolution": ?(\[.*?\])', history)[1])


def names(path):
    with fits.open(path) as file:
        return [hdu.name for hdu in file]


@pytest.mark.parametrize("target", ["x.fits", "x.fits.fz", "x.fits.gz", "x.png"])
def test_the_uncertainty_is_the_solvers_in_err_or_beside_the_result(deblur, target):
    fits.writeto("y.fits", Y, fits.Header({"BUNIT": "adu"}))
    deblur("y.fits", target, "--uncertainty")
    expected = ps.DPIR(ps.ShiftVaryingBlur(PSF, Y.shape)).uncertainty(Y)
    if target == "x.png":
        found = ps.read_image("x.png.uncertainty.tif").data
    else:
        found = fits.getdata(target, "ERR")
        assert fits.getval(target, "BUNIT", "ERR") == "adu"
        np.testing.assert_array_equal(ps.read_image(target).uncertainty, found)
        assert not list(Path().glob("*.tif"))
    np.testing.assert_allclose(found, expected, rtol=0.01)


def test_under_a_curve_it_is_in_the_encoded_values(deblur):
    def encoded(light):
        return 255 * (1.055 * light ** (1 / 2.4) - 0.055)

    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    truth = np.dstack([SHARP, SHARP.T, SHARP[::-1]]) / 1100 + 0.02
    y = encoded(np.dstack([blurred(plane, PSF) for plane in truth.transpose(2, 0, 1)]))
    PIL.Image.fromarray(np.uint8(y + 0.5 + UNIT_NOISE[..., None])).save(
        "y.png", icc_profile=profile
    )
    deblur("y.png", "x.tif", "--uncertainty", "--resolution", 0)
    x, deviations = map(ps.read_image, ("x.tif", "x.tif.uncertainty.tif"))
    assert 0.85 < np.mean(abs(x.data - encoded(truth) / 255) < 2 * deviations.data) < 0.995
    assert (x.metadata.srgb, deviations.metadata.srgb) == (True, False)


def test_it_holds_in_blocks_too(deblur):
    truth = 1000 * photo(192)
    np.save("y.npy", blurred(truth, PSF) + 5 * np.tile(UNIT_NOISE, (2, 2)))
    deblur("y.npy", "whole.fits", "--uncertainty")
    deblur("y.npy", "x.fits", "--uncertainty", "--memory", "12MB")
    assert '"blocks": 1,' not in "".join(fits.getheader("x.fits")["HISTORY"])
    deviations = fits.getdata("x.fits", "ERR")
    assert np.median(deviations / fits.getdata("whole.fits", "ERR")) == pytest.approx(1, abs=0.1)
    within = (
        abs(fits.getdata("x.fits") - at_resolution(truth, resolution("x.fits"))) < 2 * deviations
    )
    assert min(within.mean(), within[80:112].mean(), within[:, 80:112].mean()) > 0.9  # At the cuts.


def test_the_uncertaintys_file_is_guarded_too(deblur, run):
    np.save("y.npy", Y)
    Path("x.tif.uncertainty.tif").write_text("mine")
    run("deblur", "y.npy", "--fwhm", 3, "-o", "x.tif", "--uncertainty", refused="exists")
    assert (Path("x.tif.uncertainty.tif").read_text(), Path("x.tif").exists()) == ("mine", False)


@pytest.mark.parametrize(
    ("name", "power"), [("ERR", 1), ("VARIANCE", 2), ("IVAR", -2), ("SCI.ERR", 1)]
)
def test_a_files_errors_weigh_its_pixels_and_are_not_passed_on(deblur, name, power):
    quality = np.int16(UNIT_NOISE > 2)
    write(
        "a.fits", (name, ERRORS**power), ("SCI", UNEVEN), ("VAR_POISSON", ERRORS), ("DQ", quality)
    )
    np.testing.assert_allclose(ps.read_image("a.fits").uncertainty, ERRORS)
    deblur("a.fits", "x.fits", "--resolution", 0)  # By default each noise has another.
    assert names("x.fits") == names("a.fits")
    assert np.isnan([fits.getdata("x.fits", stale) for stale in (name, "VAR_POISSON")]).all()
    np.testing.assert_array_equal(fits.getdata("x.fits", "DQ"), quality)
    # Each half is as good as if the whole image had its noise.
    for half, noise in (np.s_[:, :40], 3), (np.s_[:, 56:], 40):
        even = ps.DPIR(ps.ShiftVaryingBlur(PSF, Y.shape), noise=noise, resolution=0).reconstruct(
            LIGHT + noise * UNIT_NOISE
        )
        scores = [
            psnr(x[half] / 1000, SHARP[half] / 1000) for x in (fits.getdata("x.fits", "SCI"), even)
        ]
        assert scores[0] > scores[1] - 0.7


def test_the_results_errors_take_the_place_of_that_chips_alone(deblur):
    hdus = [
        fits.ImageHDU(data, name=name, ver=chip)
        for chip in (1, 2)
        for name, data in [("SCI", UNEVEN), ("ERR", chip * ERRORS / 2)]
    ]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto("a.fits")
    deblur("a.fits::3", "x.fits", "--uncertainty")
    assert names("x.fits") == names("a.fits")
    np.testing.assert_array_equal(fits.getdata("x.fits", "ERR", 1), ERRORS / 2)
    truth = at_resolution(SHARP, resolution("x.fits::3"))
    within = abs(fits.getdata("x.fits", "SCI", 2) - truth) < 2 * fits.getdata("x.fits", "ERR", 2)
    assert min(within[:, :48].mean(), within[:, 48:].mean()) > 0.9


def test_in_python_they_stay_with_their_values_alone(tmp_path):
    write(tmp_path / "a.fits", ("SCI", UNEVEN), ("ERR", ERRORS))
    image = ps.read_image(tmp_path / "a.fits")
    ps.write_image(tmp_path / "same.fits", image, dtype="int16")
    np.testing.assert_array_equal(fits.getdata(tmp_path / "same.fits", "ERR"), ERRORS)
    for k, other in enumerate([SHARP, SHARP[:10]]):
        ps.write_image(tmp_path / f"{k}.fits", replace(image, data=other))
        np.testing.assert_array_equal(fits.getdata(tmp_path / f"{k}.fits", "ERR"), np.nan * other)


def test_astropys_own_files_are_read_by_their_type(tmp_path):
    ccd = CCDData(UNEVEN, unit="adu", uncertainty=InverseVariance(ERRORS**-2), mask=UNIT_NOISE > 3)
    ccd.write(tmp_path / "a.fits")
    np.testing.assert_allclose(ps.read_image(tmp_path / "a.fits").uncertainty, ERRORS)


def test_errors_from_each_pixels_own_counts_lose_no_light(deblur):
    counts = np.float32(np.random.default_rng(0).poisson(LIGHT / 100))
    write("a.fits", ("SCI", counts), ("ERR", np.sqrt(counts)))
    deblur("a.fits", "x.fits")
    assert fits.getdata("x.fits").mean() == pytest.approx(counts.mean(), rel=0.01)


def test_an_empty_plane_is_ignored_and_an_infinite_error_leaves_its_pixel_out(deblur):
    write("plain.fits", ("SCI", Y))
    write("empty.fits", ("SCI", Y), ("ERR", 0 * Y))
    bad = (UNIT_NOISE > 1.5) & (np.arange(96) < 30)
    write("bad.fits", ("SCI", Y + 30 * bad), ("IVAR", ~bad / 25))
    write("holes.fits", ("SCI", np.where(bad, np.nan, Y)), ("ERR", 5 + 0 * Y))
    x = {
        name: deblur(f"{name}.fits", f"{name}.npy") and np.load(f"{name}.npy")
        for name in ("plain", "empty", "bad", "holes")
    }
    np.testing.assert_array_equal(x["empty"], x["plain"])
    np.testing.assert_allclose(x["bad"], x["holes"], atol=0.5)
