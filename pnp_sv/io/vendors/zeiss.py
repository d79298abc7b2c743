"""ZEISS's CZI, through ``pylibCZIrw``. The tiles of a scene are joined as the stage placed them."""

import weakref
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, fromstring

import numpy as np
from pylibCZIrw import czi

from pnp_sv.io.image import Image, check_declared, choose_scene, known_axes
from pnp_sv.io.lazy import Box, LazyArray, shape_of
from pnp_sv.io.metadata import Metadata, each, pair, positive, stamps

_TYPES = {"Gray8": "u1", "Gray16": "u2", "Gray32Float": "f4"}
_TYPES |= {"Bgr24": "u1", "Bgr48": "u2", "Bgr96Float": "f4"}
_IMAGE = "Metadata/Information/Image"
_CHANNELS = f"{_IMAGE}/Dimensions/Channels/Channel"
# The acquisition modes that say whether a pinhole was used. OME has the same words for them.
_MODES = "WideField", "LaserScanningConfocalMicroscopy", "SpinningDiskConfocal"


def read(path: Path, array: str | None, large: bool = False) -> Image:
    file = czi.CziReader(str(path))

    def part(box: Box) -> np.ndarray:
        down, across = box[len(loops) : len(loops) + 2]
        roi = area.x + across.start, area.y + down.start, *shape_of((across, down))
        result = np.empty(shape_of(box), dtype)
        for at in np.ndindex(result.shape[: len(loops)]):
            plane = {axis: span.start + i for axis, span, i in zip(loops, box, at, strict=False)}
            values = file.read(roi=roi, plane=plane, scene=scene)
            result[at] = values[..., ::-1][..., box[-1]] if colour else values[..., 0]
        return result

    weakref.finalize(part, file.close)
    root, scenes = (
        fromstring(file.raw_metadata or "<none/>"),
        file.scenes_bounding_rectangle_no_pyramid,
    )
    names = {e.get("Index"): e.get("Name") for e in root.iterfind(f"{_IMAGE}/Dimensions/S//Scene")}
    numbers = sorted(scenes) or [None]
    scene = numbers[choose_scene([names.get(str(number)) for number in numbers], array)]
    area = file.total_bounding_rectangle_no_pyramid if scene is None else scenes[scene]
    kinds = set(file.pixel_types.values())
    if len({kind.startswith("Bgr") for kind in kinds}) != 1:
        raise ValueError("it mixes colour and gray channels; export them apart")
    colour, dtype = (
        kinds.copy().pop().startswith("Bgr"),
        np.result_type(*(_TYPES[k] for k in kinds)),
    )

    # Other loops, such as phases and views, come before time, depth and channel.
    counts = {axis: stop - start for axis, (start, stop) in file.total_bounding_box.items()}
    order = sorted(counts.keys() - set("YX"), key=lambda axis: ("TZC".find(axis), axis))
    loops = [axis for axis in order if counts[axis] > 1]
    shape = (*(counts[axis] for axis in loops), area.h, area.w) + (3,) * colour
    axes = known_axes(loops) + "YX" + "S" * colour
    check_declared(shape, dtype, axes, large=large)
    image = Image(LazyArray(shape, dtype, part), axes)
    modes = (channel.findtext("AcquisitionMode") for channel in root.iterfind(_CHANNELS))
    channels = [{"AcquisitionMode": mode} if mode in _MODES else {} for mode in modes]
    native = {"ome": {"Name": path.stem, "channels": channels}}
    metadata = Metadata(**_fields(root, image), native=native)
    return Image(image.data, axes, metadata)


def _fields(root: Element, image: Image) -> dict[str, Any]:
    channels = root.findall(_CHANNELS)
    used = root.find(f"{_IMAGE}/ObjectiveSettings/ObjectiveRef")
    objectives = root.findall("Metadata/Information/Instrument/Objectives/Objective")
    lens = next(
        (o for o in objectives if used is None or o.get("Id") == used.get("Id")), Element("")
    )
    medium = root.findtext(f"{_IMAGE}/ObjectiveSettings/RefractiveIndex")
    bits = positive(root.findtext(f"{_IMAGE}/ComponentBitCount"))
    down, across, deep = (
        positive(root.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value"), 1e6)
        for axis in "YXZ"
    )

    def numbers(tag: str, unit: float = 1) -> Any:
        return each(positive(channel.findtext(tag), unit) for channel in channels)

    times, depths = (_offsets(root, image, axis) for axis in "TZ")
    depths = depths + float(root.findtext(f"{_IMAGE}/Dimensions/Z/StartPosition") or 0)
    return {
        "pixel_size": pair(down, across),
        "z_step": deep if "Z" in image.axes else None,
        "time_step": positive(np.ptp(times) / max(image.size("T") - 1, 1)),
        "stamps": stamps(time=times, z=depths),
        "channel_names": each(channel.get("Name", "") for channel in channels),
        "colours": each((channel.findtext("Color") or "")[-6:] or None for channel in channels),
        "excitations": numbers("ExcitationWavelength", 1e-3),
        "emissions": numbers("EmissionWavelength", 1e-3),
        "pinholes": numbers("PinholeSize"),
        "airy_units": numbers("PinholeSizeAiry"),
        "na": positive(lens.findtext("LensNA")),
        "immersion": positive(medium) or positive(lens.findtext("ImmersionRefractiveIndex")),
        "magnification": positive(lens.findtext("NominalMagnification")),
        "white": 2**bits - 1 if bits and image.data.dtype.kind == "u" else None,
    }


def _offsets(root: Element, image: Image, axis: str) -> np.ndarray:
    """Each plane's place along an axis, which the file lists or gives as an interval."""
    where, count = f"{_IMAGE}/Dimensions/{axis}/Positions", image.size(axis)
    listed = np.array((root.findtext(f"{where}/List/Offsets") or "").split(), float)
    if len(listed) != count:
        listed = np.arange(count) * (
            positive(root.findtext(f"{where}/Interval/Increment")) or np.nan
        )
    along = listed.reshape([count if letter == axis else 1 for letter in image.axes])
    return np.broadcast_to(along, image.plane_counts)
