"""What the bundled priors promise, in their loop and outside it."""

from pathlib import Path

import numpy as np
import pytest
import skimage
import torch
from scipy import ndimage

import pnp_sv as ps
from pnp_sv.denoisers.networks.unrolled_volume_net import _cell_pattern
from pnp_sv.denoisers.prior import Guide, GuideMaps, Stage
from pnp_sv.denoisers.trainable import load_network, new_network
from pnp_sv.evaluation import phantom, psnr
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
    denoise = ps.get_denoiser("unrolled", channels=1)
    x = torch.tensor(PHOTO + 0.05 * WHITE_NOISE).float()
    x = x[None, :2, :24].repeat(1, 1, 1, 9)
    mask = (x > 0.6).float()
    maps = GuideMaps(0.03 * x.flip(3), 0.02 * x.flip(2), 0.7 + x / 2, mask, mask)
    guide = Guide(maps, Stage(1, 3, noise=0.02, psf_area=20), rho=0.03)
    planes = guide.transformed(lambda image: image.transpose(0, 1))
    untiled = denoise.network(x.transpose(0, 1), 0.05, planes)
    assert (denoise(x, 0.05, guide) - untiled.transpose(0, 1)).abs().max() < 0.004
    assert (denoise(x, 0.05, guide) - denoise(x, 0.05)).abs().max() > 0.02


def test_a_guided_network_hands_what_it_has_learned_to_a_conditioned_one():
    released = Path(__file__).parents[1] / "data/format-1/denoiser-guided.safetensors"
    old = load_network(released)
    new = new_network(start=old, guided=True)
    # The contrast is low, so that the old design's limit on its correction does not act.
    x, change = 0.02 * torch.tensor(WHITE_NOISE[:2, None, None]).float()
    mask = (x > 0.02).float()
    maps = GuideMaps(change, x, torch.ones_like(x), mask, mask)
    guide = Guide(maps, Stage(2, 3, noise=0.03, psf_area=20), rho=0.03)
    expected = old(x, 0.05, guide)
    assert (new(x, 0.05, guide) - expected).std() < 0.01 * (old(x, 0.05) - expected).std()


@pytest.mark.parametrize(("name", "axes"), [("unrolled", 2), ("unrolled", 3), ("unet", 3)])
def test_a_bundled_prior_keeps_its_quality_inside_a_function(name, axes):
    psf, x, aspect = PSF, PHOTO[0], None
    if axes == 3:
        psf, aspect = np.multiply.outer(gaussian(7, 1.3)[3], gaussian(9, 1.2)), 3.0
        x = np.asarray(phantom((16, 40, 40), (3, 1, 1), 0)).reshape(16, 40, 40)
    y = np.random.default_rng(0).poisson(500 * ndimage.convolve(x, psf / psf.sum()).clip(0)) / 500
    physics, prior = ps.ShiftVaryingBlur(psf, y.shape), ps.get_denoiser(name, aspect=aspect)

    def wrapped(x, sigma):
        return prior(x, sigma)

    function = ps.denoisers.Volumetric(wrapped) if axes == 3 else wrapped
    wrapped_psnr = psnr(ps.DPIR(physics, function).reconstruct(y), x)
    bare_psnr = psnr(ps.DPIR(physics, name).reconstruct(y), x)
    assert wrapped_psnr > bare_psnr - 0.15


def test_the_pattern_of_a_volumes_cells_is_told_from_a_slope_and_from_a_bright_point():
    planes, rows, columns = torch.from_numpy(np.indices((24, 25, 26))).float()
    pattern = 0.1 * (-1) ** columns + 0.2 * (-1) ** (planes + rows)
    volume, sigma = pattern + 0.3 * rows, torch.tensor(0.5)
    found = _cell_pattern(volume[None, None], sigma)[0, 0]
    assert (found - pattern)[8:-8, 8:-8, 8:-8].abs().max() < 0.05
    volume[12, 12, 12] += 1000
    assert (_cell_pattern(volume[None, None], sigma)[0, 0] - found).abs().max() < sigma
