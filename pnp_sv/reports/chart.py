"""A picture and a few lines that say what a chart showed of a lens, and how far to trust it."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from pnp_sv.calibration.chart.edges import Verdict
from pnp_sv.calibration.chart.fit import ChartCalibration
from pnp_sv.physics.nodes import corner_to_corner
from pnp_sv.reports.figures import draw_field, label, panels

# One for each Verdict of an edge.
_COLOURS = ("lime", "deepskyblue", "yellow", "orange", "magenta", "tan", "red")
_FREQUENCIES = np.linspace(0, 0.5, 101)
_HEIGHTS = (0.0, 0.4, 0.65, 0.85)  # As shares of the way from the frame's centre to its corners.
_MAP = (17, 17)


def summary(calibration: ChartCalibration) -> list[str]:
    physics, found = calibration.physics, calibration.physics.report["chart"]
    counts = [f"{found['edges'][v]} {v}" for v in Verdict if v in found["edges"]]
    lines = [
        "edges: " + ", ".join(counts),
        f"PSFs: {physics.psf_shape[0]} pixels across; {found['uncovered']:.0%} extrapolated",
    ]
    if found["overexposed"] >= 0.005:
        lines.append(f"overexposed: {found['overexposed']:.0%} of the chart")
    halves = {height: _mtf50(curves) for height, curves in _curves(calibration).items()}
    for index in range(physics.channels):
        parts = ["{:.3f}/{:.3f} at {:.0%}".format(*own[index], h) for h, own in halves.items()]
        name = f"channel {index} " * (physics.channels > 1)
        lines.append(f"{name}MTF50, radial/tangential, by field height: {', '.join(parts)}")
    return [
        *lines,
        f"residual: {found['residual']:.2%} of the contrast; {found['misfit']:.2%} without noise",
        f"operator error: {physics.error:.2%} of an image's range",
    ]


def figure(calibration: ChartCalibration) -> Figure:
    """The edges and their residuals, and for each channel its PSFs, MTF curves and MTF50."""
    physics = calibration.physics
    result, axes = panels(1 + physics.channels, 3, 5)
    extent = -0.5, physics.shape[1] - 0.5, physics.shape[0] - 0.5, -0.5
    _draw_edges(result, axes[0], calibration, extent)
    curves = _curves(calibration)
    halves = _mtf50(calibration.mtf(corner_to_corner(_MAP, physics.shape), _FREQUENCIES)).mean(2)
    for index, (field, plot, chart) in enumerate(axes[1:]):
        name = f", channel {index}" * (physics.channels > 1)
        draw_field(field, physics, "Fitted PSFs" + name, channel=index)
        for k, (height, own) in enumerate(curves.items()):
            plot.plot(_FREQUENCIES, own[index, 0], f"C{k}-", label=f"{height:.0%}")
            plot.plot(_FREQUENCIES, own[index, 1], f"C{k}--")
        plot.set(xlim=(0, 0.5), ylim=(0, 1), xlabel="cycles a pixel")
        plot.set_title("MTF of radial lines, and dashed of tangential ones", fontsize=11)
        plot.legend(title="field height", frameon=False)
        plot.grid(alpha=0.3)
        shown = chart.imshow(
            halves[:, index].reshape(_MAP), extent=extent, interpolation="bilinear"
        )
        result.colorbar(shown, shrink=0.7)
        label(chart, "MTF50, cycles a pixel")
    return result


def _draw_edges(
    result: Figure,
    axes: list[Axes],
    calibration: ChartCalibration,
    extent: tuple[float, float, float, float],
) -> None:
    """The first picture with its edges, the residuals of all the pictures, and the summary."""
    (found, residuals, text), first = axes, calibration.pictures[0]
    found.imshow(first.preview, "gray", extent=extent)
    for verdict, colour in zip(Verdict, _COLOURS, strict=False):
        if len(edges := first.edges[first.verdicts == verdict, :, ::-1]):
            name = f"{len(edges)} {verdict}"
            found.add_collection(LineCollection(list(edges), colors=colour, lw=1, label=name))
    found.legend(ncols=3, fontsize=8, frameon=False, loc="upper center", bbox_to_anchor=(0.5, 0))
    label(found, "Edges" + " of the first picture" * (len(calibration.pictures) > 1))

    residuals.imshow(calibration.uncovered, "Reds", vmin=0, vmax=4, extent=extent)
    edges = np.concatenate([picture.edges for picture in calibration.pictures])
    shares = np.concatenate([picture.residuals for picture in calibration.pictures])
    lines = LineCollection(list(edges[..., ::-1]), array=100 * shares, lw=2)
    result.colorbar(residuals.add_collection(lines), shrink=0.7)
    label(residuals, "Residual, % of the contrast. Red: far from any edge")
    for panel in found, residuals:
        panel.set(xlim=extent[:2], ylim=extent[2:])

    words = "\n\n".join(textwrap.fill(line, 58) for line in summary(calibration))
    text.text(0, 0.5, words, va="center", fontsize=10)
    text.set_axis_off()


def _curves(calibration: ChartCalibration) -> dict[float, np.ndarray]:
    """By field height, the ``(C, 2, frequencies)`` MTF: the mean of the half diagonals.

    Places that are far from any edge are left out, unless all are.
    """
    shares = 0.5 + np.multiply.outer(_HEIGHTS, corner_to_corner((2, 2), (2, 2)) - 0.5)
    cells = (shares * calibration.uncovered.shape).astype(int)
    far = calibration.uncovered[cells[..., 0], cells[..., 1]]
    places, near = shares * (np.array(calibration.physics.shape) - 1), ~far | far.all()
    return {
        height: calibration.mtf(own[kept], _FREQUENCIES).mean(0)
        for height, own, kept in zip(_HEIGHTS, places, near, strict=True)
        if kept.any()
    }


def _mtf50(curves: np.ndarray) -> np.ndarray:
    """The frequency at which each curve first falls to a half, or else the highest."""
    rising = -np.minimum.accumulate(curves, -1)
    return np.apply_along_axis(lambda curve: np.interp(-0.5, curve, _FREQUENCIES), -1, rising)
