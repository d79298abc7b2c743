"""Converting images to napari's layers, and back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from pnp_sv.io import Image, read_image
from pnp_sv.io.formats import extension
from pnp_sv.io.lazy import LazyArray
from pnp_sv.io.selection import SeveralArraysError

#: A layer as napari takes it: the data, the settings and the type.
LayerData = tuple[Any, dict[str, Any], str]

_METADATA_KEY = "pnp_sv"
# An image is shown with its axes in this order. Each channel then becomes a layer.
_AXIS_ORDER = "CQTZYXS"
# A result takes these attributes from the layer that it was made from.
_PLACEMENT = "scale", "translate", "rotate", "shear", "affine", "units", "axis_labels"
_APPEARANCE = "colormap", "gamma", "contrast_limits"


class LayerOrigin(NamedTuple):
    """What a layer that we made remembers: it shows ``data``, one ``channel`` of an ``image``."""

    image: Image
    channel: int
    data: Any
    path: str | None


def reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    """napari's reader hook: the function that reads ``path``, or None if its format is unknown."""
    return _read_layers if isinstance(path, str) and extension(Path(path)) else None


def _read_layers(path: str) -> list[LayerData]:
    """A layer for each channel of each scene of a file."""
    file_name = Path(path).name
    try:
        return layers_of(read_image(path, large=True), file_name, path=path)
    except SeveralArraysError as error:
        scenes = error.names
    layers = []
    for scene in scenes:
        scene_path = f"{path}::{scene}"
        image = read_image(scene_path, large=True)
        layers += layers_of(image, f"{file_name} {scene}", path=scene_path)
    return layers


def layers_of(image: Image, name: str, path: str | None = None) -> list[LayerData]:
    """A layer for each channel, scaled in micrometres if the image states its sizes."""
    meta = image.metadata
    view = image.with_axis("C").with_axis_order(_AXIS_ORDER)
    axes = view.axes[1:].replace("S", "")
    spacing = dict(zip("YX", meta.pixel_size or (), strict=False))
    if spacing and meta.z_step:
        spacing["Z"] = meta.z_step
    channels = _displayable_array(view)
    if "S" in view.axes and view.size("S") < 3:
        channels = channels[..., 0]  # A gray image is shown without its alpha.

    layers: list[LayerData] = []
    for channel, data in enumerate(channels):
        label = (meta.channel_names and meta.channel_names[channel]) or f"channel {channel}"
        colour = meta.colours and meta.colours[channel]
        settings = {
            "name": f"{name} {label}" if view.size("C") > 1 else name,
            "rgb": view.colours == 3,
            "scale": [spacing.get(axis, 1.0) for axis in axes],
            "units": ["um" if axis in spacing else "pixel" for axis in axes],
            "axis_labels": list(axes),
            # The first channel hides what lies under it, so a result is not added to its input.
            "blending": "additive" if channel else "translucent_no_depth",
            "colormap": f"#{colour}" if colour else "gray",
            "metadata": {_METADATA_KEY: LayerOrigin(image, channel, data, path)},
        }
        layers.append((data, settings, "image"))
    return layers


def _displayable_array(image: Image) -> Any:
    """The image's values. Those that stay in a file become a Dask array, read plane by plane."""
    if isinstance(image.data, np.ndarray):
        return image.data
    chunks = [-1 if axis in "YXS" else 1 for axis in image.axes]
    empty = np.empty((0,) * len(chunks), image.data.dtype)
    return da.from_array(image.data, chunks, name=False, fancy=False, meta=empty)


def origin_of(layer: Any) -> LayerOrigin | None:
    """The origin of a layer that we made, unless its data have been replaced since."""
    origin = layer.metadata.get(_METADATA_KEY)
    return origin if origin is not None and origin.data is layer.data else None


def image_of(layer: Any) -> Image:
    """The whole image behind a layer that we made, or else the layer's values as an image."""
    if origin := origin_of(layer):
        return origin.image
    labels = [str(label).upper() for label in layer.axis_labels][:-2]
    stack_axes = "".join(label if label in ("T", "Z", "C") else "Q" for label in labels)
    axes = stack_axes + ("YXS" if layer.rgb else "YX")
    data = layer.data[0] if layer.multiscale else layer.data
    if isinstance(data, np.ndarray):
        return Image(data, axes)
    lazy = LazyArray(tuple(data.shape), np.dtype(data.dtype), lambda box: np.asarray(data[box]))
    return Image(lazy, axes)


def file_of(layer: Any) -> str:
    """The layer's file, or the name under which it would have to be saved."""
    origin = origin_of(layer)
    return str((origin and origin.path) or layer.source.path or f"./{layer.name}.tif")


def image_axis_indices(layer: Any) -> list[int]:
    """For each axis of the layer, its index among the axes of `image_of` the layer."""
    origin = origin_of(layer)
    if origin is None:
        return list(range(layer.ndim))
    image = origin.image
    return [index for index in image.permutation(_AXIS_ORDER) if image.axes[index] not in "CS"]


def field_texts_of(layer: Any) -> dict[str, str]:
    """The form's fields that a layer fills: its axes and scale, where its file would lack them."""
    image = image_of(layer)
    texts = {}
    if origin_of(layer) is None and image.stack_axes.strip("Q"):
        texts["axes"] = image.axes
    spacing = _spacing_in_micrometres(layer, image)
    height, width, z_step = spacing.get("Y"), spacing.get("X"), spacing.get(image.depth_axis)
    if not height or not width:
        return texts
    if z_step and not np.allclose([z_step, height, width], image.voxel_size or 0):
        texts["voxel_size"] = f"{z_step:g},{height:g},{width:g}"
    elif height == width and not np.allclose([height, width], image.metadata.pixel_size or 0):
        texts["pixel_size"] = f"{height:g}"
    return texts


def _spacing_in_micrometres(layer: Any, image: Image) -> dict[str, float]:
    """The layer's scale by axis letter. A scale without units is in µm, unless it is 1."""
    spacing = {}
    for index, scale, unit in zip(image_axis_indices(layer), layer.scale, layer.units, strict=True):
        if unit.is_compatible_with("um"):
            spacing[image.axes[index]] = abs(scale) * (1 * unit).to("um").magnitude
        elif scale != 1:
            spacing[image.axes[index]] = abs(scale)
    return spacing


def result_layers(
    result: Image, layer: Any, all_layers: Iterable[Any], suffix: str, corner: Sequence[int]
) -> list[LayerData]:
    """Layers that show a ``result`` in the place and the colours of the ``layer`` it came from.

    Each channel takes its name and colours from the layer of that channel among ``all_layers``,
    with the ``suffix`` added. The result begins at the index ``corner`` of the input. Any
    uncertainty comes first, in hidden layers.
    """
    inputs = _channel_layers(layer, all_layers)
    placement = {name: getattr(layer, name) for name in _PLACEMENT}
    placement["translate"] = _translation(layer, [corner[i] for i in image_axis_indices(layer)])

    def make(data: Any, suffix: str, inherited: Sequence[str], visible: bool) -> list[LayerData]:
        layers = _layers_like(replace(result, data=data, uncertainty=None), layer)
        for channel, (_, settings, _) in enumerate(layers):
            if channel in inputs:
                settings |= {name: getattr(inputs[channel], name) for name in ("name", *inherited)}
            settings |= placement | {"name": f"{settings['name']} {suffix}", "visible": visible}
        return layers

    hidden = []
    if result.uncertainty is not None:
        hidden = make(result.uncertainty, "uncertainty", (), visible=False)
    return hidden + make(result.data, suffix, _APPEARANCE, visible=True)


def _channel_layers(layer: Any, all_layers: Iterable[Any]) -> dict[int, Any]:
    """The layers that show the same image as ``layer``, by channel."""
    origin = origin_of(layer)
    siblings = {}
    for other in all_layers:
        other_origin = origin_of(other)
        if origin and other_origin and other_origin.image is origin.image:
            siblings[other_origin.channel] = other
    return siblings or {0: layer}


def _layers_like(image: Image, layer: Any) -> list[LayerData]:
    """Layers for an image that was made from ``layer``, split into channels only if that was."""
    origin = origin_of(layer)
    if origin is None:
        return [(_displayable_array(image), {"name": layer.name, "rgb": layer.rgb}, "image")]
    # The input's layers follow the axes that it was read with, even if the user has renamed them.
    if len(origin.image.axes) == len(image.axes):
        image = replace(image, axes=origin.image.axes)
    return layers_of(image, layer.name)


def _translation(layer: Any, corner: Sequence[int]) -> np.ndarray:
    """The ``translate`` that puts a new layer's first pixel on the pixel ``corner`` of this one."""
    world = layer.data_to_world(np.array(corner, float))
    return layer.affine.inverse(world)


def sources_layer(table: dict[str, list], layer: Any) -> LayerData:
    """A calibration's sources as points on the ``layer`` of their picture. Used ones are green."""
    columns = [name for name in ("picture", "plane", "row", "col") if name in table][-layer.ndim :]
    ndim = len(columns)
    settings = {
        "name": f"{layer.name} sources",
        "features": {name: list(column) for name, column in table.items()},
        "scale": layer.scale[-ndim:],
        "translate": layer.translate[-ndim:],
        "units": layer.units[-ndim:],
        "size": 11,
        "face_color": "transparent",
        "border_color": ["lime" if verdict == "used" else "red" for verdict in table["verdict"]],
    }
    return np.transpose([table[name] for name in columns]), settings, "points"
