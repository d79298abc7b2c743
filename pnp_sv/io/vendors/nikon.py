"""Nikon's ND2, through ``nd2``."""

import weakref
from collections.abc import Collection
from pathlib import Path
from typing import Any

import nd2
import numpy as np

from pnp_sv.io.colour import hex_colour
from pnp_sv.io.image import Image, check_declared, choose_scene, known_axes
from pnp_sv.io.lazy import by_frames
from pnp_sv.io.metadata import Metadata, each, pair, positive, stamps
from pnp_sv.io.microscopy import TRANSMITTED

_MAGIC, _ENDING = bytes.fromhex("dacebe0a"), b"ND2 CHUNK MAP SIGNATURE"
# The mode for each of Nikon's flags. A channel has several, such as a two-photon one that is also a
# laser-scanning one, and the first that is listed here counts.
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


def read(path: Path, array: str | None) -> Image:
    _check_whole(path)
    file = nd2.ND2File(path)

    def frame(at: tuple[int, ...]) -> np.ndarray:
        values = np.array(file.read_frame(numbers[at]))
        return values[..., ::-1] if "S" in sizes else values  # Colour is stored blue first.

    weakref.finalize(frame, file.close)
    sizes = dict(file.sizes)
    loops = {axis: n for axis, n in sizes.items() if axis not in "CYXS"}
    positions = sizes.pop("P", 1)
    axes, shape = known_axes(sizes), tuple(sizes.values())
    check_declared(shape, file.dtype, axes)
    # Frames are numbered through all loops, of which one may visit the stage's positions.
    position = choose_scene(_position_names(file, positions), array)
    numbers = np.arange(np.prod(list(loops.values()), dtype=int)).reshape(list(loops.values()))
    numbers = np.asarray(numbers[*(position if axis == "P" else slice(None) for axis in loops)])
    data = by_frames(shape, file.dtype, numbers.ndim, frame)
    image = Image(data, axes)
    fields: dict[str, Any] = {}
    if not file.is_legacy:  # The reader has no description of the oldest files.
        fields = _optics(file) | {"stamps": _stamps(file, numbers, image)}
    if file.dtype.kind == "u":
        fields["white"] = 2**file.attributes.bitsPerComponentSignificant - 1
    return Image(data, axes, Metadata(**fields, native={"ome": {"Name": path.stem}}))


def _check_whole(path: Path) -> None:
    """All but the oldest files end with a signature, and with the place of their chunks' map."""
    with path.open("rb") as file:
        is_modern = file.read(4) == _MAGIC
        file.seek(max(path.stat().st_size - 40, 0))
        if is_modern and not file.read().startswith(_ENDING):
            raise ValueError("it is truncated: the map of its contents is missing from its end")


def _position_names(file: nd2.ND2File, count: int) -> list[str | None]:
    for loop in file.experiment:
        if loop.type == "XYPosLoop" and len(loop.parameters.points) == count:
            return [point.name for point in loop.parameters.points]
    return [None] * count


def _optics(file: nd2.ND2File) -> dict[str, Any]:
    if not (channels := file.metadata.channels):
        return {}
    volume, scope = channels[0].volume, channels[0].microscope
    across, down, deep = map(positive, volume.axesCalibration, volume.axesCalibrated)
    periods, direction = set(), None
    for loop in file.experiment:
        if loop.type == "ZStackLoop":
            direction = "inward" if loop.parameters.bottomToTop else "outward"
        elif loop.type == "TimeLoop":
            periods.add(loop.parameters.periodMs)
        elif loop.type == "NETimeLoop":
            periods |= {phase.periodMs for phase in loop.parameters.periods}
    light = [channel.channel for channel in channels]
    return {
        "pixel_size": pair(down, across),
        "z_step": deep if "Z" in file.sizes else None,
        "z_direction": direction,
        "modes": each(_mode(channel.microscope.modalityFlags) for channel in channels),
        "time_step": positive(periods.pop(), 1e-3) if len(periods) == 1 else None,
        "channel_names": each(channel.name for channel in light),
        "colours": each(hex_colour(channel.color[:3]) for channel in light),
        "excitations": each(positive(channel.excitationLambdaNm, 1e-3) for channel in light),
        "emissions": each(positive(channel.emissionLambdaNm, 1e-3) for channel in light),
        "pinholes": each(positive(channel.microscope.pinholeDiameterUm) for channel in channels),
        "na": positive(scope.objectiveNumericalAperture),
        "immersion": positive(scope.immersionRefractiveIndex),
        "magnification": positive(scope.objectiveMagnification),
    }


def _mode(flags: Collection[str]) -> str | None:
    return next((mode for flag, mode in _MODES.items() if flag in flags), None)


def _stamps(file: nd2.ND2File, numbers: np.ndarray, image: Image) -> np.ndarray | None:
    """An experiment that was stopped early lacks its last frames."""
    found = np.full((*numbers.shape, image.size("C"), 4), np.nan)
    for at, number in np.ndenumerate(numbers):
        if number < file.attributes.sequenceCount:
            described: Any = file.frame_metadata(int(number))
            for own, channel in zip(found[at], described.channels, strict=False):
                stage = channel.position.stagePositionUm
                own[:] = channel.time.relativeTimeMs / 1e3, stage.z, stage.y, stage.x
    time, z, y, x = np.moveaxis(found.reshape(*image.plane_counts, 4), -1, 0)
    return stamps(time=time, z=z, y=y, x=x)
