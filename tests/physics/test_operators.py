"""What holds for every operator. A new one joins OPERATORS and inherits all of this."""

import pickle

import deepinv
import numpy as np
import pytest
import torch
from deepinv.tests import test_physics as deepinv_tests
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import pnp_sv as ps
from tests.helpers import gaussian, matrix

pytestmark = pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning")
BOUNDARIES = ["open", "zero", "reflect", "circular"]


def grid(rng, shape, k, **settings):
    return ps.ShiftVaryingBlur(
        rng.random((min(shape[0], 3), min(shape[1], 2), *k)), shape, **settings
    )


def scattered(rng, shape, k, **settings):
    return ps.ShiftVaryingBlur(
        rng.random((6, *k)), shape, positions=rng.random((6, 2)) * shape, **settings
    )


def scattering(rng, shape, k, **settings):
    kernels = rng.random((3, *k)) / np.prod(k)
    return ps.ProductConvolution(kernels, rng.random((3, *shape)), **settings)


def gathering(rng, shape, k, **settings):
    return scattering(rng, shape, k, mode="gathering", **settings)


def motion(rng, shape, k, **settings):
    return ps.MaskedMotionBlur(rng.random(k), rng.random(shape), **settings)


def ring(rng, shape, k, **settings):
    psfs = [gaussian(max(k) + 4, 0.8), gaussian(max(k) + 4, 0.8, 1.2)]
    return ps.RingConvolution(psfs, shape, radii=[0, 9], centre=rng.random(2) * shape, **settings)


def neural(rng, shape, k, layers=1, **settings):
    kernels = rng.random((layers, 2, 1, *k)) / np.prod(k) * 2
    maps = rng.random((layers, 2, 1, 3, 4)), rng.random((layers, 2, 1, 2, 2)) + 0.5
    return ps.ShiftVaryingNeuralOperator(kernels, *maps, shape, **settings)


def learned(rng, shape, k, **settings):
    """So many terms on so few nodes that it is applied as a grid."""
    kernels, maps = rng.random((1, 20, 1, *k)) / np.prod(k) / 5, rng.random((1, 20, 1, 3, 2))
    return ps.ShiftVaryingNeuralOperator(kernels, maps, maps[..., :1, :1], shape, **settings)


def deep(rng, shape, k, **settings):
    return neural(rng, shape, (k[0] | 1, k[1] | 1), layers=2, **settings)


def volume(rng, shape, k, **settings):
    psfs = rng.random((2, min(shape[0], 3), min(shape[1], 2), 4, *k))  # Deeper than the stack.
    return ps.ShiftVaryingBlur(psfs, (3, *shape), voxel_size=(0.3, 0.1, 0.1), **settings)


def scattered_volume(rng, shape, k, **settings):
    places = rng.random((6, 3)) * (3, *shape)
    return ps.ShiftVaryingBlur(rng.random((6, 3, *k)), (3, *shape), positions=places, **settings)


IMAGES = [grid, scattered, scattering, gathering, motion, ring, neural, learned, deep]
OPERATORS = [*IMAGES, volume, scattered_volume]
every_operator = pytest.mark.parametrize("build", OPERATORS)


def make(build, shape=(12, 11), k=(4, 5), **settings):
    return build(np.random.default_rng(0), shape, k, **settings)


def noise(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def assert_adjoint(physics, dtype=torch.float64, tolerance=1e-12):
    x, y = noise(2, 2, 3, *physics.shape, dtype=dtype)
    blurred, back = physics.A(x), physics.A_adjoint(y)
    assert blurred.shape == back.shape == x.shape
    assert blurred.dtype == back.dtype == dtype
    assert abs((blurred * y).sum() - (x * back).sum()) < tolerance * x.norm() * y.norm()


@every_operator
@given(
    shape=st.tuples(st.integers(1, 24), st.integers(1, 24)),
    k=st.tuples(st.integers(1, 13), st.integers(1, 13)),
    boundary=st.sampled_from(BOUNDARIES),
)
def test_the_dot_test_holds_for_any_shapes(build, shape, k, boundary):
    assert_adjoint(make(build, shape, k, boundary=boundary))


@every_operator
@pytest.mark.parametrize(
    ("shape", "k"), [((45, 45), 9), ((101, 97), 8), ((17, 19), 19), ((7, 7), 16)]
)
def test_odd_frames_and_psfs_as_large_as_the_frame(build, shape, k):
    assert_adjoint(make(build, shape, (k, k)), torch.float32, 1e-6)


@every_operator
@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_the_adjoint_is_the_transposed_matrix(build, boundary):
    physics = make(build, boundary=boundary)
    np.testing.assert_allclose(
        matrix(physics.A_adjoint, physics.shape), matrix(physics.A, physics.shape).T, atol=1e-12
    )


@every_operator
def test_psf_at_is_the_impulse_response(build):
    physics = make(build, (31, 33))
    at, taps = (1, 14, 17)[-len(physics.shape) :], physics.psf_shape
    impulse = torch.zeros(1, 1, *physics.margin.scene)
    physics.margin.crop(impulse)[..., *at] = 1
    around = [(k // 2, k) for k in taps]
    image, inside = (
        np.pad(a, around) for a in (physics.observe(impulse)[0, 0], np.ones(physics.shape))
    )
    box = tuple(slice(i, i + k) for i, k in zip(at, taps, strict=True))
    np.testing.assert_allclose(physics.psf_at(*at).numpy() * inside[box], image[box], atol=1e-6)


@every_operator
def test_gradients_flow_to_the_image(build):
    physics = make(build)
    x, y = noise(2, 1, 1, *physics.shape)
    with torch.inference_mode():
        physics.A(x)  # What this caches must serve autograd too.
    for forward, back in ((physics.A, physics.A_adjoint), (physics.A_adjoint, physics.A)):
        leaf = x.clone().requires_grad_()
        torch.testing.assert_close(torch.autograd.grad(forward(leaf), leaf, y)[0], back(y))


@every_operator
def test_saving_and_pickling_keep_everything(build, tmp_path):
    physics = make(build, boundary="circular", error=0.01, offset=3.0, report={"sources": 5})
    x = noise(1, 1, *physics.shape)
    expected = physics.A(x)
    physics.save(tmp_path / "scope.safetensors")
    for copy in (
        ps.load_physics(tmp_path / "scope.safetensors"),
        pickle.loads(pickle.dumps(physics)),
        physics.clone(),
    ):
        assert (type(copy), copy.error, copy.offset, copy.report) == (
            type(physics),
            0.01,
            [3.0],
            {"sources": 5},
        )
        assert copy.voxel_size == physics.voxel_size
        torch.testing.assert_close(copy.A(x), expected, rtol=0, atol=1e-14)


@every_operator
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e5])
def test_the_data_step_equals_a_dense_solve_at_any_scale(build, scale):
    physics = make(build)
    z, y = scale * noise(2, 1, 1, *physics.shape)
    dense = matrix(physics.A, physics.shape)
    expected = np.linalg.solve(
        50 * dense.T @ dense + np.eye(len(dense)),
        50 * dense.T @ y.numpy().ravel() + z.numpy().ravel(),
    )
    np.testing.assert_allclose(physics.prox_l2(z, y, 50).ravel(), expected, atol=1e-7 * scale)


def test_the_data_step_has_gradients_for_everything():
    def step(psfs, z, y, gamma):
        return ps.ShiftVaryingBlur(psfs, (5, 4)).prox_l2(z, y, gamma, tol=1e-13)

    inputs = noise(1, 2, 2, 3).abs(), *noise(2, 1, 1, 5, 4), torch.tensor(3.0).double()
    assert torch.autograd.gradcheck(
        step, [x.clone().requires_grad_() for x in inputs], fast_mode=True
    )


def test_the_data_step_says_when_it_has_not_converged():
    with pytest.warns(UserWarning, match="missed its tolerance"):
        make(grid).prox_l2(*noise(2, 1, 1, 12, 11), 1e4, max_iter=1)


def test_a_trained_parameter_is_not_served_from_the_cache():
    psfs = torch.nn.Parameter(noise(3, 3).abs())
    physics, x = ps.ShiftVaryingBlur(psfs, (6, 6), normalize=False), noise(1, 1, 6, 6)
    with torch.no_grad():
        first = physics.A(x)
        psfs *= 2
        torch.testing.assert_close(physics.A(x), 2 * first)


def other_tensors(build):
    """Another operator of the same layout, and the keywords that make ours into it."""
    ours, other = make(build).arguments(), build(np.random.default_rng(1), (12, 11), (4, 5))
    if build is motion:
        return other, {"kernel": other.kernels[0], "mask": other.weights[0]}
    given = {name: other.arguments()[name].flip(0) for name in other.channel_axes}
    return type(other)(**ours | given), given


@every_operator
def test_update_brings_new_psfs_to_every_method_and_keeps_the_noise_model(build):
    physics, (other, given) = make(build), other_tensors(build)
    z, y = noise(2, 1, 1, *physics.shape)
    physics.set_noise_model(deepinv.physics.GaussianNoise(0.1))
    assert not torch.allclose(physics.prox_l2(z, y, 5), other.prox_l2(z, y, 5))
    physics.update(**given, sigma=torch.tensor(0.25), factor=2)
    torch.testing.assert_close(physics.A(z), other.A(z))
    torch.testing.assert_close(physics.prox_l2(z, y, 5), other.prox_l2(z, y, 5))
    at = (1, 3, 4)[-len(physics.shape) :]
    torch.testing.assert_close(physics.psf_at(*at), other.psf_at(*at))
    assert physics.noise_model.sigma == 0.25


@every_operator
def test_keywords_hold_for_one_call(build):
    physics, (other, given) = make(build), other_tensors(build)
    z, y = noise(2, 1, 1, *physics.shape)
    before = physics.A(z)
    for name, arguments in {
        "A": [z],
        "forward": [z],
        "A_adjoint": [y],
        "prox_l2": [z, y, 5],
    }.items():
        result = getattr(physics, name)(*arguments, **given, seed=1)
        torch.testing.assert_close(result, getattr(other, name)(*arguments))
    torch.testing.assert_close(physics.A_dagger(y, **given), other.A_dagger(y))
    torch.testing.assert_close(physics.A(z), before, rtol=0, atol=0)


def test_new_psfs_may_have_another_size_and_take_gradients():
    physics, x = ps.ShiftVaryingBlur(gaussian(3, 1), (9, 9), boundary="zero"), noise(1, 1, 9, 9)
    psf = noise(5, 4).abs().requires_grad_()
    physics.update(psfs=psf)
    expected = signal.convolve(x[0, 0], psf.detach() / psf.detach().sum())[2:11, 2:11]
    np.testing.assert_allclose(physics.A(x).detach()[0, 0], expected, atol=1e-12)
    assert torch.autograd.grad(physics.A(x).square().sum(), psf)[0].all()


@pytest.mark.parametrize(
    ("build", "given", "cause"),
    [
        (grid, {"psfs": torch.ones(4, 1, 3, 3)}, "one position a PSF"),
        (grid, {"psfs": torch.full((6, 3, 3), torch.nan)}, "NaN"),
        (motion, {"weights": torch.ones(2, 12, 11)}, "mask="),
        (grid, {"filter": torch.ones(1, 1, 3, 3)}, "constructor: psfs"),
        (neural, {"psfs": torch.ones(3, 3)}, "constructor: kernels"),
    ],
)
def test_an_update_that_does_not_fit_is_refused_and_changes_nothing(build, given, cause):
    physics, x = make(build), noise(1, 1, 12, 11)
    with pytest.raises(ValueError, match=cause):
        physics.update(**given)
    torch.testing.assert_close(physics.A(x), make(build).A(x))


def test_replaced_tensors_are_not_served_from_the_cache():
    physics, x = ps.ShiftVaryingBlur(np.ones((1, 1)), (6, 6), normalize=False), noise(1, 1, 6, 6)
    for gain in range(2, 50):
        for _ in range(2):  # The second tensor may take the address of the one that was cached.
            physics.psfs = torch.full((1, 1), gain, dtype=torch.float64)
        torch.testing.assert_close(physics.A(x), gain * x)


def test_deepinvs_trainer_measures_through_the_psfs_of_each_sample():
    x, psfs = noise(3, 1, 9, 9).float(), noise(3, 3, 3).abs()
    physics, seen = ps.ShiftVaryingBlur(gaussian(5, 1), (9, 9), boundary="zero"), []

    class Model(torch.nn.Conv2d):
        def forward(self, y, physics, **keywords):
            seen.append((y, physics.psf_at(4, 4)))
            return super().forward(physics.A_adjoint(y))

    model = Model(1, 1, 1)
    samples = deepinv.datasets.TensorDataset(x=x, params={"psfs": psfs})
    deepinv.Trainer(
        model=model,
        physics=physics,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        train_dataloader=torch.utils.data.DataLoader(samples),
        online_measurements=True,
        epochs=1,
        device="cpu",
        save_path=None,
        verbose=False,
    ).train()
    for image, psf, (y, used) in zip(x, psfs / psfs.sum((1, 2), True), seen, strict=True):
        np.testing.assert_allclose(y[0, 0], signal.convolve(image[0], psf, "same"), atol=1e-5)
        np.testing.assert_allclose(used, psf, atol=1e-7)


@every_operator
@pytest.mark.parametrize("device", ["meta", "cuda"])
def test_other_devices(build, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    physics = make(build)
    x = noise(2, 1, *physics.shape, dtype=torch.float32)
    moved = physics.A_adjoint(physics.A(x.to(device)))
    assert (moved.device.type, moved.shape) == (device, x.shape)
    if device == "cuda":
        torch.testing.assert_close(moved.cpu(), physics.A_adjoint(physics.A(x)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("build", IMAGES)
def test_deepinvs_own_operator_tests(build, monkeypatch):
    def find_operator(name, device, imsize=(1, 12, 11)):
        physics = make(build, tuple(imsize[1:]), (3, 3))
        norm = np.linalg.norm(matrix(physics.A, physics.shape), 2) ** 2 if imsize[1] < 20 else None
        return physics, imsize, norm, torch.float32

    monkeypatch.setattr(deepinv_tests, "find_operator", find_operator)
    cpu, rng = torch.device("cpu"), torch.Generator().manual_seed(0)
    deepinv_tests.test_operators_adjointness("ours", cpu, rng)
    deepinv_tests.test_operator_multiscale_wrapper("ours", cpu, rng)
    deepinv_tests.test_operator_cropper("ours", cpu, rng)
    deepinv_tests.test_operators_norm("ours", False, cpu, rng)
    deepinv_tests.test_pseudo_inverse("ours", cpu, rng, True)
    deepinv_tests.test_concatenation("ours", cpu)


def test_in_deepinvs_optimiser_it_reaches_the_tikhonov_solution():
    physics, y = make(grid), noise(1, 1, 12, 11)
    model = deepinv.optim.ADMM(
        data_fidelity=deepinv.optim.L2(),
        prior=deepinv.optim.Tikhonov(),
        lambda_reg=0.5,
        stepsize=2.0,
        max_iter=30,
    )
    dense = matrix(physics.A, physics.shape)
    expected = np.linalg.solve(dense.T @ dense + 0.5 * np.eye(132), dense.T @ y.numpy().ravel())
    np.testing.assert_allclose(model(y, physics).ravel(), expected, atol=1e-5)


@every_operator
def test_check_operator_passes_ours(build):
    assert max(ps.check_operator(make(build)).values()) < 1e-4


@pytest.mark.parametrize(
    ("forward", "adjoint", "fault"),
    [
        (lambda x: x.roll(1, 3), lambda y: y.roll(1, 3), "not the transpose"),
        (lambda x: x, lambda y: 1.01 * y, "not the transpose"),
        (lambda x: x + 1, lambda y: y, "not linear"),
        (lambda x: x[..., 1:], lambda y: y, "A_adjoint returns"),
        (lambda x: x.mul_(2), lambda y: 2 * y, "changes the tensor"),
        (lambda x: x - x.mean(), lambda y: y - y.mean(), "rest of the batch"),
    ],
)
def test_check_operator_names_the_fault(forward, adjoint, fault):
    with pytest.raises(ValueError, match=fault):
        ps.check_operator(deepinv.physics.LinearPhysics(forward, adjoint), (1, 8, 8))
