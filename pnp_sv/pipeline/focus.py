"""The core of a PSF: where in its box it lies, how far it reaches, and the plane through it."""

import numpy as np

from pnp_sv.physics import ShiftVaryingBlur


def core(psfs: np.ndarray) -> np.ndarray:
    """The offsets from the centre at which any of ``(n, C, *taps)`` PSFs has half of its peak."""
    psfs = abs(np.nan_to_num(psfs))
    peaks = psfs.max(tuple(range(2, psfs.ndim)), keepdims=True)
    return np.argwhere((psfs >= peaks / 2).any((0, 1))) - np.array(psfs.shape[2:]) // 2


def off_centre(psfs: np.ndarray) -> np.ndarray:
    """The whole pixels by which the middle of the `core` lies off the centre."""
    return core(psfs).mean(0).round().astype(int)


def centred(psfs: np.ndarray) -> np.ndarray:
    """``(n, C, *taps)`` PSFs in a larger box, at whose centre their common core lies."""
    widths = [(max(-2 * shift, 0), max(2 * shift, 0)) for shift in off_centre(psfs)]
    return np.pad(psfs, [(0, 0), (0, 0), *widths])


def in_focus(physics: ShiftVaryingBlur) -> ShiftVaryingBlur:
    """The 2-D operator of the sharpest plane of each PSF, halfway through the volume."""
    places = np.unique(physics.positions[:, 1:], axis=0)
    psfs = physics.psfs_at(np.insert(places, 0, (physics.shape[0] - 1) / 2, 1)).numpy()
    sharpest = psfs.var((3, 4), keepdims=True).argmax(2, keepdims=True)
    planes = np.take_along_axis(psfs, sharpest, 2)[:, :, 0]
    # Each keeps the light of its whole PSF, and so any vignetting.
    light = psfs.sum((2, 3, 4)) / planes.sum((2, 3)).clip(1e-300)
    changes = {
        "psfs": planes * light[..., None, None],
        "shape": physics.shape[1:],
        "positions": places,
        "voxel_size": physics.voxel_size and physics.voxel_size[1:],
        "place": None,
    }
    return physics.rebuild(physics.arguments() | changes)
