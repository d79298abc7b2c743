"""The base class of the networks that are trained here, with their settings and their file."""

from collections.abc import Mapping
from functools import cache
from typing import Any, Self

import torch
from torch import nn

from pnp_sv.base.atomic import StrPath
from pnp_sv.base.storage import load_tensors, save_tensors
from pnp_sv.denoisers.prior import Prior

#: The initial weights of a residual branch, and of a last layer, are scaled by these heuristic
#: factors, so that an untrained denoiser is near the identity.
BRANCH_INIT_SCALE, OUTPUT_INIT_SCALE = 0.3, 0.1
# Weights that `start_from` has no value for are shrunk by this, to disturb the others little.
_NEW_WEIGHT_SCALE = 0.3


class Trainable(nn.Module, Prior):
    """A network that can be saved, with the ``settings`` that build it again.

    A denoiser among them is called as ``network(x, sigma)``.
    """

    #: The number of spatial axes that it takes.
    axes = 2
    #: Whether its weights are tied in training, which makes it equivariant to flips and rotations.
    tied = False
    #: For that tying, the names of the layers that read 2×2 cells of pixels, and that write them.
    input_layers: tuple[str, ...] = ()
    output_layers: tuple[str, ...] = ()

    def __init__(self, channels: int, **settings: Any) -> None:
        super().__init__()
        if channels not in (1, 3):
            raise ValueError(f"got {channels} channels; the network takes 1 (gray) or 3 (RGB)")
        self.channels = channels
        self.settings = {"channels": channels, **settings}

    @classmethod
    @cache
    @torch.inference_mode(False)  # A later caller may want gradients through the network.
    def bundled(cls, path: StrPath) -> Self:
        """The frozen network in this file, which is loaded once and shared by all callers."""
        weights, header = load_tensors(path, "denoiser")
        with torch.random.fork_rng([]):  # Initialising must not use up the caller's random numbers.
            network = cls(**header["network"])
        network.load_state_dict(weights)
        return network.requires_grad_(False)

    def start_from(self, other: "Trainable") -> None:
        """Copy the weights that another network of this design has in common with this one.

        Where two weights differ in size, their leading entries are copied. Luminance comes first
        among the colours, so gray and colour networks can start each other.
        """
        same_design = issubclass(type(self), type(other)) or issubclass(type(other), type(self))
        same_design = same_design and all(
            other.settings.get(name) == self.settings.get(name) for name in ("layer", "blocks")
        )
        if not same_design:
            raise ValueError(f"cannot start a network of {self.settings} from {other.settings}")
        targets, sources = self.state_dict(), other.state_dict()
        for name in targets.keys() & sources.keys():
            target, source = targets[name], sources[name]
            common = tuple(
                slice(min(sides)) for sides in zip(target.shape, source.shape, strict=True)
            )
            target.mul_(_NEW_WEIGHT_SCALE)
            target[common] = source[common]

    def save(self, path: StrPath, training: Mapping[str, Any] | None = None) -> None:
        """Write the weights at half precision, with a record of how they were trained."""
        weights = {name: value.half() for name, value in self.state_dict().items()}
        save_tensors(path, "denoiser", weights, {"network": self.settings, "training": training})

    def channels_last(self) -> None:
        """Store the kernels with their channels last, in which order convolutions are fastest."""
        layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
        for weight in self.parameters():
            if weight.ndim in layouts:
                weight.data = weight.data.contiguous(memory_format=layouts[weight.ndim])
