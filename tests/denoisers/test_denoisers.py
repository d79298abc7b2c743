import argparse
import json
import shutil
from importlib.metadata import EntryPoint, EntryPoints
from importlib.util import find_spec
from pathlib import Path

import deepinv
import huggingface_hub
import numpy as np
import pytest
import skimage
import torch

import pnp_sv as ps
from pnp_sv.denoisers import registry
from pnp_sv.denoisers.classical.proximal import TotalVariation
from pnp_sv.denoisers.networks.adapter import NetworkDenoiser
from pnp_sv.denoisers.networks.pretrained import PRETRAINED
from pnp_sv.evaluation import psnr
from tests.helpers import lens_blur, observe, photo

NAMES = ["default", *sorted(set(registry.TRAINING_FREE) - {"l1", "nonnegative"})]
CLEAN = torch.from_numpy(skimage.data.astronaut()[60:123, 180:245] / 255).permute(2, 0, 1)[None]
NOISY = CLEAN + 0.1 * torch.randn(CLEAN.shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture(params=NAMES)
def name(request):
    if request.param == "bm3d" and find_spec("bm3d") is None:
        pytest.skip("the bm3d extra is not installed")
    return request.param


@pytest.mark.parametrize("channels", [1, 3])
def test_each_denoises_odd_sizes_and_keeps_nothing(name, channels):
    denoise, noisy = ps.get_denoiser(name, channels), NOISY[:, :channels]
    result = denoise(noisy, 0.1)
    assert (result.shape, result.dtype) == (noisy.shape, noisy.dtype)
    assert psnr(result, CLEAN[:, :channels]) > 20 + 6
    if name != "bm3d":  # Slow, and its threads add in any order.
        assert denoise(noisy[..., :5, :3], 0.1).shape == (1, channels, 5, 3)
        assert torch.equal(denoise(noisy, 0.1), result)
        torch.testing.assert_close(denoise(noisy.float(), 0), noisy.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("solver", [ps.HQSplitting, ps.RED, ps.FISTA, ps.RichardsonLucy])
def test_each_serves_each_solver(name, solver):
    if name == "bm3d" and solver is not ps.HQSplitting:
        pytest.skip("slow, and the same code path")
    physics = lens_blur(33)
    sharp, y = observe(physics, photo(49), noise=0.01)
    steps = 2 if name == "bm3d" else 8
    assert psnr(solver(physics, name, iterations=steps).reconstruct(y), sharp) > psnr(y, sharp) + 1


@pytest.mark.parametrize("channels", [1, 3])
def test_the_default_ignores_scale_and_offset_and_takes_a_sigma_for_each_image(channels):
    denoise, x = ps.get_denoiser(channels=channels), NOISY[:, :channels]
    both = denoise(torch.cat([x, 40 * x - 7]), torch.tensor([0.1, 4]))
    torch.testing.assert_close((both[1] + 7) / 40, both[0], atol=1e-4, rtol=0)


def test_the_bundled_weights_are_small():
    sizes = [
        path.stat().st_size for path in Path(registry.__file__).parent.glob("weights/*.safetensors")
    ]
    assert len(sizes) == 6
    assert max(sizes) < 5e6


def test_tiles_leave_no_seam():
    denoise = ps.get_denoiser()
    x = NOISY[:, :1, :24].repeat(1, 1, 1, 45).float()
    assert x.shape[-1] > 2 * denoise.network.tile_side
    assert (denoise(x, 0.1) - denoise.network(x, 0.1)).abs().max() < 0.004


def test_total_variation_equals_scikit_images():
    x = NOISY[:, :1, :24, :24]
    expected = skimage.restoration.denoise_tv_chambolle(
        x[0, 0].numpy(), 0.1, eps=1e-12, max_num_iter=5000
    )
    np.testing.assert_allclose(
        TotalVariation(iterations=1000, tolerance=0).prox(x, 0.1)[0, 0], expected, atol=2e-3
    )


@pytest.mark.parametrize("prior", ["wavelet", "l1"])
def test_a_proximal_map_is_the_minimiser(prior):
    prior, x = ps.get_denoiser(prior), NOISY[:, :1, :32, :32]
    best = prior.prox(x, 0.1)
    costs = [
        (u - x).square().sum() / 2 + 0.1 * prior.penalty(u)
        for u in (best, prior.prox(x, 0.09), prior.prox(x, 0.11), 1.01 * best)
    ]
    assert min(costs) == costs[0]


class Halving(torch.nn.Module):
    def forward(self, x, sigma):
        self.seen = x
        return x / 2


def test_the_adapter_translates_sigma():
    x = NOISY[:, :1].float()
    blind = NetworkDenoiser(Halving(), channels=3, sigma="blind")(x, 0.01)
    assert float((blind - x).square().mean().sqrt()) == pytest.approx(0.01, rel=1e-3)
    fixed = NetworkDenoiser(Halving(), channels=1, sigma=0.02)
    fixed(x, 0.1)
    assert float(fixed.network.seen.std() / x.std()) == pytest.approx(0.2, rel=1e-3)


@pytest.mark.parametrize(
    ("file", "channels"), [("ffdnet_gray.pth", 1), ("ffdnet_color.pth", 3), ("ffdnet_gray.pth", 3)]
)
def test_real_ffdnet_weights_from_a_local_file(shared, file, channels):
    denoise = ps.get_denoiser("ffdnet", channels, weights=shared / "weights" / file)
    assert psnr(denoise(NOISY[:, :channels], 0.1), CLEAN[:, :channels]) > 28


@pytest.fixture
def no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))


@pytest.mark.parametrize("network", PRETRAINED)
def test_each_pretrained_network_loads_from_a_stand_in_for_the_hub(
    network, tmp_path, monkeypatch, no_cache
):
    entry = PRETRAINED[network]
    channels = min(entry.files)
    model, asked = entry.build(channels).eval(), []
    wrapper = {"restormer": "params", "swinir": "params", "gsdrunet": "state_dict"}.get(network)
    torch.save({wrapper: model.state_dict()} if wrapper else model.state_dict(), tmp_path / "w.pth")
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *a: asked.append(a) or tmp_path / "w.pth"
    )
    monkeypatch.setattr(
        torch.hub,
        "download_url_to_file",
        lambda url, to: (
            asked.append(tuple(url.rsplit("/", 1))) or shutil.copy(tmp_path / "w.pth", to)
        ),
    )
    denoise = ps.get_denoiser(network)
    (tmp_path / "w.pth").unlink()
    assert asked == [(entry.repository, entry.files[channels])]
    assert torch.equal(next(denoise.parameters()), next(model.parameters()))
    result = denoise(NOISY[:, :1, :13, :11].double(), 0.1)
    assert (result.shape, result.requires_grad) == ((1, 1, 13, 11), False)


def test_without_the_hub_the_error_says_which_file_to_put_where(tmp_path, monkeypatch, no_cache):
    def refuse(*arguments):
        raise OSError("403")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(ValueError, match="deepinv/FFDNet") as error:
        ps.get_denoiser("ffdnet")
    place = tmp_path / "hub" / "checkpoints" / "ffdnet_gray.pth"
    assert str(place) in str(error.value)
    place.parent.mkdir(parents=True)
    torch.save(deepinv.models.FFDNet(pretrained=None).state_dict(), place)
    assert ps.get_denoiser("ffdnet").channels == 1
    with pytest.raises(ValueError, match="does not fit"):
        ps.get_denoiser("dncnn", weights=place)


def test_a_file_with_objects_in_it_is_not_loaded(tmp_path):
    torch.save({"weights": Path("x")}, tmp_path / "w.pth")
    with pytest.raises(ValueError, match="more than plain weights"):
        ps.get_denoiser("ffdnet", weights=tmp_path / "w.pth")


class Trap:
    def __reduce__(self):
        return json.loads, ("This fails if it is ever run.",)


def test_gray_gsdrunet_weights_load_from_a_training_checkpoint(tmp_path):
    model, x = (
        deepinv.models.GSDRUNet(in_channels=1, out_channels=1),
        NOISY[:, :1, :16, :16].float(),
    )
    beside = {"settings": argparse.Namespace(nb=2), "best": np.float64(31), "callback": Trap()}
    torch.save({"state_dict": model.state_dict(), **beside}, tmp_path / "gray.ckpt")
    denoise = ps.get_denoiser("gsdrunet", weights=tmp_path / "gray.ckpt")
    with torch.no_grad():
        torch.testing.assert_close(denoise(x, 0.1), model(x, 0.1))


def plugin(channels, weights):
    return lambda x, sigma: x * channels


def test_other_packages_add_names(monkeypatch):
    points = EntryPoints([EntryPoint("theirs", f"{__name__}:plugin", registry.ENTRY_POINTS)])
    monkeypatch.setattr(registry, "entry_points", points.select)
    assert "theirs" in ps.list_denoisers()
    assert ps.get_denoiser("theirs", 3)(2, 0.1) == 6
    with pytest.raises(ValueError, match="drunet"):
        ps.DPIR(lens_blur(8), "druent")
