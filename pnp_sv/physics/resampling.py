"""Pixels of another size. Resampling and binning both keep a PSF's sum and its centre."""

from collections.abc import Sequence

import numpy as np
import scipy
import torch
from torch import Tensor

# A stack that is sampled at the limit of resolution has an aspect of 2.5 to 4 at high NA.
_USUAL_ASPECT = 3.0
# A larger resampled PSF points to a wrong unit, and is refused before it is allocated.
_MAX_PSF_SIZE = 8192


def voxel_aspect(voxel_size: tuple[float, ...] | None) -> float:
    """A voxel's depth over its width. If its size is not known, a microscope's usual ratio."""
    return _USUAL_ASPECT if voxel_size is None else voxel_size[0] / voxel_size[-1]


def resample_psfs(psfs: np.ndarray, ratio: Sequence[float]) -> np.ndarray:
    """Resample ``(..., *taps)`` PSFs to pixels ``ratio`` times as long on each of the last axes.

    The light between the new pixel edges is read off a monotone curve through the cumulative sum.
    """
    for axis, step in enumerate(ratio, -len(ratio)):
        size = psfs.shape[axis]
        edges = np.arange(size + 1) - size // 2 - 0.5
        radius = int(np.ceil(-edges[0] / step - 0.5))
        if 2 * radius > _MAX_PSF_SIZE:
            raise ValueError(
                f"resampling by {1 / step:.3g} gives a PSF of over {_MAX_PSF_SIZE} pixels"
            )
        new_edges = (np.arange(2 * radius + 2) - radius - 0.5) * step
        cumulative = np.insert(np.cumsum(psfs, axis, dtype=float), 0, 0, axis)
        curve = scipy.interpolate.PchipInterpolator(edges, cumulative, axis)
        psfs = np.diff(curve(new_edges.clip(edges[0], edges[-1])), axis=axis)
    return psfs


def bin_psfs(psfs: Tensor, factors: Sequence[int], *, points: bool = False) -> Tensor:
    """The response of binned pixels to a binned pixel of the scene, from ``(..., *taps)`` PSFs.

    Binning both the scene and the sensor weights the taps by a triangle. With ``points``, the
    source is a point at the centre of its bin, and the weights are a box.
    """
    for axis, factor in enumerate(factors, -len(factors)):
        size = psfs.shape[axis]
        radius = -(-(size // 2) // factor)
        taps = torch.arange(size) - size // 2
        bin_centres = factor * torch.arange(-radius, radius + 1)
        distance = (taps - bin_centres[:, None]).abs().to(psfs)
        weights = (factor + 1) / 2 - distance if points else 1 - distance / factor
        psfs = (psfs.movedim(axis, -1) @ weights.clamp(0, 1).T).movedim(-1, axis)
    return psfs
