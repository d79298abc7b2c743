"""Rankings of methods that claim only the differences which are statistically significant.

Two methods are compared by a 95% confidence interval for their mean difference in PSNR. It allows
for the choice of test images and, for a trained method, for the seed of its training.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from pnp_sv.evaluation.results import CaseResult, Results, group_by

_CONFIDENCE = 0.95


class Rank(NamedTuple):
    """A method's position among others.

    Attributes:
        best, worst: The range of ranks, from 1, that its confidence intervals allow.
        behind: Its mean distance from the leader, in dB.
        margin: The half-width of the confidence interval of that distance.
    """

    best: int
    worst: int
    behind: float
    margin: float


class RankedPrior(NamedTuple):
    """A prior's mean PSNR inside its solver and alone, with its time per image and its size."""

    method: str
    rank: Rank
    restoration_psnr: float
    denoising_psnr: float
    seconds: float
    parameters: int


def psnr_table(cases: Iterable[CaseResult]) -> np.ndarray:
    """One method's ``(seeds, images)`` PSNRs, each a mean over any other settings."""
    table = []
    for cases_of_seed in group_by(cases, "repeat").values():
        by_image = group_by(cases_of_seed, "image").values()
        table.append([np.mean([case.psnr for case in same_image]) for same_image in by_image])
    return np.array(table)


def margins(table: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray:
    """The half-width of the interval for the mean difference between a `psnr_table` and each other.

    The images are paired, so what makes one hard for both methods cancels. Training adds the
    variance of each method's mean over its seeds. Student's t has the degrees of freedom of Welch
    and Satterthwaite. With one image, the interval is infinite.
    """
    images = table.shape[1]
    if images < 2:
        return np.full(len(others), np.inf)
    differences = table.mean(0) - [other.mean(0) for other in others]
    # Each component is the variance of a mean, with its degrees of freedom.
    components = (
        (differences.var(1, ddof=1) / images, images - 1),
        _variance_over_seeds(table),
        np.transpose([_variance_over_seeds(other) for other in others]),
    )
    variance = sum(component for component, _ in components)
    denominator = sum(component**2 / freedom for component, freedom in components)
    effective_freedom = (variance**2 + 1e-60) / (denominator + 1e-60)
    return stdtrit(effective_freedom, (1 + _CONFIDENCE) / 2) * np.sqrt(variance)


def _variance_over_seeds(table: np.ndarray) -> tuple[float, int]:
    """The variance of a method's mean over its seeds, and the degrees of freedom of that."""
    freedom = max(len(table) - 1, 1)
    return table.mean(1).var() / freedom, freedom


def rank_methods(tables: Sequence[np.ndarray]) -> list[Rank]:
    """Rank methods by their `psnr_table`. One is ahead only if the interval leaves out 0."""
    means = np.array([table.mean() for table in tables])
    leader = means.argmax()
    ranks = []
    for index, (mean, table) in enumerate(zip(means, tables, strict=True)):
        margin = margins(table, tables)
        margin[index] = 0
        better = (means - mean > margin).sum()
        worse = (mean - means > margin).sum()
        ranks.append(Rank(1 + better, len(means) - worse, means[leader] - mean, margin[leader]))
    return ranks


def rank_priors(results: Results) -> list[RankedPrior]:
    """The priors that were also scored as denoisers, from the one that restores best."""
    denoising_scores = group_by(results.priors.values(), "method")
    if not denoising_scores:
        return []
    cases = group_by(results.cases, "method")
    tables = [psnr_table(cases[key]) for key in denoising_scores]
    priors = [
        RankedPrior(
            method=scores[0].method,
            rank=rank,
            restoration_psnr=table.mean(),
            denoising_psnr=float(np.mean([score.psnr for score in scores])),
            seconds=float(np.median([score.seconds for score in scores])),
            parameters=scores[0].parameters,
        )
        for scores, table, rank in zip(
            denoising_scores.values(), tables, rank_methods(tables), strict=True
        )
    ]
    return sorted(priors, key=lambda prior: -prior.restoration_psnr)
