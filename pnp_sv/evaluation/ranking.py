"""Priors in order of how well they restore, with no winner called inside the spread of seeds."""

from typing import NamedTuple

import numpy as np

from pnp_sv.evaluation.results import Results, grouped


class Standing(NamedTuple):
    """``restoring`` and ``denoising`` hold one mean PSNR for each seed."""

    method: str
    restoring: list[float]
    denoising: list[float]
    seconds: float
    parameters: int


def ranking(results: Results) -> list[Standing]:
    standings = []
    for (method,), cases in grouped(results.cases, "method").items():
        if scores := [score for score in results.priors.values() if score.method == method]:
            seeds = grouped(cases, "repeat").values()
            restoring = [float(np.mean([case.psnr for case in same])) for same in seeds]
            seconds = float(np.median([score.seconds for score in scores]))
            denoising = [score.psnr for score in scores]
            standings.append(Standing(method, restoring, denoising, seconds, scores[0].parameters))
    return sorted(standings, key=lambda standing: -np.mean(standing.restoring))


def places(own: Standing, standings: list[Standing]) -> tuple[int, int]:
    """The best and the worst place that ``own`` could hold, given the ranges over the seeds."""
    better = sum(min(other.restoring) > max(own.restoring) for other in standings)
    worse = sum(max(other.restoring) < min(own.restoring) for other in standings)
    return better + 1, len(standings) - worse
