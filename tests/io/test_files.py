import logging
import struct
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import PIL.Image
import pytest
import scipy.io
import tifffile
from astropy.io import fits
from astropy.wcs import WCS
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import ImageCms, ImageOps

import pnp_sv as ps
from pnp_sv.io import Metadata
from pnp_sv.io.formats import FORMATS

RNG = np.random.default_rng(0)
GRAY = RNG.integers(0, 65536, (9, 11)).astype(np.uint16)
RGB = RNG.integers(0, 65536, (9, 11, 3)).astype(np.uint16)
STACK = RNG.integers(0, 65536, (2, 3, 9, 11)).astype(np.uint16)
WRITTEN = sorted(suffix for suffix, kind in FORMATS.items() if not kind.output)
BYTES = (RGB >> 8).astype(np.uint8)


@pytest.mark.parametrize(
    ("data", "options", "axes"),
    [
        (GRAY, {"byteorder": ">"}, "YX"),
        (GRAY, {"compression": "lzw"}, "YX"),
        (GRAY, {"compression": "zlib", "predictor": True}, "YX"),
        (GRAY, {"compression": "packbits"}, "YX"),
        (GRAY, {"bigtiff": True}, "YX"),
        (GRAY.astype(np.float32) / 7, {}, "YX"),
        (RGB, {"photometric": "rgb"}, "YXS"),
        (STACK[0], {"photometric": "rgb", "planarconfig": "separate"}, "SYX"),
        (STACK[0], {"photometric": "minisblack"}, "QYX"),
        (STACK[0], {"imagej": True, "metadata": {"axes": "ZYX"}}, "ZYX"),
        (STACK, {"imagej": True, "metadata": {"axes": "TCYX"}}, "TCYX"),
        (STACK, {"ome": True, "photometric": "minisblack", "metadata": {"axes": "ZCYX"}}, "ZCYX"),
    ],
)
def test_tiffs_keep_values_and_axes(through, data, options, axes):
    tifffile.imwrite("in.tif", data, **options)
    assert ps.read_image("in.tif").axes == axes
    with tifffile.TiffFile(through("in.tif", "out.tif")) as file:
        series = file.series[0]
        assert (series.dtype, series.axes) == (np.float32, axes.replace("SYX", "YXS"))
        np.testing.assert_allclose(
            series.asarray(), np.moveaxis(data, 0, -1) if axes == "SYX" else data, atol=0.01
        )


def test_min_is_white_and_palette_tiffs_read_as_they_display(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", GRAY, photometric="miniswhite")
    np.testing.assert_array_equal(ps.read_image(tmp_path / "a.tif").data, 65535 - GRAY)
    picture = PIL.Image.fromarray(BYTES).quantize(16)
    for name in ("b.tif", "b.png", "b.bmp"):
        picture.save(tmp_path / name)
        np.testing.assert_array_equal(ps.read_image(tmp_path / name).data, picture.convert("RGB"))


def test_imagej_calibration_and_labels_are_kept(through):
    fields = {
        "axes": "TCYX",
        "unit": "um",
        "finterval": 2.5,
        "Labels": list("abcabc"),
        "Info": "mine",
    }
    tifffile.imwrite("in.tif", STACK, imagej=True, resolution=(4, 5), metadata=fields)
    assert ps.read_image("in.tif").metadata.pixel_size == (0.2, 0.25)
    with tifffile.TiffFile(through("in.tif", "out.tif")) as file:
        assert file.pages[0].resolution == (4, 5)
        kept = file.imagej_metadata
    assert [kept[key] for key in ("unit", "finterval", "Labels")] == ["um", 2.5, list("abcabc")]
    assert kept["Info"].startswith("mine\npnp-sv")


def test_ome_pixel_size_and_channel_names_are_kept(through):
    names = ["DAPI", "α-tubulin", "<b>&"]
    fields = {
        "axes": "ZCYX",
        "PhysicalSizeX": 65,
        "PhysicalSizeXUnit": "nm",
        "PhysicalSizeY": 0.065,
        "PhysicalSizeZ": 0.3,
    }
    tifffile.imwrite(
        "in.ome.tif",
        STACK,
        photometric="minisblack",
        metadata=fields | {"Channel": {"Name": names}},
    )
    with tifffile.TiffFile(through("in.ome.tif", "out.tif")) as file:
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
    assert [pixels[f"PhysicalSize{axis}"] for axis in "XYZ"] == pytest.approx([0.065, 0.065, 0.3])
    assert [channel["Name"] for channel in pixels["Channel"]] == names


@pytest.mark.parametrize(
    "data", [GRAY, RGB, np.dstack([RGB, GRAY]), np.dstack([GRAY, GRAY[::-1]]), BYTES]
)
def test_pngs_keep_every_bit(through, tmp_path, data):
    (tmp_path / "in.png").write_bytes(imagecodecs.png_encode(data))
    np.testing.assert_array_equal(
        imagecodecs.png_decode((tmp_path / through("in.png", "out.png")).read_bytes()), data
    )
    np.testing.assert_allclose(tifffile.imread(through("in.png", "out.tif")), data, atol=0.01)


def test_alpha_is_passed_through_unblurred(run):
    rgba = np.dstack([BYTES, BYTES[::-1, :, 0]])
    PIL.Image.fromarray(rgba).save("in.png")
    np.save("box.npy", np.ones((3, 3)))
    run("simulate", "in.png", "--psf", "box.npy", "-o", "out.webp")
    result = np.asarray(PIL.Image.open("out.webp"))
    np.testing.assert_array_equal(result[..., 3], rgba[..., 3])
    assert result[..., :3].std() < 0.6 * BYTES.std()
    run("simulate", "in.png", "--psf", "box.npy", "-o", "out.jpg", refused="alpha")


@pytest.mark.parametrize("target", ["out.jpg", "out.png", "out.webp", "out.bmp", "out.tif"])
def test_a_turned_jpeg_displays_as_before_and_the_psf_stays_with_the_sensor(run, target):
    exif, dot = PIL.Image.Exif(), np.zeros((16, 24), np.uint8)
    exif.update({274: 6, 271: "Maker"})
    dot[4:8, 4:8] = 200
    PIL.Image.fromarray(dot).save("in.jpg", exif=exif, quality=100)
    np.save("right.npy", [[0, 0, 0, 0, 1]])
    run(
        "simulate",
        "in.jpg",
        "--psf",
        "right.npy",
        "-o",
        target,
        "--dtype",
        "uint8",
        "--boundary",
        "zero",
    )
    with Path(target).open("rb") as file, PIL.Image.open(file) as result:
        assert target == "out.bmp" or result.getexif()[271] == "Maker"
        shown = np.asarray(ImageOps.exif_transpose(result).convert("L"))
    np.testing.assert_allclose(shown, np.rot90(np.roll(dot, 2, 1), -1), atol=12)


@pytest.mark.parametrize(
    ("declared", "flag", "middle"),
    [
        (True, [], 188),
        (False, [], 128),
        (True, ["--no-linearize"], 128),
        (False, ["--linearize"], 188),
    ],
)
def test_srgb_is_blurred_in_linear_light(run, declared, flag, middle):
    profile = (
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() if declared else None
    )
    stripes = np.tile(np.array([[[0], [255]]], np.uint8), (4, 4, 3))
    PIL.Image.fromarray(stripes).save("in.png", icc_profile=profile)
    np.save("pair.npy", np.ones((1, 2)))
    run("simulate", "in.png", "--psf", "pair.npy", "-o", "out.png", *flag)
    with PIL.Image.open("out.png") as result:
        np.testing.assert_allclose(result, middle, atol=1)
        assert result.info.get("icc_profile") == profile


def test_fits_gives_physical_values_and_keeps_every_header(through):
    wcs = WCS(naxis=2)
    wcs.wcs.ctype, wcs.wcs.crval, wcs.wcs.cdelt = (
        ["RA---TAN", "DEC--TAN"],
        [10, 20],
        [-1 / 3600, 1 / 3600],
    )
    science = fits.ImageHDU(GRAY, wcs.to_header(), "SCI")
    primary = fits.PrimaryHDU(header=fits.Header({"OBJECT": "M13"}))
    fits.HDUList([primary, science, fits.ImageHDU(GRAY[::-1], name="DQ")]).writeto("in.fits")
    assert fits.getheader("in.fits", 1)["BZERO"] == 32768
    assert ps.read_image("in.fits").metadata.sky_scale == pytest.approx((1, 1))
    with fits.open(through("in.fits", "out.fits")) as file:
        assert (file[0].header["OBJECT"], file["SCI"].header["BITPIX"]) == ("M13", -32)
        np.testing.assert_allclose(file["SCI"].data, GRAY, atol=0.01)
        np.testing.assert_array_equal(file["DQ"].data, GRAY[::-1])
        assert WCS(file["SCI"].header).wcs.compare(WCS(science.header).wcs)
        assert "simulate" in str(file["SCI"].header["HISTORY"])


def test_numpy_and_matlab_files(through, run):
    np.save("a.npy", GRAY)
    np.savez("a.npz", cells=GRAY, exposure=3)
    scipy.io.savemat("a.mat", {"cells": GRAY, "exposure": 3})
    with h5py.File("new.mat", "w", userblock_size=512) as file:
        file["cells"] = GRAY.T
    np.testing.assert_allclose(np.load(through("a.npy", "b.npy")), GRAY, atol=0.01)
    np.testing.assert_allclose(np.load(through("a.npz", "b.npz"))["cells"], GRAY, atol=0.01)
    for name in ("a.mat", "new.mat"):
        np.testing.assert_allclose(
            scipy.io.loadmat(through(name, "b" + name))["cells"], GRAY, atol=0.01
        )

    np.savez("two.npz", red=GRAY, green=GRAY[::-1])
    scipy.io.savemat("two.mat", {"red": GRAY, "green": GRAY[::-1]})
    for name in ("two.npz", "two.mat"):
        run("simulate", name, "--psf", "point.npy", "-o", "c.npy", refused="red, green")
        np.testing.assert_allclose(
            np.load(through(name + "::green", name + ".npy")), GRAY[::-1], atol=0.01
        )
    np.save("objects.npy", np.array([[{}]]), allow_pickle=True)
    run("simulate", "objects.npy", "--psf", "point.npy", "-o", "c.npy", refused="real numbers")


@pytest.mark.parametrize("suffix", WRITTEN)
def test_upper_case_extensions_spaces_and_accents(through, suffix):
    smooth = np.add.outer(np.arange(9), 4 * np.arange(11)).astype(np.uint8)
    name = f"mes cellules/été [1]{suffix.upper()}"
    ps.write_image(name, smooth)
    result = ps.read_image(through(name, f"à voir/ñ{suffix.upper()}"))
    np.testing.assert_allclose(result.planes[0], smooth, atol=2 if "jp" in suffix else 0.01)


def test_integers_are_rounded_and_clipped_pixels_counted(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        ps.write_image(tmp_path / "a.tif", np.array([[-3, 1.6], [254.4, 300]]), dtype="uint8")
    assert tifffile.imread(tmp_path / "a.tif").tolist() == [[0, 2], [254, 255]]
    assert "2 values were clipped" in caplog.text
    with pytest.raises(FileExistsError):
        ps.write_image(tmp_path / "a.tif", GRAY)


def test_what_a_format_cannot_hold_is_named(tmp_path, caplog):
    ps.write_image(tmp_path / "a.npy", ps.Image(GRAY, "YX", Metadata(pixel_size=(1, 1))))
    assert "cannot hold the pixel size" in caplog.text
    with pytest.raises(ValueError, match="cannot hold a stack"):
        ps.write_image(tmp_path / "a.png", STACK)


def test_large_stacks_stay_on_disk(through, monkeypatch):
    monkeypatch.setattr(ps.io.lazy, "IN_MEMORY_BYTES", 10)
    tifffile.imwrite("in.tif", STACK, photometric="minisblack", compression="zlib")
    assert isinstance(ps.read_image("in.tif").data, np.memmap)
    np.testing.assert_allclose(tifffile.imread(through("in.tif", "out.tif")), STACK, atol=0.01)


def test_headers_that_declare_a_terabyte_are_refused(run, tmp_path):
    np.save("point.npy", np.ones((1, 1)))
    tifffile.imwrite("a.tif", GRAY, metadata=None)
    with tifffile.TiffFile("a.tif", mode="r+b") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[tag].overwrite(10**6)
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
        )
    with h5py.File("a.mat", "w") as file:
        file.create_dataset("x", (10**6, 10**6), "f4", chunks=(8, 8))
    header = fits.PrimaryHDU(GRAY).header
    header["NAXIS1"] = header["NAXIS2"] = 10**6
    header.tofile("a.fits")
    PIL.Image.fromarray(BYTES).save("a.bmp")
    with (tmp_path / "a.bmp").open("r+b") as file:
        file.seek(18)
        file.write(struct.pack("<ii", 10**6, 10**6))
    for name, cause in [
        ("a.tif", "limit"),
        ("a.npy", "limit"),
        ("a.mat", "limit"),
        ("a.fits", "cannot read"),
        ("a.bmp", "limit"),
    ]:
        run("simulate", name, "--psf", "point.npy", "-o", "out.tif", refused=cause)
    assert not (tmp_path / "out.tif").exists()


DAMAGED = [
    "a.tif",
    "a.ome.tif",
    "a.png",
    "a.jpg",
    "a.webp",
    "a.bmp",
    "a.fits",
    "a.npy",
    "a.npz",
    "a.mat",
]
reusing_the_folder = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=12
)


def sample_bytes(folder, name):
    data = np.tile(BYTES, (4, 4, 1))
    ps.write_image(
        folder / name,
        ps.Image(np.moveaxis(data, -1, 0), "ZYX") if "tif" in name else data,
        overwrite=True,
    )
    np.save(folder / "point.npy", np.ones((1, 1)))
    return bytearray((folder / name).read_bytes())


@pytest.mark.parametrize("name", DAMAGED)
@reusing_the_folder
@given(share=st.floats(0, 0.85))
def test_a_truncated_file_is_refused_in_one_line(run, tmp_path, name, share):
    content = sample_bytes(tmp_path, name)
    (tmp_path / name).write_bytes(content[: int(share * len(content))])
    result = run("simulate", name, "--psf", "point.npy", "-o", "out.tif", refused=name)
    assert len(result.output.splitlines()) == 1
    assert not (tmp_path / "out.tif").exists()


@pytest.mark.parametrize("name", DAMAGED)
@reusing_the_folder
@given(
    changes=st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), min_size=1, max_size=6)
)
def test_a_corrupted_file_is_read_or_refused_but_never_crashes(run, tmp_path, name, changes):
    content = sample_bytes(tmp_path, name)
    for place, value in changes:
        content[place] = value
    (tmp_path / name).write_bytes(content)
    result = run(
        "simulate", name, "--psf", "point.npy", "-o", "out.tif", "--overwrite", refused=...
    )
    assert result.exit_code == 0 or result.stderr.splitlines()[-1].startswith("error:")


def test_the_public_samples_come_back_unchanged(shared, through):
    paths = [path for path in sorted((shared / "formats").iterdir()) if path.suffix in WRITTEN]
    assert len(paths) >= 16
    for path in paths:
        source = f"{path}::kernels{{3}}" if path.suffix == ".mat" else path
        before, after = ps.read_image(source), ps.read_image(through(source, path.name))
        assert sorted(after.axes) == sorted(before.axes), path
        # A TIFF of floats holds a picture from 0 to 1.
        scale = before.white / after.white if before.metadata.icc_profile else 1
        error = abs(scale * after.stack - before.stack.astype(float))
        assert (
            error.mean() < 1
            if path.suffix == ".jpg"
            else error.max() <= 1e-5 * abs(before.stack.astype(float)).max()
        ), path
        for field in ("pixel_size", "channel_names", "exif", "icc_profile", "srgb"):
            assert getattr(after.metadata, field) == getattr(before.metadata, field), (path, field)


def test_the_public_samples_read_as_another_library_reads_them(shared):
    for name in (
        "hopper4.tif",
        "hopper4I.tif",
        "16bit.MM.cropped.tif",
        "basn0g16.png",
        "basn4a08.png",
    ):
        image = ps.read_image(shared / "formats" / name)
        with PIL.Image.open(shared / "formats" / name) as picture:
            np.testing.assert_array_equal(image.data * (17 if image.white == 15 else 1), picture)
    kernel = ps.read_image(f"{shared}/test/Levin09.mat::kernels{{1}}").data
    assert (kernel.shape, kernel.sum()) == ((19, 19), pytest.approx(1))
