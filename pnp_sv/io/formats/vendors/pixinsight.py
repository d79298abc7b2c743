"""PixInsight's XISF, through ``xisf``. Its keywords become a FITS header."""

import math
import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
import xisf
from astropy.io import fits

from pnp_sv.base.notes import note
from pnp_sv.io.formats.fits.header import image_from_header
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import lazy_from_frames
from pnp_sv.io.limits import TRUNCATED, check_declared
from pnp_sv.io.parsing import pair_or_none, positive_or_none
from pnp_sv.io.selection import choose_scene

# These cards described the array in the FITS file from which the XISF file was made.
_LAYOUT_CARD = re.compile(r"SIMPLE|XTENSION|BITPIX|NAXIS\d*|EXTEND|BZERO|BSCALE|END")
# These cards make up a world coordinate system (WCS), which a new astrometric solution replaces.
_WCS_CARD = re.compile(
    r"C(TYPE|RVAL|RPIX|DELT|ROTA|UNIT)[12]|(CD|PC|PV)[12]_\d+|L(ON|AT)POLE|[AB]P?_(ORDER|\d+_\d+)"
)
_PROJECTION_CODES = {
    "Gnomonic": "TAN",
    "Stereographic": "STG",
    "Orthographic": "SIN",
    "ZenithalEqualArea": "ZEA",
    "PlateCarree": "CAR",
    "Mercator": "MER",
    "HammerAitoff": "AIT",
}


def read(path: Path, array_name: str | None) -> Image:
    file = xisf.XISF(str(path))
    descriptions = file.get_images_metadata()
    index = choose_scene([description.get("id") for description in descriptions], array_name)
    description = descriptions[index]
    element = file.get_metadata_xml().findall("{*}Image")[index]
    width, height, samples = description["geometry"]
    colour_space = description.get("colorSpace", "Gray")
    if colour_space not in ("Gray", "RGB"):
        raise ValueError(f"its colours are {colour_space}; convert it to gray or RGB")
    # Any sample beyond those of the colour space is alpha.
    shape = (height, width) if samples == 1 else (samples, height, width)
    axes = "YX" if samples == 1 else "SYX"
    check_declared(shape, description["dtype"], axes)
    _check_sizes(path, description, math.prod(shape) * description["dtype"].itemsize)

    def read_all(_: tuple[int, ...]) -> np.ndarray:
        # The library takes every file to be little-endian, and to hold one plane after another.
        values = file.read_image(index, "channels_first")
        if description.get("byteOrder") == "big":
            values = values.byteswap()
        if description.get("pixelStorage") == "Normal":  # The samples are interleaved.
            return np.moveaxis(values.reshape(height, width, samples), -1, 0)
        return values

    data = lazy_from_frames(shape, description["dtype"], 0, read_all)
    properties = {name: entry.get("value") for name, entry in description["XISFProperties"].items()}
    pixel_size = pair_or_none(
        positive_or_none(properties.get("Instrument:Sensor:YPixelSize")),
        positive_or_none(properties.get("Instrument:Sensor:XPixelSize")),
    )
    header = _keywords_header(element)
    header["ROWORDER"] = "TOP-DOWN"  # XISF has no other order, whatever a copied card says.
    _add_wcs(header, properties, path)
    return image_from_header(data, header, axes, pixel_size=pixel_size, mosaic=_mosaic(element))


def _check_sizes(path: Path, description: dict[str, Any], nbytes: int) -> None:
    """Refuse data that would unpack to another size than ``nbytes``, or that end after the file."""
    if "compression" in description and description["compression"][1] != nbytes:
        raise ValueError("it declares another number of bytes than its pixels need")
    storage, *offset_and_length = description["location"]
    if storage == "attachment" and sum(offset_and_length) > path.stat().st_size:
        raise ValueError(TRUNCATED)


def _mosaic(element: Element) -> str | None:
    filters = element.find("{*}ColorFilterArray")
    if filters is None or filters.get("width") != filters.get("height"):
        return None
    return filters.get("pattern")


def _keywords_header(element: Element) -> fits.Header:
    header = fits.Header()
    for keyword in element.findall("{*}FITSKeyword"):
        name, value, comment = (
            keyword.get(key, "").encode("unicode_escape").decode().strip()
            for key in ("name", "value", "comment")
        )
        if name in ("HISTORY", "COMMENT"):
            header[name] = comment or value
        elif name and not _LAYOUT_CARD.fullmatch(name):
            # The value is text in FITS's notation, which Astropy parses as part of a card.
            card = fits.Card.fromstring(f"VALUE   = {value}")
            card.verify("silentfix+ignore")
            header.append((name, card.value, comment))
    return header


def _add_wcs(header: fits.Header, properties: dict[str, Any], path: Path) -> None:
    """Write the linear part of any astrometric solution into ``header``, as the cards of a WCS."""
    prefix = "AstrometricSolution:"
    solution = {
        name.partition(prefix)[2]: value for name, value in properties.items() if prefix in name
    }
    if "LinearTransformationMatrix" not in solution:
        return
    projection = solution.get("ProjectionSystem") or "Gnomonic"
    if projection not in _PROJECTION_CODES:
        note(f"{path}: its astrometric solution is left out, since {projection} is not known")
        return
    if any("Spline" in name or "Distortion" in name for name in solution):
        note(f"{path}: of its astrometric solution, the WCS has all but the distortion")
    for name in set(filter(_WCS_CARD.fullmatch, header)):
        header.remove(name, remove_all=True)
    for i, axis in enumerate(["RA---", "DEC--"]):
        header[f"CTYPE{i + 1}"] = axis + _PROJECTION_CODES[projection]
        header[f"CRVAL{i + 1}"] = float(solution["ReferenceCelestialCoordinates"][i])
        # The centre of the first pixel is at 0.5 in XISF, and at 1 in FITS.
        header[f"CRPIX{i + 1}"] = float(solution["ReferenceImageCoordinates"][i]) + 0.5
    for (i, j), degrees in np.ndenumerate(solution["LinearTransformationMatrix"]):
        header[f"CD{i + 1}_{j + 1}"] = float(degrees)
    if (reference := solution.get("ReferenceNativeCoordinates")) is not None:
        header["PV1_1"], header["PV1_2"] = map(float, reference)
    if (pole := solution.get("CelestialPoleNativeCoordinates")) is not None:
        header["LONPOLE"], header["LATPOLE"] = map(float, pole)
    observed_system = properties.get("Observation:CelestialReferenceSystem")
    header["RADESYS"] = solution.get("CelestialReferenceSystem") or observed_system or "ICRS"
