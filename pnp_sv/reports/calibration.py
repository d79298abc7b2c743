"""A summary and a figure that say how far to trust a calibration from beads or stars."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pnp_sv.calibration.points.channel import ChannelFit
from pnp_sv.calibration.points.fit import BeadCalibration
from pnp_sv.calibration.points.sources import SourceVerdict
from pnp_sv.calibration.stamps import resize_box
from pnp_sv.evaluation.metrics import spot_shapes
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.physics.checks import format_shape
from pnp_sv.reports.figures import (
    frame_extent,
    label_panel,
    legend_below,
    montage,
    panel_grid,
    shade_extrapolated,
)
from pnp_sv.reports.psfs import draw_field, draw_psfs
from pnp_sv.reports.wording import (
    axial_and_lateral_fwhm,
    describe_aberrations,
    describe_model_error,
    describe_psf_sizes,
    length_unit,
)

# A source is marked in one of these colours, which follow the order of `SourceVerdict`.
_VERDICT_COLOURS = (
    "lime",
    "red",
    "orange",
    "magenta",
    "slateblue",
    "deepskyblue",
    "yellow",
    "brown",
    "silver",
)
_VARIATION_PHRASES = {"depth": "with depth", "field": "across the field"}
# The maps of width and ellipticity sample the field on this grid.
_MAP_SHAPE = 17, 17
_EXAMPLES_SHAPE = 2, 6


def summary(calibration: BeadCalibration) -> list[str]:
    """Return lines on each channel's sources, PSFs and residual, and on the operator's error."""
    physics = calibration.physics
    lines = []
    for index, channel in enumerate(calibration.channels):
        prefix = f"channel {index} " if physics.channels > 1 else ""
        lines += [prefix + line for line in _channel_summary(physics, channel, index)]
    return [*lines, describe_model_error(physics)]


def _channel_summary(physics: ShiftVaryingBlur, channel: ChannelFit, index: int) -> Iterator[str]:
    report = channel.summary
    counts = report["sources"]
    yield "sources: " + ", ".join(
        f"{counts[name]} {name}" for name in SourceVerdict if name in counts
    )
    yield f"PSFs: {describe_psf_sizes(physics, index)}"
    if report.get("varies"):
        variations = " and ".join(_VARIATION_PHRASES[name] for name in report["varies"])
        yield f"the PSF changes {variations}: {format_shape(channel.nodes)} nodes"
    elif "varies" in report:
        yield "one PSF fits all the beads"
    if report.get("shift") is not None:
        yield f"shift: up to {report['shift']:.2f} pixels from the channels' common centre"
    elif "shift" in report:
        yield "shift: not measured, since no other channel shows the same sources"
    if report["model"] == "seidel":
        yield describe_aberrations(report)
        yield "optical centre: row {:.1f}, col {:.1f}".format(*report["centre"])
        yield f"residual: {report['residual']:.1%} of a source, noise included"
    else:
        yield f"model: {report['rank']} eigen-PSFs; {report['uncovered']:.0%} extrapolated"
        yield f"held-out residual: {report['residual']:.1%} of a source, noise included"


def figure(calibration: BeadCalibration) -> Figure:
    """Show each channel's sources, fitted PSFs, examples, widths and residuals, in two rows."""
    physics = calibration.physics
    is_volume = len(physics.shape) == 3
    canvas, panels = panel_grid(2 * physics.channels, 4 if is_volume else 3, 5)
    for index, channel in enumerate(calibration.channels):
        sources_panel, *psf_panels, residual_panel = panels[2 * index : 2 * index + 2].flat

        top_view = channel.picture.max(0) if is_volume else channel.picture
        _draw_sources(sources_panel, channel, top_view, vertical_axis=-2)
        legend_below(sources_panel)
        title = f"Sources, channel {index}" if physics.channels > 1 else "Sources"
        label_panel(sources_panel, title)

        if is_volume:
            _draw_volume_psfs(psf_panels[:4], physics, channel, index)
            _draw_axial_widths(canvas, psf_panels[4:], physics, channel)
        else:
            _draw_plane_psfs(canvas, psf_panels, physics, channel, index)

        shade_extrapolated(residual_panel, channel.uncovered, physics.shape)
        rows, cols = channel.stamps.places.T[-2:]
        dots = residual_panel.scatter(cols, rows, s=25, c=100 * channel.residuals)
        canvas.colorbar(dots, shrink=0.7)
        label_panel(residual_panel, "Residual, %. Red: far from any source")
    return canvas


def _draw_sources(panel: Axes, channel: ChannelFit, image: np.ndarray, vertical_axis: int) -> None:
    """Circle the sources on a 2-D ``image``, whose rows run along ``vertical_axis`` of the data."""
    panel.imshow(np.sqrt(image.clip(0, np.quantile(image, 0.999))), "gray")
    marker_area = min(70, 1.5e4 / len(channel.sources))  # Circles shrink in a crowded field.
    for order, (verdict, colour) in enumerate(zip(SourceVerdict, _VERDICT_COLOURS, strict=True)):
        positions = np.array([one.place for one in channel.sources if one.verdict == verdict])
        if len(positions):
            panel.scatter(
                positions[:, -1],
                positions[:, vertical_axis],
                s=marker_area,
                c="none",
                edgecolors=colour,
                linewidths=0.7,
                label=f"{len(positions)} {verdict}",
                zorder=20 - order,
            )
    extent = frame_extent(image.shape)
    panel.set(xlim=extent[:2], ylim=extent[2:])


def _draw_plane_psfs(
    canvas: Figure, panels: list[Axes], physics: ShiftVaryingBlur, channel: ChannelFit, index: int
) -> None:
    field_panel, examples_panel, *map_panels = panels
    draw_field(field_panel, physics, "Fitted PSFs", channel=index)
    draw_psfs(examples_panel, _examples(channel), "Measured, and under each its model")
    psfs = physics.psf_grid(_MAP_SHAPE)[:, :, index].flatten(0, 1).numpy()
    titles = "FWHM, pixels", "Ellipticity"
    extent = frame_extent(physics.shape)
    for panel, values, title in zip(map_panels, spot_shapes(psfs), titles, strict=True):
        heat_map = panel.imshow(values.reshape(_MAP_SHAPE), extent=extent, interpolation="bilinear")
        canvas.colorbar(heat_map, shrink=0.7)
        label_panel(panel, title)


def _draw_volume_psfs(
    panels: list[Axes], physics: ShiftVaryingBlur, channel: ChannelFit, index: int
) -> None:
    """Draw side views of the sources and the PSFs. The PSFs get their true proportions."""
    sources_panel, sections_panel, examples_panel, field_panel = panels
    dz, _, dx = physics.voxel_size or (1, 1, 1)
    _draw_sources(sources_panel, channel, channel.picture.max(1), vertical_axis=0)
    sources_panel.set_aspect("auto")
    label_panel(sources_panel, "Sources, XZ, stretched")

    median_position = np.median(channel.stamps.places, 0, keepdims=True)
    psf = physics.psfs_at(median_position)[0, index].numpy()
    sections = np.stack([psf[:, psf.shape[1] // 2], psf[:, :, psf.shape[2] // 2]])
    decades = np.log10(montage(sections[None]).clip(1e-4))
    sections_panel.imshow(decades, "magma", vmin=-4, vmax=0, aspect=dz / dx)
    label_panel(sections_panel, "The PSF, XZ and YZ, over four decades")
    draw_psfs(examples_panel, _examples(channel).max(3), "Measured cores, XZ, each over its model")

    # Depth runs from top to bottom, and the field's diagonal from left to right.
    depths, diagonal = (np.linspace(0, 1, 3 if count > 1 else 1) for count in channel.nodes[:2])
    fractions = np.array([(z, along, along) for z in depths for along in diagonal])
    first_node, last_node = physics.positions.min(0), physics.positions.max(0)
    psfs = physics.psfs_at(first_node + (last_node - first_node) * fractions)[:, index].numpy()
    cores = resize_box(psfs, channel.stamps.images.shape[1:])
    side_views = cores.max(2).reshape(len(depths), len(diagonal), cores.shape[1], -1)
    draw_psfs(field_panel, side_views, "Fitted cores, XZ, by depth and along the diagonal")
    for panel in examples_panel, field_panel:
        panel.set_aspect(dz / dx)


def _draw_axial_widths(
    canvas: Figure, panels: list[Axes], physics: ShiftVaryingBlur, channel: ChannelFit
) -> None:
    """Plot the beads' FWHM along Z, against their depth and across the field."""
    depth_panel, field_panel = panels
    planes, rows, cols = channel.stamps.places.T
    measured_fwhm, _ = axial_and_lateral_fwhm(channel.stamps.images, physics)
    model_fwhm, _ = axial_and_lateral_fwhm(channel.modelled, physics)
    depth_panel.plot(planes, measured_fwhm, "o", label="measured")
    depth_panel.plot(planes, model_fwhm, "+", label="modelled")
    depth_panel.set(
        title=f"The beads' FWHM along Z, {length_unit(physics)}",
        xlabel="plane",
        ylim=(0, 1.2 * measured_fwhm.max()),
        xlim=(0, physics.shape[0] - 1),
    )
    depth_panel.legend(frameon=False)

    _, dy, dx = physics.voxel_size or (1, 1, 1)
    extent = frame_extent(physics.shape)
    canvas.colorbar(field_panel.scatter(cols, rows, s=40, c=measured_fwhm), shrink=0.7)
    field_panel.set(xlim=extent[:2], ylim=extent[2:], aspect=dy / dx)
    label_panel(field_panel, "The same, across the field")


def _examples(channel: ChannelFit) -> np.ndarray:
    """Return a grid of sources from the centre outward, with a row of models under each row."""
    offsets = channel.stamps.places - np.array(channel.picture.shape) / 2
    by_radius = np.linalg.norm(offsets[:, -2:], axis=1).argsort()
    evenly_spaced = np.linspace(0, len(by_radius) - 1, np.prod(_EXAMPLES_SHAPE)).astype(int)
    rows = []
    for sources in by_radius[evenly_spaced].reshape(_EXAMPLES_SHAPE):
        rows += [channel.stamps.images[sources], channel.modelled[sources]]
    return np.stack(rows)
