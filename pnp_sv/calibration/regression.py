"""Regression of vectors, such as PSFs, on their places in a frame that spans −1 to 1.

The coefficient of each principal component is a Gaussian process, with the length scale and the
ridge penalty that do best in cross-validation. A coefficient that predicts nothing is dropped,
which sets the rank. The linear algebra runs in torch, because NumPy's BLAS threads would compete
with torch's threads for the cores.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from pnp_sv.base.linalg import eigh
from pnp_sv.physics.nodes import grid_positions

# Cross-validation chooses among these length scales and penalties.
_LENGTH_SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)
_RIDGES = torch.logspace(-5, 3, 17, dtype=torch.float64)
_FOLDS = 6
# The processes are represented by their values at these points, which bounds the cost.
_INDUCING_POINTS = grid_positions(*[np.linspace(-1, 1, 14)] * 2)
_MAX_COMPONENTS = 64
# A process leaves out detail with less than this share of its greatest variance (heuristic). One
# with a shorter length scale can follow that.
_LEAST_VARIANCE = 1e-4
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

    mean: Tensor
    coefficients: dict[float, Tensor]
    rank: int
    inducing_points: Tensor

    def __call__(self, points: np.ndarray) -> np.ndarray:
        values = self.mean.repeat(len(points), 1)
        for length_scale, vectors in self.coefficients.items():
            distances = _distances(_doubles(points), self.inducing_points)
            values.addmm_(_matern(distances, length_scale), vectors)
        return values.numpy()

    def __add__(self, other: Self) -> Self:
        """The sum of two functions that have the same inducing points."""
        coefficients = self.coefficients.copy()
        for length_scale, vectors in other.coefficients.items():
            coefficients[length_scale] = vectors + coefficients.get(length_scale, 0)
        rank = max(self.rank, other.rank)
        return type(self)(self.mean + other.mean, coefficients, rank, self.inducing_points)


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
        self._weights, self._inducing_points = _doubles(weights), _doubles(inducing_points)
        # (Σw)² / Σw² is the effective number of rows.
        self._chance = _CHANCE_GAIN * float((weights**2).sum() / weights.sum() ** 2) * copies
        measurements = len(points) // copies
        self._processes = {}
        if inducing_points.size > 0 and measurements >= _FOLDS:
            folds = np.tile(np.arange(measurements) % _FOLDS, copies)
            rows = [torch.from_numpy(np.flatnonzero(folds == fold)) for fold in range(_FOLDS)]
            distances = [_distances(_doubles(points)[r], self._inducing_points) for r in rows]
            between = _distances(self._inducing_points, self._inducing_points)
            for scale in _LENGTH_SCALES:
                kernels = [_matern(of_fold, scale) for of_fold in distances]
                covariance = _matern(between, scale)
                self._processes[scale] = _Process(kernels, covariance, self._weights, rows)

    def fit(
        self, values: np.ndarray, targets: np.ndarray | None = None
    ) -> tuple[SmoothRegression, np.ndarray]:
        """Fit ``(n, m)`` values. Return the fit and its held-out predictions.

        Those are scored against the values, or else against the ``targets``. When the values are
        the residuals of an earlier fit, give its held-out residuals there.
        """
        weights = self._weights
        mean = weights @ _doubles(values) / weights.sum()
        centred = _doubles(values) - mean
        components = _principal_components(weights.sqrt()[:, None] * centred, _MAX_COMPONENTS)
        scores = centred @ components.T
        target_scores = scores if targets is None else (_doubles(targets) - mean) @ components.T

        # Each component takes the length scale and the penalty that remove the most error.
        by_chance = self._chance * (weights @ target_scores**2)
        gains = [process.gains(scores, target_scores) for process in self._processes.values()]
        best = torch.stack([by_chance, *(gain.amax(0) for gain in gains)]).argmax(0)
        held_out, coefficients = torch.zeros_like(scores), {}
        for index, (length_scale, process) in enumerate(self._processes.items()):
            if (chosen := best == index + 1).any():
                ridges = _RIDGES[gains[index][:, chosen].argmax(0)]
                fitted, held_out[:, chosen] = process.fit(scores[:, chosen], ridges)
                coefficients[length_scale] = fitted @ components[chosen]
        rank = int(best.count_nonzero())
        regression = SmoothRegression(mean, coefficients, rank, self._inducing_points)
        return regression, torch.addmm(mean, held_out, components).numpy()


class _Process:
    """A Gaussian process of one length scale, as a ridge regression on features of white prior.

    Each fold is diagonalised once, and then serves any values and any penalty.

    Args:
        kernels: For each fold, the covariance between its ``rows`` and the inducing points.
        covariance: That among the inducing points.
    """

    def __init__(
        self, kernels: list[Tensor], covariance: Tensor, weights: Tensor, rows: list[Tensor]
    ) -> None:
        whitening = _inverse_root(covariance)
        if len(weights) < whitening.shape[1]:  # So few points span only some of the features.
            whitening = whitening @ torch.linalg.qr((torch.cat(kernels) @ whitening).T)[0]
        self._whitening, self._weights, self._rows = whitening, weights[:, None], rows
        self._features = [of_fold @ whitening for of_fold in kernels]
        grams = torch.stack([f.T @ (self._weights[rows] * f) for rows, f in self._by_fold()])
        self._gram = grams.sum(0)
        eigenvalues, self._bases = eigh(self._gram - grams)
        self._eigenvalues = eigenvalues.clamp_min(0)[..., None]
        self._held_out_grams = self._bases.mT @ grams @ self._bases

    def gains(self, values: Tensor, targets: Tensor) -> Tensor:
        """By how much held-out predictions lower the squared error, as ``(ridges, outputs)``."""
        moments = self._moments(values)
        of_targets = moments if targets is values else self._moments(targets)
        # Single precision is enough to compare the settings, once each output has unit size.
        size = (self._weights * (values**2 + targets**2)).sum(0).sqrt().clamp_min(1e-150)
        projections = (self._without_folds(moments) / size).float()
        twice_targets = (2 * self._bases.mT @ of_targets / size).float()
        grams, eigenvalues = self._held_out_grams.float(), self._eigenvalues.float()
        solutions = (projections / (eigenvalues + ridge) for ridge in _RIDGES.tolist())
        gains = [(s * twice_targets.baddbmm(grams, s, alpha=-1)).sum((0, 1)) for s in solutions]
        return size**2 * torch.stack(gains)

    def fit(self, values: Tensor, ridges: Tensor) -> tuple[Tensor, Tensor]:
        """The kernels' coefficients and the held-out predictions, given each output's penalty."""
        moments = self._moments(values)
        solutions = self._bases @ (self._without_folds(moments) / (self._eigenvalues + ridges))
        held_out = torch.empty_like(values)
        for (rows, features), solution in zip(self._by_fold(), solutions, strict=True):
            held_out[rows] = features @ solution
        eigenvalues, basis = eigh(self._gram)
        whole = basis.T @ moments.sum(0) / (eigenvalues.clamp_min(0)[:, None] + ridges)
        return self._whitening @ (basis @ whole), held_out

    def _without_folds(self, moments: Tensor) -> Tensor:
        """For each fold, the moments of all the others in the basis that diagonalises them."""
        return self._bases.mT @ (moments.sum(0) - moments)

    def _moments(self, values: Tensor) -> Tensor:
        """The ``(folds, features, outputs)`` weighted sums of products of features and values."""
        weighted = self._weights * values
        return torch.stack([features.T @ weighted[rows] for rows, features in self._by_fold()])

    def _by_fold(self) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self._rows, self._features, strict=True)


def _doubles(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(array, float, ["C_CONTIGUOUS", "WRITEABLE"]))


def _distances(first: Tensor, second: Tensor) -> Tensor:
    return torch.from_numpy(cdist(first, second))


def _matern(distances: Tensor, length_scale: float) -> Tensor:
    """The Matérn 5/2 covariance at these distances."""
    scaled = distances * (5**0.5 / length_scale)
    polynomial = scaled.addcmul(scaled, scaled, value=1 / 3).add_(1)
    return polynomial.mul_(scaled.neg_().exp_())


def _inverse_root(covariance: Tensor) -> Tensor:
    """A matrix W with Wᵀ covariance W = I, without the directions of least variance."""
    eigenvalues, eigenvectors = eigh(covariance)
    kept = eigenvalues > _LEAST_VARIANCE * eigenvalues[-1]
    return eigenvectors[:, kept] / eigenvalues[kept].sqrt()


def _principal_components(rows: Tensor, count: int) -> Tensor:
    """The leading right singular vectors, by subspace iteration from a fixed random start."""
    size = rows.shape[1], min(count + 10, *rows.shape)
    subspace = _doubles(np.random.default_rng(0).standard_normal(size))
    for _ in range(3):
        subspace = torch.linalg.qr(rows.T @ (rows @ subspace))[0]
    projected = rows @ subspace
    return (subspace @ eigh(projected.T @ projected)[1]).T.flip(0)[:count]
