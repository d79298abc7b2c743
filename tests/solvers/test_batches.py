"""Small images are solved together, and a GPU is seldom waited for."""

from dataclasses import replace

import numpy as np
import pytest
import skimage
import torch
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.denoisers.networks.adapter import NetworkDenoiser
from pnp_sv.solvers.loop import run_algorithm
from tests.helpers import gaussian

PSF = gaussian(9, 1.3)
BLUR = ps.ShiftVaryingBlur(PSF, (48, 48))


def unlike_images():
    """Crops with photon noise, white noise, clipping, a hole, correlated noise and stripes."""
    rng, camera = np.random.default_rng(0), skimage.data.camera().astype(float)
    blurred = ndimage.convolve(camera, PSF)
    crops = np.array([blurred[top : top + 48, 200:248] for top in range(80, 440, 60)])
    y = crops + rng.normal(0, 4, crops.shape)
    y[0] = rng.poisson(3 * crops[0])
    y[2] = y[2].clip(max=np.quantile(y[2], 0.9))
    y[3, 10:16, 20:30] = np.nan
    y[4] = crops[4] + ndimage.gaussian_filter(rng.normal(0, 12, (48, 48)), 0.7)
    y[5] += rng.normal(0, 8, (48, 1))
    return y[:, None]


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, forward = [], NetworkDenoiser.forward

    def counting(self, x, *arguments, **keywords):
        sizes.append(len(x))
        return forward(self, x, *arguments, **keywords)

    monkeypatch.setattr(NetworkDenoiser, "forward", counting)
    return sizes


@pytest.mark.parametrize(
    ("solver", "settings"),
    [(ps.DPIR, {}), (ps.DPIR, {"sigmas": [0.1, 0.03], "rhos": [0.01, 0.1]}), (ps.HQSplitting, {})],
)
@pytest.mark.parametrize("physics", [BLUR, ps.Mosaic(BLUR, "RGGB")], ids=["image", "mosaic"])
def test_a_batch_goes_through_the_prior_at_once_and_equals_each_image_alone(
    solver, settings, physics, batch_sizes
):
    solver, y = solver(physics, dtype=torch.float64, **settings), unlike_images()
    together = solver.solve(y)
    assert max(batch_sizes) >= 4
    for index, image in enumerate(y):
        alone, part = solver.solve(image[None]), together.parts[index]
        error = abs(together.image[index] - alone.image[0]).max()
        assert error < 1e-4 * np.ptp(alone.image)
        assert part["iterations"] == alone.settings["iterations"]
        assert part["rhos"] == pytest.approx(alone.settings["rhos"], rel=1e-5)
        residuals = [record.residual for record in together.history if record.part == index]
        assert residuals == pytest.approx([record.residual for record in alone.history], rel=1e-4)


def test_a_callback_sees_the_images_of_a_batch_in_turn():
    seen = []
    ps.DPIR(BLUR, iterations=2, skip="misfit").solve(unlike_images()[:2], callback=seen.append)
    assert [(p.part, p.iteration) for p in seen] == [(0, 1), (0, 2), (1, 1), (1, 2)]
    assert [p.fraction for p in seen] == [0.25, 0.5, 0.75, 1]
    assert seen[0].estimate().shape == (1, 48, 48)


def test_a_users_own_prior_gets_one_image_and_one_number():
    calls = []

    def prior(x, sigma):
        calls.append((len(x), type(sigma)))
        return x

    ps.DPIR(BLUR, prior, iterations=1).reconstruct(unlike_images()[:2])
    assert set(calls) == {(1, float)}


class OnDevice(torch.Tensor):
    """Stands for a GPU's tensor. It lists the reads of itself and of all that is made from it."""

    is_cpu = False
    READS = "item tolist numpy cpu nonzero masked_select __bool__ __float__ __int__ __index__"
    reads = None

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        is_masking = function.__name__ == "__getitem__" and (
            getattr(arguments[1], "dtype", None) == torch.bool
        )
        if is_masking or function.__name__ in cls.READS.split():
            cls.reads.append(function.__name__)
        return super().__torch_function__(function, types, arguments, keywords)


@pytest.mark.parametrize("psf", [PSF, np.multiply.outer([1, 3, 1], PSF)], ids=["image", "volume"])
def test_an_iteration_waits_for_a_device_only_to_test_convergence(psf, monkeypatch):
    y = np.repeat(unlike_images()[0], 8, 0) if psf.ndim == 3 else unlike_images()[0, 0]
    solver = ps.DPIR(ps.ShiftVaryingBlur(psf, y.shape), iterations=4)
    problem = next(solver.inputs(y).measurements()).problem
    names = "y", "start", "weights", "lower_bound"
    problem = replace(problem, **{n: getattr(problem, n).as_subclass(OnDevice) for n in names})
    monkeypatch.setattr(OnDevice, "reads", [])
    counts, work = [], problem.model.work_counts
    with torch.no_grad():
        run_algorithm(
            solver, problem, lambda *_: counts.append((len(OnDevice.reads), work["inner_steps"]))
        )
    # The conjugate gradients test their start and each step, and the loop tests for divergence.
    reads, inner_steps = np.diff(counts, axis=0).T
    assert reads.tolist() == (inner_steps + 2).tolist()
