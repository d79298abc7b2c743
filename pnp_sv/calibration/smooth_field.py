"""A free-form PSF field: eigen-PSFs whose coefficients vary smoothly over the frame.

Each coefficient is a Gaussian process, with the length scale and the ridge penalty that do best in
cross-validation. A coefficient that predicts nothing is dropped, which sets the rank.

Positions in this module are "points": offsets from the centre of the frame, in units of half its
longer side.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy.spatial.distance import cdist

from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import grid_positions, nodes_at

# Cross-validation chooses among these length scales and penalties. An infinite penalty gives 0.
_LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)
_RIDGES = np.append(10.0 ** np.arange(-5, 3.1, 0.5), np.inf)
_FOLDS = 6
# The processes are represented by their values at these points, which bounds the cost.
_INDUCING_POINTS = grid_positions(*[np.linspace(-1, 1, 14)] * 2)
_MAX_COMPONENTS = 64
# Among so many settings, one wins by chance. A coefficient is therefore kept only if it removes
# more of the error than this many sources have on average (heuristic).
_CHANCE_GAIN = 8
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

        direct, direct_held_out = fit_regression(points, values, weights)

        mirrored_points, mirrored_values = _mirror_images(points, stamps)
        symmetric, symmetric_held_out = fit_regression(
            mirrored_points, mirrored_values, np.tile(weights, _SYMMETRIES), copies=_SYMMETRIES
        )
        symmetric_held_out = symmetric_held_out[: len(values)]
        remainder, remainder_held_out = fit_regression(
            points, values - symmetric(points), weights, targets=values - symmetric_held_out
        )
        combined_held_out = symmetric_held_out + remainder_held_out

        def error(predicted: np.ndarray) -> float:
            return weights @ np.square(values - predicted).sum(1)

        self.symmetric = bool(error(combined_held_out) < error(direct_held_out))
        if self.symmetric:
            self._regressions = [symmetric, remainder]
            self._region = SampledRegion(mirrored_points, len(points))
            self.held_out = combined_held_out.reshape(stamps.shape)
        else:
            self._regressions = [direct]
            self._region = SampledRegion(points, len(points))
            self.held_out = direct_held_out.reshape(stamps.shape)
        self.rank = 1 + max(regression.rank for regression in self._regressions)

    def __call__(self, places: np.ndarray) -> np.ndarray:
        """The ``(n, k, k)`` PSFs at ``(n, 2)`` places in pixels."""
        points = self._points(places)
        interpolated = self._predict(self._region.nearest_inside(points))
        change = self._predict(self._region.clamp(points)) - interpolated
        limit = _MAX_EXTRAPOLATION * np.linalg.norm(interpolated, axis=1, keepdims=True)
        size = np.linalg.norm(change, axis=1, keepdims=True)
        psfs = interpolated + change * limit / np.maximum(size, limit + 1e-30)
        return psfs.reshape(-1, self.size, self.size)

    def _predict(self, points: np.ndarray) -> np.ndarray:
        return np.sum([regression(points) for regression in self._regressions], 0)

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

    def nearest_inside(self, points: np.ndarray) -> np.ndarray:
        nodes, weights = self._nodes.mix(points)
        return np.einsum("pk,pkd->pd", weights, self._nodes.positions[nodes])

    def clamp(self, points: np.ndarray) -> np.ndarray:
        """Move each point towards the region until it is at most half a spacing outside."""
        inside = self.nearest_inside(points)
        distance = np.linalg.norm(points - inside, axis=1, keepdims=True)
        return inside + (points - inside) * self._margin / np.maximum(distance, self._margin)


@dataclass(frozen=True)
class SmoothRegression:
    """A smooth function from points to vectors: a mean, plus Matérn kernels at inducing points.

    Attributes:
        coefficients: For each length scale in use, the vector that each kernel multiplies.
        rank: The number of principal components that vary.
    """

    mean: np.ndarray
    coefficients: dict[float, np.ndarray]
    rank: int
    inducing_points: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        values = np.tile(self.mean, (len(points), 1))
        for length_scale, vectors in self.coefficients.items():
            values += _matern(points, self.inducing_points, length_scale) @ vectors
        return values


def fit_regression(
    points: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    inducing_points: np.ndarray = _INDUCING_POINTS,
    *,
    copies: int = 1,
    targets: np.ndarray | None = None,
) -> tuple[SmoothRegression, np.ndarray]:
    """Fit ``(n, m)`` values at ``(n, axes)`` points. Return the fit and its held-out predictions.

    Args:
        inducing_points: Where the kernels lie. Without any, the fit is a constant.
        copies: The rows are this many repeats of the same measurements, which share their folds.
        targets: What the held-out predictions are scored against, if not the ``values``. When
            those are the residuals of an earlier fit, give its held-out residuals here.
    """
    mean = np.average(values, 0, weights)
    centred = values - mean
    root_weights = np.sqrt(weights)[:, None]
    components = _principal_components(root_weights * centred, _MAX_COMPONENTS)
    scores = centred @ components.T
    target_scores = scores if targets is None else (targets - mean) @ components.T

    measurements = len(values) // copies
    folds = np.tile(np.arange(measurements) % _FOLDS, copies)
    can_vary = inducing_points.size > 0 and measurements >= _FOLDS
    # (Σw)² / Σw² is the effective number of rows.
    chance = _CHANCE_GAIN * (weights**2).sum() / weights.sum() ** 2 * copies
    lowest_errors = weights @ target_scores**2 * (1 - chance)
    held_out = np.zeros_like(scores)
    coefficients = np.zeros((len(_LENGTH_SCALES), len(inducing_points), len(components)))
    every_component = np.arange(len(components))

    for index, length_scale in enumerate(_LENGTH_SCALES if can_vary else ()):
        # In these features, the process's prior is white, and so its fit is a ridge regression.
        whitening = _inverse_root(_matern(inducing_points, inducing_points, length_scale))
        features = _matern(points, inducing_points, length_scale) @ whitening
        design, observed = root_weights * features, root_weights * scores
        predictions = np.zeros((len(_RIDGES), *scores.shape))
        for fold in range(_FOLDS):
            left_out = folds == fold
            basis, solutions = _ridge_solutions(design[~left_out], observed[~left_out])
            predictions[:, left_out] = features[left_out] @ basis @ solutions

        # Each component takes its best penalty, and this length scale if it beats the earlier ones.
        errors = weights @ np.square(predictions - target_scores)
        ridges = errors.argmin(0)
        improved = errors.min(0) < lowest_errors
        lowest_errors = np.where(improved, errors.min(0), lowest_errors)
        held_out[:, improved] = predictions[ridges, :, every_component].T[:, improved]
        basis, solutions = _ridge_solutions(design, observed)
        fitted = whitening @ basis @ solutions[ridges, :, every_component].T
        coefficients[..., improved] = 0
        coefficients[index][:, improved] = fitted[:, improved]

    in_use = {
        length_scale: table @ components
        for length_scale, table in zip(_LENGTH_SCALES, coefficients, strict=True)
        if table.any()
    }
    rank = int(coefficients.any((0, 1)).sum())
    return SmoothRegression(mean, in_use, rank, inducing_points), mean + held_out @ components


def _mirror_images(points: np.ndarray, stamps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points and the flattened stamps under each symmetry of a square, the identity first."""
    signs = list(product((1, -1), repeat=2))
    flipped_points = np.concatenate([points * sign for sign in signs])
    flipped_stamps = np.concatenate([stamps[:, ::down, ::across] for down, across in signs])
    all_points = np.concatenate([flipped_points, flipped_points[:, ::-1]])
    all_stamps = np.concatenate([flipped_stamps, flipped_stamps.mT])
    return all_points, all_stamps.reshape(len(all_stamps), -1)


def _matern(first: np.ndarray, second: np.ndarray, length_scale: float) -> np.ndarray:
    """The Matérn 5/2 covariance between each point of one set and each of another."""
    distance = 5**0.5 * cdist(first, second) / length_scale
    return (1 + distance + distance**2 / 3) * np.exp(-distance)


def _inverse_root(covariance: np.ndarray) -> np.ndarray:
    """A matrix W with Wᵀ covariance W = I, without the directions that are nearly singular."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    kept = eigenvalues > 1e-7 * eigenvalues[-1]
    return eigenvectors[:, kept] / np.sqrt(eigenvalues[kept])


def _ridge_solutions(design: np.ndarray, observed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Solve a ridge regression for every penalty at once, through the smaller Gram matrix.

    The product of the two results holds the ``(ridges, features, outputs)`` solutions.
    """
    if len(design) < design.shape[1]:
        eigenvalues, eigenvectors = np.linalg.eigh(design @ design.T)
        basis = design.T @ eigenvectors
        projections = eigenvectors.T @ observed
    else:
        eigenvalues, basis = np.linalg.eigh(design.T @ design)
        projections = basis.T @ (design.T @ observed)
    return basis, projections / (eigenvalues[:, None] + _RIDGES[:, None, None])


def _principal_components(rows: np.ndarray, count: int) -> np.ndarray:
    """The leading right singular vectors, by a randomised SVD with a fixed seed."""
    sketch = np.random.default_rng(0).standard_normal((len(rows), min(count + 10, *rows.shape)))
    for _ in range(2):
        sketch = np.linalg.qr(rows @ (rows.T @ sketch))[0]
    return np.linalg.svd(sketch.T @ rows, full_matrices=False)[2][:count]
