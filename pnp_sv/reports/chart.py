"""A summary and a figure that say what a chart showed of a lens, and how far to trust it."""

import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from pnp_sv.calibration.chart.edges import EdgeVerdict
from pnp_sv.calibration.chart.fit import ChartCalibration
from pnp_sv.physics.nodes import corner_to_corner
from pnp_sv.reports.figures import (
    frame_extent,
    label_panel,
    legend_below,
    panel_grid,
    shade_extrapolated,
)
from pnp_sv.reports.psfs import draw_field
from pnp_sv.reports.wording import describe_model_error

# These colours follow the order of `EdgeVerdict`. Its last member, the rim, is not drawn.
_VERDICT_COLOURS = ("lime", "deepskyblue", "yellow", "orange", "magenta", "tan", "red")
# The MTF is sampled up to the Nyquist frequency, in cycles per pixel.
_FREQUENCIES = np.linspace(0, 0.5, 101)
# A field height is a fraction of the way from the frame's centre to its corners.
_FIELD_HEIGHTS = (0.0, 0.4, 0.65, 0.85)
# The map of MTF50 samples the field on this grid.
_MAP_SHAPE = 17, 17


def summary(calibration: ChartCalibration) -> list[str]:
    """Return lines on the edges that were used, each channel's MTF50, and the residual."""
    physics = calibration.physics
    report = physics.report["chart"]
    counts = report["edges"]
    lines = [
        "edges: " + ", ".join(f"{counts[name]} {name}" for name in EdgeVerdict if name in counts),
        f"PSFs: {physics.psf_shape[0]} pixels across; {report['uncovered']:.0%} extrapolated",
    ]
    if report["overexposed"] >= 0.005:  # Less would be printed as 0%.
        lines.append(f"overexposed: {report['overexposed']:.0%} of the chart")
    mtf50_by_height = {height: _mtf50(mtf) for height, mtf in _mtf_by_height(calibration).items()}
    for index in range(physics.channels):
        prefix = f"channel {index} " if physics.channels > 1 else ""
        values = ", ".join(
            "{:.3f}/{:.3f} at {:.0%}".format(*mtf50[index], height)
            for height, mtf50 in mtf50_by_height.items()
        )
        lines.append(f"{prefix}MTF50, radial/tangential, by field height: {values}")
    return [
        *lines,
        f"residual: {report['residual']:.2%} of the contrast; {report['misfit']:.2%} without noise",
        describe_model_error(physics),
    ]


def figure(calibration: ChartCalibration) -> Figure:
    """Show the edges, their residuals and the summary, over each channel's PSFs and MTF."""
    physics = calibration.physics
    canvas, panels = panel_grid(1 + physics.channels, 3, 5)
    edges_panel, residual_panel, text_panel = panels[0]
    _draw_edges(edges_panel, calibration)
    _draw_residuals(canvas, residual_panel, calibration)
    text = "\n\n".join(textwrap.fill(line, 58) for line in summary(calibration))
    text_panel.text(0, 0.5, text, va="center", fontsize=10)
    text_panel.set_axis_off()

    mtf_by_height = _mtf_by_height(calibration)
    map_positions = corner_to_corner(_MAP_SHAPE, physics.shape)
    # The map shows the mean of the radial and the tangential value.
    mtf50 = _mtf50(calibration.mtf(map_positions, _FREQUENCIES)).mean(2)
    extent = frame_extent(physics.shape)
    for index, (field_panel, mtf_panel, map_panel) in enumerate(panels[1:]):
        title = f"Fitted PSFs, channel {index}" if physics.channels > 1 else "Fitted PSFs"
        draw_field(field_panel, physics, title, channel=index)
        _draw_mtf(mtf_panel, mtf_by_height, index)
        values = mtf50[:, index].reshape(_MAP_SHAPE)
        heat_map = map_panel.imshow(values, extent=extent, interpolation="bilinear")
        canvas.colorbar(heat_map, shrink=0.7)
        label_panel(map_panel, "MTF50, cycles a pixel")
    return canvas


def _draw_edges(panel: Axes, calibration: ChartCalibration) -> None:
    """Draw the first picture, with each edge in the colour of its verdict."""
    first = calibration.pictures[0]
    extent = frame_extent(calibration.physics.shape)
    panel.imshow(first.preview, "gray", extent=extent)
    for verdict, colour in zip(EdgeVerdict, _VERDICT_COLOURS, strict=False):
        ends = first.edges[first.verdicts == verdict, :, ::-1]  # Matplotlib takes (x, y).
        if len(ends):
            name = f"{len(ends)} {verdict}"
            panel.add_collection(LineCollection(list(ends), colors=colour, lw=1, label=name))
    legend_below(panel)
    label_panel(panel, "Edges of the first picture" if len(calibration.pictures) > 1 else "Edges")
    panel.set(xlim=extent[:2], ylim=extent[2:])


def _draw_residuals(canvas: Figure, panel: Axes, calibration: ChartCalibration) -> None:
    """Draw the edges of all pictures, coloured by their residuals."""
    shape = calibration.physics.shape
    shade_extrapolated(panel, calibration.uncovered, shape)
    ends = np.concatenate([picture.edges for picture in calibration.pictures])
    residuals = np.concatenate([picture.residuals for picture in calibration.pictures])
    lines = LineCollection(list(ends[..., ::-1]), array=100 * residuals, lw=2)
    canvas.colorbar(panel.add_collection(lines), shrink=0.7)
    label_panel(panel, "Residual, % of the contrast. Red: far from any edge")
    extent = frame_extent(shape)
    panel.set(xlim=extent[:2], ylim=extent[2:])


def _draw_mtf(panel: Axes, mtf_by_height: dict[float, np.ndarray], channel: int) -> None:
    for k, (height, mtf) in enumerate(mtf_by_height.items()):
        radial, tangential = mtf[channel]
        panel.plot(_FREQUENCIES, radial, f"C{k}-", label=f"{height:.0%}")
        panel.plot(_FREQUENCIES, tangential, f"C{k}--")
    panel.set(xlim=(0, 0.5), ylim=(0, 1), xlabel="cycles a pixel")
    panel.set_title("MTF of radial lines, and dashed of tangential ones", fontsize=11)
    panel.legend(title="field height", frameon=False)
    panel.grid(alpha=0.3)


def _mtf_by_height(calibration: ChartCalibration) -> dict[float, np.ndarray]:
    """Map each field height to its radial and tangential MTF, as ``(C, 2, frequencies)``.

    Each is the mean over the four directions to the corners. Points that are far from any edge
    are left out, unless all points are.
    """
    directions = corner_to_corner((2, 2), (2, 2)) - 0.5
    # These are (row, col) as fractions of the frame, for each height and each direction.
    fractions = 0.5 + np.multiply.outer(_FIELD_HEIGHTS, directions)
    cells = (fractions * calibration.uncovered.shape).astype(int)
    is_extrapolated = calibration.uncovered[cells[..., 0], cells[..., 1]]
    is_usable = ~is_extrapolated | is_extrapolated.all()
    positions = fractions * (np.array(calibration.physics.shape) - 1)
    return {
        height: calibration.mtf(points[usable], _FREQUENCIES).mean(0)
        for height, points, usable in zip(_FIELD_HEIGHTS, positions, is_usable, strict=True)
        if usable.any()
    }


def _mtf50(mtf: np.ndarray) -> np.ndarray:
    """Return the frequency at which each curve first falls to a half, or else the highest one."""
    increasing = -np.minimum.accumulate(mtf, -1)  # numpy.interp needs that.
    return np.apply_along_axis(lambda curve: np.interp(-0.5, curve, _FREQUENCIES), -1, increasing)
