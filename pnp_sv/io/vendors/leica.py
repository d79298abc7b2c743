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

_COLOURS = {"Red": "FF0000", "Green": "00FF00", "Blue": "0000FF", "Gray": "FFFFFF"}
_COLOURS |= {"Cyan": "00FFFF", "Magenta": "FF00FF", "Yellow": "FFFF00"}


def read(path: Path, array: str | None) -> Image:
    file = liffile.LifFile(path)

    def frame(at: tuple[int, ...]) -> np.ndarray:
        return scene.frame(**dict(zip(scene.dims, at, strict=False)))

    weakref.finalize(frame, file.close)
    scenes = [scene for scene in file.images if isinstance(scene, liffile.LifImage)]
    scene = scenes[choose_scene([scene.path for scene in scenes], array)]
    axes = known_axes(scene.dims)
    check_declared(scene.shape, scene.dtype, axes)
    if scene.memory_block.offset + scene.nbytes > path.stat().st_size:
        raise ValueError("it is truncated: its header declares more data than the file holds")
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
    hardware = "Data/Image/Attachment[@Name='HardwareSetting']"
    for kind in "ATLConfocalSettingDefinition", "ATLCameraSettingDefinition":
        if (main := root.find(f"{hardware}/{kind}")) is not None:
            fields["na"] = positive(main.get("NumericalAperture"))
            fields["immersion"] = positive(main.get("RefractionIndex"))
            fields["magnification"] = positive(main.get("Magnification"))
            # A sequential scan has settings of its own for each pass.
            passes = root.findall(f"{hardware}//LDM_Block_Sequential_List/{kind}") or [main]
            found = [channel for one in passes for channel in _detected(one, main)]
            fields |= {name: each(c[name] for c in found) for name in (found[0] if found else ())}
    return fields


def _detected(settings: Element, main: Element) -> list[dict[str, Any]]:
    """One pass's channels. Each gets the middle of its band, and the nearest laser below it."""
    bands = {
        band.get("Channel"): band for one in (main, settings) for band in one.iter("MultiBand")
    }
    lit = (line for line in settings.iter("LaserLineSetting") if positive(line.get("IntensityDev")))
    lasers = [float(line.attrib["LaserLine"]) for line in lit]
    found = []
    for detector in settings.iterfind("DetectorList/Detector[@IsActive='1']"):
        band = bands.get(detector.get("Channel"), Element(""))
        first, last = (float(band.get(end, "nan")) for end in ("LeftWorld", "RightWorld"))
        found.append(
            {
                "channel_names": band.get("DyeName", "").rpartition("/")[2]
                or detector.get("Name", ""),
                "excitations": positive(max((nm for nm in lasers if nm <= first), default=0), 1e-3),
                "emissions": positive((first + last) / 2, 1e-3),
                "pinholes": positive(settings.get("Pinhole", main.get("Pinhole")), 1e6),
                "airy_units": positive(settings.get("PinholeAiry", main.get("PinholeAiry"))),
            }
        )
    return found
