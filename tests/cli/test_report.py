"""`deblur --report`, read back as a browser would."""

import base64
import io
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import pnp_sv as ps
from pnp_sv.io import Metadata
from pnp_sv.reports.residuals import check_residual, power_spectrum, radial_average
from tests.helpers import blurred, gaussian, photo

RNG = np.random.default_rng(0)
SHARP = 1000 * photo(128)
Y = np.float32(blurred(SHARP, gaussian(13, 1.2)) + RNG.normal(0, 3, SHARP.shape))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.pictures = [], [], {}
        self.feed(Path(path).read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        attrs = dict(attrs)
        assert "href" not in attrs
        if "src" in attrs:
            assert attrs["src"].startswith("data:image/")
            image = PIL.Image.open(io.BytesIO(base64.b64decode(attrs["src"].split(",")[1])))
            self.pictures.setdefault(attrs["alt"], []).append(np.asarray(image.convert("RGB")))

    def handle_data(self, data):
        self.texts += [data] * bool(data.strip())


def report(run, image, *options, name="y.tif"):
    ps.write_image(name, image)
    run("deblur", name, "-o", "x.tif", "--report", *options)
    return Page("x.tif.report.html")


def test_it_shows_the_result_and_ends_with_the_methods(run):
    y = Y.copy()
    y[10:14, 100:120] = np.nan
    page = report(run, y, "--fwhm", 2.83, "--uncertainty")
    assert "The residual looks like noise" in page.text
    assert "does not fit" not in page.text
    assert {"Residual", "Uncertainty", "Power spectra", "The PSFs across the field"} < set(
        page.pictures
    )
    np.testing.assert_array_equal(page.pictures["Pixels left out"][0][..., 0] == 0, np.isnan(y))
    for name, image in ("Before", y), ("After", ps.read_image("x.tif").data):
        assert (
            np.corrcoef(page.pictures[name][0][20:, :, 0].ravel(), image[20:].ravel())[0, 1] > 0.995
        )
    assert "80 NaN" in page.text
    assert page.texts[-2] == "Methods"
    assert float(page.texts[-1].split("FWHM of about ")[1][:3]) == pytest.approx(2.83, abs=0.1)
    for words in "DPIR", "Gaussian", "estimated from the data", "bootstrap":
        assert words in page.texts[-1]


def test_it_says_when_the_psf_is_wrong(run):
    assert "The model does not fit the data" in report(run, Y, "--fwhm", 6).text


def test_users_text_stays_text(run):
    attack = "<script>alert(1)<\\script><img src=x onerror='a'>\"$x$"
    np.save(f"{attack}.npy", gaussian(13, 1.2))
    y = np.stack([Y[:48, :48], Y[48:96, :48]])
    y[0, 5, 5] = np.nan
    image = ps.Image(y, "CYX", Metadata(channel_names=(attack, "</h2>&amp;")))
    page = report(run, image, "--psf", f"{attack}.npy", name=f"{attack}.tif")
    assert "script" not in page.tags
    assert {f"{attack}.tif", attack, "</h2>&amp;"} < set(page.texts)
    assert f"{attack}.npy" in page.texts[-1]


def test_a_volume_shows_a_plane_and_a_section_of_its_middle_time(run):
    y = RNG.poisson(np.broadcast_to(Y[:32, :40].clip(0), (3, 8, 32, 40)))
    page = report(
        run, ps.Image(np.float32(y), "TZYX"), "--fwhm", "1.5,2.5,2.5", "--solver", "wiener"
    )
    assert [image.shape[:2] for image in page.pictures["After"]] == [(32, 40), (8, 40)]
    assert "T = 1 of 0 to 2" in page.text
    assert "three dimensions" in page.texts[-1]


def test_a_large_frame_is_binned_and_loses_no_bad_pixel(run):
    y = np.tile(Y[:41], (1, 9))[:, :1101]
    y[40, 1100] = np.nan
    page = report(run, y, "--fwhm", 2.83, "--solver", "wiener")
    assert [image.shape[:2] for image in page.pictures["After"]] == [(21, 551), (41, 512)]
    assert page.pictures["Pixels left out"][0][20, 550, 0] == 0


def test_a_mosaic_and_fused_frames_have_one_too(run):
    assert report(run, Y[:48, :48], "--fwhm", 2.83, "--mosaic", "RGGB").pictures["After"]
    np.save("a.npy", Y[:64, :64]), np.save("b.npy", Y[2:66, :64])
    run(
        "deblur",
        "a.npy",
        "b.npy",
        "--fuse",
        "--fwhm",
        2.83,
        "-o",
        "f.fits",
        "--report",
        "--uncertainty",
    )
    assert "2 aligned frames" in Page("f.fits.report.html").texts[-1]


@pytest.mark.parametrize("side", [8, 40, 512])
def test_white_noise_fits_at_any_size_and_has_a_flat_spectrum(side):
    noise = np.random.default_rng(side).standard_normal((20, 1, side, side))
    assert not any(check_residual(sample).findings for sample in noise)
    np.testing.assert_allclose(
        radial_average(power_spectrum(3 * noise[:, 0])[0])[1][1:], 9, rtol=2 / side**0.5
    )


@pytest.mark.parametrize(("words", "change"), [
    ("The residual is 1.5", lambda r: 1.5 * r),
    ("In places", lambda r: np.where(np.hypot(*np.indices(r.shape) - 60) < 14, 3, 1) * r),
    ("a pattern", lambda r: r + 0.3 * np.sin(np.arange(128))),
])  # fmt: skip
def test_each_kind_of_misfit_is_named(words, change):
    residual = change(np.random.default_rng(0).standard_normal((128, 128)))
    assert words in check_residual(residual[None]).findings[0]
