"""Blocks against the same frame in one piece."""

import json
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import torch
import zarr
from dask.callbacks import Callback

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.io.lazy import shape_of
from pnp_sv.pipeline import deblur_image
from pnp_sv.pipeline.blocks import survey
from pnp_sv.pipeline.blocks.block import Block
from pnp_sv.pipeline.blocks.cut import cut_frame
from pnp_sv.pipeline.blocks.memory import in_bytes
from tests.helpers import apply, gaussian, lens_blur, observe, photo
from tests.physics.test_operators import make
from tests.pipeline.test_crops import ring, smooth_layers

PHYSICS = lens_blur(235)
SHARP, Y = observe(PHYSICS, photo(251), noise=0.01)
MILD = ps.ShiftVaryingBlur(np.array([[gaussian(5, 0.8), gaussian(5, 1.1)]]), (21, 300))
STRIP = observe(MILD, photo(304)[60:85], noise=0.01)[1]
# These budgets, in bytes, cut Y into four blocks and STRIP into three.
FOUR_BLOCKS, THREE_BLOCKS = 21_700_000, 2_580_000


@pytest.mark.parametrize("frame", [(64, 700), (333, 1001), (8192, 8192), (129, 127)])
@pytest.mark.parametrize("memory", ["27MB", "100MB", "1.5GiB"])
@pytest.mark.parametrize("boundary", ["open", "circular"])
def test_blocks_fit_their_budget_and_their_weights_add_up_to_one(frame, memory, boundary):
    solver = ps.Wiener(ps.ShiftVaryingBlur(gaussian(21, 2), frame, boundary=boundary))
    total = np.zeros(frame, np.float32)
    for block in cut_frame(solver, frame, 1, memory):
        total[block.kept] += block.fade_weights((slice(None),) * len(block.kept))
        assert 400 * np.prod(shape_of(block.solved)) < in_bytes(memory)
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
    whole, lazy = solver.reconstruct(y), ps.reconstruct_blocks(solver, y, memory=FOUR_BLOCKS)
    assert lazy.numblocks == (2, 2)
    difference = lazy.compute() - whole
    assert psnr(whole + difference, SHARP) == pytest.approx(psnr(whole, SHARP), abs=0.05)
    # The data steps' own error lies along the scene's edges, and would hide a seam or feign one.
    solver = ps.DPIR(physics, accuracy=0.01)
    blocks = ps.reconstruct_blocks(solver, y, memory=FOUR_BLOCKS).compute()
    difference = blocks - solver.reconstruct(y)
    for axis, (cut, _) in enumerate(lazy.chunks):
        steps = np.square(np.diff(difference, axis=axis)).mean(1 - axis) ** 0.5
        assert steps[cut - 2 : cut + 18].max() < 2 * np.median(steps) + 1e-4


@pytest.mark.parametrize("kind", [ps.RichardsonLucy, ps.FISTA, ps.Wiener])
def test_other_solvers_in_blocks_equal_one_piece(kind):
    blocks = ps.reconstruct_blocks(kind(MILD), STRIP, memory=THREE_BLOCKS).compute()
    assert psnr(blocks, kind(MILD).reconstruct(STRIP)) > 46  # Wiener itself is accurate to 40.


def test_windows_of_a_large_frame_find_its_noise_and_its_one_bright_place(monkeypatch):
    monkeypatch.setattr(survey, "_IMAGE_WINDOW_SIDE", 64)
    monkeypatch.setattr(survey, "_SMALL_IMAGE_PIXELS", 0)
    scene = 200 * photo(251)
    scene[86:92, 86:92] = 1500
    y = np.random.default_rng(0).poisson(observe(PHYSICS, scene)[1]).astype(float)
    y[200, 30], solver = 1e5, ps.Wiener(PHYSICS)
    history = deblur_image(ps.Image(y, "YX"), solver, memory=FOUR_BLOCKS).metadata.history[-1]
    record = json.loads(history.split(" ", 3)[3])
    assert record["blocks"] == 4
    assert record["channels"][0]["noise"]["gain"] == pytest.approx(1, rel=0.3)
    expected = solver.solve(y).settings["data_range"][1]
    assert record["channels"][0]["data_range"][1] == pytest.approx(expected, rel=0.15)


def test_vignetting_and_an_offset_leave_no_step_between_blocks():
    psfs = np.array([[gaussian(5, 1), 0.5 * gaussian(5, 1)]])
    physics = ps.ShiftVaryingBlur(psfs, (21, 300), normalize=False)
    solver, y = ps.Wiener(physics), observe(physics, photo(304)[60:85], noise=0.005)[1] + 3
    blocks = ps.reconstruct_blocks(solver, y, memory=THREE_BLOCKS).compute()
    assert psnr(blocks, solver.reconstruct(y)) > 45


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
    return ps.HQSplitting(MILD, counting, iterations=1, skip="misfit")


def test_numpy_zarr_and_dask_arrays_give_one_lazy_result(counted, tmp_path):
    counts, read = np.round(1000 * np.stack([STRIP, STRIP[::-1]], -1)).astype(np.int16), []
    stored = zarr.create_array(tmp_path / "y", data=counts, chunks=(8, 32, 1))
    chunked = da.from_array(counts, (9, 40, 2)).map_blocks(
        lambda b: read.append(1) or b, meta=counts
    )
    lazy = [
        ps.reconstruct_blocks(counted, y, memory=THREE_BLOCKS) for y in (counts, stored, chunked)
    ]
    assert (TALLY.calls, read) == (0, [])
    results = [array.compute() for array in lazy]
    assert TALLY.calls == 3 * 2 * 3
    assert (results[0].shape, results[0].dtype) == (counts.shape, np.float32)
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])
    streamed = deblur_image(ps.Image(counts, "YXC"), counted, memory=THREE_BLOCKS).data
    np.testing.assert_allclose(streamed, results[0], atol=1e-3)


def arrays_in(value):
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from arrays_in(item)
    elif is_dataclass(value):
        yield from arrays_in(list(vars(value).values()))


@pytest.mark.parametrize("store", [da.from_array, zarr.array])
def test_a_lazy_result_holds_only_a_small_part_of_the_frame_at_once(store, monkeypatch):
    monkeypatch.setattr(survey, "_IMAGE_WINDOW_SIDE", 32)
    monkeypatch.setattr(survey, "_SMALL_IMAGE_PIXELS", 0)
    y = np.random.default_rng(0).random((32, 6000))
    solver = ps.Wiener(ps.ShiftVaryingBlur(gaussian(5, 1), y.shape), screen=False)
    lazy = ps.reconstruct_blocks(solver, store(y, chunks=(32, 100)), memory="3MB")
    held = []

    def count_bytes(key, result, graph, state, worker):
        results = [value for name, value in state["cache"].items() if name in state["finished"]]
        held.append(sum(array.nbytes for array in arrays_in(results)))

    with Callback(posttask=count_bytes):
        lazy.sum().compute(scheduler="synchronous")
    assert 0 < max(held) < y.nbytes / 3


@pytest.mark.parametrize("shape", [(21, 300), (3, 21, 300), (21, 300, 3), (2, 1, 21, 300)])
def test_a_frame_that_fits_is_reconstruct_itself(counted, shape):
    y = np.random.default_rng(0).random(shape)
    np.testing.assert_array_equal(ps.reconstruct_blocks(counted, y), counted.reconstruct(y))


def test_a_block_without_data_stays_blank_and_harms_no_other():
    y, solver = STRIP.copy(), ps.Wiener(MILD)
    y[:, :160] = np.nan
    restored = ps.reconstruct_blocks(solver, y, memory=THREE_BLOCKS).compute()
    assert np.isnan(restored[:, :48]).all()
    assert psnr(restored[:, 160:], solver.reconstruct(y)[:, 160:]) > 40


def test_finished_blocks_are_not_computed_again(counted, tmp_path):
    def restore(solver, y):
        lazy = ps.reconstruct_blocks(solver, y, memory=THREE_BLOCKS, checkpoint=tmp_path)
        return lazy.compute(scheduler="synchronous")

    TALLY.fails_at = 3
    with pytest.raises(KeyboardInterrupt):
        restore(counted, STRIP)
    resumed = restore(ps.HQSplitting(MILD, counting, iterations=1, skip="misfit"), STRIP)
    assert TALLY.calls == 4
    np.testing.assert_array_equal(
        resumed, ps.reconstruct_blocks(counted, STRIP, memory=THREE_BLOCKS)
    )
    assert not np.allclose(restore(counted, 2 * STRIP), resumed)
    assert not np.allclose(restore(ps.HQSplitting(MILD, counting, rhos=[9]), STRIP), resumed)


def test_the_command_resumes_from_its_blocks_and_then_tidies_up(run, counted, monkeypatch):
    monkeypatch.setitem(ps.denoisers.registry.TRAINING_FREE, "counted", counting)
    MILD.save("scope.safetensors"), ps.write_image("y.tif", STRIP)
    command = ["deblur", "y.tif", "--psf", "scope.safetensors", "--denoiser", "counted"]
    command += ["--iterations", 1, "--skip", "misfit", "--memory", "2.58MB", "-o", "x.ome.zarr"]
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


class Uncut(ps.ShiftVaryingBlur):
    croppable = False


def test_an_operator_that_cannot_be_cut_is_solved_whole(caplog):
    physics = Uncut(gaussian(5, 1), (21, 300))
    assert len(cut_frame(ps.Wiener(physics), physics.shape, 1, "0.2MB")) == 1
    assert "cannot be cut" in caplog.text


def test_a_circular_frame_in_blocks_is_restored_as_well_at_its_edges():
    psfs = np.array([[gaussian(9, 1), gaussian(9, 1.4, 0.8)]])
    physics = ps.ShiftVaryingBlur(psfs, (96, 400), boundary="circular")
    # A scene that does repeat. A step between opposite edges would be a border to the prior in one
    # piece, and an edge in a block.
    sharp = np.roll(photo(400)[100:196], (40, 150), (0, 1))
    y = apply(physics, sharp) + np.random.default_rng(0).normal(0, 0.003, sharp.shape)
    solver, settings = ps.DPIR(physics), {"memory": "13MB", "weights": np.ones(y.shape)}
    lazy = ps.reconstruct_blocks(solver, y, **settings)
    assert lazy.numblocks[1] > 1
    blocks, whole = lazy.compute(), solver.reconstruct(y)
    for part in (..., np.pad(np.zeros((88, 392), bool), 4, constant_values=True)):
        assert psnr(blocks[part], sharp[part]) > psnr(whole[part], sharp[part]) - 0.05
    streamed = deblur_image(ps.Image(y, "YX"), solver, **settings).data
    np.testing.assert_allclose(streamed, blocks, atol=1e-5)


def test_the_channels_of_a_circular_frame_keep_their_psfs_in_blocks():
    psfs = np.array([[[gaussian(5, width) for width in (0.6, 0.8, 1)]]])
    physics = ps.ShiftVaryingBlur(psfs, (21, 400), boundary="circular")
    y = physics.A(torch.tensor(photo(400)[:63].reshape(1, 3, 21, 400)))[0].numpy()
    solver = ps.Wiener(physics, noise=0.01, colour=False)
    block = Block((21, 400), np.s_[-32:53, -32:64], np.s_[0:21, 0:32])
    part = solver.through(block.operator(physics)[0]).reconstruct(block.gather(lambda b: y[:, *b]))
    assert psnr(block.trim(part), solver.reconstruct(y)[..., :32]) > 40


@pytest.mark.parametrize(("build", "memory"), [(ring, "48MB"), (smooth_layers, "6MB")])
@pytest.mark.parametrize("boundary", ["open", "zero"])
def test_ring_and_learned_operators_in_blocks_equal_one_piece(build, memory, boundary):
    physics, sharp = make(build, (40, 400), boundary=boundary), photo(400)[100:140]
    y = apply(physics, sharp) + np.random.default_rng(0).normal(0, 0.01, sharp.shape)
    solver = ps.DPIR(physics)
    lazy = ps.reconstruct_blocks(solver, y, memory=memory)
    assert lazy.numblocks[1] > 1
    assert psnr(lazy.compute(), sharp) == pytest.approx(
        psnr(solver.reconstruct(y), sharp), abs=0.05
    )


@pytest.mark.parametrize(
    ("boundary", "kind"),
    [("open", ps.DPIR), ("zero", ps.DPIR), ("circular", partial(ps.Wiener, rho=0.1))],
)
def test_a_mosaic_in_blocks_equals_one_piece(boundary, kind):
    """The circular case uses Wiener, whose prior wraps round the frame as a denoiser does not."""
    blur = ps.ShiftVaryingBlur(gaussian(5, 0.8), (40, 400), boundary=boundary)
    scene = torch.tensor(photo(400)[160:200] * np.reshape([1, 0.6, 0.3], (3, 1, 1)))
    camera = ps.Mosaic(blur, "GRBG")
    y, solver = camera.A(scene[None])[0, 0].numpy(), kind(camera, noise=0.01)
    assert len(cut_frame(solver, y.shape, 3, "17.5MB")) > 1
    lazy = ps.reconstruct_blocks(solver, y, memory="17.5MB").compute()
    np.testing.assert_allclose(lazy, solver.reconstruct(y), atol=0.01)
    image = ps.Image(y, "YX", ps.io.Metadata(mosaic="GRBG"))
    streamed = deblur_image(image, solver.through(blur), memory="17.5MB")
    np.testing.assert_allclose(streamed.data, lazy, atol=1e-6)


def test_a_users_own_operator_is_solved_anew_when_it_has_changed(tmp_path):
    class Dimmed(ps.ShiftVaryingBlur):
        def observe(self, scene):
            return self.share * super().observe(scene)

        def backproject(self, frame):
            return self.share * super().backproject(frame)

    physics, frames = Dimmed(gaussian(5, 0.8), (24, 24)), ps.Image(np.stack([photo(24)] * 2), "QYX")
    for physics.share in 1, 0.5:
        kept = deblur_image(frames, ps.Wiener(physics), checkpoint=tmp_path).data
        np.testing.assert_array_equal(kept, deblur_image(frames, ps.Wiener(physics)).data)
        assert kept.mean() == pytest.approx(photo(24).mean() / physics.share, rel=0.01)
