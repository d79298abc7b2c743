"""A suite's results as tables. Names from users stay text in each format."""

import csv
import io
import re
from dataclasses import dataclass, fields

import numpy as np

from pnp_sv.evaluation.ranking import places, ranking
from pnp_sv.evaluation.results import Case, Results, grouped


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def tables(results: Results) -> list[Table]:
    """The means over the images, and the operators' own errors."""
    rows = []
    for (true, noise), cases in grouped(results.cases, "true", "noise").items():
        for (assumed, method), same in grouped(cases, "assumed", "method").items():
            means = {
                name: np.mean([getattr(c, name) for c in same])
                for name in ("psnr", "ssim", "seconds", "applications")
            }
            lpips = [case.lpips for case in same if case.lpips is not None]
            perceptual = f"{np.mean(lpips):.3f}" if len(lpips) == len(same) else "unavailable"
            figures = "{psnr:.2f} {ssim:.3f} {seconds:.1f} {applications:.0f}".format_map(
                means
            ).split()
            rows.append(
                [true, f"{noise:g}", assumed, method, *figures[:2], perceptual, *figures[2:]]
            )
    header = [
        "True operator",
        "Noise",
        "Assumed",
        "Method",
        "PSNR",
        "SSIM",
        "LPIPS",
        "Seconds",
        "Applications",
    ]
    scores = [
        [
            s.true,
            s.assumed,
            f"{s.mse:.2e}",
            f"{s.parameters or ''}",
            f"{s.seconds:.0f}" if s.seconds else "",
        ]
        for s in results.scores
    ]
    found = [
        _ranking(results),
        Table(f"Restoration, mean of {len(grouped(results.cases, 'image'))} images", header, rows),
        Table(
            "Operators on the test images",
            ["True operator", "Assumed", "MSE", "Parameters", "Seconds to learn"],
            scores,
        ),
        _trainings(results),
    ]
    if quoted := results.suite.quoted:
        found.append(Table("Quoted, and not measured here", quoted[0], quoted[1:]))
    return [table for table in found if table.rows]


def _trainings(results: Results) -> Table:
    rows = [
        [
            t.method,
            *f"{t.parameters} {t.steps} {t.seconds / 60:.1f} {t.score:.2f}".split(),
            t.file.name,
        ]
        for t in results.trainings.values()
    ]
    header = ["Method", "Parameters", "Steps", "Minutes", "Validation PSNR", "File in cases/"]
    return Table("Networks that were trained", header, rows)


def _ranking(results: Results) -> Table:
    standings = ranking(results)
    rows = [
        [
            "–".join(map(str, dict.fromkeys(places(own, standings)))),
            own.method,
            _with_spread(own.restoring),
            _with_spread(own.denoising),
            f"{own.seconds:.2g}" if own.seconds < 10 else f"{own.seconds:.0f}",
            f"{own.parameters or ''}",
        ]
        for own in standings
    ]
    denoising = f"Denoising PSNR at σ = {results.suite.denoising:.3g}"
    header = ["Place", "Prior", "Restoration PSNR", denoising, "Seconds to denoise", "Parameters"]
    return Table("Priors, with ± half the range over seeds", header, rows)


def _with_spread(values: list[float]) -> str:
    return f"{np.mean(values):.2f}" + f" ± {np.ptp(values) / 2:.2f}" * (len(values) > 1)


def as_csv(results: Results) -> str:
    """One row for each case."""

    def cell(value: object) -> object:
        # A spreadsheet would run text that begins like a formula.
        risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if risky else "unavailable" if value is None else value

    names, text = [field.name for field in fields(Case) if field.name != "file"], io.StringIO()
    csv.writer(text).writerows(
        [names, *([cell(getattr(case, name)) for name in names] for case in results.cases)]
    )
    return text.getvalue()


def as_markdown(results: Results) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))

    parts = [f"# {plain(results.suite.name)}", plain(results.suite.notes)]
    for table in tables(results):
        lines = [table.header, ["---"] * len(table.header), *table.rows]
        parts += [
            f"## {table.title}",
            "\n".join("| " + " | ".join(map(plain, line)) + " |" for line in lines),
        ]
    return "\n\n".join(filter(None, parts)) + "\n"
