"""What a camera's own demosaicing does to a colour image.

Its errors lie along edges, as zips and false colours at the finest scale. Deblurring amplifies them
far more than the noise, unless the prior has learned to know them.
"""

import torch
from torch import Tensor


def demosaiced(image: Tensor, hardness: Tensor, shared: Tensor) -> Tensor:
    """``(B, 3, H, W)`` sampled by a Bayer pattern and filled in again, with a circular boundary.

    Green follows the smoother direction, as in Hamilton and Adams, "Adaptive Color Plane
    Interpolation in Single Sensor Color Electronic Camera". A ``hardness`` of 0 takes both alike.
    The colours share their detail where ``shared`` is 1. With both at 0 it is bilinear.
    """
    sites = torch.zeros_like(image[:1])
    sites[:, 0, ::2, ::2] = sites[:, 2, 1::2, 1::2] = 1
    sites[:, 1] = 1 - sites.sum(1)
    raw, guesses, roughness = (image * sites).sum(1, keepdim=True), [], []
    for axis in (2, 3):
        before, after = raw.roll(1, axis), raw.roll(-1, axis)
        bend = 2 * raw - raw.roll(2, axis) - raw.roll(-2, axis)
        guesses.append((before + after) / 2 + shared * bend / 4)
        roughness.append(((before - after).abs() + bend.abs() + 1e-9).log())
    share = torch.sigmoid(hardness * (roughness[0] - roughness[1]))
    green = guesses[0].lerp(guesses[1], share).lerp(raw, sites[:, 1:2])
    # Red and blue are green plus their bilinear differences from it.
    differences = (raw - shared * green) * sites
    for axis in (2, 3):
        differences = differences + (differences.roll(1, axis) + differences.roll(-1, axis)) / 2
    red, _, blue = (shared * green + differences).split(1, 1)
    return torch.cat([red, green, blue], 1)
