"""Gradients of whole solves, against central differences."""

import logging

import deepinv
import numpy as np
import pytest
import torch

import pnp_sv as ps
from pnp_sv.networks import Restorer
from pnp_sv.registry import SOLVERS, make_solver
from tests.helpers import gaussian, photo

SIDE = 32
PSFS = torch.tensor(np.array([[gaussian(7, r, c) for c in (0.8, 1.3)] for r in (0.9, 1.2)]))
# Like photon noise, the variance from the operator's error is held constant, and so is a misfit.
EXACT = {"noise": 0.01, "skip": "operator_error,misfit", "dtype": torch.float64}


def noise(shape, seed):
    return torch.tensor(np.random.default_rng(seed).standard_normal(shape))


def blur(psfs=PSFS, **settings):
    return ps.ShiftVaryingBlur(psfs, (SIDE, SIDE), **settings)


def measured(physics, scene=None):
    scene = torch.tensor(photo(SIDE))[None, None] if scene is None else scene
    y = physics.A(scene).detach()
    return y + 0.01 * noise(y.shape, 0)


def agrees(restore, at, direction=None, step=1e-6):
    """Along one direction. The image is the same with gradients as without."""
    direction = noise(at.shape, 1) if direction is None else direction
    leaf = at.clone().requires_grad_()
    image = restore(leaf)
    probe = noise(image.shape, 2)
    (gradient,) = torch.autograd.grad((image * probe).sum(), leaf)
    with torch.no_grad():
        torch.testing.assert_close(image, restore(at), rtol=0, atol=1e-6)
        slope = (restore(at + step * direction) - restore(at - step * direction)) / (2 * step)
    # The probe is white, so the slope's norm is the typical size of the product.
    assert slope.norm() > 0
    assert abs((gradient * direction).sum() - (slope * probe).sum()) < 2e-3 * slope.norm()


def solver(name, physics, **settings):
    if name == "shivanet":
        torch.manual_seed(0)
        settings["network"] = Restorer.for_operator(blur(), adaptive=True)
    return make_solver(name, physics, **EXACT | settings)


@pytest.mark.parametrize("boundary", ["open", "zero"])
@pytest.mark.parametrize("name", SOLVERS)
def test_each_solver_carries_the_gradients_of_y_and_of_the_psfs(name, boundary):
    y, step = measured(physics := blur(boundary=boundary)), 1e-7
    agrees(solver(name, physics).reconstruct, y, step=step)
    if (name, boundary) != ("shivanet", "open"):  # A network sees only the flat field of A.
        agrees(
            lambda psfs: solver(name, blur(psfs, boundary=boundary)).reconstruct(y),
            PSFS,
            PSFS * noise(PSFS.shape, 3),
            step,
        )


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("kind", ["seidel", "zernike"])
def test_a_lens_gets_the_gradient_of_its_coefficients(kind, centred):
    def physics(c):
        if kind == "seidel":
            lens = ps.SeidelLens(defocus=c[0], coma=c[1])
        else:
            lens = ps.ZernikeLens(terms={(2, 0): c[None, :1] / 3, (3, 1): c[:, None] / 5})
        return ps.ShiftVaryingBlur.from_lens(
            lens, (SIDE, SIDE), grid=(2, 2), psf_size=11, centred=centred
        )

    at = torch.tensor([0.3, 0.4], dtype=torch.float64)
    y = measured(physics(at))
    agrees(lambda c: ps.DPIR(physics(c), **EXACT).reconstruct(y), at)


@pytest.mark.parametrize("name", ["dpir", "hqs", "red", "fista", "rl"])
def test_a_prior_gets_the_gradient_of_its_weights_even_in_a_closure(name):
    def restore(kernel):
        def prior(x, sigma):
            return x + sigma * torch.conv2d(x, kernel, padding=1).tanh()

        return solver(name, blur(), denoiser=prior, iterations=3).reconstruct(measured(blur()))

    agrees(restore, 0.1 * noise((1, 1, 3, 3), 4))


def test_the_bundled_network_gets_the_gradient_of_its_weights():
    denoiser, y = ps.get_denoiser("unrolled", 1).double(), measured(blur())
    head = denoiser.network.head
    first = head.bias.data
    del head.bias

    def restore(bias):
        head.bias = bias
        return ps.DPIR(blur(), denoiser, **EXACT).reconstruct(y)

    agrees(restore, first, step=1e-7)


@pytest.mark.parametrize("last", [False, True])
def test_channels_with_psfs_of_their_own_and_masked_pixels(last):
    psfs = torch.stack([PSFS, PSFS.flip(0)], 2)
    y = measured(blur(psfs), torch.tensor(np.stack([photo(SIDE), photo(SIDE).T]))[None])
    y = y[0].movedim(0, -1) if last else torch.cat([y, y + 0.2])
    mask = noise(y.shape, 5) < 2

    def restore(y, psfs):
        return solver("dpir", blur(psfs), screen=False).reconstruct(y, weights=mask)

    agrees(lambda y: restore(y, psfs), y, step=1e-7)
    agrees(lambda psfs: restore(y, psfs), psfs, psfs * noise(psfs.shape, 3), 1e-7)


@pytest.mark.parametrize("name", ["dpir", "rl"])
def test_a_volume(name):
    psf = torch.tensor(np.multiply.outer([0.2, 0.6, 0.2], gaussian(5, 1, 1)))
    scene = torch.tensor(np.stack([photo(24)[k : k + 16, :16] for k in range(6)]))[None, None]
    y = measured(ps.ShiftVaryingBlur(psf, (6, 16, 16)), scene)

    def restore(y, psf):
        return solver(name, ps.ShiftVaryingBlur(psf, (6, 16, 16)), iterations=3).reconstruct(y)

    agrees(lambda y: restore(y, psf), y, step=1e-7)
    agrees(lambda psf: restore(y, psf), psf, psf * noise(psf.shape, 3), 1e-7)


def test_a_mosaic_and_an_operator_of_deepinv():
    scene = torch.tensor(np.stack([photo(SIDE) * gain for gain in (1, 0.8, 0.6)]))[None]
    kernel = deepinv.physics.Blur(PSFS[:1, :1], padding="circular")
    # Without a preconditioner, a data step that is cut short amplifies rounding.
    for physics, accuracy in [(ps.Mosaic(blur(), "RGGB"), 0.1), (kernel, 1e-10)]:
        restore = solver(
            "hqs", physics, denoiser="tv", rhos=[0.1] * 3, accuracy=accuracy
        ).reconstruct
        agrees(restore, measured(physics, scene), step=1e-7)


@pytest.mark.parametrize("rank", [2, 30])
def test_every_channel_of_a_learned_operator_gets_its_gradient(rank):
    def physics(kernels):
        maps = 1 + 0.1 * noise((1, rank, 2, 2, 2), 6)
        return ps.ShiftVaryingNeuralOperator(kernels, maps, maps[..., :1, :1], (SIDE, SIDE))

    at = (PSFS[0].expand(1, rank, -1, -1, -1) / rank).requires_grad_()
    y = measured(physics(at), torch.tensor(np.stack([photo(SIDE), photo(SIDE).T]))[None])
    restored = solver("hqs", physics(at), denoiser="tv", screen=False).reconstruct(y)
    assert torch.autograd.grad(restored.square().sum(), at)[0].flatten(3).any(3).all()


def test_single_precision_gives_the_same_gradient():
    def gradient(dtype):
        psfs = PSFS.clone().requires_grad_()
        restored = ps.DPIR(blur(psfs), noise=0.01, dtype=dtype).reconstruct(measured(blur()))
        return torch.autograd.grad((restored * noise(restored.shape, 2)).sum(), psfs)[0]

    single, double = map(gradient, (torch.float32, torch.float64))
    assert (single - double).norm() < 0.02 * double.norm()


def test_an_iteration_keeps_only_a_few_images():
    def kept(iterations):
        sizes, psfs = {}, PSFS.clone().requires_grad_()

        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            result = ps.DPIR(blur(psfs), noise=0.01, iterations=iterations).reconstruct(y)
        assert result.requires_grad
        return sum(sizes.values())

    y = measured(blur())
    assert kept(12) - kept(4) < 8 * 25 * 4 * (SIDE + 6) ** 2


@pytest.mark.parametrize(
    "prior", ["wavelet", "nlm", "wnnm", "hosvd", "ksvd", lambda x, sigma: x.detach()]
)
def test_a_prior_without_a_gradient_is_refused(prior):
    restore, y = ps.HQSplitting(blur(), prior, iterations=1).reconstruct, measured(blur())
    with pytest.raises(ValueError, match="passes no gradient"):
        restore(y.clone().requires_grad_())
    assert not restore(y).requires_grad


def test_what_gets_no_gradient_is_not_passed_over_in_silence(caplog):
    y = measured(blur()).requires_grad_()
    with pytest.raises(ValueError, match="several frames pass no gradient"):
        ps.DPIR([blur(), blur()]).reconstruct([y, y])
    stars = torch.zeros(1, 1, SIDE, SIDE, dtype=torch.float64)
    stars[..., 8::15, 9::14] = 50
    with caplog.at_level(logging.WARNING):
        ps.DPIR(blur(), noise=0.01).reconstruct(measured(blur(), stars).requires_grad_())
    assert "points" in caplog.text
