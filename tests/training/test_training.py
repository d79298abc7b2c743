from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import pnp_sv as ps
from pnp_sv.denoisers.prior import Guide, GuideMaps, Stage
from pnp_sv.denoisers.trainable import load_network, new_network
from pnp_sv.evaluation import psnr
from pnp_sv.training import Schedule, train, train_denoiser
from pnp_sv.training.images import Patches
from pnp_sv.training.muon import Muon
from pnp_sv.training.symmetry import tied_weights
from pnp_sv.training.trainer import build_seeded
from tests.helpers import photo

TINY = {"batch": 2, "patch": 32, "scenes": 2}


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    schedule, images = Schedule(steps=6, report_every=3), {"photo": photo(40)[None]}
    unbroken = train_denoiser(images, tmp_path / "a", schedule, **TINY)

    def interrupt(report):
        if report.step == 4:
            raise KeyboardInterrupt

    steps, settings = [], {**TINY, "checkpoint": tmp_path / "checkpoint"}
    with pytest.raises(KeyboardInterrupt):
        train_denoiser(images, tmp_path / "b", schedule, callback=interrupt, **settings)
    resumed = train_denoiser(
        images, tmp_path / "b", schedule, callback=lambda r: steps.append(r.step), **settings
    )
    assert steps == [4, 5, 6]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="belongs to the run"):
        train_denoiser(images, tmp_path / "b", schedule, channels=3, **settings)


@pytest.mark.parametrize("change", ["images", "start", "seed", "learning_rate", "scenes"])
def test_a_checkpoint_serves_a_larger_budget_and_no_other_run(tmp_path, change):
    def run(steps, images=0, seed=0, learning_rate=1e-3, scenes=0):
        done, schedule = [], Schedule(steps=steps, seed=seed, learning_rate=learning_rate)
        train_denoiser(
            {"photo": photo(20)[None] ** (1 + images)},
            tmp_path / "w",
            schedule,
            **{"layer": "conv", "patch": 16, "scenes": scenes, "start": tmp_path / "start"},
            checkpoint=tmp_path / "checkpoint",
            callback=lambda report: done.append(report.step),
        )
        return done

    new_network(1, "conv").save(tmp_path / "start")
    assert (run(2), run(3)) == ([1, 2], [3])
    weights = (tmp_path / "w").read_bytes()
    if change == "start":
        new_network(1, "conv").save(tmp_path / "start")
    with pytest.raises(ValueError, match="belongs to the run"):
        run(3, **({} if change == "start" else {change: 1}))
    assert (tmp_path / "w").read_bytes() == weights


@pytest.mark.parametrize("option", ["--learning-rate", "--minutes"])
@pytest.mark.parametrize("value", ["-1", "nan", "inf"])
def test_a_rate_or_a_budget_that_is_not_positive_is_refused(run, option, value):
    run("train", "denoiser", "-o", "w", "--steps", 1, option, value, refused="give a positive")
    assert list(Path().iterdir()) == []


def test_the_command_trains_a_denoiser_that_works(run):
    ps.write_image("images/a.png", photo(64))
    run(
        "train",
        "denoiser",
        "images",
        "-o",
        "mine.safetensors",
        "--steps",
        120,
        "--patch",
        24,
        "--scenes",
        1,
        "--learning-rate",
        0.005,
    )
    clean = torch.from_numpy(photo(48))[None, None]
    noisy = clean + 0.1 * torch.from_numpy(np.random.default_rng(0).standard_normal(clean.shape))
    assert psnr(ps.get_denoiser("mine.safetensors")(noisy, 0.1), clean) > 20 + 3


def test_a_time_budget_ends_the_schedule():
    schedule = Schedule(minutes=2, warmup=1)
    assert schedule.fraction(10**6, 60) == 0.5
    assert (
        schedule.rate(5, 0)
        == schedule.learning_rate
        > schedule.rate(5, 100)
        > schedule.rate(5, 120)
        == 0
    )
    with pytest.raises(ValueError, match="budget"):
        replace(schedule, minutes=None)


@pytest.mark.parametrize("faulty", [{2, 3, 7}, {0}, {4, 5, 6, 7}])
def test_a_rare_batch_that_overflows_is_passed_over_and_a_run_of_them_is_an_error(faulty):
    model, steps = torch.nn.Linear(1, 1), iter(range(10))
    model.bias.data.zero_()

    def loss(_):
        return model.bias.sum() * (np.nan if next(steps) in faulty else 1)

    schedule = Schedule(steps=10, warmup=1, decay=1e-9, learning_rate=0.1)
    if len(faulty) == 3:
        train(model, loss, schedule, validate=float)
        # Under a constant gradient, each of Adam's steps is as long as the learning rate.
        assert model.bias.item() == pytest.approx(-0.7, abs=1e-4)
    else:
        with pytest.raises(ValueError, match=f"not finite at step {max(faulty)}"):
            train(model, loss, schedule, validate=float)


def test_muon_steps_along_the_polar_factor_of_the_gradient():
    weight = torch.nn.Parameter(torch.zeros(4, 9))
    weight.grad = torch.randn(4, 9, generator=torch.Generator().manual_seed(0))
    optimiser = Muon([weight], weight_decay=0)
    optimiser.param_groups[0]["lr"] = 1
    optimiser.step()
    left, _, right = torch.linalg.svd(weight.grad, full_matrices=False)
    torch.testing.assert_close(weight.data, -0.6 * left @ right, atol=1e-3, rtol=0)


@pytest.mark.parametrize("folder", sorted((Path(__file__).parents[1] / "data").glob("format-*")))
def test_weights_of_every_format_version_give_their_recorded_result(folder):
    result = load_network(folder / "denoiser.safetensors")(
        torch.arange(30.0).view(1, 1, 6, 5) % 7, 2.0
    )
    np.testing.assert_allclose(result[0, 0], np.loadtxt(folder / "denoiser.txt"), atol=1e-4)


def test_training_keeps_a_network_symmetric_and_moves_every_weight(tmp_path):
    images, schedule = {"photo": photo(48)[None]}, Schedule(steps=4, warmup=1)
    small = {"batch": 1, "patch": 44, "scenes": 0, "widths": (16, 16, 16)}
    network = train_denoiser(images, tmp_path / "w", schedule, **small)
    first = build_seeded(lambda: new_network(widths=(16, 16, 16)), 0)
    with tied_weights(first):
        assert not any(map(torch.equal, first.parameters(), network.parameters()))
    x = torch.tensor(photo(24)).float()[None, None]

    def denoised(x):
        return network(x, 0.05).detach()

    assert (denoised(x) - x).abs().max() > 0.005
    torch.testing.assert_close(denoised(x.rot90(1, (2, 3))), denoised(x).rot90(1, (2, 3)))
    torch.testing.assert_close(denoised(x.mT), denoised(x).mT)


def test_released_weights_that_read_a_guide_give_their_recorded_result():
    folder, x = Path(__file__).parents[1] / "data/format-1", torch.arange(30.0).view(1, 1, 6, 5) % 7
    maps = GuideMaps(x.flip(3) / 3, x, x, margin_mask=(x > 4).float(), unmeasured=x)
    guide = Guide(maps, Stage(1, 2, noise=0.5, psf_area=9), rho=1)
    result = load_network(folder / "denoiser-guided.safetensors")(x, 2.0, guide)
    np.testing.assert_allclose(result[0, 0], np.loadtxt(folder / "denoiser-guided.txt"), atol=1e-4)


def test_untied_weights_leave_their_symmetry_and_are_not_tied_again(tmp_path):
    images, x = {"photo": photo(48)[None]}, torch.tensor(photo(24)).float()[None, None]
    small = {"batch": 1, "patch": 32, "scenes": 0, "widths": (16, 16, 16)}
    free = train_denoiser(images, tmp_path / "a", Schedule(steps=4, warmup=1), untie=True, **small)
    assert (free(x.mT, 0.05) - free(x, 0.05).mT).abs().max() > 0.002
    still = Schedule(steps=1, learning_rate=1e-9)
    again = train_denoiser(images, tmp_path / "b", still, start=tmp_path / "a", **small)
    torch.testing.assert_close(again(x, 0.05), free(x, 0.05), atol=1e-4, rtol=0)


def test_patches_are_chosen_among_candidates_in_proportion_to_their_detail():
    def checks(depth):
        image = depth * (np.indices((1, 16, 16)).sum(0) % 2)
        image[0, 0, 0] = 1  # So that stretching leaves the depth as it is.
        return image

    patches = Patches({"a": checks(0.9), "b": checks(0.3)}, channels=1, size=16, scenes=0)

    def detailed_fraction(candidates):
        drawn = patches.draw(np.random.default_rng(0), 2000, candidates)
        return float((drawn.mean((1, 2, 3)) > 0.3).float().mean())

    # Of two candidates, both are detailed in a quarter of the draws, and one is in half of them.
    assert [detailed_fraction(1), detailed_fraction(2)] == pytest.approx(
        [0.5, 0.25 + 0.5 * 0.75], abs=0.03
    )


def test_mixed_precision_does_not_round_a_colour_image():
    x, denoise = torch.tensor(photo(24)).float().expand(1, 3, -1, -1), ps.get_denoiser("unet", 3)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = denoise(x + 3, 0.002)
    assert (mixed - denoise(x + 3, 0.002)).std() < 0.0001


@pytest.mark.parametrize("unrolled", [False, True])
def test_weights_of_an_earlier_design_can_be_trained_further(tmp_path, unrolled):
    start = Path(__file__).parents[1] / "data/format-1/denoiser.safetensors"
    small = {"batch": 1, "patch": 44, "scenes": 0, "unrolled": unrolled, "start": start}
    train_denoiser({"photo": photo(48)[None]}, tmp_path / "w", Schedule(steps=2), **small)
    x, networks = (
        torch.tensor(photo(24)).float()[None, None],
        map(load_network, (start, tmp_path / "w")),
    )
    before, after = (network(x, 0.1) for network in networks)
    assert 0 < (after - before).abs().max() < 0.01


def test_widths_that_symmetry_cannot_have_are_refused(run):
    run("train", "denoiser", "-o", "w", "--widths", 48, 60, 96, refused="multiples of 8")
