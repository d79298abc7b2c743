"""Makes a prior for ``(B, C, D, H, W)`` volumes of a 3-D network."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from torch import Tensor

from pnp_sv.denoisers.networks.adapter import at_least_single, in_tiles, noise_levels, run
from pnp_sv.denoisers.networks.volume_net import VolumeNet
from pnp_sv.denoisers.prior import Prior

# Tiles hold at most about this many voxels, with this overlap.
_TILE, _HALO = 2**22, 16


@dataclass(frozen=True, eq=False)
class VolumeDenoiser(Prior):
    """Shows ``network`` each channel, in tiles. ``aspect`` is a voxel's depth over its width."""

    trade_off = 0.15  # It removes more noise than other priors, so the data may count for more.

    network: VolumeNet
    aspect: float = 3.0

    def for_volumes(self, aspect: float) -> Self:
        return replace(self, aspect=aspect)

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        levels = noise_levels(x, sigma, axes=[3]).repeat_interleave(x.shape[1], 0)
        denoise = partial(run, self.network.to(x.device), sigma=levels, aspect=self.aspect)
        side = max(round((_TILE / x.shape[2]) ** 0.5), 6 * _HALO)
        return (
            in_tiles(denoise, at_least_single(x).flatten(0, 1)[:, None], side, _HALO)
            .view(x.shape)
            .to(x)
        )
