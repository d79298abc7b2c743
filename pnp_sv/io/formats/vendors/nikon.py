"""Nikon's ND2, through ``nd2``."""

import math
import weakref
from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import nd2
import numpy as np

from pnp_sv.io.axes import axes_from_names
from pnp_sv.io.colour import hex_colour
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import lazy_from_frames
from pnp_sv.io.limits import check_declared
from pnp_sv.io.metadata import Metadata, make_stamps
from pnp_sv.io.microscopy import TRANSMITTED
from pnp_sv.io.parsing import pair_or_none, per_channel, positive_or_none
from pnp_sv.io.selection import choose_scene
from pnp_sv.io.units import MICROMETRES, SECONDS

# All but the oldest files begin with this number. Their last 40 bytes begin with this signature.
_MAGIC_NUMBER = bytes.fromhex("dacebe0a")
_END_SIGNATURE = b"ND2 CHUNK MAP SIGNATURE"
_TRAILER_BYTES = 40
# This maps Nikon's flags to modes. A channel may have several flags, as a two-photon channel is
# also laser-scanning, and then the first in this table counts.
_MODES = {
    **dict.fromkeys(
        ["brightfield", "phaseContrast", "diContrast", "transmitDetector"], TRANSMITTED
    ),
    "multiphoton": "two-photon",
    "SIM": "SIM",
    "iSIM": "iSIM",
    "sora": "SoRa",
    "liveSR": "Live-SR",
    "RCM": "re-scan confocal",
    "VCS": "VideoConfocal",
    "laserScanConfocal": "confocal",
    "spinningDiskConfocal": "spinning-disc",
    "dsdConfocal": "spinning-disc",
    "sweptFieldConfocalPinhole": "swept-field confocal",
    "sweptFieldConfocalSlit": "slit-scanning confocal",
    "TIRF": "TIRF",
    "camera": "wide-field",
}


def read(path: Path, array_name: str | None) -> Image:
    """Read the frames at one stage position. The positions, along the axis P, count as scenes."""
    _check_is_complete(path)
    file = nd2.ND2File(path)

    def read_frame(index: tuple[int, ...]) -> np.ndarray:
        values = np.array(file.read_frame(frame_numbers[index]))
        return values[..., ::-1] if "S" in axes else values  # Colour is stored blue first.

    weakref.finalize(read_frame, file.close)  # The file stays open while anything can read it.
    sizes = {axis: length for axis, length in file.sizes.items() if axis != "P"}
    axes = axes_from_names(sizes)
    shape = tuple(sizes.values())
    check_declared(shape, file.dtype, axes)
    position = choose_scene(_position_names(file), array_name)
    frame_numbers = _frame_numbers(file, position)
    image = Image(lazy_from_frames(shape, file.dtype, frame_numbers.ndim, read_frame), axes)

    fields: dict[str, Any] = {}
    if not file.is_legacy:  # The library cannot describe the oldest files.
        fields = _optics_fields(file) | {"stamps": _read_stamps(file, frame_numbers, image)}
    if file.dtype.kind == "u":
        fields["white"] = 2**file.attributes.bitsPerComponentSignificant - 1
    return replace(image, metadata=Metadata(**fields, native={"ome": {"Name": path.stem}}))


def _check_is_complete(path: Path) -> None:
    with path.open("rb") as file:
        is_modern = file.read(4) == _MAGIC_NUMBER
        file.seek(max(path.stat().st_size - _TRAILER_BYTES, 0))
        if is_modern and not file.read().startswith(_END_SIGNATURE):
            raise ValueError("it is truncated: the map of its contents is missing from its end")


def _position_names(file: nd2.ND2File) -> list[str | None]:
    count = file.sizes.get("P", 1)
    for loop in file.experiment:
        if loop.type == "XYPosLoop" and len(loop.parameters.points) == count:
            return [point.name for point in loop.parameters.points]
    return [None] * count


def _frame_numbers(file: nd2.ND2File, position: int) -> np.ndarray:
    """Return the numbers of the frames at one stage position, with an axis for each other loop.

    A frame holds all channels. The file numbers its frames through all acquisition loops.
    """
    loops = {axis: length for axis, length in file.sizes.items() if axis not in "CYXS"}
    numbers = np.arange(math.prod(loops.values())).reshape(list(loops.values()))
    at_position = tuple(position if axis == "P" else slice(None) for axis in loops)
    return np.asarray(numbers[at_position])


def _optics_fields(file: nd2.ND2File) -> dict[str, Any]:
    channels = file.metadata.channels
    if not channels:
        return {}
    volume = channels[0].volume
    pixel_width, pixel_height, z_step = (
        positive_or_none(step) if is_calibrated else None
        for step, is_calibrated in zip(volume.axesCalibration, volume.axesCalibrated, strict=True)
    )
    dyes = [channel.channel for channel in channels]
    microscopes = [channel.microscope for channel in channels]

    def wavelengths(in_nm: Iterable[float | None]) -> Any:
        return per_channel(positive_or_none(value, MICROMETRES["nm"]) for value in in_nm)

    return {
        "pixel_size": pair_or_none(pixel_height, pixel_width),
        "z_step": z_step if "Z" in file.sizes else None,
        **_loop_fields(file),
        "modes": per_channel(_mode(scope.modalityFlags) for scope in microscopes),
        "channel_names": per_channel(dye.name for dye in dyes),
        "colours": per_channel(hex_colour(dye.color[:3]) for dye in dyes),
        "excitations": wavelengths(dye.excitationLambdaNm for dye in dyes),
        "emissions": wavelengths(dye.emissionLambdaNm for dye in dyes),
        "pinholes": per_channel(positive_or_none(scope.pinholeDiameterUm) for scope in microscopes),
        "na": positive_or_none(microscopes[0].objectiveNumericalAperture),
        "immersion": positive_or_none(microscopes[0].immersionRefractiveIndex),
        "magnification": positive_or_none(microscopes[0].objectiveMagnification),
    }


def _loop_fields(file: nd2.ND2File) -> dict[str, Any]:
    """Return the direction of the Z stack, and the time step if all phases have the same one."""
    direction = None
    periods = set()
    for loop in file.experiment:
        if loop.type == "ZStackLoop":
            direction = "inward" if loop.parameters.bottomToTop else "outward"
        elif loop.type == "TimeLoop":
            periods.add(loop.parameters.periodMs)
        elif loop.type == "NETimeLoop":
            periods |= {phase.periodMs for phase in loop.parameters.periods}
    time_step = positive_or_none(periods.pop(), SECONDS["ms"]) if len(periods) == 1 else None
    return {"z_direction": direction, "time_step": time_step}


def _mode(flags: Collection[str]) -> str | None:
    return next((mode for flag, mode in _MODES.items() if flag in flags), None)


def _read_stamps(file: nd2.ND2File, frame_numbers: np.ndarray, image: Image) -> np.ndarray | None:
    table = np.full((*frame_numbers.shape, image.size("C"), 4), np.nan)
    for index, number in np.ndenumerate(frame_numbers):
        if number >= file.attributes.sequenceCount:  # The experiment was stopped early.
            continue
        frame: Any = file.frame_metadata(int(number))
        for row, channel in zip(table[index], frame.channels, strict=False):
            stage = channel.position.stagePositionUm
            row[:] = channel.time.relativeTimeMs / 1e3, stage.z, stage.y, stage.x
    time, z, y, x = np.moveaxis(table.reshape(*image.plane_counts, 4), -1, 0)
    return make_stamps(time=time, z=z, y=y, x=x)
