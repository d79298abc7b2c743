"""Small filters over ``(C, H, W)`` arrays, for reading a measurement before it is solved."""

import numpy as np
from scipy import ndimage


def smooth(image: np.ndarray, width: float) -> np.ndarray:
    return ndimage.gaussian_filter(image, width, axes=(-2, -1), truncate=3)


def fill(image: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Replace the pixels that are not ``valid`` by a smooth continuation of those that are."""
    if valid.all():
        return image
    filled = np.where(valid, image, 0)
    for plane, known in zip(filled, valid, strict=True):
        if known.any():
            nearest = ndimage.distance_transform_edt(
                ~known, return_distances=False, return_indices=True
            )
            plane[:] = plane[tuple(nearest)]
    return np.where(valid, filled, smooth(filled, 1))
