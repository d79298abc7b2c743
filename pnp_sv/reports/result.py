"""One restored image as a page, for a person to judge it by."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from pnp_sv.base.filters import maximum_filter
from pnp_sv.physics import BlurOperator
from pnp_sv.reports import pages
from pnp_sv.reports.figures import field_figure
from pnp_sv.reports.fit import Fit, by_ring, judged, spectrum
from pnp_sv.reports.methods import Record, decisions, methods
from pnp_sv.reports.pages import coloured, picture, plot, tag

# Residuals are coloured up to this many standard deviations each way.
_RESIDUAL = 4
_GRAY = 0.15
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
_SLIDER = (
    '<input type="range" value="50" step="0.5" aria-label="Before and after" '
    "oninput=\"this.parentNode.style.setProperty('--at', this.value + '%')\">"
)


class View(NamedTuple):
    """``(1 or 3, H, W)`` pictures of one place. ``aspect`` is a pixel's height over its width."""

    title: str
    aspect: float
    before: np.ndarray
    after: np.ndarray
    residual: np.ndarray
    uncertainty: np.ndarray | None = None


class Channel(NamedTuple):
    """``pieces`` hold ``(n, H, W)`` parts of the input, the result and the residual, unreduced."""

    name: str
    views: Sequence[View]
    pieces: Sequence[np.ndarray]


def result_page(
    name: str,
    channels: Sequence[Channel],
    physics: BlurOperator,
    record: Record,
    notes: Sequence[str],
) -> str:
    fits = [judged(channel.pieces[2]) for channel in channels]
    body = [tag("h1", name), _verdict(channels, fits)]
    for channel in channels:
        body += [tag("h2", channel.name), *map(_view, channel.views)]
        body.append(plot(_spectra(channel), "Power spectra"))
    body += [tag("h2", "The blur"), plot(field_figure(physics, 5), "The PSFs across the field")]
    columns = [dict(decisions(own)) for own in record["channels"]]
    header = [f"Part {k}" if len(columns) > 1 else "Value" for k in range(len(columns))]
    rows = ([label, *(column[label] for column in columns)] for label in columns[0])
    body += [tag("h2", "What was decided"), pages.table(["Setting", *header], rows)]
    body += [f"<ul>{''.join(tag('li', note) for note in notes)}</ul>"] * bool(notes)
    paragraph = methods(record, physics, channels[0].views[0].uncertainty is not None)
    return pages.page(name, [*body, tag("h2", "Methods"), tag("p", paragraph)], _STYLE)


def _verdict(channels: Sequence[Channel], fits: Sequence[Fit]) -> str:
    findings = [
        f"{channel.name}: " * (len(channels) > 1) + " ".join(fit.findings)
        for channel, fit in zip(channels, fits, strict=True)
        if fit.findings
    ]
    levels = ", ".join(f"{fit.rms:.2f}" for fit in fits if np.isfinite(fit.rms))
    if findings:
        kind, title = "misfit", "The model does not fit the data"
        advice = (
            "Do not trust fine detail where the residual shows structure. The usual cause is a PSF "
            "that is not this image's: check its size, sampling and orientation, or try --refine. "
            "A noise that was given too low, or faults that were not masked, do the same."
        )
    elif levels:
        kind, title = "fits", "The residual looks like noise"
        findings = [f"Its rms is {levels} times the noise, with no pattern and no bad place."]
        advice = (
            "That does not prove the blur right: a wrong PSF can be explained by a scene that is "
            "too soft, or that rings. Look for echoes along edges, and a hump in its spectrum."
        )
    else:
        kind, title = "misfit", "There is no residual to judge"
        advice = "No pixel was used in the places that are shown."
    text = "".join(tag("p", line) for line in [*findings, advice])
    return f'<div class="{kind}">{tag("h2", title)}{text}</div>'


def _view(view: View) -> str:
    height, width = view.after.shape[1:]
    shape = np.clip(width / height / view.aspect, 0.25, 20)
    maps = list(_maps(view))
    style = f"--shape: {shape:.4f}; --columns: {1.2 * len(maps):g}fr 1fr"
    return f'<div class="view" style="{style}">{_slider(view)}{"".join(maps)}</div>'


def _slider(view: View) -> str:
    low, middle, high = _quantiles(view.before, 0.001, 0.5, 0.999)
    ends = _quantiles(view.after, 0.005, 0.995)
    low, high = min(low, ends[0]), max(high, ends[1])
    # A dark image is lifted, until its median is a visible gray.
    median = np.clip((middle - low) / (high - low or 1), 1e-3, _GRAY)
    gamma = max(float(np.log(_GRAY) / np.log(median)), 0.5)
    pair = (
        picture(np.moveaxis(((image - low) / (high - low or 1)).clip(0) ** gamma, 0, -1), title)
        for image, title in [(view.before, "Before"), (view.after, "After")]
    )
    text = f"{view.title}. Drag the line: before is on its left, and after on its right. "
    text += f"Both are from {low:.4g} to {high:.4g}, with a gamma of {gamma:.1g}."
    shown = f"<div>{''.join(pair)}{_SLIDER}</div>"
    return f'<figure class="slider">{shown}{tag("figcaption", text)}</figure>'


def _maps(view: View) -> Iterator[str]:
    def figure(image: np.ndarray, title: str, text: str) -> str:
        return f"<figure>{picture(image, title)}{tag('figcaption', f'{title}: {text}')}</figure>"

    residual = np.nan_to_num(view.residual).sum(0) / len(view.residual) ** 0.5
    text = f"the data less the blurred result, from −{_RESIDUAL} (blue) to {_RESIDUAL} σ of noise."
    yield figure(coloured(0.5 + residual / (2 * _RESIDUAL), "RdBu_r"), "Residual", text)
    unused = np.isnan(view.residual).any(0)
    marked = maximum_filter(unused, max(unused.shape) // 400)  # So that single pixels can be seen.
    text = "in black." if unused.any() else "none here."
    yield figure(1.0 - marked[..., None], "Pixels left out", text)
    if view.uncertainty is not None:
        (top,) = _quantiles(spread := view.uncertainty.mean(0), 0.995)
        text = f"one standard deviation, from 0 (black) to {top:.3g}."
        yield figure(coloured(spread / (top or 1)), "Uncertainty", text)


def _spectra(channel: Channel) -> Figure:
    figure = Figure((11, 3.2), layout="constrained")
    images, misfit = figure.subplots(1, 2)
    *pair, residual = (by_ring(spectrum(pieces, 64)[0]) for pieces in channel.pieces)
    for name, (frequencies, power) in zip(("Before", "After"), pair, strict=True):
        images.plot(frequencies, np.ma.log10(power), label=name)
    images.set(ylabel="log₁₀ of the power", title="Power spectra")
    misfit.plot(*residual, label="Residual")
    misfit.axhline(1, color="gray", linestyle="--", label="The noise")
    misfit.set(ylabel="Power over the noise's", ylim=(0, None))
    misfit.set_title("A right model stays about at the line, or below")
    for axes in images, misfit:
        axes.set_xlabel("Cycles a pixel")
        axes.legend(frameon=False)
    return figure


def _quantiles(image: np.ndarray, *shares: float) -> list[float]:
    known = image[np.isfinite(image)]
    return np.quantile(known if known.size else 0, shares).tolist()
