"""Makes a prior for ``(B, C, D, H, W)`` volumes of a 3-D network."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from torch import Tensor

from pnp_sv.denoisers.images import in_tiles, noise_levels
from pnp_sv.denoisers.networks.adapter import at_least_float32, call_network
from pnp_sv.denoisers.networks.volume_net import TYPICAL_ASPECT, VolumeNet
from pnp_sv.denoisers.prior import Prior

# A tile spans the volume's depth, and holds about this many voxels at most. It reads a halo of
# this many pixels beyond the part that it keeps. Both sizes are heuristics.
_MAX_TILE_VOXELS, _HALO = 2**22, 16
_MIN_TILE_SIDE = 6 * _HALO


@dataclass(frozen=True, eq=False)
class VolumeDenoiser(Prior):
    """Applies ``network`` to each channel, in tiles. ``aspect`` is a voxel's depth over width."""

    # This heuristic lets the data count for more, as this prior removes more noise than others.
    trade_off = 0.15

    network: VolumeNet
    aspect: float = TYPICAL_ASPECT

    def for_volumes(self, aspect: float) -> Self:
        return replace(self, aspect=aspect)

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        levels = noise_levels(x, sigma, axes=[3]).repeat_interleave(x.shape[1], 0)
        denoise = partial(call_network, self.network.to(x.device), sigma=levels, aspect=self.aspect)
        side = max(round((_MAX_TILE_VOXELS / x.shape[2]) ** 0.5), _MIN_TILE_SIDE)
        gray_volumes = at_least_float32(x).flatten(0, 1)[:, None]
        return in_tiles(denoise, gray_volumes, side, _HALO).view(x.shape).to(x)
