"""Takes the pairs' noise out of node PSFs.

A PSF is sparse in place and frequency together: most of its box is dark or smooth, and each fringe
has one direction. Least squares spreads the noise over all of those.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.calibration.pairs.stored import Pairs
from pnp_sv.calibration.pairs.whitening import Whitening
from pnp_sv.physics.boundary import Margin, Shape

_SIDE = 32
# The overlap of the nodes makes the noise about this many times that of a node which is alone.
_INFLATION = 6


def shrunk(psfs: Tensor, pairs: Pairs, grid: Shape, variance: float) -> Tensor:
    """An empirical Wiener filter in overlapping windows, for pairs with noise of this ``variance``.

    It also disturbs the low frequencies, where neighbours' errors cancel, so a short fit follows.
    """
    size = psfs.shape[-1]
    half = max(min(_SIDE, size) // 2, 1)
    side = 2 * half
    whitening = Whitening(replace(pairs, margin=Margin(pairs.margin.frame, (side, side))))
    # The squares of these windows add up to 1, and have a mean of a quarter.
    sine = torch.sin(math.pi * (torch.arange(side) + 0.5) / side)
    window = torch.outer(sine, sine)
    # A bilinear window's squares add up to (2/3)² of a cell, and to half as much at each edge.
    rows, cols = (F.pad(torch.ones(n - 2), (1, 1), value=0.5) / (n - 1) for n in grid)
    pixels = len(pairs) * pairs.weights.sum() * 4 / 9 * torch.outer(rows, cols)
    noise = (_INFLATION * variance / 4 / pixels).view(-1, 1, 1, 1)

    padded = F.pad(psfs, (half, half + -size % half) * 2)
    patches = padded.unfold(1, side, half).unfold(2, side, half) * window
    white = whitening.whiten(patches.flatten(0, 2)).view(len(psfs), -1, side, side)
    power = (white**2 + 3 * F.avg_pool2d(white**2, 3, 1, 1, count_include_pad=False)) / 4
    kept = white * (1 - noise / power.clamp_min(1e-36)).clamp_min(0)
    patches = (whitening.colour(kept.view(-1, side**2)) * window).view(len(psfs), -1, side**2)
    joined = F.fold(patches.mT, padded.shape[1:], side, stride=half)
    return joined[:, 0, half : half + size, half : half + size]
