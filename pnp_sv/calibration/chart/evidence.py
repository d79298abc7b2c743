"""The amounts of a field's terms by least squares, under the prior that explains the chart best.

A term's prior variance is a product of one factor for each of its traits, and each family has its
own factors. They maximise the evidence, by the updates of MacKay, "Bayesian Interpolation".
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import linalg

from pnp_sv.calibration.chart.equations import normal_equations, precisions
from pnp_sv.calibration.chart.field import FREE, Field, Terms
from pnp_sv.calibration.chart.view import Reading, View

# The dense system has at most this many unknowns, and at most this many for each tile.
_MOST_TERMS, _TERMS_A_TILE = 1600, 80
_UPDATES = 3


@dataclass(frozen=True)
class Estimate:
    """One channel's field, and what it leaves of each picture.

    Attributes:
        variances: The prior's, for every term.
        kept: The terms that were fitted. The others' amounts are zero.
        root: Their posterior covariance is rootᵀ root. None before the first fit.
    """

    channel: int
    field: Field
    readings: list[Reading]
    variances: np.ndarray
    kept: np.ndarray
    root: np.ndarray | None = None

    @classmethod
    def first(cls, terms: Terms, views: list[View], channel: int) -> Self:
        """One round PSF, under a broad prior in which finer terms are smaller."""
        family, _, harmonic, degree, _ = terms.traits.T
        sizes = np.where(family == FREE, 0.003 / (1 + degree), 0.1)
        variances = sizes / (1 + harmonic**2) / (1 + degree**2)
        field = Field(terms, np.zeros(len(sizes)))
        readings = [view.read(channel, field) for view in views]
        return cls(channel, field, readings, variances, np.zeros(len(sizes), bool))

    def improved(self, views: list[View]) -> Self:
        """After a step of Gauss-Newton in the terms of which the ``views`` can tell the most."""
        terms, variances = self.field.terms, self.variances
        worth = variances * sum(map(precisions, views, self.readings, [terms] * len(views)))
        count = min(_MOST_TERMS, _TERMS_A_TILE * sum(len(view.sides) for view in views))
        kept = (-worth).argsort().argsort() < count
        field = Field(terms, self.field.amounts * kept)
        readings, fitted = self._read(views, field, self.readings), terms.only(kept)
        hessian, pull = np.zeros((kept.sum(),) * 2), np.zeros(kept.sum())
        for view, reading in zip(views, readings, strict=True):
            own_hessian, own_pull = normal_equations(view, reading, fitted)
            hessian += own_hessian
            pull += own_pull + own_hessian @ field.amounts[kept]

        amounts, root = _posterior(hessian, pull, variances[kept])
        # The first fit is to an outline that is still rough, and would mislead the prior.
        for _ in range(0 if self.root is None else _UPDATES):
            variances = _learned(terms, kept, variances, amounts, root)
            amounts, root = _posterior(hessian, pull, variances[kept])
        field = Field(terms, np.bincount(np.flatnonzero(kept), amounts, len(kept)))
        readings = self._read(views, field, readings)
        return replace(
            self, field=field, readings=readings, variances=variances, kept=kept, root=root
        )

    def drawn(self, rng: np.random.Generator) -> Field:
        """A field from the posterior. A term that was not fitted has its prior's variance."""
        changes = rng.normal(0, np.sqrt(self.variances))
        if self.root is not None:
            changes[self.kept] = rng.standard_normal(len(self.root)) @ self.root
        return Field(self.field.terms, self.field.amounts + changes)

    def _read(self, views: list[View], field: Field, last: list[Reading]) -> list[Reading]:
        return [view.read(self.channel, field, own) for view, own in zip(views, last, strict=True)]


def _posterior(
    hessian: np.ndarray, pull: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The most likely amounts, and a triangular root of their covariance."""
    deviations = np.sqrt(variances)
    whitened = hessian * deviations * deviations[:, None]
    # The second part covers the rounding of the largest entries.
    whitened[np.diag_indices_from(whitened)] += 1 + 1e-10 * abs(whitened.diagonal())
    factor = linalg.cholesky(whitened.T, lower=True, overwrite_a=True, check_finite=False)
    root = linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)[0] * deviations
    return root.T @ (root @ pull), root


def _learned(
    terms: Terms, kept: np.ndarray, variances: np.ndarray, amounts: np.ndarray, root: np.ndarray
) -> np.ndarray:
    """The variances of all ``terms``, after one update from the posterior of those ``kept``."""
    determined = (1 - np.square(root).sum(0) / variances[kept]).clip(0)
    family, *traits = terms.traits.T
    for trait in [0, *traits]:
        groups = (FREE + 1) * trait + family
        found, expected = (
            np.bincount(groups[kept], values, groups.max() + 1)
            for values in (amounts**2 / variances[kept], determined)
        )
        # Half a term's worth of doubt keeps a group that the chart hardly shows from vanishing.
        variances = variances * ((found + 0.5) / (expected + 0.5))[groups]
    return variances
