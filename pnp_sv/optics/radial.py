"""Integrals of rotationally symmetric patterns over pixels and over a pinhole.

A pattern is given by its radial profile: its values at the radii 0, 1, 2, … times a ``step``.
Each integral is linear in the profile, so one sparse matrix serves a whole stack of them.
"""

import math

import numpy as np
import scipy


def averaging_quadrature(width: float, period: float) -> tuple[np.ndarray, np.ndarray]:
    """Gauss-Legendre offsets and weights for the mean over a centred interval of ``width``.

    They suffice for a function with no detail finer than ``period``: three points for each.
    """
    nodes, weights = np.polynomial.legendre.leggauss(math.ceil(3 * width / period) + 1)
    return nodes * width / 2, weights / 2


def mean_over_pixels(
    profiles: np.ndarray,
    step: float,
    shape: tuple[int, ...],
    pixel_size: tuple[float, ...],
    period: float,
) -> np.ndarray:
    """The ``(n, *shape)`` images of ``(n, radii)`` profiles, averaged over each pixel's area.

    The patterns are centred on pixel ``shape // 2``, and have no detail finer than ``period``.
    """
    row_offsets, row_weights = averaging_quadrature(pixel_size[0], period)
    col_offsets, col_weights = averaging_quadrature(pixel_size[1], period)
    # By symmetry, only one quadrant needs computing.
    rows = np.arange(shape[0] // 2 + 1) * pixel_size[0]
    cols = np.arange(shape[1] // 2 + 1) * pixel_size[1]
    pixel_count = len(rows) * len(cols)
    pixel_of_point = np.arange(pixel_count).repeat(len(col_offsets))
    point_weights = np.tile(col_weights, pixel_count)

    matrix = scipy.sparse.csr_array((pixel_count, profiles.shape[1]))
    for row_offset, row_weight in zip(row_offsets, row_weights, strict=True):
        radii = np.hypot.outer(rows + row_offset, np.add.outer(cols, col_offsets)).ravel()
        # Each quadrature point interpolates linearly between two samples of the profile.
        inner, fraction = np.divmod(radii / step, 1)
        for sample, sample_weights in (inner, 1 - fraction), (inner + 1, fraction):
            entries = row_weight * point_weights * sample_weights
            indices = pixel_of_point, sample.astype(int)
            matrix += scipy.sparse.csr_array((entries, indices), matrix.shape)

    quadrant = (matrix @ profiles.T).T.reshape(-1, len(rows), len(cols))
    distances = [abs(np.arange(n) - n // 2) for n in shape]
    return quadrant[:, *np.ix_(*distances)]


def convolve_with_disc(profiles: np.ndarray, step: float, radius: float, count: int) -> np.ndarray:
    """The first ``count`` samples of each ``(n, radii)`` profile, after convolution with a disc.

    Each sample stands for a ring, and is weighted by the area that this shares with the disc.
    """
    reach = math.ceil(radius / step) + 1
    centres = np.arange(count)[:, None]
    rings = centres + np.arange(-reach, reach + 1)
    ring_edges = (np.hstack([rings, rings[:, -1:] + 1]) - 0.5).clip(1e-9)
    areas = np.diff(_overlap_area(ring_edges, radius / step, centres.clip(1e-9)))
    indices = np.broadcast_to(centres, rings.shape).ravel(), rings.clip(0).ravel()
    matrix = scipy.sparse.csr_array((areas.ravel(), indices))
    return (matrix @ profiles[:, : matrix.shape[1]].T).T * step**2


def _overlap_area(a: np.ndarray, b: float, distance: np.ndarray) -> np.ndarray:
    """The area that discs of radii ``a`` and ``b`` share, which is a circular segment of each."""

    def segment_area(radius: np.ndarray | float, other_radius: np.ndarray | float) -> np.ndarray:
        cosine = (distance**2 + radius**2 - other_radius**2) / (2 * distance * radius)
        angle = 2 * np.arccos(cosine.clip(-1, 1))
        return radius**2 * (angle - np.sin(angle)) / 2

    return segment_area(a, b) + segment_area(b, a)
