"""A blur seen up close is a convolution: its power spectrum in each part of the frame."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.fft import rfft2

from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import grid_positions, hats, trimmed
from pnp_sv.physics.strips import Segment, StripFilter, strip_length, windowed_span

if TYPE_CHECKING:
    from pnp_sv.physics.operator import BlurOperator

_SMALLEST_STEP = 32
# Where in a tile its PSF is sampled, in steps. The mean of several has none of their deep zeros.
_SAMPLES = grid_positions(np.array([-0.3, 0.3]), np.array([-0.3, 0.3]))


def local_power(field: "BlurOperator", like: Tensor) -> StripFilter:
    """Σⱼ √wⱼ |Hⱼ|² √wⱼ ≈ A Aᵀ. With f(|Hⱼ|²) for |Hⱼ|², it approximates f(A Aᵀ) too."""
    knots = [
        np.linspace(0, n - 1, round(n / max(length, k / 2, _SMALLEST_STEP)) + 1)
        for n, length, k in zip(field.shape, field.variation_length(), field.psf_shape, strict=True)
    ]
    steps = np.array([axis[1] if len(axis) > 1 else 0 for axis in knots])

    def segment(axis: int, knot: int, start: int, weights: np.ndarray) -> Segment:
        # A window that ends at the frame's edge does not taper, so it must not wrap round.
        n, k = len(weights), field.psf_shape[axis]
        size = strip_length(max(n + k // 2 * (start == 0 or start + n == field.shape[axis]), k))
        span = windowed_span(start, np.sqrt(weights), size, like)
        return Segment(knot, size, span, span)

    def power(row: int, cols: list[int], size: Shape) -> Tensor:
        places = grid_positions(knots[0][[row]], knots[1][cols]) + _SAMPLES[:, None] * steps
        psfs = field.psfs_at(places.reshape(-1, 2).clip(0, np.array(field.shape) - 1))
        parts = psfs.to(like.dtype).to(like.device).split(len(cols))
        spectra = (rfft2(part, size) for part in parts)
        return torch.stack([s.real**2 + s.imag**2 for s in spectra]).mean(0)

    rows, cols = (
        [segment(axis, *window) for window in trimmed(hats(knots[axis], np.arange(n)))]
        for axis, n in enumerate(field.shape)
    )
    return StripFilter.build(rows, cols, power, (field.shape, field.shape), like)
