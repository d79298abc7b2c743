"""Motion blur in part of the frame."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch

from pnp_sv.physics import checks
from pnp_sv.physics.product_convolution import ProductConvolution


class MaskedMotionBlur(ProductConvolution):
    """y = k ∗ (m · x) + (1 − m) · x: what lies under the mask m moves, and the rest is still.

    Args:
        kernel: The ``(h, w)`` path of the motion, such as `motion_kernel`, at any scale.
        mask: ``(H, W)``, from 0 to 1.

    With ``mode="gathering"`` the mask applies to the blurred image instead, and no light crosses
    its edge. See `ProductConvolution` for the other settings.
    """

    def __init__(self, kernel: Any, mask: Any, **settings: Any) -> None:
        kernel, mask = checks.real_tensor(kernel, "kernel"), checks.real_tensor(mask, "mask")
        if kernel.ndim != 2 or mask.ndim != 2 or mask.min() < 0 or mask.max() > 1:
            raise ValueError(
                f"got a kernel of shape {tuple(kernel.shape)} and a mask of shape "
                f"{tuple(mask.shape)} from {mask.min():.3g} to {mask.max():.3g}; give an (h, w) "
                "kernel and an (H, W) mask from 0 to 1"
            )
        checks.check_light(kernel[None, None])
        still = torch.zeros_like(kernel)
        still[len(still) // 2, still.shape[1] // 2] = 1
        kernels = torch.stack([kernel / kernel.sum(), still])
        super().__init__(kernels, torch.stack([mask, 1 - mask]), **settings)

    @classmethod
    def rebuild(cls, arguments: Mapping[str, Any]) -> Self:
        rest = dict(arguments)
        return cls(rest.pop("kernels")[0, 0], rest.pop("weights")[0, 0], **rest)


def motion_kernel(length: float, angle: float = 0.0) -> np.ndarray:
    """A straight streak of ``length`` pixels, ``angle`` degrees anticlockwise from the right."""
    if not 0 <= length <= 1024:
        raise ValueError(f"got length={length}; give 0 to 1024 pixels")
    half, turn = int(np.ceil(length / 2)), np.radians(angle)
    path = np.linspace(-length / 2, length / 2, 16 * half + 1)
    down, across = (
        np.maximum(1 - abs(np.arange(-half, half + 1)[:, None] - path * slope), 0)
        for slope in (-np.sin(turn), np.cos(turn))
    )
    return down @ across.T / len(path)
