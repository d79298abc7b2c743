"""The property that defines outputs layer, and what every layer must do to serve as a prior."""

import numpy as np
import pytest
import pywt
import torch
import torch.nn.functional as F

import pnp_sv as ps
from pnp_sv.denoisers.layers import LAYERS
from pnp_sv.denoisers.layers.channel_attention import TransposedAttention
from pnp_sv.denoisers.trainable import list_layers, load_network, new_network
from pnp_sv.training import Schedule, train_denoiser
from pnp_sv.training.denoiser import best_density
from pnp_sv.training.images import Patches
from tests.helpers import photo

X = torch.randn(2, 8, 11, 13, generator=torch.Generator().manual_seed(0))
close = torch.testing.assert_close


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def layer(name):
    return LAYERS[name](8).requires_grad_(False)


def reach(module, x=X):
    """Which output pixels change with the input pixel (4, 4)."""
    other = x.clone()
    other[:, 0, 4, 4] += 3
    return (module(other) - module(x)).abs().amax((0, 1)) > 1e-6


def test_low_rank_is_a_convolution_whose_kernel_has_that_rank():
    first, second = module = layer("lowrank")
    kernel = torch.einsum("rci,orj->ocij", first.weight[..., 0], second.weight[:, :, 0])
    close(module(X), F.conv2d(X, kernel, second.bias, padding=1))
    assert torch.linalg.matrix_rank(kernel.permute(0, 3, 1, 2).reshape(24, 24)) == 4


def test_unit_density_is_plain_convolution_and_zero_density_pointwise():
    module = layer("density")
    close(module(X), F.conv2d(X, module.weight, module.bias, padding=1))
    module.rim.zero_()
    close(module(X), F.conv2d(X, module.weight[..., 1:2, 1:2], module.bias))


def test_the_density_search_starts_at_one_and_finds_the_peak():
    tried = []
    best = best_density(lambda rim: tried.append(rim) or -abs(rim - 0.55), trials=25)
    assert tried[0] == pytest.approx(1)
    assert best == pytest.approx(0.55, abs=0.03)


def test_dynamic_convolution_mixes_its_kernels_by_each_images_shares():
    module = layer("dynamic")
    shares = module.shares(X.mean((2, 3)))
    outputs = F.conv2d(X, module.kernels.weight, module.kernels.bias, padding=1).unflatten(
        1, (4, 8)
    )
    close(module(X), torch.einsum("bk,bkchw->bchw", shares, outputs))
    close(shares.sum(1), torch.ones(2))
    assert not torch.equal(*shares)


def test_zero_offsets_are_plain_convolution_and_whole_ones_a_shift():
    module = layer("deformable")
    plain = F.conv2d(X, module.convolve.weight, module.convolve.bias, padding=1)
    close(module(X), plain)
    module.offsets.bias[::2] = 1
    close(module(X)[:, :, :-1], plain[:, :, 1:])


def test_memberships_sum_to_one_whatever_is_learned():
    module, ones = layer("ftransform"), torch.ones_like(X)
    module.logits.normal_()
    components = module.components(ones)
    close(components, torch.ones_like(components))
    close(module.inverse(components, X), ones)


def test_the_wavelet_starts_as_daubechies_and_stays_invertible():
    module = layer("wavelet")
    np.testing.assert_allclose(module.filters()[0, 0], pywt.Wavelet("db2").rec_lo, atol=1e-6)
    module.angles.normal_()
    module.mix.weight.copy_(torch.eye(32)), module.mix.bias.zero_()
    close(module(X), X)


def test_the_non_local_block_reaches_everywhere_and_ignores_order():
    module, order = layer("nonlocal"), torch.randperm(11 * 13)
    assert reach(module).all()
    close(module(X.flatten(2)[..., order].view_as(X)).flatten(2), module(X).flatten(2)[..., order])


def test_radial_basis_depends_on_distances_to_its_centres():
    module = layer("rbf")
    distances = torch.cdist(X.flatten(2).mT, module.centres[None])
    close(module(X).flatten(2).mT, module.weights(torch.exp(-(distances**2) / 8)))


def test_the_kernel_layer_is_a_gaussian_kernel_between_unit_patches():
    module, patches = layer("kernel"), F.unfold(X, 3, padding=1).mT
    distances = torch.cdist(
        F.normalize(patches, dim=2), F.normalize(module.filters.flatten(1))[None]
    )
    expected = patches.norm(dim=2, keepdim=True) * torch.exp(-(distances**2) / 2)
    close(module.similarities(X).flatten(2).mT, expected)


@pytest.mark.parametrize(("name", "equivariant"), [("conv", True), ("coordconv", False)])
def test_coordconv_breaks_shift_equivariance(name, equivariant):
    module = layer(name)
    shifted, plain = module(X.roll(3, 3))[..., 4:-1], module(X)[..., 1:-4]
    assert torch.allclose(shifted, plain, atol=1e-5) == equivariant


def test_window_attention_equals_torchs_within_a_window_and_stays_there():
    module = layer("window")
    module.biases.zero_()
    assert torch.equal(reach(module), F.pad(torch.ones(6, 6, dtype=bool), (0, 7, 0, 5)))
    reference = torch.nn.MultiheadAttention(8, 4, batch_first=True).requires_grad_(False)
    reference.in_proj_weight, reference.in_proj_bias = module.embed[1].parameters()
    reference.out_proj.load_state_dict(module.output.state_dict())
    tokens = module.embed[0](X)[..., 6:, 6:12].flatten(2).mT  # A window that the border cuts.
    close(module(X)[..., 6:, 6:12].flatten(2).mT, reference(tokens, tokens, tokens)[0])


def test_channel_and_spatial_attention_only_reweights():
    module = layer("channel-spatial")
    weights = (module(X) / module.convolve(X)).flatten(2)
    assert torch.linalg.matrix_rank(weights, rtol=1e-4).tolist() == [1, 1]
    assert weights.std(1).min() > 0 < weights.std(2).min()


def test_transposed_attention_follows_its_formula_head_by_head():
    module, x = TransposedAttention(64), torch.randn(2, 64, 5, 7)
    module.temperature.data = torch.tensor([3.0, 9])
    query, key, value = (project(x).reshape(2, 2, 32, 35) for project in module.inputs)
    scores = (
        F.normalize(query, dim=3) @ F.normalize(key, dim=3).mT * module.temperature.view(2, 1, 1)
    )
    close(module(x), module.output((scores.softmax(3) @ value).reshape(x.shape)))


def test_learned_thresholds_remove_noise_and_keep_structure():
    values = torch.linspace(0.1, 200, 36)[None]
    thresholds = new_network(layer="svt").thresholds(values, 50)
    assert ((thresholds >= 0) & (thresholds <= values)).all()
    assert thresholds[0, 1] > 0.95 * values[0, 1]
    assert thresholds[0, -1] < 0.01 * values[0, -1]


@pytest.fixture(scope="module")
def patches():
    patches = Patches({"photo": photo(40)[None]}, channels=1, size=16, scenes=0)
    patches.validation = [patches.draw(np.random.default_rng(0), 4)]
    return patches


@pytest.mark.parametrize("name", list_layers())
def test_each_layer_learns_and_opens_from_its_file(name, patches, tmp_path):
    schedule, scores = Schedule(steps=15, warmup=1, learning_rate=0.01, report_every=1), []
    network = train_denoiser(
        patches,
        tmp_path / "w",
        schedule,
        layer=name,
        search=1,
        callback=lambda r: scores.append(r.score),
    )
    assert scores[-1] > scores[0]
    assert all(parameter.grad.any() for parameter in network.parameters())
    x = torch.tensor(photo(21)).float()[None, None, :, :19]
    close(ps.get_denoiser(tmp_path / "w")(x, 0.1), network(x, 0.1), atol=2e-3, rtol=0)
    new_network(3, name).start_from(load_network(tmp_path / "w"))


@pytest.mark.parametrize("name", list_layers())
def test_each_layer_trains_in_mixed_precision(name):
    network, x = new_network(3, name), torch.rand(2, 3, 20, 20)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = network(x, 0.1)
    close(mixed.float(), network(x, 0.1), atol=0.01, rtol=0)
    mixed.square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_learned_thresholds_can_be_kept_in_bfloat16():
    network, x = new_network(1, "svt"), torch.rand(1, 1, 20, 20).bfloat16()
    expected = network(x.float(), 0.125)
    close(network.bfloat16()(x, 0.125), expected.bfloat16(), atol=0.02, rtol=0)


def test_an_unknown_layer_is_refused_with_the_known_ones(run):
    run("train", "denoiser", "--layer", "cordconv", "-o", "w", refused="coordconv")
