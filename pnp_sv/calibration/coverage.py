"""Where a calibration has measured the field, and where it only extrapolates."""

import warnings

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import corner_to_corner

_MAP_SHAPE = 48, 48
# A place is uncovered if no measurement is within this fraction of the frame's side (heuristic).
_MAX_DISTANCE = 1 / 4


class CoverageWarning(UserWarning):
    """Part of the field has no sources, and its PSFs are extrapolated."""


def uncovered_map(places: np.ndarray, shape: Shape) -> np.ndarray:
    """A coarse mask over the frame that is True far from all of the ``(n, 2)`` places."""
    points = corner_to_corner(_MAP_SHAPE, shape)
    distance = KDTree(places).query(points)[0].reshape(_MAP_SHAPE)
    limit = _MAX_DISTANCE * np.sqrt(shape[0] * shape[1])
    # Only the middle of a gap is beyond the limit. Dilation marks the rest of that gap too.
    return ndimage.binary_dilation(distance > limit, iterations=8, mask=distance > limit / 2)


def warn_if_uncovered(fraction: float, feature: str) -> None:
    """Warn the caller of a calibration that this fraction of the field has no such ``feature``."""
    if not fraction:
        return
    message = f"{fraction:.0%} of the field is far from any {feature}; its PSFs are extrapolated"
    # The frames above this one are the calibration, its decorator and then the caller.
    warnings.warn(message, CoverageWarning, stacklevel=4)
