"""Figures of an operator's PSFs across the field."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pnp_sv.physics import BlurOperator, ShiftVaryingNeuralOperator
from pnp_sv.physics.checks import format_shape
from pnp_sv.physics.nodes import corner_to_corner
from pnp_sv.reports.figures import PANEL_ASPECT_RANGE, label_panel, montage, panel_grid

_MAX_SHOWN_TERMS = 16


def draw_psfs(panel: Axes, psfs: np.ndarray, title: str) -> None:
    """Draw a ``(rows, cols, h, w)`` grid of PSFs, each on a square-root scale up to its peak."""
    panel.imshow(np.sqrt(montage(psfs).clip(0)), cmap="magma", vmin=0, vmax=1)
    label_panel(panel, title)


def draw_field(
    panel: Axes, physics: BlurOperator, title: str, count: int = 7, channel: int = 0
) -> None:
    """Draw ``count`` × ``count`` of a 2-D operator's PSFs, from corner to corner."""
    psfs = physics.psf_grid((count, count))[:, :, channel]
    draw_psfs(panel, psfs.detach().cpu().numpy(), title)


def field_figure(physics: BlurOperator, count: int = 7) -> Figure:
    """Show each channel's PSFs at ``count`` places each way, and a neural operator's terms."""
    if len(physics.shape) == 3:
        return _volume_field_figure(physics, count)
    extra_panels = 2 if isinstance(physics, ShiftVaryingNeuralOperator) else 0
    figure, (panels,) = panel_grid(1, physics.channels + extra_panels, 6)
    sizes = "{}×{} frame, {}×{} PSFs".format(*physics.shape, *physics.psf_shape)
    for channel in range(physics.channels):
        title = sizes if physics.channels == 1 else f"Channel {channel}: {sizes}"
        draw_field(panels[channel], physics, title, count, channel)
    if isinstance(physics, ShiftVaryingNeuralOperator):
        before, after = physics.weight_maps()
        terms = {"Leading kernels": physics.kernels, "Their maps, before × after": before * after}
        for panel, (title, tensor) in zip(panels[-2:], terms.items(), strict=True):
            _draw_terms(panel, tensor[0, :_MAX_SHOWN_TERMS, 0].detach().cpu().numpy(), title)
    return figure


def _draw_terms(panel: Axes, terms: np.ndarray, title: str) -> None:
    """Draw ``(n, h, w)`` signed images in a square grid."""
    side = math.ceil(math.sqrt(len(terms)))
    padded = np.pad(terms, [(0, side**2 - len(terms)), (0, 0), (0, 0)])
    panel.imshow(montage(padded.reshape(side, side, *terms.shape[1:])), "RdBu_r", vmin=-1, vmax=1)
    label_panel(panel, title)


def _volume_field_figure(physics: BlurOperator, count: int) -> Figure:
    """Show each channel's PSFs as maximum projections, from above (XY) and from the side (XZ).

    The XY views run across the field at half depth. The XZ views run through the depths, and along
    the middle row. If the PSF changes only with depth, both show the depths side by side.
    """
    # Along an axis on which the PSF does not change, one sample is enough.
    depths, rows, cols = (count if n < np.inf else 1 for n in physics.variation_length())
    if rows == cols == 1:
        top = _project_psfs(physics, (depths, 1, 1), axis=0, per_row=depths)
        side = _project_psfs(physics, (depths, 1, 1), axis=1, per_row=depths)
        where = ", first to last plane" if depths > 1 else ""
        titles = f"XY{where}", f"XZ{where}"
    else:
        top = _project_psfs(physics, (1, rows, cols), axis=0, per_row=cols)
        side = _project_psfs(physics, (depths, 1, cols), axis=1, per_row=cols)
        titles = "XY, across the field", "XZ, middle row"

    dz, dy, dx = physics.voxel_size or (1, 1, 1)
    pixel_aspects = dy / dx, dz / dx
    montage_aspects = _montage_aspect(top, dy / dx), _montage_aspect(side, dz / dx)
    panel_aspects = np.clip(montage_aspects, *PANEL_ASPECT_RANGE).tolist()
    panel_inches = min(10, 11 / sum(panel_aspects))
    size = max(panel_inches, 5) * physics.channels, panel_inches * sum(panel_aspects) + 1.2
    figure = Figure(size, layout="constrained")
    panels = figure.subplots(2, physics.channels, squeeze=False, height_ratios=panel_aspects)
    figure.suptitle(f"{format_shape(physics.shape)} volume, {format_shape(physics.psf_shape)} PSFs")
    for row, psfs, title, aspect in zip(panels, (top, side), titles, pixel_aspects, strict=True):
        for channel, panel in enumerate(row):
            prefix = f"Channel {channel}: " if physics.channels > 1 else ""
            draw_psfs(panel, psfs[:, :, channel], prefix + title)
            panel.set_aspect(aspect)
    return figure


def _project_psfs(
    physics: BlurOperator, grid: tuple[int, int, int], axis: int, per_row: int
) -> np.ndarray:
    """Return a grid of PSFs' maxima along a spatial ``axis``, as ``(rows, per_row, C, h, w)``."""
    projections = np.array(
        [
            physics.psfs_at(point[None])[0].amax(1 + axis).detach().cpu()
            for point in corner_to_corner(grid, physics.shape)
        ]
    )
    return projections.reshape(-1, per_row, *projections.shape[1:])


def _montage_aspect(psfs: np.ndarray, pixel_aspect: float) -> float:
    """Return the height over the width of a montage of ``(rows, cols, C, h, w)`` PSFs."""
    rows, cols, _, height, width = psfs.shape
    return pixel_aspect * rows * height / cols / width
