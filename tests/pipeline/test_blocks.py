"""Blocks against the same frame in one piece."""

import json
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import torch
import zarr

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.pipeline import deblur_image, survey
from pnp_sv.pipeline.blocks import cut_frame, in_bytes, shape_of
from tests.helpers import apply, gaussian, lens_blur, observe, photo

PHYSICS = lens_blur(235)
SHARP, Y = observe(PHYSICS, photo(251), noise=0.01)
FOUR = 13_000_000
MILD = ps.ShiftVaryingBlur(np.array([[gaussian(5, 0.8), gaussian(5, 1.1)]]), (21, 300))
STRIP, THREE = observe(MILD, photo(304)[60:85], noise=0.01)[1], 1_550_000


@pytest.mark.parametrize("frame", [(64, 700), (333, 1001), (8192, 8192), (129, 127)])
@pytest.mark.parametrize("memory", ["20MB", "100MB", "1.5GiB"])
def test_blocks_fit_their_budget_and_their_weights_add_up_to_one(frame, memory):
    solver = ps.Wiener(ps.ShiftVaryingBlur(gaussian(21, 2), frame))
    total = np.zeros(frame, np.float32)
    for block in cut_frame(solver, frame, 1, memory):
        total[block.kept] += block.fade()
        assert 300 * np.prod(shape_of(block.solved)) < in_bytes(memory)
    assert total.min() == total.max() == 1


def test_sizes_are_read_as_people_write_them():
    sizes = [in_bytes(size) for size in ("2GB", " 2 GiB", "2g", ".5MB", 10**6, "1000000")]
    assert sizes == [2e9, 2**31, 2**31, 5e5, 1e6, 1e6]
    for size in ("4", "1,5GB", "-1GB", "much"):
        with pytest.raises(ValueError, match="with its unit"):
            in_bytes(size)


@pytest.mark.parametrize("boundary", ["open", "zero"])
def test_blocks_equal_one_piece_and_show_no_grid(boundary):
    physics = lens_blur(235, boundary=boundary)
    y = Y if boundary == "open" else apply(physics, SHARP) + Y - observe(PHYSICS, photo(251))[1]
    solver = ps.DPIR(physics)
    whole, lazy = solver.reconstruct(y), ps.reconstruct_blocks(solver, y, memory=FOUR)
    assert lazy.numblocks == (2, 2)
    difference = lazy.compute() - whole
    assert psnr(whole + difference, SHARP) == pytest.approx(psnr(whole, SHARP), abs=0.05)
    for axis, (cut, _) in enumerate(lazy.chunks):
        steps = np.square(np.diff(difference, axis=axis)).mean(1 - axis) ** 0.5
        assert steps[cut - 2 : cut + 18].max() < 2 * np.median(steps) + 1e-4


@pytest.mark.parametrize("kind", [ps.RichardsonLucy, ps.FISTA, ps.Wiener])
def test_other_solvers_in_blocks_equal_one_piece(kind):
    blocks = ps.reconstruct_blocks(kind(MILD), STRIP, memory=THREE).compute()
    assert psnr(blocks, kind(MILD).reconstruct(STRIP)) > 46  # Wiener itself is accurate to 40.


def test_windows_of_a_large_frame_find_its_noise_and_its_one_bright_place(monkeypatch):
    monkeypatch.setattr(survey, "_SIDE", 64), monkeypatch.setattr(survey, "_SMALL", 0)
    scene = 200 * photo(251)
    scene[86:92, 86:92] = 1500
    y = np.random.default_rng(0).poisson(observe(PHYSICS, scene)[1]).astype(float)
    y[200, 30], solver = 1e5, ps.Wiener(PHYSICS)
    history = deblur_image(ps.Image(y, "YX"), solver, memory=FOUR).metadata.history[-1]
    record = json.loads(history.split(" ", 3)[3])
    assert record["blocks"] == 4
    assert record["channels"][0]["noise"]["gain"] == pytest.approx(1, rel=0.3)
    expected = solver.solve(y).settings["data_range"][1]
    assert record["channels"][0]["data_range"][1] == pytest.approx(expected, rel=0.15)


def test_vignetting_and_an_offset_leave_no_step_between_blocks():
    psfs = np.array([[gaussian(5, 1), 0.5 * gaussian(5, 1)]])
    physics = ps.ShiftVaryingBlur(psfs, (21, 300), normalize=False)
    solver, y = ps.Wiener(physics), observe(physics, photo(304)[60:85], noise=0.005)[1] + 3
    blocks = ps.reconstruct_blocks(solver, y, memory=THREE).compute()
    assert psnr(blocks, solver.reconstruct(y)) > 45


@pytest.mark.parametrize("mode", ["scattering", "gathering"])
@pytest.mark.parametrize("covers_scene", [False, True])
def test_a_cropped_product_convolution_is_that_part_of_the_whole(mode, covers_scene):
    rng = np.random.default_rng(0)
    maps = rng.random((2, 24, 23) if covers_scene and mode == "scattering" else (2, 20, 20))
    physics = ps.ProductConvolution(rng.random((2, 5, 4)), maps, (20, 20), mode=mode)
    scene = torch.from_numpy(rng.random((1, 1, 24, 23)))
    part = physics.cropped((1, 9), (8, 11)).observe(scene[..., 1:13, 9:])
    torch.testing.assert_close(part, physics.observe(scene)[..., 1:9, 9:])


class Tally:
    """Counts calls and can fail at one. Neither is a part of the work's identity."""

    def __identity__(self):
        return None


TALLY = Tally()


def counting(x, sigma):
    TALLY.calls += 1
    if TALLY.calls == TALLY.fails_at:
        raise KeyboardInterrupt
    return x


@pytest.fixture
def counted():
    TALLY.calls, TALLY.fails_at = 0, None
    return ps.HQSplitting(MILD, counting, iterations=1)


def test_numpy_zarr_and_dask_arrays_give_one_lazy_result(counted, tmp_path):
    counts, read = np.round(1000 * np.stack([STRIP, STRIP[::-1]], -1)).astype(np.int16), []
    stored = zarr.create_array(tmp_path / "y", data=counts, chunks=(8, 32, 1))
    chunked = da.from_array(counts, (9, 40, 2)).map_blocks(
        lambda b: read.append(1) or b, meta=counts
    )
    lazy = [ps.reconstruct_blocks(counted, y, memory=THREE) for y in (counts, stored, chunked)]
    assert (TALLY.calls, read) == (0, [])
    results = [array.compute() for array in lazy]
    assert TALLY.calls == 3 * 2 * 3
    assert (results[0].shape, results[0].dtype) == (counts.shape, np.float32)
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])
    streamed = deblur_image(ps.Image(counts, "YXC"), counted, memory=THREE).data
    np.testing.assert_allclose(streamed, results[0], atol=1e-3)


@pytest.mark.parametrize("shape", [(21, 300), (3, 21, 300), (21, 300, 3), (2, 1, 21, 300)])
def test_a_frame_that_fits_is_reconstruct_itself(counted, shape):
    y = np.random.default_rng(0).random(shape)
    np.testing.assert_array_equal(ps.reconstruct_blocks(counted, y), counted.reconstruct(y))


def test_a_block_without_data_stays_blank_and_harms_no_other():
    y, solver = STRIP.copy(), ps.Wiener(MILD)
    y[:, :160] = np.nan
    restored = ps.reconstruct_blocks(solver, y, memory=THREE).compute()
    assert np.isnan(restored[:, :48]).all()
    assert psnr(restored[:, 160:], solver.reconstruct(y)[:, 160:]) > 40


def test_finished_blocks_are_not_computed_again(counted, tmp_path):
    def restore(solver, y):
        lazy = ps.reconstruct_blocks(solver, y, memory=THREE, checkpoint=tmp_path)
        return lazy.compute(scheduler="synchronous")

    TALLY.fails_at = 3
    with pytest.raises(KeyboardInterrupt):
        restore(counted, STRIP)
    resumed = restore(ps.HQSplitting(MILD, counting, iterations=1), STRIP)
    assert TALLY.calls == 4
    np.testing.assert_array_equal(resumed, ps.reconstruct_blocks(counted, STRIP, memory=THREE))
    assert not np.allclose(restore(counted, 2 * STRIP), resumed)
    assert not np.allclose(restore(ps.HQSplitting(MILD, counting, rhos=[9]), STRIP), resumed)


def test_the_command_resumes_from_its_blocks_and_then_tidies_up(run, counted, monkeypatch):
    monkeypatch.setitem(ps.denoisers.registry.TRAINING_FREE, "counted", counting)
    MILD.save("scope.safetensors"), ps.write_image("y.tif", STRIP)
    command = ["deblur", "y.tif", "--psf", "scope.safetensors", "--denoiser", "counted"]
    command += ["--iterations", 1, "--memory", "1.55MB", "-o", "x.ome.zarr"]
    TALLY.fails_at = 3
    assert run(*command, refused=...).exit_code != 0
    assert not Path("x.ome.zarr").exists()
    run(*command)
    assert TALLY.calls == 4
    assert {path.name for path in Path().iterdir()} == {"scope.safetensors", "y.tif", "x.ome.zarr"}
    run(*command[:-1], "again.tif")
    np.testing.assert_allclose(
        *(ps.read_image(n).data for n in ("x.ome.zarr", "again.tif")), atol=1e-6
    )


def test_an_operator_that_cannot_be_cut_is_solved_whole(caplog):
    physics = ps.ShiftVaryingNeuralOperator.untrained((21, 300), psf_size=5, rank=1)
    assert len(cut_frame(ps.Wiener(physics), physics.shape, 1, "0.2MB")) == 1
    assert "cannot be cut" in caplog.text
