from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import pnp_sv as ps
from pnp_sv.storage import atomic, save_tensors

SAVED = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("format-*/operators/*.safetensors")), ids=lambda p: p.stem
)
def test_operators_of_every_format_version_give_their_recorded_result(path):
    physics = ps.load_physics(path)
    x = torch.arange(30.0).view(1, 1, 6, 5) % 7
    assert (type(physics).__name__, physics.error) == (path.stem, 0.01)
    np.testing.assert_allclose(physics.A(x)[0, 0], np.loadtxt(path.with_suffix(".txt")), atol=1e-4)


def test_foreign_future_and_damaged_files_say_what_they_are(tmp_path):
    path = tmp_path / "a.safetensors"
    for header, message in [(None, "not saved by pnp-sv"), ({"pnp_sv_format": "99"}, "version 99")]:
        safetensors.torch.save_file({"x": torch.ones(1)}, path, header)
        with pytest.raises(ValueError, match=message):
            ps.load_physics(path)
    save_tensors(path, "denoiser", {}, {})
    with pytest.raises(ValueError, match="holds a saved denoiser"):
        ps.load_physics(path)
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(ValueError, match="damaged"):
        ps.load_physics(path)


def test_a_frame_beyond_the_limit_is_refused(tmp_path):
    arguments = {"class": "ShiftVaryingBlur", "arguments": {"shape": [10**6, 10**6]}}
    save_tensors(tmp_path / "a", "operator", {"psfs": torch.ones(3, 3)}, arguments)
    with pytest.raises(ValueError, match="the limit is"):
        ps.load_physics(tmp_path / "a")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")

    def fill_the_disk():
        with atomic(path) as partial:
            partial.write_text("ne")
            raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        fill_the_disk()
    assert [p.read_text() for p in tmp_path.iterdir()] == ["old"]
