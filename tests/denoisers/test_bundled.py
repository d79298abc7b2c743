"""What the bundled priors promise, in their loop and outside it."""

import numpy as np
import pytest
import skimage
import torch
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.denoisers.networks.adapter import NetworkDenoiser
from pnp_sv.denoisers.prior import Guide
from pnp_sv.denoisers.trainable import new_network
from pnp_sv.evaluation import psnr
from pnp_sv.training.trainer import build_seeded
from tests.helpers import blurred, gaussian

PSF = gaussian(15, 1.6)
WHITE_NOISE = np.random.default_rng(0).standard_normal((3, 96, 96))
PHOTO = skimage.data.astronaut()[60:156, 170:266].transpose(2, 0, 1) / 255


def restore(y, **settings):
    return ps.DPIR(ps.ShiftVaryingBlur(PSF, y.shape[1:]), **settings).reconstruct(y)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("sigma", [0.002, 0.02, 0.1])
def test_no_texture_is_drawn_from_noise(channels, sigma):
    x = restore(0.5 + sigma * WHITE_NOISE[:channels], noise=sigma, data_range=(0, 1))
    assert x.std() < 0.15 * sigma


@pytest.mark.parametrize("channels", [1, 3])
def test_half_the_true_noise_does_little_harm(channels):
    x = PHOTO[:channels]
    y = np.stack([blurred(plane, PSF) for plane in x]) + 0.02 * WHITE_NOISE[:channels]
    assert psnr(restore(y, noise=0.01), x) > psnr(restore(y, noise=0.02), x) - 1


@pytest.mark.parametrize("scene", [skimage.data.astronaut, skimage.data.coffee])
def test_the_errors_of_a_cameras_demosaicing_are_not_amplified(scene):
    x, psf = scene()[200:296, 230:326].transpose(2, 0, 1) / 255, gaussian(9, 1)
    light = np.stack([blurred(plane, psf) for plane in x]) + 0.003 * WHITE_NOISE
    rows, cols = np.indices(x.shape[1:]) % 2
    sites = np.stack([rows + cols == colour for colour in range(3)]) * 1.0
    hat = np.outer([1, 2, 1], [1, 2, 1])[None]
    y = ndimage.convolve(sites * light, hat) / ndimage.convolve(sites, hat)
    y = np.where(sites, light, y)
    assert psnr(ps.DPIR(ps.ShiftVaryingBlur(psf, x.shape[1:])).reconstruct(y), x) > psnr(y, x) + 1


def test_a_guide_is_cut_into_the_same_tiles_as_the_image():
    network = build_seeded(
        lambda: new_network(start=ps.get_denoiser("unet").network, guided=True), 0
    )
    denoise = NetworkDenoiser(network, channels=1)
    x = torch.tensor(PHOTO + 0.05 * WHITE_NOISE).float()
    x = x[None, :2, :24].repeat(1, 1, 1, 9)
    guide = Guide(0.03 * x.flip(3), (x > 0.6).float(), 0.02, 1, False)
    planes = Guide(guide.change.transpose(0, 1), guide.margin_mask.transpose(0, 1), *guide[2:])
    untiled = denoise.network(x.transpose(0, 1), 0.05, planes)
    assert (denoise(x, 0.05, guide) - untiled.transpose(0, 1)).abs().max() < 0.004
    assert (denoise(x, 0.05, guide) - denoise(x, 0.05)).abs().max() > 0.02
