"""Checkpoints resume across releases, and those of other runs are refused.

Each released checkpoint in ``tests/data/format-1`` holds step 2 of the run of that name below. Its
text file has some weights at step 4 of the same run, unbroken, in that release. The ``unet`` is
from the first release, and its text file lists that release's order of the parameters.
"""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import pnp_sv as ps
from pnp_sv import physics as core
from pnp_sv.base.storage import load_tensors
from pnp_sv.denoisers.trainable import load_network
from pnp_sv.networks import restorer
from pnp_sv.training import (
    MeasuredPairs,
    Schedule,
    SimulatedPairs,
    train_denoiser,
    train_shivanet,
    train_volume_prior,
    volume_prior,
)
from pnp_sv.training.identity import training_digest

DATA = Path(__file__).parents[1] / "data" / "format-1"

# The runs use tiny networks, to keep their files small.
TINY_PRESET = {"width": 2, "encoder": [1], "middle": 0, "decoder": [0], "stride": 1, "expansion": 1}
TINY_VOLUME_NET = partial(volume_prior.VolumeNet, widths=(2, 2, 2))


def image(side, phase=0):
    rows, cols = np.indices((side, side))
    return (((rows // 5 + cols // 7 + phase) % 4) * 16 + rows).astype(np.float32)[None] / 128


def blur(centre=3.0, kind=ps.ShiftVaryingBlur):
    return kind(np.pad(np.outer([1, 2, 1], [1, centre, 1]), 2), (32, 32), boundary="zero")


def denoiser(output, schedule, checkpoint, phase=0, batch=1, **settings):
    images, tiny = {"a": image(40, phase)}, {"layer": "svt", "patch": 24, "scenes": 0}
    return train_denoiser(
        images, output, schedule, batch=batch, checkpoint=checkpoint, **tiny, **settings
    )


def volumes(output, schedule, checkpoint, phase=0, **settings):
    images = {"a": image(40, phase)}
    return train_volume_prior(images, output, schedule, scenes=1, checkpoint=checkpoint, **settings)


def simulated(output, schedule, checkpoint, phase=0, centre=3.0, noise=0.01, **settings):
    pairs = SimulatedPairs([blur(centre)], {"a": image(40, phase)}, noise=noise, scenes=0)
    return train_shivanet(
        blur(centre), pairs, output, schedule, checkpoint=checkpoint, **settings
    ).network


def measured(output, schedule, checkpoint, phase=0, centre=3.0, **settings):
    sharp = np.stack([image(32, phase + i) for i in range(3)])
    noise = np.random.RandomState(0).randint(-2, 3, sharp.shape) / 128
    pairs = MeasuredPairs(blur(centre), sharp, (sharp + np.roll(sharp, 1, -1)) / 2 + noise)
    return train_shivanet(
        blur(centre), pairs, output, schedule, network="nafnet", checkpoint=checkpoint, **settings
    ).network


def schedule(steps=4, **settings):
    return Schedule(steps=steps, learning_rate=0.01, warmup=1, report_every=2, **settings)


def last_weights(network):
    return torch.cat([weight.detach().flatten() for weight in network.parameters()])[-24:]


RUNS = {run.__name__: run for run in (denoiser, volumes, simulated, measured)}


@pytest.fixture(autouse=True)
def _tiny_networks(monkeypatch):
    monkeypatch.setitem(restorer.PRESETS, "small", TINY_PRESET)
    monkeypatch.setattr(volume_prior, "VolumeNet", TINY_VOLUME_NET)
    monkeypatch.setattr(volume_prior, "_VALIDATION_PATCHES", 1)


def released(name, folder):
    return Path(shutil.copyfile(DATA / f"checkpoint-{name}.safetensors", folder / "checkpoint"))


def training_record(name, file):
    kind = "denoiser" if name in ("denoiser", "volumes") else "restoration network"
    return load_tensors(file, kind)[1]["training"]


@pytest.mark.parametrize(
    ("name", "unverified"),
    [("denoiser", None), ("volumes", None), ("simulated", 2), ("measured", 2)],
)
def test_a_released_checkpoint_resumes_as_its_release_would_have(
    name, unverified, tmp_path, caplog
):
    checkpoint, steps = released(name, tmp_path), []
    network = RUNS[name](
        tmp_path / "w", schedule(), checkpoint, callback=lambda report: steps.append(report.step)
    )
    assert steps == [3, 4]
    expected = np.loadtxt(DATA / f"checkpoint-{name}.txt")
    np.testing.assert_allclose(last_weights(network), expected, atol=1e-4)
    assert training_record(name, tmp_path / "w").get("unverified_steps") == unverified
    assert ("unverified" in caplog.text) == bool(unverified)
    # From here on, the checkpoint knows its whole run.
    with pytest.raises(ValueError, match="belongs to the run"):
        RUNS[name](tmp_path / "w", schedule(6), checkpoint, phase=1)


@pytest.mark.parametrize("name", ["denoiser", "simulated"])
def test_a_finished_released_run_still_gives_its_weights(name, tmp_path):
    checkpoint = released(name, tmp_path)
    saved = load_tensors(checkpoint, "checkpoint")[0]
    network = RUNS[name](tmp_path / "w", schedule(2), checkpoint)
    for key, weight in network.state_dict().items():
        assert torch.equal(weight, saved[f"model/{key}"])
    assert training_record(name, tmp_path / "w")["steps"] == 2


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("denoiser", {"phase": 1}),
        ("denoiser", {"batch": 2}),
        ("denoiser", {"schedule": schedule(seed=1)}),
        ("volumes", {"phase": 1}),
        ("simulated", {"centre": 3.5}),
        ("simulated", {"noise": 0.02}),
        ("simulated", {"network": "multiwienernet"}),
        ("measured", {"centre": 3.5}),
        ("measured", {"batch": 2}),
    ],
)
def test_a_released_checkpoint_of_another_run_is_refused(name, change, tmp_path):
    checkpoint = released(name, tmp_path)
    before = checkpoint.read_bytes()
    with pytest.raises(ValueError, match="belongs to the run"):
        RUNS[name](tmp_path / "w", checkpoint=checkpoint, **{"schedule": schedule()} | change)
    assert checkpoint.read_bytes() == before


def test_the_first_releases_unet_resumes_with_each_moment_on_its_weight(tmp_path):
    checkpoint = released("unet", tmp_path)
    before = load_tensors(checkpoint, "checkpoint")[0]
    still = Schedule(steps=3, learning_rate=1e-9)
    settings = {"patch": 24, "scenes": 0, "batch": 1, "checkpoint": checkpoint}
    train_denoiser({"a": image(40)}, tmp_path / "w", still, **settings)
    assert training_record("denoiser", tmp_path / "w")["unverified_steps"] == 2

    after = load_tensors(checkpoint, "checkpoint")[0]
    names = [name for name, _ in load_network(tmp_path / "w").named_parameters()]
    released_names = (DATA / "checkpoint-unet.txt").read_text().split()
    assert names != released_names
    for index, name in enumerate(names):
        torch.testing.assert_close(after[f"model/{name}"], before[f"model/{name}"])
        old, new = f"optimiser/1/{released_names.index(name)}", f"optimiser/1/{index}"
        assert after[f"{new}/step"] == 3
        # Adam's moments are running means, of the gradient and of its square.
        gradient = (after[f"{new}/exp_avg"] - 0.9 * before[f"{old}/exp_avg"]) / 0.1
        expected = 0.99 * before[f"{old}/exp_avg_sq"] + 0.01 * gradient**2
        torch.testing.assert_close(after[f"{new}/exp_avg_sq"], expected, atol=1e-14, rtol=1e-3)


def test_a_released_run_inside_dpir_goes_on_with_its_own_design(tmp_path):
    checkpoint, steps = released("guided", tmp_path), []
    before = load_tensors(checkpoint, "checkpoint")[0]
    settings = {"unrolled": True, "widths": (8, 8, 8), "patch": 44, "scenes": 0, "batch": 1}
    network = train_denoiser(
        {"a": image(48)},
        tmp_path / "w",
        schedule(6),  # One layer learns only from a batch that has a margin.
        checkpoint=checkpoint,
        callback=lambda report: steps.append(report.step),
        **settings,
    )
    assert steps == [3, 4, 5, 6]
    for name, weight in network.state_dict().items():
        assert 0 < (weight - before[f"model/{name}"]).abs().max() < 0.03


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("denoiser", "4e4f5203e06290286561"),
        ("volumes", "db39cd023579aba58d28"),
        ("simulated", "ff3b29a11e0f2a45a0f5"),
        ("measured", "8e2b2c0f837f8a48ec2a"),
    ],
)
def test_the_digest_of_a_fixed_run_never_changes(name, expected, tmp_path):
    """If this fails, users' checkpoints would be refused. Restore the digest, or migrate them."""
    RUNS[name](tmp_path / "w", schedule(1), tmp_path / "checkpoint")
    assert load_tensors(tmp_path / "checkpoint", "checkpoint")[1]["run_digest"] == expected


def test_moving_a_class_or_adding_an_attribute_keeps_a_digest(monkeypatch):
    physics = blur()
    pairs = SimulatedPairs([physics], {"a": image(40)}, noise=0.01, scenes=0)
    network = restorer.Restorer.for_operator(physics)
    before = training_digest(schedule(), pairs, network, physics)
    for instance in schedule(), pairs, pairs.patches, physics, physics.margin, network.refiner:
        monkeypatch.setattr(type(instance), "__module__", "pnp_sv.training.elsewhere")
    physics.new_attribute = network.refiner.new_attribute = pairs.new_attribute = 1
    assert training_digest(schedule(), pairs, network, physics) == before


def test_the_command_and_the_library_know_an_operator_alike():
    assert training_digest(blur(kind=core.ShiftVaryingBlur)) == training_digest(blur())
    assert training_digest(blur(3.00001)) != training_digest(blur())


class Dimmer(ps.BlurOperator):
    def __init__(self, gain):
        super().__init__(shape=(8, 8), psf_shape=(1, 1))
        self.gain = gain

    def observe(self, scene):
        return self.gain * scene

    backproject = observe


def test_a_users_operator_and_the_settings_of_our_objects_count():
    def values():
        yield from (Dimmer(1), Dimmer(1.000001), Dimmer(-1))
        yield from (ps.DPIR(blur()), ps.DPIR(blur(), strength=2), ps.HQSplitting(blur()))
        yield from (ps.evaluation.psnr, ps.evaluation.ssim)

    digests = list(map(training_digest, values()))
    assert len(set(digests)) == len(digests)
    assert digests == list(map(training_digest, values()))
