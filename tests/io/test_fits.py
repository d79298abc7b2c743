import bz2
import gzip
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits
from astropy.nddata import CCDData, InverseVariance, StdDevUncertainty, VarianceUncertainty
from astropy.wcs import WCS, DistortionLookupTable
from stdatamodels.jwst import datamodels

import pnp_sv as ps
from tests.helpers import gaussian

RNG = np.random.default_rng(0)
GRAY = RNG.integers(0, 65536, (10, 11)).astype(np.uint16)


def written(path, data, **cards):
    fits.PrimaryHDU(data, fits.Header(cards)).writeto(path, overwrite=True)
    return ps.read_image(path)


def test_three_planes_are_colour_unless_a_card_says_otherwise(through):
    cube = np.stack([GRAY] * 3)
    assert written("a.fits", cube).axes == ps.read_image(through("a.fits", "b.fits")).axes == "SYX"
    assert "PNPAXES" not in fits.getheader("b.fits")
    assert written("a.fits", cube, CTYPE3="WAVE").axes == "QYX"
    assert written("a.fits", cube, PNPAXES="TYX").axes == "TYX"
    assert written("a.fits", GRAY, PNPAXES="TYX").axes == "YX"


@pytest.mark.parametrize(
    ("rows", "cards", "pattern"),
    [
        (10, {}, "RGGB"),
        (10, {"ROWORDER": "TOP-DOWN"}, "RGGB"),
        (10, {"XBAYROFF": 1}, "GRBG"),
        (10, {"XBAYROFF": 1, "YBAYROFF": 1}, "BGGR"),
        (10, {"ROWORDER": "BOTTOM-UP"}, "GBRG"),
        (9, {"ROWORDER": "BOTTOM-UP"}, "RGGB"),
    ],
)
def test_the_mosaic_is_counted_from_the_first_stored_pixel(tmp_path, rows, cards, pattern):
    assert (
        written(tmp_path / "a.fits", GRAY[:rows], BAYERPAT="RGGB", **cards).metadata.mosaic
        == pattern
    )


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f4", "f8"])
def test_every_type_keeps_its_values(tmp_path, dtype):
    limits = (np.finfo if "f" in dtype else np.iinfo)(dtype)
    data = np.array([[limits.min, 0], [1, limits.max]], dtype)
    np.testing.assert_array_equal(written(tmp_path / "a.fits", data).data, data, strict=True)


@pytest.mark.parametrize("cards", [{}, {"BZERO": 32768}, {"BZERO": 5, "BSCALE": 0.5}])
@pytest.mark.parametrize("blank", [0, -32768])
@pytest.mark.parametrize("kind", [fits.ImageHDU, fits.CompImageHDU])
def test_blank_pixels_are_nan(tmp_path, cards, blank, kind):
    stored = np.array([[blank, 7], [-9, 300]], np.int16)
    fits.HDUList([fits.PrimaryHDU(), kind(stored)]).writeto(tmp_path / "a.fits")
    with fits.open(tmp_path / "a.fits", "update", disable_image_compression=True) as file:
        file[1].header.update(cards | {"BLANK": blank})
    expected = cards.get("BZERO", 0) + cards.get("BSCALE", 1) * np.array([[np.nan, 7], [-9, 300]])
    np.testing.assert_array_equal(ps.read_image(tmp_path / "a.fits").data, expected)


def test_compressed_files_come_back_compressed_and_without_loss(run, through):
    Path("in").mkdir()
    fits.HDUList([fits.PrimaryHDU(), fits.CompImageHDU(GRAY)]).writeto("in/a.fits.fz")
    fits.writeto("plain.fits", GRAY)
    for suffix, module in ("gz", gzip), ("bz2", bz2):
        Path(f"in/a.fits.{suffix}").write_bytes(module.compress(Path("plain.fits").read_bytes()))
    through("in", "out")
    expected = fits.getdata(through("plain.fits", "plain-out.fits"))
    np.testing.assert_allclose(expected, GRAY, atol=0.01)
    for suffix in "fz", "gz", "bz2":
        np.testing.assert_array_equal(fits.getdata(f"out/a.fits.{suffix}"), expected)
    assert fits.getheader("out/a.fits.fz", 1, disable_image_compression=True)["ZIMAGE"]
    assert Path("out/a.fits.bz2").read_bytes().startswith(b"BZh")


def many_extensions(path, first):
    column = fits.Column("runs", "PJ()", array=[np.arange(3), np.arange(5)])
    science = (fits.PrimaryHDU if first else fits.ImageHDU)(GRAY)
    science.name = "SCI"
    others = [
        fits.CompImageHDU(RNG.random((10, 11)), name="FLAT"),
        fits.BinTableHDU.from_columns([column]),
    ]
    hdus = [science, *others] if first else [fits.PrimaryHDU(), others[0], science, others[1]]
    fits.HDUList(hdus).writeto(path, checksum=True)


def extensions(path):
    with fits.open(path, disable_image_compression=True) as file:
        places = [(hdu.name, hdu.fileinfo()) for hdu in file]
    content = Path(path).read_bytes()
    return [
        content[at["hdrLoc"] : at["datLoc"] + at["datSpan"]] for name, at in places if name != "SCI"
    ]


@pytest.mark.parametrize("first", [True, False])
def test_other_extensions_stay_byte_for_byte_and_checksums_hold(through, first):
    many_extensions("a.fits", first)
    assert extensions(through("a.fits", "b.fits")) == extensions("a.fits")
    with warnings.catch_warnings(action="error"), fits.open("b.fits", checksum=True) as file:
        file.verify("exception")
        assert (file["SCI"].verify_checksum(), file["SCI"].verify_datasum()) == (1, 1)
        np.testing.assert_allclose(file["SCI"].data, GRAY, atol=0.01)
        assert list(map(len, file[-1].data["runs"])) == [3, 5]


@pytest.mark.parametrize("packing", [bytes, gzip.compress])
@pytest.mark.parametrize("missing", [100, 2880 + 100, 2 * 2880 - 400, 2 * 2880 - 3])
def test_a_file_cut_off_in_a_later_extension_is_refused(tmp_path, missing, packing):
    many_extensions(tmp_path / "a.fits", first=True)
    (tmp_path / "a.fits").write_bytes(packing((tmp_path / "a.fits").read_bytes()[:-missing]))
    with pytest.raises(ValueError, match=r"truncated|END"):
        ps.read_image(tmp_path / "a.fits")


def test_no_card_outlives_what_it_describes(through):
    image = written("a.fits", np.stack([GRAY] * 2), PNPAXES="TYX", PIXSCALE=0.5, OBJECT="M31")
    header = fits.getheader(through("a.fits", "b.fits", "--axes", "QYX"))
    assert ("PNPAXES" in header, header["PIXSCALE"]) == (False, 0.5)
    ps.write_image("c.fits", replace(image, metadata=replace(image.metadata, sky_scale=(2, 2))))
    assert (fits.getval("c.fits", "PIXSCALE"), fits.getval("c.fits", "OBJECT")) == (2, "M31")
    history = fits.getheader(through("b.fits", "d.fits"))["HISTORY"]
    assert "".join(history).count("simulate") == 2


STAR = np.float32(RNG.normal(20 + 2e4 * gaussian(33, 1.8), 5))
DEBLUR = "deblur", "--fwhm", 4.24, "-o", "x.fits"


def test_a_jwst_result_opens_in_jwsts_own_software(run):
    arrays = {"err": 5 + 0 * STAR, "var_poisson": 9 + 0 * STAR, "var_rnoise": 16 + 0 * STAR}
    with datamodels.ImageModel(data=STAR, dq=np.uint32(STAR > 900) * 4, **arrays) as model:
        model.meta.instrument.name = "NIRCAM"
        model.save("a.fits")
    assert ps.read_image("a.fits").flagged_count() == 0  # A mended jump leaves a pixel usable.
    for options in (), ("--uncertainty", "--overwrite"):
        run(*DEBLUR, "a.fits", *options)
        with datamodels.open("x.fits") as result:
            assert result.meta.instrument.name == "NIRCAM"
            assert result.data.max() > 1.5 * STAR.max()
            assert np.isnan(result.var_poisson).all()
            assert (result.err > 0).all() if options else np.isnan(result.err).all()


@pytest.mark.parametrize("kind", [StdDevUncertainty, VarianceUncertainty, InverseVariance])
def test_ccddata_finds_its_uncertainty_and_its_mask_in_the_result(run, kind):
    stated = StdDevUncertainty(5 + 0 * STAR, unit="adu").represent_as(kind)
    CCDData(STAR, unit="adu", uncertainty=stated, mask=STAR < 8).write("a.fits")
    run(*DEBLUR, "a.fits", "--uncertainty")
    result = CCDData.read("x.fits")
    assert type(result.uncertainty) is kind
    deviations = result.uncertainty.represent_as(StdDevUncertainty).array
    np.testing.assert_allclose(deviations, ps.read_image("x.fits").uncertainty, rtol=1e-5)
    assert 0.1 < np.median(deviations) < 5
    np.testing.assert_array_equal(result.mask, STAR < 8)


@pytest.mark.parametrize(("name", "good", "bad"), [("DQ", 0, 16), ("MASK", 0, 1), ("WHT", 3.5, 0)])
def test_flagged_pixels_are_left_out_and_counted(run, name, good, bad):
    column = np.broadcast_to(np.arange(33) == 17, STAR.shape)
    weak, flags = np.where(column, 0.3 * STAR, STAR), np.where(column, bad, good)
    hdus = fits.PrimaryHDU(), fits.ImageHDU(weak, name="SCI"), fits.ImageHDU(flags, name=name)
    fits.HDUList(list(hdus)).writeto("a.fits")
    assert "33 pixels that the file flags" in run(*DEBLUR, "a.fits").output
    assert (fits.getdata("x.fits")[8:25, 8:25] - 20).sum() == pytest.approx(2e4, rel=0.03)


def test_a_mask_of_the_good_pixels_is_not_taken_for_flags(tmp_path, caplog):
    hdus = [fits.PrimaryHDU(STAR), fits.ImageHDU(np.uint8(STAR > 8), name="MASK")]
    fits.HDUList(hdus).writeto(tmp_path / "a.fits")
    assert ps.read_image(tmp_path / "a.fits").flagged_count() == 0
    assert "give it as --mask" in caplog.text


def test_hubbles_chips_go_by_name_and_version_and_keep_their_places(run):
    parts = ("SCI", STAR), ("ERR", 5 + 0 * STAR), ("DQ", np.int16(0 * STAR))
    hdus = [fits.ImageHDU(chip * a, name=name, ver=chip) for chip in (1, 2) for name, a in parts]
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto("a.fits")
    run(*DEBLUR, "a.fits", refused="SCI,1")
    run(*DEBLUR, "a.fits::SCI,1")
    for name in "x.fits::4", "x.fits::sci,2":
        np.testing.assert_array_equal(ps.read_image(name).data, 2 * STAR)
    assert [row[1:3] for row in fits.info("x.fits", False)] == [
        row[1:3] for row in fits.info("a.fits", False)
    ]


def test_a_wcs_with_tables_of_distortion_gives_the_scale_of_its_matrix(tmp_path):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.cd = ["RA---TAN", "DEC--TAN"], np.array([[3, 4], [4, -3]]) / 360000
    wcs.cpdis1 = wcs.cpdis2 = DistortionLookupTable(np.zeros((4, 4), "f4"), (1, 1), (1, 1), (1, 1))
    hdus = wcs.to_fits()
    hdus[0].data = STAR
    hdus.writeto(tmp_path / "a.fits")
    assert ps.read_image(f"{tmp_path}/a.fits::0").metadata.sky_scale == pytest.approx((0.05, 0.05))


def test_a_tab_in_a_card_becomes_a_space(through):
    written("a.fits", GRAY, OBJECT="M 31", COMMENT="a b")
    content = Path("a.fits").read_bytes()
    Path("a.fits").write_bytes(content.replace(b"M 31", b"M\t31").replace(b"a b", b"a\tb"))
    header = fits.getheader(through("a.fits", "b.fits"))
    assert (header["OBJECT"], header["COMMENT"][0]) == ("M 31", "a b")
