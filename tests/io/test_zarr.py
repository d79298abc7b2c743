import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr

import pnp_sv as ps
from pnp_sv.io import limits
from tests.helpers import gaussian

STACK = np.random.default_rng(0).integers(0, 4000, (2, 3, 20, 17)).astype(np.uint16)
AXES = [
    {"name": "c", "type": "channel"},
    {"name": "z", "type": "space", "unit": "micrometer"},
    {"name": "y", "type": "space", "unit": "nanometer"},
    {"name": "x", "type": "space", "unit": "nanometer"},
]


def store(path, version="0.4"):
    """Laid out by the specification, with a second level that must be ignored."""
    datasets = [
        {"path": name, "coordinateTransformations": [{"type": "scale", "scale": [1, 2, s, s]}]}
        for name, s in [("s0", 250), ("s1", 500)]
    ]
    datasets[0]["coordinateTransformations"] += [
        {"type": "translation", "translation": [0, 0, 7, 9]}
    ]
    ome = {"multiscales": [{"axes": AXES, "datasets": datasets}]}
    ome["omero"] = {"channels": [{"label": "DAPI"}, {"label": "GFP"}]}
    attributes = ome if version == "0.4" else {"ome": ome | {"version": version}}
    group = zarr.create_group(path, zarr_format=2 if version == "0.4" else 3, attributes=attributes)
    group.create_array("s0", data=STACK, chunks=(1, 1, 8, 8))
    group.create_array("s1", data=STACK[..., ::2, ::2])


@pytest.fixture
def simulate(run):
    np.save("point.npy", np.ones((1, 1)))
    return lambda *arguments, **how: run("simulate", "--psf", "point.npy", *arguments, **how)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_pixels_and_geometry_survive_in_the_inputs_version(simulate, version, monkeypatch):
    monkeypatch.setattr(ps.io.lazy, "_VALUES_PER_BOX", 100)
    store("in/a.ome.zarr", version)
    image = ps.read_image("in/a.ome.zarr")
    assert (image.axes, image.metadata.pixel_size) == ("CZYX", (0.25, 0.25))
    assert image.metadata.channel_names == ("DAPI", "GFP")
    simulate("in", "-o", "out", "--dtype", "uint16")
    group = zarr.open_group("out/a.ome.zarr", mode="r")
    scales = (group.attrs["ome"] if version == "0.5" else group.attrs)["multiscales"][0]
    assert scales["axes"] == AXES
    scale, shift = scales["datasets"][0]["coordinateTransformations"]
    assert (scale["scale"], shift["translation"]) == ([1, 2, 250, 250], [0, 0, 7, 9])
    np.testing.assert_array_equal(group[scales["datasets"][0]["path"]], STACK)
    simulate("in/a.ome.zarr", "-o", "a.ome.tif")
    assert ps.read_image("a.ome.tif").metadata.channel_names == ("DAPI", "GFP")


def test_axes_are_what_their_type_says(tmp_path):
    kinds = {"z": "time", "frequency": "spectrum", "row": "space", "col": "space"}
    axes = [{"name": name, "type": kind} for name, kind in kinds.items()]
    axes[0]["unit"], axes[2]["unit"], axes[3]["unit"] = "minute", "millimeter", "millimeter"
    scale = [{"type": "scale", "scale": [2, 1, 3, 4]}]
    scales = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": scale}]}
    group = zarr.create_group(tmp_path / "a.zarr", attributes={"multiscales": [scales]})
    group.create_array("0", data=STACK)
    image = ps.read_image(tmp_path / "a.zarr")
    meta = image.metadata
    assert (image.axes, meta.time_step, meta.pixel_size) == ("TQYX", 120, (3000, 4000))


def test_the_pyramid_holds_means_that_stay_in_place(tmp_path):
    plane = np.random.default_rng(0).random((600, 1028), np.float32)
    ps.write_image(tmp_path / "a.zarr", ps.Image(plane, "YX", ps.io.Metadata(pixel_size=(2, 3))))
    group = zarr.open_group(tmp_path / "a.zarr")
    levels = group.attrs["multiscales"][0]["datasets"]
    assert [group[level["path"]].shape for level in levels[2:]] == [(150, 257), (75, 129)]
    np.testing.assert_allclose(group["2"], plane.reshape(150, 4, 257, 4).mean((1, 3)), atol=1e-6)
    scale, shift = levels[2]["coordinateTransformations"]
    assert (scale["scale"], shift["translation"]) == ([8, 12], [3, 4.5])


def test_a_large_store_goes_through_chunk_by_chunk_without_tmpdir(run, monkeypatch):
    y = np.random.default_rng(0).poisson(50, (2, 24, 500)).astype(np.uint16)
    ps.write_image("y.zarr", ps.Image(y, "CYX"), dtype="uint16")
    np.save("psf.npy", gaussian(5, 1))
    command = ["deblur", "y.zarr", "--psf", "psf.npy", "--solver", "wiener", "--memory", "2MB"]
    run(*command, "-o", "whole.npy")

    monkeypatch.setattr(ps.io.lazy, "IN_MEMORY_BYTES", 10)
    monkeypatch.setattr(ps.io.lazy, "_VALUES_PER_BOX", 100)
    monkeypatch.setattr("pnp_sv.io.formats.ome_zarr._CHUNK_SIDE", 64)
    monkeypatch.setattr("tempfile.TemporaryFile", None)
    sizes, read = [], zarr.Array.__getitem__
    monkeypatch.setattr(
        zarr.Array, "__getitem__", lambda *given: sizes.append((part := read(*given)).size) or part
    )
    ps.read_image("y.zarr")
    assert not sizes
    run(*command, "-o", "x.zarr")
    assert max(sizes) <= y[0].size
    np.testing.assert_array_equal(zarr.open("x.zarr/0"), np.load("whole.npy"))


def test_colour_and_bare_arrays_come_back(tmp_path):
    rgb = np.moveaxis(STACK[0], 0, -1)
    ps.write_image(tmp_path / "a.zarr", rgb)
    np.testing.assert_array_equal(
        ps.read_image(tmp_path / "a.zarr").with_axis_order("YXS").data, rgb
    )
    zarr.create_group(tmp_path / "b.zarr").create_array("raw", data=STACK)
    np.testing.assert_array_equal(ps.read_image(tmp_path / "b.zarr").data, STACK)


def test_only_a_store_is_ever_replaced_and_only_when_asked(simulate):
    store("a.zarr"), store("b.zarr")
    simulate("a.zarr", "-o", "b.zarr", refused="--overwrite")
    simulate("a.zarr", "-o", "a.zarr", "--overwrite", refused="is an input")
    ps.write_image("a.zarr/inside.tif", STACK[0, 0])
    simulate("a.zarr/inside.tif", "-o", "a.zarr", "--overwrite", refused="is an input")
    simulate("a.zarr", "-o", "b.zarr", "--overwrite")
    assert list(zarr.open_group("b.zarr")) == ["0"]
    Path("notes.zarr").mkdir()
    with pytest.raises(ValueError, match="is a folder"):
        ps.write_image("notes.zarr", STACK, overwrite=True)
    assert sorted(p.name for p in Path().iterdir()) == [
        "a.zarr",
        "b.zarr",
        "notes.zarr",
        "point.npy",
    ]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"filters": [{"id": "pickle"}]}, "pickle"),
        ({"filters": [{"id": "zlib"}, {"id": "pickle"}]}, "pickle"),
        ({"shape": [2, 3, 10**6, 10**6]}, "the limits are"),
        ({"chunks": [1, 1, 10**6, 10**6]}, "2 GiB each"),
    ],
)
def test_a_store_that_declares_harm_is_refused(tmp_path, change, cause):
    store(tmp_path / "a.zarr")
    header = tmp_path / "a.zarr/s0/.zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | change))
    with pytest.raises(ValueError, match=cause):
        ps.read_image(tmp_path / "a.zarr", large=True)


def test_only_those_who_work_in_blocks_get_planes_past_the_usual_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SIDE", 10)
    tifffile.imwrite(tmp_path / "a.tif", STACK[0, 0], tile=(16, 16))
    with pytest.raises(ValueError, match="10×10"):
        ps.read_image(tmp_path / "a.tif")
    np.testing.assert_array_equal(ps.read_image(tmp_path / "a.tif", large=True).data, STACK[0, 0])


def test_a_level_of_the_pyramid_has_the_axes_and_its_own_scale(tmp_path):
    store(tmp_path / "a.zarr")
    image = ps.read_image(f"{tmp_path}/a.zarr::s1")
    np.testing.assert_array_equal(image.data, STACK[..., ::2, ::2])
    assert (image.axes, image.voxel_size) == ("CZYX", (2, 0.5, 0.5))


def test_an_unknown_version_is_refused_by_name(tmp_path):
    store(tmp_path / "a.zarr", version="0.9")
    with pytest.raises(ValueError, match=r"version 0\.9"):
        ps.read_image(tmp_path / "a.zarr")


def test_an_early_version_has_five_axes_that_it_does_not_name(tmp_path):
    scales = [{"version": "0.2", "datasets": [{"path": "0"}]}]
    group = zarr.create_group(
        tmp_path / "a.zarr", zarr_format=2, attributes={"multiscales": scales}
    )
    group.create_array("0", data=STACK[None])
    image = ps.read_image(tmp_path / "a.zarr").with_axis("T").with_axis_order("TCZYX")
    np.testing.assert_array_equal(image.data, STACK[None])
