"""`Solver.reconstruct`, `reconstruct_blocks` and the command, on the same measurements."""

import json
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import data

import pnp_sv as ps
from pnp_sv.io import Metadata
from pnp_sv.pipeline import deblur_image
from pnp_sv.pipeline.blocks.memory import needed_bytes
from tests.helpers import blurred, gaussian, photo

PSF = gaussian(7, 1.0, 0.8)
SCENE = data.astronaut()[120:152, 100:420] / 255
COLOUR_LIGHT = ndimage.convolve(SCENE, PSF[..., None], mode="mirror")


def gray():
    return COLOUR_LIGHT[..., 1], "YX", PSF, None


def colour():
    return COLOUR_LIGHT, "YXS", PSF, None


def mosaic():
    colour_of_pixel = np.tile([[1, 0], [2, 1]], (16, 160))
    return np.choose(colour_of_pixel, COLOUR_LIGHT.transpose(2, 0, 1)), "YX", PSF, "GRBG"


def volume():
    psf = np.multiply.outer([0.05, 0.2, 0.5, 0.2, 0.05], PSF)
    places = np.random.default_rng(1).random((6, 16, 240)) > 0.995
    scene = 0.05 + 20 * ndimage.gaussian_filter(1.0 * places, 1.3)  # These are small bright cells.
    return ndimage.convolve(scene, psf, mode="mirror"), "ZYX", psf, None


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize("in_blocks", [False, True], ids=["whole", "blocks"])
@pytest.mark.parametrize("measure", [gray, colour, mosaic, volume])
def test_the_three_interfaces_give_the_same_result(run, measure, in_blocks):
    light, axes, psf, pattern = measure()
    y = np.float32(light + np.random.default_rng(0).normal(0, 0.01, light.shape))
    blur = ps.ShiftVaryingBlur(psf, y.shape[: psf.ndim])
    solver = ps.DPIR(ps.Mosaic(blur, pattern) if pattern else blur)
    colours = 3 if measure in (colour, mosaic) else 1
    needed = needed_bytes(solver.frames, blur.shape, colours)
    memory = int(0.8 * needed if in_blocks else 2 * needed)

    direct = solver.reconstruct(y)
    lazy = ps.reconstruct_blocks(solver, y, memory=memory)
    blur.save("blur.safetensors")
    ps.write_image("y.npz", ps.Image(y, axes, Metadata(mosaic=pattern)))
    options = "--psf", "blur.safetensors", "--memory", memory, "--device", "cpu"
    run("deblur", "y.npz", *options, "-o", "x.npz")
    command = ps.read_image("x.npz")

    block_count = json.loads(command.metadata.history[-1].split(" ", 3)[3])["blocks"]
    assert block_count == lazy.npartitions
    assert (block_count > 1) == in_blocks
    from_lazy = lazy.compute(scheduler="synchronous")
    assert (from_lazy.shape, from_lazy.dtype) == (direct.shape, direct.dtype)
    np.testing.assert_allclose(command.data, from_lazy, rtol=0, atol=1e-6)
    if in_blocks:
        # Cutting changes the result by much less than the noise in the measurement.
        assert rms(from_lazy - direct) < 0.002
    else:
        np.testing.assert_allclose(from_lazy, direct, rtol=0, atol=1e-6)


STRIP_BLUR = ps.ShiftVaryingBlur(PSF, (24, 200))
STRIP = blurred(photo(200), PSF)[90:114] + np.random.default_rng(0).normal(0, 0.01, (24, 200))
TWO_BLOCKS = "2.75MB"


@pytest.mark.parametrize(
    ("y_shape", "shape"),
    [
        ((2, 24, 200), (2, 1, 1)),
        ((2, 24, 200), (200,)),
        ((24, 200, 2), (2,)),
        ((24, 200, 2), (24, 1)),
        ((2, 2, 24, 200), (2, 24, 200)),
        ((2, 2, 24, 200), (2, 1, 1, 200)),
    ],
)
def test_a_lazy_background_and_weights_broadcast_as_for_reconstruct(y_shape, shape):
    rng = np.random.default_rng(0)
    y = np.broadcast_to(STRIP[..., None] if y_shape[-1] == 2 else STRIP, y_shape)
    background, weights = 0.1 * rng.random(shape), 1 + rng.random(shape)
    solver = ps.Wiener(STRIP_BLUR, noise=0.01, background=background, screen=False)
    expected = solver.reconstruct(y, weights=weights)
    whole = ps.reconstruct_blocks(solver, y, weights=da.from_array(weights))
    np.testing.assert_array_equal(whole, expected)
    cut = ps.reconstruct_blocks(solver, y, weights=weights, memory=TWO_BLOCKS)
    assert cut.npartitions > whole.npartitions
    assert rms(cut.compute() - expected) < 0.01
    with pytest.raises(ValueError, match=r"weights of shape \(7,\)"):
        ps.reconstruct_blocks(solver, y, weights=np.ones(7))


def test_a_lazy_result_is_computed_from_all_the_digits_of_its_input():
    solver = ps.Wiener(STRIP_BLUR, background=2.0**30)
    counts = 2**30 + np.round(100 * STRIP).astype(np.int32)  # Single precision has steps of 128.
    np.testing.assert_allclose(ps.reconstruct_blocks(solver, counts), solver.reconstruct(counts))
    narrow, solver = torch.tensor(STRIP).bfloat16(), ps.Wiener(STRIP_BLUR)
    np.testing.assert_allclose(ps.reconstruct_blocks(solver, narrow), solver.reconstruct(narrow))


def test_a_mosaic_may_be_stated_by_the_operator_alone():
    y = mosaic()[0][:, :40]
    solver = ps.Wiener(ps.Mosaic(ps.ShiftVaryingBlur(PSF, y.shape), "GRBG"), noise=0.01)
    result = deblur_image(ps.Image(y, "YX"), solver)
    assert result.axes == "SYX"
    np.testing.assert_allclose(result.data, solver.reconstruct(y))


def test_the_trial_solves_of_a_survey_leave_no_notes(caplog):
    y = STRIP.copy()
    y[5, 5] = np.nan
    lazy = ps.reconstruct_blocks(ps.RichardsonLucy(STRIP_BLUR), y, memory=TWO_BLOCKS)
    assert lazy.npartitions == 2
    lazy.compute(scheduler="synchronous")
    assert caplog.text.count("1 NaN") == 1


def test_either_interface_resumes_from_a_checkpoint_that_is_named_by_text(tmp_path, monkeypatch):
    solver = ps.Wiener(STRIP_BLUR)

    def restore_both():
        options = {"memory": TWO_BLOCKS, "checkpoint": str(tmp_path / "blocks")}
        lazy = ps.reconstruct_blocks(solver, STRIP, **options)
        return lazy.compute(), deblur_image(ps.Image(STRIP, "YX"), solver, **options).data

    first = restore_both()
    monkeypatch.setattr("pnp_sv.pipeline.blocks.executors.solve_task", None)
    np.testing.assert_array_equal(restore_both(), first)


def test_blocks_without_a_cluster_do_not_import_dask():
    script = """
import sys, numpy as np, pnp_sv as ps
y = np.random.default_rng(0).random((24, 200))
solver = ps.Wiener(ps.physics.ShiftVaryingBlur(np.ones((1, 1)), y.shape))
result = ps.pipeline.deblur_image(ps.Image(y, "YX"), solver, memory="1.5MB")
assert '"blocks": 1,' not in result.metadata.history[-1]
assert "dask" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
