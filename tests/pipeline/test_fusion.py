"""Several images of one scene, from `Image` to `Image`."""

import json

import numpy as np
import pytest
from scipy import ndimage, signal

import pnp_sv as ps
from pnp_sv.io import Metadata
from pnp_sv.pipeline import deblur_image
from tests.helpers import gaussian, photo

PSFS, SHIFT = (gaussian(15, 0.9, 2.3), gaussian(15, 2.3, 0.9)), (9.4, -13.7)


def frames(shape, seed=0):
    """The sharp frame, and two measurements of it."""
    scene, rng = photo(max(shape) + 48), np.random.default_rng(seed)
    box = tuple(slice(24, 24 + n) for n in shape)
    scenes = zip((scene, ndimage.shift(scene, SHIFT)), PSFS, strict=True)
    ys = [
        signal.fftconvolve(x, psf, "same")[box] + rng.normal(0, 0.005, shape) for x, psf in scenes
    ]
    return scene[box], ys[0], 4 * ys[1]


def solver(shape):
    return ps.Wiener([ps.ShiftVaryingBlur(psf, shape) for psf in PSFS])


def record(image):
    return json.loads(image.metadata.history[-1].split(" ", 3)[3])


def test_a_stack_is_fused_plane_by_plane_with_the_metadata_of_the_first(caplog):
    _, *ys = frames((64, 64))
    empty = np.random.default_rng(1).normal(0, 0.005, (2, 64, 64))
    images = [
        ps.Image(np.array([y, blank]), "CYX", Metadata(channel_names=names))
        for y, blank, names in zip(ys, empty, [("a", "b"), ("c", "d")], strict=True)
    ]
    result = deblur_image(images, solver((64, 64)))
    assert (result.axes, result.metadata.channel_names) == ("CYX", ("a", "b"))
    np.testing.assert_allclose(result.data[0], solver((64, 64)).reconstruct(ys), atol=1e-6)
    first, second = record(result)["channels"]
    np.testing.assert_allclose(first["shifts"][1], SHIFT, atol=0.05)
    assert first["gains"][1] == pytest.approx(4, rel=0.01)
    assert "shifts" not in second
    assert caplog.text.count("too faint") == 1


def test_blocks_are_as_good_as_the_whole_and_resume(tmp_path, monkeypatch):
    shape = 96, 288
    sharp, *ys = frames(shape)
    ys[1][:, :130] = np.nan  # The second frame has nothing for the first block.
    images = [ps.Image(y, "YX") for y in ys]
    settings = {"memory": "17MB", "checkpoint": tmp_path / "blocks"}
    settings["checkpoint"].mkdir()
    whole, cut = (deblur_image(images, solver(shape), **options) for options in ({}, settings))
    assert record(cut)["blocks"] > 2
    errors = [np.mean((result.data - sharp) ** 2) for result in (cut, whole)]
    assert errors[0] < 1.05 * errors[1]
    monkeypatch.setattr("pnp_sv.pipeline.blocks.executors.solve_task", None)
    np.testing.assert_array_equal(deblur_image(images, solver(shape), **settings).data, cut.data)


def test_images_that_do_not_belong_together_are_refused():
    _, first, second = frames((64, 64))
    ours = ps.Image(first, "YX", Metadata(pixel_size=(1, 1), row_order="top-down"))
    for others, cause in [
        ([], "1 images for 2 operators"),
        ([ps.Image(np.array([second] * 2), "TYX")], "same planes"),
        ([ps.Image(second, "YX", Metadata(pixel_size=(2, 2)))], "resample"),
        ([ps.Image(second, "YX", Metadata(row_order="bottom-up"))], "both ways"),
        ([ps.Image(second, "YX", Metadata(mosaic="RGGB"))], "mosaic"),
        ([ps.Image(second[::-1], "YX")], "does not show the scene"),
        ([ps.Image(np.nan * second, "YX")], "no usable pixels"),
    ]:
        with pytest.raises(ValueError, match=cause):
            deblur_image([ours, *others], solver((64, 64)))


def test_a_block_that_the_first_frame_lacks_is_restored_from_the_others():
    shape = 96, 288
    sharp, *ys = frames(shape)
    ys[0][:, 140:] = np.nan
    images = [ps.Image(ys[0], "YX"), ps.Image(ys[1] + 0.3, "YX")]
    whole, cut = (deblur_image(images, solver(shape), memory=size) for size in (None, "17MB"))
    assert record(cut)["blocks"] > 2
    errors = [np.mean((result.data - sharp)[:80, 220:] ** 2) for result in (cut, whole)]
    assert errors[0] < 1.05 * errors[1]
