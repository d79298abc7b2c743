"""The pixels that are sampled from one picture of a chart, and their residual under a field.

    y = dark + contrast · (field ∗ chart) + noise

The two levels are polynomials over the chart, which allows for an offset and for uneven light.
The constants of this module are heuristics.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from scipy import ndimage, optimize, special

from pnp_sv.calibration.chart.edges import Edges
from pnp_sv.calibration.chart.field import ChartField
from pnp_sv.calibration.chart.outline import POINTS_PER_SIDE, SIDE_COORDINATES
from pnp_sv.calibration.chart.tiles import ChartTiles, SharpChart
from pnp_sv.calibration.stamps import centroids

#: A side is left out of the fit if its mean squared residual is this many times the expected one.
MAX_CHI_SQUARE = 16
# A side is judged only if it has this many pixels in the tiles.
_MIN_PIXELS = 20
# No chart is printed, lit and modelled to better than this fraction of its contrast.
_ERROR_FLOOR = 5e-4
# Where the scene is unknown, the outline is wrong by about this fraction of the contrast.
_UNKNOWN_SCENE_ERROR = 0.4
# Saturation may take this fraction of an edge's height without hiding its shape.
_TOLERATED_CLIPPING = 0.03
_MAX_LEVEL_DEGREE = 6
# The prior precisions of a side's shift, tilt and bend in one step, in 1 / pixels².
_STEP_PRECISIONS = 1, 3, 30


@dataclass(frozen=True)
class ChartResidual:
    """One channel of `ChartSamples` compared with a field. The images are ``(n, side, side)``.

    Attributes:
        blurred: The chart from 0 to 1, blurred by the field.
        dealiasing: The change that takes out the chart's aliasing, blurred in the same way.
        dealiased: The fraction of that change that fits the picture.
        contrast: The light level minus the dark level.
        weights: Each pixel's inverse variance, lowered at outliers.
        chi_square: For each side, the mean squared residual over the expected one, or NaN if the
            side has too few pixels.
        overexposed: The fraction of the chart whose light level is well above saturation.
    """

    blurred: np.ndarray
    dealiasing: np.ndarray
    dealiased: float
    contrast: np.ndarray
    residual: np.ndarray
    weights: np.ndarray
    chi_square: np.ndarray
    overexposed: float

    @property
    def misfit(self) -> float:
        """The rms residual over the contrast, without the noise.

        It comes from the autocovariance at a lag of four pixels, to which noise adds nothing.
        """

        def autocovariance(images: np.ndarray) -> float:
            weighted = np.sqrt(self.weights) * images
            down = np.sum(weighted[:, 4:] * weighted[:, :-4])
            across = np.sum(weighted[..., 4:] * weighted[..., :-4])
            return down + across

        scale = autocovariance(self.contrast)
        return float(np.sqrt(max(autocovariance(self.residual), 0) / scale)) if scale > 0 else 1.0


@dataclass(frozen=True)
class ChartSamples:
    """The tiles of one picture, with the outline of the chart in it.

    Attributes:
        pixels: The ``(C, n, side, side)`` values, scaled to about 0 to 1, and NaN where unknown.
        saturation: Each channel's level of saturation, on the same scale.
        unknown_scene: A mask of where the outline cannot be trusted, in the tiles and their margin.
        sides: The index of the side to which each pixel belongs, or -1.
    """

    edges: Edges
    tiles: ChartTiles
    pixels: np.ndarray
    saturation: np.ndarray
    unknown_scene: np.ndarray
    sides: np.ndarray

    @cached_property
    def sharp(self) -> SharpChart:
        return self.tiles.render(self.edges.outline)

    def compare(
        self, channel: int, field: ChartField, previous: ChartResidual | None = None
    ) -> ChartResidual:
        """Fit the levels and the noise of a channel under a ``field``, by reweighted least squares.

        A ``previous`` result gives a warm start.
        """
        scenes = np.array([*self.sharp, self.unknown_scene])
        blurred, dealiasing, unknown = self.tiles.blur(field, scenes)
        measured = np.isfinite(self.pixels[channel]) & (self.sides >= 0)
        y = np.where(measured, self.pixels[channel], 0)
        clipped = measured & (y >= self.saturation[channel])
        if previous:
            weights, contrast = previous.weights, previous.contrast
        else:
            # A value far outside the chart's range is a hot pixel, and starts with a low weight.
            weights = measured / (0.01 + unknown**2) / abs(y).clip(1) ** 4
            contrast = np.zeros(y.shape)

        unclipped = y
        for _ in range(2):
            dark, contrast, dealiased = self._fit_levels(
                unclipped, weights, blurred, contrast * dealiasing
            )
            expected = dark + contrast * (blurred + dealiased * dealiasing)
            noise = _fit_noise(unclipped - expected, expected, weights * ~clipped) + _ERROR_FLOOR**2
            if clipped.any():
                unclipped = np.where(clipped, _mean_above(y, expected, noise), y)
            residual = unclipped - expected
            variance = noise + (_UNKNOWN_SCENE_ERROR * contrast * unknown) ** 2
            weights, chi_square = self._robust_weights(residual, measured, noise, variance)

        overexposed = dark + (1 - _TOLERATED_CLIPPING) * contrast > self.saturation[channel]
        return ChartResidual(
            blurred=blurred,
            dealiasing=dealiasing,
            dealiased=dealiased,
            contrast=contrast,
            residual=residual,
            weights=weights,
            chi_square=chi_square,
            overexposed=float(overexposed[self.sides >= 0].mean()),
        )

    def sum_by_side(self, values: np.ndarray) -> np.ndarray:
        """For each side of the outline, the sum of ``values`` over its pixels."""
        return np.bincount(self.sides.ravel() + 1, values.ravel(), len(self.edges.rises) + 1)[1:]

    def realigned(self, residuals: list[ChartResidual], fields: list[ChartField]) -> Self:
        """These samples with each side moved and bent to fit, given each channel's field."""
        offsets = self._gauss_newton_offsets(residuals) + self._centroid_offsets(fields)
        # The step is linear in the offsets, which holds only within the blur.
        limit = self.tiles.radius / 4
        outline = self.edges.outline.moved(offsets.clip(-limit, limit))
        return replace(self, edges=replace(self.edges, outline=outline))

    def level_design(self, tile: int, blurred: np.ndarray, dealiasing: np.ndarray) -> np.ndarray:
        """The images of which a tile is a linear mix: for the dark level, contrast and aliasing."""
        down, across = self._level_polynomials
        polynomials = down[tile][:, :, None] * across[tile][:, None]
        return np.concatenate([polynomials, polynomials * blurred, dealiasing[None]])

    @cached_property
    def _level_polynomials(self) -> tuple[np.ndarray, np.ndarray]:
        """The ``(n, polynomials, side)`` factors along each tile's rows, and along its columns."""
        points = self.edges.outline.points[self.edges.used].reshape(-1, 2)
        low, high = points.min(0) - self.tiles.radius, points.max(0) + self.tiles.radius
        degree = int(np.clip(self.edges.used.sum() ** 0.5, 2, _MAX_LEVEL_DEGREE))
        places = self.tiles.origins[:, None] + np.arange(self.tiles.side)[:, None]
        values = chebvander((2 * (places - low) / (high - low) - 1).clip(-1, 1), degree)
        row_degree, total_degree = np.triu_indices(degree + 1)
        return values[:, :, 0, row_degree].mT, values[:, :, 1, total_degree - row_degree].mT

    def _fit_levels(
        self, y: np.ndarray, weights: np.ndarray, blurred: np.ndarray, dealiasing: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """The images of the dark level and the contrast, and the coefficient of ``dealiasing``."""
        grams, right_sides = [], []
        for tile, root_weights in enumerate(np.sqrt(weights)):
            design = root_weights * self.level_design(tile, blurred[tile], dealiasing[tile])
            design = design.reshape(len(design), -1)
            grams.append(design @ design.T)
            right_sides.append(design @ (root_weights * y[tile]).ravel())
        solution = np.linalg.solve(with_level_prior(np.sum(grams, 0)), np.sum(right_sides, 0))
        down, across = self._level_polynomials
        dark, contrast = (down.mT * part @ across for part in np.split(solution[:-1], 2))
        return dark, contrast, float(solution[-1])

    def _robust_weights(
        self, residual: np.ndarray, measured: np.ndarray, noise: np.ndarray, variance: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The `ChartResidual.weights` and `ChartResidual.chi_square` of a residual.

        The ``variance`` is that of the ``noise`` plus the error from unknown parts of the scene.
        """
        squares = measured * residual**2 / variance
        enough = self.sum_by_side(measured * noise / variance) > _MIN_PIXELS
        chi_square = self.sum_by_side(squares.clip(max=10 * MAX_CHI_SQUARE))
        chi_square /= np.where(enough, self.sum_by_side(measured), np.nan)
        # Only a side that is worse than most is an outlier, however poor the field still is.
        scale = max(float(np.median([1, *chi_square[np.isfinite(chi_square)]])), 1)
        squares /= scale
        chi_square /= scale

        # A weight falls if its pixel is beyond 4 σ, its 5×5 patch beyond 2 σ or its side √3 σ.
        excess = np.maximum(squares / 16, ndimage.uniform_filter(squares, (1, 5, 5)) / 4)
        excess = np.fmax(excess, chi_square[self.sides] / 3).clip(1)
        rejected = chi_square[self.sides] > MAX_CHI_SQUARE
        return (measured & ~rejected) / (variance * scale) / excess**2, chi_square

    def _gauss_newton_offsets(self, residuals: list[ChartResidual]) -> np.ndarray:
        """The ``(sides, points)`` moves towards the light that fit best, as parabolas."""
        outline = self.edges.outline
        directions = (2 * outline.chords / outline.lengths[:, None] ** 2)[self.sides]
        from_midpoint = self.tiles.places - outline.midpoints[self.sides]
        along = np.sum(from_midpoint * directions, -1).clip(-1, 1)
        normals = np.moveaxis(outline.normals[self.sides], -1, 0)
        descent, curvature = np.zeros(along.shape), np.zeros(along.shape)
        for channel in residuals:
            slope = np.sum(normals * np.gradient(channel.blurred, axis=(1, 2)), 0)
            descent -= channel.weights * channel.contrast * slope * channel.residual
            curvature += channel.weights * (channel.contrast * slope) ** 2
        moments = np.transpose([self.sum_by_side(curvature * along**k) for k in range(5)])
        hessians = moments[:, np.add.outer(range(3), range(3))] + np.diag(_STEP_PRECISIONS)
        right_sides = np.transpose([self.sum_by_side(descent * along**k) for k in range(3)])
        parabolas = np.linalg.solve(hessians, right_sides[..., None])[..., 0]
        return parabolas @ np.vander(SIDE_COORDINATES, 3, increasing=True).T

    def _centroid_offsets(self, fields: list[ChartField]) -> np.ndarray:
        """The ``(sides, points)`` moves of the sides that take up the PSFs' common centroid.

        A shift of the chart cannot be told from the opposite shift of its PSFs. This settles it,
        since an asymmetric PSF puts the traced half level off the true edge.
        """
        outline = self.edges.outline
        sampled = np.unique(self.sides[self.sides >= 0])
        places = outline.points[sampled][:, [0, POINTS_PER_SIDE // 2, -1]].reshape(-1, 2)
        shifts = np.mean([centroids(field.scatter_psfs(places)) for field in fields], 0)
        normal_shifts = np.sum(shifts.reshape(-1, 3, 2) * outline.normals[sampled, None], -1)
        parabolas = np.polyfit([-1, 0, 1], normal_shifts.T, 2)
        offsets = np.zeros(outline.points.shape[:2])
        offsets[sampled] = (np.vander(SIDE_COORDINATES, 3) @ parabolas).T
        return offsets


def with_level_prior(gram: np.ndarray) -> np.ndarray:
    """Add a prior of unit variance for each coefficient to the Gram matrix of a level design."""
    return gram + np.eye(len(gram))


def _mean_above(level: np.ndarray, mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """The expected value of a normal variable, given that it is above ``level``."""
    scaled_tail = special.erfcx((level - mean) / np.sqrt(2 * variance))
    return mean + np.sqrt(2 * variance / np.pi) / scaled_tail


def _fit_noise(residual: np.ndarray, expected: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each pixel's variance, by non-negative least squares on the squared residual.

    Its terms are read noise, photon noise, and an error of the model that grows with the slope.
    """
    squared_slope = np.square(np.gradient(expected, axis=(1, 2))).sum(0)
    design = np.stack([np.ones(expected.shape), expected.clip(0), squared_slope]).reshape(3, -1)
    weights = weights.ravel() / (weights.max() or 1)
    weighted = design * weights
    # The Cholesky factor reduces the problem to three equations.
    factor = np.linalg.cholesky(weighted @ weighted.T + 1e-6 * np.eye(3))
    target = np.linalg.solve(factor, weighted @ (weights * residual.ravel() ** 2))
    coefficients, _ = optimize.nnls(factor.T, target)
    return (coefficients @ design).reshape(expected.shape)
