import numpy as np
import pytest
import pywt
import torch
from skimage import restoration

import pnp_sv as ps
from pnp_sv.denoisers.classical.proximal import TotalVariation
from pnp_sv.denoisers.networks import volumes
from pnp_sv.evaluation import phantom

CLEAN = torch.tensor(phantom((14, 45, 70), (0.3, 0.2, 0.2), 1))[None, None]
NOISY = CLEAN + 0.1 * torch.randn(CLEAN.shape, generator=torch.Generator().manual_seed(0))


def error(x):
    return float((x - CLEAN).square().mean())


@pytest.mark.parametrize("name", ["default", "tv", "wavelet"])
def test_seeing_along_z_beats_the_same_prior_plane_by_plane(name):
    planes = ps.get_denoiser(name)(NOISY[0].transpose(0, 1), 0.1).transpose(0, 1)
    assert error(ps.get_denoiser(name, aspect=1.5)(NOISY, 0.1)) < error(planes) < error(NOISY) / 3


def test_total_variation_in_cubes_equals_chambolles():
    expected = restoration.denoise_tv_chambolle(NOISY[0, 0].numpy(), 0.05, 1e-9, 500)
    prior = TotalVariation(iterations=300, tolerance=0).for_volumes(1)
    np.testing.assert_allclose(prior.prox(NOISY, 0.05)[0, 0], expected, atol=2e-3)


def test_a_step_along_z_costs_less_between_planes_that_lie_further_apart():
    step = torch.zeros(1, 1, 4, 5, 6)
    step[:, :, 2:] = 1
    assert ps.get_denoiser("tv", aspect=3).penalty(step) == pytest.approx(5 * 6 / 3)


@pytest.mark.filterwarnings("ignore:Level value")
def test_the_wavelet_prox_shrinks_each_coefficient():
    x, basis = NOISY[..., :8, :40, :64].double(), (("haar", "sym4", "sym4"), "periodization")
    coarse, *details = pywt.wavedecn(x[0, 0].numpy(), *basis, level=3)
    shrunk = [{k: pywt.threshold(v, 0.2) for k, v in level.items()} for level in details]
    result = ps.get_denoiser("wavelet", aspect=3).prox(x, 0.2)
    np.testing.assert_allclose(result[0, 0], pywt.waverecn([coarse, *shrunk], *basis), atol=1e-7)


def test_the_network_takes_any_size_units_and_channels():
    denoise = ps.get_denoiser(aspect=2)
    both = denoise(torch.cat([NOISY, 40 * NOISY - 7]), torch.tensor([0.1, 4]))
    torch.testing.assert_close((both[1] + 7) / 40, both[0], atol=0.01, rtol=0)
    assert denoise(torch.rand(2, 3, 1, 2, 9), 0.1).shape == (2, 3, 1, 2, 9)
    with pytest.raises(ValueError, match=r"\(B, C, D, H, W\)"):
        denoise(NOISY[0], 0.1)


def test_tiles_leave_no_seam(monkeypatch):
    denoise, wide = ps.get_denoiser(aspect=2), NOISY.repeat(1, 1, 1, 1, 3)
    untiled = denoise(wide, 0.1)
    monkeypatch.setattr(volumes, "_MAX_TILE_VOXELS", 1)
    assert (denoise(wide, 0.1) - untiled).abs().max() < 0.01


def test_the_network_removes_most_of_the_noise():
    assert error(ps.get_denoiser(aspect=1.5)(NOISY, 0.1)) < error(NOISY) / 10
