"""The denoisers that can be trained, by the name of their layer or from their file."""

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
from pnp_sv.denoisers.networks.volume_net import VolumeNet
from pnp_sv.kernels.convolution import as_kernels_read

#: Layers that work on the image, and so need no backbone.
WHOLE = {"svt": LearnedThresholds}
_AROUND_A_LAYER = {"widths": (32, 48), "blocks": (1, 2)}


def list_layers() -> list[str]:
    return [*LAYERS, *WHOLE]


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
    """The bundled denoiser's network or, given a ``layer``, a small one around that.

    With a ``start``, it begins with those weights, and by default has that design. Only the
    bundled design can be ``guided``, and only it has symmetries to ``untie``.
    """
    settings: dict[str, Any] = {}
    if layer is not None:
        check_layer(layer)
        settings = {"layer": layer} | ({} if layer in WHOLE else _AROUND_A_LAYER)
    elif start is None:
        settings = {"design": "bands"}
    elif start.axes == 2:
        settings = dict(start.settings)
    settings |= {"guided": True} if guided and "design" in settings else {}
    settings |= {"tied": False} if untie and "design" in settings else {}
    if widths is not None:
        if "design" not in settings:
            raise ValueError(
                "got widths for another network than the bundled design; leave them out"
            )
        settings["widths"] = widths
    network = _class_of(settings)(**settings | {"channels": channels})
    if start is not None:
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
    for weight in network.parameters():
        weight.data = as_kernels_read(weight.data)
    return network.eval().requires_grad_(False)


def _class_of(settings: Mapping[str, Any]) -> Callable[..., Trainable]:
    if "design" in settings:
        return {"bands": BandNet}[settings["design"]]
    if settings.get("axes") == 3:
        return VolumeNet
    return WHOLE.get(settings.get("layer", ""), UNet)
