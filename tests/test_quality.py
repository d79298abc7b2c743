"""The quality of the defaults, on one small simulation of each kind of problem.

A change that moves a figure has changed the results. If that was meant, state the new figure here,
and check the real pairs too.
"""

import numpy as np
import pytest
import torch
from scipy import signal
from skimage import data, transform

import pnp_sv as ps
from pnp_sv.evaluation import phantom, psnr
from tests.helpers import blurred, gaussian, lens_blur, observe, photo

PSF, SHARP = gaussian(13, 1.3), photo(96)
COLOUR = np.moveaxis(transform.resize(data.astronaut()[30:230, 130:330], (80, 80)), -1, 0)
VOXEL = 0.25, 0.1, 0.1


def noisy(light, seed=0):
    return light + np.random.default_rng(seed).normal(0, 0.01, light.shape)


def gray(kind=ps.DPIR):
    physics = lens_blur(80)
    sharp, y = observe(physics, photo(physics.margin.scene[0]), noise=0.01)
    return kind(physics).reconstruct(y), sharp


def colour():
    y = noisy(np.stack([blurred(plane, PSF) for plane in COLOUR]))
    return ps.DPIR(ps.ShiftVaryingBlur(PSF, (80, 80))).reconstruct(y), COLOUR


def mosaic():
    light = np.stack([blurred(plane, PSF) for plane in COLOUR])
    y = noisy(np.choose(np.tile([[0, 1], [1, 2]], (40, 40)), light))
    return ps.DPIR(ps.Mosaic(ps.ShiftVaryingBlur(PSF, y.shape), "RGGB")).reconstruct(y), COLOUR


def volume(kind=ps.DPIR):
    psf = np.multiply.outer(gaussian(7, 1.3)[3], gaussian(9, 1.2))
    scene = np.asarray(phantom((22, 48, 48), VOXEL, 0)).reshape(22, 48, 48)
    light = signal.fftconvolve(scene, psf / psf.sum(), "valid").clip(0)
    y = np.random.default_rng(0).poisson(1000 * light) / 1000
    physics = ps.ShiftVaryingBlur(psf, y.shape, voxel_size=VOXEL)
    return kind(physics).reconstruct(y), scene[3:-3, 4:-4, 4:-4]


def fused():
    psfs = gaussian(15, 0.9, 2.3), gaussian(15, 2.3, 0.9)
    ys = [noisy(blurred(SHARP, psf), seed) for seed, psf in enumerate(psfs)]
    return ps.DPIR([ps.ShiftVaryingBlur(psf, SHARP.shape) for psf in psfs]).reconstruct(ys), SHARP


def blocks():
    sharp = photo(256)[96:144]
    solver = ps.DPIR(ps.ShiftVaryingBlur(PSF, sharp.shape))
    lazy = ps.reconstruct_blocks(solver, noisy(blurred(sharp, PSF)), memory="5MB")
    assert lazy.npartitions > 1
    return lazy.compute(scheduler="sync"), sharp


def gradient():
    """A step against the gradient of the error, in y, must bring the result nearer to the truth."""
    solver = ps.DPIR(ps.ShiftVaryingBlur(PSF, SHARP.shape), noise=0.01)
    y = torch.tensor(noisy(blurred(SHARP, PSF)), dtype=torch.float32, requires_grad=True)
    error = (solver.reconstruct(y) - torch.tensor(SHARP)).square().sum()
    (derivative,) = torch.autograd.grad(error, y)
    return solver.reconstruct((y - 0.002 * derivative).detach().numpy()), SHARP


def uncertainty():
    """The standard deviations, as an estimate of the errors' magnitudes."""
    solver = ps.DPIR(ps.ShiftVaryingBlur(PSF, SHARP.shape), resolution=0)
    result = solver.solve(noisy(blurred(SHARP, PSF)), uncertainty=True)
    return result.uncertainty, abs(result.image - SHARP)


@pytest.mark.parametrize(
    ("problem", "solver", "decibels"),
    [
        (gray, "DPIR", 29.35),
        (gray, "HQSplitting", 28.78),
        (gray, "RED", 28.35),
        (gray, "FISTA", 27.86),
        (gray, "RichardsonLucy", 26.88),
        (gray, "Wiener", 26.88),
        (volume, "DPIR", 28.01),
        (volume, "HQSplitting", 27.88),
        (volume, "RED", 27.32),
        (volume, "FISTA", 26.21),
        (volume, "RichardsonLucy", 25.70),
        (volume, "Wiener", 25.76),
        (colour, None, 30.62),
        (mosaic, None, 29.56),
        (fused, None, 31.29),
        (blocks, None, 30.52),
        (gradient, None, 29.77),
        (uncertainty, None, 32.10),
    ],
)
def test_the_defaults_keep_their_psnr(problem, solver, decibels):
    result, truth = problem(getattr(ps, solver)) if solver else problem()
    assert psnr(result, truth) == pytest.approx(decibels, abs=0.05)
