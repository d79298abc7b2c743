"""OME-Zarr 0.4 and 0.5, and bare Zarr arrays. Only the full resolution is read and written."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from pnp_sv.io.image import Image, Metadata, check_declared, choose, guess_axes, pieces, scratch
from pnp_sv.io.units import MICROMETRES

_CHUNK, _LARGEST_CHUNK_BYTES = 1024, 2**31
_ORDER, _TYPES = "TCZYX", {"T": "time", "C": "channel"}
_OWN = "pnp_sv"


def is_store(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def read(path: Path, array: str | None, large: bool = False) -> Image:
    import zarr  # Here, since it takes long to import and most files are of other kinds.

    node: Any = zarr.open(path.absolute(), mode="r")
    if isinstance(node, zarr.Group) and (array or "multiscales" not in _ome(node)):
        node = node[choose(sorted(name for name in node if name != "OME"), array)]
    if isinstance(node, zarr.Array):
        axes, metadata = guess_axes(node.shape), Metadata()
    elif "multiscales" in _ome(node):
        node, axes, metadata = _full_resolution(node)
    else:
        raise ValueError("it holds a group of images; name the folder of one of them")

    check_declared(node.shape, node.dtype, axes, large=large)
    if "pickle" in str(node.metadata.to_dict() | {"attributes": None}).lower():
        raise ValueError("its chunks are pickled, and could run code; save it with another codec")
    if math.prod(node.chunks) * node.dtype.itemsize > _LARGEST_CHUNK_BYTES:
        raise ValueError(f"it declares chunks of {node.chunks}; the limit is 2 GiB each")
    data = scratch(node.shape, node.dtype)
    for box in pieces(node.shape, node.chunks):
        data[box] = node[box]
    return Image(data, axes, metadata)


def _ome(group: Any) -> Any:
    return group.attrs.get("ome", group.attrs)


def _full_resolution(group: Any) -> tuple[Any, str, Metadata]:
    ome, own = _ome(group), group.attrs.get(_OWN, {})
    scales = ome["multiscales"][0]
    data = group[scales["datasets"][0]["path"]]
    listed = scales.get("axes", _ORDER.lower()[-data.ndim :])
    described = [{"name": axis} if isinstance(axis, str) else axis for axis in listed]
    names = [axis["name"].upper() for axis in described]
    axes = "".join(name if name in set(_ORDER) else "Q" for name in names)

    scale, shift = np.ones(data.ndim), np.zeros(data.ndim)
    for owner in scales["datasets"][0], scales:
        for step in owner.get("coordinateTransformations", []):
            factor = step.get("scale", 1)
            scale, shift = scale * factor, shift * factor + step.get("translation", 0)
    geometry = {
        letter: (axis.get("unit", ""), float(step), float(start))
        for letter, axis, step, start in zip(axes, described, scale, shift, strict=True)
    }
    down, across = (geometry[a][1] * MICROMETRES.get(geometry[a][0], 0) for a in "YX")
    labels = [channel.get("label") for channel in ome.get("omero", {}).get("channels", [])]
    native = {"geometry": geometry, "omero": ome.get("omero"), "new": "ome" in group.attrs}
    metadata = Metadata(
        pixel_size=(down, across) if down and across else None,
        channel_names=tuple(map(str, labels)) if labels and all(labels) else None,
        white=own.get("white"),
        srgb=own.get("srgb", False),
        history=tuple(own.get("history", ())),
        native={"zarr": native},
    )
    return data, own.get("axes", axes), metadata


def stored_axes(image: Image) -> str:
    """OME-Zarr has only T, C, Z, Y and X, so colour samples and other stacks borrow free ones."""
    free = [axis for axis in "ZTC" if axis not in image.axes.replace("S", "C")]
    if image.axes.count("Q") > len(free) or {"S", "C"} <= set(image.axes):
        raise ValueError(f"OME-Zarr cannot hold the axes {image.axes}; write TIFF")
    return "".join(free.pop(0) if a == "Q" else a for a in image.axes.replace("S", "C"))


def write(path: Path, image: Image, name: str) -> None:
    """In the input's version, and otherwise in 0.4, which more viewers open."""
    import zarr

    meta, letters = image.metadata, stored_axes(image)
    native = meta.native.get("zarr", {})
    order = sorted(range(len(letters)), key=lambda i: _ORDER.index(letters[i]))
    data, axes = image.data.transpose(order), [letters[i] for i in order]
    geometry = dict.fromkeys(axes, ("", 1.0, 0.0))
    if meta.pixel_size and meta.unit == "µm":
        geometry |= {a: ("micrometer", s, 0.0) for a, s in zip("YX", meta.pixel_size, strict=True)}
    geometry |= native.get("geometry", {})
    units, scale, shift = zip(*(geometry[a] for a in axes), strict=True)
    described = [
        {"name": a.lower(), "type": _TYPES.get(a, "space")} | ({"unit": unit} if unit else {})
        for a, unit in zip(axes, units, strict=True)
    ]
    steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": shift}]
    scales = {"axes": described, "datasets": [{"path": "0", "coordinateTransformations": steps}]}
    window = {"min": 0, "max": image.white, "start": 0, "end": image.white}
    channels = [{"label": n, "color": "FFFFFF", "window": window} for n in meta.channel_names or ()]
    omero = native.get("omero") or (channels and {"channels": channels})
    ome = {"omero": omero} if omero else {}
    own: dict[str, Any] = {"history": meta.history, "white": meta.white, "srgb": meta.srgb}
    own["axes"] = "".join(image.axes[i] for i in order)

    version: Any = 3 if native.get("new") else 2  # Of Zarr itself, under OME-Zarr 0.5 and 0.4.
    options: dict[str, Any]
    if version == 3:
        ome = {"ome": ome | {"version": "0.5", "multiscales": [scales]}}
        options = {"dimension_names": [axis.lower() for axis in axes]}
    else:
        ome |= {"multiscales": [scales | {"version": "0.4"}]}
        options = {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
    group = zarr.create_group(path, zarr_format=version, attributes=ome | {_OWN: own})
    chunks = (1,) * (data.ndim - 2) + tuple(min(n, _CHUNK) for n in data.shape[-2:])
    stored = group.create_array("0", shape=data.shape, dtype=data.dtype, chunks=chunks, **options)
    for box in pieces(data.shape, chunks):
        stored[box] = data[box]
