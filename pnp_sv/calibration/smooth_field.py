"""A free-form PSF field: eigen-PSFs whose coefficients vary smoothly over the frame.

Positions in this module are "points": offsets from the centre of the frame, in units of half its
longer side.
"""

from itertools import product

import numpy as np

from pnp_sv.calibration.regression import Regressor
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import nodes_at

# Extrapolation changes a PSF by at most this fraction of its norm (heuristic). Continued further
# along a straight line, a widening PSF would get a hole.
_MAX_EXTRAPOLATION = 0.25
# The number of rotations and reflections that map a square onto itself.
_SYMMETRIES = 8


class SmoothField:
    """A field of PSFs, fitted to ``(n, k, k)`` unit-flux ``stamps`` with inverse-variance weights.

    Most optics are nearly symmetric about their axis, so each source also shows the PSFs at its
    seven mirror images. One regression fits that symmetric part and a second what it leaves, if
    the two together predict held-out sources better than a fit without symmetry does.

    Attributes:
        held_out: Each stamp as predicted by a fit that did not see it.
        symmetric: Whether the symmetry is used.
        rank: The number of eigen-PSFs, the mean included.
    """

    def __init__(
        self, places: np.ndarray, stamps: np.ndarray, weights: np.ndarray, shape: Shape
    ) -> None:
        self.centre = (np.array(shape) - 1) / 2
        self.size = stamps.shape[1]
        points = self._points(places)
        values = stamps.reshape(len(stamps), -1)
        weights = weights / weights.mean()

        regressor = Regressor(points, weights)
        direct, direct_held_out = regressor.fit(values)

        mirrored_points, mirrored_values = _mirror_images(points, stamps)
        mirrored = Regressor(mirrored_points, np.tile(weights, _SYMMETRIES), copies=_SYMMETRIES)
        symmetric, symmetric_held_out = mirrored.fit(mirrored_values)
        symmetric_held_out = symmetric_held_out[: len(values)]
        remainder, remainder_held_out = regressor.fit(
            values - symmetric(points), targets=values - symmetric_held_out
        )
        combined_held_out = symmetric_held_out + remainder_held_out

        def error(predicted: np.ndarray) -> float:
            return weights @ np.square(values - predicted).sum(1)

        self.symmetric = bool(error(combined_held_out) < error(direct_held_out))
        if self.symmetric:
            self._regression = symmetric + remainder
            self._region = SampledRegion(mirrored_points, len(points))
            self.held_out = combined_held_out.reshape(stamps.shape)
        else:
            self._regression = direct
            self._region = SampledRegion(points, len(points))
            self.held_out = direct_held_out.reshape(stamps.shape)
        self.rank = 1 + self._regression.rank

    def __call__(self, places: np.ndarray) -> np.ndarray:
        """The ``(n, k, k)`` PSFs at ``(n, 2)`` places in pixels."""
        points = self._points(places)
        inside, nearby = self._region.nearest(points)
        psfs = self._regression(inside)
        outside = ~np.isclose(inside, nearby, rtol=0).all(1)
        change = self._regression(nearby[outside]) - psfs[outside]
        limit = _MAX_EXTRAPOLATION * np.linalg.norm(psfs[outside], axis=1, keepdims=True)
        size = np.linalg.norm(change, axis=1, keepdims=True)
        psfs[outside] += change * limit / np.maximum(size, limit + 1e-30)
        return psfs.reshape(-1, self.size, self.size)

    def _points(self, places: np.ndarray) -> np.ndarray:
        return (places - self.centre) / self.centre.max()


class SampledRegion:
    """The convex hull of the ``points`` at which ``count`` independent measurements were made.

    Far outside it, a Gaussian process drifts back to its mean, which is a worse guess than the
    nearest measurement.
    """

    def __init__(self, points: np.ndarray, count: int) -> None:
        self._nodes = nodes_at(np.unique(points.round(3), axis=0))
        # The frame is 2 units wide, so this is about half the spacing of the measurements.
        self._margin = 1 / np.sqrt(count)

    def nearest(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The nearest points inside the region, and the nearest within half a spacing of it."""
        nodes, weights = self._nodes.mix(points)
        inside = np.einsum("pk,pkd->pd", weights, self._nodes.positions[nodes])
        distance = np.linalg.norm(points - inside, axis=1, keepdims=True)
        share = self._margin / np.maximum(distance, self._margin)
        return inside, inside + (points - inside) * share

    def clamp(self, points: np.ndarray) -> np.ndarray:
        """Move each point towards the region until it is at most half a spacing outside."""
        return self.nearest(points)[1]


def _mirror_images(points: np.ndarray, stamps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points and the flattened stamps under each symmetry of a square, the identity first."""
    signs = list(product((1, -1), repeat=2))
    flipped_points = np.concatenate([points * sign for sign in signs])
    flipped_stamps = np.concatenate([stamps[:, ::down, ::across] for down, across in signs])
    all_points = np.concatenate([flipped_points, flipped_points[:, ::-1]])
    all_stamps = np.concatenate([flipped_stamps, flipped_stamps.mT])
    return all_points, all_stamps.reshape(len(all_stamps), -1)
