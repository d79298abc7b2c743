"""The denoisers that can be trained, by the name of their layer or from their file."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pnp_sv.atomic import StrPath
from pnp_sv.denoisers.band_net import BandNet
from pnp_sv.denoisers.layers import LAYERS
from pnp_sv.denoisers.network import Trainable
from pnp_sv.denoisers.unet import UNet
from pnp_sv.denoisers.volume_net import VolumeNet
from pnp_sv.denoisers.wnnm import LearnedThresholds
from pnp_sv.storage import load_tensors

#: Layers that work on the image, and so need no backbone.
WHOLE = {"svt": LearnedThresholds}
# The finest level of a colour network has three times as many values to carry.
_WIDTHS = (48, 64, 96), (64, 80, 96)


def list_layers() -> list[str]:
    return [*LAYERS, *WHOLE]


def check_layer(layer: str) -> None:
    if layer not in list_layers():
        raise ValueError(f"got the layer {layer!r}; use one of {', '.join(list_layers())}")


def new_network(channels: int = 1, layer: str | None = None, guided: bool = False) -> Trainable:
    """The bundled denoiser's network or, given a ``layer``, a small one around that."""
    if layer is None:
        return BandNet(channels=channels, widths=_WIDTHS[channels == 3], guided=guided)
    check_layer(layer)
    if layer in WHOLE:
        return WHOLE[layer](channels=channels, layer=layer)
    return UNet(channels=channels, widths=(32, 48), blocks=(1, 2), layer=layer)


def network_from(start: Trainable, channels: int, layer: str | None, guided: bool) -> Trainable:
    """A network that begins with the weights of ``start``, and keeps its design by default."""
    if layer is None and not isinstance(start, BandNet) and start.axes == 2:
        network = type(start)(**start.settings | {"channels": channels})
    else:
        network = new_network(channels, layer, guided or start.settings.get("guided", False))
    network.start_from(start)
    return network


def load_network(path: StrPath) -> Trainable:
    weights, settings = load_tensors(path, "denoiser")
    try:
        # Built without memory, so a header cannot claim more than its file holds.
        with torch.device("meta"):
            network = _class_of(settings["network"])(**settings["network"])
        network.load_state_dict({name: w.float() for name, w in weights.items()}, assign=True)
        network.unrolled = bool((settings["training"] or {}).get("unrolled"))
    except (LookupError, TypeError, RuntimeError, AttributeError) as error:
        raise ValueError(f"the weights in {path} do not fit its header") from error
    network.channels_last()
    return network.eval().requires_grad_(False)


def _class_of(settings: Mapping[str, Any]) -> Callable[..., Trainable]:
    if "design" in settings:
        return {"bands": BandNet}[settings["design"]]
    if settings.get("axes") == 3:
        return VolumeNet
    return WHOLE.get(settings.get("layer", ""), UNet)
