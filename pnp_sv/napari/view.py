"""The part of a layer that the user is looking at, or has drawn a shape around."""

from typing import Any

import numpy as np

from pnp_sv.io.lazy import Box
from pnp_sv.napari.layers import image_axis_indices, image_of

_PREVIEW_SIDE = 384  # A preview without a shape covers this many of the layer's pixels each way.


def preview_region(viewer: Any, layer: Any, shapes: Any = None) -> Box:
    """The box of `image_of` the layer that is to be previewed. It may reach beyond the image.

    It surrounds the last of the ``shapes``, or else the middle of the view. Along the layer's other
    axes it is where the sliders stand.
    """
    if shapes is None:
        points = _corners_in_view(viewer, layer)
    else:
        points = _shape_vertices(viewer, layer, shapes)
    sliders = layer.world_to_data(viewer.dims.point)[:-2]
    firsts = [*sliders, *points.min(0)]
    lasts = [*sliders, *points.max(0)]
    box = [slice(None)] * image_of(layer).data.ndim
    for axis, first, last in zip(image_axis_indices(layer), firsts, lasts, strict=True):
        box[axis] = slice(round(first), round(last) + 1)
    return tuple(box)


def _corners_in_view(viewer: Any, layer: Any) -> np.ndarray:
    """The (row, col) of two opposite corners of a square in the middle of the view."""
    dims = viewer.dims
    middle = np.array(dims.point)
    middle[list(dims.displayed)] = viewer.camera.center[-dims.ndisplay :]
    reach = [-_PREVIEW_SIDE / 2, _PREVIEW_SIDE / 2 - 1]
    return np.add.outer(reach, layer.world_to_data(middle)[-2:])


def _shape_vertices(viewer: Any, layer: Any, shapes: Any) -> np.ndarray:
    """The (row, col) in the ``layer`` of each vertex of the last of the ``shapes``."""
    if not shapes.data:
        raise ValueError(f"Draw a shape in {shapes.name} first.")
    sliders = viewer.dims.point
    vertices = []
    for vertex in shapes.data[-1]:
        world = shapes.data_to_world(vertex)
        # A shape may have fewer axes than the viewer. The sliders give the leading ones.
        world = [*sliders[: len(sliders) - len(world)], *world]
        vertices.append(layer.world_to_data(world)[-2:])
    return np.array(vertices)
