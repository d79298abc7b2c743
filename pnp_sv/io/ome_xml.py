"""OME-XML, in the schema of 2016-06: the description inside an OME-TIFF."""

import math
import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

import numpy as np

from pnp_sv.io.image import Image
from pnp_sv.io.metadata import STAMP, each, magnitude, pair, positive, stamps
from pnp_sv.io.microscopy import acquisition_mode, immersion_index, mode_of, z_direction
from pnp_sv.io.units import MICROMETRES, SECONDS

#: OME has three axes of planes. Any other stacks are folded into time, by its Modulo annotation.
ORDER = "TQZCYXS"
#: The `Metadata` fields that it has a place for.
MAPPED = {"pixel_size", "z_step", "time_step", "stamps", "channel_names", "colours"}
MAPPED |= {"excitations", "emissions", "pinholes", "na", "immersion", "magnification"}

_SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_ADDITIONS = "http://www.openmicroscopy.org/Schemas/Additions/2011-09"
_TYPES = {"float32": "float", "float64": "double"}
# Each channel's lengths: their attributes, and the units that the schema assumes for them.
_LENGTHS = {
    "excitations": ("ExcitationWavelength", "nm"),
    "emissions": ("EmissionWavelength", "nm"),
    "pinholes": ("PinholeSize", "µm"),
}
_PLANE = {"time": "DeltaT", "z": "PositionZ", "y": "PositionY", "x": "PositionX"}
# Attributes that only OME has, and that still hold for the result.
_OF_THE_MODE = "AcquisitionMode", "ContrastMethod", "IlluminationType"
_KEPT = ("Fluor", "NDFilter", *_OF_THE_MODE)


def other_files(xml: str) -> list[str]:
    """The names of the further files, if the planes are spread over several."""
    root = fromstring(xml)
    named = (e for e in root.iterfind(".//{*}TiffData/{*}UUID") if e.text != root.get("UUID"))
    return list(dict.fromkeys(filter(None, (element.get("FileName") for element in named))))


def read(xml: str, folder: Path, index: int, axes: str, shape: tuple[int, ...]) -> dict[str, Any]:
    """The `Metadata` fields of one image, which is read with these ``axes`` and this ``shape``.

    The ``index`` counts only the images that have planes, in this file or in the ``folder``.
    """
    root = fromstring(xml)
    images = root.findall("{*}Image")
    images = [image for image in images if _has_planes(image, root, folder)] or images
    if index >= len(images) or (pixels := images[index].find("{*}Pixels")) is None:
        return {"native": {"ome": {}}}
    image, channels = images[index], pixels.findall("{*}Channel")
    settings = _attributes(image.find("{*}ObjectiveSettings"))
    objectives = root.findall(".//{*}Objective")
    used = [o for o in objectives if o.get("ID") == settings.get("ID") or len(objectives) == 1]
    objective = _attributes(used[0] if used else None)
    down, across, deep = (_length(pixels, f"PhysicalSize{axis}", "µm") for axis in "YXZ")
    native = {"Name": image.get("Name"), "AcquisitionDate": image.findtext("{*}AcquisitionDate")}
    kept = [{name: c.get(name) for name in _KEPT} for c in channels]
    places = _stamps(pixels, axes, shape)
    medium = immersion_index(settings.get("Medium"), objective.get("Immersion"))
    return {
        "pixel_size": pair(down, across),
        "z_step": deep,
        "z_direction": _direction(places, axes),
        "modes": each(mode_of(*map(channel.get, _OF_THE_MODE)) for channel in channels),
        "time_step": positive(_value(pixels, "TimeIncrement", "s", SECONDS)),
        "stamps": places,
        "channel_names": each(channel.get("Name", "") for channel in channels),
        "colours": each(_colour(channel.get("Color")) for channel in channels),
        **{k: each(_length(c, *attribute) for c in channels) for k, attribute in _LENGTHS.items()},
        "na": positive(objective.get("LensNA")),
        "magnification": positive(objective.get("NominalMagnification")),
        "immersion": positive(settings.get("RefractiveIndex")) or medium,
        "native": {"ome": native | {"channels": kept}},
    }


def _has_planes(image: Element, root: Element, folder: Path) -> bool:
    files = (planes.find("{*}UUID") for planes in image.iterfind("{*}Pixels/{*}TiffData"))
    return any(
        file is None
        or file.text == root.get("UUID")
        or (folder / file.get("FileName", "")).is_file()
        for file in files
    )


def _direction(places: np.ndarray | None, axes: str) -> str | None:
    if places is None or "Z" not in axes:
        return None
    return z_direction(places["z"][*(slice(None) if axis == "Z" else 0 for axis in axes)])


def _attributes(element: Element | None) -> dict[str, str]:
    return {} if element is None else element.attrib


def _value(element: Element, name: str, unit: str, units: dict[str, float]) -> float:
    return float(element.get(name, "nan")) * units.get(element.get(name + "Unit", unit), math.nan)


def _length(element: Element, name: str, unit: str) -> float | None:
    return magnitude(_value(element, name, unit, MICROMETRES))


def _colour(packed: str | None) -> str | None:
    """OME packs red, green, blue and alpha into a signed integer."""
    return None if packed is None else f"{int(packed) % 2**32 >> 8:06X}"


def _stamps(pixels: Element, axes: str, shape: tuple[int, ...]) -> np.ndarray | None:
    order = pixels.get("DimensionOrder", "XYCZT")[:1:-1]
    sizes = {axis: int(pixels.get(f"Size{axis}", 1)) for axis in order}
    sizes["C"] = len(pixels.findall("{*}Channel")) or sizes["C"]  # RGB is one channel.
    counts = [1 if axis in "SYX" else n for axis, n in zip(axes, shape, strict=True)]
    planes = pixels.findall("{*}Plane")
    if not planes or math.prod(sizes.values()) != math.prod(counts):
        return None
    found = np.full(list(sizes.values()), np.nan, STAMP)
    for plane in planes:
        # Stage positions without a unit are in the schema's "reference frame", in practice µm.
        place = (_value(plane, _PLANE[axis], "µm", MICROMETRES) for axis in "zyx")
        at = tuple(int(plane.get(f"The{axis}", 0)) for axis in order)
        if all(np.less(at, found.shape)):
            found[at] = _value(plane, "DeltaT", "s", SECONDS), *place
    return stamps(**{name: found[name].reshape(counts) for name in _PLANE})


def write(image: Image) -> bytes:
    """The description of an ``image`` whose axes are in `ORDER`."""
    meta, native = image.metadata, image.metadata.native.get("ome", {})
    root = Element("OME", xmlns=_SCHEMA, Creator="pnp-sv")
    if optics := meta.na or meta.magnification or meta.immersion:
        instrument = _add(root, "Instrument", ID="Instrument:0")
        lens = {"LensNA": meta.na, "NominalMagnification": meta.magnification}
        _add(instrument, "Objective", ID="Objective:0", **lens)
    node = _add(root, "Image", ID="Image:0", Name=native.get("Name"))
    if native.get("AcquisitionDate"):
        _add(node, "AcquisitionDate").text = native["AcquisitionDate"]
    _add(node, "Description").text = _text("\n".join(meta.history))
    if optics:
        _add(node, "InstrumentRef", ID="Instrument:0")
        _add(node, "ObjectiveSettings", ID="Objective:0", RefractiveIndex=meta.immersion)

    others = math.prod(
        n for axis, n in zip(image.axes, image.data.shape, strict=True) if axis == "Q"
    )
    counts = image.size("T") * others, image.size("Z"), image.size("C")
    down, across = meta.pixel_size or (None, None)
    pixels = _add(
        node,
        "Pixels",
        ID="Pixels:0",
        DimensionOrder="XYCZT",
        Type=_TYPES.get(image.data.dtype.name, image.data.dtype.name),
        **{f"Size{axis}": image.size(axis) for axis in "XYZ"},
        SizeC=image.size("C") * image.size("S"),
        SizeT=counts[0],
        Interleaved="true" if image.size("S") > 1 else None,
        PhysicalSizeX=across,
        PhysicalSizeY=down,
        PhysicalSizeZ=meta.z_step,
        TimeIncrement=meta.time_step,
    )
    for channel in range(image.size("C")):
        _add(pixels, "Channel", **_channel(image, channel))
    _add(pixels, "TiffData", IFD=0, PlaneCount=math.prod(counts))
    if meta.stamps is not None and image.rows == "Y":
        for (t, z, c), stamp in np.ndenumerate(meta.stamps.reshape(counts)):
            known = {to: stamp[name] for name, to in _PLANE.items() if not np.isnan(stamp[name])}
            units = {f"{name}Unit": "µm" for name in known if name != "DeltaT"}
            _add(pixels, "Plane", TheT=t, TheZ=z, TheC=c, **known, **units)
    if others > 1:
        _add(node, "AnnotationRef", ID="Annotation:0")
        kind = {"ID": "Annotation:0", "Namespace": "openmicroscopy.org/omero/dimension/modulo"}
        value = _add(_add(_add(root, "StructuredAnnotations"), "XMLAnnotation", **kind), "Value")
        modulo = _add(value, "Modulo", namespace=_ADDITIONS)
        _add(modulo, "ModuloAlongT", Type="other", Start=0, End=others - 1)
    return b'<?xml version="1.0" encoding="UTF-8"?>' + tostring(root)


def _channel(image: Image, index: int) -> dict[str, Any]:
    meta = image.metadata
    kept = meta.native.get("ome", {}).get("channels", [])
    given = dict(kept[index]) if len(kept) == image.size("C") else {}
    given |= {"ID": f"Channel:0:{index}", "SamplesPerPixel": image.size("S")}
    if meta.modes and mode_of(*map(given.get, _OF_THE_MODE)) != meta.modes[index]:
        given |= dict.fromkeys(_OF_THE_MODE)
        given["AcquisitionMode"] = acquisition_mode(meta.modes[index])
    given["Name"] = (meta.channel_names and meta.channel_names[index]) or None
    for name, (attribute, unit) in _LENGTHS.items():
        if values := getattr(meta, name):
            given[attribute] = positive(values[index], 1 / MICROMETRES[unit])
    if meta.colours and (colour := meta.colours[index]):
        given["Color"] = int.from_bytes(bytes.fromhex(colour + "FF"), signed=True)
    return given


def _add(parent: Element, tag: str, **attributes: Any) -> Element:
    return SubElement(parent, tag, {k: _text(v) for k, v in attributes.items() if v is not None})


def _text(value: Any) -> str:
    """XML has no way to hold most control characters."""
    return re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", str(value))
