"""Figures that show images or volumes side by side, such as an input and its result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pnp_sv.reports.figures import PANEL_ASPECT_RANGE, draw_image, label_panel, panel_grid, rescale

# These sides, in pixels, are choices. Only every nth pixel of a larger image is read and shown.
_MAX_VIEW_SIDE = 2000
_MAX_CORNER_SIDE = 400
_SEARCH_SIDE = 256


def comparison_figure(images: Mapping[str, np.ndarray]) -> Figure:
    """Show ``(C, H, W)`` images on the last one's intensity scale, each over a magnified corner."""
    height, width = next(iter(images.values())).shape[-2:]
    step = max(height, width) // _MAX_VIEW_SIDE + 1
    corner_side = min(max(min(height, width) // 3, 1), _MAX_CORNER_SIDE)
    overviews, corners = [], []
    for image in images.values():
        # An image may be lazy, so one index selects all that is shown. It leaves out any alpha.
        colours = slice(3 if len(image) >= 3 else 1)
        overviews.append(image[colours, ::step, ::step])
        corners.append(image[colours, :corner_side, :corner_side])
    black, white = np.nanquantile(overviews[-1].astype(float), [0.001, 0.999])
    figure, panels = panel_grid(2, len(images), 5)
    for column, title, overview, corner in zip(panels.T, images, overviews, corners, strict=True):
        draw_image(column[0], overview, title, (black, white))
        draw_image(column[1], corner, "Top left corner", (black, white))
    return figure


def views_figure(
    volumes: Mapping[str, Any],
    voxel_size: Sequence[float] | None = None,
    *,
    at: tuple[int, int] | None = None,
    project: bool = False,
    same_scale: bool = True,
    gamma: float = 1.0,
) -> Figure:
    """Show ``(D, H, W)`` volumes of one shape side by side, each as an XY view over an XZ view.

    Args:
        voxel_size: The size of a voxel as (z, y, x), which gives the views their true proportions.
        at: The plane and the row that are shown. By default they are those with the highest
            variance in the first volume.
        project: Show maximum projections instead.
        same_scale: Use the last volume's intensity scale for all, and not one for each.
        gamma: The exponent of the display. Below 1, it brings out faint light.
    """
    first = next(iter(volumes.values()))
    depth, height, width = first.shape
    if project:
        titles = "XY, maximum", "XZ, maximum"
        view_pairs = [(np.nanmax(volume, 0), np.nanmax(volume, 1)) for volume in volumes.values()]
    else:
        plane, row = at or _highest_variance_sections(first)
        titles = f"XY, plane {plane}", f"XZ, row {row}"
        step = max(height, width) // _MAX_VIEW_SIDE + 1
        view_pairs = [
            (volume[plane, ::step, ::step], volume[:, row, ::step]) for volume in volumes.values()
        ]

    dz, dy, dx = voxel_size or (1, 1, 1)
    aspects = np.clip([height * dy / (width * dx), depth * dz / (width * dx)], *PANEL_ASPECT_RANGE)
    panel_inches = min(5, 9 / aspects.sum())
    size = max(panel_inches, 3) * len(volumes), panel_inches * aspects.sum() + 0.8
    figure = Figure(size, layout="constrained")
    panels = figure.subplots(2, len(volumes), squeeze=False, height_ratios=aspects)
    for column, name, views in zip(panels.T, volumes, view_pairs, strict=True):
        reference = view_pairs[-1] if same_scale else views
        values = np.concatenate([view.ravel() for view in reference])
        black, white = np.nanquantile(values.astype(float), [0.001, 0.9999])
        for panel, view, title, aspect in zip(column, views, titles, aspects, strict=True):
            brightness = rescale(view, black, white).clip(0, 1) ** gamma
            panel.imshow(brightness, "gray", vmin=0, vmax=1, extent=(0, 1, aspect, 0))
            label_panel(panel, f"{name}: {title}")
    return figure


def _highest_variance_sections(volume: Any) -> tuple[int, int]:
    """Return the plane and the row whose XY and XZ sections have the highest variance."""
    step = max(volume.shape[1:]) // _SEARCH_SIDE + 1
    overview = np.nan_to_num(volume[:, ::step, ::step].astype(np.float32))
    plane = int(overview.var((1, 2)).argmax())
    row = step * int(overview.var((0, 2)).argmax())
    return plane, row
