"""Makes a prior of a function that only denoises one gray plane, with noise of σ = 1."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.base.gradients import refuse_gradient
from pnp_sv.denoisers.images import OPPONENT, in_tiles, mix_colours, noise_levels

# Smaller planes are padded, which leaves room for a few patches.
_MIN_SIDE = 16
# Noise below this fraction of the contrast is lost in single precision, so nothing is removed.
_MIN_RELATIVE_NOISE = 1e-6


@dataclass(frozen=True)
class PlaneDenoiser:
    """A denoiser for any image and any σ, from one for gray planes with noise of σ = 1.

    ``denoise`` gets a float32 plane of zero mean, with sides of 16 to 768 pixels. Give
    ``differentiable=False`` if the gradient that torch finds through it would be incomplete.
    """

    denoise: Callable[[Tensor], Tensor]
    differentiable: bool = True

    def __call__(self, x: Tensor, sigma: Tensor | float) -> Tensor:
        sigmas = noise_levels(x, sigma).flatten().repeat_interleave(x.shape[1])
        # Decompositions and distances between patches need more than half precision.
        with torch.autocast(x.device.type, enabled=False):
            planes = mix_colours(x, OPPONENT).flatten(0, 1)
            denoised = [self._denoise_plane(*pair) for pair in zip(planes, sigmas, strict=True)]
            return mix_colours(torch.stack(denoised).view(x.shape), OPPONENT.T)

    def _denoise_plane(self, plane: Tensor, sigma: Tensor) -> Tensor:
        contrast = plane - plane.mean()
        if sigma <= _MIN_RELATIVE_NOISE * contrast.abs().max():
            return plane
        height, width = plane.shape
        padding = 0, max(_MIN_SIDE - width, 0), 0, max(_MIN_SIDE - height, 0)
        noisy = F.pad((contrast / sigma).float()[None], padding, "replicate")[0]
        if not self.differentiable:
            refuse_gradient(noisy)
        denoised = in_tiles(self.denoise, noisy)
        if not denoised.requires_grad:  # The function may have left torch, as for NumPy.
            refuse_gradient(noisy)
        return plane + sigma * (denoised - noisy)[:height, :width].to(plane)
