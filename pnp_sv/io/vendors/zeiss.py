"""ZEISS's CZI, through ``pylibCZIrw``. The tiles of a scene are joined as the stage placed them."""

import weakref
from collections import defaultdict
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, fromstring

import numpy as np
from pylibCZIrw import czi

from pnp_sv.io.image import Image, check_declared, choose_scene, known_axes
from pnp_sv.io.lazy import Box, LazyArray, shape_of
from pnp_sv.io.metadata import Metadata, each, magnitude, pair, positive, stamps
from pnp_sv.io.microscopy import immersion_index, mode_of, z_direction

_TYPES = {"Gray8": "u1", "Gray16": "u2", "Gray32Float": "f4"}
_TYPES |= {"Bgr24": "u1", "Bgr48": "u2", "Bgr96Float": "f4"}
_IMAGE = "Metadata/Information/Image"
_CHANNELS = f"{_IMAGE}/Dimensions/Channels/Channel"
# How a channel's ChannelType begins, and its mode. That takes precedence over AcquisitionMode.
_CHANNEL_TYPES = {"airyscan": "Airyscan", "simwidefield": "wide-field", "sim": "SIM"}
_CHANNEL_TYPES |= {"palwidefield": "wide-field", "palhr": "PALM", "heightmap": "height map"}


def read(path: Path, array: str | None, large: bool = False) -> Image:
    file = czi.CziReader(str(path))

    def part(box: Box) -> np.ndarray:
        down, across = box[len(loops) : len(loops) + 2]
        roi = area.x + across.start, area.y + down.start, *shape_of((across, down))
        result = np.empty(shape_of(box), dtype)
        wanted = [indices[axis][span] for axis, span in zip(loops, box, strict=False)]
        for at in np.ndindex(result.shape[: len(loops)]):
            plane = {axis: along[0] for axis, along in indices.items()}
            plane |= {axis: along[i] for axis, along, i in zip(loops, wanted, at, strict=True)}
            values = file.read(roi=roi, plane=plane, scene=scene)
            result[at] = values[..., ::-1][..., box[-1]] if colour else values[..., 0]
        return result

    weakref.finalize(part, file.close)
    root = fromstring(file.raw_metadata or "<none/>")
    scenes = file.scenes_bounding_rectangle_no_pyramid
    names = {e.get("Index"): e.get("Name") for e in root.iterfind(f"{_IMAGE}/Dimensions/S//Scene")}
    numbers = sorted(scenes) or [None]
    scene = numbers[choose_scene([names.get(str(number)) for number in numbers], array)]
    area = file.total_bounding_rectangle_no_pyramid if scene is None else scenes[scene]
    indices = _indices(file, scene)
    kinds = {file.get_channel_pixel_type(channel) for channel in indices.get("C", [0])}
    if len({kind.startswith("Bgr") for kind in kinds}) != 1:
        raise ValueError("it mixes colour and gray channels; export them apart")
    colour, dtype = min(kinds).startswith("Bgr"), np.result_type(*(_TYPES[k] for k in kinds))

    # Other loops, such as phases and views, come before time, depth and channel.
    order = sorted(indices, key=lambda axis: ("TZC".find(axis), axis))
    loops = [axis for axis in order if len(indices[axis]) > 1]
    shape = (*(len(indices[axis]) for axis in loops), area.h, area.w) + (3,) * colour
    axes = known_axes(loops) + "YX" + "S" * colour
    check_declared(shape, dtype, axes, large=large)
    image = Image(LazyArray(shape, dtype, part), axes)
    fields = _geometry(root, image, indices) | _optics(root, indices.get("C", range(1)))
    if dtype.kind == "u" and (bits := positive(root.findtext(f"{_IMAGE}/ComponentBitCount"))):
        fields["white"] = 2**bits - 1
    return Image(image.data, axes, Metadata(**fields, native={"ome": {"Name": path.stem}}))


def _indices(file: czi.CziReader, scene: int | None) -> dict[str, range]:
    """The indices of a scene's planes along each loop, which need not begin at 0.

    The reader's own bounding box always begins at 0, and is that of all scenes together.
    """
    found: dict[str, set[int]] = defaultdict(set)

    def add(number: int, subblock: Any) -> bool:
        place = subblock.coordinate.to_dict()
        if place.pop("S", scene) == scene:
            for axis, index in place.items():
                found[axis].add(index)
        return True

    file.enumerate_subblocks(add)
    return {axis: range(min(along), max(along) + 1) for axis, along in found.items()}


def _picked(listed: Any, indices: range) -> Any:
    """A list of the metadata has an entry for each plane that is there, or for each index."""
    return listed if len(listed) == len(indices) else listed[indices.start : indices.stop]


def _geometry(root: Element, image: Image, indices: dict[str, range]) -> dict[str, Any]:
    down, across, deep = (
        magnitude(root.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value"), 1e6)
        for axis in "YXZ"
    )
    times, depths = (_offsets(root, axis, indices.get(axis, range(1))) for axis in "TZ")
    towards = root.findtext(f"{_IMAGE}/Dimensions/Z/ZAxisDirection") == "FromSpecimenToObjective"
    start = float(root.findtext(f"{_IMAGE}/Dimensions/Z/StartPosition") or 0)

    def for_each_plane(values: np.ndarray, axis: str) -> np.ndarray:
        along = values.reshape([-1 if letter == axis else 1 for letter in image.axes])
        return np.broadcast_to(along, image.plane_counts)

    return {
        "pixel_size": pair(down, across),
        "z_step": deep if "Z" in image.axes else None,
        "z_direction": z_direction(-depths if towards else depths),
        "time_step": positive(np.ptp(times) / max(image.size("T") - 1, 1)),
        "stamps": stamps(time=for_each_plane(times, "T"), z=for_each_plane(start + depths, "Z")),
    }


def _offsets(root: Element, axis: str, indices: range) -> np.ndarray:
    """Each plane's place along an axis, which the file lists or gives as an interval."""
    where = f"{_IMAGE}/Dimensions/{axis}/Positions"
    listed = _picked((root.findtext(f"{where}/List/Offsets") or "").split(), indices)
    if len(listed) == len(indices):
        return np.array(listed, float)
    step = float(root.findtext(f"{where}/Interval/Increment") or 0)
    return np.arange(len(indices)) * (step or np.nan)


def _optics(root: Element, indices: range) -> dict[str, Any]:
    channels = _picked(root.findall(_CHANNELS), indices)
    used = root.find(f"{_IMAGE}/ObjectiveSettings/ObjectiveRef")
    objectives = root.findall("Metadata/Information/Instrument/Objectives/Objective")
    lens = next(
        (o for o in objectives if used is None or o.get("Id") == used.get("Id")), Element("")
    )
    immersion = (
        positive(root.findtext(f"{_IMAGE}/ObjectiveSettings/RefractiveIndex"))
        or positive(lens.findtext("ImmersionRefractiveIndex"))
        or immersion_index(
            root.findtext(f"{_IMAGE}/ObjectiveSettings/Medium"), lens.findtext("Immersion")
        )
    )

    def numbers(tag: str, unit: float = 1) -> Any:
        return each(positive(channel.findtext(tag), unit) for channel in channels)

    return {
        "channel_names": each(channel.get("Name", "") for channel in channels),
        "colours": each((channel.findtext("Color") or "")[-6:] or None for channel in channels),
        "modes": each(map(_mode, channels)),
        "excitations": numbers("ExcitationWavelength", 1e-3),
        "emissions": numbers("EmissionWavelength", 1e-3),
        "pinholes": numbers("PinholeSize"),
        "airy_units": numbers("PinholeSizeAiry"),
        "na": positive(lens.findtext("LensNA")),
        "immersion": immersion,
        "magnification": positive(lens.findtext("NominalMagnification")),
    }


def _mode(channel: Element) -> str | None:
    kind = (channel.findtext("ChannelType") or "").lower()
    words = map(channel.findtext, ("AcquisitionMode", "ContrastMethod", "IlluminationType"))
    modes = (mode for beginning, mode in _CHANNEL_TYPES.items() if kind.startswith(beginning))
    return next(modes, None) or mode_of(*words)
