"""One adapter that makes any network a ``denoise(x, sigma)`` for any image."""

import copy
from itertools import chain
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from pnp_sv.base.devices import tensors_of
from pnp_sv.base.gradients import Scalar, refuse_gradient
from pnp_sv.denoisers.functions import outer_guide
from pnp_sv.denoisers.images import MIN_SIGMA, TILE_SIDE, in_tiles, noise_levels
from pnp_sv.denoisers.prior import Guide, Prior, Stage


class NetworkDenoiser(nn.Module, Prior):
    """Pads, casts and regroups channels for ``network``, and gives σ its usual meaning.

    Args:
        network: A module that is called as ``network(x, sigma)``, with one σ for each image.
        channels: The number of channels that it takes. A gray network sees channels one by one,
            and a colour one sees a gray image three times.
        multiple: The number that the sides of its input must be multiples of.
        sigma: ``"given"`` if it uses σ. ``"blind"`` if it estimates the noise itself: the rms of
            what it removes is then limited to σ. A number if it was trained at that one level: the
            image's contrast is then scaled to match.
        unrolled: Whether it was trained inside DPIR's loop.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        channels: int,
        multiple: int = 1,
        sigma: Literal["given", "blind"] | float = "given",
        unrolled: bool = False,
    ) -> None:
        super().__init__()
        self.network = network.eval().requires_grad_(False)
        self.channels, self.multiple, self.sigma = channels, multiple, sigma
        self.unrolled = unrolled
        self.guidable = isinstance(network, Prior) and network.guidable
        self.conditioned = isinstance(network, Prior) and network.conditioned

    def forward(self, x: Tensor, sigma: Tensor | float, guide: Guide | None = None) -> Tensor:
        if self.guidable and guide is None:
            guide = outer_guide(x, self)
        channels_differ = x.shape[1] != self.channels
        images = self._match_channels(x)
        levels = noise_levels(x, sigma).to(images).clamp_min(MIN_SIGMA)
        if channels_differ:
            levels = levels.repeat_interleave(x.shape[1], 0)
        first_weight = next(chain(self.network.parameters(), self.network.buffers()), None)
        if first_weight is not None and first_weight.device != x.device:
            self.network.to(x.device)

        if isinstance(self.sigma, float):
            # The image is scaled about mid-gray until its noise is what the network was trained on.
            mean = images.mean((2, 3), keepdim=True)
            gain = self.sigma / levels
            scaled = (images - mean) * gain + 0.5
            result = (self._denoise_in_tiles(scaled, levels) - 0.5) / gain + mean
        else:
            result = self._denoise_in_tiles(images, levels, guide)
        if self.sigma == "blind":
            removed_rms = (result - images).square().mean((1, 2, 3), keepdim=True).sqrt()
            result = images.lerp(result, (levels / removed_rms).clamp_max(1))
        if channels_differ:
            result = result.mean(1).view(x.shape)
        return result.to(x.dtype)

    def penalty_factor(self, stage: Stage) -> Scalar:
        return self.network.penalty_factor(stage) if isinstance(self.network, Prior) else 1.0

    def takes_batches(self, channels: int) -> bool:
        if channels != self.channels:
            return False
        return self.network.takes_batches(channels) if isinstance(self.network, Prior) else True

    def _match_channels(self, x: Tensor) -> Tensor:
        """x with the network's number of channels. If need be, each channel becomes an image."""
        x = at_least_float32(x)
        if x.shape[1] == self.channels:
            return x
        return x.flatten(0, 1)[:, None].expand(-1, self.channels, -1, -1)

    def _denoise_in_tiles(self, x: Tensor, levels: Tensor, guide: Guide | None = None) -> Tensor:
        def denoise(tile: Tensor, *maps: Tensor) -> Tensor:
            height, width = tile.shape[2:]
            padding = 0, -width % self.multiple, 0, -height % self.multiple
            arguments: list[Any] = [levels.flatten()]
            if guide:  # A network that takes a guide takes any size, so the maps need no padding.
                arguments.append(guide.with_maps(maps))
            padded = F.pad(tile, padding, mode="replicate") if any(padding) else tile
            return call_network(self.network, padded, *arguments)[..., :height, :width]

        guide_maps = map(self._match_channels, guide.maps if guide else ())
        return in_tiles(denoise, x, *guide_maps, side=getattr(self.network, "tile_side", TILE_SIDE))


def at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def call_network(network: nn.Module, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """Compute ``network(x, …)`` in the precision of x, without changing the network's weights.

    A network that sets ``differentiable = False`` runs in single precision, and without gradients.
    """
    if not getattr(network, "differentiable", True):
        refuse_gradient(x)
        with torch.no_grad():
            return network(x.float(), *(argument.float() for argument in arguments)).to(x)
    if all(t.dtype == x.dtype for t in tensors_of(network) if t.is_floating_point()):
        return network(x, *arguments, **keywords)
    tensors = dict(chain(network.named_parameters(), network.named_buffers()))
    cast = {name: tensor.to(x) for name, tensor in tensors.items() if tensor.is_floating_point()}
    # Other threads may be using the network, and functional_call swaps its tensors for a while.
    # It therefore gets a copy of the modules, which shares the tensors.
    shell = copy.deepcopy(network, {id(tensor): tensor for tensor in tensors.values()})
    return functional_call(shell, cast, (x, *arguments), keywords)
