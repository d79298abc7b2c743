"""A picture and a few lines that say how far to trust a bead calibration."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pnp_sv.calibration.lens_fit import FITTED
from pnp_sv.calibration.points.channel import ChannelFit
from pnp_sv.calibration.points.fit import Calibration
from pnp_sv.calibration.points.sources import Verdict
from pnp_sv.calibration.stamps import fwhm, reboxed
from pnp_sv.evaluation.metrics import spot_shapes
from pnp_sv.physics import ShiftVaryingBlur
from pnp_sv.physics.checks import format_shape
from pnp_sv.reports.figures import draw_field, draw_psfs, label, mosaic, panels

# One for each Verdict.
_COLOURS = (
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
_CHANGES = {"depth": "with depth", "field": "across the field"}


def summary(calibration: Calibration) -> list[str]:
    lines, physics = [], calibration.physics
    for index, channel in enumerate(calibration.channels):
        found = channel.summary
        counts = [f"{found['sources'][v]} {v}" for v in Verdict if v in found["sources"]]
        own = ["sources: " + ", ".join(counts), f"PSFs: {psf_sizes(physics, index)}"]
        if "varies" in found:
            changes = " and ".join(_CHANGES[name] for name in found["varies"])
            nodes = f"{format_shape(channel.nodes)} nodes"
            own.append(
                f"the PSF changes {changes}: {nodes}" if changes else "one PSF fits all the beads"
            )
        if found.get("shift") is not None:
            own.append(f"shift: up to {found['shift']:.2f} pixels from the channels' common centre")
        elif "shift" in found:
            own.append("shift: not measured, since no other channel shows the same sources")
        if found["model"] == "seidel":
            own.append("waves: " + ", ".join(f"{name} {found[name]:.2f}" for name in FITTED))
            own.append("optical centre: row {:.1f}, col {:.1f}".format(*found["centre"]))
            own.append(f"residual: {found['residual']:.1%} of a source, noise included")
        else:
            own.append(f"model: {found['rank']} eigen-PSFs; {found['uncovered']:.0%} extrapolated")
            own.append(f"held-out residual: {found['residual']:.1%} of a source, noise included")
        lines += [f"channel {index} {line}" if physics.channels > 1 else line for line in own]
    return [*lines, f"operator error: {physics.error:.2%} of an image's range"]


def psf_sizes(physics: ShiftVaryingBlur, channel: int) -> str:
    kernels = physics.kernels[:, channel].numpy()
    if len(physics.shape) == 2:
        return f"{kernels.shape[1]} pixels across, FWHM {_span(spot_shapes(kernels)[0], 1)}"
    axial, lateral = _widths(kernels, physics)
    return (
        f"{format_shape(physics.psf_shape)} voxels, FWHM {_span(lateral, 2)} across and {_span(axial, 2)} "
        f"along Z, in {_unit(physics)}"
    )


def _span(values: np.ndarray, digits: int) -> str:
    return " to ".join(dict.fromkeys(f"{v:.{digits}f}" for v in (values.min(), values.max())))


def _widths(psfs: np.ndarray, physics: ShiftVaryingBlur) -> tuple[np.ndarray, np.ndarray]:
    """Each 3-D PSF's FWHM along Z, and the geometric mean of those across."""
    widths = np.array([fwhm(psf) for psf in psfs]) * (physics.voxel_size or 1)
    return widths[:, 0], np.sqrt(widths[:, 1:].prod(1))


def _unit(physics: ShiftVaryingBlur) -> str:
    return "µm" if physics.voxel_size else "voxels"


def figure(calibration: Calibration) -> Figure:
    """For each channel: the sources, the PSF field, examples, maps of width, and the residual."""
    physics = calibration.physics
    volume = len(physics.shape) == 3
    result, axes = panels(2 * physics.channels, 3 + volume, 5)
    for index, channel in enumerate(calibration.channels):
        sources, *others, coverage = axes[2 * index : 2 * index + 2].flat
        _draw_sources(sources, channel, channel.picture.max(0) if volume else channel.picture, -2)
        sources.legend(
            ncols=3, fontsize=8, frameon=False, loc="upper center", bbox_to_anchor=(0.5, 0)
        )
        label(sources, "Sources" + f", channel {index}" * (physics.channels > 1))
        (_draw_volume if volume else _draw_plane)(result, others, physics, channel, index)

        share = 100 * channel.residuals
        coverage.imshow(channel.uncovered, "Reds", vmin=0, vmax=4, extent=_extent(physics))
        result.colorbar(coverage.scatter(*channel.stamps.places.T[:-3:-1], 25, share), shrink=0.7)
        label(coverage, "Residual, %. Red: far from any source")
    return result


def _extent(physics: ShiftVaryingBlur) -> tuple[float, float, float, float]:
    return -0.5, physics.shape[-1] - 0.5, physics.shape[-2] - 0.5, -0.5


def _draw_sources(panel: Axes, channel: ChannelFit, picture: np.ndarray, down: int) -> None:
    """The sources on a ``picture`` whose rows run along their axis ``down``."""
    panel.imshow(np.sqrt(picture.clip(0, np.quantile(picture, 0.999))), "gray")
    size = min(70, 1.5e4 / len(channel.sources))
    for order, (verdict, colour) in enumerate(zip(Verdict, _COLOURS, strict=True)):
        if places := [s.place[[-1, down]] for s in channel.sources if s.verdict == verdict]:
            (x, y), name = np.transpose(places), f"{len(places)} {verdict}"
            panel.scatter(
                x, y, size, "none", edgecolors=colour, linewidths=0.7, label=name, zorder=20 - order
            )
    panel.set(xlim=(-0.5, picture.shape[1] - 0.5), ylim=(picture.shape[0] - 0.5, -0.5))


def _draw_plane(
    result: Figure, axes: list[Axes], physics: ShiftVaryingBlur, channel: ChannelFit, index: int
) -> None:
    field, examples, *maps = axes
    draw_field(field, physics, "Fitted PSFs", channel=index)
    draw_psfs(examples, _examples(channel), "Measured, and under each its model")
    shapes = spot_shapes(physics.psf_grid((17, 17))[:, :, index].flatten(0, 1).numpy())
    for panel, values, title in zip(maps, shapes, ("FWHM, pixels", "Ellipticity"), strict=True):
        shown = panel.imshow(
            values.reshape(17, 17), extent=_extent(physics), interpolation="bilinear"
        )
        result.colorbar(shown, shrink=0.7)
        label(panel, title)


def _draw_volume(
    result: Figure, axes: list[Axes], physics: ShiftVaryingBlur, channel: ChannelFit, index: int
) -> None:
    """Views from the side are drawn in their true proportions, where the voxel size is known."""
    side, whole, examples, field, in_depth, across = axes
    (dz, dy, dx), places = physics.voxel_size or (1, 1, 1), channel.stamps.places
    _draw_sources(side, channel, channel.picture.max(1), 0)
    side.set_aspect("auto")
    label(side, "Sources, XZ, stretched")

    psf = physics.psfs_at(np.median(places, 0, keepdims=True))[0, index].numpy()
    cuts = np.stack([psf[:, psf.shape[1] // 2], psf[:, :, psf.shape[2] // 2]])
    decades = np.log10(mosaic(cuts[None]).clip(1e-4))
    whole.imshow(decades, "magma", vmin=-4, vmax=0, aspect=dz / dx)
    label(whole, "The PSF, XZ and YZ, over four decades")
    draw_psfs(examples, _examples(channel).max(3), "Measured cores, XZ, each over its model")

    # The field's diagonal from left to right, and depth from top to bottom.
    depths, steps = (np.linspace(0, 1, 3 if count > 1 else 1) for count in channel.nodes[:2])
    ends = physics.positions.min(0), physics.positions.max(0)
    points = ends[0] + (ends[1] - ends[0]) * np.array([(z, s, s) for z in depths for s in steps])
    cores = reboxed(physics.psfs_at(points)[:, index].numpy(), channel.stamps.images.shape[1:])
    tiles = cores.max(2).reshape(len(depths), len(steps), cores.shape[1], -1)
    draw_psfs(field, tiles, "Fitted cores, XZ, by depth and along the diagonal")
    for panel in examples, field:
        panel.set_aspect(dz / dx)

    measured, modelled = (_widths(a, physics)[0] for a in (channel.stamps.images, channel.modelled))
    in_depth.plot(places[:, 0], measured, "o", label="measured")
    in_depth.plot(places[:, 0], modelled, "+", label="modelled")
    in_depth.set(
        title=f"The beads' FWHM along Z, {_unit(physics)}",
        xlabel="plane",
        ylim=(0, 1.2 * measured.max()),
        xlim=(0, physics.shape[0] - 1),
    )
    in_depth.legend(frameon=False)
    result.colorbar(across.scatter(places[:, 2], places[:, 1], 40, measured), shrink=0.7)
    across.set(xlim=_extent(physics)[:2], ylim=_extent(physics)[2:], aspect=dy / dx)
    label(across, "The same, across the field")


def _examples(channel: ChannelFit) -> np.ndarray:
    """Two rows of six sources, from the centre outward, each over its model."""
    radius = np.linalg.norm(
        (channel.stamps.places - np.array(channel.picture.shape) / 2)[:, -2:], axis=1
    )
    chosen = radius.argsort()[np.linspace(0, len(radius) - 1, 12).astype(int)].reshape(2, 6)
    both = channel.stamps.images, channel.modelled
    return np.stack([images[row] for row in chosen for images in both])
