"""Leica's LIF, through ``liffile``."""

import math
import weakref
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import liffile
import numpy as np

from pnp_sv.io.axes import axes_from_names
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import lazy_from_frames
from pnp_sv.io.limits import TRUNCATED, check_declared
from pnp_sv.io.metadata import Metadata, make_stamps
from pnp_sv.io.microscopy import TRANSMITTED, z_direction
from pnp_sv.io.parsing import pair_or_none, per_channel, positive_or_none
from pnp_sv.io.selection import choose_scene
from pnp_sv.io.units import MICROMETRES

_COLOURS = {
    "Red": "FF0000",
    "Green": "00FF00",
    "Blue": "0000FF",
    "Cyan": "00FFFF",
    "Magenta": "FF00FF",
    "Yellow": "FFFF00",
    "Gray": "FFFFFF",
}
_HARDWARE = "Data/Image/Attachment[@Name='HardwareSetting']"
_SETTINGS_TAGS = "ATLConfocalSettingDefinition", "ATLCameraSettingDefinition"
_MAGIC_NUMBER = 0x70
# By this heuristic, a laser with a longer wavelength, in nm, excites by two photons.
_MIN_TWO_PHOTON_WAVELENGTH = 690


def read(path: Path, array_name: str | None) -> Image:
    _check_description_is_complete(path)
    file = liffile.LifFile(path)

    def read_frame(index: tuple[int, ...]) -> np.ndarray:
        return scene.frame(**dict(zip(scene.dims, index, strict=False)))

    weakref.finalize(read_frame, file.close)  # The file stays open while anything can read it.
    scenes = [scene for scene in file.images if isinstance(scene, liffile.LifImage)]
    scene = scenes[choose_scene([scene.path for scene in scenes], array_name)]
    axes = axes_from_names(scene.dims)
    check_declared(scene.shape, scene.dtype, axes)
    _check_scene_is_complete(path, scene)
    image = Image(lazy_from_frames(scene.shape, scene.dtype, _outer_ndim(scene), read_frame), axes)
    fields = _geometry_fields(scene, image) | _optics_fields(scene.xml_element)
    return replace(image, metadata=Metadata(**fields, native={"ome": {"Name": scene.name}}))


def _check_description_is_complete(path: Path) -> None:
    """Check the XML description, which follows a magic number and its length, of 4 bytes each."""
    with path.open("rb") as file:
        magic_number = int.from_bytes(file.read(4), "little")
        length = int.from_bytes(file.read(4), "little")
    if magic_number == _MAGIC_NUMBER and 8 + length > path.stat().st_size:
        raise ValueError(TRUNCATED)


def _check_scene_is_complete(path: Path, scene: liffile.LifImage) -> None:
    try:
        end = scene.memory_block.offset + scene.nbytes
    except KeyError as error:
        raise ValueError(TRUNCATED) from error
    if end > path.stat().st_size:
        raise ValueError(TRUNCATED)


def _outer_ndim(scene: liffile.LifImage) -> int:
    """Count the leading axes, which run from one scanned frame to the next."""
    return scene.ndim - len(scene.frames.frame_dims)


def _geometry_fields(scene: liffile.LifImage, image: Image) -> dict[str, Any]:
    steps = {
        axis: abs(positions[1] - positions[0])
        for axis, positions in scene.coords.items()
        if len(positions) > 1
    }
    sizes = {axis: positive_or_none(steps.get(axis), MICROMETRES["m"]) for axis in "ZYX"}
    # A vertical section has no Y axis. It is one line thick, and the scanner's pixels are square.
    pixel_height = sizes["Y"] if "Y" in scene.dims else sizes["X"]
    fields: dict[str, Any] = {
        "pixel_size": pair_or_none(pixel_height, sizes["X"]),
        "z_step": sizes["Z"],
        "z_direction": z_direction(scene.coords.get("Z", [0])),
        "time_step": positive_or_none(steps.get("T")),
    }
    # The file has a time for each scanned frame, which only serves if the frames are our planes.
    times = scene.timestamps
    frames = math.prod(image.plane_counts[: _outer_ndim(scene)])
    if times is not None and times.size == frames == math.prod(image.plane_counts):
        seconds = (times - times.min()) / np.timedelta64(1, "s")
        fields["stamps"] = make_stamps(time=seconds.reshape(image.plane_counts))
    return fields


def _optics_fields(root: Element) -> dict[str, Any]:
    channels = root.findall("Data/Image/ImageDescription/Channels/ChannelDescription")
    channels.sort(key=lambda channel: int(channel.get("BytesInc", 0)))  # This is the stored order.
    colours = per_channel(_COLOURS.get(channel.get("LUTName", "")) for channel in channels)
    fields: dict[str, Any] = {"colours": colours}
    if channels[0].get("DataType") == "0":  # The values are integers of "Resolution" bits.
        fields["white"] = 2 ** int(channels[0].attrib["Resolution"]) - 1

    for tag in _SETTINGS_TAGS:
        main = root.find(f"{_HARDWARE}/{tag}")
        if main is None:
            continue
        fields["na"] = positive_or_none(main.get("NumericalAperture"))
        fields["immersion"] = positive_or_none(main.get("RefractionIndex"))
        fields["magnification"] = positive_or_none(main.get("Magnification"))
        # A sequential scan has separate settings for each pass.
        passes = root.findall(f"{_HARDWARE}//LDM_Block_Sequential_List/{tag}") or [main]
        described = [channel for scan in passes for channel in _confocal_channels(scan, main)]
        if not described:
            described = [_camera_channel(info) for info in main.iter("WideFieldChannelInfo")]
        if described:
            fields |= {name: per_channel(one[name] for one in described) for name in described[0]}
        # Even if the detectors cannot be matched with the channels, STED must not go unnoticed.
        uses_sted = any(_is_sted(settings, main) for settings in (main, *passes))
        if len(described) != len(channels) and uses_sted:
            fields["modes"] = ("STED",) * len(channels)
    return fields


def _camera_channel(info: Element) -> dict[str, Any]:
    """Describe one channel of a wide-field camera, by the names of the fields of `Metadata`."""
    is_transmitted = info.get("ContrastingMethodName", "").startswith("TL")
    return {
        "modes": TRANSMITTED if is_transmitted else "wide-field",
        "emissions": positive_or_none(info.get("EmissionWavelength"), MICROMETRES["nm"]),
    }


def _is_sted(settings: Element, main: Element) -> bool:
    return settings.get("IsSTEDActive", main.get("IsSTEDActive")) == "1"


def _confocal_channels(scan: Element, main: Element) -> list[dict[str, Any]]:
    """Describe the active detectors of one pass, whose settings ``scan`` override ``main``.

    LIF states no wavelengths for a channel. The emission is taken as the middle of the detector's
    band, and the excitation as the nearest laser below that band.
    """
    # Later entries win: the bands under Spectro override those that a wavelength scan keeps.
    bands = {
        band.get("Channel"): band
        for location in (".//MultiBand", "Spectro/MultiBand")
        for settings in (main, scan)
        for band in settings.iterfind(location)
    }
    lasers = [
        float(line.attrib["LaserLine"])
        for line in scan.iter("LaserLineSetting")
        if positive_or_none(line.get("IntensityDev"))
    ]
    attributes = main.attrib | scan.attrib
    airy_wavelength = positive_or_none(
        attributes.get("EmissionWavelengthForPinholeAiryCalculation")
    )

    channels = []
    for detector in scan.iterfind("DetectorList/Detector[@IsActive='1']"):
        name = detector.get("Name", "")
        band = bands.get(detector.get("Channel"), Element(""))
        band_start = float(band.get("LeftWorld", "nan"))
        band_end = float(band.get("RightWorld", "nan"))
        emission = (band_start + band_end) / 2
        excitation = max((laser for laser in lasers if laser <= band_start), default=0)
        if "Trans" in name:
            mode = TRANSMITTED
        elif _is_sted(scan, main):
            mode = "STED"
        elif not excitation and min(lasers, default=0) > _MIN_TWO_PHOTON_WAVELENGTH:
            mode = "two-photon"
            excitation = min(lasers)
        else:
            mode = "confocal"
        # The file's Airy units hold at one wavelength, and are rescaled to the channel's emission.
        airy_factor = (airy_wavelength or emission) / emission
        channels.append(
            {
                "channel_names": band.get("DyeName", "").rpartition("/")[2] or name,
                "modes": mode,
                "excitations": positive_or_none(excitation, MICROMETRES["nm"]),
                "emissions": positive_or_none(emission, MICROMETRES["nm"]),
                "pinholes": positive_or_none(attributes.get("Pinhole"), MICROMETRES["m"]),
                "airy_units": positive_or_none(attributes.get("PinholeAiry"), airy_factor),
            }
        )
    return channels
