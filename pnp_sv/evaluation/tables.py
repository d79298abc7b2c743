"""A suite's results as tables. Names from users stay text in each format."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np

from pnp_sv.evaluation.harness import Case, Results


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def grouped(cases: Iterable[Case], *keys: str) -> dict[tuple, list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[tuple(getattr(case, key) for key in keys)].append(case)
    return groups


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
    return [
        Table(f"Restoration, mean of {len(grouped(results.cases, 'image'))} images", header, rows),
        Table(
            "Operators on the test images",
            ["True operator", "Assumed", "MSE", "Parameters", "Seconds to learn"],
            scores,
        ),
    ]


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
