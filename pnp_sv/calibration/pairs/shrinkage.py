"""Denoise least-squares PSFs with an empirical Wiener filter in overlapping windows.

A PSF is sparse in place and frequency together: most of its box is dark or smooth, and each fringe
has one direction. Least squares leaves noise in all of those coefficients alike.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.calibration.pairs.image_pairs import ImagePairs
from pnp_sv.calibration.pairs.whitening import Whitening
from pnp_sv.physics.boundary import Margin, Shape

# A window has at most this side, in taps (a heuristic).
_WINDOW_SIDE = 32
# Neighbouring nodes are fitted to the same pixels. The error in a node's PSF therefore has roughly
# this many times the variance that it would have if no other node's window overlapped it.
_VARIANCE_INFLATION = 6


def shrink_psfs(psfs: Tensor, pairs: ImagePairs, grid: Shape, noise_variance: float) -> Tensor:
    """Denoise ``(rows · cols, k, k)`` PSFs that were fitted to pairs with this much noise.

    Shrinkage also disturbs the low frequencies, where the errors of neighbouring nodes cancel, so
    the caller should follow it with a few steps of least squares.
    """
    size = psfs.shape[-1]
    stride = max(min(_WINDOW_SIDE, size) // 2, 1)
    side = 2 * stride
    whitening = Whitening(replace(pairs, margin=Margin(pairs.margin.frame, (side, side))))
    # The squares of these windows add up to 1, and have a mean of a quarter.
    sine = torch.sin(math.pi * (torch.arange(side) + 0.5) / side)
    window = torch.outer(sine, sine)
    pixels = _pixels_per_node(pairs, grid)
    noise_power = (_VARIANCE_INFLATION * noise_variance / 4 / pixels).view(-1, 1, 1, 1)

    padded = F.pad(psfs, (stride, stride + -size % stride) * 2)
    patches = padded.unfold(1, side, stride).unfold(2, side, stride) * window
    coefficients = whitening.whiten(patches.flatten(0, 2)).view(len(psfs), -1, side, side)
    # One coefficient is a poor estimate of its power, so it is mixed with its 3×3 neighbours.
    local_power = F.avg_pool2d(coefficients**2, 3, 1, 1, count_include_pad=False)
    power = (coefficients**2 + 3 * local_power) / 4
    coefficients = coefficients * (1 - noise_power / power.clamp_min(1e-36)).clamp_min(0)

    patches = whitening.unwhiten(coefficients.view(-1, side**2)) * window
    columns = patches.view(len(psfs), -1, side**2).mT
    overlap_added = F.fold(columns, padded.shape[1:], side, stride=stride)
    return overlap_added[:, 0, stride : stride + size, stride : stride + size]


def _pixels_per_node(pairs: ImagePairs, grid: Shape) -> Tensor:
    """The effective number of pixels that measure each node's PSF, as a ``grid``."""
    # A bilinear window's squares add up to (2/3)² of a cell, and to half as much at each edge.
    rows, cols = (F.pad(torch.ones(n - 2), (1, 1), value=0.5) / (n - 1) for n in grid)
    return len(pairs) * pairs.weights.sum() * 4 / 9 * torch.outer(rows, cols)
