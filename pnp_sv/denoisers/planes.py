"""Makes a prior of a function that only knows one gray plane, with noise of σ = 1."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.devices import tensor_like
from pnp_sv.base.gradients import refuse_gradient
from pnp_sv.denoisers.networks.adapter import in_tiles, noise_levels

#: Luminance and two colour differences. Orthonormal, so white noise stays white.
OPPONENT = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
_SMALLEST_SIDE = 16
# Noise below this share of the contrast is lost in single precision, and nothing is removed.
_SMALLEST_NOISE = 1e-6


@dataclass(frozen=True)
class PlaneDenoiser:
    """``denoise`` gets a float32 plane of zero mean, with sides of 16 to 768 pixels.

    It is not ``differentiable`` if the gradient that torch finds in it is not the whole.
    """

    denoise: Callable[[Tensor], Tensor]
    differentiable: bool = True

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        levels = noise_levels(x, sigma).flatten().repeat_interleave(x.shape[1])
        # Decompositions and distances between patches need more than half precision.
        with torch.autocast(x.device.type, enabled=False):
            planes = mix_colours(x, OPPONENT).flatten(0, 1)
            result = torch.stack([self._plane(*pair) for pair in zip(planes, levels, strict=True)])
            return mix_colours(result.view(x.shape), OPPONENT.T)

    def _plane(self, plane: Tensor, sigma: Tensor) -> Tensor:
        contrast, (height, width) = plane - plane.mean(), plane.shape
        if sigma <= _SMALLEST_NOISE * contrast.abs().max():
            return plane
        padding = 0, max(_SMALLEST_SIDE - width, 0), 0, max(_SMALLEST_SIDE - height, 0)
        noisy = F.pad((contrast / sigma).float()[None], padding, "replicate")[0]
        if not self.differentiable:
            refuse_gradient(noisy)
        if not (clean := in_tiles(self.denoise, noisy)).requires_grad:
            refuse_gradient(noisy)
        return plane + sigma * (clean - noisy)[:height, :width].to(plane)


def mix_colours(x: Tensor, matrix: Tensor) -> Tensor:
    """Changes the colour space of RGB images, and leaves any others as they are."""
    if x.shape[1] != 3:
        return x
    with torch.autocast(x.device.type, enabled=False):  # Its rounding would exceed faint noise.
        return torch.einsum("oc,bchw->bohw", tensor_like(matrix, x), x)
