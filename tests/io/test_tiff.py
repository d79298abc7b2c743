from pathlib import Path

import numpy as np
import ome_types
import pytest
import tifffile

import pnp_sv as ps

RNG = np.random.default_rng(0)
GRAY = RNG.integers(0, 256, (9, 11)).astype(np.uint8)
FOUR = RNG.integers(1, 256, (9, 11, 4)).astype(np.uint8)
TABLE = RNG.integers(0, 256, (3, 256)).astype(np.uint16)


def test_an_ome_tiffs_colour_table_is_display_and_travels(through):
    tifffile.imwrite("a.ome.tif", GRAY, colormap=TABLE * 257)
    np.testing.assert_array_equal(ps.read_image("a.ome.tif").data, GRAY)
    np.testing.assert_allclose(tifffile.imread(through("a.ome.tif", "b.ome.tif")), GRAY, atol=1e-3)
    with tifffile.TiffFile(through("b.ome.tif", "c.ome.tif", "--dtype", "uint8")) as file:
        np.testing.assert_array_equal(file.pages[0].colormap >> 8, TABLE)


def test_imagejs_tables_are_display_and_travel(through):
    tifffile.imwrite("a.tif", GRAY, imagej=True, photometric="miniswhite")
    tifffile.imwrite("b.tif", GRAY, imagej=True, colormap=TABLE * 257)
    for name in "ab":
        np.testing.assert_array_equal(ps.read_image(f"{name}.tif").data, GRAY)
    with tifffile.TiffFile(through("a.tif", "c.tif")) as file:
        assert file.pages[0].photometric == tifffile.PHOTOMETRIC.MINISWHITE
        np.testing.assert_allclose(file.asarray(), GRAY, atol=1e-3)
    with tifffile.TiffFile(through("b.tif", "d.tif")) as file:
        np.testing.assert_array_equal(file.pages[0].colormap >> 8, TABLE)


def test_a_hyperstack_in_another_order_keeps_each_plane_in_its_place(through):
    planes = RNG.random((2, 3, 4, 9, 11), np.float32)  # Time, channel and depth.
    text = "ImageJ=1.54\nimages=24\nchannels=3\nslices=4\nframes=2\nhyperstack=true\norder=zct\n"
    labels = tifffile.imagej_metadata_tag({"Labels": list(map(str, range(24)))}, "<")
    options = {"description": text, "metadata": None, "extratags": labels}
    tifffile.imwrite("a.tif", planes.reshape(24, 9, 11), **options)
    with tifffile.TiffFile(through("a.tif", "b.tif")) as file:
        assert file.series[0].axes == "TZCYX"
        np.testing.assert_allclose(file.asarray(), planes.swapaxes(1, 2), atol=1e-6)
        assert file.imagej_metadata["Labels"][:4] == ["0", "4", "8", "1"]


@pytest.mark.parametrize("compression", [None, "jpeg"])
def test_cmyk_is_refused_by_name(tmp_path, compression):
    tifffile.imwrite(tmp_path / "a.tif", FOUR, photometric="separated", compression=compression)
    with pytest.raises(ValueError, match="CMYK"):
        ps.read_image(tmp_path / "a.tif")


def test_a_fourth_band_that_is_not_alpha_is_restored_like_the_others(run):
    tifffile.imwrite("a.tif", FOUR, photometric="rgb", extrasamples=["unspecified"])
    np.save("right.npy", [[0, 0, 1]])
    run("simulate", "a.tif", "--psf", "right.npy", "--boundary", "circular", "-o", "b.npy")
    np.testing.assert_allclose(np.load("b.npy"), np.roll(FOUR, 1, 1), atol=1e-3)


def test_associated_alpha_is_divided_out(through):
    multiplied = FOUR / np.float32(255)
    multiplied[..., :3] *= multiplied[..., 3:]
    tifffile.imwrite("a.tif", multiplied, photometric="rgb", extrasamples=["assocalpha"])
    with tifffile.TiffFile(through("a.tif", "b.tif")) as file:
        assert file.pages[0].extrasamples == (tifffile.EXTRASAMPLE.UNASSALPHA,)
        np.testing.assert_allclose(file.asarray(), FOUR / 255, atol=1e-5)


@pytest.mark.parametrize("scale", [1, 256, 257])
def test_a_pictures_palette_may_have_eight_bits(tmp_path, scale):
    tifffile.imwrite(tmp_path / "a.tif", GRAY, colormap=TABLE * scale)
    np.testing.assert_array_equal(ps.read_image(tmp_path / "a.tif").data, TABLE.T[GRAY])


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2, 3, 9, 11), "QQYX"),
        ((2, 3, 2, 3, 9, 11), "QTZCYX"),
        ((3, 9, 11), "CYX"),
        ((2, 3, 9, 11), "CSYX"),
    ],
)
def test_ome_tiff_holds_any_axes(through, shape, axes):
    data = RNG.random(shape, np.float32)
    np.save("a.npy", data)
    result = ps.read_image(through("a.npy", "b.ome.tif", "--axes", axes))
    np.testing.assert_allclose(result.with_axis_order(axes).data, data, atol=1e-6)
    pixels = ome_types.from_xml(tifffile.tiffcomment("b.ome.tif")).images[0].pixels
    assert pixels.size_t * pixels.size_z * pixels.size_c * 99 == data.size
    np.testing.assert_array_equal(tifffile.imread("b.ome.tif").ravel(), result.data.ravel())


def test_an_ome_tiff_can_be_given_other_axes(through):
    data = RNG.random((3, 9, 11), np.float32)
    tifffile.imwrite(
        "a.ome.tif",
        data,
        metadata={"axes": "ZYX", "Channel": {"Name": ["one"]}},
        photometric="minisblack",
    )
    with tifffile.TiffFile(through("a.ome.tif", "b.ome.tif", "--axes", "CYX")) as file:
        assert file.series[0].axes == "CYX"
        np.testing.assert_allclose(file.asarray(), data, atol=1e-6)


def write_set(planes):
    members = "".join(
        f'<TiffData FirstT="{t}" IFD="0" PlaneCount="1"><UUID FileName="t{t}.ome.tif">urn:uuid:{t}'
        "</UUID></TiffData>"
        for t in range(len(planes))
    )
    Path("set").mkdir(exist_ok=True)
    for t, plane in enumerate(planes):
        xml = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{t}"><Image ID="Image:0"><Pixels ID="Pixels:0" Type="uint8" '
            f'SizeX="11" SizeY="9" SizeZ="1" SizeC="1" SizeT="{len(planes)}" '
            'DimensionOrder="XYCZT">'
            f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{members}</Pixels></Image></OME>'
        )
        tifffile.imwrite(f"set/t{t}.ome.tif", plane, description=xml, metadata=None, ome=False)


def test_a_set_over_several_files_is_one_input(run, through):
    planes = np.moveaxis(FOUR, -1, 0)
    write_set(planes)
    (result,) = Path(through("set", "out")).glob("*.tif")
    np.testing.assert_allclose(tifffile.imread(result), planes, atol=1e-3)
    command = ["simulate", "--psf", "point.npy"]
    run(*command, "set/t0.ome.tif", "-o", "set/t2.ome.tif", "--overwrite", refused="is an input")
    assert "1 skipped" in run(*command, "set", "-o", "out").output
    write_set([*planes[:3], GRAY])
    run(*command, "set", "-o", "out", refused="not from these inputs")


@pytest.mark.parametrize(("fields", "step"), [({}, 1), ({"spacing": -0.4}, 0.4)])
def test_imagejs_spacing_is_one_unit_if_it_is_left_out(tmp_path, caplog, fields, step):
    metadata = {"axes": "ZYX", "unit": "um"} | fields
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GRAY] * 5), imagej=True, metadata=metadata)
    assert ps.read_image(tmp_path / "a.tif").metadata.z_step == step
    assert ("no spacing" in caplog.text) == (not fields)


def test_our_own_stack_without_a_step_does_not_gain_one(tmp_path):
    image = ps.Image(np.stack([GRAY] * 5), "ZYX", ps.io.Metadata(pixel_size=(0.1, 0.1)))
    ps.write_image(tmp_path / "a.tif", image)
    assert ps.read_image(tmp_path / "a.tif").metadata.z_step is None


def ome_image(number, planes, before="", size=0.1):
    return (
        f'<Image ID="Image:{number}" Name="well {number}">{before}<Pixels ID="Pixels:{number}" '
        f'Type="uint8" SizeX="11" SizeY="9" SizeZ="1" SizeC="1" SizeT="1" PhysicalSizeX="{size}" '
        f'PhysicalSizeY="{size}" DimensionOrder="XYCZT"><Channel ID="Channel:{number}:0" '
        f'SamplesPerPixel="1"/>{planes}</Pixels></Image>'
    )


def read_ome(path, elements):
    xml = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">{elements}</OME>'
    ome_types.validate_xml(xml)
    tifffile.imwrite(path, GRAY, description=xml, metadata=None, ome=False)
    return ps.read_image(path).metadata


@pytest.mark.parametrize(
    ("immersion", "medium", "index"),
    [("WaterDipping", "", 1.333), ("Oil", "", 1.518), ("Multi", 'Medium="Glycerol"', 1.46)],
)
def test_omes_words_for_the_immersion_give_its_index(tmp_path, immersion, medium, index):
    lens = f'<Objective ID="Objective:0" LensNA="0.8" Immersion="{immersion}"/>'
    used = f'<ObjectiveSettings ID="Objective:0" {medium}/>'
    elements = f'<Instrument ID="Instrument:0">{lens}</Instrument>'
    stated = read_ome(tmp_path / "a.ome.tif", elements + ome_image(0, "<TiffData/>", used))
    assert (stated.na, stated.immersion) == (0.8, index)


def test_the_only_image_with_planes_has_its_own_description(tmp_path):
    elements = ome_image(0, "<MetadataOnly/>") + ome_image(1, "<TiffData/>", size=0.25)
    stated = read_ome(tmp_path / "a.ome.tif", elements)
    assert (stated.pixel_size, stated.native["ome"]["Name"]) == ((0.25, 0.25), "well 1")
