"""The coefficients of a field by least squares, under the prior that explains the chart best.

A term's prior variance is a product of one factor for each of its traits. The factors are learned
separately for each family of terms. They maximise the evidence, by the updates of MacKay, "Bayesian
Interpolation".
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import linalg

from pnp_sv.calibration.chart.equations import approximate_precisions, normal_equations
from pnp_sv.calibration.chart.field import ChartField, FieldTerms, TermFamily
from pnp_sv.calibration.chart.samples import ChartResidual, ChartSamples

# The dense system has at most this many unknowns in all, and for each tile, which bounds its cost.
_MAX_TERMS, _MAX_TERMS_PER_TILE = 1600, 80
_PRIOR_UPDATES = 3


@dataclass(frozen=True)
class FieldPosterior:
    """One channel's most probable field, its uncertainty, and its residual in each picture.

    Attributes:
        prior_variances: One for every term.
        fitted: A mask of the terms that were fitted. The others have a coefficient of zero.
        covariance_root: A matrix R for which the fitted terms have the posterior covariance RᵀR.
            It is None before the first fit.
    """

    channel: int
    field: ChartField
    residuals: list[ChartResidual]
    prior_variances: np.ndarray
    fitted: np.ndarray
    covariance_root: np.ndarray | None = None

    @classmethod
    def initial(cls, terms: FieldTerms, pictures: list[ChartSamples], channel: int) -> Self:
        """One round PSF, under a broad heuristic prior in which finer terms are smaller."""
        traits = terms.traits
        scales = np.where(traits.family == TermFamily.FREE, 0.003 / (1 + traits.degree), 0.1)
        variances = scales / (1 + traits.harmonic**2) / (1 + traits.degree**2)
        field = ChartField(terms, np.zeros(len(terms)))
        residuals = [picture.compare(channel, field) for picture in pictures]
        return cls(channel, field, residuals, variances, np.zeros(len(terms), bool))

    def improved(self, pictures: list[ChartSamples]) -> Self:
        """The posterior after one Gauss-Newton step, with an updated prior."""
        terms, variances = self.field.terms, self.prior_variances
        fitted = self._most_informative(pictures)
        field = ChartField(terms, self.field.coefficients * fitted)
        residuals = self._compare(pictures, field, self.residuals)

        subset = terms.subset(fitted)
        hessian, right_side = np.zeros((len(subset), len(subset))), np.zeros(len(subset))
        for picture, residual in zip(pictures, residuals, strict=True):
            picture_hessian, descent = normal_equations(picture, residual, subset)
            hessian += picture_hessian
            # The prior applies to the coefficients, so the system is for them and not for the step.
            right_side += descent + picture_hessian @ field.coefficients[fitted]

        mean, root = _solve_posterior(hessian, right_side, variances[fitted])
        # The first fit is to an outline that is still rough, and would mislead the prior.
        if self.covariance_root is not None:
            for _ in range(_PRIOR_UPDATES):
                variances = _update_prior(terms, fitted, variances, mean, root)
                mean, root = _solve_posterior(hessian, right_side, variances[fitted])
        coefficients = np.zeros(len(terms))
        coefficients[fitted] = mean
        field = ChartField(terms, coefficients)
        return replace(
            self,
            field=field,
            residuals=self._compare(pictures, field, residuals),
            prior_variances=variances,
            fitted=fitted,
            covariance_root=root,
        )

    def sample(self, rng: np.random.Generator) -> ChartField:
        """A random field from the posterior. A term that was not fitted is drawn from its prior."""
        deviations = rng.normal(0, np.sqrt(self.prior_variances))
        if self.covariance_root is not None:
            deviations[self.fitted] = rng.standard_normal(self.fitted.sum()) @ self.covariance_root
        return ChartField(self.field.terms, self.field.coefficients + deviations)

    def _most_informative(self, pictures: list[ChartSamples]) -> np.ndarray:
        """A mask of the terms whose prior variance the ``pictures`` can reduce the most."""
        precisions = sum(
            approximate_precisions(picture, residual, self.field.terms)
            for picture, residual in zip(pictures, self.residuals, strict=True)
        )
        tiles = sum(len(picture.tiles) for picture in pictures)
        ranks = (-self.prior_variances * precisions).argsort().argsort()
        return ranks < min(_MAX_TERMS, _MAX_TERMS_PER_TILE * tiles)

    def _compare(
        self, pictures: list[ChartSamples], field: ChartField, previous: list[ChartResidual]
    ) -> list[ChartResidual]:
        return [
            picture.compare(self.channel, field, warm_start)
            for picture, warm_start in zip(pictures, previous, strict=True)
        ]


def _solve_posterior(
    hessian: np.ndarray, right_side: np.ndarray, prior_variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The posterior mean, and a triangular root R of the posterior covariance RᵀR."""
    prior_stds = np.sqrt(prior_variances)
    whitened = hessian * prior_stds * prior_stds[:, None]
    # The 1 is the whitened prior, and the rest covers the rounding of the largest entries.
    whitened[np.diag_indices_from(whitened)] += 1 + 1e-10 * abs(whitened.diagonal())
    factor = linalg.cholesky(whitened.T, lower=True, overwrite_a=True, check_finite=False)
    inverse, _ = linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)
    root = inverse * prior_stds
    return root.T @ (root @ right_side), root


def _update_prior(
    terms: FieldTerms, fitted: np.ndarray, variances: np.ndarray, mean: np.ndarray, root: np.ndarray
) -> np.ndarray:
    """The prior variances of all ``terms``, updated once from the ``fitted`` ones' posterior."""
    # This is MacKay's γ: how far the data determine each coefficient, from 0 to 1.
    determined = (1 - np.square(root).sum(0) / variances[fitted]).clip(0)
    family, *other_traits = terms.traits
    # Each whole family is rescaled first, and then its groups of terms that share a trait.
    for groups in [family, *(len(TermFamily) * trait + family for trait in other_traits)]:
        observed = np.bincount(groups[fitted], mean**2 / variances[fitted], groups.max() + 1)
        expected = np.bincount(groups[fitted], determined, groups.max() + 1)
        # Adding half a term keeps a group that the chart hardly shows from vanishing.
        variances = variances * ((observed + 0.5) / (expected + 0.5))[groups]
    return variances
