"""The guard on outputs, and what counts as done."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pnp_sv as ps
from pnp_sv.pipeline.batch import ImageBatch
from pnp_sv.pipeline.job import ImageJob
from pnp_sv.pipeline.settings import BlurSettings, OutputSettings
from tests.helpers import blurred, gaussian, photo, star_field

SIMULATE = "simulate", "--psf", "psf.npy"
DEBLUR = "deblur", "--psf", "psf.npy", "--solver", "wiener"


@pytest.fixture(autouse=True)
def inputs(run):
    np.save("psf.npy", gaussian(7, 1))
    ps.write_image("night1/001.tif", photo(24))
    ps.write_image("night2/001.tif", photo(24).T)


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    "output",
    [
        "new/../night1/001.tif",
        "soft.tif",
        "hard.tif",
        "linked/001.tif",
        "deep/../night1/001.tif",
        "linked",
    ],
)
def test_an_input_is_safe_under_any_spelling_or_link(run, output):
    Path("soft.tif").symlink_to("night1/001.tif")
    Path("hard.tif").hardlink_to("night1/001.tif")
    Path("linked").symlink_to("night1")
    Path("deep").symlink_to("night2")
    before = everything()
    run(*SIMULATE, "night1/001.tif", "-o", output, "--overwrite", refused="is an input")
    assert everything() == before


@pytest.mark.parametrize(
    "command",
    [
        "train denoiser night1 --steps 1 -o night1/001.tif",
        "train denoiser night1 --steps 1 -o w.safetensors --checkpoint night1/001.tif",
        "train denoiser --steps 1 --start scope.safetensors -o scope.safetensors",
        "train shivanet --psf scope.safetensors --steps 1 -o scope.safetensors",
        "calibrate scope.report.png -o scope.safetensors",
        "show scope.report.png -o scope.report.png",
        "deblur scope.report.png --psf psf.npy --mask night1/001.tif -o night1/001.tif",
        "deblur a.zarr --psf psf.npy -o a.zarr/0/x.tif",
    ],
)
def test_every_command_has_the_guard(run, command):
    ps.ShiftVaryingBlur(gaussian(7, 1), (24, 24)).save("scope.safetensors")
    ps.write_image("scope.report.png", photo(24))
    ps.write_image("a.zarr", photo(24))
    before = everything()
    run(*command.split(), "--overwrite", refused="is an input")
    assert everything() == before


def test_a_link_in_a_circle_gives_one_line(run):
    Path("loop.tif").symlink_to("loop.tif")
    run(*SIMULATE, "loop.tif", "-o", "out", refused="circle")
    run(*SIMULATE, "night1/001.tif", "-o", "loop.tif", refused="exists")
    run(*SIMULATE, "night1", "-o", "loop.tif/out", refused="not a folder")
    run("simulate", "night1", "--psf", "loop.tif", "-o", "out", refused="circle")
    run("bench", "solvers", "--quick", "--images", "loop.tif", refused="circle")


HOLDER = """
import sys
from pnp_sv.base.atomic import atomic
with atomic("x.zarr") as partial:
    partial.mkdir()
    print(flush=True)
    sys.stdin.read()
"""


def test_a_second_writer_is_refused_until_the_first_has_gone(run):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as first:
        first.stdout.readline()
        run(*DEBLUR, "night1/001.tif", "-o", "x.zarr", "--overwrite", refused="another run")
        with pytest.raises(ValueError, match="another run"):
            ps.write_image("x.zarr", photo(24))
        assert len(list(Path().glob(".*.partial"))) == 1
        first.kill()
    run(*DEBLUR, "night1/001.tif", "-o", "x.zarr")
    assert not list(Path().glob(".*"))


def test_savers_of_one_file_take_turns():
    physics = ps.ShiftVaryingBlur(gaussian(7, 1), (24, 24))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(physics.save, ["new/a.safetensors"] * 12))
    assert ps.load_physics("new/a.safetensors").shape == (24, 24)
    assert len(list(Path("new").iterdir())) == 1


def test_a_file_that_appears_during_the_work_is_not_replaced(run, monkeypatch):
    def prior(x, sigma):
        Path("x.tif").write_text("theirs")
        return x

    monkeypatch.setitem(ps.denoisers.registry.TRAINING_FREE, "meddling", prior)
    run(*DEBLUR[:3], "--denoiser", "meddling", "night1/001.tif", "-o", "x.tif", refused="exists")
    assert Path("x.tif").read_text() == "theirs"


def test_only_the_same_job_counts_as_done(run):
    run(*DEBLUR, "night1", "-o", "out")
    result = Path("out/001.tif").read_bytes()
    shutil.copytree("night1", "copy"), shutil.copytree("out", "moved")
    assert "1 skipped" in run(*DEBLUR, "copy", "-o", "moved", "--device", "cpu").output
    other = "not from these inputs and settings"
    run(*DEBLUR, "night2", "-o", "out", refused=other)
    run(*DEBLUR, "night1", "-o", "out", "--strength", 2, refused=other)
    np.save("psf.npy", gaussian(7, 0.9))
    run(*DEBLUR, "night1", "-o", "out", refused=other)
    assert Path("out/001.tif").read_bytes() == result
    assert "1 written" in run(*DEBLUR, "night1", "-o", "out", "--overwrite").output
    assert "1 skipped" in run(*DEBLUR, "night1", "-o", "out").output


@pytest.mark.parametrize(
    "option",
    ["--dtype uint16", "--uncertainty", "--pixel-size 2", "--boundary zero", "--mask mask.npy"],
)
def test_a_setting_from_any_part_of_the_job_makes_it_another(run, option):
    np.save("mask.npy", np.ones((24, 24)))
    run(*DEBLUR, "night1", "-o", "out")
    assert "1 skipped" in run(*DEBLUR, "night1", "-o", "out", "--memory", "1GB").output
    run(*DEBLUR, "night1", "-o", "out", *option.split(), refused="not from these inputs")


def test_a_batch_that_stopped_between_preview_and_result_goes_on(run, monkeypatch):
    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("pnp_sv.pipeline.runners.image_files.write_image", interrupted)
        assert run(*DEBLUR, "night1", "-o", "out", "--preview", refused=...).exit_code
    assert not list(Path("out").glob("0*"))
    assert "1 written" in run(*DEBLUR, "night1", "-o", "out", "--preview").output
    assert "1 skipped" in run(*DEBLUR, "night1", "-o", "out", "--preview").output


def test_bench_replaces_only_its_own_reports(run):
    Path("suite.toml").write_text("true = 'seidel'\nmethods = 'wiener'", encoding="utf-8")
    command = "bench", "suite.toml", "--quick", "-o", "out"
    run(*command), run(*command)
    Path("out/results.csv").write_text("theirs")
    run(*command, refused="results.csv exists")
    assert Path("out/results.csv").read_text() == "theirs"


def test_each_file_of_a_simulation_has_its_own_noise_whatever_else_is_there(run):
    shutil.copy("night1/001.tif", "night1/002.tif")
    run(*SIMULATE, "night1", "--noise", 100, "-o", "out")
    run(*SIMULATE, "night1/002.tif", "--noise", 100, "-o", "alone")
    first, second = (ps.read_image(f"out/00{i}.tif").data.ravel() for i in (1, 2))
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.15
    np.testing.assert_array_equal(ps.read_image("alone/002.tif").data.ravel(), second)


def test_the_work_of_planning_grows_as_the_number_of_files(monkeypatch):
    calls = []
    blur = BlurSettings(psf=Path("psf.npy"))
    equal, stat = Path.__eq__, os.stat
    monkeypatch.setattr(Path, "__eq__", lambda a, b: calls.append(1) or equal(a, b))
    monkeypatch.setattr(os, "stat", lambda *a, **k: calls.append(1) or stat(*a, **k))

    def work(count):
        files = [Path(f"{i}.npy") for i in range(count)]
        for file in files:
            file.touch()
        calls.clear()
        output = OutputSettings(path=Path("out"))
        ImageBatch(ImageJob(images=tuple(files), output=output, blurs=(blur,)))
        return len(calls)

    assert work(800) < 4.2 * work(200)


def test_a_full_disk_is_named(run, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    ps.write_image("y.fits", photo(24))
    before = everything()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        run(*SIMULATE, "y.fits", "-o", "out/x.tif", refused=f"{tmp_path / 'out'}: No space left")
    monkeypatch.setattr(ps.io.lazy, "IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "night2"))
    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    run(*SIMULATE, "y.fits", "-o", "x.tif", refused="night2, which TMPDIR chooses: No space")
    assert everything() == before


KILLED = """
import os, sys
from pnp_sv.cli import main
replace, left = os.replace, int(sys.argv.pop())
def dying(source, target):
    global left
    if os.path.basename(target)[0] != "." and os.getcwd() in str(target) and (left := left - 1) < 0:
        os._exit(9)
    replace(source, target)
os.replace = dying
main()
"""
WITH_SIDE_FILES = *DEBLUR, "night1/001.tif", "-o", "out/x.tif", "--preview", "--uncertainty"
WITH_SIDE_FILES += "--save-psf", "out/scope.safetensors"


@pytest.mark.parametrize("published", [0, 3])
def test_the_same_command_goes_on_after_a_kill_between_its_files(run, published):
    killed = subprocess.run([sys.executable, "-c", KILLED, *WITH_SIDE_FILES, str(published)])
    assert killed.returncode == 9
    assert len(list(Path("out").glob("[!.]*"))) == published
    run(*WITH_SIDE_FILES)
    names = "scope.safetensors", "x.tif", "x.tif.preview.png", "x.tif.uncertainty.tif"
    assert sorted(path.name for path in Path("out").iterdir()) == list(names)
    run(*WITH_SIDE_FILES, refused="exists")


@pytest.mark.filterwarnings("ignore::pnp_sv.calibration.CoverageWarning")
@pytest.mark.parametrize(
    "command", [WITH_SIDE_FILES, ("calibrate", "stars.npy", "-o", "out/scope.safetensors")]
)
def test_a_disk_that_fills_at_a_later_file_leaves_none(run, monkeypatch, command):
    def filling(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    rng, room = np.random.default_rng(0), iter(range(2))
    np.save(
        "stars.npy", rng.poisson(10 + blurred(star_field(80, (1e4, 1e5), rng)[0], gaussian(9, 1)))
    )
    before = everything()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        run(*command, refused="No space left")
    assert everything() == before
    run(*command)


def test_no_side_file_outlives_its_result(run):
    run(*DEBLUR, "night1/001.tif", "-o", "x.tif", "--uncertainty", "--report", "--preview")
    before = everything()
    run(*DEBLUR, "missing.tif", "-o", "x.tif", "--overwrite", refused="does not exist")
    assert everything() == before
    run(*DEBLUR, "night2/001.tif", "-o", "x.tif", "--overwrite", "--preview")
    assert sorted(map(str, Path().glob("x.*"))) == ["x.tif", "x.tif.preview.png"]
    Path("x.tif").unlink()
    run(*DEBLUR, "night1/001.tif", "-o", "x.tif", refused="x.tif.preview.png exists")


def test_a_side_file_that_is_an_input_stays(run):
    ps.write_image("x.tif.uncertainty.tif", np.ones((24, 24)))
    run(*DEBLUR, "night1/001.tif", "--mask", "x.tif.uncertainty.tif", "-o", "x.tif", "--overwrite")
    assert Path("x.tif.uncertainty.tif").exists()


def test_a_format_that_is_not_the_outputs_is_refused(run):
    refused = {"refused": "--format png"}
    run(*DEBLUR, "night1/001.tif", "--format", "png", "-o", "z.tif", **refused)
    run(*DEBLUR, "night1", "night2", "--fuse", "--format", "png", "-o", "z.tif", **refused)
    run(*DEBLUR, "night1/001.tif", "--format", "tif", "-o", "z.TIF")


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOTSUP])
def test_a_file_system_without_locks_flushes_or_inodes(run, monkeypatch, code):
    def unsupported(*arguments):
        raise OSError(code, os.strerror(code))

    def without_inode(path, **options):
        status = stat(path, **options)
        return os.stat_result((status[0], 0, *status[2:]), status.__reduce__()[1][1])

    stat = os.stat
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", unsupported)
    monkeypatch.setattr(os, "fsync", unsupported)
    monkeypatch.setattr(os, "stat", without_inode)
    run(*WITH_SIDE_FILES)
    assert len(list(Path("out").iterdir())) == 4
    Path("linked").symlink_to("night1")
    run(*DEBLUR, "night1/001.tif", "-o", "linked/001.tif", "--overwrite", refused="is an input")


def test_what_npz_cannot_hold_is_refused_before_any_value_is_read():
    huge = ps.Image(np.broadcast_to(np.uint8(0), (9, 16384, 16384)), "TYX")
    with pytest.raises(ValueError, match="2³¹ values"):
        ps.write_image("x.npz", huge)
