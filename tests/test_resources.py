"""Other people's machines: their limits, their code pages, and running out of memory."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import pnp_sv as ps
from pnp_sv.base import resources
from pnp_sv.pipeline import BlurSettings, OperatorSource
from pnp_sv.pipeline.blocks.cut import cut_frame
from pnp_sv.pipeline.blocks.memory import needed_bytes
from tests.helpers import gaussian, photo


@pytest.fixture
def limited(tmp_path, monkeypatch):
    """A machine of 64 cores, on which a function lays out the control groups."""
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def lay_out(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return lay_out


VERSION_2 = {
    "membership": "0::/job/step",
    "job/step/memory.max": "max",
    "job/step/cpu.max": "max 1",
}
VERSION_2 |= {"job/memory.max": str(2**29), "job/cpu.max": "250000 100000"}
VERSION_1 = {"membership": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a"}
VERSION_1 |= {"memory/memory.limit_in_bytes": str(2**29)}
VERSION_1 |= {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_containers_limits_are_respected(limited, files):
    solver = ps.Wiener(ps.ShiftVaryingBlur(gaussian(9, 1), (1500, 1500)))
    assert (resources.usable_cores(), len(cut_frame(solver, (1500, 1500), 1))) == (64, 1)
    limited(files)
    assert (resources.usable_cores(), resources.usable_memory()) == (3, 2**29)
    assert len(cut_frame(solver, (1500, 1500), 1)) >= 4


def test_a_slurm_jobs_limits_are_respected(limited, monkeypatch):
    for name, value in {"CPUS_PER_TASK": 2, "CPUS_ON_NODE": 4, "MEM_PER_CPU": 100}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert (resources.usable_cores(), resources.usable_memory()) == (2, 400 * 2**20)


def allocate_too_much():
    torch.empty(2**60, dtype=torch.uint8)


def fail_as_on_a_mac():
    raise RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB)")


@pytest.mark.parametrize("fail", [allocate_too_much, fail_as_on_a_mac])
def test_without_memory_blocks_get_smaller_and_a_batch_goes_on(run, monkeypatch, fail):
    def prior(x, sigma):
        return fail() if x.shape[-2] > 40 or x.shape[-1] > 300 else x

    monkeypatch.setitem(ps.denoisers.registry.TRAINING_FREE, "failing", prior)
    ps.write_image("in/a.tif", photo(400)[:44, :44])
    ps.write_image("in/b.tif", photo(400)[:24])
    options = "--fwhm", 2, "--denoiser", "failing", "--iterations", 1
    output = run("deblur", "in", *options, "-o", "out", refused="no memory for the smallest").output
    assert "ran out of memory; going on in" in output
    assert [path.name for path in Path("out").glob("*.tif")] == ["b.tif"]


@pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")
def test_a_gaussian_far_wider_than_the_volume_stays_within_the_memory():
    physics = OperatorSource(BlurSettings(fwhm=(100,) * 3)).operator(
        ps.Image(np.zeros((8, 24, 24)), "ZYX")
    )
    assert physics.psf_shape == (15, 47, 47)
    assert needed_bytes(ps.DPIR(physics).frames, physics.shape, 1) < 2**28


@pytest.mark.parametrize("code_page", ["cp1252", "cp932"])
def test_a_name_or_a_unit_outside_the_code_page_is_escaped(tmp_path, code_page):
    path = tmp_path / "細胞-é.tif"
    ps.write_image(path, ps.Image(photo(8), "YX", ps.io.Metadata(pixel_size=(0.1, 0.1))))
    environment = os.environ | {"PYTHONIOENCODING": code_page}
    command = sys.executable, "-m", "pnp_sv", "info", path
    done = subprocess.run(command, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert path.name.encode(code_page, "backslashreplace") in done.stdout
