"""The tiles of one picture of a chart, and what a field of PSFs leaves unexplained in them.

    y = dark + contrast · (field ∗ chart) + noise

The two levels are polynomials over the chart, which allows for an offset and for uneven light.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from scipy import ndimage, optimize, special

from pnp_sv.calibration.chart.edges import Edges
from pnp_sv.calibration.chart.field import Field
from pnp_sv.calibration.chart.outline import STEPS
from pnp_sv.calibration.chart.tiles import Tiles
from pnp_sv.calibration.stamps import centroids

#: An edge whose squared residual is this many times the expected one is left out.
MISFIT = 16
# No chart is printed, lit and modelled to better than this share of its contrast.
_FLOOR = 5e-4
# Where the scene is unknown, a guess at it is off by about this share of the contrast.
_GUESS = 0.4
# Saturation may take this share of an edge's height without hiding its shape.
_HEADROOM = 0.03
_HIGHEST_DEGREE = 6


@dataclass(frozen=True)
class Reading:
    """One channel of a `View` under a field. Its images have a value for each pixel of the tiles.

    Attributes:
        blurred: The chart from 0 to 1, as the field shows it.
        alias: So too the change that takes out its aliasing.
        unaliased: The share of that change that the picture has.
        surprises: For each side, the mean squared residual over the expected one, or NaN.
        overexposed: The share of the chart whose light level is well above saturation.
    """

    blurred: np.ndarray
    alias: np.ndarray
    unaliased: float
    contrast: np.ndarray
    residual: np.ndarray
    weights: np.ndarray
    surprises: np.ndarray
    overexposed: float

    @property
    def misfit(self) -> float:
        """The rms residual over the contrast, without the noise, which is new four pixels on."""
        root = np.sqrt(self.weights)
        shared, whole = (
            np.sum(a[:, 4:] * a[:, :-4]) + np.sum(a[..., 4:] * a[..., :-4])
            for a in (root * self.residual, root * self.contrast)
        )
        return float(np.sqrt(max(shared, 0) / whole)) if whole > 0 else 1.0


@dataclass(frozen=True)
class View:
    """The ``(C, n, side, side)`` pixels of a picture's tiles, with NaN where there is no value.

    Attributes:
        ceilings: Each channel's level of saturation.
        doubtful: Where the scene is unknown, in the tiles and their margin.
        sides: The side of the outline to which each pixel belongs, or -1.
    """

    edges: Edges
    tiles: Tiles
    pixels: np.ndarray
    ceilings: np.ndarray
    doubtful: np.ndarray
    sides: np.ndarray

    @cached_property
    def sharp(self) -> tuple[np.ndarray, np.ndarray]:
        return self.tiles.sharp(self.edges.outline)

    def read(self, channel: int, field: Field, last: Reading | None = None) -> Reading:
        """Fit the levels and the noise, in turn. The ``last`` reading gives the first weights."""
        blurred, alias, unknown = self.tiles.blurred(field, np.array([*self.sharp, self.doubtful]))
        seen = np.isfinite(self.pixels[channel]) & (self.sides >= 0)
        y = wanted = np.where(seen, self.pixels[channel], 0)
        clipped = seen & (y >= self.ceilings[channel])
        weights = last.weights if last else seen / (0.01 + unknown**2) / abs(y).clip(1) ** 4
        contrast = last.contrast if last else np.zeros(y.shape)
        for _ in range(2):
            dark, contrast, unaliased = self._levels(wanted, weights, blurred, contrast * alias)
            expected = dark + contrast * (blurred + unaliased * alias)
            noise = _variance(wanted - expected, expected, weights * ~clipped) + _FLOOR**2
            if clipped.any():  # A clipped pixel stands for the mean of the values above the level.
                above = special.erfcx((y - expected) / np.sqrt(2 * noise))
                wanted = np.where(clipped, expected + np.sqrt(2 * noise / np.pi) / above, y)
            variance = noise + (_GUESS * contrast * unknown) ** 2
            surprise = seen * (wanted - expected) ** 2 / variance
            counts = self.by_side(seen * noise / variance)
            surprises = self.by_side(surprise.clip(max=10 * MISFIT))
            surprises /= np.where(counts > 20, self.by_side(seen), np.nan)
            # Only a side that is worse than most is an outlier, however poor the field still is.
            usual = max(float(np.median([1, *surprises[np.isfinite(surprises)]])), 1)
            variance, surprise, surprises = variance * usual, surprise / usual, surprises / usual
            # Weights fall at a pixel, a spot or a side whose residual is well beyond the noise.
            excess = np.maximum(surprise / 16, ndimage.uniform_filter(surprise, (1, 5, 5)) / 4)
            excess = np.fmax(excess, surprises[self.sides] / 3).clip(1)
            weights = (seen & ~(surprises[self.sides] > MISFIT)) / variance / excess**2
        lost = dark + (1 - _HEADROOM) * contrast > self.ceilings[channel]
        residual, share = wanted - expected, float(lost[self.sides >= 0].mean())
        return Reading(blurred, alias, unaliased, contrast, residual, weights, surprises, share)

    def by_side(self, values: np.ndarray) -> np.ndarray:
        """The sum of the pixels' ``values`` for each side."""
        return np.bincount(self.sides.ravel() + 1, values.ravel(), len(self.edges.rises) + 1)[1:]

    def aligned(self, readings: list[Reading], fields: list[Field]) -> Self:
        """With each side moved and bent to fit, by a step of Gauss-Newton.

        A chart and its PSFs can shift against each other unseen. So the sides also take up the
        channels' common centroid, which a lopsided PSF puts off the edge's half level.
        """
        outline = self.edges.outline
        chords = (2 * outline.chords / outline.lengths[:, None] ** 2)[self.sides]
        steps = np.sum((self.tiles.places - outline.middles[self.sides]) * chords, -1).clip(-1, 1)
        normals = np.moveaxis(outline.normals[self.sides], -1, 0)
        pull, stiffness = np.zeros((2, *steps.shape))
        for reading in readings:
            slope = np.sum(normals * np.gradient(reading.blurred, axis=(1, 2)), 0)
            pull -= reading.weights * reading.contrast * slope * reading.residual
            stiffness += reading.weights * (reading.contrast * slope) ** 2
        moments = np.transpose([self.by_side(stiffness * steps**k) for k in range(5)])
        pulls = np.transpose([self.by_side(pull * steps**k) for k in range(3)])
        # A step is expected to shift a side by a pixel, and to tilt and bend it by less.
        matrices = moments[:, np.add.outer(range(3), range(3))] + np.diag([1, 3, 30])
        offsets = np.linalg.solve(matrices, pulls[..., None])[..., 0] @ np.vander(STEPS, 3, True).T

        seen = np.unique(self.sides[self.sides >= 0])
        places = outline.points[seen][:, [0, len(STEPS) // 2, -1]].reshape(-1, 2)
        shifts = np.mean([centroids(field.scattering(places)) for field in fields], 0)
        shifts = np.sum(shifts.reshape(-1, 3, 2) * outline.normals[seen, None], -1)
        offsets[seen] += (np.vander(STEPS, 3) @ np.polyfit([-1, 0, 1], shifts.T, 2)).T
        # The step is linear in the offsets, which holds only within the blur.
        moved = outline.moved(offsets.clip(-self.tiles.radius / 4, self.tiles.radius / 4))
        return replace(self, edges=replace(self.edges, outline=moved))

    def columns(self, tile: int, blurred: np.ndarray, alias: np.ndarray) -> np.ndarray:
        """The images of which one tile is a sum: for dark, for contrast, and for aliasing."""
        down, across = self._polynomials
        smooth = down[tile][:, :, None] * across[tile][:, None]
        return np.concatenate([smooth, smooth * blurred, alias[None]])

    @cached_property
    def _polynomials(self) -> tuple[np.ndarray, np.ndarray]:
        """For each tile, the factors along its rows and its columns of the levels' polynomials."""
        points = self.edges.outline.points[self.edges.used].reshape(-1, 2)
        low, high = points.min(0) - self.tiles.radius, points.max(0) + self.tiles.radius
        degree = int(np.clip(self.edges.used.sum() ** 0.5, 2, _HIGHEST_DEGREE))
        places = self.tiles.origins[:, None] + np.arange(self.tiles.side)[:, None]
        values = chebvander((2 * (places - low) / (high - low) - 1).clip(-1, 1), degree)
        down, total = np.triu_indices(degree + 1)
        return values[:, :, 0, down].mT, values[:, :, 1, total - down].mT

    def _levels(
        self, y: np.ndarray, weights: np.ndarray, blurred: np.ndarray, alias: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float]:
        grams, pulls = [], []
        for n, root in enumerate(np.sqrt(weights)):
            columns = (root * self.columns(n, blurred[n], alias[n])).reshape(-1, root.size)
            grams.append(columns @ columns.T)
            pulls.append(columns @ (root * y[n]).ravel())
        amounts = np.linalg.solve(steadied(np.sum(grams, 0)), np.sum(pulls, 0))
        down, across = self._polynomials
        dark, contrast = (down.mT * part @ across for part in np.split(amounts[:-1], 2))
        return dark, contrast, float(amounts[-1])


def steadied(gram: np.ndarray) -> np.ndarray:
    """The Gram matrix of `View.columns`, with a prior that each amount is within about 1."""
    return gram + np.eye(len(gram))


def _variance(residual: np.ndarray, expected: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Read noise, photon noise, and the model's own error, which grows with the slope."""
    steep = np.square(np.gradient(expected, axis=(1, 2))).sum(0)
    design = np.stack([np.ones(steep.shape), expected.clip(0), steep]).reshape(3, -1)
    shares = weights.ravel() / (weights.max() or 1)
    weighted = design * shares
    factor = np.linalg.cholesky(weighted @ weighted.T + 1e-6 * np.eye(3))
    pull = np.linalg.solve(factor, weighted @ (shares * residual.ravel() ** 2))
    return (optimize.nnls(factor.T, pull)[0] @ design).reshape(steep.shape)
