"""One adapter that makes any network a ``denoise(x, sigma)`` for any image."""

import copy
from collections.abc import Callable, Collection
from itertools import chain
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from pnp_sv.base.gradients import refuse_gradient
from pnp_sv.denoisers.prior import Guide, Prior, as_prior, warn_if_wrapped

# Large images are denoised in overlapping tiles, which bounds memory and keeps work in cache.
_TILE, _HALO = 768, 48


class NetworkDenoiser(nn.Module, Prior):
    """Pads, casts and regroups channels for ``network``, and gives σ its usual meaning.

    Args:
        network: Called as ``network(x, sigma)``, with one σ for each image.
        channels: How many it takes. A gray network sees channels one by one; a colour one sees a
            gray image three times.
        multiple: What the sides of its input must be a multiple of.
        sigma: ``"given"`` if it uses σ. ``"blind"`` if it judges the noise itself: it is then not
            allowed to remove more than σ. A number if it was trained at that one level: the
            image's contrast is then scaled to match.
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
        self.unrolled, self.guidable = unrolled, as_prior(network).guidable

    def forward(self, x: Tensor, sigma: Tensor | float, guide: Guide | None = None) -> Tensor:
        if self.unrolled and guide is None:
            warn_if_wrapped()
        images = self._regrouped(x)
        levels = noise_levels(x, sigma).to(images).clamp_min(1e-12)
        if x.shape[1] != self.channels:
            levels = levels.repeat_interleave(x.shape[1], 0)
        if next(chain(self.network.parameters(), self.network.buffers()), x).device != x.device:
            self.network.to(x.device)

        if isinstance(self.sigma, float):
            mean, gain = images.mean((2, 3), keepdim=True), self.sigma / levels
            result = (self._tiled((images - mean) * gain + 0.5, levels) - 0.5) / gain + mean
        else:
            result = self._tiled(images, levels, guide)
        if self.sigma == "blind":
            removed = (result - images).square().mean((1, 2, 3), keepdim=True).sqrt()
            result = images.lerp(result, (levels / removed).clamp_max(1))
        if x.shape[1] != self.channels:
            result = result.mean(1).view(x.shape)
        return result.to(x.dtype)

    def _regrouped(self, x: Tensor) -> Tensor:
        if x.shape[1] == self.channels:
            return at_least_single(x)
        return at_least_single(x).flatten(0, 1)[:, None].expand(-1, self.channels, -1, -1)

    def _tiled(self, x: Tensor, levels: Tensor, guide: Guide | None = None) -> Tensor:
        def denoise(tile: Tensor) -> Tensor:
            height, width = tile.shape[2:]
            padding = 0, -width % self.multiple, 0, -height % self.multiple
            image, *maps = F.pad(tile, padding, mode="replicate").split(self.channels, 1)
            own = [guide._replace(change=maps[0], margin_mask=maps[1])] if guide else []
            return run(self.network, image, levels.flatten(), *own)[..., :height, :width]

        maps = [guide.change, guide.margin_mask] if guide else []
        return in_tiles(denoise, torch.cat([x, *map(self._regrouped, maps)], 1))


def at_least_single(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def run(network: nn.Module, x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """``network(x, …)`` in the precision of x. The network keeps its own.

    One that sets ``differentiable = False`` runs in single precision, and without gradients.
    """
    if not getattr(network, "differentiable", True):
        refuse_gradient(x)
        with torch.no_grad():
            return network(x.float(), *(part.float() for part in arguments)).to(x)
    tensors = dict(chain(network.named_parameters(), network.named_buffers()))
    cast = {k: t.to(x) for k, t in tensors.items() if t.is_floating_point() and t.dtype != x.dtype}
    if not cast:
        return network(x, *arguments, **keywords)
    # Other threads may be using the network, and functional_call swaps its tensors for a while.
    twin = copy.deepcopy(network, {id(t): t for t in tensors.values()})
    return functional_call(twin, cast, (x, *arguments), keywords)


def in_tiles(
    denoise: Callable[[Tensor], Tensor], x: Tensor, side: int = _TILE, halo: int = _HALO
) -> Tensor:
    """Halve the last two axes of ``x``, with an overlap, until the parts are small."""
    axis = -2 if x.shape[-2] > x.shape[-1] else -1
    size = x.shape[axis]
    if size <= side:
        return denoise(x)
    middle = size // 2 // halo * halo
    first = in_tiles(denoise, x.narrow(axis, 0, middle + halo), side, halo)
    second = in_tiles(denoise, x.narrow(axis, middle - halo, size - middle + halo), side, halo)
    halves = first.narrow(axis, 0, middle), second.narrow(axis, halo, size - middle)
    return torch.cat(halves, axis)


def noise_levels(x: Tensor, sigma: Tensor | float, axes: Collection[int] = (2,)) -> Tensor:
    """Check a denoiser's arguments, and return a σ for each image, shaped to broadcast against x.

    ``axes`` are the numbers of spatial axes that the denoiser takes.
    """
    if not isinstance(x, Tensor) or x.ndim - 2 not in axes or not x.is_floating_point():
        shapes = " or ".join(f"(B, C, {'D, ' * (count == 3)}H, W)" for count in axes)
        raise ValueError(
            f"got {type(x).__name__} of shape {tuple(x.shape)} and type {x.dtype}; this denoiser "
            f"takes a {shapes} tensor of floats"
        )
    ones = (1,) * (x.ndim - 1)
    levels = torch.as_tensor(sigma, dtype=x.dtype, device=x.device).reshape(-1, *ones)
    if len(levels) not in (1, len(x)) or not (levels >= 0).all():
        raise ValueError(f"got sigma={sigma}; give one non-negative number, or one for each image")
    return levels.expand(len(x), *ones)
