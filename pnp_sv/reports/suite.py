"""A suite's results as one HTML page that needs no other file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pnp_sv.base.atomic import atomic
from pnp_sv.evaluation.ranking import Standing, ranking
from pnp_sv.evaluation.results import Case, Results, grouped
from pnp_sv.reports.figures import mosaic
from pnp_sv.reports.pages import coloured, page, picture, plot, table, tag
from pnp_sv.reports.tables import as_csv, as_markdown, tables

OUTPUTS = ("results.csv", "results.md", "report.html")
_SHOWN_IMAGES, _RINGS, _TOP_ERROR, _MOST_STRETCH = 2, 10, 0.15, 20
_STYLE = """
.row { display: flex; gap: 8px; overflow-x: auto }
figure { margin: 0 0 1em; flex: 0 0 256px; overflow-wrap: anywhere }
figure img { display: block; width: 256px; margin-top: 4px }
"""


def write_reports(results: Results, folder: Path) -> None:
    for name, render in zip(OUTPUTS, (as_csv, as_markdown, as_html), strict=True):
        with atomic(folder / name) as partial:
            partial.write_text(render(results), encoding="utf-8", newline="")


def as_html(results: Results) -> str:
    body = [tag("h1", results.suite.name) + tag("p", results.suite.notes)]
    body += [tag("h2", own.title) + table(own.header, own.rows) for own in tables(results)]
    if standings := ranking(results):
        body.insert(2, _ranking_plot(standings))
    for (true,), cases in grouped(results.cases, "true").items():
        body += [tag("h2", true), *_pictures(results, true, cases)]
    return page(results.suite.name, body, _STYLE)


def _pictures(results: Results, true: str, cases: list[Case]) -> Iterator[str]:
    volumes, aspect = bool(results.suite.planes), results.aspects.get(true, 1)
    where = "from the first plane to the last, in XZ" if volumes else "across the field"
    yield f"<h3>PSFs {where}</h3>"
    grids = {name: grid for (of, name), grid in results.psfs.items() if of == true}
    fields = {name: mosaic(_stretched(grid, aspect)) for name, grid in grids.items()}
    yield _row(_figure(n, coloured(np.sqrt(f.clip(0)))) for n, f in fields.items())
    views = " Each picture is the middle XY plane over the middle XZ section." * volumes
    for (noise,), same in grouped(cases, "noise").items():
        yield f"<h3>Noise {noise:g}</h3><p>Errors are shown from 0 to {_TOP_ERROR}.{views}</p>"
        for shown in list(grouped(same, "image").values())[:_SHOWN_IMAGES]:
            yield _row(_side_by_side([case for case in shown if not case.repeat], aspect))
        yield _error_plot(same, volumes)


def _row(figures: Iterator[str]) -> str:
    return f'<div class="row">{"".join(figures)}</div>'


def _label(case: Case) -> str:
    return f"{case.method}, {case.assumed}" if case.assumed else case.method


def _side_by_side(cases: list[Case], aspect: float) -> Iterator[str]:
    yield _figure(cases[0].image, np.moveaxis(_flat(cases[0].pictures()[1], aspect), 0, -1))
    for case in cases:
        result, sharp = (_flat(image, aspect) for image in case.pictures())
        error = coloured(abs(result - sharp).mean(0) / _TOP_ERROR)
        yield _figure(f"{_label(case)}: {case.psnr:.2f} dB", np.moveaxis(result, 0, -1), error)


def _flat(image: np.ndarray, aspect: float) -> np.ndarray:
    """A ``(C, H, W)`` image as it is, or two sections of a volume with a white line between."""
    if image.ndim == 3:
        return image
    channels, depth, height, width = image.shape
    line, section = np.ones((channels, 1, width)), _stretched(image[:, :, height // 2], aspect)
    return np.concatenate([image[:, depth // 2], line, section], 1)


def _stretched(images: np.ndarray, factor: float) -> np.ndarray:
    """With rows repeated, for voxels that are ``factor`` times as deep as they are wide."""
    rows = images.shape[-2]
    count = max(round(rows * min(factor, _MOST_STRETCH)), 1)
    return images[..., np.arange(count) * rows // count, :]


def _figure(caption: str, *images: np.ndarray) -> str:
    tags = (picture(image, caption, lossy_side=768) for image in images)
    return f"<figure>{tag('figcaption', caption)}{''.join(tags)}</figure>"


def _ranking_plot(standings: list[Standing]) -> str:
    """Each prior's restoration against its time, numbered as in the legend.

    A bar is the interval of its distance from the leader.
    """
    figure = Figure(figsize=(10, max(4, 0.23 * len(standings))), layout="constrained")
    axes = figure.subplots()
    for number, own in enumerate(standings, 1):
        point, margin = (own.seconds, own.restoring), np.nan_to_num(own.place.margin, posinf=0)
        colour = "C0" if own.parameters else "C1"
        axes.vlines(own.seconds, own.restoring - margin, own.restoring + margin, colour)
        axes.plot(*point, "o", color=colour, markersize=4)
        axes.annotate(str(number), point, (4, 2), textcoords="offset points", fontsize=8)
    axes.set(xscale="log", xlabel="Seconds to denoise one image", ylabel="Restoration PSNR")
    axes.set_title("Blue is trained, orange needs no training", fontsize=10)
    labels = [f"{number}  {own.method[:40]}" for number, own in enumerate(standings, 1)]
    return _plot(figure, "Quality against time", labels, fontsize=9)


def _error_plot(cases: list[Case], volumes: bool) -> str:
    groups = list(grouped(cases, "assumed", "method").values())
    figure = Figure(figsize=(9, max(3.6, 0.23 * len(groups))), layout="constrained")
    axes = figure.subplots()
    for same in groups:
        squares = np.mean([np.square(np.subtract(*case.pictures())).mean(0) for case in same], 0)
        if volumes:
            axes.plot(np.sqrt(squares.mean((1, 2))), marker=".")
        else:
            axes.plot((np.arange(_RINGS) + 0.5) / _RINGS, _by_ring(squares), marker=".")
    along = "Plane" if volumes else "Field radius, 1 at the corners"
    axes.set(xlabel=along, ylabel="rms error", ylim=(0, None))
    title = f"Error against {'depth' if volumes else 'field radius'}"
    return _plot(figure, title, [_label(same[0])[:50] for same in groups])


def _by_ring(squares: np.ndarray) -> np.ndarray:
    radius = np.hypot(*(np.indices(squares.shape).T - (np.array(squares.shape) - 1) / 2).T)
    ring = np.minimum(radius / radius.max() * _RINGS, _RINGS - 1).astype(int).ravel()
    return np.sqrt(np.bincount(ring, squares.ravel()) / np.maximum(np.bincount(ring), 1))


def _plot(figure: Figure, description: str, labels: list[str], **style: Any) -> str:
    """The figure as an image tag, with a legend that gives each of its lines a label."""
    lines = figure.axes[0].lines
    legend = figure.legend(lines, labels, loc="outside right upper", frameon=False, **style)
    for text in legend.get_texts():
        text.set_parse_math(False)  # Labels hold users' names.
    return plot(figure, description)
