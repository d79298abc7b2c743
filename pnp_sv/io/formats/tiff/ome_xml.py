"""OME-XML, the description inside an OME-TIFF, in the schema of 2016-06."""

import math
import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

import numpy as np

from pnp_sv.io.axes import stamps_shape
from pnp_sv.io.image import Image
from pnp_sv.io.metadata import STAMP, make_stamps
from pnp_sv.io.microscopy import immersion_index, mode_from_ome, mode_to_ome, z_direction
from pnp_sv.io.parsing import magnitude_or_none, pair_or_none, per_channel, positive_or_none
from pnp_sv.io.units import MICROMETRES, SECONDS

#: OME stacks planes only along T, Z and C. Its Modulo annotation folds any Q axes into time.
AXIS_ORDER = "TQZCYXS"

_SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_ADDITIONS_SCHEMA = "http://www.openmicroscopy.org/Schemas/Additions/2011-09"
_MODULO_NAMESPACE = "openmicroscopy.org/omero/dimension/modulo"
_TYPE_NAMES = {"float32": "float", "float64": "double"}
# For each length that a channel has, this gives its attribute and the schema's default unit.
_CHANNEL_LENGTHS = {
    "excitations": ("ExcitationWavelength", "nm"),
    "emissions": ("EmissionWavelength", "nm"),
    "pinholes": ("PinholeSize", "µm"),
}
_STAMP_ATTRIBUTES = {"time": "DeltaT", "z": "PositionZ", "y": "PositionY", "x": "PositionX"}
_MODE_ATTRIBUTES = "AcquisitionMode", "ContrastMethod", "IlluminationType"
# `Metadata` has no field for these attributes of a channel, but they still hold for a result.
_NATIVE_ATTRIBUTES = ("Fluor", "NDFilter", *_MODE_ATTRIBUTES)


def companion_names(xml: str) -> list[str]:
    """List the names of the other files, if the planes are split over several."""
    root = fromstring(xml)
    names = (
        uuid.get("FileName")
        for uuid in root.iterfind(".//{*}TiffData/{*}UUID")
        if uuid.text != root.get("UUID")
    )
    return list(dict.fromkeys(filter(None, names)))


def read_fields(
    xml: str, folder: Path, index: int, axes: str, shape: tuple[int, ...]
) -> dict[str, Any]:
    """Return the fields of `Metadata` for one image, whose data have these ``axes`` and ``shape``.

    ``index`` counts only the images whose planes exist, in this file or elsewhere in ``folder``.
    """
    root = fromstring(xml)
    images = root.findall("{*}Image")
    images = [image for image in images if _has_planes(image, root, folder)] or images
    pixels = images[index].find("{*}Pixels") if index < len(images) else None
    if pixels is None:
        return {"native": {"ome": {}}}
    image = images[index]
    channels = pixels.findall("{*}Channel")
    stamps = _read_stamps(pixels, axes, shape)
    native = {
        "Name": image.get("Name"),
        "AcquisitionDate": image.findtext("{*}AcquisitionDate"),
        "channels": [{key: channel.get(key) for key in _NATIVE_ATTRIBUTES} for channel in channels],
    }
    return {
        "pixel_size": pair_or_none(
            _length(pixels, "PhysicalSizeY", "µm"), _length(pixels, "PhysicalSizeX", "µm")
        ),
        "z_step": _length(pixels, "PhysicalSizeZ", "µm"),
        "z_direction": _first_stack_direction(stamps, axes),
        "time_step": positive_or_none(_quantity(pixels, "TimeIncrement", "s", SECONDS)),
        "stamps": stamps,
        **_channel_fields(channels),
        **_objective_fields(root, image),
        "native": {"ome": native},
    }


def _has_planes(image: Element, root: Element, folder: Path) -> bool:
    for tiff_data in image.iterfind("{*}Pixels/{*}TiffData"):
        uuid = tiff_data.find("{*}UUID")
        if uuid is None or uuid.text == root.get("UUID"):  # The planes are in this file.
            return True
        if (folder / uuid.get("FileName", "")).is_file():
            return True
    return False


def _channel_fields(channels: list[Element]) -> dict[str, Any]:
    fields = {
        "channel_names": per_channel(channel.get("Name", "") for channel in channels),
        "colours": per_channel(_unpack_colour(channel.get("Color")) for channel in channels),
        "modes": per_channel(_channel_mode(channel.attrib) for channel in channels),
    }
    for name, (attribute, unit) in _CHANNEL_LENGTHS.items():
        fields[name] = per_channel(_length(channel, attribute, unit) for channel in channels)
    return fields


def _objective_fields(root: Element, image: Element) -> dict[str, Any]:
    """Describe the objective that ``image`` refers to, or the only one in the file."""
    settings_element = image.find("{*}ObjectiveSettings")
    settings = {} if settings_element is None else settings_element.attrib
    objectives = [element.attrib for element in root.findall(".//{*}Objective")]
    if len(objectives) != 1:
        objectives = [one for one in objectives if one.get("ID") == settings.get("ID")]
    objective = objectives[0] if objectives else {}
    index_by_name = immersion_index(settings.get("Medium"), objective.get("Immersion"))
    return {
        "na": positive_or_none(objective.get("LensNA")),
        "magnification": positive_or_none(objective.get("NominalMagnification")),
        "immersion": positive_or_none(settings.get("RefractiveIndex")) or index_by_name,
    }


def _read_stamps(pixels: Element, axes: str, shape: tuple[int, ...]) -> np.ndarray | None:
    # DimensionOrder lists X, Y and then the three stack axes, from the fastest to the slowest.
    stack_axes = pixels.get("DimensionOrder", "XYCZT")[2:][::-1]
    sizes = {axis: int(pixels.get(f"Size{axis}", 1)) for axis in stack_axes}
    sizes["C"] = len(pixels.findall("{*}Channel")) or sizes["C"]  # SizeC counts RGB as three.
    counts = stamps_shape(axes, shape)
    planes = pixels.findall("{*}Plane")
    if not planes or math.prod(sizes.values()) != math.prod(counts):
        return None
    stamps = np.full(list(sizes.values()), np.nan, STAMP)
    for plane in planes:
        index = tuple(int(plane.get(f"The{axis}", 0)) for axis in stack_axes)
        if all(np.less(index, stamps.shape)):
            time = _quantity(plane, "DeltaT", "s", SECONDS)
            # A position without a unit is in the schema's "reference frame", in practice µm.
            position = (_quantity(plane, f"Position{axis}", "µm", MICROMETRES) for axis in "ZYX")
            stamps[index] = time, *position
    return make_stamps(**{name: stamps[name].reshape(counts) for name in _STAMP_ATTRIBUTES})


def _first_stack_direction(stamps: np.ndarray | None, axes: str) -> str | None:
    if stamps is None or "Z" not in axes:
        return None
    first_stack = tuple(slice(None) if axis == "Z" else 0 for axis in axes)
    return z_direction(stamps["z"][first_stack])


def _channel_mode(attributes: dict[str, Any]) -> str | None:
    return mode_from_ome(*(attributes.get(key) for key in _MODE_ATTRIBUTES))


def _quantity(element: Element, name: str, default_unit: str, units: dict[str, float]) -> float:
    """Return an attribute in µm or seconds, or NaN if it is missing or its unit is not known."""
    unit = element.get(name + "Unit", default_unit)
    return float(element.get(name, "nan")) * units.get(unit, math.nan)


def _length(element: Element, name: str, default_unit: str) -> float | None:
    return magnitude_or_none(_quantity(element, name, default_unit, MICROMETRES))


def _unpack_colour(packed: str | None) -> str | None:
    """Return ``"RRGGBB"`` from OME's signed integer of red, green, blue and alpha."""
    if packed is None:
        return None
    rgba = int(packed) % 2**32
    return f"{rgba >> 8:06X}"


def standard_fields(image: Image) -> set[str]:
    """Name the fields of `Metadata` that `description` states exactly for ``image``."""
    fields = {"pixel_size", "z_step", "time_step", "na", "immersion", "magnification"}
    fields |= {"channel_names", "colours", *_CHANNEL_LENGTHS}
    # OME's planes are always XY, so it has no place for the stamps of a vertical section.
    return fields | {"stamps"} if image.rows == "Y" else fields


def description(image: Image) -> bytes:
    """Return the OME-XML for an ``image`` whose axes are in `AXIS_ORDER`."""
    meta = image.metadata
    native = meta.native.get("ome", {})
    has_objective = meta.na or meta.magnification or meta.immersion
    lengths = zip(image.axes, image.data.shape, strict=True)
    folded_planes = math.prod(length for axis, length in lengths if axis == "Q")

    # The schema fixes the order of the elements.
    root = Element("OME", xmlns=_SCHEMA, Creator="pnp-sv")
    if has_objective:
        instrument = _add(root, "Instrument", ID="Instrument:0")
        lens = {"LensNA": meta.na, "NominalMagnification": meta.magnification}
        _add(instrument, "Objective", ID="Objective:0", **lens)
    element = _add(root, "Image", ID="Image:0", Name=native.get("Name"))
    if native.get("AcquisitionDate"):
        _add(element, "AcquisitionDate").text = native["AcquisitionDate"]
    _add(element, "Description").text = _xml_text("\n".join(meta.history))
    if has_objective:
        _add(element, "InstrumentRef", ID="Instrument:0")
        _add(element, "ObjectiveSettings", ID="Objective:0", RefractiveIndex=meta.immersion)
    _add_pixels(element, image, times=image.size("T") * folded_planes)
    if folded_planes > 1:
        _add(element, "AnnotationRef", ID="Annotation:0")
        annotations = _add(root, "StructuredAnnotations")
        annotation = _add(
            annotations, "XMLAnnotation", ID="Annotation:0", Namespace=_MODULO_NAMESPACE
        )
        modulo = _add(_add(annotation, "Value"), "Modulo", namespace=_ADDITIONS_SCHEMA)
        _add(modulo, "ModuloAlongT", Type="other", Start=0, End=folded_planes - 1)
    return b'<?xml version="1.0" encoding="UTF-8"?>' + tostring(root)


def _add_pixels(parent: Element, image: Image, times: int) -> None:
    meta = image.metadata
    pixel_height, pixel_width = meta.pixel_size or (None, None)
    pixels = _add(
        parent,
        "Pixels",
        ID="Pixels:0",
        DimensionOrder="XYCZT",
        Type=_TYPE_NAMES.get(image.data.dtype.name, image.data.dtype.name),
        **{f"Size{axis}": image.size(axis) for axis in "XYZ"},
        SizeC=image.size("C") * image.size("S"),
        SizeT=times,
        Interleaved="true" if image.size("S") > 1 else None,
        PhysicalSizeX=pixel_width,
        PhysicalSizeY=pixel_height,
        PhysicalSizeZ=meta.z_step,
        TimeIncrement=meta.time_step,
    )
    for channel in range(image.size("C")):
        _add(pixels, "Channel", **_channel_attributes(image, channel))
    counts = times, image.size("Z"), image.size("C")
    _add(pixels, "TiffData", IFD=0, PlaneCount=math.prod(counts))
    if meta.stamps is not None and image.rows == "Y":
        for (t, z, c), stamp in np.ndenumerate(meta.stamps.reshape(counts)):
            known = {
                attribute: stamp[name]
                for name, attribute in _STAMP_ATTRIBUTES.items()
                if not np.isnan(stamp[name])
            }
            units = {f"{attribute}Unit": "µm" for attribute in known if attribute != "DeltaT"}
            _add(pixels, "Plane", TheT=t, TheZ=z, TheC=c, **known, **units)


def _channel_attributes(image: Image, index: int) -> dict[str, Any]:
    meta = image.metadata
    native_channels = meta.native.get("ome", {}).get("channels", [])
    attributes = dict(native_channels[index]) if len(native_channels) == image.size("C") else {}
    attributes |= {"ID": f"Channel:0:{index}", "SamplesPerPixel": image.size("S")}
    # The input's attributes say more than our mode, so they stay unless they contradict it.
    if meta.modes and _channel_mode(attributes) != meta.modes[index]:
        attributes |= dict.fromkeys(_MODE_ATTRIBUTES)
        attributes["AcquisitionMode"] = mode_to_ome(meta.modes[index])
    if meta.channel_names and meta.channel_names[index]:
        attributes["Name"] = meta.channel_names[index]
    for name, (attribute, unit) in _CHANNEL_LENGTHS.items():
        if lengths := getattr(meta, name):
            attributes[attribute] = positive_or_none(lengths[index], 1 / MICROMETRES[unit])
    if meta.colours and (colour := meta.colours[index]):
        attributes["Color"] = int.from_bytes(bytes.fromhex(colour + "FF"), signed=True)
    return attributes


def _add(parent: Element, tag: str, **attributes: Any) -> Element:
    """Append an element with those of the ``attributes`` that are not None, and return it."""
    texts = {name: _xml_text(value) for name, value in attributes.items() if value is not None}
    return SubElement(parent, tag, texts)


def _xml_text(value: Any) -> str:
    """Convert ``value`` to text, and replace the characters that XML cannot hold."""
    return re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", str(value))
