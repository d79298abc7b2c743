"""From images to napari's layers, and back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from pnp_sv.io import Image, read_image
from pnp_sv.io.formats import extension
from pnp_sv.io.image import SeveralArraysError
from pnp_sv.io.lazy import LazyArray

#: A layer as napari takes it: the data, the settings and the kind.
LayerData = tuple[Any, dict[str, Any], str]

_KEY, _ORDER = "pnp_sv", "CQTZYXS"
_PLACE = "scale", "translate", "rotate", "shear", "affine", "units", "axis_labels"
_LOOK = "colormap", "gamma", "contrast_limits"


class Origin(NamedTuple):
    """What a layer of ours remembers: it shows ``data``, which is one channel of ``image``."""

    image: Image
    channel: int
    data: Any
    path: str | None


def reader(path: str | list[str]) -> Callable[[str], list[LayerData]] | None:
    def read(path: str) -> list[LayerData]:
        try:
            return layers_of(read_image(path, large=True), Path(path).name, path=path)
        except SeveralArraysError as error:
            scenes = {f"{path}::{name}": f"{Path(path).name} {name}" for name in error.names}
        return [
            layer
            for scene, name in scenes.items()
            for layer in layers_of(read_image(scene, large=True), name, path=scene)
        ]

    return read if isinstance(path, str) and extension(Path(path)) else None


def layers_of(image: Image, name: str, path: str | None = None) -> list[LayerData]:
    """A layer for each channel, in micrometres if the image states its sizes."""
    view, meta = image.including("C").arranged(_ORDER), image.metadata
    axes, count = view.axes[1:].replace("S", ""), view.size("C")
    sizes = dict(zip("YX", meta.pixel_size or (), strict=False))
    sizes |= {"Z": meta.z_step} if sizes and meta.z_step else {}
    values = _for_napari(view)
    if view.size("S") < 3 and "S" in view.axes:
        values = values[..., 0]
    layers: list[LayerData] = []
    for channel, data in enumerate(values):
        label = (meta.channel_names and meta.channel_names[channel]) or f"channel {channel}"
        colour = meta.colours and meta.colours[channel]
        settings = {
            "name": f"{name} {label}" if count > 1 else name,
            "rgb": view.colours == 3,
            "scale": [sizes.get(axis, 1.0) for axis in axes],
            "units": ["um" if axis in sizes else "pixel" for axis in axes],
            "axis_labels": list(axes),
            # The first channel hides what lies under it, so a result is not added to its input.
            "blending": "additive" if channel else "translucent_no_depth",
            "colormap": f"#{colour}" if colour else "gray",
            "metadata": {_KEY: Origin(image, channel, data, path)},
        }
        layers.append((data, settings, "image"))
    return layers


def _for_napari(image: Image) -> Any:
    """Values that are left in a file are read plane by plane."""
    if isinstance(image.data, np.ndarray):
        return image.data
    chunks = [-1 if axis in "YXS" else 1 for axis in image.axes]
    blank = np.empty((0,) * len(chunks), image.data.dtype)
    return da.from_array(image.data, chunks, name=False, fancy=False, meta=blank)


def origin_of(layer: Any) -> Origin | None:
    origin = layer.metadata.get(_KEY)
    return origin if origin is not None and origin.data is layer.data else None


def image_of(layer: Any) -> Image:
    """All channels of a layer that we made. Of any other, its own values."""
    if origin := origin_of(layer):
        return origin.image
    labels = [str(label).upper() for label in layer.axis_labels][:-2]
    axes = "".join(label if label in {*"TZC"} else "Q" for label in labels)
    data = layer.data[0] if layer.multiscale else layer.data
    if not isinstance(values := data, np.ndarray):
        values = LazyArray(
            tuple(data.shape), np.dtype(data.dtype), lambda box: np.asarray(data[box])
        )
    return Image(values, axes + "YX" + "S" * layer.rgb)


def file_of(layer: Any) -> str:
    """The layer's file, or the one that it would be saved as."""
    origin = origin_of(layer)
    return str((origin and origin.path) or layer.source.path or f"./{layer.name}.tif")


def shown_axes(layer: Any) -> list[int]:
    """For each axis of the layer, its place among those of `image_of`."""
    if (origin := origin_of(layer)) is None:
        return list(range(layer.ndim))
    return [i for i in origin.image.permutation(_ORDER) if origin.image.axes[i] not in "CS"]


def options_of(layer: Any) -> tuple[str, ...]:
    """The options by which a command would be told the layer's axes and its scale.

    A scale without units is in micrometres, unless the pixel's side is 1.
    """
    image, lengths = image_of(layer), [unit.is_compatible_with("um") for unit in layer.units]
    named = origin_of(layer) is None and image.stack_axes.strip("Q")
    options = (f"--axes={image.axes}",) if named else ()
    sides = {
        image.axes[axis]: abs(side) * ((1 * unit).to("um").m if length else 1)
        for axis, side, unit, length in zip(
            shown_axes(layer), layer.scale, layer.units, lengths, strict=True
        )
        if length or side != 1
    }
    pixel, step = [sides.get(axis, 0.0) for axis in "YX"], sides.get(image.depth_axis)
    if not all(pixel):
        return options
    if step and not np.allclose([step, *pixel], image.voxel_size or 0):
        return *options, "--voxel-size={:g},{:g},{:g}".format(step, *pixel)
    if pixel[0] == pixel[1] and not np.allclose(pixel, image.metadata.pixel_size or 0):
        return *options, f"--pixel-size={pixel[0]:g}"
    return options


def results(
    result: Image, layer: Any, others: Iterable[Any], ending: str, corner: Sequence[int]
) -> list[LayerData]:
    """``result`` in the place and the colours of the ``layer`` that it was made from.

    Its channels take their colours from among the ``others``. It begins at the index ``corner`` of
    the input. Any uncertainty comes first, in hidden layers.
    """
    origin, origins = origin_of(layer), [(origin_of(own), own) for own in others]
    models = {
        own.channel: model for own, model in origins if own and origin and own.image is origin.image
    } or {0: layer}
    place = {name: getattr(layer, name) for name in _PLACE}
    place["translate"] = _moved(layer, [corner[axis] for axis in shown_axes(layer)])

    def shown(data: Any, ending: str, looks: Sequence[str], **more: Any) -> Iterator[LayerData]:
        image = replace(result, data=data, uncertainty=None)
        if origin:
            made = layers_of(replace(image, axes=_axes_like(image, origin.image)), layer.name)
        else:
            made = [(_for_napari(image), {"name": layer.name, "rgb": layer.rgb}, "image")]
        for channel, (values, settings, kind) in enumerate(made):
            if (model := models.get(channel)) is not None:
                settings |= {name: getattr(model, name) for name in ("name", *looks)}
            yield values, settings | place | more | {"name": f"{settings['name']} {ending}"}, kind

    errors = result.uncertainty
    hidden = () if errors is None else shown(errors, "uncertainty", (), visible=False)
    return [*hidden, *shown(result.data, ending, _LOOK)]


def _axes_like(result: Image, given: Image) -> str:
    """The input's own, which its layers follow, whatever the user has named them since."""
    return given.axes if len(given.axes) == len(result.axes) else result.axes


def _moved(layer: Any, corner: Any) -> np.ndarray:
    """The ``translate`` that puts a first pixel where the layer has its ``corner``."""
    world = layer.data_to_world(np.zeros(layer.ndim) + corner)
    return layer.affine.inverse(world)


def sources(table: dict[str, list], layer: Any) -> LayerData:
    """A calibration's sources, on the ``layer`` of their picture. The used ones are green."""
    columns = [name for name in ("picture", "plane", "row", "col") if name in table]
    columns = columns[max(len(columns) - layer.ndim, 0) :]
    settings = {
        "name": f"{layer.name} sources",
        "features": {name: list(values) for name, values in table.items()},
        "scale": layer.scale[-len(columns) :],
        "translate": layer.translate[-len(columns) :],
        "units": layer.units[-len(columns) :],
        "size": 11,
        "face_color": "transparent",
        "border_color": ["lime" if verdict == "used" else "red" for verdict in table["verdict"]],
    }
    return np.transpose([table[name] for name in columns]), settings, "points"
