"""Priors in order of how well they restore, with no winner called inside the spread of seeds."""

from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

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


def ranking_figure(standings: list[Standing]) -> Figure:
    """Each prior's restoration against its time, numbered as in the legend. Bars span the seeds."""
    figure = Figure(figsize=(10, max(4, 0.23 * len(standings))), layout="constrained")
    axes, marks = figure.subplots(), []
    for number, own in enumerate(standings, 1):
        point = own.seconds, float(np.mean(own.restoring))
        colour = "C0" if own.parameters else "C1"
        axes.vlines(own.seconds, min(own.restoring), max(own.restoring), colour)
        marks += axes.plot(*point, "o", color=colour, markersize=4)
        axes.annotate(str(number), point, (4, 2), textcoords="offset points", fontsize=8)
    axes.set(xscale="log", xlabel="Seconds to denoise one image", ylabel="Restoration PSNR")
    axes.set_title("Blue is trained, orange needs no training", fontsize=10)
    labels = [f"{number}  {own.method[:40]}" for number, own in enumerate(standings, 1)]
    legend = figure.legend(marks, labels, loc="outside right upper", frameon=False, fontsize=9)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure
