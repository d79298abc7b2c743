"""What each released format version saved opens whole, and gives its recorded result."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import pnp_sv as ps
from pnp_sv.base.storage import load_tensors
from pnp_sv.networks import TrainedNetwork
from pnp_sv.training import Schedule, train_denoiser
from pnp_sv.training.images import Patches


@pytest.fixture(
    params=sorted((Path(__file__).parent / "data").glob("format-*")), ids=lambda p: p.name
)
def folder(request):
    return request.param


def pattern(height, width):
    return torch.arange(float(height * width)).view(1, 1, height, width) % 7


def assert_recorded(values, file, atol=1e-4):
    np.testing.assert_allclose(values.detach(), np.loadtxt(file.with_suffix(".txt")), atol=atol)


@pytest.mark.parametrize("layer", ["wavelet", "svt"])
def test_layered_denoisers(folder, layer):
    file = folder / f"denoiser-{layer}.safetensors"
    assert_recorded(ps.get_denoiser(file)(pattern(6, 5), 0.5)[0, 0], file, atol=1e-3)


def test_a_calibrated_operator(folder):
    physics = ps.load_physics(file := folder / "calibrated.safetensors")
    assert physics.error == pytest.approx(0.00333152)
    assert physics.report["channels"][0]["sources"]["used"] == 10
    assert_recorded(physics.A(pattern(128, 128))[0, 0, ::24, ::24], file)


def test_a_restoration_network(folder):
    trained = TrainedNetwork.load(file := folder / "shivanet.safetensors")
    assert (trained.noise, trained.shape, trained.training["steps"]) == (1e-4, (256, 256), 1088)
    y = pattern(256, 256)
    assert_recorded(trained.network(y, torch.ones_like(y))[0, 0, ::48, ::48], file, atol=1e-2)


def test_a_checkpoint_resumes_to_the_weights_of_the_unbroken_run(folder, tmp_path, monkeypatch):
    # Recipes differ between releases. These are the patches that its run drew, the states in which
    # that left its generators, and the floor of its loss.
    patches = iter(torch.tensor(np.load(folder / "checkpoint-patches.npy")))
    states = iter(json.loads((folder / "checkpoint-generators.json").read_text()))

    def draw(self, rng, *counts):
        rng.bit_generator.state = next(states)
        return next(patches)

    monkeypatch.setattr(Patches, "draw", draw)
    monkeypatch.setattr("pnp_sv.training.denoiser._LOSS_FLOOR", 0.05)
    file, steps = folder / "checkpoint.safetensors", []
    network = train_denoiser(
        {},
        tmp_path / "weights.safetensors",
        Schedule(steps=8, warmup=2, report_every=4),
        layer="svt",
        patch=32,
        scenes=2,
        batch=1,
        checkpoint=Path(shutil.copyfile(file, tmp_path / "checkpoint")),
        callback=lambda report: steps.append(report.step),
    )
    assert steps == [5, 6, 7, 8]
    assert_recorded(1000 * network.predict[2].bias.view(6, 6), file, atol=0.1)


def test_a_checkpoint_without_a_digest_is_a_marked_start_and_never_a_result(tmp_path, caplog):
    file = Path(__file__).parent / "data" / "format-1" / "checkpoint.safetensors"
    settings = {"layer": "svt", "patch": 32, "scenes": 2, "batch": 1}
    settings["checkpoint"] = Path(shutil.copyfile(file, tmp_path / "checkpoint"))
    with pytest.raises(ValueError, match="does not record the images"):
        train_denoiser({}, tmp_path / "w", Schedule(steps=4), **settings)
    for steps in (5, 6):
        train_denoiser({}, tmp_path / "w", Schedule(steps=steps), **settings)
        record = load_tensors(tmp_path / "w", "denoiser")[1]["training"]
        assert (record["steps"], record["unverified_steps"]) == (steps, 4)
    assert caplog.text.count("unverified") == 1
