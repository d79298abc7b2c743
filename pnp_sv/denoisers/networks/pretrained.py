"""Published networks: deepinv's architectures, with weights from the hub or from a file."""

import pickle
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Literal

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from pnp_sv.base.atomic import StrPath
from pnp_sv.denoisers.networks.adapter import NetworkDenoiser


def models() -> ModuleType:
    """deepinv's architectures, which take seconds to import."""
    return import_module("deepinv.models")


class WeightsUnavailableError(ValueError):
    """Pretrained weights are neither on disk nor to be had from the hub."""


@dataclass(frozen=True)
class Pretrained:
    """Where a network's weights are, by number of channels, and how to call it.

    ``repository`` is a name on the Hugging Face hub, or the address of a folder.
    """

    build: Callable[[int], nn.Module]
    repository: str
    files: Mapping[int, str]
    multiple: int = 1
    sigma: Literal["given", "blind"] | float = "given"

    def __call__(self, channels: int, weights: StrPath | None = None) -> NetworkDenoiser:
        wanted = channels if channels in self.files else min(self.files)
        path = Path(weights) if weights is not None else self._fetch(self.files[wanted])
        state = _read_weights(path)
        # A file of the user's may be for either number of channels.
        for count in sorted(self.files, key=lambda count: count != wanted):
            with torch.random.fork_rng([]):
                network = self.build(count)
            if _shapes(network.state_dict()) == _shapes(state):
                network.load_state_dict(state)
                return NetworkDenoiser(
                    network, channels=count, multiple=self.multiple, sigma=self.sigma
                )
        raise ValueError(
            f"{path} does not fit this network; give {' or '.join(self.files.values())} "
            f"from {self.repository}"
        )

    def _fetch(self, name: str) -> Path:
        local = Path(torch.hub.get_dir()) / "checkpoints" / name  # Where deepinv keeps them too.
        if local.exists():
            return local
        on_hub = not self.repository.startswith("https://")
        folder = f"https://huggingface.co/{self.repository}/resolve/main"
        address = f"{folder if on_hub else self.repository}/{name}"
        try:
            if on_hub:
                import huggingface_hub

                return Path(huggingface_hub.hf_hub_download(self.repository, name))
            local.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(address, str(local))
            return local
        except Exception as error:  # The client's errors depend on its HTTP library.
            raise WeightsUnavailableError(
                f"could not fetch {name} ({type(error).__name__}); download {address} and put it "
                f"at {local}, or name it with weights="
            ) from error


class _Skipped:
    """Stands in for any object that is saved beside the weights, so that none is ever built."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def _read_weights(path: Path) -> dict[str, Tensor]:
    """A training checkpoint also holds its settings and scores, as objects of any class."""
    refusal = ValueError(f"{path} is damaged, or holds more than plain weights")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        others = get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with safe_globals([(_Skipped, name) for name in others]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, SafetensorError) as error:
        raise refusal from error
    state = isinstance(saved, dict) and (saved.get("state_dict") or saved.get("params") or saved)
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise refusal
    return state


def _shapes(state: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: getattr(value, "shape", None) for name, value in state.items()}


def _gradient_step(channels: int) -> nn.Module:
    """deepinv's GSDRUNet works in single precision, and keeps a graph that is only a part."""
    network = models().GSDRUNet(in_channels=channels, out_channels=channels, pretrained=None)
    network.differentiable = False
    return network


PRETRAINED = {
    "drunet": Pretrained(
        lambda c: models().DRUNet(c, c, pretrained=None),
        "deepinv/drunet",
        {1: "drunet_gray.pth", 3: "drunet_color.pth"},
        multiple=8,
    ),
    "dncnn": Pretrained(
        lambda c: models().DnCNN(c, c, pretrained=None),
        "deepinv/dncnn",
        {1: "dncnn_sigma2_gray.pth", 3: "dncnn_sigma2_color.pth"},
        sigma=2 / 255,
    ),
    "ffdnet": Pretrained(
        lambda c: models().FFDNet(*{1: (15, 64), 3: (12, 96)}[c], c, pretrained=None),
        "deepinv/FFDNet",
        {1: "ffdnet_gray.pth", 3: "ffdnet_color.pth"},
        multiple=2,
    ),
    "scunet": Pretrained(
        lambda c: models().SCUNet(c, pretrained=None),
        "deepinv/scunet",
        {3: "scunet_color_real_psnr.pth"},
        sigma="blind",
    ),
    "gsdrunet": Pretrained(
        _gradient_step,
        "deepinv/gradientstep",
        {1: "GSDRUNet_grayscale_torch.ckpt", 3: "GSDRUNet_torch.ckpt"},
        multiple=8,
    ),
    "restormer": Pretrained(
        lambda c: models().Restormer(c, c, pretrained=None),
        "deepinv/restormer",
        {1: "gaussian_gray_denoising_blind.pth", 3: "gaussian_color_denoising_blind.pth"},
        multiple=8,
        sigma="blind",
    ),
    "swinir": Pretrained(
        lambda c: models().SwinIR(in_chans=c, pretrained=None),
        "https://github.com/JingyunLiang/SwinIR/releases/download/v0.0",
        {
            1: "004_grayDN_DFWB_s128w8_SwinIR-M_noise15.pth",
            3: "005_colorDN_DFWB_s128w8_SwinIR-M_noise15.pth",
        },
        multiple=8,
        sigma=15 / 255,
    ),
}
