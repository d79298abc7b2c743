"""The one record of metadata, through each format and into each format's own fields."""

import io
import logging
from itertools import product
from pathlib import Path

import imagecodecs
import numpy as np
import ome_types
import PIL.Image
import pytest
import tifffile
import zarr
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from PIL import ImageCms

import pnp_sv as ps
from pnp_sv.io import Metadata
from pnp_sv.io.metadata import FIELDS, make_stamps

NAMES = ["a.tif", "a.ome.tif", "a.zarr", "a.fits", "a.npz", "a.mat", "a.png"]
NAMES += ["a.npy", "a.jpg", "a.webp", "a.bmp"]
GRAY = np.random.default_rng(0).integers(0, 256, (6, 7)).astype(np.uint8)


def profile(gamma):
    primaries = [0.64, 0.33, 0.3, 0.6, 0.15, 0.06]
    return imagecodecs.cms_profile(
        "rgb", whitepoint=(0.3127, 0.329), primaries=primaries, gamma=gamma
    )


def exif(**texts):
    tags = PIL.Image.Exif()
    tags.update({274: 6} | {PIL.ExifTags.Base[name]: text.encode() for name, text in texts.items()})
    return tags.tobytes()


@st.composite
def images(draw, plane):
    stack = "" if plane else draw(st.sampled_from(["", "C", "Z", "TC", "CZ", "ZTC", "QC", "QQ"]))
    counts = [draw(st.integers(2, 3)) for _ in stack]
    channels = dict(zip(stack, counts, strict=True)).get("C", 1)
    size = st.integers(5, 9000).map(lambda n: n / 1000)
    sizes, text = st.tuples(size, size), st.text("aé<&\"' µ細😀\\", min_size=1, max_size=90)
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    fields = {
        **dict.fromkeys(["pixel_size", "sky_scale"], sizes),
        **dict.fromkeys(["z_step", "time_step", "na", "immersion", "magnification", "black"], size),
        "dpi": st.just((254.0, 127.0)),
        "stamps": st.just(make_stamps(time=rng.random((*counts, 1, 1)), x=-3.5, z=0)),
        "channel_names": st.tuples(*[text] * channels),
        **dict.fromkeys(
            ["excitations", "emissions", "pinholes", "airy_units"],
            st.tuples(size, *[st.none() | size] * (channels - 1)),
        ),
        "mosaic": st.sampled_from(["RGGB", "GBRG", "GGRGGBGGBGGRBRGRBGGGBGGRGGRGGBRBGBRG"]),
        "modes": st.tuples(
            *[st.sampled_from(["confocal", "Airyscan", "transmitted light"])] * channels
        ),
        "z_direction": st.sampled_from(["inward", "outward"]),
        "row_order": st.sampled_from(["top-down", "bottom-up"]),
        "white": st.just(200.0),
        "white_balance": st.tuples(size, size, size),
        "colours": st.tuples(*[st.sampled_from(["FF0000", "00FF80", "123456"])] * channels),
        "tables": st.just(tuple(rng.bytes(768) for _ in range(channels))),
        "inverted": st.booleans(),
        "exif": st.just(exif(Artist="Zoë")),
    }
    encodings = [{}, {"srgb": True}, {"curve": (0.0, 0.1, 0.5, 1.0)}, {"icc_profile": profile(1)}]
    assert {*fields, *(name for one in encodings for name in one), "history"} == set(FIELDS)
    chosen = draw(st.fixed_dictionaries({}, optional=fields)) | draw(st.sampled_from(encodings))
    data = rng.integers(100, 104, (*counts, draw(st.integers(5, 6)), 7)).astype(np.uint8)
    return ps.Image(data, stack + "YX", Metadata(**chosen))


@pytest.mark.parametrize(("first", "second"), list(product(NAMES, repeat=2)))
@settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture],
    max_examples=6,
    phases=[Phase.generate],
)
@given(data=st.data())
def test_everything_passes_through_every_pair_of_formats_or_is_named_as_lost(
    tmp_path, caplog, first, second, data
):
    kinds = [ps.io.formats.format_of(Path(name)) for name in (first, second)]
    before = after = data.draw(images(plane=any(kind.is_picture for kind in kinds)))
    if before.metadata.exif and "a.bmp" in (first, second):
        return  # BMP takes its orientation by turning the pixels.
    caplog.clear()
    for folder, name in enumerate([first, second]):
        with caplog.at_level(logging.WARNING):
            ps.write_image(tmp_path / str(folder) / name, after, overwrite=True)
        after = ps.read_image(tmp_path / str(folder) / name)

    # A picture takes the full scale of another type.
    rescaled = "to make white 1" in caplog.text or "to fit its integers" in caplog.text
    scale = float(np.mean(after.stack) / np.mean(before.stack)) if rescaled else 1
    if "the axes" in caplog.text:
        assert "a.npy" in (first, second)
        values = np.sort(after.data, None) / scale, np.sort(before.data, None)
        np.testing.assert_allclose(*values, rtol=1e-5 * rescaled)
        return
    before, after = before.with_axis_order("QTZCYXS"), after.with_axis_order("QTZCYXS")
    assert after.axes == before.axes or "a.webp" in (first, second)  # It has no gray.
    lossy = "a.jpg" in (first, second)
    if rescaled:
        assert before.metadata.srgb or before.metadata.curve or {first, second} & {*NAMES[-3:-1]}
    np.testing.assert_allclose(
        after.stack[..., :1, :, :] / scale, before.stack, atol=3 * lossy + 0.6 * rescaled
    )
    for name, value in before.metadata.known_fields().items():
        kept = getattr(after.metadata, name)
        if not all(name in kind.keeps for kind in kinds):
            assert FIELDS[name].label in caplog.text or name in ("dpi", "white")
        elif name in ("white", "black") and rescaled:
            assert kept == pytest.approx(scale * value, rel=0.03)
        elif name == "stamps":
            np.testing.assert_allclose(kept.tolist(), value.tolist())
        elif name == "dpi":
            assert kept == pytest.approx(value, rel=0.01) or before.metadata.pixel_size
        else:
            assert kept == value or kept == pytest.approx(value, rel=1e-6), name
    invented = after.metadata.known_fields().keys() - before.metadata.known_fields().keys()
    assert invented <= {"white", "dpi", "icc_profile"}


FULL = Metadata(
    pixel_size=(0.1, 0.2),
    z_step=0.3,
    time_step=4.0,
    channel_names=("DAPI", "α"),
    colours=("0000FF", "FF8000"),
    emissions=(0.461, 0.6),
    pinholes=(50.0, None),
    na=1.4,
    immersion=1.518,
    stamps=make_stamps(time=np.arange(12).reshape(2, 3, 2, 1, 1)),
)
HYPERSTACK = ps.Image(np.random.default_rng(0).random((2, 3, 2, 6, 7)), "CZTYX", FULL)


def test_other_programs_find_the_record_in_each_formats_own_fields(tmp_path):
    for name in "a.ome.tif", "a.tif", "a.zarr":
        ps.write_image(tmp_path / name, HYPERSTACK)
    ome = ome_types.from_xml(tifffile.tiffcomment(tmp_path / "a.ome.tif"))
    pixels, (lens,) = ome.images[0].pixels, ome.instruments[0].objectives
    assert (pixels.physical_size_y, pixels.physical_size_z, pixels.time_increment) == (0.1, 0.3, 4)
    assert (lens.lens_na, ome.images[0].objective_settings.refractive_index) == (1.4, 1.518)
    assert [(c.name, c.emission_wavelength, c.pinhole_size) for c in pixels.channels] == [
        ("DAPI", 461, 50),
        ("α", 600, None),
    ]
    assert pixels.channels[1].color.as_rgb_tuple()[:3] == (255, 128, 0)
    assert all(p.delta_t == 6 * p.the_c + 2 * p.the_z + p.the_t for p in pixels.planes)
    assert len(pixels.planes) == 12

    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        fields = file.imagej_metadata
        assert (fields["spacing"], fields["finterval"], file.pages[0].resolution) == (
            0.3,
            4,
            (5, 10),
        )
        assert fields["LUTs"][1][:, -1].tolist() == [255, 128, 0]
    scales = zarr.open_group(tmp_path / "a.zarr").attrs["multiscales"][0]
    assert [axis.get("unit") for axis in scales["axes"]] == ["second", None, *["micrometer"] * 3]
    assert scales["datasets"][0]["coordinateTransformations"][0]["scale"] == [4, 1, 0.3, 0.1, 0.2]


def test_units_are_converted(through):
    channel = {"EmissionWavelength": [0.52, 0.6], "EmissionWavelengthUnit": ["µm"] * 2}
    fields = {"axes": "TCYX", "TimeIncrement": 250, "TimeIncrementUnit": "ms", "Channel": channel}
    tifffile.imwrite("a.ome.tif", np.ones((2, 2, 6, 7), "u2"), metadata=fields)
    pixels = (
        ome_types.from_xml(tifffile.tiffcomment(through("a.ome.tif", "b.ome.tif"))).images[0].pixels
    )
    assert (pixels.channels[0].emission_wavelength, pixels.time_increment) == (520, 0.25)
    assert pixels.channels[0].emission_wavelength_unit.value == "nm"


@pytest.mark.parametrize("unit", ["µm".encode(), b"\xb5m", b"\\u00B5m", b"micron"])
def test_imagejs_micrometre_in_any_spelling(through, unit):
    fields = b"images=2\nslices=2\nspacing=300\nzunit=nm\nfinterval=2\ntunit=min\nunit=" + unit
    with tifffile.TiffWriter("a.tif") as file:
        options = {"description": b"ImageJ=1.54\n" + fields, "resolution": (4, 4), "metadata": None}
        file.write(np.stack([GRAY, GRAY]), **options)
    for name in "a.tif", through("a.tif", "b.tif"):
        meta = ps.read_image(name).metadata
        assert (meta.pixel_size, meta.z_step, meta.time_step) == ((0.25, 0.25), 0.3, 120)
    assert "zunit=nm" in tifffile.tiffcomment("b.tif")


@pytest.mark.parametrize(
    ("source", "target"), [("webp", "jpg"), ("jpg", "tif"), ("tif", "jpg"), ("tif", "tif")]
)
def test_exif_keeps_its_text_from_format_to_format(through, source, target):
    artist = "Zoë 山田".encode()
    if source == "tif":
        tifffile.imwrite("a.tif", GRAY, extratags=[(315, "s", 0, artist, True)])
    else:
        PIL.Image.fromarray(GRAY).save(f"a.{source}", exif=exif(Artist=artist.decode()))
    with PIL.Image.open(through(f"a.{source}", f"b.{target}", "--dtype", "uint8")) as result:
        assert result.getexif()[315].encode("latin-1") == artist


def test_a_profiles_curves_decide_and_not_its_name(run):
    linear = profile(1).replace(
        "RGB built-in".encode("utf-16-be"), "sRGB elle-V4".encode("utf-16-be")
    )
    assert "sRGB" in ImageCms.getProfileDescription(io.BytesIO(linear))
    gamma = PIL.PngImagePlugin.PngInfo()
    gamma.add(b"gAMA", (50000).to_bytes(4))
    stripes = PIL.Image.fromarray(np.tile(np.array([[[0], [255]]], np.uint8), (4, 4, 3)))
    np.save("pair.npy", np.ones((1, 2)))
    for declared, power in (
        ({"icc_profile": linear}, 1),
        ({"icc_profile": profile(1.8)}, 1.8),
        ({"pnginfo": gamma}, 2),
    ):
        stripes.save("in.png", **declared)
        run("simulate", "in.png", "--psf", "pair.npy", "-o", "out.tif", "--overwrite")
        shown = tifffile.imread("out.tif") * (1 if power == 1 else 255)  # Linear values keep units.
        np.testing.assert_allclose(shown, 255 * 0.5 ** (1 / power), atol=0.1)


def test_a_description_of_channels_that_are_not_there_is_dropped():
    meta = ps.Image(HYPERSTACK.data[0, 0, 0], "YX", FULL).metadata
    assert (meta.channel_names, meta.stamps, meta.na) == (None, None, 1.4)
