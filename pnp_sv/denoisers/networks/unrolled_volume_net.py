"""The network behind DPIR's default prior for volumes.

The constants that scale its inputs are heuristics, and saved weights depend on them.
"""

from typing import Any

import torch
from torch import Tensor

from pnp_sv.base.gradients import Scalar
from pnp_sv.denoisers.images import MIN_SIGMA
from pnp_sv.denoisers.networks.conditioning import Conditioning
from pnp_sv.denoisers.networks.volume_net import TYPICAL_ASPECT, VolumeNet, local_mean
from pnp_sv.denoisers.prior import Guide, Stage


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
        return x.addcmul(sigma, self._noise(maps, aspect, biases, guide), value=-1)
