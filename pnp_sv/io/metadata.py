"""Everything that a file says about its values, in one form that all formats map to and from."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self

import numpy as np

from pnp_sv.io.exif import remove_gps

#: A stamp says when and where a plane was taken: in seconds from the start, and as the stage's
#: position in µm.
STAMP = np.dtype([("time", float), ("z", float), ("y", float), ("x", float)])

Numbers = tuple[float | None, ...]


class FieldInfo(NamedTuple):
    """How one field of `Metadata` is shown to a person, and how it is stored.

    Attributes:
        per_channel: Whether the field is a tuple with an entry for each channel.
        binary: Whether it holds bytes, which JSON gets as hexadecimal text.
    """

    label: str
    unit: str = ""
    per_channel: bool = False
    binary: bool = False


def _field(label: str, unit: str = "", default: Any = None, **flags: bool) -> Any:
    return field(default=default, metadata={"info": FieldInfo(label, unit, **flags)})


@dataclass(frozen=True, kw_only=True, eq=False)
class Metadata:
    """What a file says about an image. A field, or one channel's entry, is None if it is unknown.

    Attributes:
        pixel_size: A pixel's height and width in µm, at the sample or on the sensor.
        sky_scale: A pixel's height and width on the sky, in arcseconds.
        z_direction: ``"inward"`` if a stack runs from the coverslip into the specimen, or
            ``"outward"`` if it runs towards the coverslip.
        dpi: The horizontal and vertical print resolution, which says nothing about the optics.
        stamps: Each plane's time and stage position. It is an array of `STAMP` with the axes of
            the data, of length 1 within a plane. Unknown entries are NaN.
        modes: How each channel was acquired, such as ``"wide-field"``, ``"confocal"``,
            ``"two-photon"``, ``"STED"`` or ``"transmitted light"``.
        pinholes: Each channel's pinhole diameter in µm, in the instrument's image plane.
        immersion: The refractive index of the objective's immersion medium.
        mosaic: The colour filter array, as the letters of one square tile. They run row by row
            from the array's first pixel.
        row_order: ``"top-down"`` if the first row is the top of the scene, or ``"bottom-up"``.
        white: The value of full brightness, if it is not the integer type's largest, or 1.
        black: The value of darkness, if it is not 0.
        white_balance: Factors for red, green and blue that make the camera's gray neutral.
        srgb: Whether the values are encoded by the sRGB curve.
        curve: Any other transfer curve: the light, from 0 to 1, at evenly spaced values up to
            white.
        colours: The colour in which each channel is displayed, as ``"RRGGBB"``.
        tables: Each channel's colour table, with 256 bytes each of red, green and blue. It
            replaces ``colours`` where the display is not a ramp from black.
        inverted: Whether the lowest value is displayed as white.
        exif: The EXIF tags, as Pillow serialises them. Their orientation is never applied.
        history: One line for each thing that has been done to the image.
        native: Details that only the format of the input can hold, by the name of that format.
    """

    pixel_size: tuple[float, float] | None = _field("pixel size", "µm")
    sky_scale: tuple[float, float] | None = _field("sky scale", "arcsec")
    z_step: float | None = _field("Z step", "µm")
    z_direction: str | None = _field("Z direction")
    time_step: float | None = _field("time step", "s")
    dpi: tuple[float, float] | None = _field("print resolution", "dpi")
    stamps: np.ndarray | None = _field("planes' times and positions")

    channel_names: tuple[str, ...] | None = _field("channel names", per_channel=True)
    modes: tuple[str | None, ...] | None = _field("acquisition modes", per_channel=True)
    excitations: Numbers | None = _field("excitation wavelengths", "µm", per_channel=True)
    emissions: Numbers | None = _field("emission wavelengths", "µm", per_channel=True)
    pinholes: Numbers | None = _field("pinhole diameters", "µm", per_channel=True)
    airy_units: Numbers | None = _field("pinhole sizes", "Airy units", per_channel=True)
    na: float | None = _field("numerical aperture")
    immersion: float | None = _field("immersion index")
    magnification: float | None = _field("magnification")

    mosaic: str | None = _field("mosaic")
    row_order: str | None = _field("row order")
    white: float | None = _field("white level")
    black: float | None = _field("black level")
    white_balance: tuple[float, float, float] | None = _field("white balance")
    srgb: bool = _field("sRGB encoding", default=False)
    curve: tuple[float, ...] | None = _field("transfer curve")

    colours: tuple[str | None, ...] | None = _field("display colours", per_channel=True)
    tables: tuple[bytes, ...] | None = _field("colour tables", per_channel=True, binary=True)
    inverted: bool = _field("inverted display", default=False)
    icc_profile: bytes | None = _field("ICC profile", binary=True)
    exif: bytes | None = _field("EXIF", binary=True)
    history: tuple[str, ...] = _field("history", default=())
    native: dict[str, Any] = field(default_factory=dict)

    def known_fields(self) -> dict[str, Any]:
        """Return the fields that are set, by name, without `native`."""
        values = {name: getattr(self, name) for name in FIELDS}
        return {
            name: value for name, value in values.items() if isinstance(value, np.ndarray) or value
        }

    def record(self, without: Collection[str] = ()) -> dict[str, Any]:
        """Return the known fields as values that JSON can hold.

        A writer stores this record, and names in ``without`` the fields for which its format has
        a standard place.
        """
        known = self.known_fields()
        if self.exif:
            # In a private tag, a GPS position would escape the programs that remove it.
            known["exif"] = remove_gps(self.exif)
        return {name: _to_json(value) for name, value in known.items() if name not in without}

    def with_record(self, record: Mapping[str, Any]) -> Self:
        """Return a copy whose unknown fields are filled in from a `record`."""
        recorded = {
            name: _from_json(name, value)
            for name, value in record.items()
            if name in FIELDS and value is not None
        }
        return type(self)(**(recorded | self.known_fields()), native=self.native)


#: This describes each field of `Metadata` but `native`, by name.
FIELDS: dict[str, FieldInfo] = {
    entry.name: entry.metadata["info"] for entry in fields(Metadata) if entry.metadata
}


def make_stamps(**columns: Any) -> np.ndarray | None:
    """Build `Metadata.stamps` from any of the arrays ``time``, ``z``, ``y`` and ``x``.

    The arrays are broadcast together. The result is None if they are NaN throughout.
    """
    arrays = {name: np.asarray(column, float) for name, column in columns.items()}
    if all(np.isnan(array).all() for array in arrays.values()):
        return None
    shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    stamps = np.full(shape, np.nan, STAMP)
    for name, array in arrays.items():
        stamps[name] = array
    return stamps


def _to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray):  # Only the stamps are an array. Their NaNs become None.
        columns = (name for name in STAMP.names or () if not np.isnan(value[name]).all())
        return {name: np.ma.masked_invalid(value[name]).tolist() for name in columns}
    if isinstance(value, tuple | list):
        return [_to_json(entry) for entry in value]
    if isinstance(value, bytes):
        return value.hex()
    return value.item() if isinstance(value, np.generic) else value


def _from_json(name: str, value: Any) -> Any:
    if name == "stamps":
        return make_stamps(**value)
    if isinstance(value, list | tuple):
        return tuple(_from_json(name, entry) for entry in value)
    return bytes.fromhex(value) if FIELDS[name].binary else value
