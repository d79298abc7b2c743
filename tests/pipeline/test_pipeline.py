import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.io import Metadata
from pnp_sv.pipeline import BlurSettings, OperatorSource, deblur_image
from tests.helpers import apply, gaussian, lens_blur, photo

PSFS = np.stack([gaussian(13, rows, cols) for rows in (0.8, 1.4) for cols in (0.7, 1, 1.3)]).astype(
    np.float32
)
FRAME = ps.Image(np.zeros((21, 31)), "YX")


def test_every_way_to_give_a_psf_field_gives_the_same_operator(tmp_path):
    expected = ps.ShiftVaryingBlur(PSFS.reshape(2, 3, 13, 13), (21, 31))
    expected.save(tmp_path / "saved.safetensors")
    np.save(tmp_path / "grid.npy", PSFS.reshape(2, 3, 13, 13))
    tifffile.imwrite(tmp_path / "stack.tif", 50 * PSFS, imagej=True)
    order = [4, 0, 5, 2, 1, 3]
    np.save(tmp_path / "shuffled.npy", PSFS[order])
    np.savetxt(tmp_path / "xy.txt", expected.positions[order, ::-1])
    for source in (
        OperatorSource(BlurSettings(psf=tmp_path / "saved.safetensors")),
        OperatorSource(BlurSettings(psf=tmp_path / "grid.npy")),
        OperatorSource(BlurSettings(psf=tmp_path / "stack.tif", grid=(2, 3))),
        OperatorSource(BlurSettings(psf=tmp_path / "shuffled.npy", positions=tmp_path / "xy.txt")),
    ):
        np.testing.assert_allclose(
            source.operator(FRAME).psf_grid((4, 4)), expected.psf_grid((4, 4)), atol=1e-7
        )
    with pytest.raises(ValueError, match=r"6 PSFs.*--grid"):
        OperatorSource(BlurSettings(psf=tmp_path / "stack.tif")).operator(FRAME)


def test_four_psfs_that_were_labelled_as_colour_are_a_grid(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PSFS[:4], photometric="rgb", planarconfig="separate")
    np.testing.assert_allclose(
        OperatorSource(BlurSettings(psf=tmp_path / "a.tif")).operator(FRAME).psf_at(20, 30),
        PSFS[3],
        atol=1e-7,
    )


def test_a_psf_of_another_pixel_size_is_resampled_with_a_message(tmp_path, caplog):
    ps.write_image(
        tmp_path / "psf.tif", ps.Image(gaussian(41, 4), "YX", Metadata(pixel_size=(0.05, 0.05)))
    )
    image = ps.Image(FRAME.data, "YX", Metadata(pixel_size=(0.1, 0.1)))
    psf = OperatorSource(BlurSettings(psf=tmp_path / "psf.tif")).operator(image).psf_at(0, 0)
    np.testing.assert_allclose(psf, gaussian(21, 2), atol=1e-3)
    assert "from pixels of 0.05 µm to the image's 0.1" in caplog.text


def test_a_saved_operator_serves_crops_and_binned_frames_and_refuses_the_rest(tmp_path):
    whole, path = lens_blur(64), tmp_path / "a.safetensors"
    whole.save(path)
    crop = OperatorSource(BlurSettings(psf=path, offset=(10, 5))).operator(FRAME)
    np.testing.assert_allclose(crop.psf_at(3, 4), whole.psf_at(13, 9))
    both = OperatorSource(BlurSettings(psf=path, offset=(10, 2), binning=2)).operator(FRAME)
    np.testing.assert_allclose(both.psf_at(3, 4), whole.binned(2).psf_at(8, 5))
    with pytest.raises(ValueError, match=r"21×31.*64×64"):
        OperatorSource(BlurSettings(psf=path)).operator(FRAME)


@pytest.mark.parametrize(("axes", "seen"), [("SYX", {3}), ("CYX", {1}), ("ZYX", {1})])
def test_only_rgb_meets_the_colour_denoiser(axes, seen):
    channels = set()
    solver = ps.DPIR(lens_blur(16), lambda x, sigma: channels.add(x.shape[1]) or x, iterations=1)
    deblur_image(ps.Image(np.stack([photo(16) ** k for k in (1, 2, 3)]), axes), solver)
    assert channels == seen


def test_a_series_shares_its_camera_and_each_frame_keeps_its_own_scale():
    physics, scene = lens_blur(64), photo(64)
    rng, heights = np.random.default_rng(0), [3000, 300, 30]
    frames = np.stack([rng.poisson(apply(physics, h * scene)) + 100.0 for h in heights])
    seen = []

    class Watching(ps.DPIR):
        def iterate(self, problem):
            camera = self.frames[0].assumptions.camera
            seen.append((camera, float(problem.start.max() - problem.start.min())))
            return super().iterate(problem)

    series = deblur_image(ps.Image(frames, "TYX"), Watching(physics)).data
    cameras, ranges = zip(*seen, strict=True)
    assert len(set(cameras)) == 1
    assert cameras[0].noise.gain == pytest.approx(1, rel=0.15)
    assert min(ranges) > 0.8
    for x, y, height in zip(series, frames, heights, strict=True):
        alone = ps.DPIR(physics).reconstruct(y)
        truth = 100 + height * scene
        assert psnr(x, truth) > psnr(alone, truth) - 0.3


def test_richardson_lucy_stops_together_in_a_series_so_that_it_does_not_flicker():
    physics = lens_blur(64)
    still = apply(physics, photo(64)) + np.random.default_rng(0).normal(0, 0.01, (64, 64))
    flash = np.zeros((64, 64))
    flash[4:10, 4:10] = 3
    frames, solver = np.stack([still, still + apply(physics, flash)]), ps.RichardsonLucy(physics)
    shared, apart = (deblur_image(ps.Image(frames, axes), solver).data for axes in ("TYX", "QYX"))
    flicker = [np.diff(result[:, 36:, 36:], axis=0).std() for result in (shared, apart)]
    assert flicker[0] < 0.3 * flicker[1]


def test_transparent_pixels_carry_no_weight():
    solver, alpha = ps.Wiener(lens_blur(32)), np.ones((32, 32))
    alpha[8:14, 10:20] = 0
    y = np.where(alpha, photo(32), np.random.default_rng(0).random((32, 32)))
    result = deblur_image(ps.Image(np.dstack([y, alpha]), "YXS"), solver).data
    np.testing.assert_allclose(result[..., 0], solver.reconstruct(photo(32), weights=alpha))
    np.testing.assert_array_equal(result[..., 1], alpha)


def test_a_plane_beyond_the_machines_memory_is_refused(monkeypatch):
    monkeypatch.setattr("os.sysconf", lambda name: 100, raising=False)
    with pytest.raises(ValueError, match="16×16 plane needs"):
        deblur_image(ps.Image(photo(16), "YX"), ps.Wiener(lens_blur(16)))


@pytest.fixture
def folder(run):
    """Three blurred images, and their PSF."""
    np.save("psf.npy", gaussian(9, 1))
    for name in "abc":
        ps.write_image(
            f"in/{name}.tif", apply(ps.ShiftVaryingBlur(gaussian(9, 1), (24, 24)), photo(24))
        )
    return ["deblur", "in", "--psf", "psf.npy", "--solver", "wiener", "-o", "out"]


def test_one_bad_file_does_not_stop_a_batch_and_a_second_run_skips_the_rest(run, folder):
    good = Path("in/b.tif").read_bytes()
    Path("in/b.tif").write_bytes(good[:100])
    run(*folder, "--preview", refused="b.tif")
    assert {p.name for p in Path("out").glob("[!.]*")} == {
        "a.tif",
        "c.tif",
        "a.tif.preview.png",
        "c.tif.preview.png",
    }
    Path("in/b.tif").write_bytes(good)
    Path("out/a.tif").write_text("mine")
    assert "1 written, 1 skipped" in run(*folder, refused="a.tif exists").output
    assert Path("out/a.tif").read_text() == "mine"
    assert "3 written" in run(*folder, "--overwrite").output
    record = json.loads(ps.read_image("out/a.tif").metadata.history[-1].split(" ", 3)[3])
    assert (record["solver"], record["psf"], record["channels"][0]["strength"]) == (
        "Wiener",
        "psf.npy",
        1,
    )


def test_inputs_and_existing_outputs_are_safe(run, folder):
    options = folder[2:6]
    run("deblur", "in/a.tif", *options, "-o", "in/b.tif", refused="--overwrite")
    run(
        "deblur", "in/a.tif", *options, "-o", "in/../in/a.tif", "--overwrite", refused="is an input"
    )
    run("deblur", "in/a.tif", *options, "-o", "psf.npy", "--overwrite", refused="is an input")
    run("deblur", "in", *options, "-o", "in", "--overwrite", refused="is an input")
    run("deblur", "in", *options, "-o", "one.tif", refused="name a folder")
    ps.write_image("in/a.png", photo(24))
    run(*folder, "--format", "npy", refused="would both be written")
    assert not Path("out").exists()


KILLED_WHILE_WRITING = """
import os, signal, tifffile
from pnp_sv.cli import main
write = tifffile.imwrite
def die_in_the_second(path, *args, **kwargs):
    place = write(path, *args, **kwargs)
    if "b.tif" in path.name:
        os.truncate(path, 50)
        os.kill(os.getpid(), signal.SIGKILL)
    return place
tifffile.imwrite = die_in_the_second
main()
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_run_leaves_no_partial_output_and_is_finished_by_the_next(run, folder):
    assert (
        subprocess.run(
            [sys.executable, "-c", KILLED_WHILE_WRITING, *folder], check=False
        ).returncode
        == -9
    )
    assert [p.name for p in Path("out").glob("*.tif")] == ["a.tif"]
    assert "2 written, 1 skipped" in run(*folder).output
    assert sorted(p.name for p in Path("out").iterdir()) == [".pnp-sv", "a.tif", "b.tif", "c.tif"]
