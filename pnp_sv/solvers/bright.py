"""A few sources that outshine the rest are restored on their own.

Left in, they would set the intensity scale, and the ripples of their restoration would drown
their neighbours. Taken out, the solver sees an ordinary image. Hook and Lucy, "Image Restorations
of High Photometric Quality", split a scene in two for the same reason.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from pnp_sv.solvers.filters import fill, smooth
from pnp_sv.solvers.model import Model
from pnp_sv.solvers.multiplicative import multiplicative_updates

_OUTSHINE = 6
_ITERATIONS = 80


class BrightSources(NamedTuple):
    """The scene of the sources alone, its light on the sensor, and the height of all else."""

    scene: Tensor
    light: np.ndarray
    rest: float


def bright_sources(
    model: Model, y: np.ndarray, valid: np.ndarray, deviation: float
) -> BrightSources | None:
    """The few peaks, if any, that stand far above the others."""
    if model.psfs is None:
        return None
    smoothed = smooth(y.max(0, keepdims=True), 1)
    ground = np.median(smoothed)
    height = smoothed - ground
    peaks = height[(height == ndimage.maximum_filter(height, 7)) & (height > 3 * deviation)]
    if len(peaks) < 4:
        return None
    few = min(len(peaks) // 3, 20 + len(peaks) // 50)
    rest = max(np.sort(peaks)[-1 - few], -np.quantile(height, 0.01))
    if not height.max() > 3 * _OUTSHINE * rest:
        return None

    cores = np.broadcast_to(height > _OUTSHINE * rest, y.shape)
    # The background under the sources, continued from where their light has faded.
    halos = ndimage.binary_propagation(cores, mask=np.broadcast_to(height > 1.5 * rest, y.shape))
    under = smooth(fill(y, ~ndimage.binary_dilation(halos, np.ones((1, 5, 5)))), 2)
    excess = model.tensor(np.maximum(y - under, 0) / height.max())
    support = model.lift(model.tensor(ndimage.binary_dilation(cores, np.ones((1, 3, 3))))) > 0
    if _off_centre(model.psfs):
        support |= model.At(excess * model.tensor(cores)) > _OUTSHINE * rest / height.max() / 2
    background = float(rest / height.max())
    start = torch.where(support, model.At(excess), 0)
    steps = multiplicative_updates(
        model, excess + background, model.tensor(valid), start, background
    )
    *_, (scene, _) = islice(steps, _ITERATIONS)
    scene = scene * float(height.max())
    return BrightSources(scene, model.array(model.A(scene)), float(rest))


def _off_centre(psfs: np.ndarray) -> bool:
    centres = psfs[:, psfs.shape[1] // 2, psfs.shape[2] // 2]
    return bool((centres < 0.5 * psfs.max((1, 2))).any())
