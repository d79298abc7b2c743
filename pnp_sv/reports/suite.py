"""The reports on a suite of benchmarks, and above all its self-contained HTML page."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pnp_sv.base.atomic import atomic
from pnp_sv.evaluation.ranking import RankedPrior, rank_priors
from pnp_sv.evaluation.results import CaseResult, Results, group_by
from pnp_sv.reports.figures import montage
from pnp_sv.reports.pages import apply_colormap, image_tag, page, plot_tag, table_tag, tag
from pnp_sv.reports.tables import as_csv, as_markdown, result_tables

OUTPUTS = ("results.csv", "results.md", "report.html")

# These numbers only affect the display, and are choices.
_SHOWN_IMAGES = 2
_THUMBNAIL_SIDE = 768
_FIELD_RINGS = 10
_MAX_SHOWN_ERROR = 0.15  # This is on the scale of the test images, from 0 to 1.
_MAX_Z_STRETCH = 20

_STYLE = """
.row { display: flex; gap: 8px; overflow-x: auto }
figure { margin: 0 0 1em; flex: 0 0 256px; overflow-wrap: anywhere }
figure img { display: block; width: 256px; margin-top: 4px }
"""


def write_reports(results: Results, folder: Path) -> None:
    """Write the files named in `OUTPUTS` into ``folder``."""
    for name, render in zip(OUTPUTS, (as_csv, as_markdown, as_html), strict=True):
        with atomic(folder / name) as temporary:
            temporary.write_text(render(results), encoding="utf-8", newline="")


def as_html(results: Results) -> str:
    """Return a page with the tables, and then with pictures for each true operator."""
    body = [tag("h1", results.suite.name) + tag("p", results.suite.notes)]
    for table in result_tables(results):
        body.append(tag("h2", table.title) + table_tag(table.header, table.rows))
    if standings := rank_priors(results):
        body.insert(2, _ranking_plot(standings))  # The plot follows the table of priors.
    for (true_operator,), cases in group_by(results.cases, "true").items():
        body.append(tag("h2", true_operator))
        body += _operator_section(results, true_operator, cases)
    return page(results.suite.name, body, _STYLE)


def _operator_section(
    results: Results, true_operator: str, cases: list[CaseResult]
) -> Iterator[str]:
    """Yield the PSFs of one true operator and of its stand-ins, and results at each noise level."""
    are_volumes = bool(results.suite.planes)
    voxel_aspect = results.aspects.get(true_operator, 1)
    where = "from the first plane to the last, in XZ" if are_volumes else "across the field"
    yield f"<h3>PSFs {where}</h3>"
    psf_figures = []
    for (operator, assumed), psfs in results.psfs.items():
        if operator == true_operator:
            brightness = np.sqrt(montage(_stretch_rows(psfs, voxel_aspect)).clip(0))
            psf_figures.append(_figure(assumed, apply_colormap(brightness)))
    yield _row(psf_figures)

    explanation = f"Errors are shown from 0 to {_MAX_SHOWN_ERROR}."
    if are_volumes:
        explanation += " Each picture is the middle XY plane over the middle XZ section."
    for (noise,), noise_cases in group_by(cases, "noise").items():
        yield f"<h3>Noise {noise:g}</h3><p>{explanation}</p>"
        for image_cases in list(group_by(noise_cases, "image").values())[:_SHOWN_IMAGES]:
            first_seed = [case for case in image_cases if not case.repeat]
            yield _row(_side_by_side(first_seed, voxel_aspect))
        yield _error_plot(noise_cases, are_volumes)


def _side_by_side(cases: list[CaseResult], voxel_aspect: float) -> Iterator[str]:
    """Yield a figure of the sharp image, and then one of each result over its error."""
    _, sharp = cases[0].pictures()
    yield _figure(cases[0].image, np.moveaxis(_as_2d(sharp, voxel_aspect), 0, -1))
    for case in cases:
        result, sharp = (_as_2d(image, voxel_aspect) for image in case.pictures())
        error = apply_colormap(abs(result - sharp).mean(0) / _MAX_SHOWN_ERROR)
        yield _figure(f"{_label(case)}: {case.psnr:.2f} dB", np.moveaxis(result, 0, -1), error)


def _as_2d(image: np.ndarray, voxel_aspect: float) -> np.ndarray:
    """Return a ``(C, H, W)`` image as it is, or a volume's middle XY and XZ sections, stacked."""
    if image.ndim == 3:
        return image
    channels, depth, height, width = image.shape
    white_line = np.ones((channels, 1, width))
    xz_section = _stretch_rows(image[:, :, height // 2], voxel_aspect)
    return np.concatenate([image[:, depth // 2], white_line, xz_section], 1)


def _stretch_rows(images: np.ndarray, factor: float) -> np.ndarray:
    """Repeat rows, to show voxels that are ``factor`` times as deep as they are wide."""
    rows = images.shape[-2]
    new_rows = max(round(rows * min(factor, _MAX_Z_STRETCH)), 1)
    return images[..., np.arange(new_rows) * rows // new_rows, :]


def _label(case: CaseResult) -> str:
    return f"{case.method}, {case.assumed}" if case.assumed else case.method


def _row(figures: Iterable[str]) -> str:
    return f'<div class="row">{"".join(figures)}</div>'


def _figure(caption: str, *images: np.ndarray) -> str:
    tags = (image_tag(image, caption, thumbnail_side=_THUMBNAIL_SIDE) for image in images)
    return f"<figure>{tag('figcaption', caption)}{''.join(tags)}</figure>"


def _ranking_plot(standings: list[RankedPrior]) -> str:
    """Plot each prior's restoration PSNR against its time, numbered as in the legend.

    A bar shows the confidence interval of the prior's distance from the leader.
    """
    figure = Figure(figsize=(10, max(4, 0.23 * len(standings))), layout="constrained")
    panel = figure.subplots()
    labels = []
    for number, standing in enumerate(standings, 1):
        seconds, psnr = standing.seconds, standing.restoration_psnr
        margin = np.nan_to_num(standing.rank.margin, posinf=0)
        colour = "C0" if standing.parameters else "C1"
        panel.vlines(seconds, psnr - margin, psnr + margin, colour)
        panel.plot(seconds, psnr, "o", color=colour, markersize=4)
        panel.annotate(str(number), (seconds, psnr), (4, 2), textcoords="offset points", fontsize=8)
        labels.append(f"{number}  {standing.method[:40]}")
    panel.set(xscale="log", xlabel="Seconds to denoise one image", ylabel="Restoration PSNR")
    panel.set_title("Blue is trained, orange needs no training", fontsize=10)
    return _plot_with_legend(figure, "Quality against time", labels, fontsize=9)


def _error_plot(cases: list[CaseResult], are_volumes: bool) -> str:
    """Plot each method's rms error against the depth in volumes, or else the field radius."""
    by_method = list(group_by(cases, "assumed", "method").values())
    figure = Figure(figsize=(9, max(3.6, 0.23 * len(by_method))), layout="constrained")
    panel = figure.subplots()
    for method_cases in by_method:
        squared_error = np.mean([_squared_error(case) for case in method_cases], 0)
        if are_volumes:
            panel.plot(np.sqrt(squared_error.mean((1, 2))), marker=".")
        else:
            radii = (np.arange(_FIELD_RINGS) + 0.5) / _FIELD_RINGS
            panel.plot(radii, _rms_by_ring(squared_error), marker=".")
    xlabel = "Plane" if are_volumes else "Field radius, 1 at the corners"
    panel.set(xlabel=xlabel, ylabel="rms error", ylim=(0, None))
    description = f"Error against {'depth' if are_volumes else 'field radius'}"
    labels = [_label(method_cases[0])[:50] for method_cases in by_method]
    return _plot_with_legend(figure, description, labels)


def _squared_error(case: CaseResult) -> np.ndarray:
    """Return the squared error at each pixel, as a mean over the channels."""
    result, sharp = case.pictures()
    return np.square(result - sharp).mean(0)


def _rms_by_ring(squared_error: np.ndarray) -> np.ndarray:
    """Return the rms in rings of equal width, from the centre of the frame to its corners."""
    rows, cols = (np.arange(length) - (length - 1) / 2 for length in squared_error.shape)
    radius = np.hypot(rows[:, None], cols)
    ring = np.minimum(radius / radius.max() * _FIELD_RINGS, _FIELD_RINGS - 1).astype(int).ravel()
    return np.sqrt(np.bincount(ring, squared_error.ravel()) / np.maximum(np.bincount(ring), 1))


def _plot_with_legend(figure: Figure, description: str, labels: list[str], **style: Any) -> str:
    """Add a legend with one label for each line, and return the figure as an image tag."""
    lines = figure.axes[0].lines
    legend = figure.legend(lines, labels, loc="outside right upper", frameon=False, **style)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A label holds names that a user chose.
    return plot_tag(figure, description)
