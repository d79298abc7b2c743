"""The core of a PSF, where it has at least half of its peak, and the plane in which it is sharpest.

PSFs are ``(n, C, *psf_shape)`` arrays here, with their centre at index ``size // 2``.
"""

import numpy as np

from pnp_sv.physics import ShiftVaryingBlur


def core_offsets(psfs: np.ndarray) -> np.ndarray:
    """The ``(m, ndim)`` offsets from the centre of the pixels that lie in any PSF's core."""
    magnitudes = abs(np.nan_to_num(psfs))
    peaks = magnitudes.max(tuple(range(2, psfs.ndim)), keepdims=True)
    in_any_core = (magnitudes >= peaks / 2).any((0, 1))
    return np.argwhere(in_any_core) - np.array(psfs.shape[2:]) // 2


def core_misses_centre(psfs: np.ndarray) -> bool:
    """Whether the centre pixel lies in none of the PSFs' cores."""
    return bool(core_offsets(psfs).any(1).all())


def core_shift(psfs: np.ndarray) -> np.ndarray:
    """The offset of the cores' centroid from the centre along each axis, in whole pixels."""
    return core_offsets(psfs).mean(0).round().astype(int)


def centre_psfs(psfs: np.ndarray) -> np.ndarray:
    """Pad the PSFs with zeros on one side, so that their common core lies at the centre."""
    padding = [(max(-2 * shift, 0), max(2 * shift, 0)) for shift in core_shift(psfs)]
    return np.pad(psfs, [(0, 0), (0, 0), *padding])


def focal_plane_operator(physics: ShiftVaryingBlur) -> ShiftVaryingBlur:
    """The 2-D operator made of each 3-D PSF's sharpest plane, halfway through the volume."""
    positions = np.unique(physics.positions[:, 1:], axis=0)
    middle_depth = (physics.shape[0] - 1) / 2
    psfs = physics.psfs_at(np.insert(positions, 0, middle_depth, axis=1)).numpy()
    sharpest = psfs.var((3, 4), keepdims=True).argmax(2, keepdims=True)
    planes = np.take_along_axis(psfs, sharpest, 2)[:, :, 0]
    # Each plane is scaled to the sum of its whole PSF, which keeps any vignetting.
    scale = psfs.sum((2, 3, 4)) / planes.sum((2, 3)).clip(1e-300)
    changes = {
        "psfs": planes * scale[..., None, None],
        "shape": physics.shape[1:],
        "positions": positions,
        "voxel_size": physics.voxel_size and physics.voxel_size[1:],
        "place": None,
    }
    return physics.rebuild(physics.arguments() | changes)
