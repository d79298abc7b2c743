"""PSFs for pixels of another size. Both ways keep a PSF's sum and its centre."""

from collections.abc import Sequence

import numpy as np
import scipy
import torch
from torch import Tensor


def resample_psfs(psfs: np.ndarray, ratio: Sequence[float]) -> np.ndarray:
    """``(..., *taps)`` PSFs on pixels that are ``ratio`` times as long on each of the last axes.

    The light between the new pixel edges is read off a monotone curve through the cumulative sum.
    """
    for axis, step in enumerate(ratio, -len(ratio)):
        size = psfs.shape[axis]
        edges = np.arange(size + 1) - size // 2 - 0.5
        half = int(np.ceil(-edges[0] / step - 0.5))
        if half > 4096:
            raise ValueError(f"resampling by {1 / step:.3g} gives a PSF of over 8192 pixels")
        wanted = (np.arange(2 * half + 2) - half - 0.5) * step
        light = np.insert(np.cumsum(psfs, axis, dtype=float), 0, 0, axis)
        curve = scipy.interpolate.PchipInterpolator(edges, light, axis)
        psfs = np.diff(curve(wanted.clip(edges[0], edges[-1])), axis=axis)
    return psfs


def bin_psfs(psfs: Tensor, factors: Sequence[int], *, points: bool = False) -> Tensor:
    """The response of binned pixels to a binned pixel of the scene: a triangle of weights.

    With ``points``, it is the response to a point at the centre of a bin: a box of weights.
    """
    for axis, factor in enumerate(factors, -len(factors)):
        size = psfs.shape[axis]
        half = -(-(size // 2) // factor)
        distance = torch.arange(size) - size // 2 - factor * torch.arange(-half, half + 1)[:, None]
        distance = distance.abs().to(psfs)
        weights = ((factor + 1) / 2 - distance if points else 1 - distance / factor).clamp(0, 1)
        psfs = (psfs.movedim(axis, -1) @ weights.T).movedim(-1, axis)
    return psfs
