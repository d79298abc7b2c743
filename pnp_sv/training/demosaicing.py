"""What a camera's own demosaicing does to a colour image.

Its errors lie along edges, as zipper artefacts and false colours at the finest scale. Deblurring
amplifies them far more than the noise, unless the prior has learned to recognise them.
"""

import torch
from torch import Tensor


def bayer_pattern(image: Tensor) -> Tensor:
    """A ``(1, 3, H, W)`` map that is 1 where an RGGB sensor measures each colour, and else 0."""
    bayer = torch.zeros_like(image[:1])
    bayer[:, 0, ::2, ::2] = 1
    bayer[:, 2, 1::2, 1::2] = 1
    bayer[:, 1] = 1 - bayer.sum(1)
    return bayer


def simulate_demosaicing(
    image: Tensor, edge_sensitivity: Tensor, colour_coupling: Tensor
) -> Tensor:
    """Sample ``(B, 3, H, W)`` with a Bayer pattern and interpolate it, with a circular boundary.

    Green is interpolated along the smoother direction, as in Hamilton and Adams, "Adaptive Color
    Plane Interpolation in Single Sensor Color Electronic Camera". An ``edge_sensitivity`` of 0
    weighs both directions alike. With a ``colour_coupling`` of 1 the colours share their detail,
    and with 0 they do not. Both are ``(B, 1, 1, 1)``, and both at 0 give bilinear interpolation.
    """
    bayer = bayer_pattern(image)
    raw = (image * bayer).sum(1, keepdim=True)

    estimates, log_roughness = [], []
    for axis in (2, 3):
        before, after = raw.roll(1, axis), raw.roll(-1, axis)
        curvature = 2 * raw - raw.roll(2, axis) - raw.roll(-2, axis)
        estimates.append((before + after) / 2 + colour_coupling * curvature / 4)
        log_roughness.append(((before - after).abs() + curvature.abs() + 1e-9).log())
    horizontal_weight = torch.sigmoid(edge_sensitivity * (log_roughness[0] - log_roughness[1]))
    green = estimates[0].lerp(estimates[1], horizontal_weight)
    green = green.lerp(raw, bayer[:, 1:2])  # A green pixel keeps its measured value.

    # Red and blue are green plus their bilinearly interpolated differences from it.
    differences = (raw - colour_coupling * green) * bayer
    for axis in (2, 3):
        differences = differences + (differences.roll(1, axis) + differences.roll(-1, axis)) / 2
    red, _, blue = (colour_coupling * green + differences).split(1, 1)
    return torch.cat([red, green, blue], 1)
