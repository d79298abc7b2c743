"""Motion blur in part of the frame."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch

from pnp_sv.physics import checks
from pnp_sv.physics.product_convolution import ProductConvolution

_MAX_LENGTH = 1024
# A streak is drawn as about this many points for each pixel of its length.
_POINTS_PER_PIXEL = 8


class MaskedMotionBlur(ProductConvolution):
    """y = k ∗ (m · x) + (1 − m) · x: what lies under the mask m moves, and the rest is still.

    Args:
        kernel: The ``(h, w)`` path of the motion, such as `motion_kernel`, at any scale.
        mask: ``(H, W)``, from 0 to 1.

    With ``mode="gathering"`` the mask applies to the blurred image instead, and no light crosses
    its edge. See `ProductConvolution` for the other settings.
    """

    def __init__(self, kernel: Any, mask: Any, **settings: Any) -> None:
        kernel = checks.real_tensor(kernel, "kernel")
        mask = checks.real_tensor(mask, "mask")
        if kernel.ndim != 2 or mask.ndim != 2 or mask.min() < 0 or mask.max() > 1:
            raise ValueError(
                f"got a kernel of shape {tuple(kernel.shape)} and a mask of shape "
                f"{tuple(mask.shape)} from {mask.min():.3g} to {mask.max():.3g}; give an (h, w) "
                "kernel and an (H, W) mask from 0 to 1"
            )
        checks.check_light(kernel[None, None])
        identity = torch.zeros_like(kernel)
        identity[kernel.shape[0] // 2, kernel.shape[1] // 2] = 1
        kernels = torch.stack([kernel / kernel.sum(), identity])
        super().__init__(kernels, torch.stack([mask, 1 - mask]), **settings)

    def changed(self, **keywords: Any) -> Self:
        if any(keywords.get(name) is not None for name in self.channel_axes):
            raise ValueError("a MaskedMotionBlur takes a new kernel= or mask=, and not its terms")
        return super().changed(**keywords)

    @classmethod
    def rebuild(cls, arguments: Mapping[str, Any]) -> Self:
        """Take the kernel and the mask from the first of the two terms that `arguments` gives."""
        settings = dict(arguments)
        kernel = settings.pop("kernels").flatten(0, -3)[0]
        mask = settings.pop("weights").flatten(0, -3)[0]
        return cls(**{"kernel": kernel, "mask": mask} | settings)


def motion_kernel(length: float, angle: float = 0.0) -> np.ndarray:
    """A straight streak of ``length`` pixels, ``angle`` degrees anticlockwise from the right."""
    if not 0 <= length <= _MAX_LENGTH:
        raise ValueError(f"got length={length}; give 0 to {_MAX_LENGTH} pixels")
    radius = int(np.ceil(length / 2))
    pixels = np.arange(-radius, radius + 1)[:, None]
    path = np.linspace(-length / 2, length / 2, 2 * radius * _POINTS_PER_PIXEL + 1)
    # Each point of the path is shared bilinearly among the four pixels around it.
    row_weights = np.maximum(1 - abs(pixels + path * np.sin(np.radians(angle))), 0)
    col_weights = np.maximum(1 - abs(pixels - path * np.cos(np.radians(angle))), 0)
    return row_weights @ col_weights.T / len(path)
