"""Pictures of operators and results. They use no global Matplotlib state."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pnp_sv.base.atomic import atomic
from pnp_sv.physics import BlurOperator, ShiftVaryingNeuralOperator
from pnp_sv.physics.checks import format_shape
from pnp_sv.physics.nodes import corner_to_corner

# A view is thinned to at most this many pixels each way.
_MOST_PIXELS = 2000


def mosaic(tiles: np.ndarray) -> np.ndarray:
    """``(rows, cols, h, w)`` tiles as one image, each with a peak of 1, with NaN lines between."""
    peak = abs(tiles).max((2, 3), keepdims=True)
    scaled = tiles / np.where(peak > 0, peak, 1)
    framed = np.pad(scaled, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    return np.concatenate(np.concatenate(framed, 1), 1)[:-1, :-1]


def draw_psfs(axes: Axes, psfs: np.ndarray, title: str) -> None:
    """A grid of PSFs, each on a square-root scale up to its own peak."""
    axes.imshow(np.sqrt(mosaic(psfs).clip(0)), cmap="magma", vmin=0, vmax=1)
    label(axes, title)


def draw_field(
    axes: Axes, physics: BlurOperator, title: str, count: int = 7, channel: int = 0
) -> None:
    draw_psfs(axes, physics.psf_grid((count, count))[:, :, channel].detach().cpu().numpy(), title)


def draw_image(
    axes: Axes, image: np.ndarray, title: str, limits: tuple[float, float] = (0, 1)
) -> None:
    """``image`` is ``(H, W)``, ``(1, H, W)`` or ``(3, H, W)``."""
    scaled = ((image - limits[0]) / (limits[1] - limits[0] or 1)).clip(0, 1)
    planes = np.moveaxis(scaled.reshape(-1, *scaled.shape[-2:]), 0, -1)
    axes.imshow(planes, "gray", vmin=0, vmax=1)
    label(axes, title)


def label(axes: Axes, title: str) -> None:
    axes.set_title(title, parse_math=False, fontsize=11)  # Titles may hold users' file names.
    axes.set(xticks=[], yticks=[])


def panels(rows: int, cols: int, size: float = 4) -> tuple[Figure, np.ndarray]:
    figure = Figure(figsize=(size * cols, (size + 0.25) * rows), layout="constrained")
    return figure, figure.subplots(rows, cols, squeeze=False)


def field_figure(physics: BlurOperator, count: int = 7) -> Figure:
    """The PSFs from corner to corner, for each channel; for a neural operator, its terms too."""
    if len(physics.shape) == 3:
        return _volume_field_figure(physics, count)
    neural = isinstance(physics, ShiftVaryingNeuralOperator)
    figure, axes = panels(1, physics.channels + 2 * neural, 6)
    size = "{}×{} frame, {}×{} PSFs".format(*physics.shape, *physics.psf_shape)
    for channel in range(physics.channels):
        title = size if physics.channels == 1 else f"Channel {channel}: {size}"
        draw_field(axes[0, channel], physics, title, count, channel)
    if isinstance(physics, ShiftVaryingNeuralOperator):
        before, after = physics.weight_maps()
        parts = {"Leading kernels": physics.kernels, "Their maps, before × after": before * after}
        for panel, (title, part) in zip(axes[0, -2:], parts.items(), strict=True):
            tiles = part[0, :16, 0].detach().cpu().numpy()
            side = int(np.ceil(len(tiles) ** 0.5))
            tiles = np.pad(tiles, [(0, side**2 - len(tiles)), (0, 0), (0, 0)])
            square = tiles.reshape(side, side, *tiles.shape[1:])
            panel.imshow(mosaic(square), "RdBu_r", vmin=-1, vmax=1)
            label(panel, title)
    return figure


def _volume_field_figure(physics: BlurOperator, count: int) -> Figure:
    """For each channel, the PSFs' maxima along Z, over their maxima along Y.

    The first run across the field at half depth, and the second down and across its middle row.
    A field that changes only with depth has its depths side by side in both.
    """
    depths, rows, cols = (count if n < np.inf else 1 for n in physics.variation_length())
    if rows == cols == 1:
        grids, layout = [(depths, 1, 1)] * 2, ["first to last plane" if depths > 1 else ""] * 2
    else:
        grids, layout = [(1, rows, cols), (depths, 1, cols)], ["across the field", "middle row"]
    dz, dy, dx = physics.voxel_size or (1, 1, 1)
    views = []
    for axis, grid in enumerate(grids):
        points = corner_to_corner(grid, physics.shape)
        tiles = np.array(
            [physics.psfs_at(p[None])[0].amax(1 + axis).detach().cpu() for p in points]
        )
        views.append(tiles.reshape(-1, depths if rows == cols == 1 else cols, *tiles.shape[1:]))
    aspects = dy / dx, dz / dx
    heights = np.clip(
        [
            a * v.shape[0] * v.shape[3] / v.shape[1] / v.shape[4]
            for a, v in zip(aspects, views, strict=True)
        ],
        0.05,
        4,
    )
    side = min(10, 11 / heights.sum())
    size = max(side, 5) * physics.channels, side * heights.sum() + 1.2
    figure = Figure(size, layout="constrained")
    axes = figure.subplots(2, physics.channels, squeeze=False, height_ratios=heights)
    figure.suptitle(f"{format_shape(physics.shape)} volume, {format_shape(physics.psf_shape)} PSFs")
    for row, view, name, place, aspect in zip(
        axes, views, ("XY", "XZ"), layout, aspects, strict=True
    ):
        for channel, panel in enumerate(row):
            title = f"Channel {channel}: " * (len(row) > 1) + f"{name}, {place}".rstrip(", ")
            draw_psfs(panel, view[:, :, channel], title)
            panel.set_aspect(aspect)
    return figure


def comparison_figure(images: Mapping[str, np.ndarray]) -> Figure:
    """``(C, H, W)`` images side by side on one intensity scale, over a magnified corner of each."""
    height, width = next(iter(images.values())).shape[-2:]
    step, side = max(height, width) // _MOST_PIXELS + 1, min(max(min(height, width) // 3, 1), 400)
    # Only what is shown is read, and that is without any alpha.
    colours = [slice(3 if len(image) >= 3 else 1) for image in images.values()]
    views = [
        (image[own, ::step, ::step], image[own, :side, :side])
        for image, own in zip(images.values(), colours, strict=True)
    ]
    low, high = np.nanquantile(views[-1][0].astype(float), [0.001, 0.999])
    figure, axes = panels(2, len(images), 5)
    for column, title, (whole, corner) in zip(axes.T, images, views, strict=True):
        draw_image(column[0], whole, title, (low, high))
        draw_image(column[1], corner, "Top left corner", (low, high))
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
    """``(D, H, W)`` volumes of one shape side by side, each as an XY view over an XZ view.

    Args:
        voxel_size: As (z, y, x). It gives the views their true proportions.
        at: The plane and the row that are shown. By default the first volume's busiest.
        project: Show the maximum along each axis instead.
        same_scale: All get the last one's intensity scale. Otherwise each has its own.
        gamma: Below 1 it brings out faint light.
    """
    first = next(iter(volumes.values()))
    (depth, height, width), (dz, dy, dx) = first.shape, voxel_size or (1, 1, 1)
    step = max(height, width) // _MOST_PIXELS + 1
    if project:
        titles = "XY, maximum", "XZ, maximum"
        views = [[np.nanmax(volume, axis) for axis in (0, 1)] for volume in volumes.values()]
    else:
        plane, row = at or _busiest(first)
        titles = f"XY, plane {plane}", f"XZ, row {row}"
        views = [[v[plane, ::step, ::step], v[:, row, ::step]] for v in volumes.values()]

    # Each view's height over its width. A sliver or a tower is stretched, so that it can be read.
    heights = np.clip([height * dy / (width * dx), depth * dz / (width * dx)], 0.05, 4)
    side = min(5, 9 / heights.sum())
    figure = Figure((max(side, 3) * len(views), side * heights.sum() + 0.8), layout="constrained")
    axes = figure.subplots(2, len(views), squeeze=False, height_ratios=heights)
    for column, name, own in zip(axes.T, volumes, views, strict=True):
        values = np.concatenate([view.ravel() for view in (views[-1] if same_scale else own)])
        low, high = np.nanquantile(values.astype(float), [0.001, 0.9999])
        for panel, view, title, tall in zip(column, own, titles, heights, strict=True):
            shown = ((view - low) / (high - low or 1)).clip(0, 1) ** gamma
            panel.imshow(shown, "gray", vmin=0, vmax=1, extent=(0, 1, tall, 0))
            label(panel, f"{name}: {title}")
    return figure


def _busiest(volume: Any) -> tuple[int, int]:
    """The plane, and the row through all planes, whose values vary most."""
    step = max(volume.shape[1:]) // 256 + 1
    overview = np.nan_to_num(volume[:, ::step, ::step].astype(np.float32))
    return int(overview.var((1, 2)).argmax()), step * int(overview.var((0, 2)).argmax())


def save_figure(figure: Figure, path: Path) -> None:
    with atomic(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower(), dpi=100)
