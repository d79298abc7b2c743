"""A suite's results as tables. Names from users stay text in each format."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import fields
from typing import NamedTuple

import numpy as np

from pnp_sv.evaluation.ranking import Place, places, ranking, scores_of
from pnp_sv.evaluation.results import Case, Results, grouped

# The columns that are means over the images, each with its format.
_MEANS = {"PSNR": ".2f", "SSIM": ".3f", "LPIPS": ".3f", "Seconds": ".1f", "Applications": ".0f"}
_PLACED = "Place", "dB behind, with its 95% interval"


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def tables(results: Results) -> list[Table]:
    """The means over the images, and the operators' own errors."""
    found = [_ranking(results), _restorations(results), _operators(results), _trainings(results)]
    if quoted := results.suite.quoted:
        found.append(Table("Quoted, and not measured here", quoted[0], quoted[1:]))
    return [table for table in found if table.rows]


def _restorations(results: Results) -> Table:
    rows = []
    for (true, noise), cases in grouped(results.cases, "true", "noise").items():
        methods = grouped(cases, "assumed", "method")
        found = places(list(map(scores_of, methods.values())))
        for (names, same), place in zip(methods.items(), found, strict=True):
            means = (_mean(same, column) for column in _MEANS)
            rows.append([true, f"{noise:g}", *names, *means, *_placed(place), same[0].mode])
    count, suite = len(grouped(results.cases, "image")), results.suite
    title = f"Restoration, mean of {count} {'volumes' if suite.planes else 'images'}"
    title += f", with {suite.photons:g} photons at the peak" * bool(suite.photons)
    header = ["True operator", "Noise", "Assumed", "Method", *_MEANS, *_PLACED, "Mode"]
    return Table(title, header, rows)


def _mean(cases: list[Case], column: str) -> str:
    values = [getattr(case, column.lower()) for case in cases]
    return "unavailable" if None in values else format(np.mean(values), _MEANS[column])


def _operators(results: Results) -> Table:
    rows = []
    for s in results.scores:
        seconds = f"{s.seconds:.0f}" if s.seconds else ""
        rows.append([s.true, s.assumed, f"{s.mse:.2e}", f"{s.parameters or ''}", seconds])
    header = ["True operator", "Assumed", "MSE", "Parameters", "Seconds to learn"]
    return Table("Operators on the test images", header, rows)


def _trainings(results: Results) -> Table:
    rows = []
    for t in results.trainings.values():
        minutes, score = f"{t.seconds / 60:.1f}", f"{t.score:.2f}"
        rows.append([t.method, str(t.parameters), str(t.steps), minutes, score, t.file.name])
    header = ["Method", "Parameters", "Steps", "Minutes", "Validation PSNR", "File in cases/"]
    return Table("Networks that were trained", header, rows)


def _ranking(results: Results) -> Table:
    rows = []
    for own in ranking(results):
        place, behind = _placed(own.place)
        seconds = f"{own.seconds:.2g}" if own.seconds < 10 else f"{own.seconds:.0f}"
        scores = f"{own.restoring:.2f}", behind, f"{own.denoising:.2f}"
        rows.append([place, own.method, *scores, seconds, f"{own.parameters or ''}"])
    denoising = f"Denoising PSNR at σ = {results.suite.denoising:.3g}"
    header = [_PLACED[0], "Prior", "Restoration PSNR", _PLACED[1], denoising]
    return Table("Priors", [*header, "Seconds to denoise", "Parameters"], rows)


def _placed(place: Place) -> tuple[str, str]:
    behind = f"{place.behind:.2f}" + f" ± {place.margin:.2f}" * bool(np.isfinite(place.margin))
    return "–".join(map(str, dict.fromkeys(place[:2]))), behind if place.behind else ""


def as_csv(results: Results) -> str:
    """One row for each case."""
    names = [field.name for field in fields(Case) if field.name != "file"]
    return csv_text([names, *([getattr(case, name) for name in names] for case in results.cases)])


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    def cell(value: object) -> object:
        # A spreadsheet would run text that begins like a formula.
        risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if risky else "unavailable" if value is None else value

    csv.writer(text := io.StringIO()).writerows(map(cell, row) for row in rows)
    return text.getvalue()


def as_markdown(results: Results) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))

    parts = [f"# {plain(results.suite.name)}", plain(results.suite.notes)]
    for table in tables(results):
        lines = [table.header, ["---"] * len(table.header), *table.rows]
        text = "\n".join("| " + " | ".join(map(plain, line)) + " |" for line in lines)
        parts += [f"## {table.title}", text]
    return "\n\n".join(filter(None, parts)) + "\n"
