import bz2
import gzip
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from astropy.io import fits

import pnp_sv as ps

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
