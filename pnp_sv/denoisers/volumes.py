"""Priors for ``(B, C, D, H, W)`` volumes, from a 3-D network or from any 2-D denoiser."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pnp_sv.denoisers.adapter import in_tiles, noise_levels
from pnp_sv.denoisers.prior import Prior
from pnp_sv.denoisers.volume_net import VolumeNet

# Tiles hold at most about this many voxels, with this overlap.
_TILE, _HALO = 2**22, 16


@dataclass(frozen=True, eq=False)
class VolumeDenoiser(Prior):
    """Shows ``network`` each channel, in tiles. ``aspect`` is a voxel's depth over its width."""

    network: VolumeNet
    unrolled: bool = False
    aspect: float = 3.0

    def for_volumes(self, aspect: float) -> Self:
        return replace(self, aspect=aspect)

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        return self.refine(x, sigma)

    def refine(
        self,
        x: Tensor,
        sigma: Tensor | float,
        maps: Tensor | None = None,
        numbers: Sequence[float] | None = None,
    ) -> Tensor:
        levels = noise_levels(x, sigma, axes=[3]).float().repeat_interleave(x.shape[1], 0)
        volumes = x.flatten(0, 1)[:, None]
        if maps is not None:
            volumes = torch.cat(
                [volumes, maps.unflatten(1, (-1, x.shape[1])).transpose(1, 2).flatten(0, 1)], 1
            )
        self.network.to(x.device)

        def denoise(tile: Tensor) -> Tensor:
            told = {} if maps is None else {"maps": tile[:, 1:], "numbers": numbers}
            return self.network(tile[:, :1], levels, self.aspect, **told)

        side = max(round((_TILE / x.shape[2]) ** 0.5), 6 * _HALO)
        return in_tiles(denoise, volumes.float(), side, _HALO).view(x.shape).to(x.dtype)
