"""What trainable denoisers share: their settings, and their file."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from pnp_sv.atomic import StrPath
from pnp_sv.storage import save_tensors


class Trainable(nn.Module):
    """Called as ``network(x, sigma)``. ``settings`` are the arguments that build it again."""

    #: Whether it was trained inside DPIR, and not on white noise.
    unrolled = False
    #: The number of spatial axes that it takes.
    axes = 2

    def __init__(self, channels: int, **settings: Any) -> None:
        super().__init__()
        if channels not in (1, 3):
            raise ValueError(f"got {channels} channels; the network takes 1 (gray) or 3 (RGB)")
        self.channels, self.settings = channels, {"channels": channels, **settings}

    def start_from(self, other: "Trainable") -> None:
        """Take another network's weights. A gray one fills the luminance path of a colour one."""
        alike = other.settings | {"channels": self.channels} == self.settings
        if not alike or other.channels > self.channels:
            raise ValueError(f"cannot start a network of {self.settings} from {other.settings}")
        for own, given in zip(self.state_dict().values(), other.state_dict().values(), strict=True):
            own.mul_(0.3)[tuple(map(slice, given.shape))] = given

    def save(self, path: StrPath, training: Mapping[str, Any] | None = None) -> None:
        """Write the weights at half precision, with a record of how they were trained."""
        weights = {name: value.half() for name, value in self.state_dict().items()}
        save_tensors(path, "denoiser", weights, {"network": self.settings, "training": training})

    def channels_last(self) -> None:
        """Lay the kernels out as the fastest convolutions want them."""
        for weight in self.parameters():
            if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(weight.ndim):
                weight.data = weight.data.contiguous(memory_format=layout)
