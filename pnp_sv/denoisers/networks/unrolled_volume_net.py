"""The network behind DPIR's default prior for volumes.

The constants that scale its inputs are heuristics, and saved weights depend on them.
"""

from typing import Any

import torch
from torch import Tensor

from pnp_sv.base.gradients import Scalar
from pnp_sv.denoisers.images import MIN_SIGMA
from pnp_sv.denoisers.networks.bands import grid_padding, to_cells
from pnp_sv.denoisers.networks.conditioning import Conditioning
from pnp_sv.denoisers.networks.volume_net import TYPICAL_ASPECT, VolumeNet, local_mean
from pnp_sv.denoisers.prior import Guide, Stage
from pnp_sv.kernels.cells import shuffle
from pnp_sv.kernels.smoothing import smooth

# A Gaussian of this σ in voxels removes nearly all of a pattern whose period is two voxels.
_DETAIL_WIDTH = 0.85
# The pattern's amplitude is averaged with a Gaussian of this σ in cells.
_PATTERN_WIDTH = 1.5


class UnrolledVolumeNet(VolumeNet):
    """A `VolumeNet` that also reads a `Guide`. Without one it is a Gaussian denoiser.

    Beside the contrast, it sees what the last data step changed, what the earlier iterations did,
    the brightness, and which voxels were not measured.
    """

    guidable = conditioned = True
    maps = 5

    def __init__(self, **settings: Any) -> None:
        settings["design"] = "unrolled volume"
        super().__init__(**settings)
        self.conditioning = Conditioning(self.widths, axes=3)
        for layer in self.head, self.filters:  # The guide's maps begin with no effect.
            layer.weight.data[:, layer.in_channels // self.maps :] = 0

    def penalty_factor(self, stage: Stage) -> Scalar:
        return self.conditioning.penalty_factor(stage)

    def forward(
        self,
        x: Tensor,
        sigma: Tensor | float,
        aspect: float = TYPICAL_ASPECT,
        guide: Guide | None = None,
    ) -> Tensor:
        sigma = torch.as_tensor(sigma, dtype=x.dtype, device=x.device)
        sigma = sigma.reshape(-1, 1, 1, 1, 1).clamp_min(MIN_SIGMA)
        sigma, biases = self.conditioning(sigma, guide)
        maps = [(x - local_mean(x)) / sigma]
        if guide:
            # The solver shows the square root of the light above the lower bound.
            maps += [guide.maps.change / sigma, guide.maps.progress / sigma, x / (4 * sigma)]
            maps.append(guide.maps.unmeasured)
        else:
            maps += [torch.zeros_like(x)] * (self.maps - 1)
        denoised = x.addcmul(sigma, self._noise(maps, aspect, biases, guide), value=-1)
        return denoised - _cell_pattern(denoised, sigma) if guide else denoised


def _cell_pattern(x: Tensor, sigma: Tensor) -> Tensor:
    """The part of a volume that repeats every two voxels, as the network's cells do.

    Where no scene fits the data, the network leaves a trace of its cells. A volume's data step
    changes each voxel in proportion to its light, and would make that trace a grid of dots.
    """
    padding, inside = grid_padding(x.shape[2:], 2, None)
    detail = x - smooth(x[:, 0], _DETAIL_WIDTH)[:, None]
    # A bright point has every period. The limit keeps it from passing for a pattern.
    cells = to_cells([detail.clamp(-sigma, sigma)], padding, multiple=1)
    by_place = smooth(cells.flatten(0, 1), _PATTERN_WIDTH).view(cells.shape)
    return shuffle(by_place - by_place.mean(1, keepdim=True))[inside]
