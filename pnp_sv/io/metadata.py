"""The one record of all that a file says about its values. Each format maps to it and from it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from pnp_sv.io.exif import without_position

#: When and where a plane was taken: seconds from the start, and the stage's position in µm.
STAMP = np.dtype([("time", float), ("z", float), ("y", float), ("x", float)])

Numbers = tuple[float | None, ...]


def _about(label: str, unit: str = "", default: Any = None, **flags: Any) -> Any:
    return field(default=default, metadata={"label": label, "unit": unit, **flags})


@dataclass(frozen=True, kw_only=True, eq=False)
class Metadata:
    """None stands for what the file does not say, also for one channel among several.

    Attributes:
        pixel_size: A pixel's height and width, at the sample or on the sensor.
        sky_scale: The same as angles on the sky.
        z_direction: ``"inward"`` if a stack runs from the coverslip into the specimen, or
            ``"outward"`` if it runs towards the coverslip.
        dpi: The print resolution across and down, which says nothing about the optics.
        stamps: An array of `STAMP` with the axes of the data, of length 1 within a plane. What is
            not known is NaN.
        modes: How each channel was acquired, such as ``"wide-field"``, ``"confocal"``,
            ``"two-photon"``, ``"STED"`` or ``"transmitted light"``.
        pinholes: Diameters as the instrument states them, in its own image plane.
        immersion: The refractive index that the objective is immersed in.
        mosaic: The colour filters of a square tile, row by row from the array's first pixel.
        row_order: ``"top-down"`` or ``"bottom-up"``: where in the scene the first row lies.
        white: The value of full brightness, if it is not the integer type's largest, or 1.
        black: The value of darkness, if it is not 0.
        white_balance: Factors for red, green and blue that make the camera's gray neutral.
        srgb: Whether the values are encoded by the sRGB curve.
        curve: Any other encoding: the light, from 0 to 1, at evenly spaced values up to white.
        colours: How each channel is displayed, as ``"RRGGBB"``.
        tables: The same as a colour table: 256 bytes each of red, green and blue.
        inverted: Whether the lowest value is displayed as white.
        exif: As Pillow serialises it. It includes the orientation, which is never applied.
        history: What has been done to the image, one line each.
        native: What only the same format can hold, by format name.
    """

    pixel_size: tuple[float, float] | None = _about("pixel size", "µm")
    sky_scale: tuple[float, float] | None = _about("sky scale", "arcsec")
    z_step: float | None = _about("Z step", "µm")
    z_direction: str | None = _about("Z direction")
    time_step: float | None = _about("time step", "s")
    dpi: tuple[float, float] | None = _about("print resolution", "dpi")
    stamps: np.ndarray | None = _about("planes' times and positions")

    channel_names: tuple[str, ...] | None = _about("channel names", each=True)
    modes: tuple[str | None, ...] | None = _about("acquisition modes", each=True)
    excitations: Numbers | None = _about("excitation wavelengths", "µm", each=True)
    emissions: Numbers | None = _about("emission wavelengths", "µm", each=True)
    pinholes: Numbers | None = _about("pinhole diameters", "µm", each=True)
    airy_units: Numbers | None = _about("pinhole sizes", "Airy units", each=True)
    na: float | None = _about("numerical aperture")
    immersion: float | None = _about("immersion index")
    magnification: float | None = _about("magnification")

    mosaic: str | None = _about("mosaic")
    row_order: str | None = _about("row order")
    white: float | None = _about("white level")
    black: float | None = _about("black level")
    white_balance: tuple[float, float, float] | None = _about("white balance")
    srgb: bool = _about("sRGB encoding", default=False)
    curve: tuple[float, ...] | None = _about("transfer curve")

    colours: tuple[str | None, ...] | None = _about("display colours", each=True)
    tables: tuple[bytes, ...] | None = _about("colour tables", each=True, binary=True)
    inverted: bool = _about("inverted display", default=False)
    icc_profile: bytes | None = _about("ICC profile", binary=True)
    exif: bytes | None = _about("EXIF", binary=True)
    history: tuple[str, ...] = _about("history", default=())
    native: dict[str, Any] = field(default_factory=dict)

    def stated(self) -> dict[str, Any]:
        """The fields that say something, less `native`."""
        values = {name: getattr(self, name) for name in FIELDS}
        return {k: v for k, v in values.items() if isinstance(v, np.ndarray) or v}

    def record(self, without: Collection[str] = ()) -> dict[str, Any]:
        """Values that fit JSON, for the fields that a format has no place of its own for."""
        stated = self.stated()
        if self.exif:  # A private tag would hide a place from the programs that remove it.
            stated["exif"] = without_position(self.exif)
        return {k: _plain(v) for k, v in stated.items() if k not in without}

    def completed(self, record: Mapping[str, Any]) -> Self:
        """With a `record` filling in what is not stated."""
        known = {k: _restored(k, v) for k, v in record.items() if k in FIELDS and v is not None}
        return type(self)(**known | self.stated(), native=self.native)


#: For each field, its ``label`` and ``unit``, and whether it has an entry for ``each`` channel.
FIELDS = {entry.name: entry.metadata for entry in fields(Metadata) if entry.metadata}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        known = (name for name in STAMP.names or () if not np.isnan(value[name]).all())
        return {name: np.ma.masked_invalid(value[name]).tolist() for name in known}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return value.hex()
    return value.item() if isinstance(value, np.generic) else value


def _restored(name: str, value: Any) -> Any:
    if name == "stamps":
        return stamps(**value)
    if isinstance(value, list | tuple):
        return tuple(_restored(name, entry) for entry in value)
    return bytes.fromhex(value) if FIELDS[name].get("binary") else value


def stamps(**columns: Any) -> np.ndarray | None:
    """`Metadata.stamps` from any of ``time``, ``z``, ``y`` and ``x``, which broadcast."""
    values = {name: np.asarray(column, float) for name, column in columns.items()}
    if all(np.isnan(column).all() for column in values.values()):
        return None
    result = np.full(np.broadcast_shapes(*map(np.shape, values.values())), np.nan, STAMP)
    for name, column in values.items():
        result[name] = column
    return result


def positive(value: Any, unit: float | None = 1.0) -> float | None:
    """A file's number times its ``unit``. Files say "unknown" with nothing, zero or less."""
    try:
        number = float(value) * (unit or 0)
    except (TypeError, ValueError):
        return None
    return float(f"{number:.15g}") if 0 < number < np.inf else None


def magnitude(value: Any, unit: float | None = 1.0) -> float | None:
    """The same for a step, whose sign only says in which order the planes were taken."""
    return positive(value, unit) or positive(value, unit and -unit)


def pair(down: float | None, across: float | None) -> tuple[float, float] | None:
    return (down, across) if down and across else None


def each(values: Iterable[Any]) -> Any:
    """An entry for each channel, or None if none is known."""
    values = tuple(values)
    return values if any(values) else None
