import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pnp_sv as ps
from pnp_sv.denoisers.trainable import load_network
from pnp_sv.evaluation import psnr
from pnp_sv.evaluation.suite import Entry
from pnp_sv.evaluation.suite_file import parse_suite
from pnp_sv.networks import Restorer, TrainedNetwork
from pnp_sv.pipeline.bench import bench
from pnp_sv.training import (
    MeasuredPairs,
    Schedule,
    SimulatedPairs,
    random_lenses,
    train,
    train_network,
    train_shivanet,
)
from pnp_sv.training.objectives import CycleGANObjective, Pix2PixObjective
from pnp_sv.training.pairs import FramePairs
from tests.helpers import apply, lens_blur, photo

PHYSICS = lens_blur(16, boundary="zero")
IMAGES = {"photo": photo(40)[None]}


def pairs(physics=PHYSICS, **settings):
    return SimulatedPairs([physics], IMAGES, **{"noise": 0.01, "scenes": 0} | settings)


def test_a_tiny_network_overfits_one_batch():
    sharp = np.stack([photo(16)] * 2)
    blurred = np.stack([apply(PHYSICS, photo(16))] * 2)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = Restorer.for_operator(PHYSICS)
    outcome = train_network(
        network,
        MeasuredPairs(PHYSICS, sharp, blurred),
        Schedule(steps=50, warmup=5, learning_rate=5e-3),
        given=(PHYSICS.A(torch.ones(1, 1, 16, 16)),),
    )
    assert psnr(blurred, sharp) < 20 < 40 < outcome["score"]


@pytest.mark.parametrize("network", ["shivanet", "pix2pix", "cyclegan"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, network):
    train_shivanet = partial(ps.training.train_shivanet, network=network)
    schedule = Schedule(steps=4, report_every=2, warmup=1)
    train_shivanet(PHYSICS, pairs(), tmp_path / "a", schedule)

    def interrupt(report):
        if report.step == 3:
            raise KeyboardInterrupt

    arguments, kept = (pairs(), tmp_path / "b", schedule), tmp_path / "checkpoint"
    with pytest.raises(KeyboardInterrupt):
        train_shivanet(PHYSICS, *arguments, checkpoint=kept, callback=interrupt)
    steps = []
    train_shivanet(PHYSICS, *arguments, checkpoint=kept, callback=lambda r: steps.append(r.step))
    assert steps == [3, 4]
    unbroken, resumed = (TrainedNetwork.load(tmp_path / name).network.state_dict() for name in "ab")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    with pytest.raises(ValueError, match="belongs to the run"):
        train_shivanet(lens_blur(16, widen=1.2, boundary="zero"), *arguments, checkpoint=kept)


def test_a_checkpoint_knows_its_images_its_operators_and_the_weights_it_began_with(tmp_path):
    def run(frames, bias=0):
        model = torch.nn.Conv2d(1, 1, 1)
        torch.nn.init.ones_(model.weight), torch.nn.init.constant_(model.bias, bias)
        return train_network(model, frames, Schedule(steps=1), checkpoint=tmp_path / "checkpoint")

    assert run(pairs()) == run(pairs())
    others = [pairs(noise=0.02), pairs(lens_blur(16, widen=1.00001, boundary="zero"))]
    others.append(SimulatedPairs([PHYSICS], {"photo": photo(41)[None]}, noise=0.01, scenes=0))
    for arguments in [(pairs(), 1), *zip(others)]:
        with pytest.raises(ValueError, match="belongs to the run"):
            run(*arguments)


def test_a_generator_and_its_critic_each_get_only_their_own_loss():
    torch.manual_seed(0)
    objective, gain = Pix2PixObjective(1, width=4, depth=1), torch.ones((), requires_grad=True)
    x, y = frames = pairs().draw(np.random.default_rng(0), 2)
    objective(lambda blurred: gain * blurred, lambda: frames).backward()

    def loss(image, label):
        scores = objective.critic(2 * torch.cat([y, image], 1) - 1)
        return F.binary_cross_entropy_with_logits(scores, torch.full_like(scores, label))

    generator = loss(gain * y, 1) + 100 * F.l1_loss(2 * gain * y, 2 * x)
    torch.testing.assert_close(gain.grad, *torch.autograd.grad(generator, gain))
    weight = objective.critic[0][0].weight
    critic = (loss(x, 1) + loss(y, 0)) / 2
    torch.testing.assert_close(weight.grad, *torch.autograd.grad(critic, weight))


def test_cyclegan_never_sees_a_frame_beside_its_partner():
    x, y = pairs().draw(np.random.default_rng(0), 1)
    unpaired = iter([FramePairs(x, torch.nan * y), FramePairs(torch.nan * x, y)])
    assert CycleGANObjective(1, width=4, depth=1)(
        lambda blurred: blurred, unpaired.__next__
    ).isfinite()


def test_scenes_are_turned_before_they_are_blurred():
    physics = lens_blur(40, boundary="zero")
    sharp, blurred = pairs(physics, noise=0).draw(np.random.default_rng(0), 24)
    assert len({frame.numpy().tobytes() for frame in sharp}) > 5
    torch.testing.assert_close(blurred, physics.A(sharp))


def test_by_default_frames_span_the_range_of_noise_and_the_network_adapts(tmp_path):
    frames = SimulatedPairs([PHYSICS], IMAGES, scenes=0)
    sharp, blurred = frames.draw(np.random.default_rng(0), 400)
    levels = (blurred - PHYSICS.A(sharp)).std((1, 2, 3)).log10()
    ends = np.log10([5e-5, 0.04])
    expected = np.interp([0.05, 0.5, 0.95], [0, 1], ends)
    np.testing.assert_allclose(np.quantile(levels, [0.05, 0.5, 0.95]), expected, atol=0.2)
    train_shivanet(PHYSICS, frames, tmp_path / "w", Schedule(steps=1))
    network, x = TrainedNetwork.load(tmp_path / "w").network, torch.randn(1, 1, 16, 16)
    quiet, noisy = (network.wiener(x, torch.full((1, 1, 1, 1), s)).std() for s in (1e-3, 0.3))
    assert noisy < quiet / 2


def test_random_lenses_stay_within_their_spread():
    def blur(defocus):
        return ps.ShiftVaryingBlur.from_lens(
            ps.SeidelLens(defocus=defocus), (16, 16), grid=(1, 2), psf_size=9
        )

    def peak(physics):
        return float(physics.kernels.max())

    peaks = [peak(physics) for physics in random_lenses(blur(0.3), 0.2, count=6)]
    assert len(set(peaks)) == 6
    assert peak(blur(0.36)) < min(peaks) <= peaks[0] == peak(blur(0.3)) <= max(peaks)
    assert max(peaks) < peak(blur(0.24))
    with pytest.raises(ValueError, match="no Seidel coefficients"):
        random_lenses(PHYSICS, 0.1)


TWO_PROCESSES = """
import os
import torch
from pathlib import Path
from pnp_sv.training import Schedule, train, train_denoiser

model = torch.nn.Linear(3, 1)
torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
loss = lambda rng: (model(torch.tensor(rng.random(3)).float()) - 0.1).square().sum()
train(model, loss, Schedule(steps=5, warmup=1), validate=float)
open(f"rank{os.environ['RANK']}.txt", "w").write(" ".join(map(str, model.weight[0].tolist())))

# Only the second process's loss depends on the bias.
used = [model.weight, model.bias][: 1 + int(os.environ["RANK"])]
model.bias.data.zero_()
train(model, lambda _: sum(weight.sum() for weight in used), Schedule(steps=2), validate=float)
open(f"bias{os.environ['RANK']}.txt", "w").write(str(model.bias.item()))

# The search for a density trains many times in each process.
tiny = {"search": 4, "patch": 16, "scenes": 1, "checkpoint": Path("checkpoint")}
network = train_denoiser({}, Path("w"), Schedule(steps=2), layer="density", **tiny)
network.save(f"density{os.environ['RANK']}")
"""


def test_two_processes_equal_one_that_takes_both_batches(tmp_path):
    (tmp_path / "team.py").write_text(TWO_PROCESSES)
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    subprocess.run([sys.executable, *launch.split(), "team.py"], cwd=tmp_path, check=True)

    model, steps = torch.nn.Linear(3, 1), iter(range(5))
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)

    def loss(_):
        step = next(steps)
        inputs = np.stack([np.random.default_rng([0, step, rank]).random(3) for rank in (0, 1)])
        return (model(torch.tensor(inputs).float()) - 0.1).square().mean()

    train(model, loss, Schedule(steps=5, warmup=1), validate=float)
    for rank in (0, 1):
        result = np.loadtxt(tmp_path / f"rank{rank}.txt")
        np.testing.assert_allclose(result, model.weight[0].detach(), rtol=1e-5)
    assert np.loadtxt(tmp_path / "bias0.txt") == np.loadtxt(tmp_path / "bias1.txt") < 0
    first, second = (load_network(tmp_path / f"density{rank}").state_dict() for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("source", ["simulated", "measured"])
def test_the_command_trains_weights_that_deblur_takes(run, source):
    physics = ps.ShiftVaryingBlur.from_lens(ps.SeidelLens(defocus=0.5), (32, 32), grid=(1, 2))
    physics.save("scope.safetensors")
    for i, image in enumerate([photo(32), photo(32).T, photo(32)[::-1]]):
        ps.write_image(f"sharp/{i}.tif", 900 * image)
        ps.write_image(f"blurred/{i}.tif", 900 * apply(physics, image.copy()))
    how = {"simulated": "--seidel-spread 0.1 --channels 3", "measured": "--blurred blurred"}[source]
    run(*f"train shivanet sharp --psf scope.safetensors {how} --scenes 0 --steps 2 -o w".split())
    command = [
        "deblur",
        "blurred/0.tif",
        "--solver",
        "shivanet",
        "--weights",
        "w",
        "--psf",
        "scope.safetensors",
    ]
    run(*command, "-o", "x.tif")
    before, after = (ps.read_image(name).data / 900 for name in ("blurred/0.tif", "x.tif"))
    assert psnr(after, photo(32)) > psnr(before, photo(32)) + 1
    run(*command, "--boundary", "zero", "-o", "z.tif", refused="--any-operator")
    run(*command, "--boundary", "zero", "-o", "z.tif", "--any-operator")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "--psf or --problem"),
        ("--psf psf.tif", "--shape"),
        ("--psf psf.tif --shape 9000x9000", "at most 2048"),
        ("--psf psf.tif --shape 32x32 --noise 5", "share of the intensity range"),
        ("--psf psf.tif --shape 32x32 --scenes 0", "no images"),
        ("--problem thesis-f5 --boundary open", "is fixed"),
        ("--problem thesis-f5 --network unet", "nafnet"),
    ],
)
def test_a_bad_request_names_the_cause(run, options, cause):
    ps.write_image("psf.tif", PHYSICS.psf_at(0, 0).numpy())
    run("train", "shivanet", "-o", "w", *options.split(), refused=cause)
    assert [path.name for path in Path().iterdir()] == ["psf.tif"]


def test_a_users_module_enters_the_harness_and_is_known_by_its_weights(tmp_path):
    suite = parse_suite("size = 24\nlimit = 1\ntrue = {kind='motion', length=3}", Path("s.toml"))
    module = torch.nn.Conv2d(1, 1, 3, padding=1)
    suite = replace(suite, methods=[Entry("mine", "shivanet", {"network": module})])
    before = bench(suite, tmp_path)
    assert bench(suite, tmp_path).reused == 2
    train_network(module, pairs(), Schedule(steps=40, warmup=1, learning_rate=0.05))
    assert bench(suite, tmp_path).cases[1].psnr > before.cases[1].psnr


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_training_on_cuda_in_mixed_precision_learns(tmp_path):
    frames, schedule = pairs(device="cuda"), Schedule(steps=50, warmup=5, learning_rate=5e-3)
    trained = train_shivanet(PHYSICS, frames, tmp_path / "w", schedule, device="cuda")
    assert trained.training["score"] > psnr(*(part.cpu() for part in frames.validation)) + 3
