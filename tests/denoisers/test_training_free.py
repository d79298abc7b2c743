"""The parts of the training-free priors against brute force, and every prior in each solver."""

import numpy as np
import pytest
import skimage
import torch
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.denoisers.classical.ftransform import fuzzy_smoothing
from pnp_sv.denoisers.classical.groups import filter_groups, match_patches
from pnp_sv.denoisers.classical.ksvd import matching_pursuit
from pnp_sv.denoisers.classical.shearlet import shearlet_filters
from pnp_sv.denoisers.classical.wnnm import weighted_threshold
from pnp_sv.denoisers.registry import TRAINING_FREE
from pnp_sv.denoisers.trainable import list_layers, new_network
from pnp_sv.evaluation import psnr
from tests.helpers import gaussian, photo

PLANE = torch.from_numpy(np.random.default_rng(0).standard_normal((21, 26)))


def test_block_matching_finds_the_nearest_patches():
    groups = match_patches(PLANE, size=4, stride=3, radius=30, count=5)
    patches = np.lib.stride_tricks.sliding_window_view(PLANE.numpy(), (4, 4)).reshape(-1, 16)
    assert len(groups) == 7 * 9
    for group in groups.tolist():
        assert group == np.square(patches - patches[group[0]]).sum(1).argsort()[:5].tolist()


def test_unchanged_groups_give_back_the_image():
    groups = match_patches(PLANE, size=6, stride=4, radius=3, count=7)
    torch.testing.assert_close(filter_groups(PLANE, 6, groups, lambda stacks, _: stacks), PLANE)


def test_the_weighted_threshold_is_the_limit_of_reweighting():
    values = kept = torch.linspace(1, 40, 30).double()
    for _ in range(500):
        kept = (values - (8 * 50) ** 0.5 / (kept + 1e-12)).clamp_min(0)
    torch.testing.assert_close(weighted_threshold(values, 50), kept)


def test_shearlets_are_a_tight_frame_in_which_an_edge_is_sparse():
    filters = torch.stack(list(shearlet_filters((45, 51))))
    torch.testing.assert_close(filters.square().sum(0), torch.ones(45, 26))
    line = torch.zeros(45, 51).index_fill(1, torch.tensor(20), 1)
    energy = (filters[1:17] * torch.fft.rfft2(line).abs()).square().sum((1, 2))
    assert energy.max() > 0.99 * energy.sum()


def test_pursuit_recovers_sparse_codes():
    atoms = torch.nn.functional.normalize(torch.randn(100, 64, generator=torch.Generator()))
    codes = torch.zeros(3, 100)
    codes[0, [5, 60, 99]], codes[1, 7] = torch.tensor([90.0, -50, 30]), 40
    recovered, residuals = matching_pursuit(atoms, codes @ atoms)
    torch.testing.assert_close(recovered, codes, atol=1e-2, rtol=0)
    assert residuals.abs().max() < 1e-2


def test_the_fuzzy_smoothing_is_the_mean_of_shifted_transforms():
    def transform_and_back(n, shift):
        memberships = np.maximum(1 - abs(np.arange(n) - np.arange(shift, n, 3)[:, None]) / 3, 0)
        return memberships.T @ (memberships / memberships.sum(1, keepdims=True))

    down, across = (np.mean([transform_and_back(n, s) for s in range(3)], 0) for n in PLANE.shape)
    expected = down @ PLANE.numpy() @ across.T
    np.testing.assert_allclose(fuzzy_smoothing(PLANE, 3)[5:-5, 5:-5], expected[5:-5, 5:-5])


@pytest.mark.parametrize(
    "name", ["wnnm", "hosvd", "shearlet", "ksvd", "ftransform", "wavelet", "nlm"]
)
def test_each_beats_the_best_gaussian_filter_in_any_units(name):
    clean = skimage.data.camera()[90:170, 200:281] / 255
    noisy = clean + np.random.default_rng(0).normal(0, 25 / 255, clean.shape)
    best = max(psnr(ndimage.gaussian_filter(noisy, w), clean) for w in np.arange(0.5, 2, 0.05))
    result = ps.get_denoiser(name)(torch.tensor(255 * noisy + 1000)[None, None], 25.0)[0, 0]
    assert psnr((result - 1000) / 255, clean) > best + 0.3


PRIORS = [*sorted(TRAINING_FREE.keys() - {"bm3d"}), *(f"layer {name}" for name in list_layers())]


@pytest.mark.parametrize("name", PRIORS)
@pytest.mark.parametrize("channels", [1, 3])
def test_each_prior_runs_in_each_solver_on_odd_sizes(name, channels, tmp_path):
    physics, y = ps.ShiftVaryingBlur(gaussian(5, 0.7), (13, 11)), photo(13)[:, :11]
    y = np.stack([y, y[::-1], y[:, ::-1]][:channels])
    if name.startswith("layer "):
        new_network(channels, name.split()[1]).save(name := tmp_path / "w")
    for solver in ps.HQSplitting, ps.RED, ps.FISTA:
        restored = solver(physics, name, iterations=2, noise=0.02, screen=False).reconstruct(y)
        assert restored.shape == y.shape
        assert 12 < psnr(restored, y) < 60
