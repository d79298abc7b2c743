import weakref

import numpy as np
import pytest
import torch
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.evaluation import psnr
from pnp_sv.evaluation.catalogue import training_scenes
from tests.helpers import gaussian, photo

PSFS = np.array([[np.roll(gaussian(7, r, c), 1, 1) for c in (0.6, 1.1)] for r in (0.7, 1.2)])
SCENES = torch.from_numpy(training_scenes(None, (54, 54), 1, 12, 0))
UNSEEN = torch.from_numpy(photo(54)).float()[None, None]
pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")


def lens(**settings):
    return ps.ShiftVaryingBlur(PSFS, (48, 48), **settings)


def pairs(physics, count=12):
    """Their blur holds light from outside the frame."""
    return physics.margin.crop(SCENES[:count]), physics.observe(SCENES[:count])


def error(learned, true):
    return float((learned.observe(UNSEEN) - true.observe(UNSEEN)).square().mean())


@pytest.mark.parametrize(("count", "limit"), [(12, 1e-7), (2, 1e-6), (1, 1e-4)])
def test_the_operator_is_recovered_from_many_pairs_or_few(count, limit):
    learned = ps.learn_operator(*pairs(lens(), count), psf_size=7)
    assert error(learned, lens()) < limit
    assert learned.boundary == "open"
    np.testing.assert_allclose(learned.psf_at(20, 30), lens().psf_at(20, 30), atol=5 * limit**0.5)


def test_noise_is_averaged_and_told_from_the_operators_error():
    sharp, blurred = pairs(lens())
    learned = ps.learn_operator(
        sharp[:, 0].numpy(),
        blurred[:, 0].numpy() + np.random.default_rng(0).normal(0, 0.01, (12, 48, 48)),
        7,
    )
    assert error(learned, lens()) < 1e-5
    assert learned.report["held_out_mse"] == pytest.approx(1e-4, rel=0.25)
    assert learned.error < 0.005


@pytest.mark.parametrize("boundary", ["zero", "circular"])
def test_known_surroundings_are_recognised(boundary):
    sharp, true = pairs(lens())[0], lens(boundary=boundary)
    learned = ps.learn_operator(sharp, true.A(sharp), 7)
    assert learned.boundary == boundary
    assert (learned.A(sharp) - true.A(sharp)).square().mean() < 1e-7


def test_colour_with_a_gain_and_an_offset_restores_to_the_sharp_units():
    true = ps.ShiftVaryingBlur(np.stack([PSFS, PSFS[::-1], PSFS[:, ::-1]], 2), (48, 48))
    scenes = torch.cat([SCENES, SCENES.flip(2), SCENES.flip(3)], 1)[:8]
    gain, offset = (
        torch.tensor([[[900.0]], [[1000]], [[1200]]]),
        torch.tensor([[[100.0]], [[90]], [[0]]]),
    )
    learned = ps.learn_operator(
        255 * true.margin.crop(scenes), gain * true.observe(scenes) + offset, 7
    )
    np.testing.assert_allclose(learned.offset, [100, 90, 0], atol=0.5)
    scene = UNSEEN.repeat(1, 3, 1, 1)
    y = true.observe(scene) + 0.005 * torch.randn(
        1, 3, 48, 48, generator=torch.Generator().manual_seed(0)
    )
    sharp = true.margin.crop(scene)
    assert (
        psnr(ps.DPIR(learned).reconstruct(gain * y + offset) / 255, sharp)
        > psnr(ps.DPIR(true).reconstruct(y), sharp) - 0.4
    )


@pytest.mark.parametrize(("mode", "side"), [("scattering", "before"), ("gathering", "after")])
def test_a_mask_gets_fine_maps_on_its_own_side(mode, side):
    mask = ndimage.gaussian_filter(np.pad(np.ones((19, 23)), ((9, 20), (14, 11))), 1).clip(0, 1)
    true = ps.MaskedMotionBlur(ps.motion_kernel(6, 30), mask, mode=mode)
    learned = ps.learn_operator(*pairs(true), 7, max_parameters=2000)
    assert learned.parameter_count <= 2000
    assert getattr(learned, side).shape[-1] > 17
    assert error(learned, true) < 0.05 * float(
        (true.observe(UNSEEN) - true.margin.crop(UNSEEN)).square().mean()
    )


def wide_blur():
    """Streaks of up to 21 pixels, on nodes 8 apart, each in a random direction."""
    rng, psfs = np.random.default_rng(0), np.zeros((5, 5, 21, 21))
    for psf in psfs.reshape(-1, 21, 21):
        psf[tuple(np.linspace((10, 10), rng.integers(21, size=2), 30).round().astype(int).T)] = 1
    return ps.ShiftVaryingBlur(
        ndimage.gaussian_filter(psfs, (0, 0, 1, 1)), (33, 33), boundary="zero"
    )


@pytest.mark.parametrize(("noise", "limit"), [(0, 1e-8), (1e-3, 1e-6)])
def test_psfs_far_wider_than_the_spacing_of_their_nodes_are_learned(noise, limit):
    true, sharp = wide_blur(), torch.from_numpy(training_scenes(None, (33, 33), 1, 60, 0))
    blurred = true.A(sharp) + noise * torch.randn(sharp.shape, generator=torch.manual_seed(0))
    learned, unseen = ps.learn_operator(sharp, blurred, 21), UNSEEN[..., 10:43, 10:43]
    assert learned.boundary == "zero"
    assert (learned.A(unseen) - true.A(unseen)).square().mean() < limit


def test_pairs_that_are_streamed_in_small_batches_give_the_same_operator(monkeypatch):
    sharp, blurred = pairs(lens())
    in_memory = ps.learn_operator(sharp, blurred, 7)
    monkeypatch.setattr("pnp_sv.calibration.pairs.image_pairs._BATCH_PIXELS", 3 * 48**2)
    monkeypatch.setattr("pnp_sv.calibration.pairs.image_pairs._SUBSET_PIXELS", 4 * 48**2)
    monkeypatch.setattr("pnp_sv.calibration.pairs.least_squares._CACHE_BYTES", 0)
    alive = weakref.WeakSet()

    def one_by_one(images):
        for image in images:
            alive.add(copy := image.clone())
            assert len(alive) <= 6
            yield copy

    streamed = ps.learn_operator(one_by_one(sharp), one_by_one(blurred), 7)
    assert streamed.report["pairs"] == 12
    assert max(error(streamed, in_memory), error(streamed, lens())) < 1e-7


def test_the_papers_recipe_learns_with_several_layers():
    learned = ps.learn_operator(*pairs(lens()), 5, method="adam", layers=2, rank=2, steps=150)
    start = ps.ShiftVaryingNeuralOperator.untrained((48, 48), psf_size=5, layers=2, rank=2)
    x = lens().margin.crop(UNSEEN)
    assert psnr(learned.A(x), lens().A(x)) > psnr(start.A(x), lens().A(x)) + 4


def test_the_command_matches_files_by_name_and_names_those_that_do_not(run):
    for i, (sharp, blurred) in enumerate(zip(*pairs(lens(), 6), strict=True)):
        ps.write_image(f"sharp/{i}.tif", sharp[0].numpy())
        ps.write_image(f"blurred/{i}.npy", blurred[0].numpy())
    command = "learn", "sharp", "blurred", "--psf-size", 7, "--overwrite", "-o", "a.safetensors"
    assert "held-out MSE" in run(*command).output
    assert error(ps.load_physics("a.safetensors"), lens()) < 1e-7
    ps.write_image("sharp/odd.tif", photo(40))
    run(*command, refused="odd.tif")
    ps.write_image("blurred/odd.tif", photo(40))
    run(*command, refused="odd.tif is 40×40")


def test_bad_pairs_are_refused():
    sharp, blurred = pairs(lens(), 3)
    for arguments, cause in [
        ((sharp, blurred[:2]), "must match"),
        ((sharp, blurred, 45), "1 to 32"),
        ((0 * sharp, blurred), "blank"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ps.learn_operator(*arguments)
