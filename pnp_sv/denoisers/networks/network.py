"""What trainable denoisers share: their settings, and their file."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Self

import torch
from torch import nn

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.storage import load_tensors, save_tensors
from pnp_sv.denoisers.prior import Prior


class Trainable(nn.Module, Prior):
    """Called as ``network(x, sigma)``. ``settings`` are the arguments that build it again."""

    #: The number of spatial axes that it takes.
    axes = 2
    #: Whether it is trained to commute with flips and turns.
    tied = False
    #: If so, the layers that read cells of pixels, and those that write them.
    firsts: tuple[str, ...] = ()
    lasts: tuple[str, ...] = ()

    def __init__(self, channels: int, **settings: Any) -> None:
        super().__init__()
        if channels not in (1, 3):
            raise ValueError(f"got {channels} channels; the network takes 1 (gray) or 3 (RGB)")
        self.channels, self.settings = channels, {"channels": channels, **settings}

    @classmethod
    @cache
    @torch.inference_mode(False)  # A later caller may want gradients through it.
    def bundled(cls, path: StrPath) -> Self:
        """Frozen, and shared by all callers. Building it draws on no one's random numbers."""
        weights, settings = load_tensors(path, "denoiser")
        with torch.random.fork_rng([]):
            network = cls(**settings["network"])
        network.load_state_dict(weights)
        return network.requires_grad_(False)

    def start_from(self, other: "Trainable") -> None:
        """Take the weights that another network of this design has in common with this one.

        Luminance comes first among the colours, so gray and colour networks can start each other.
        """
        own, given = self.state_dict(), other.state_dict()
        if type(other) is not type(self) or any(
            other.settings.get(name) != self.settings.get(name) for name in ("layer", "blocks")
        ):
            raise ValueError(f"cannot start a network of {self.settings} from {other.settings}")
        for name in own.keys() & given.keys():
            common = tuple(map(slice, map(min, own[name].shape, given[name].shape)))
            own[name].mul_(0.3)[common] = given[name][common]

    def save(self, path: StrPath, training: Mapping[str, Any] | None = None) -> None:
        """Write the weights at half precision, with a record of how they were trained."""
        weights = {name: value.half() for name, value in self.state_dict().items()}
        save_tensors(path, "denoiser", weights, {"network": self.settings, "training": training})

    def channels_last(self) -> None:
        """Lay the kernels out as the fastest convolutions want them."""
        for weight in self.parameters():
            if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.ndim):
                weight.data = weight.data.contiguous(memory_format=layout)
