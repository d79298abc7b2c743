"""The part of a layer that the user is looking at, or has drawn around."""

from typing import Any

import numpy as np

from pnp_sv.io.lazy import Box
from pnp_sv.napari.layers import image_of, shown_axes

_SIDE = 384  # Of the middle of the view, in the layer's pixels.


def region(viewer: Any, layer: Any, shapes: Any = None) -> Box:
    """A box in the layer's image, where the sliders stand. It may reach beyond the image."""
    dims = viewer.dims
    if shapes is None:
        middle = np.array(dims.point)
        middle[list(dims.displayed)] = viewer.camera.center[-dims.ndisplay :]
        corners = np.add.outer([-_SIDE / 2, _SIDE / 2 - 1], layer.world_to_data(middle)[-2:])
    elif shapes.data:
        outline = map(shapes.data_to_world, shapes.data[-1])
        corners = np.array([layer.world_to_data(_within(dims.point, p))[-2:] for p in outline])
    else:
        raise ValueError(f"Draw a shape in {shapes.name} first.")
    place = layer.world_to_data(dims.point)[:-2]
    ends = zip([*place, *corners.min(0)], [*place, *corners.max(0)], strict=True)
    spans = dict(
        zip(shown_axes(layer), (slice(round(a), round(b) + 1) for a, b in ends), strict=True)
    )
    return tuple(spans.get(axis, slice(None)) for axis in range(image_of(layer).data.ndim))


def _within(point: Any, last: Any) -> list[float]:
    """``point`` with its ``last`` coordinates replaced."""
    return [*point[: len(point) - len(last)], *last]
