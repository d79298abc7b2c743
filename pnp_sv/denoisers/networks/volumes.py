"""Makes a prior for ``(B, C, D, H, W)`` volumes of a 3-D network."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from pnp_sv.base.gradients import Scalar
from pnp_sv.denoisers.functions import outer_guide
from pnp_sv.denoisers.images import in_tiles, noise_levels
from pnp_sv.denoisers.networks.adapter import at_least_float32, call_network
from pnp_sv.denoisers.networks.volume_net import TYPICAL_ASPECT, VolumeNet
from pnp_sv.denoisers.prior import Guide, Prior, Stage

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

    @property
    def unrolled(self) -> bool:  # type: ignore[override]
        return self.network.unrolled

    @property
    def guidable(self) -> bool:  # type: ignore[override]
        return self.network.guidable

    @property
    def conditioned(self) -> bool:  # type: ignore[override]
        return self.network.conditioned

    def penalty_factor(self, stage: Stage) -> Scalar:
        return self.network.penalty_factor(stage)

    def __call__(self, x: Tensor, sigma: Tensor | float, guide: Guide | None = None) -> Tensor:
        guide = guide or outer_guide(x, self)
        levels = noise_levels(x, sigma, axes=[3]).repeat_interleave(x.shape[1], 0)
        network = self.network.to(x.device)

        def denoise(tile: Tensor, *maps: Tensor) -> Tensor:
            guidance = {"guide": guide.with_maps(maps)} if guide else {}
            return call_network(network, tile, levels, self.aspect, **guidance)

        volumes = x, *(guide.maps if guide else ())
        gray_volumes = (at_least_float32(volume).flatten(0, 1)[:, None] for volume in volumes)
        side = max(round((_MAX_TILE_VOXELS / x.shape[2]) ** 0.5), _MIN_TILE_SIDE)
        return in_tiles(denoise, *gray_volumes, side=side, halo=_HALO).view(x.shape).to(x)
