"""OME-Zarr and bare Zarr arrays, whose chunks are read and written as they are needed.

An OME-Zarr image is a group with one array for each level of a resolution pyramid. The group's
attribute ``multiscales`` describes the axes and the levels, and ``omero`` the display of channels.
"""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr

from pnp_sv.io.axes import axes_from_names, guess_axes
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import Array, Box, LazyArray, chunk_boxes
from pnp_sv.io.limits import check_declared
from pnp_sv.io.metadata import Metadata
from pnp_sv.io.parsing import pair_or_none, per_channel, positive_or_none
from pnp_sv.io.records import image_with_record
from pnp_sv.io.selection import choose_array
from pnp_sv.io.units import MICROMETRES, SECONDS

_READABLE_VERSIONS = "0.1", "0.2", "0.3", "0.4", "0.5"
_AXIS_ORDER = "TCZYX"
_AXIS_TYPES = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}
_RECORD_ATTRIBUTE = "pnp_sv"
_MAX_CHUNK_BYTES = 2**31
# These sides, in pixels, are choices. The pyramid halves a plane until it fits the second.
_CHUNK_SIDE = 1024
_COARSEST_LEVEL_SIDE = 256


class _AxisGeometry(NamedTuple):
    """Index ``i`` along an axis lies at ``origin + i * step``, in the named ``unit``."""

    unit: str = ""
    step: float = 1
    origin: float = 0


def read(path: Path, array_name: str | None, large: bool = False) -> Image:
    """Read one level of an image, or a bare array. ``array_name`` names a level or a member."""
    node: Any = zarr.open(path.absolute(), mode="r")
    level_name = array_name if array_name in _level_names(node) else None
    if isinstance(node, zarr.Group) and not level_name and (array_name or not _is_image(node)):
        members = sorted(name for name in node if name != "OME")  # That one holds only metadata.
        node = node[choose_array(members, array_name)]
    record = node.attrs.get(_RECORD_ATTRIBUTE, {})
    array: Any
    if isinstance(node, zarr.Array):
        array = node
        axes = _bare_array_axes(array)
        metadata = Metadata()
    elif _is_image(node):
        array, axes, metadata = _read_level(node, level_name)
    else:
        raise ValueError("it holds a group of images; name the folder of one of them")

    check_declared(array.shape, array.dtype, axes, large=large)
    storage_settings = array.metadata.to_dict() | {"attributes": None}
    if "pickle" in str(storage_settings).lower():
        raise ValueError("its chunks are pickled, and could run code; save it with another codec")
    if math.prod(array.chunks) * array.dtype.itemsize > _MAX_CHUNK_BYTES:
        raise ValueError(f"it declares chunks of {array.chunks}; the limit is 2 GiB each")
    data = LazyArray(array.shape, array.dtype, array.__getitem__)
    return image_with_record(data, axes, metadata, record)


def _ome_attributes(node: Any) -> Any:
    """Return OME's attributes, which lie under the key ``ome`` from version 0.5 on."""
    return node.attrs.get("ome", node.attrs)


def _is_image(node: Any) -> bool:
    return "multiscales" in _ome_attributes(node)


def _level_names(node: Any) -> list[str]:
    """List the levels of an image's pyramid, from the finest. Other nodes have none."""
    multiscales = _ome_attributes(node).get("multiscales", [])
    return [level["path"] for level in multiscales[0]["datasets"]] if multiscales else []


def _bare_array_axes(array: Any) -> str:
    """Return the axes by the names that Zarr 3 or xarray gives them, or else guess them."""
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    axes = axes_from_names(str(name).upper() for name in names or ())
    return axes if {"Y", "X"} <= set(axes) else guess_axes(array.shape)


def _read_level(group: Any, level_name: str | None) -> tuple[Any, str, Metadata]:
    """Return the array, the axes and the metadata of one level, by default the finest."""
    ome = _ome_attributes(group)
    multiscale = ome["multiscales"][0]
    version = str(ome.get("version", multiscale.get("version", _READABLE_VERSIONS[0])))
    level = multiscale["datasets"][_level_names(group).index(level_name) if level_name else 0]
    array = group[level["path"]]
    # Versions 0.1 and 0.2 name no axes, and always have five. Version 0.3 gives only their names.
    listed_axes = multiscale.get("axes", _AXIS_ORDER.lower())
    is_readable = version in _READABLE_VERSIONS
    if not is_readable or len(listed_axes) != array.ndim:
        cause = "does not name its axes" if is_readable else f"is of version {version}"
        raise ValueError(
            f"its OME-Zarr description {cause}, and we read {_READABLE_VERSIONS[0]} to "
            f"{_READABLE_VERSIONS[-1]}; name its folder {level['path']} instead, and give --axes "
            "and --voxel-size"
        )
    axis_entries = [{"name": axis} if isinstance(axis, str) else axis for axis in listed_axes]
    axes = _axis_letters(axis_entries)

    # The level's transformations apply first, and then those that all levels share.
    steps = np.ones(array.ndim)
    origins = np.zeros(array.ndim)
    for source in level, multiscale:
        for transformation in source.get("coordinateTransformations", []):
            factor = transformation.get("scale", 1)
            steps = steps * factor
            origins = origins * factor + transformation.get("translation", 0)
    geometry = {
        axis: _AxisGeometry(entry.get("unit", ""), float(step), float(origin))
        for axis, entry, step, origin in zip(axes, axis_entries, steps, origins, strict=True)
    }
    physical_steps = {
        axis: positive_or_none(step, _units(axis).get(unit))
        for axis, (unit, step, _) in geometry.items()
    }

    native = {"geometry": geometry, "omero": ome.get("omero"), "zarr 3": "ome" in group.attrs}
    metadata = Metadata(
        pixel_size=pair_or_none(physical_steps.get("Y"), physical_steps.get("X")),
        z_step=physical_steps.get("Z"),
        time_step=physical_steps.get("T"),
        **_omero_fields(ome.get("omero") or {}),
        native={"zarr": native},
    )
    return array, axes, metadata


def _axis_letters(entries: list[dict[str, str]]) -> str:
    """Name each axis by its ``type``. Spatial axes are Z, Y and X, by name or else by order."""
    names = [entry["name"].upper() for entry in entries]
    types = [entry.get("type") or _AXIS_TYPES.get(entry["name"].upper()) for entry in entries]
    spatial = [name for name, kind in zip(names, types, strict=True) if kind == "space"]
    if not {"Y", "X"} <= set(spatial) <= set("ZYX"):
        count = len(spatial)
        spatial = list("ZYX".rjust(count, "Q")[-count:])
    other_letters = {"time": "T", "channel": "C"}
    return "".join(
        spatial.pop(0) if kind == "space" else other_letters.get(kind or "", "Q") for kind in types
    )


def _units(axis: str) -> dict[str, float]:
    return SECONDS if axis == "T" else MICROMETRES


def _omero_fields(omero: dict[str, Any]) -> dict[str, Any]:
    channels = omero.get("channels", [])
    colours = tuple(_parse_colour(channel.get("color")) for channel in channels)
    return {
        "channel_names": per_channel(str(channel.get("label") or "") for channel in channels),
        # The format requires a colour, so white throughout means that none was chosen.
        "colours": None if set(colours) <= {"FFFFFF", None} else colours,
        "inverted": bool(channels) and all(channel.get("inverted") for channel in channels),
    }


def _parse_colour(text: Any) -> str | None:
    match = re.fullmatch("#?([0-9A-F]{6})", str(text).upper())
    return match[1] if match else None


def stored_axes(image: Image) -> str:
    """Return the letter under which each axis of ``image`` is stored, or raise a ``ValueError``.

    OME-Zarr has only T, C, Z, Y and X. Colour samples become C, and each Q takes an unused letter.
    """
    axes = image.axes.replace("S", "C")
    unused = [axis for axis in "ZTC" if axis not in axes]
    if axes.count("Q") > len(unused) or {"S", "C"} <= set(image.axes):
        raise ValueError(f"OME-Zarr cannot hold the axes {image.axes}; write TIFF")
    borrowed = sorted(unused[: axes.count("Q")], key=_AXIS_ORDER.index)
    return "".join(borrowed.pop(0) if axis == "Q" else axis for axis in axes)


def write(path: Path, image: Image, final_name: str) -> None:
    """Write version 0.5 if the input had it, and otherwise 0.4, which more viewers open."""
    image = image.with_axis("Y")
    letters = stored_axes(image)
    axes = sorted(letters, key=_AXIS_ORDER.index)
    image = image.permute_axes([letters.index(axis) for axis in axes])
    halvings = math.ceil(math.log2(max(image.data.shape[-2:]) / _COARSEST_LEVEL_SIDE))
    levels = 1 + max(halvings, 0)
    multiscale = _multiscale_attribute(image.metadata, axes, levels)
    omero = _omero_attributes(image)

    # OME-Zarr 0.5 is stored in version 3 of Zarr itself, and 0.4 in version 2.
    zarr_format: Any = 3 if image.metadata.native.get("zarr", {}).get("zarr 3") else 2
    attributes: dict[str, Any]
    array_options: dict[str, Any]
    if zarr_format == 3:
        attributes = {"ome": {**omero, "version": "0.5", "multiscales": [multiscale]}}
        array_options = {"dimension_names": [axis.lower() for axis in axes]}
    else:
        attributes = {**omero, "multiscales": [multiscale | {"version": "0.4"}]}
        array_options = {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
    attributes[_RECORD_ATTRIBUTE] = image.record(without={"pixel_size", "channel_names"})
    group = zarr.create_group(path, zarr_format=zarr_format, attributes=attributes)

    data = image.data
    for level in range(levels):
        chunks = (1,) * (data.ndim - 2) + tuple(min(n, _CHUNK_SIDE) for n in data.shape[-2:])
        array = group.create_array(
            str(level), shape=data.shape, dtype=data.dtype, chunks=chunks, **array_options
        )
        _copy_chunks(data, array)
        data = _bin_2x2(array)


def _copy_chunks(data: Array, array: Any) -> None:
    """Copy ``data`` into a Zarr array.

    Each call to Zarr writes a single chunk. Given several, Zarr would go on writing the others
    after one had failed.
    """
    for box in chunk_boxes(data.shape, array.chunks):
        values = np.asarray(data[box])
        for chunk in chunk_boxes(values.shape, array.chunks, max_values=1):
            target = tuple(
                slice(outer.start + inner.start, outer.start + inner.stop)
                for outer, inner in zip(box, chunk, strict=True)
            )
            array[target] = values[chunk]


def _bin_2x2(array: Any) -> LazyArray:
    """Return the means of 2×2 pixels. An odd last row or column counts twice."""

    def read_box(box: Box) -> np.ndarray:
        rows, cols = (slice(2 * span.start, 2 * span.stop) for span in box[-2:])
        fine = array[*box[:-2], rows, cols]
        padding = [(0, 0)] * (fine.ndim - 2) + [(0, length % 2) for length in fine.shape[-2:]]
        fine = np.pad(fine, padding, "edge")
        mean = sum(fine[..., i::2, j::2] / 4 for i in (0, 1) for j in (0, 1))
        return np.round(mean) if fine.dtype.kind in "iu" else np.asarray(mean)

    height, width = (math.ceil(length / 2) for length in array.shape[-2:])
    return LazyArray((*array.shape[:-2], height, width), array.dtype, read_box)


def _multiscale_attribute(meta: Metadata, axes: list[str], levels: int) -> dict[str, Any]:
    geometry = [_axis_geometry(meta, axis) for axis in axes]
    axis_entries = []
    for axis, (unit, _, _) in zip(axes, geometry, strict=True):
        entry = {"name": axis.lower(), "type": _AXIS_TYPES[axis]}
        axis_entries.append(entry | {"unit": unit} if unit else entry)

    steps = np.array([entry.step for entry in geometry], float)
    origins = np.array([entry.origin for entry in geometry], float)
    datasets = []
    for level in range(levels):
        level_steps = steps * [2**level if axis in "YX" else 1 for axis in axes]
        # An origin is the centre of the first pixel, which moves as the pixels grow.
        level_origins = origins + (level_steps - steps) / 2
        transformations = [
            {"type": "scale", "scale": list(level_steps)},
            {"type": "translation", "translation": list(level_origins)},
        ]
        datasets.append({"path": str(level), "coordinateTransformations": transformations})
    return {"axes": axis_entries, "datasets": datasets, "type": "mean"}


def _axis_geometry(meta: Metadata, axis: str) -> _AxisGeometry:
    """Return an axis's geometry in the input's unit, so that the input's origin still holds."""
    old = meta.native.get("zarr", {}).get("geometry", {}).get(axis, _AxisGeometry())
    pixel_height, pixel_width = meta.pixel_size or (None, None)
    step = {"T": meta.time_step, "Z": meta.z_step, "Y": pixel_height, "X": pixel_width}.get(axis)
    units = _units(axis)
    if not step:
        # With a physical unit, the old step would claim a size that is no longer known.
        return old._replace(unit="") if old.unit in units else old
    default_unit = "second" if axis == "T" else "micrometer"
    unit = old.unit if old.unit in units else default_unit
    return old._replace(unit=unit, step=positive_or_none(step, 1 / units[unit]))


def _omero_attributes(image: Image) -> dict[str, Any]:
    """Return ``{"omero": ...}`` with the input's other settings, or nothing if it has no use."""
    meta = image.metadata
    if not (meta.channel_names or meta.colours):
        return {}
    count = image.size("C")
    omero = meta.native.get("zarr", {}).get("omero") or {}
    old_channels = omero.get("channels", [])
    if len(old_channels) != count:
        old_channels = [{}] * count
    names = meta.channel_names or [""] * count
    colours = meta.colours or [None] * count
    default_window = {"min": 0, "max": image.white, "start": 0, "end": image.white}
    channels = [
        {
            "window": default_window,
            **old,
            "label": name,
            "color": colour or "FFFFFF",
            "inverted": meta.inverted,
        }
        for old, name, colour in zip(old_channels, names, colours, strict=True)
    ]
    return {"omero": {**omero, "channels": channels}}
