"""A suite's results as tables, in CSV and Markdown. A user's names stay plain text in both."""

import csv
import io
import re
from collections.abc import Iterable
from dataclasses import fields
from typing import NamedTuple

import numpy as np

from pnp_sv.evaluation.ranking import Rank, psnr_table, rank_methods, rank_priors
from pnp_sv.evaluation.results import CaseResult, Results, group_by

# These columns are means over the images. Each names a field of `CaseResult`, with a format.
_MEAN_COLUMNS = {
    "PSNR": ".2f",
    "SSIM": ".3f",
    "LPIPS": ".3f",
    "Seconds": ".1f",
    "Applications": ".0f",
}
_RANK_COLUMN = "Place"
_GAP_COLUMN = "dB behind, with its 95% interval"
# A spreadsheet would run text that begins like this as a formula.
_FORMULA_START = re.compile(r"\s*[=+\-@]|[\t\r]")


class ResultTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def result_tables(results: Results) -> list[ResultTable]:
    """Return the tables of priors, restorations, operators and trainings that have any rows."""
    tables = [
        _priors_table(results),
        _restorations_table(results),
        _operators_table(results),
        _trainings_table(results),
    ]
    if quoted := results.suite.quoted:
        tables.append(ResultTable("Quoted, and not measured here", quoted[0], quoted[1:]))
    return [table for table in tables if table.rows]


def _priors_table(results: Results) -> ResultTable:
    rows = []
    for standing in rank_priors(results):
        seconds = standing.seconds
        rows.append(
            [
                _format_rank(standing.rank),
                standing.method,
                f"{standing.restoration_psnr:.2f}",
                _format_gap(standing.rank),
                f"{standing.denoising_psnr:.2f}",
                f"{seconds:.2g}" if seconds < 10 else f"{seconds:.0f}",
                f"{standing.parameters or ''}",
            ]
        )
    header = [
        _RANK_COLUMN,
        "Prior",
        "Restoration PSNR",
        _GAP_COLUMN,
        f"Denoising PSNR at σ = {results.suite.denoising:.3g}",
        "Seconds to denoise",
        "Parameters",
    ]
    return ResultTable("Priors", header, rows)


def _restorations_table(results: Results) -> ResultTable:
    rows = []
    # Methods are ranked among those that faced the same true operator and the same noise.
    for (true_operator, noise), cases in group_by(results.cases, "true", "noise").items():
        by_method = group_by(cases, "assumed", "method")
        ranks = rank_methods([psnr_table(method_cases) for method_cases in by_method.values()])
        for (names, method_cases), rank in zip(by_method.items(), ranks, strict=True):
            means = [_format_mean(method_cases, column) for column in _MEAN_COLUMNS]
            standing = _format_rank(rank), _format_gap(rank)
            mode = method_cases[0].mode
            rows.append([true_operator, f"{noise:g}", *names, *means, *standing, mode])
    suite = results.suite
    count = len(group_by(results.cases, "image"))
    title = f"Restoration, mean of {count} {'volumes' if suite.planes else 'images'}"
    if suite.photons:
        title += f", with {suite.photons:g} photons at the peak"
    header = ["True operator", "Noise", "Assumed", "Method", *_MEAN_COLUMNS]
    return ResultTable(title, [*header, _RANK_COLUMN, _GAP_COLUMN, "Mode"], rows)


def _operators_table(results: Results) -> ResultTable:
    rows = []
    for score in results.scores:
        parameters = f"{score.parameters or ''}"
        seconds = f"{score.seconds:.0f}" if score.seconds else ""
        rows.append([score.true, score.assumed, f"{score.mse:.2e}", parameters, seconds])
    header = ["True operator", "Assumed", "MSE", "Parameters", "Seconds to learn"]
    return ResultTable("Operators on the test images", header, rows)


def _trainings_table(results: Results) -> ResultTable:
    rows = [
        [
            training.method,
            str(training.parameters),
            str(training.steps),
            f"{training.seconds / 60:.1f}",
            f"{training.score:.2f}",
            training.file.name,
        ]
        for training in results.trainings.values()
    ]
    header = ["Method", "Parameters", "Steps", "Minutes", "Validation PSNR", "File in cases/"]
    return ResultTable("Networks that were trained", header, rows)


def _format_mean(cases: list[CaseResult], column: str) -> str:
    values = [getattr(case, column.lower()) for case in cases]
    return "unavailable" if None in values else format(np.mean(values), _MEAN_COLUMNS[column])


def _format_rank(rank: Rank) -> str:
    """Return a rank such as "2", or "2–4" where the confidence intervals overlap."""
    return str(rank.best) if rank.best == rank.worst else f"{rank.best}–{rank.worst}"


def _format_gap(rank: Rank) -> str:
    """Return the distance from the leader in dB, with its margin if that is known."""
    if not rank.behind:
        return ""
    margin = f" ± {rank.margin:.2f}" if np.isfinite(rank.margin) else ""
    return f"{rank.behind:.2f}{margin}"


def as_csv(results: Results) -> str:
    """Return a CSV file's text, with one row for each case."""
    names = [field.name for field in fields(CaseResult) if field.name != "file"]
    rows = [[getattr(case, name) for name in names] for case in results.cases]
    return csv_text([names, *rows])


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Return ``rows`` as CSV that is safe to open in a spreadsheet. None becomes "unavailable"."""

    def safe_cell(value: object) -> object:
        if isinstance(value, str) and _FORMULA_START.match(value):
            return f"'{value}"
        return "unavailable" if value is None else value

    text = io.StringIO()
    csv.writer(text).writerows(map(safe_cell, row) for row in rows)
    return text.getvalue()


def as_markdown(results: Results) -> str:
    """Return the suite's name, its notes and its `result_tables` as a Markdown document."""
    blocks = [f"# {_escape_markdown(results.suite.name)}", _escape_markdown(results.suite.notes)]
    for table in result_tables(results):
        rows = [table.header, ["---"] * len(table.header), *table.rows]
        lines = ("| " + " | ".join(map(_escape_markdown, row)) + " |" for row in rows)
        blocks += [f"## {table.title}", "\n".join(lines)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escape_markdown(text: str) -> str:
    one_line = " ".join(text.split())
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", one_line)
