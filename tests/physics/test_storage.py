from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import pnp_sv as ps
from pnp_sv.base.atomic import atomic
from pnp_sv.base.storage import load_tensors, save_tensors
from pnp_sv.physics.loading import OPERATORS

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


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("ShiftVaryingBlur", "normalize", "no"),
        ("ShiftVaryingBlur", "offset", 10**400),
        ("ShiftVaryingBlur", "offset", float("nan")),
        ("ShiftVaryingBlur", "error", torch.ones(3)),
        ("ShiftVaryingBlur", "boundary", ["zero"]),
        ("ProductConvolution", "shape", "6x5"),
        ("RingConvolution", "centre", [1e30, 1e30]),
        ("ShiftVaryingNeuralOperator", "place", [[10**30, 0], [9, 9], True]),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_malformed_setting_is_refused_in_one_line(kind, name, value, tmp_path):
    tensors, header = load_tensors(SAVED / f"format-1/operators/{kind}.safetensors", "operator")
    (tensors if torch.is_tensor(value) else header["arguments"])[name] = value
    save_tensors(tmp_path / "a", "operator", tensors, header)
    with pytest.raises(ValueError, match=r"\A.*is not an operator.*\Z"):
        ps.load_physics(tmp_path / "a")


class Dimmer(ps.BlurOperator):
    def __init__(self, shape, share=1.0, **settings):
        super().__init__(shape=shape, psf_shape=(1, 1), **settings)
        self.share = share

    def observe(self, scene):
        return self.share * scene

    backproject = observe


class Complete(Dimmer):
    def arguments(self):
        return super().arguments() | {"share": self.share}


def test_a_users_operator_is_saved_only_if_it_can_be_loaded(tmp_path, monkeypatch):
    path, x = tmp_path / "a", torch.ones(1, 1, 2, 2)
    with pytest.raises(ValueError, match="OPERATORS"):
        Complete((2, 2), 0.5).save(path)
    monkeypatch.setitem(OPERATORS, "Dimmer", Dimmer)
    monkeypatch.setitem(OPERATORS, "Complete", Complete)
    with pytest.raises(ValueError, match="every argument of the constructor"):
        Dimmer((2, 2), 0.5).save(path)
    with pytest.raises(ValueError, match="tensors and JSON"):
        Complete((2, 2), np.array(0.5)).save(path)
    assert not path.exists()
    Complete((2, 2), 0.5).save(path)
    torch.testing.assert_close(ps.load_physics(path).A(x), x / 2)


def test_a_users_operator_is_updated_only_if_it_can_be_rebuilt():
    physics, x = Complete((2, 2), 0.5), torch.ones(1, 1, 2, 2)
    physics.update(share=0.25)
    torch.testing.assert_close(physics.A(x), x / 4)
    with pytest.raises(ValueError, match="every argument of the constructor"):
        Dimmer((2, 2), 0.5).update(boundary="zero")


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
