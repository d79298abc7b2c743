"""Regression of vectors, such as PSFs, on their places in a frame that spans −1 to 1.

The coefficient of each principal component is a Gaussian process, with the length scale and the
ridge penalty that do best in cross-validation. A coefficient that predicts nothing is dropped,
which sets the rank.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import cdist

from pnp_sv.physics.nodes import grid_positions

# Cross-validation chooses among these length scales and penalties.
_LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)
_RIDGES = 10.0 ** np.arange(-5, 3.1, 0.5)
_FOLDS = 6
# The processes are represented by their values at these points, which bounds the cost.
_INDUCING_POINTS = grid_positions(*[np.linspace(-1, 1, 14)] * 2)
_MAX_COMPONENTS = 64
# Among so many settings, one wins by chance. A coefficient is therefore kept only if it removes
# more of the error than this many sources have on average (heuristic).
_CHANCE_GAIN = 8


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


class Regressor:
    """Fits values that are measured at ``(n, axes)`` points, with inverse-variance ``weights``.

    Args:
        inducing_points: Where the kernels lie. Without any, a fit is a constant.
        copies: The rows are this many repeats of the same measurements, which share their folds.
    """

    def __init__(
        self,
        points: np.ndarray,
        weights: np.ndarray,
        inducing_points: np.ndarray = _INDUCING_POINTS,
        *,
        copies: int = 1,
    ) -> None:
        self._weights, self._inducing_points = weights, inducing_points
        measurements = len(points) // copies
        folds = np.tile(np.arange(measurements) % _FOLDS, copies)
        can_vary = inducing_points.size > 0 and measurements >= _FOLDS
        self._processes = {
            length_scale: _Process(points, weights, folds, inducing_points, length_scale)
            for length_scale in (_LENGTH_SCALES if can_vary else ())
        }
        # (Σw)² / Σw² is the effective number of rows.
        self._chance = _CHANCE_GAIN * (weights**2).sum() / weights.sum() ** 2 * copies

    def fit(
        self, values: np.ndarray, targets: np.ndarray | None = None
    ) -> tuple[SmoothRegression, np.ndarray]:
        """Fit ``(n, m)`` values. Return the fit and its held-out predictions.

        Those are scored against the values, or else against the ``targets``. When the values are
        the residuals of an earlier fit, give its held-out residuals there.
        """
        weights = self._weights
        mean = weights @ values / weights.sum()
        centred = values - mean
        components = _principal_components(np.sqrt(weights)[:, None] * centred, _MAX_COMPONENTS)
        scores = centred @ components.T
        target_scores = scores if targets is None else (targets - mean) @ components.T

        # Each component takes the length scale and the penalty that remove the most error.
        by_chance = self._chance * (weights @ target_scores**2)
        gains = [process.gains(scores, target_scores) for process in self._processes.values()]
        best = np.argmax([by_chance, *(gain.max(0) for gain in gains)], 0)
        held_out, coefficients = np.zeros_like(scores), {}
        for index, (length_scale, process) in enumerate(self._processes.items()):
            if (chosen := best == index + 1).any():
                ridges = _RIDGES[gains[index][:, chosen].argmax(0)]
                fitted, held_out[:, chosen] = process.fit(scores[:, chosen], ridges)
                coefficients[length_scale] = fitted @ components[chosen]
        rank = int(np.count_nonzero(best))
        regression = SmoothRegression(mean, coefficients, rank, self._inducing_points)
        return regression, mean + held_out @ components


class _Process:
    """A Gaussian process of one length scale, as a ridge regression on features of white prior.

    Each fold is diagonalised once, and then serves any values and any penalty.
    """

    def __init__(
        self,
        points: np.ndarray,
        weights: np.ndarray,
        folds: np.ndarray,
        inducing_points: np.ndarray,
        length_scale: float,
    ) -> None:
        kernels = _matern(points, inducing_points, length_scale)
        whitening = _inverse_root(_matern(inducing_points, inducing_points, length_scale))
        if len(points) < whitening.shape[1]:  # So few points span only some of the features.
            whitening = whitening @ np.linalg.qr((kernels @ whitening).T)[0]
        self._whitening, self._weights = whitening, weights[:, None]
        self._rows = [np.flatnonzero(folds == fold) for fold in range(_FOLDS)]
        self._features = [kernels[rows] @ whitening for rows in self._rows]
        weighted = (np.sqrt(self._weights[rows]) * f for rows, f in self._by_fold())
        self._grams = np.array([design.T @ design for design in weighted])
        eigenvalues, self._bases = np.linalg.eigh(self._grams.sum(0) - self._grams)
        self._eigenvalues = eigenvalues.clip(0)[..., None]

    def gains(self, values: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """By how much held-out predictions lower the squared error, as ``(ridges, outputs)``."""
        projections = self._projections_without_folds(values)
        of_targets = self._bases.mT @ self._moments(targets)
        grams = self._bases.mT @ self._grams @ self._bases
        solutions = (projections / (self._eigenvalues + ridge) for ridge in _RIDGES)
        return np.array([(s * (2 * of_targets - grams @ s)).sum((0, 1)) for s in solutions])

    def fit(self, values: np.ndarray, ridges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The kernels' coefficients and the held-out predictions, given each output's penalty."""
        projections = self._projections_without_folds(values)
        solutions = self._bases @ (projections / (self._eigenvalues + ridges))
        held_out = np.empty_like(values)
        for (rows, features), solution in zip(self._by_fold(), solutions, strict=True):
            held_out[rows] = features @ solution
        eigenvalues, basis = np.linalg.eigh(self._grams.sum(0))
        whole = basis.T @ self._moments(values).sum(0) / (eigenvalues.clip(0)[:, None] + ridges)
        return self._whitening @ basis @ whole, held_out

    def _projections_without_folds(self, values: np.ndarray) -> np.ndarray:
        moments = self._moments(values)
        return self._bases.mT @ (moments.sum(0) - moments)

    def _moments(self, values: np.ndarray) -> np.ndarray:
        """The ``(folds, features, outputs)`` weighted sums of products of features and values."""
        weighted = self._weights * values
        return np.array([features.T @ weighted[rows] for rows, features in self._by_fold()])

    def _by_fold(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return zip(self._rows, self._features, strict=True)


def _matern(first: np.ndarray, second: np.ndarray, length_scale: float) -> np.ndarray:
    """The Matérn 5/2 covariance between each point of one set and each of another."""
    distance = torch.from_numpy(cdist(first, second)).mul_(5**0.5 / length_scale)
    polynomial = distance.addcmul(distance, distance, value=1 / 3).add_(1)
    return polynomial.mul_(distance.neg_().exp_()).numpy()


def _inverse_root(covariance: np.ndarray) -> np.ndarray:
    """A matrix W with Wᵀ covariance W = I, without the directions that are nearly singular."""
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    kept = eigenvalues > 1e-7 * eigenvalues[-1]
    return eigenvectors[:, kept] / np.sqrt(eigenvalues[kept])


def _principal_components(rows: np.ndarray, count: int) -> np.ndarray:
    """The leading right singular vectors, by subspace iteration from a fixed random start."""
    size = rows.shape[1], min(count + 10, *rows.shape)
    subspace = np.random.default_rng(0).standard_normal(size)
    for _ in range(3):
        subspace = np.linalg.qr(rows.T @ (rows @ subspace))[0]
    projected = rows @ subspace
    return (subspace @ np.linalg.eigh(projected.T @ projected)[1]).T[::-1][:count]
