"""The HTML report on one restored image, by which a person can judge whether to trust it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from pnp_sv.base.filters import maximum_filter
from pnp_sv.physics import BlurOperator
from pnp_sv.reports.figures import rescale
from pnp_sv.reports.methods import Record, methods_paragraph, settings_rows
from pnp_sv.reports.pages import apply_colormap, image_tag, page, plot_tag, table_tag, tag
from pnp_sv.reports.psfs import field_figure
from pnp_sv.reports.residuals import ResidualCheck, check_residual, power_spectrum, radial_average

# These numbers only affect the display, and are choices.
_RESIDUAL_RANGE = 4  # The colours span this many standard deviations each way.
_MIN_MEDIAN_GRAY = 0.15  # A darker image is lifted by a gamma, which is at least the next number.
_MIN_GAMMA = 0.5
_MAP_SIDE = 400  # In a map with more pixels than this, a single marked one is enlarged.
_SPECTRUM_WINDOW_SIDE = 64

_STYLE = """
body { max-width: 70em; overflow-wrap: anywhere }
.fits, .misfit { padding: .1em 1em; border-left: 6px solid #2a7d46; background: #eef7f0 }
.misfit { border-color: #b3261e; background: #fcecea }
.view { display: grid; grid-template-columns: var(--columns); gap: 0 12px }
figure { margin: 0 0 1em }
figure img { display: block; width: 100%; aspect-ratio: var(--shape); image-rendering: pixelated;
             outline: 1px solid #ccc }
figcaption { color: #444; font-size: 90% }
.slider { grid-row: span 3; --at: 50% }
.slider div { position: relative }
.slider img + img { position: absolute; top: 0; clip-path: inset(0 0 0 var(--at)) }
.slider input { position: absolute; inset: 0; width: 100%; height: 100%; margin: 0; opacity: 0;
                cursor: ew-resize }
.slider div::after { content: ""; position: absolute; inset: 0 auto 0 var(--at); width: 2px;
                     background: #fc0; pointer-events: none }
.slider div:focus-within::after { width: 3px }
"""
_SLIDER_INPUT = (
    '<input type="range" value="50" step="0.5" aria-label="Before and after" '
    "oninput=\"this.parentNode.style.setProperty('--at', this.value + '%')\">"
)


class ReportView(NamedTuple):
    """``(1 or 3, H, W)`` pictures of one region. ``aspect`` is a pixel's height over its width."""

    title: str
    aspect: float
    before: np.ndarray
    after: np.ndarray
    residual: np.ndarray
    uncertainty: np.ndarray | None = None


class ReportChannel(NamedTuple):
    """What the report shows of one channel.

    Attributes:
        views: The pictures, which may be binned.
        pieces: Three ``(n, H, W)`` arrays of regions at full resolution, for the statistics. They
            are from the input, the result and the residual.
    """

    name: str
    views: Sequence[ReportView]
    pieces: Sequence[np.ndarray]


def result_page(
    name: str,
    channels: Sequence[ReportChannel],
    physics: BlurOperator,
    record: Record,
    notes: Sequence[str],
) -> str:
    """Return the report as HTML. ``name`` is its title, and ``notes`` are the solver's."""
    checks = [check_residual(channel.pieces[2]) for channel in channels]
    body = [tag("h1", name), _verdict_box(channels, checks)]
    for channel in channels:
        body.append(tag("h2", channel.name))
        body += map(_view_section, channel.views)
        body.append(plot_tag(_spectra_figure(channel), "Power spectra"))
    body += [tag("h2", "The blur"), plot_tag(field_figure(physics, 5), "The PSFs across the field")]
    body += [tag("h2", "What was decided"), _settings_table(record)]
    if notes:
        body.append(f"<ul>{''.join(tag('li', note) for note in notes)}</ul>")
    has_uncertainty = channels[0].views[0].uncertainty is not None
    body += [tag("h2", "Methods"), tag("p", methods_paragraph(record, physics, has_uncertainty))]
    return page(name, body, _STYLE)


def _settings_table(record: Record) -> str:
    columns = [dict(settings_rows(settings)) for settings in record["channels"]]
    titles = [f"Part {k}" if len(columns) > 1 else "Value" for k in range(len(columns))]
    rows = ([label, *(column[label] for column in columns)] for label in columns[0])
    return table_tag(["Setting", *titles], rows)


def _verdict_box(channels: Sequence[ReportChannel], checks: Sequence[ResidualCheck]) -> str:
    findings = []
    for channel, check in zip(channels, checks, strict=True):
        if check.findings:
            prefix = f"{channel.name}: " if len(channels) > 1 else ""
            findings.append(prefix + " ".join(check.findings))
    rms_values = ", ".join(f"{check.rms:.2f}" for check in checks if np.isfinite(check.rms))
    if findings:
        css_class = "misfit"
        title = "The model does not fit the data"
        advice = (
            "Do not trust fine detail where the residual shows structure. The usual cause is a PSF "
            "that is not this image's: check its size, sampling and orientation, or try --refine. "
            "A noise that was given too low, or faults that were not masked, do the same."
        )
    elif rms_values:
        css_class = "fits"
        title = "The residual looks like noise"
        findings = [f"Its rms is {rms_values} times the noise, with no pattern and no bad place."]
        advice = (
            "That does not prove the blur right: a wrong PSF can be explained by a scene that is "
            "too soft, or that rings. Look for echoes along edges, and a hump in its spectrum."
        )
    else:
        css_class = "misfit"
        title = "There is no residual to judge"
        advice = "No pixel was used in the places that are shown."
    paragraphs = "".join(tag("p", text) for text in [*findings, advice])
    return f'<div class="{css_class}">{tag("h2", title)}{paragraphs}</div>'


def _view_section(view: ReportView) -> str:
    """Return the slider between before and after, with the smaller maps in a column beside it."""
    height, width = view.after.shape[1:]
    width_over_height = np.clip(width / height / view.aspect, 0.25, 20)
    maps = list(_maps(view))
    style = f"--shape: {width_over_height:.4f}; --columns: {1.2 * len(maps):g}fr 1fr"
    return f'<div class="view" style="{style}">{_slider(view)}{"".join(maps)}</div>'


def _slider(view: ReportView) -> str:
    # Both images share one intensity scale, which covers all but the extremes of each.
    before_low, median, before_high = _quantiles(view.before, 0.001, 0.5, 0.999)
    after_low, after_high = _quantiles(view.after, 0.005, 0.995)
    black = min(before_low, after_low)
    white = max(before_high, after_high)
    median_gray = np.clip((median - black) / (white - black or 1), 1e-3, _MIN_MEDIAN_GRAY)
    gamma = max(float(np.log(_MIN_MEDIAN_GRAY) / np.log(median_gray)), _MIN_GAMMA)

    def embed(image: np.ndarray, title: str) -> str:
        brightness = rescale(image, black, white).clip(0) ** gamma
        return image_tag(np.moveaxis(brightness, 0, -1), title)

    images = embed(view.before, "Before") + embed(view.after, "After")
    caption = tag(
        "figcaption",
        f"{view.title}. Drag the line: before is on its left, and after on its right. "
        f"Both are from {black:.4g} to {white:.4g}, with a gamma of {gamma:.1g}.",
    )
    return f'<figure class="slider"><div>{images}{_SLIDER_INPUT}</div>{caption}</figure>'


def _maps(view: ReportView) -> Iterator[str]:
    """Yield figures of the residual, of the pixels that were left out, and of any uncertainty."""

    def figure(image: np.ndarray, title: str, text: str) -> str:
        return f"<figure>{image_tag(image, title)}{tag('figcaption', f'{title}: {text}')}</figure>"

    # The colours are combined so that independent noise still has a standard deviation of 1.
    residual = np.nan_to_num(view.residual).sum(0) / len(view.residual) ** 0.5
    limit = _RESIDUAL_RANGE
    text = f"the data less the blurred result, from −{limit} (blue) to {limit} σ of noise."
    yield figure(apply_colormap(0.5 + residual / (2 * limit), "RdBu_r"), "Residual", text)

    unused = np.isnan(view.residual).any(0)
    enlarged = maximum_filter(unused, max(unused.shape) // _MAP_SIDE)
    text = "in black." if unused.any() else "none here."
    yield figure(1.0 - enlarged[..., None], "Pixels left out", text)

    if view.uncertainty is not None:
        deviation = view.uncertainty.mean(0)
        (highest,) = _quantiles(deviation, 0.995)
        text = f"one standard deviation, from 0 (black) to {highest:.3g}."
        yield figure(apply_colormap(deviation / (highest or 1)), "Uncertainty", text)


def _spectra_figure(channel: ReportChannel) -> Figure:
    before, after, residual = (
        radial_average(power_spectrum(pieces, _SPECTRUM_WINDOW_SIDE)[0])
        for pieces in channel.pieces
    )
    figure = Figure((11, 3.2), layout="constrained")
    image_panel, residual_panel = figure.subplots(1, 2)
    for name, (frequencies, power) in ("Before", before), ("After", after):
        image_panel.plot(frequencies, np.ma.log10(power), label=name)
    image_panel.set(ylabel="log₁₀ of the power", title="Power spectra")
    residual_panel.plot(*residual, label="Residual")
    residual_panel.axhline(1, color="gray", linestyle="--", label="The noise")
    residual_panel.set(ylabel="Power over the noise's", ylim=(0, None))
    residual_panel.set_title("A right model stays about at the line, or below")
    for panel in image_panel, residual_panel:
        panel.set_xlabel("Cycles a pixel")
        panel.legend(frameon=False)
    return figure


def _quantiles(image: np.ndarray, *fractions: float) -> list[float]:
    """Return quantiles of the finite values, or zeros if there are none."""
    finite = image[np.isfinite(image)]
    return np.quantile(finite if finite.size else 0, fractions).tolist()
