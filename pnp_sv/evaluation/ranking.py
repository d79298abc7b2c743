"""Which differences between methods would hold on other scenes, and from other seeds."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from pnp_sv.evaluation.results import Case, Results, grouped

_CONFIDENCE = 0.95


class Place(NamedTuple):
    """``best`` and ``worst`` are the places that a method could hold, given all its intervals.

    ``behind`` is its mean distance from the leader in dB, and ``margin`` half that interval.
    """

    best: int
    worst: int
    behind: float
    margin: float


class Standing(NamedTuple):
    """A prior's mean PSNRs, inside its solver and alone."""

    method: str
    place: Place
    restoring: float
    denoising: float
    seconds: float
    parameters: int


def scores_of(cases: Iterable[Case]) -> np.ndarray:
    """One method's ``(seeds, images)`` PSNRs, each a mean over any other settings."""
    seeds = (grouped(same, "image").values() for same in grouped(cases, "repeat").values())
    return np.array([[np.mean([case.psnr for case in same]) for same in seed] for seed in seeds])


def margins(own: np.ndarray, others: Sequence[np.ndarray]) -> np.ndarray:
    """Half the 95% interval of the mean difference from each of the ``others``.

    The images are paired, so what makes one hard for both methods cancels. Training adds the
    variance of each method's mean over its seeds. Student's t has the degrees of freedom of Welch
    and Satterthwaite. One image gives no interval.
    """
    if (images := own.shape[1]) < 2:
        return np.full(len(others), np.inf)

    def of_seeds(scores: np.ndarray) -> tuple[float, int]:
        freedom = max(len(scores) - 1, 1)
        return scores.mean(1).var() / freedom, freedom

    paired = (own.mean(0) - [other.mean(0) for other in others]).var(1, ddof=1) / images
    parts = (paired, images - 1), of_seeds(own), np.transpose(list(map(of_seeds, others)))
    variance = sum(part for part, _ in parts)
    freedom = (variance**2 + 1e-60) / (sum(part**2 / n for part, n in parts) + 1e-60)
    return stdtrit(freedom, (1 + _CONFIDENCE) / 2) * np.sqrt(variance)


def places(methods: Sequence[np.ndarray]) -> list[Place]:
    """From the `scores_of` each. One is ahead of another only if their interval leaves out 0."""
    means = np.array([scores.mean() for scores in methods])
    leader, found = means.argmax(), []
    for index, (mean, scores) in enumerate(zip(means, methods, strict=True)):
        margin = np.where(np.arange(len(means)) == index, 0, margins(scores, methods))
        better, worse = (means - mean > margin).sum(), (mean - means > margin).sum()
        found.append(Place(1 + better, len(means) - worse, means[leader] - mean, margin[leader]))
    return found


def ranking(results: Results) -> list[Standing]:
    """The priors, in order of how well they restore."""
    alone = grouped(results.priors.values(), "method")
    if not alone:
        return []
    cases, standings = grouped(results.cases, "method"), []
    inside = [scores_of(cases[key]) for key in alone]
    for key, scores, place in zip(alone, inside, places(inside), strict=True):
        denoising = float(np.mean([score.psnr for score in alone[key]]))
        seconds = float(np.median([score.seconds for score in alone[key]]))
        standings.append(
            Standing(key[0], place, scores.mean(), denoising, seconds, alone[key][0].parameters)
        )
    return sorted(standings, key=lambda standing: -standing.restoring)
