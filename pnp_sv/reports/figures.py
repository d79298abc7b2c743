"""The parts that all figures share. None of them uses Matplotlib's global state."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pnp_sv.base.atomic import atomic

#: A panel's height over its width is kept in this range, so that a thin one can still be read.
PANEL_ASPECT_RANGE = 0.05, 4


def panel_grid(rows: int, cols: int, inches: float = 4) -> tuple[Figure, np.ndarray]:
    """Return a figure, and its ``(rows, cols)`` square panels with room for their titles."""
    figure = Figure(figsize=(inches * cols, (inches + 0.25) * rows), layout="constrained")
    return figure, figure.subplots(rows, cols, squeeze=False)


def label_panel(panel: Axes, title: str) -> None:
    """Give the panel of an image its title, and remove its ticks."""
    panel.set_title(title, parse_math=False, fontsize=11)  # A title may hold a user's file name.
    panel.set(xticks=[], yticks=[])


def draw_image(
    panel: Axes, image: np.ndarray, title: str, limits: tuple[float, float] = (0, 1)
) -> None:
    """Draw an ``(H, W)`` or ``(1 or 3, H, W)`` image, with ``limits`` as black and white."""
    channels_first = rescale(image, *limits).clip(0, 1).reshape(-1, *image.shape[-2:])
    panel.imshow(np.moveaxis(channels_first, 0, -1), "gray", vmin=0, vmax=1)
    label_panel(panel, title)


def rescale(image: np.ndarray, black: float, white: float) -> np.ndarray:
    """Map ``black`` to 0 and ``white`` to 1, without clipping."""
    return (image - black) / (white - black or 1)


def montage(tiles: np.ndarray) -> np.ndarray:
    """Join ``(rows, cols, h, w)`` tiles into one image. Each gets a peak of 1, and a NaN border."""
    peaks = abs(tiles).max((2, 3), keepdims=True)
    normalised = tiles / np.where(peaks > 0, peaks, 1)
    bordered = np.pad(normalised, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    return np.concatenate(np.concatenate(bordered, 1), 1)[:-1, :-1]


def frame_extent(shape: tuple[int, ...]) -> tuple[float, float, float, float]:
    """Return the ``extent`` that makes ``imshow`` stretch a coarse map over a frame's pixels."""
    height, width = shape[-2:]
    return -0.5, width - 0.5, height - 0.5, -0.5


def legend_below(panel: Axes) -> None:
    panel.legend(ncols=3, fontsize=8, frameon=False, loc="upper center", bbox_to_anchor=(0.5, 0))


def shade_extrapolated(panel: Axes, is_extrapolated: np.ndarray, shape: tuple[int, ...]) -> None:
    """Tint in pale red the cells of a frame in which a calibration had no evidence."""
    panel.imshow(is_extrapolated, "Reds", vmin=0, vmax=4, extent=frame_extent(shape))


def save_figure(figure: Figure, path: Path) -> None:
    """Write a figure in the format that the extension names, complete or not at all."""
    with atomic(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=100)
