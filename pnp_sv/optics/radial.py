"""Integrals of a round pattern, which is given at the radii 0, 1, 2, … times a ``step``."""

import math

import numpy as np
import scipy


def gauss_points(width: float, period: float) -> tuple[np.ndarray, np.ndarray]:
    """Offsets and weights that average over ``width`` what has no detail finer than ``period``."""
    nodes, weights = np.polynomial.legendre.leggauss(math.ceil(3 * width / period) + 1)
    return nodes * width / 2, weights / 2


def over_pixels(
    profiles: np.ndarray,
    step: float,
    shape: tuple[int, ...],
    pixel: tuple[float, ...],
    period: float,
) -> np.ndarray:
    """The means of ``(n, radii)`` profiles over each pixel of a box, as ``(n, *shape)``."""
    (down, row_weights), (across, col_weights) = (gauss_points(side, period) for side in pixel)
    # One quadrant is computed, and mirrored.
    rows, cols = (np.arange(n // 2 + 1) * side for n, side in zip(shape, pixel, strict=True))
    each = np.arange(len(rows) * len(cols)).repeat(len(across))
    weights, size = np.resize(col_weights, len(each)), (len(rows) * len(cols), profiles.shape[1])
    matrix = scipy.sparse.csr_array(size)
    for offset, weight in zip(down, row_weights, strict=True):
        radii = np.hypot.outer(rows + offset, np.add.outer(cols, across)).ravel()
        below, share = np.divmod(radii / step, 1)
        for index, part in (below, 1 - share), (below + 1, share):
            matrix += scipy.sparse.csr_array(
                (weight * weights * part, (each, index.astype(int))), size
            )
    quadrant = (matrix @ profiles.T).T.reshape(-1, len(rows), len(cols))
    return quadrant[:, *np.ix_(*(abs(np.arange(n) - n // 2) for n in shape))]


def over_disc(profiles: np.ndarray, step: float, radius: float, count: int) -> np.ndarray:
    """The light in a disc whose centre lies at each of the first ``count`` radii."""
    reach = math.ceil(radius / step) + 1
    centres = np.arange(count)[:, None]
    rings = centres + np.arange(-reach, reach + 1)
    edges = (np.hstack([rings, rings[:, -1:] + 1]) - 0.5).clip(1e-9)
    areas = np.diff(_overlap(edges, radius / step, centres.clip(1e-9)))
    places = np.broadcast_to(centres, rings.shape).ravel(), rings.clip(0).ravel()
    matrix = scipy.sparse.csr_array((areas.ravel(), places))
    return (matrix @ profiles[:, : matrix.shape[1]].T).T * step**2


def _overlap(a: np.ndarray, b: float, distance: np.ndarray) -> np.ndarray:
    """The area that two discs of radii ``a`` and ``b`` share: a segment of each."""

    def segment(own: np.ndarray | float, other: np.ndarray | float) -> np.ndarray:
        angle = 2 * np.arccos(
            ((distance**2 + own**2 - other**2) / (2 * distance * own)).clip(-1, 1)
        )
        return own**2 * (angle - np.sin(angle)) / 2

    return segment(a, b) + segment(b, a)
