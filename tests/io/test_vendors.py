"""Instruments' files: small ones that are made here, and public ones beside their own readers."""

import sys
import tracemalloc
from pathlib import Path

import liffile
import nd2
import numpy as np
import pytest
import rawpy
import tifffile
import xisf
from astropy.io import fits
from pylibCZIrw import czi

import pnp_sv as ps
from tests.helpers import gaussian
from tests.io.vendors import write_czi, write_dng, write_lif

STACK = np.random.default_rng(0).integers(1, 4096, (3, 2, 24, 30)).astype(np.uint16)


def test_czi_scenes_are_chosen_and_colour_is_red_first(tmp_path):
    write_czi(tmp_path / "a.czi", [STACK, STACK[..., :20] // 2])
    with pytest.raises(ValueError, match="'::'"):
        ps.read_image(tmp_path / "a.czi")
    image = ps.read_image(f"{tmp_path}/a.czi::1")
    np.testing.assert_array_equal(image.data, STACK[..., :20] // 2, strict=True)
    meta = image.metadata
    assert (image.axes, meta.pixel_size, meta.z_step) == ("ZCYX", (0.2, 0.1), 0.3)
    bgr = np.moveaxis(STACK[:, 0], 0, -1).copy()
    write_czi(tmp_path / "b.czi", [bgr[None, None]])
    np.testing.assert_array_equal(ps.read_image(tmp_path / "b.czi").data, bgr[..., ::-1])


def test_lif_scenes_go_into_files_of_their_own_with_their_optics(run, through):
    write_lif("a.lif", one=STACK, two=STACK[:2] // 2)
    assert run("info", "a.lif").output.count("a.lif::") == 2
    run("simulate", "a.lif::one", "a.lif::1", "--psf", "point.npy", "-o", "out")
    np.testing.assert_allclose(tifffile.imread("out/a-1.ome.tif"), STACK[:2] // 2, atol=0.01)
    meta = ps.read_image("out/a-one.ome.tif").metadata
    assert (meta.pixel_size, meta.z_step, meta.na) == ((0.2, 0.1), 0.3, 1.4)
    assert (meta.excitations, meta.emissions, meta.pinholes) == (
        (0.561, 0.488),
        (0.65, 0.52),
        (200, 100),
    )
    run("simulate", "a.lif::one", "--psf", "point.npy", "-o", "b.lif", refused="write .ome.tif")
    Path("a.lif").write_bytes(Path("a.lif").read_bytes()[:-9])
    run("info", "a.lif::two", refused="truncated")


@pytest.mark.parametrize("pattern", ["RGGB", "GBRG"])
def test_a_raw_file_gives_the_sensors_counts_as_it_lay(tmp_path, pattern):
    write_dng(tmp_path / "a.dng", STACK[0, 0], pattern, orientation=6)
    image = ps.read_image(tmp_path / "a.dng")
    np.testing.assert_array_equal(image.data, STACK[0, 0])
    meta = image.metadata
    assert (meta.mosaic, meta.black, meta.white) == (pattern, 64, 4095)
    assert ps.io.exif.exif_tags(meta.exif)[274] == 6


def test_xisf_becomes_fits_with_its_keywords(through):
    cards = {"OBJECT": "'M 31'", "EXPTIME": "30.", "XPIXSZ": "3.76", "YPIXSZ": "3.76", "NAXIS": "9"}
    keywords = {name: [{"value": value, "comment": "a remark"}] for name, value in cards.items()}
    rgb = np.moveaxis(STACK[:, 0], 0, -1)
    xisf.XISF.write("a.xisf", rgb, image_metadata={"FITSKeywords": keywords}, codec="lz4hc")
    assert ps.read_image("a.xisf").metadata.pixel_size == (3.76, 3.76)
    data, header = fits.getdata(through("a.xisf", "out") + "/a.fits", header=True)
    np.testing.assert_allclose(data, STACK[:, 0], atol=0.01)
    assert (header["OBJECT"], header["EXPTIME"]) == ("M 31", 30)


@pytest.mark.parametrize("name", ["a.czi", "a.lif", "a.xisf"])
def test_a_large_file_is_not_loaded_to_be_opened(tmp_path, name):
    stack = np.tile(STACK, (2, 1, 50, 50))
    assert stack.nbytes > ps.io.lazy.IN_MEMORY_BYTES
    if name == "a.czi":
        write_czi(tmp_path / name, [stack])
    elif name == "a.lif":
        write_lif(tmp_path / name, one=stack)
    else:
        xisf.XISF.write(str(tmp_path / name), (stack := stack.reshape(-1, 1500))[..., None])
    ps.io.formats.format_of(Path(name)).load()
    tracemalloc.start()
    image = ps.read_image(tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < stack.nbytes / 20
    np.testing.assert_array_equal(image.data[1:, ..., 70:99], stack[1:, ..., 70:99])


@pytest.mark.parametrize("suffix", ["nd2", "czi", "lif", "dng", "xisf"])
def test_a_missing_reader_or_a_damaged_file_gives_one_line(run, monkeypatch, suffix):
    Path(f"a.{suffix}").write_bytes(bytes(range(256)) * 9)
    run("info", f"a.{suffix}", refused=f"cannot read a.{suffix}")
    monkeypatch.delitem(
        sys.modules, "pnp_sv.io.formats." + ps.io.formats.FORMATS[f".{suffix}"].module
    )
    for reader in "nd2", "pylibCZIrw", "liffile", "rawpy", "xisf":
        monkeypatch.setitem(sys.modules, reader, None)
    run("info", f"a.{suffix}", refused='pip install "pnp-sv[')


def test_nd2_positions_are_chosen_and_frames_read_when_asked_for(shared, monkeypatch):
    """No public sample has positions, so this one's depths are declared to be those."""
    path = shared / "formats/example-zstack.nd2"
    expected, asked, read = nd2.imread(path), [], nd2.ND2File.read_frame
    monkeypatch.setattr(ps.io.lazy, "IN_MEMORY_BYTES", 10)
    monkeypatch.setattr(nd2.ND2File, "read_frame", lambda file, i: asked.append(i) or read(file, i))
    np.testing.assert_array_equal(ps.read_image(path).data[4], expected[4])
    assert asked == [4]
    monkeypatch.setitem(nd2.AXIS._MAP, "ZStackLoop", "P")
    np.testing.assert_array_equal(ps.read_image(f"{path}::7").data, expected[7])


@pytest.mark.parametrize("name", ["example-zstack.nd2", "CD_s_1_t_3_c_2_z_5.czi"])
def test_a_cameras_stack_says_that_it_is_wide_field(shared, name):
    assert set(ps.read_image(shared / "formats" / name).metadata.modes) == {"wide-field"}


def by_its_own_reader(path, scene):
    if path.suffix == ".nd2":
        with nd2.ND2File(path) as file:
            return np.array(file.asarray()), "".join(file.sizes)
    if path.suffix == ".lif":
        with liffile.LifFile(path) as file:
            return file.images[scene].asarray(), "".join(file.images[scene].dims)
    if path.suffix == ".czi":
        with czi.open_czi(str(path)) as file:
            planes = [
                file.read(plane=dict(zip("TZC", at, strict=True))) for at in np.ndindex(3, 5, 2)
            ]
        return np.reshape(planes, (3, 5, 2, 170, 240)), "TZCYX"
    if path.suffix == ".dng":
        with rawpy.imread(str(path)) as file:
            return file.raw_image_visible.copy(), "YX"
    return xisf.XISF.read(str(path))[..., 0] if path.suffix == ".xisf" else fits.getdata(path), "YX"


@pytest.mark.parametrize(
    ("name", "stated"),
    [
        ("formats/example-zstack.nd2", {"na": 0.75, "z_step": 6, "emissions": (0.512,)}),
        ("formats/example-multichannel.nd2", {"immersion": 1, "z_step": None}),
        ("formats/CD_s_1_t_3_c_2_z_5.czi", {"na": 1.2, "immersion": 1.33, "time_step": 60.075}),
        (
            "formats/xz-example.lif::xz",
            {"na": 1.3, "immersion": 1.46, "excitations": (0.488, 0.552)},
        ),
        ("formats/xz-example.lif::xzt", {"time_step": 0.53, "pinholes": (82.795, 82.795)}),
        ("formats/xz-example.lif::xzy", {"pixel_size": (0.22906, 0.14028), "z_step": 0.14028}),
        ("formats/colorchart.dng", {"mosaic": "RGGB", "black": 2056}),
        ("formats/xisf-image-gray-256x256-16bits-zlib_sh.xisf", {}),
        ("real/bayer/Light_1069.fits", {"mosaic": "RGGB", "sky_scale": (1.5169, 1.5169)}),
        ("real/allsky/005.fits.bz2", {}),
    ],
)
def test_public_samples_are_read_as_their_own_readers_do(shared, run, name, stated):
    values, axes = by_its_own_reader(*ps.io.files.split_path(shared / name))
    image = ps.read_image(shared / name)
    assert (image.axes, image.data.dtype) == (axes, values.dtype)
    np.testing.assert_array_equal(image.data, values)
    for field, value in stated.items():
        actual = getattr(image.metadata, field)
        assert actual == value or actual == pytest.approx(value, rel=1e-4)
    sizes = ", ".join(f"{axis} {n}" for axis, n in zip(axes, values.shape, strict=True))
    assert sizes in run("info", shared / name).output
    if image.metadata.mosaic:
        return
    np.save("psf.npy", gaussian(3, 0.05))
    run("simulate", shared / name, "--psf", "psf.npy", "-o", "out")
    after = ps.read_image(*ps.io.find_images(["out"]))
    np.testing.assert_allclose(
        *(i.with_axis("Y").with_axis_order("TZCYX").data for i in (after, image)), atol=0.1
    )
    for field in stated:
        assert getattr(after.metadata, field) == getattr(image.metadata, field)
