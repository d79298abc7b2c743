import logging
from pathlib import Path

import numpy as np
import pytest
import torch

import pnp_sv as ps
from pnp_sv.evaluation import problem, psnr
from pnp_sv.networks import Restorer, TrainedNetwork
from pnp_sv.networks.refiner import KernelBasisAttention
from pnp_sv.networks.restorer import NETWORKS
from pnp_sv.training import Schedule, SimulatedPairs, train_shivanet
from tests.helpers import apply, lens_blur, observe, photo

PHYSICS = lens_blur(32)
SHARP, Y = observe(PHYSICS, photo(48), noise=0.005)
CHECKPOINT = Path(__file__).parents[2] / "benchmarks/checkpoints/shivanet-thesis-f5.safetensors"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("network") / "net.safetensors"
    pairs = SimulatedPairs([PHYSICS], {"photo": photo(64)[None]}, noise=0.005, scenes=0)
    train_shivanet(PHYSICS, pairs, path, Schedule(steps=4))
    return path


@pytest.mark.parametrize(("shape", "k"), [((24, 27), (7, 7)), ((16, 20), (6, 5)), ((5, 6), (9, 8))])
def test_the_wiener_stage_starts_as_its_closed_form(shape, k):
    rng = np.random.default_rng(0)
    psfs = rng.random((2, 3, *k)) ** 4
    physics = ps.ShiftVaryingBlur.rebuild({"psfs": psfs, "shape": shape, "boundary": "circular"})
    y = rng.standard_normal(shape)
    bank = Restorer.for_operator(physics).wiener
    filtered = bank(torch.tensor(y).float()[None, None])[0].detach()
    for result, cell in zip(filtered, np.ndindex(4, 4), strict=True):
        psf, kernel = physics.psf_at(*((np.add(cell, 0.5) / 4) * shape - 0.5)), np.zeros(shape)
        for i, j in np.ndindex(k):
            kernel[(i - k[0] // 2) % shape[0], (j - k[1] // 2) % shape[1]] += psf[i, j]
        H = np.fft.fft2(kernel)
        expected = np.fft.ifft2(H.conj() * np.fft.fft2(y) / (abs(H) ** 2 + 0.01)).real
        np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.parametrize("k", [6, 7])
def test_padding_moves_nothing_and_leaves_the_middle_as_it_is(k):
    psf, y = np.zeros((k, k)), torch.zeros(1, 1, 41, 42)
    psf[3, 2:5], psf[4, 3], y[..., 20, 23] = [1, 5, 0.5], 1, 1
    padded, circular = (
        Restorer.for_operator(ps.ShiftVaryingBlur(psf, (41, 42), boundary=boundary)).wiener(y)
        for boundary in ("open", "circular")
    )
    torch.testing.assert_close(padded, circular, atol=1e-4, rtol=0)


def test_the_thesis_preset_gives_every_parameter_a_gradient_at_full_size():
    physics = lens_blur(256)
    network, x = (
        Restorer.for_operator(physics, preset="thesis"),
        torch.tensor(photo(256))[None, None],
    )
    stages = [*network.refiner.encoders, network.refiner.middle, *network.refiner.decoders]
    assert [len(stage) for stage in stages] == [4, 4, 4, 8, 1, 8, 4, 4, 4]
    x = x.float()
    (network(physics.A(x), physics.A(torch.ones_like(x))) - x).square().mean().backward()
    for name, parameter in network.named_parameters():
        assert 0 < parameter.grad.abs().max() < np.inf, name


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", NETWORKS)
def test_each_network_takes_odd_frames_at_any_gain_and_level(name, channels):
    physics = lens_blur(21, boundary="zero")
    network = Restorer.for_operator(physics, name=name, channels=channels)
    x = torch.tensor(photo(21)).float().expand(2, channels, -1, -1)
    y, flat = physics.A(x), physics.A(torch.ones_like(x[:1]))
    result = network(y, flat)
    torch.testing.assert_close((network(physics.A(50 * x + 3), flat) - 3) / 50, result)
    with torch.autocast("cpu", torch.bfloat16):
        assert psnr(network(y, flat).detach(), result.detach()) > 40


def test_kernel_basis_attention_gives_each_pixel_its_own_kernel():
    layer, x, shares = KernelBasisAttention(8, 3), torch.randn(1, 8, 5, 6), torch.randn(1, 3, 5, 6)
    bases = layer.bases.view(2, 4, 3, 3, 4, 3).permute(5, 0, 4, 1, 2, 3).flatten(1, 2)
    result = layer(x, shares)
    for row, col in np.ndindex(5, 6):
        coefficients = shares[0, :, row, col]
        kernels, bias = torch.tensordot(coefficients, bases, 1), layer.bias.weight @ coefficients
        expected = torch.conv2d(x, kernels, bias, padding=1, groups=2)
        torch.testing.assert_close(result[..., row, col], expected[..., row, col])


def test_it_follows_the_rules_for_arrays_and_units(weights):
    restore = ps.ShiVaNet(PHYSICS, weights=weights).reconstruct
    restored = restore(Y)
    assert psnr(restored, SHARP) > psnr(Y, SHARP) + 1
    assert restored.sum() == pytest.approx(Y.sum(), rel=0.01)
    np.testing.assert_array_equal(restore(Y), restored)
    np.testing.assert_allclose(restore(Y * 1e-6) * 1e6, restored, atol=1e-4)
    counts = restore(np.round(40000 * Y).astype(np.uint16))
    assert counts.dtype == np.float32
    assert psnr(counts / 40000, restored) > 60
    assert restore(np.stack([Y, Y.T, Y], -1)).shape == (32, 32, 3)
    batch = restore(torch.from_numpy(np.stack([Y.T, Y])[:, None]))
    np.testing.assert_array_equal(batch[1, 0], restored)
    holed = Y.copy()
    holed[5, 7], holed[20, 9] = np.nan, 400
    assert psnr(restore(holed), SHARP) > psnr(restored, SHARP) - 0.3
    np.testing.assert_allclose(restore(apply(PHYSICS, np.full((32, 32), 700.0))), 700, rtol=1e-3)


def test_it_never_runs_untrained(run):
    with pytest.raises(ValueError, match="untrained"):
        ps.ShiVaNet(PHYSICS)
    PHYSICS.save("scope.safetensors")
    ps.write_image("y.tif", Y)
    command = [
        "deblur",
        "y.tif",
        "--psf",
        "scope.safetensors",
        "--solver",
        "shivanet",
        "-o",
        "x.tif",
    ]
    run(*command, refused="untrained")
    run(*command, "--weights", "scope.safetensors", refused="holds a saved operator")


@pytest.mark.parametrize(
    "other", [lens_blur(32, widen=1.05), lens_blur(32, boundary="zero"), lens_blur(40)]
)
def test_another_operator_is_refused_unless_the_user_insists(weights, other):
    with pytest.raises(ValueError, match="another operator"):
        ps.ShiVaNet(other, weights)
    with pytest.raises(ValueError, match="another operator"):
        ps.ShiVaNet(PHYSICS, weights).through(other)
    y = apply(other, photo(other.shape[0]))
    assert ps.ShiVaNet(other, weights, any_operator=True).reconstruct(y).shape == y.shape


def test_the_same_blur_in_another_form_is_accepted(weights):
    same = ps.ProductConvolution.from_blur(PHYSICS, rank=4)
    expected = ps.ShiVaNet(PHYSICS, weights).reconstruct(Y)
    assert psnr(ps.ShiVaNet(same, weights).reconstruct(Y), expected) > 50


def test_more_noise_than_in_training_is_pointed_out(weights, caplog):
    with caplog.at_level(logging.WARNING):
        ps.ShiVaNet(PHYSICS, weights).reconstruct(Y)
        assert not caplog.text
        ps.ShiVaNet(PHYSICS, weights).reconstruct(observe(PHYSICS, photo(48), noise=0.05)[1])
    assert "trained for 0.005" in caplog.text


def test_a_module_of_the_users_is_a_solver_and_is_left_as_it_was():
    module = torch.nn.Dropout()
    restored = ps.ShiVaNet(PHYSICS, network=module).reconstruct(300 * Y)
    np.testing.assert_allclose(restored, 300 * Y, rtol=0.01)
    assert module.training
    with pytest.raises(ValueError, match="returned Tensor of shape"):
        ps.ShiVaNet(PHYSICS, network=torch.nn.AvgPool2d(2)).reconstruct(Y)


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        ([[0, 0, 0], [0, 1, 0], [0, 0, 0]], None),
        ([[0, -0.3, 0], [-0.3, 2.2, -0.3], [0, -0.3, 0]], None),
        ([[0, 0, 0], [0, 0, 0], [0, 0, 1]], "less like the measurement"),
        ([[4, -8, 4], [-8, 17, -8], [4, -8, 4]], "the noise, amplified"),
    ],
)
def test_a_result_that_is_worse_than_the_input_is_pointed_out(kernel, cause, caplog):
    module = torch.nn.Conv2d(1, 1, 3, padding=1, bias=False, padding_mode="replicate")
    module.weight.data[0, 0] = torch.tensor(kernel)
    restored = ps.ShiVaNet(PHYSICS, network=module).reconstruct(Y)
    assert (psnr(restored, SHARP) < psnr(Y, SHARP) - 0.1) == bool(cause)
    assert cause in caplog.text if cause else not caplog.text


@pytest.mark.parametrize(("noise", "gain"), [(1e-4, 8.6), (0.01, 5)])
def test_the_checkpoint_restores_the_thesis_problem(noise, gain, caplog):
    case, scene = problem("thesis-f5"), photo(256)
    sharp, y = case.measure(scene, noise=noise)
    assert CHECKPOINT.stat().st_size < 10e6
    assert TrainedNetwork.load(CHECKPOINT).noise == 0.04
    assert psnr(ps.ShiVaNet(case.physics, CHECKPOINT).reconstruct(y), sharp) > psnr(y, sharp) + gain
    assert "network" not in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_cuda_agrees_with_the_cpu(weights):
    cpu, cuda = (ps.ShiVaNet(PHYSICS, weights, device=d).reconstruct(Y) for d in ("cpu", "cuda"))
    assert psnr(cuda, cpu) > 45
