"""OME-Zarr 0.4 and 0.5, and bare Zarr arrays. Chunks are read and written as they are needed."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from pnp_sv.io.image import Image, check_declared, choose, guess_axes, known_axes, recorded
from pnp_sv.io.lazy import Box, LazyArray, pieces
from pnp_sv.io.metadata import Metadata, each, pair, positive
from pnp_sv.io.units import MICROMETRES, SECONDS

_CHUNK, _LARGEST_CHUNK_BYTES = 1024, 2**31
# The pyramid halves the planes until they are no larger than this.
_TOP_OF_PYRAMID = 256
_ORDER, _TYPES = "TCZYX", {"T": "time", "C": "channel"}
_OWN = "pnp_sv"
_VERSIONS = "0.1", "0.2", "0.3", "0.4", "0.5"


def is_store(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def read(path: Path, array: str | None, large: bool = False) -> Image:
    import zarr  # Here, since it takes long to import and most files are of other kinds.

    node: Any = zarr.open(path.absolute(), mode="r")
    level = array if array in _levels(node) else None
    if isinstance(node, zarr.Group) and not level and (array or "multiscales" not in _ome(node)):
        node = node[choose(sorted(name for name in node if name != "OME"), array)]
    record = node.attrs.get(_OWN, {})
    if isinstance(node, zarr.Array):
        axes, metadata = _named_axes(node) or guess_axes(node.shape), Metadata()
    elif "multiscales" in _ome(node):
        node, axes, metadata = _level(node, level)
    else:
        raise ValueError("it holds a group of images; name the folder of one of them")

    check_declared(node.shape, node.dtype, axes, large=large)
    if "pickle" in str(node.metadata.to_dict() | {"attributes": None}).lower():
        raise ValueError("its chunks are pickled, and could run code; save it with another codec")
    if math.prod(node.chunks) * node.dtype.itemsize > _LARGEST_CHUNK_BYTES:
        raise ValueError(f"it declares chunks of {node.chunks}; the limit is 2 GiB each")
    return recorded(LazyArray(node.shape, node.dtype, node.__getitem__), axes, metadata, record)


def _ome(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _levels(node: Any) -> list[str]:
    """The names of the levels of an image's pyramid, from the finest."""
    return [level["path"] for s in _ome(node).get("multiscales", [])[:1] for level in s["datasets"]]


def _named_axes(array: Any) -> str | None:
    """Those of a bare array, if it names its dimensions as Zarr 3 or xarray does."""
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    letters = known_axes([str(name).upper() for name in names or ()])
    return letters if {"Y", "X"} <= set(letters) else None


def _level(group: Any, name: str | None) -> tuple[Any, str, Metadata]:
    """One level of the pyramid, by default the finest."""
    ome = _ome(group)
    scales = ome["multiscales"][0]
    version = str(ome.get("version", scales.get("version", _VERSIONS[0])))
    level = scales["datasets"][_levels(group).index(name) if name else 0]
    data = group[level["path"]]
    # The first two versions name no axes, and always have five.
    listed = scales.get("axes", _ORDER.lower())
    if version not in _VERSIONS or len(listed) != data.ndim:
        cause = "does not name its axes" if version in _VERSIONS else f"is of version {version}"
        raise ValueError(
            f"its OME-Zarr description {cause}, and we read {_VERSIONS[0]} to {_VERSIONS[-1]}; "
            f"name its folder {level['path']} instead, and give --axes and --voxel-size"
        )
    described = [{"name": axis} if isinstance(axis, str) else axis for axis in listed]
    axes = _letters(described)

    scale, shift = np.ones(data.ndim), np.zeros(data.ndim)
    for owner in level, scales:
        for step in owner.get("coordinateTransformations", []):
            factor = step.get("scale", 1)
            scale, shift = scale * factor, shift * factor + step.get("translation", 0)
    geometry = {
        letter: (axis.get("unit", ""), float(step), float(start))
        for letter, axis, step, start in zip(axes, described, scale, shift, strict=True)
    }
    steps = {a: positive(step, _units(a).get(unit)) for a, (unit, step, _) in geometry.items()}
    channels = (ome.get("omero") or {}).get("channels", [])
    colours = tuple(_colour(channel.get("color")) for channel in channels)
    native = {"geometry": geometry, "omero": ome.get("omero"), "new": "ome" in group.attrs}
    metadata = Metadata(
        pixel_size=pair(steps.get("Y"), steps.get("X")),
        z_step=steps.get("Z"),
        time_step=steps.get("T"),
        channel_names=each(str(channel.get("label") or "") for channel in channels),
        colours=None if set(colours) <= {"FFFFFF", None} else colours,
        inverted=bool(channels) and all(channel.get("inverted") for channel in channels),
        native={"zarr": native},
    )
    return data, axes, metadata


def _letters(axes: list[dict[str, str]]) -> str:
    """An axis is what its ``type`` says. Those of space are z, y and x, by name or by order."""
    names = [axis["name"].upper() for axis in axes]
    by_name = _TYPES | dict.fromkeys("ZYX", "space")
    kinds = [axis.get("type") or by_name.get(name) for axis, name in zip(axes, names, strict=True)]
    space = [name for name, kind in zip(names, kinds, strict=True) if kind == "space"]
    if not {"Y", "X"} <= set(space) <= set("ZYX"):
        space = list("ZYX".rjust(len(space), "Q")[-len(space) :])
    letters = {kind: letter for letter, kind in _TYPES.items()}
    return "".join(
        space.pop(0) if kind == "space" else letters.get(kind or "", "Q") for kind in kinds
    )


def _units(axis: str) -> dict[str, float]:
    return SECONDS if axis == "T" else MICROMETRES


def _colour(text: Any) -> str | None:
    match = re.fullmatch("#?([0-9A-F]{6})", str(text).upper())
    return match and match[1]


def stored_axes(image: Image) -> str:
    """OME-Zarr has only T, C, Z, Y and X, so colour samples and other stacks borrow free ones."""
    free = [axis for axis in "ZTC" if axis not in image.axes.replace("S", "C")]
    if image.axes.count("Q") > len(free) or {"S", "C"} <= set(image.axes):
        raise ValueError(f"OME-Zarr cannot hold the axes {image.axes}; write TIFF")
    free = sorted(free[: image.axes.count("Q")], key=_ORDER.index)
    return "".join(free.pop(0) if a == "Q" else a for a in image.axes.replace("S", "C"))


def write(path: Path, image: Image, name: str) -> None:
    """In the input's version, and otherwise in 0.4, which more viewers open."""
    import zarr

    image = image.including("Y")
    letters = stored_axes(image)
    image = image.transposed(sorted(range(len(letters)), key=lambda i: _ORDER.index(letters[i])))
    axes = sorted(letters, key=_ORDER.index)
    levels = 1 + max(math.ceil(math.log2(max(image.data.shape[-2:]) / _TOP_OF_PYRAMID)), 0)
    scales, ome = _multiscales(image, axes, levels), _omero(image)

    version: Any = 3 if image.metadata.native.get("zarr", {}).get("new") else 2
    options: dict[str, Any]
    if version == 3:  # That of Zarr itself, under OME-Zarr 0.5.
        ome = {"ome": ome | {"version": "0.5", "multiscales": [scales]}}
        options = {"dimension_names": [axis.lower() for axis in axes]}
    else:
        ome |= {"multiscales": [scales | {"version": "0.4"}]}
        options = {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
    own = image.record({"pixel_size", "channel_names"})
    group = zarr.create_group(path, zarr_format=version, attributes=ome | {_OWN: own})
    data = image.data
    for level in range(levels):
        chunks = (1,) * (data.ndim - 2) + tuple(min(n, _CHUNK) for n in data.shape[-2:])
        layout = {"shape": data.shape, "dtype": data.dtype, "chunks": chunks}
        stored = group.create_array(str(level), **layout, **options)
        for box in pieces(data.shape, chunks):
            values = np.asarray(data[box])
            # One chunk a call: after an error, Zarr would go on writing the others.
            for chunk in pieces(values.shape, chunks, values=1):
                at = (
                    slice(a.start + b.start, a.start + b.stop)
                    for a, b in zip(box, chunk, strict=True)
                )
                stored[*at] = values[chunk]
        data = _halved(stored)


def _halved(data: Any) -> LazyArray:
    """The means of 2×2 pixels. An odd last row or column counts twice."""

    def read(box: Box) -> np.ndarray:
        part = data[*box[:-2], *(slice(2 * span.start, 2 * span.stop) for span in box[-2:])]
        part = np.pad(
            part, [(0, 0)] * (part.ndim - 2) + [(0, n % 2) for n in part.shape[-2:]], "edge"
        )
        mean = sum(part[..., i::2, j::2] / 4 for i in (0, 1) for j in (0, 1))
        return np.round(mean) if part.dtype.kind in "iu" else np.asarray(mean)

    return LazyArray((*data.shape[:-2], *(-(-n // 2) for n in data.shape[-2:])), data.dtype, read)


def _multiscales(image: Image, axes: list[str], levels: int) -> dict[str, Any]:
    """Steps are in the units that the input had, so that its translations still hold."""
    meta = image.metadata
    old = meta.native.get("zarr", {}).get("geometry", {})
    down, across = meta.pixel_size or (None, None)
    known = {"T": meta.time_step, "Z": meta.z_step, "Y": down, "X": across}
    described, scale, shift = [], np.ones(len(axes)), np.zeros(len(axes))
    for i, axis in enumerate(axes):
        unit, scale[i], shift[i] = old.get(axis, ("", 1, 0))
        if known.get(axis):
            unit = unit if unit in _units(axis) else "second" if axis == "T" else "micrometer"
            scale[i] = positive(known[axis], 1 / _units(axis)[unit])
        elif unit in _units(axis):
            unit = ""
        kind = {"name": axis.lower(), "type": _TYPES.get(axis, "space")}
        described.append(kind | ({"unit": unit} if unit else {}))
    datasets = []
    for level in range(levels):
        step = scale * [2**level if axis in "YX" else 1 for axis in axes]
        centre = shift + (step - scale) / 2
        moves = [
            {"type": "scale", "scale": list(step)},
            {"type": "translation", "translation": list(centre)},
        ]
        datasets.append({"path": str(level), "coordinateTransformations": moves})
    return {"axes": described, "datasets": datasets, "type": "mean"}


def _omero(image: Image) -> dict[str, Any]:
    meta, count = image.metadata, image.size("C")
    omero = dict(meta.native.get("zarr", {}).get("omero") or {})
    if not (meta.channel_names or meta.colours):
        return {}
    window = {"min": 0, "max": image.white, "start": 0, "end": image.white}
    old: list[dict[str, Any]] = omero.get("channels", [])
    old = old if len(old) == count else [{}] * count
    omero["channels"] = [
        {
            "window": window,
            **kept,
            "label": name,
            "color": colour or "FFFFFF",
            "inverted": meta.inverted,
        }
        for kept, name, colour in zip(
            old,
            meta.channel_names or [""] * count,
            meta.colours or [None] * count,
            strict=True,
        )
    ]
    return {"omero": omero}
