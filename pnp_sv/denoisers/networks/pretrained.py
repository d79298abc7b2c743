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


def deepinv_models() -> ModuleType:
    """Import deepinv's architectures, which takes seconds and so is left until they are needed."""
    return import_module("deepinv.models")


class WeightsUnavailableError(ValueError):
    """Pretrained weights are neither on disk nor to be had from the hub."""


@dataclass(frozen=True)
class Pretrained:
    """A published network. Calling this object fetches its weights and returns the denoiser.

    Attributes:
        build: A function that builds the untrained network for a number of channels.
        repository: A name on the Hugging Face hub, or the address of a folder.
        files: The name of the weights' file, for each number of channels.

    `NetworkDenoiser` explains ``multiple`` and ``sigma``.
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
        # A user's file may be for either number of channels, so the wanted one is only tried first.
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
        """The path of the weights' file of this name, which is downloaded if need be."""
        local = Path(torch.hub.get_dir()) / "checkpoints" / name  # deepinv keeps them there too.
        if local.exists():
            return local
        on_hub = not self.repository.startswith("https://")
        hub_folder = f"https://huggingface.co/{self.repository}/resolve/main"
        address = f"{hub_folder if on_hub else self.repository}/{name}"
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


class _IgnoredObject:
    """Stands in for any object that is saved beside the weights, so that none is ever built."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


def _read_weights(path: Path) -> dict[str, Tensor]:
    """The state dict in a file of weights or in a training checkpoint, without running its code."""
    refusal = ValueError(f"{path} is damaged, or holds more than plain weights")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        # A training checkpoint also holds its settings and scores, as objects of any class.
        unsafe = get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with safe_globals([(_IgnoredObject, name) for name in unsafe]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, SafetensorError) as error:
        raise refusal from error
    if not isinstance(saved, dict):
        raise refusal
    state = saved.get("state_dict") or saved.get("params") or saved
    if not isinstance(state, dict) or not all(map(torch.is_tensor, state.values())):
        raise refusal
    return state


def _shapes(state: Mapping[str, Tensor]) -> dict[str, object]:
    return {name: getattr(value, "shape", None) for name, value in state.items()}


def _gradient_step_drunet(channels: int) -> nn.Module:
    """deepinv's GSDRUNet, which works only in single precision and whose gradient is incomplete."""
    network = deepinv_models().GSDRUNet(
        in_channels=channels, out_channels=channels, pretrained=None
    )
    network.differentiable = False
    return network


def _ffdnet(channels: int) -> nn.Module:
    layers, width = (15, 64) if channels == 1 else (12, 96)  # The published weights have these.
    return deepinv_models().FFDNet(layers, width, channels, pretrained=None)


PRETRAINED = {
    "drunet": Pretrained(
        lambda channels: deepinv_models().DRUNet(channels, channels, pretrained=None),
        "deepinv/drunet",
        {1: "drunet_gray.pth", 3: "drunet_color.pth"},
        multiple=8,
    ),
    "dncnn": Pretrained(
        lambda channels: deepinv_models().DnCNN(channels, channels, pretrained=None),
        "deepinv/dncnn",
        {1: "dncnn_sigma2_gray.pth", 3: "dncnn_sigma2_color.pth"},
        sigma=2 / 255,
    ),
    "ffdnet": Pretrained(
        _ffdnet,
        "deepinv/FFDNet",
        {1: "ffdnet_gray.pth", 3: "ffdnet_color.pth"},
        multiple=2,
    ),
    "scunet": Pretrained(
        lambda channels: deepinv_models().SCUNet(channels, pretrained=None),
        "deepinv/scunet",
        {3: "scunet_color_real_psnr.pth"},
        sigma="blind",
    ),
    "gsdrunet": Pretrained(
        _gradient_step_drunet,
        "deepinv/gradientstep",
        {1: "GSDRUNet_grayscale_torch.ckpt", 3: "GSDRUNet_torch.ckpt"},
        multiple=8,
    ),
    "restormer": Pretrained(
        lambda channels: deepinv_models().Restormer(channels, channels, pretrained=None),
        "deepinv/restormer",
        {1: "gaussian_gray_denoising_blind.pth", 3: "gaussian_color_denoising_blind.pth"},
        multiple=8,
        sigma="blind",
    ),
    "swinir": Pretrained(
        lambda channels: deepinv_models().SwinIR(in_chans=channels, pretrained=None),
        "https://github.com/JingyunLiang/SwinIR/releases/download/v0.0",
        {
            1: "004_grayDN_DFWB_s128w8_SwinIR-M_noise15.pth",
            3: "005_colorDN_DFWB_s128w8_SwinIR-M_noise15.pth",
        },
        multiple=8,
        sigma=15 / 255,
    ),
}
