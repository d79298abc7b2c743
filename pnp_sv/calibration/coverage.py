"""Where a calibration has measured the field, and where it only extrapolates."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import corner_to_corner


class CoverageWarning(UserWarning):
    """Part of the field has no sources, and its PSFs are extrapolated."""


def uncovered(places: np.ndarray, shape: Shape) -> np.ndarray:
    """A coarse map of where no source is within a quarter of the frame's side."""
    points = corner_to_corner((48, 48), shape)
    distance = KDTree(places).query(points)[0].reshape(48, 48)
    limit = np.sqrt(shape[0] * shape[1]) / 4
    # The whole of each hole, not only its middle.
    return ndimage.binary_dilation(distance > limit, iterations=8, mask=distance > limit / 2)
