"""Solves and operators inside a user's own torch program."""

import multiprocessing
import subprocess
import sys

import numpy as np
import pytest
import torch

import pnp_sv as ps
from pnp_sv.denoisers.networks.network import Trainable
from tests.helpers import blurred, gaussian, photo

PSF = gaussian(9, 1.2)
NOISE = np.random.default_rng(0).normal(0, 0.01, (32, 32))
Y = torch.tensor(blurred(photo(32), PSF) + NOISE, dtype=torch.float32)[None, None]


def blur():
    return ps.ShiftVaryingBlur(np.array([[PSF, PSF**1.2]]), (32, 32))


@pytest.mark.parametrize("kind", [ps.DPIR, ps.RichardsonLucy])
def test_autocast_does_not_change_a_solve(kind):
    with torch.autocast("cpu"):
        result = kind(blur()).reconstruct(Y)
    torch.testing.assert_close(result, kind(blur()).reconstruct(Y))


def test_gradients_work_after_a_solve_in_inference_mode():
    def gradient(solver):
        y = Y.clone().requires_grad_()
        return torch.autograd.grad(solver.reconstruct(y).square().sum(), y)

    expected = gradient(ps.DPIR(blur()))
    Trainable.bundled.__func__.cache_clear()
    with torch.inference_mode():
        ps.get_denoiser("unrolled", channels=1)
        (solver := ps.DPIR(blur())).reconstruct(Y)
    torch.testing.assert_close(gradient(solver), expected)


@pytest.mark.parametrize("method", ["A", "A_adjoint"])
def test_an_operator_works_under_torch_compile(method):
    compiled = torch.compile(getattr(blur(), method), backend="aot_eager")
    torch.testing.assert_close(compiled(Y), getattr(blur(), method)(Y))


def test_the_default_prior_is_the_same_compiled():
    prior = ps.get_denoiser("unrolled", channels=1)
    compiled = ps.DPIR(blur(), torch.compile(prior, backend="eager")).reconstruct(Y)
    torch.testing.assert_close(compiled, ps.DPIR(blur()).reconstruct(Y))


class Wrapper(torch.nn.Module):
    def __init__(self, prior):
        super().__init__()
        self.prior = prior

    def forward(self, x, sigma):
        return self.prior(x.clone(), sigma)


@pytest.mark.parametrize("wrap", [Wrapper, lambda prior: lambda x, sigma: prior(x, sigma)])
def test_the_default_prior_gives_the_same_result_and_gradient_when_it_is_wrapped(wrap):
    def solve(prior):
        y = torch.tensor(np.asarray(Y), dtype=torch.float32, requires_grad=True)
        x = ps.DPIR(blur(), prior, iterations=5, trade_off=0.2, screen=False).reconstruct(y)
        return x, *torch.autograd.grad(x.square().sum(), y)

    prior = ps.get_denoiser("unrolled", channels=1)
    torch.testing.assert_close(solve(wrap(prior)), solve(prior))


def test_a_function_that_changes_the_image_before_the_default_prior_is_told_so():
    prior = ps.get_denoiser("unrolled", channels=1)
    with pytest.warns(UserWarning, match="changes the image before the default prior"):
        ps.DPIR(blur(), lambda x, sigma: prior(x.flip(-1), sigma).flip(-1)).reconstruct(Y)


def test_gray_that_was_saved_as_rgb_is_the_same_in_blocks():
    y = np.repeat(blurred(photo(200), PSF)[None, :32] + np.tile(NOISE, 7)[:, :200], 3, 0)
    solver = ps.DPIR(ps.ShiftVaryingBlur(PSF, (32, 200)))
    blocks = ps.reconstruct_blocks(solver, y, memory="8MB")
    assert blocks.numblocks[-1] > 1
    result = blocks.compute(scheduler="sync")
    assert np.std(result - solver.reconstruct(y)) < 0.2 * NOISE.std()
    assert np.ptp(result, axis=0).max() < 1e-4


def test_sizes_and_values_past_the_limits_are_named():
    with pytest.raises(ValueError, match=r"e\+59, beyond single precision"):
        ps.DPIR(blur()).reconstruct(1e60 * Y.double())
    with pytest.raises(ValueError, match="2³⁴ voxels"):
        ps.ShiftVaryingBlur(np.ones((1, 1, 1)), (2048, 4096, 4096))


FORKING = """
import multiprocessing, numpy as np, torch, pnp_sv as ps
def solve(seed):
    y = np.random.default_rng(seed).random((200, 200))
    return ps.DPIR(ps.ShiftVaryingBlur(np.ones((3, 3)), y.shape)).reconstruct(y)
torch.set_num_threads(2)
first = solve(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    np.testing.assert_allclose(pool.apply_async(solve, [0]).get(200), first, atol=1e-3)
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_pool_works_after_a_solve_on_two_threads():
    done = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
