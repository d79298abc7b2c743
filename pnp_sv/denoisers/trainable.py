"""Builds the denoisers that can be trained, from the name of their layer or from their file."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.storage import load_tensors
from pnp_sv.denoisers.classical.wnnm import LearnedThresholds
from pnp_sv.denoisers.layers import LAYERS
from pnp_sv.denoisers.networks.band_net import BandNet
from pnp_sv.denoisers.networks.network import Trainable
from pnp_sv.denoisers.networks.unet import UNet
from pnp_sv.denoisers.networks.unrolled_net import UnrolledNet
from pnp_sv.denoisers.networks.unrolled_volume_net import UnrolledVolumeNet
from pnp_sv.denoisers.networks.volume_net import VolumeNet
from pnp_sv.kernels.convolution import in_kernel_layout

# A file names one of these designs, or else a layer.
_DESIGNS = {"bands": BandNet, "unrolled": UnrolledNet, "unrolled volume": UnrolledVolumeNet}
# These layers denoise an image by themselves, and so need no U-Net around them.
_STANDALONE_LAYERS = {"svt": LearnedThresholds}
# Every other layer is placed in a U-Net of this size.
_SMALL_UNET = {"widths": (32, 48), "blocks": (1, 2)}


def list_layers() -> list[str]:
    """The names that `new_network` takes as its ``layer``."""
    return [*LAYERS, *_STANDALONE_LAYERS]


def check_layer(layer: str) -> None:
    if layer not in list_layers():
        raise ValueError(f"got the layer {layer!r}; use one of {', '.join(list_layers())}")


def new_network(
    channels: int = 1,
    layer: str | None = None,
    *,
    start: Trainable | None = None,
    widths: Sequence[int] | None = None,
    guided: bool = False,
    untie: bool = False,
) -> Trainable:
    """An untrained network of the bundled design or, given a ``layer``, a small one around that.

    With a ``start``, it begins with those weights, and by default has that design. Only the
    bundled design takes ``widths``, and has tied weights to ``untie``. If it is to be ``guided``,
    it is extended to an `UnrolledNet`, whose weights are never tied.
    """
    settings: dict[str, Any] = {}
    if layer is not None:
        check_layer(layer)
        settings = {"layer": layer} | ({} if layer in _STANDALONE_LAYERS else _SMALL_UNET)
    elif start is None:
        settings = {"design": "bands"}
    elif start.axes == 2:
        settings = dict(start.settings)
    settings["channels"] = channels

    if "design" in settings:
        if guided:
            settings["design"] = "unrolled"
            settings.pop("guided", None)
        if untie:
            settings["tied"] = False
        if widths is not None:
            settings["widths"] = widths
    elif widths is not None:
        raise ValueError("got widths for another network than the bundled design; leave them out")

    network = _network_class(settings)(**settings)
    if start is not None:
        network.start_from(start)
    return network


def load_network(path: StrPath, kind: Callable[..., Trainable] | None = None) -> Trainable:
    """The network that `Trainable.save` wrote, frozen and in single precision.

    Unless its ``kind`` is given, it is the denoiser that the file names.
    """
    weights, header = load_tensors(path, "denoiser")
    try:
        # The meta device allocates nothing, so a false header cannot exhaust the memory.
        with torch.device("meta"):
            network = (kind or _network_class(header["network"]))(**header["network"])
        network.load_state_dict({name: w.float() for name, w in weights.items()}, assign=True)
        network.unrolled = bool((header["training"] or {}).get("unrolled"))
    except (LookupError, TypeError, RuntimeError, AttributeError) as error:
        raise ValueError(f"the weights in {path} do not fit its header") from error
    network.channels_last()
    for weight in network.parameters():
        weight.data = in_kernel_layout(weight.data)
    return network.eval().requires_grad_(False)


def _network_class(settings: Mapping[str, Any]) -> Callable[..., Trainable]:
    """The class that takes these ``settings``. An unknown design raises a `KeyError`."""
    if "design" in settings:
        return _DESIGNS[settings["design"]]
    if settings.get("axes") == 3:
        return VolumeNet
    return _STANDALONE_LAYERS.get(settings.get("layer", ""), UNet)
