"""ZEISS's CZI, through ``pylibCZIrw``. The tiles of a scene are joined as the stage placed them."""

import weakref
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, fromstring

import numpy as np
from pylibCZIrw import czi

from pnp_sv.io.axes import axes_from_names
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import Box, LazyArray, shape_of
from pnp_sv.io.limits import check_declared
from pnp_sv.io.metadata import Metadata, make_stamps
from pnp_sv.io.microscopy import immersion_index, mode_from_ome, z_direction
from pnp_sv.io.parsing import magnitude_or_none, pair_or_none, per_channel, positive_or_none
from pnp_sv.io.selection import choose_scene
from pnp_sv.io.units import MICROMETRES

_DTYPES = {
    **dict.fromkeys(["Gray8", "Bgr24"], "uint8"),
    **dict.fromkeys(["Gray16", "Bgr48"], "uint16"),
    **dict.fromkeys(["Gray32Float", "Bgr96Float"], "float32"),
}
_IMAGE = "Metadata/Information/Image"
_CHANNELS = f"{_IMAGE}/Dimensions/Channels/Channel"
# The beginning of a channel's ChannelType gives its mode, and wins over its AcquisitionMode. The
# first match counts.
_MODES_BY_CHANNEL_TYPE = {
    "airyscan": "Airyscan",
    "simwidefield": "wide-field",
    "sim": "SIM",
    "palwidefield": "wide-field",
    "palhr": "PALM",
    "heightmap": "height map",
}


def read(path: Path, array_name: str | None, large: bool = False) -> Image:
    file = czi.CziReader(str(path))

    def read_box(box: Box) -> np.ndarray:
        rows, cols = box[len(stack_axes) : len(stack_axes) + 2]
        roi = area.x + cols.start, area.y + rows.start, *shape_of((cols, rows))
        result = np.empty(shape_of(box), dtype)
        for index in np.ndindex(result.shape[: len(stack_axes)]):
            plane = {axis: indices[0] for axis, indices in plane_indices.items()}
            for axis, span, i in zip(stack_axes, box, index, strict=False):
                plane[axis] = plane_indices[axis][span.start + i]
            values = file.read(roi=roi, plane=plane, scene=scene)
            # Colour is stored blue first, and gray has a last axis of length 1.
            result[index] = values[..., ::-1][..., box[-1]] if is_colour else values[..., 0]
        return result

    weakref.finalize(read_box, file.close)  # The file stays open while anything can read it.
    root = fromstring(file.raw_metadata or "<none/>")
    scene, area = _choose_scene(file, root, array_name)
    plane_indices = _plane_indices(file, scene)
    dtype, is_colour = _pixel_type(file, plane_indices.get("C", range(1)))

    # Other axes, such as phases and views, come before time, depth and channel.
    axis_order = sorted(plane_indices, key=lambda axis: ("TZC".find(axis), axis))
    stack_axes = [axis for axis in axis_order if len(plane_indices[axis]) > 1]
    shape = (*(len(plane_indices[axis]) for axis in stack_axes), area.h, area.w)
    axes = axes_from_names(stack_axes) + "YX"
    if is_colour:
        shape = (*shape, 3)
        axes += "S"
    check_declared(shape, dtype, axes, large=large)
    image = Image(LazyArray(shape, dtype, read_box), axes)

    fields = _geometry_fields(root, image, plane_indices)
    fields |= _channel_fields(root, plane_indices.get("C", range(1)))
    fields |= _objective_fields(root)
    bits = positive_or_none(root.findtext(f"{_IMAGE}/ComponentBitCount"))
    if dtype.kind == "u" and bits:
        fields["white"] = 2**bits - 1
    return replace(image, metadata=Metadata(**fields, native={"ome": {"Name": path.stem}}))


def _choose_scene(file: czi.CziReader, root: Element, wanted: str | None) -> tuple[int | None, Any]:
    """Return a scene's number, which is None in a file without scenes, and its rectangle."""
    rectangles = file.scenes_bounding_rectangle_no_pyramid
    elements = root.iterfind(f"{_IMAGE}/Dimensions/S//Scene")
    names = {element.get("Index"): element.get("Name") for element in elements}
    numbers = sorted(rectangles) or [None]
    scene = numbers[choose_scene([names.get(str(number)) for number in numbers], wanted)]
    return scene, file.total_bounding_rectangle_no_pyramid if scene is None else rectangles[scene]


def _plane_indices(file: czi.CziReader, scene: int | None) -> dict[str, range]:
    """Return the indices that a scene's planes have along each axis, which need not begin at 0.

    The library's bounding box does not serve, since it always begins at 0 and spans all scenes.
    """
    seen: dict[str, set[int]] = defaultdict(set)

    def visit(number: int, subblock: Any) -> bool:
        coordinates = subblock.coordinate.to_dict()
        if coordinates.pop("S", scene) == scene:
            for axis, index in coordinates.items():
                seen[axis].add(index)
        return True  # The enumeration goes on.

    file.enumerate_subblocks(visit)
    return {axis: range(min(indices), max(indices) + 1) for axis, indices in seen.items()}


def _pixel_type(file: czi.CziReader, channels: range) -> tuple[np.dtype, bool]:
    """Return a dtype that holds all these channels, and whether they are RGB."""
    names = {file.get_channel_pixel_type(channel) for channel in channels}
    colour_names = {name for name in names if name.startswith("Bgr")}
    if colour_names and colour_names != names:
        raise ValueError("it mixes colour and gray channels; export them apart")
    return np.result_type(*(_DTYPES[name] for name in names)), bool(colour_names)


def _entries_for(entries: Any, indices: range) -> Any:
    """Return the entries of a list in the metadata that belong to these ``indices``.

    Such a list has either one entry for each plane that exists, or one for each index from 0.
    """
    return entries if len(entries) == len(indices) else entries[indices.start : indices.stop]


def _geometry_fields(
    root: Element, image: Image, plane_indices: dict[str, range]
) -> dict[str, Any]:
    def step(axis: str) -> float | None:
        metres = root.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value")
        return magnitude_or_none(metres, MICROMETRES["m"])

    def for_each_plane(values: np.ndarray, axis: str) -> np.ndarray:
        along_axis = values.reshape([-1 if letter == axis else 1 for letter in image.axes])
        return np.broadcast_to(along_axis, image.plane_counts)

    times = _offsets(root, "T", plane_indices.get("T", range(1)))
    depths = _offsets(root, "Z", plane_indices.get("Z", range(1)))
    first_depth = float(root.findtext(f"{_IMAGE}/Dimensions/Z/StartPosition") or 0)
    z_points_to_objective = (
        root.findtext(f"{_IMAGE}/Dimensions/Z/ZAxisDirection") == "FromSpecimenToObjective"
    )
    return {
        "pixel_size": pair_or_none(step("Y"), step("X")),
        "z_step": step("Z") if "Z" in image.axes else None,
        "z_direction": z_direction(-depths if z_points_to_objective else depths),
        "time_step": positive_or_none(np.ptp(times) / max(image.size("T") - 1, 1)),
        "stamps": make_stamps(
            time=for_each_plane(times, "T"), z=for_each_plane(first_depth + depths, "Z")
        ),
    }


def _offsets(root: Element, axis: str, indices: range) -> np.ndarray:
    """Return each plane's offset along an axis, from a list or an interval, or else NaN."""
    positions = f"{_IMAGE}/Dimensions/{axis}/Positions"
    listed = _entries_for((root.findtext(f"{positions}/List/Offsets") or "").split(), indices)
    if len(listed) == len(indices):
        return np.array(listed, float)
    step = float(root.findtext(f"{positions}/Interval/Increment") or 0)
    return np.arange(len(indices)) * (step or np.nan)


def _channel_fields(root: Element, indices: range) -> dict[str, Any]:
    channels = _entries_for(root.findall(_CHANNELS), indices)

    def numbers(tag: str, unit: float = 1) -> Any:
        return per_channel(positive_or_none(channel.findtext(tag), unit) for channel in channels)

    # A colour is written as #AARRGGBB.
    colours = ((channel.findtext("Color") or "")[-6:] or None for channel in channels)
    return {
        "channel_names": per_channel(channel.get("Name", "") for channel in channels),
        "colours": per_channel(colours),
        "modes": per_channel(map(_mode, channels)),
        "excitations": numbers("ExcitationWavelength", MICROMETRES["nm"]),
        "emissions": numbers("EmissionWavelength", MICROMETRES["nm"]),
        "pinholes": numbers("PinholeSize"),
        "airy_units": numbers("PinholeSizeAiry"),
    }


def _objective_fields(root: Element) -> dict[str, Any]:
    """Describe the objective that the image refers to, or the first if it refers to none."""
    settings = f"{_IMAGE}/ObjectiveSettings"
    reference = root.find(f"{settings}/ObjectiveRef")
    objectives = root.findall("Metadata/Information/Instrument/Objectives/Objective")
    if reference is not None:
        objectives = [one for one in objectives if one.get("Id") == reference.get("Id")]
    objective = objectives[0] if objectives else Element("")
    immersion = (
        positive_or_none(root.findtext(f"{settings}/RefractiveIndex"))
        or positive_or_none(objective.findtext("ImmersionRefractiveIndex"))
        or immersion_index(root.findtext(f"{settings}/Medium"), objective.findtext("Immersion"))
    )
    return {
        "na": positive_or_none(objective.findtext("LensNA")),
        "immersion": immersion,
        "magnification": positive_or_none(objective.findtext("NominalMagnification")),
    }


def _mode(channel: Element) -> str | None:
    channel_type = (channel.findtext("ChannelType") or "").lower()
    for beginning, mode in _MODES_BY_CHANNEL_TYPE.items():
        if channel_type.startswith(beginning):
            return mode
    return mode_from_ome(
        channel.findtext("AcquisitionMode"),
        channel.findtext("ContrastMethod"),
        channel.findtext("IlluminationType"),
    )
