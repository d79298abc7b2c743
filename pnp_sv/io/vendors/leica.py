"""Leica's LIF, through ``liffile``."""

import math
import weakref
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import liffile
import numpy as np

from pnp_sv.io.image import Image, check_declared, choose_scene, known_axes
from pnp_sv.io.lazy import by_frames
from pnp_sv.io.metadata import Metadata, each, pair, positive, stamps
from pnp_sv.io.microscopy import TRANSMITTED, z_direction

_COLOURS = {"Red": "FF0000", "Green": "00FF00", "Blue": "0000FF", "Gray": "FFFFFF"}
_COLOURS |= {"Cyan": "00FFFF", "Magenta": "FF00FF", "Yellow": "FFFF00"}
_HARDWARE = "Data/Image/Attachment[@Name='HardwareSetting']"
_CONFOCAL, _CAMERA = "ATLConfocalSettingDefinition", "ATLCameraSettingDefinition"
_MARKER = 0x70
_TRUNCATED = "it is truncated: its header declares more data than the file holds"
_INFRARED = 690  # Two-photon lasers have longer wavelengths than this, in nm.


def read(path: Path, array: str | None) -> Image:
    with path.open("rb") as start:  # The description comes first, after its marker and its length.
        marker, length = (int.from_bytes(start.read(4), "little") for _ in range(2))
    if marker == _MARKER and 8 + length > path.stat().st_size:
        raise ValueError(_TRUNCATED)
    file = liffile.LifFile(path)

    def frame(at: tuple[int, ...]) -> np.ndarray:
        return scene.frame(**dict(zip(scene.dims, at, strict=False)))

    weakref.finalize(frame, file.close)
    scenes = [scene for scene in file.images if isinstance(scene, liffile.LifImage)]
    scene = scenes[choose_scene([scene.path for scene in scenes], array)]
    axes = known_axes(scene.dims)
    check_declared(scene.shape, scene.dtype, axes)
    try:
        end = scene.memory_block.offset + scene.nbytes
    except KeyError as error:
        raise ValueError(_TRUNCATED) from error
    if end > path.stat().st_size:
        raise ValueError(_TRUNCATED)
    image = Image(by_frames(scene.shape, scene.dtype, _outer(scene), frame), axes)
    fields = _geometry(scene, image) | _optics(scene.xml_element)
    return Image(image.data, axes, Metadata(**fields, native={"ome": {"Name": scene.name}}))


def _outer(scene: liffile.LifImage) -> int:
    return scene.ndim - len(scene.frames.frame_dims)


def _geometry(scene: liffile.LifImage, image: Image) -> dict[str, Any]:
    steps = {axis: abs(at[1] - at[0]) for axis, at in scene.coords.items() if len(at) > 1}
    across = positive(steps.get("X"), 1e6)
    fields: dict[str, Any] = {
        # A vertical section is one line thick, and the scanner's pixels are square.
        "pixel_size": pair(positive(steps.get("Y"), 1e6) if "Y" in scene.dims else across, across),
        "z_step": positive(steps.get("Z"), 1e6),
        "z_direction": z_direction(scene.coords.get("Z", [0])),
        "time_step": positive(steps.get("T")),
    }
    times, counts = scene.timestamps, image.plane_counts
    # There is a time for each scanned frame, which is of use where the frames are our planes.
    if times is not None and times.size == math.prod(counts[: _outer(scene)]) == math.prod(counts):
        seconds = (times - times.min()) / np.timedelta64(1, "s")
        fields["stamps"] = stamps(time=seconds.reshape(counts))
    return fields


def _optics(root: Element) -> dict[str, Any]:
    channels = root.findall("Data/Image/ImageDescription/Channels/ChannelDescription")
    channels.sort(key=lambda channel: int(channel.get("BytesInc", 0)))
    fields: dict[str, Any] = {"colours": each(_COLOURS.get(c.get("LUTName", "")) for c in channels)}
    if channels[0].get("DataType") == "0":
        fields["white"] = 2 ** int(channels[0].attrib["Resolution"]) - 1
    for kind in _CONFOCAL, _CAMERA:
        if (main := root.find(f"{_HARDWARE}/{kind}")) is not None:
            fields["na"] = positive(main.get("NumericalAperture"))
            fields["immersion"] = positive(main.get("RefractionIndex"))
            fields["magnification"] = positive(main.get("Magnification"))
            # A sequential scan has settings of its own for each pass.
            passes = root.findall(f"{_HARDWARE}//LDM_Block_Sequential_List/{kind}") or [main]
            found = [channel for one in passes for channel in _detected(one, main)]
            found = found or list(map(_filtered, main.iter("WideFieldChannelInfo")))
            fields |= {name: each(c[name] for c in found) for name in (found[0] if found else ())}
            if len(found) != len(channels) and any(_is_sted(one, main) for one in (main, *passes)):
                fields["modes"] = ("STED",) * len(channels)
    return fields


def _filtered(channel: Element) -> dict[str, Any]:
    """A camera's channel. The names of the methods in transmitted light begin with TL."""
    transmitted = channel.get("ContrastingMethodName", "").startswith("TL")
    return {
        "modes": TRANSMITTED if transmitted else "wide-field",
        "emissions": positive(channel.get("EmissionWavelength"), 1e-3),
    }


def _is_sted(settings: Element, main: Element) -> bool:
    return settings.get("IsSTEDActive", main.get("IsSTEDActive")) == "1"


def _detected(settings: Element, main: Element) -> list[dict[str, Any]]:
    """One pass's channels. Each gets the middle of its band, and the nearest laser below it."""
    # The bands in Spectro override the former ones, which a wavelength scan keeps elsewhere.
    bands = {
        band.get("Channel"): band
        for place in (".//MultiBand", "Spectro/MultiBand")
        for one in (main, settings)
        for band in one.iterfind(place)
    }
    lit = (line for line in settings.iter("LaserLineSetting") if positive(line.get("IntensityDev")))
    lasers = [float(line.attrib["LaserLine"]) for line in lit]
    stated = main.attrib | settings.attrib
    found = []
    for detector in settings.iterfind("DetectorList/Detector[@IsActive='1']"):
        band = bands.get(detector.get("Channel"), Element(""))
        first, last = (float(band.get(end, "nan")) for end in ("LeftWorld", "RightWorld"))
        name, emission = detector.get("Name", ""), (first + last) / 2
        laser, mode = max((nm for nm in lasers if nm <= first), default=0), "confocal"
        if "Trans" in name:
            mode = TRANSMITTED
        elif _is_sted(settings, main):
            mode = "STED"
        elif not laser and min(lasers, default=0) > _INFRARED:
            laser, mode = min(lasers), "two-photon"
        # The pinhole's Airy units hold at one wavelength, and we need them at the channel's own.
        reference = positive(stated.get("EmissionWavelengthForPinholeAiryCalculation")) or emission
        found.append(
            {
                "channel_names": band.get("DyeName", "").rpartition("/")[2] or name,
                "modes": mode,
                "excitations": positive(laser, 1e-3),
                "emissions": positive(emission, 1e-3),
                "pinholes": positive(stated.get("Pinhole"), 1e6),
                "airy_units": positive(stated.get("PinholeAiry"), reference / emission),
            }
        )
    return found
