"""The compiled kernels against torch's own operations, on this processor and on narrower ones."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.base.allocation import reusing_memory, uninitialised
from pnp_sv.kernels import compiler, pointwise, smoothing
from pnp_sv.kernels.cells import shuffle, unshuffle
from pnp_sv.kernels.compiler import can_use_kernels, torch_only
from pnp_sv.kernels.convolution import convolve, keeping_weights, upsample_onto
from pnp_sv.physics.engines import fused, strips
from tests.helpers import blurred

pytestmark = [
    pytest.mark.filterwarnings("ignore::pnp_sv.physics.PSFWarning"),
    pytest.mark.skipif(
        not can_use_kernels(torch.ones(1)), reason="this build of torch has no OpenMP"
    ),
]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_near(result, expected, share=2e-5):
    for actual, true in zip(result, expected, strict=True):
        atol = share * true.abs().max().item()
        torch.testing.assert_close(actual, true, atol=atol, rtol=0, check_dtype=False)


@pytest.fixture(params=[(16, 32), (8, 16), (4, 32)], ids=["avx512", "avx2", "neon"])
def any_machine(request, monkeypatch):
    """This processor, with the vectors and the registers of another."""
    lanes, registers = request.param
    other = compiler.machine()._replace(lanes=lanes, registers=registers)
    for module in compiler, fused, pointwise, smoothing:
        monkeypatch.setattr(module, "machine", lambda: other)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("shape", "outputs"), [((2, 32, 23, 18), 48), ((1, 4, 1, 3), 20), ((2, 16, 3, 9, 6), 16)]
)
def test_a_convolution_and_its_gradients(any_machine, threads, shape, outputs):
    taps, out = (3,) * (len(shape) - 2), (shape[0], outputs, *shape[2:])
    given = [random(*shape), random(outputs, shape[1], *taps), random(outputs), random(*out)]
    x, w, b, skip = single = [part.clone().requires_grad_() for part in given]
    result = convolve(x, w, b, slope=0.1, onto=skip)
    x, w, b, skip = exact = [part.double().requires_grad_() for part in given]
    expected = skip + (F.conv2d, F.conv3d)[len(taps) - 2](F.leaky_relu(x, 0.1), w, b, padding=1)
    assert_near([result, convolve(*given[:3], slope=0.1, onto=given[3].clone())], [expected] * 2)
    pull = random(*out, seed=1)
    assert_near(
        torch.autograd.grad(result, single, pull), torch.autograd.grad(expected, exact, pull)
    )


@torch.no_grad()
def test_kept_weights_follow_their_parameter():
    x, weight = random(1, 16, 6, 6), torch.nn.Parameter(random(16, 16, 3, 3))
    with keeping_weights():
        for _ in range(2):
            results = [convolve(x, weight), convolve(x, weight)]
            assert_near(results, [F.conv2d(x, weight, padding=1)] * 2)
            weight.add_(1)


@pytest.mark.parametrize("shape", [(2, 3, 6, 22), (1, 1, 2, 2), (2, 2, 4, 6, 18)])
@pytest.mark.parametrize("route", [nullcontext, torch_only])
def test_cells_hold_the_pixels_of_each_square_or_cube(threads, shape, route):
    x = random(*shape).requires_grad_()
    corners = itertools.product([slice(0, None, 2), slice(1, None, 2)], repeat=x.ndim - 2)
    expected = torch.stack([x[:, :, *corner] for corner in corners], 2).flatten(1, 2)
    pull = random(*expected.shape, seed=1)
    with route():
        cells = unshuffle(x)
        assert torch.equal(cells, expected)
        assert torch.equal(shuffle(cells), x)
        assert torch.equal(*(torch.autograd.grad(c, x, pull)[0] for c in (cells, expected)))


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    def large():
        return uninitialised((2**21,), torch.ones(()))

    with reusing_memory():
        view = large().fill_(7)[5:]
        other = large().fill_(1)
        assert (view == 7).all()
        del view
        assert (large() == 7).all()
        assert (other == 1).all()


def test_upsampling_is_a_transposed_convolution():
    x, weight, skip = random(2, 24, 5, 7), random(24, 16, 2, 2), random(2, 16, 10, 14)
    expected = skip + F.conv_transpose2d(x.double(), weight.double(), stride=2)
    assert_near([upsample_onto(x, weight, skip)], [expected])


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x,
        lambda x: x[..., 3:-2, 1:],
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.mT,
    ],
    ids=["contiguous", "cropped", "channels last", "transposed"],
)
def test_a_fused_formula_equals_the_same_in_double_precision(any_machine, threads, arrange):
    calls = []

    def formula(x, level, number):
        calls.append(type(x))
        mixed = x.lerp(level, number).clamp(-1, 2) / (1 + x.abs().sqrt())
        return mixed, x.tanh() * level.sigmoid(), x.square().copysign(level + 9).sum()

    x, level = arrange(random(2, 20, 53, 47)), random(2, 1, 1, 1, seed=1)
    results = pointwise.pointwise(formula)(x, level, 0.3)
    assert torch.Tensor not in calls
    assert_near(results, formula(x.double(), level.double(), 0.3), share=2e-6)


def test_fused_exponentials_and_logarithms_hold_over_the_range_of_floats():
    exponents = torch.linspace(-86, 87, 2**16).view(64, -1)
    powers = exponents.double().exp()
    results = pointwise.pointwise(lambda a, b: (a.exp(), b.log()))(exponents, powers.float())
    torch.testing.assert_close(results[0].double(), powers, rtol=1e-5, atol=0)
    torch.testing.assert_close(results[1], exponents, rtol=3e-7, atol=3e-7)


def test_a_fused_formula_passes_on_nan_and_gradients():
    formula = pointwise.pointwise(lambda x: (1 + x.clamp(0, 1).exp()).log())
    x = random(256, 256)
    x[3, 4] = torch.nan
    assert formula(x).isnan().equal(x.isnan())
    x = torch.full((256, 256), 0.5, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(formula(x).sum(), x)[0], x.sigmoid())


def test_a_box_mean_is_scipys():
    image = random(2, 9, 40, 70).numpy()
    expected = ndimage.uniform_filter(image, 15, axes=(1, 2, 3))
    np.testing.assert_allclose(smoothing.box_mean(image, 7), expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1, 64), (2, 37, 65), (2, 5, 9, 131)])
@pytest.mark.parametrize("width", [0.4, 2.5, 50])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-14)])
def test_a_gaussian_filter(any_machine, threads, monkeypatch, shape, width, dtype, tolerance):
    image = random(*shape).to(dtype)
    expected = ndimage.gaussian_filter(image.double(), (0, *[width] * len(shape[1:])), truncate=3)
    smoothing.smooth(image, 1)  # The kernel's self-test needs torch's route.
    monkeypatch.delattr(smoothing, "_by_torch")
    np.testing.assert_allclose(smoothing.smooth(image, width), expected, rtol=0, atol=tolerance)


def test_a_result_in_memory_from_numpy_is_an_ordinary_tensor():
    x, w = random(1, 16, 256, 257), random(16, 16, 3, 3).requires_grad_()
    result = convolve(x, w).relu_()
    assert result.data_ptr() % 64 == 0
    assert result.is_contiguous(memory_format=torch.channels_last)
    expected = F.conv2d(x, w, padding=1).relu()
    assert_near([result], [expected])
    gradients = [torch.autograd.grad(y.square().sum(), w) for y in (result, expected)]
    assert_near(*gradients, share=1e-3)


def test_a_convolution_has_second_derivatives():
    def curvature(dtype):
        x, w = (
            part.to(dtype).requires_grad_() for part in (random(1, 16, 5, 6), random(16, 16, 3, 3))
        )
        (slope,) = torch.autograd.grad(
            convolve(x, w, slope=0.1).square().sum(), x, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), (x, w))

    assert_near(curvature(torch.float32), curvature(torch.float64))


def test_a_convolution_follows_a_change_of_its_weights():
    x, w = random(1, 16, 5, 6), torch.nn.Parameter(random(16, 16, 3, 3))
    with torch.no_grad():
        before = convolve(x, w)
        w.data.mul_(2)
        assert_near([convolve(x, w)], [2 * before])


def test_features_that_do_not_fit_a_kernel_are_refused():
    with pytest.raises(ValueError, match="for a kernel of"):
        convolve(random(1, 32, 5, 6), random(16, 16, 3, 3))


FIELDS = [
    ((5, 4), (1, 2)),
    ((3, 4, 2, 7, 6), (50, 61)),
    ((2, 9, 9, 8), (37, 150)),
    ((2, 2, 2, 5, 7, 6), (9, 20, 33)),
    ((3, 1, 1, 2, 9, 3, 3), (4, 35, 5)),
]


@pytest.mark.parametrize(("psfs", "shape"), FIELDS)
def test_the_fused_blur_equals_that_of_torch(any_machine, threads, monkeypatch, psfs, shape):
    monkeypatch.setattr(strips, "batch_pixels", lambda device: 5000)  # Several bands.
    physics, x = ps.ShiftVaryingBlur(random(*psfs).abs(), shape), random(2, 2, *shape)

    def results(path):
        with path:
            inverse = physics.squared_mtf(x).inverse(torch.tensor(0.01))
            return physics.A(x), physics.A_adjoint(x), inverse(x)

    assert isinstance(physics.engine(x), fused.FusedStripEngine)
    assert_near(results(nullcontext()), results(torch_only()))


@pytest.mark.parametrize("size", [8, 16, 32, 24, 40, 168, 176, 512, 600, 1232])
def test_transforms_of_every_radix(size):
    assert strips.strip_length(size) == size
    psf, x = random(3, 3).abs().numpy(), random(size - 2, size - 2).abs()
    result = ps.ShiftVaryingBlur(psf, x.shape, normalize=False).A(x[None, None])
    assert_near(result[0], [torch.from_numpy(blurred(x.double().numpy(), psf))])


def test_the_fused_blur_carries_gradients_and_refuses_other_shapes():
    physics = ps.ShiftVaryingBlur(random(2, 2, 5, 4).abs(), (12, 9))
    x, pull = random(1, 1, 12, 9).requires_grad_(), random(1, 1, 12, 9, seed=1)
    assert_near(torch.autograd.grad(physics.A(x), x, pull), [physics.A_adjoint(pull.double())])
    assert_near(torch.vmap(physics.A)(x[None].detach()), [physics.A(x.double())])
    with pytest.raises(ValueError, match=r"got a tensor of \(1, 1, 12, 9\)"):
        physics.observe(x)


def test_the_default_dtype_of_torch_does_not_reach_the_kernels():
    physics, x = ps.ShiftVaryingBlur(random(2, 2, 5, 4).abs(), (12, 9)), random(1, 1, 12, 9)
    torch.set_default_dtype(torch.float64)
    try:
        result = physics.A(x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_near([result], [physics.A(x.double())])


def test_threads_of_the_user_can_share_an_operator():
    physics = ps.ShiftVaryingBlur(random(3, 3, 9, 9).abs(), (90, 80))
    images = random(16, 1, 1, 90, 80)
    with ThreadPoolExecutor(4) as pool:
        assert_near(pool.map(physics.A, images), map(physics.A, images.double()))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems keep caches elsewhere")
def test_a_cache_that_is_damaged_or_cannot_be_written_does_no_harm(tmp_path):
    program = (
        "import torch; from pnp_sv.kernels.convolution import convolve\n"
        "print(convolve(torch.ones(1, 16, 3, 3), torch.ones(16, 16, 3, 3))[0, 0, 1, 1].item())"
    )

    def run(cache):
        environment = os.environ | {"XDG_CACHE_HOME": str(cache)}
        done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
        assert np.isclose(float(done.stdout), 16 * 9), done.stderr
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    kept = run(tmp_path)
    for path, code in kept.items():
        path.write_bytes(code[:-100])
    assert run(tmp_path) == kept
    assert run(next(iter(kept))) == kept


FAULTY = """
import sys, numpy as np, pnp_sv as ps
from pnp_sv.kernels import compiler, convolution, winograd
from pnp_sv.physics.engines.fused import FusedStripEngine
def broken(*arguments, **constants):
    raise OSError("no executable memory")
{fault}
y = np.random.default_rng(0).random((40, 40)).cumsum(0)
solver = ps.DPIR(ps.ShiftVaryingBlur(np.ones((3, 3)), y.shape))
result = solver.reconstruct(y)
with compiler.torch_only():
    np.testing.assert_allclose(result, solver.reconstruct(y), atol=2e-3)
"""


@pytest.mark.parametrize(
    "fault",
    [
        "sys.modules['llvmlite.binding'] = None",
        "good = FusedStripEngine.run_kernels\n"
        "FusedStripEngine.run_kernels = lambda *a: 1.01 * good(*a)",
        "good = convolution._by_kernel\n"
        "convolution._by_kernel = lambda *a, **k: good(*a, **k).flip(-1)",
        # The checks pass, and a later kernel cannot be compiled.
        "convolution._convolutions_work(2); good = compiler._compiled\n"
        "compiler._compiled = lambda w, *a: (broken if w.__name__ == 'convolve' else good)(w, *a)",
    ],
)
def test_kernels_that_fail_or_are_wrong_give_way_to_torch(fault):
    program = FAULTY.format(fault=fault)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("the compiled kernels do not work here") == 1


def test_one_switch_turns_them_off_on_workers_too(monkeypatch):
    y = random(40, 40).cumsum(0).numpy()
    solver = ps.DPIR(ps.ShiftVaryingBlur(np.ones((3, 3)), y.shape))
    expected, calls = solver.reconstruct(y), []
    monkeypatch.setattr(compiler.Kernel, "__call__", lambda *a, **k: calls.append(a))
    with monkeypatch.context() as patch:
        patch.setenv("PNP_SV_KERNELS", "0")
        here, lazy = solver.reconstruct(y), ps.reconstruct_blocks(solver, y)
    for result in here, lazy.compute():  # The workers' environment lacks the variable.
        np.testing.assert_allclose(result, expected, atol=5e-3)
    assert not calls
