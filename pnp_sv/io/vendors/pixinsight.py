"""PixInsight's XISF, through ``xisf``."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import xisf
from astropy.io import fits

from pnp_sv.base.notes import note
from pnp_sv.io.fits_cards import described
from pnp_sv.io.image import Image, check_declared, choose_scene
from pnp_sv.io.lazy import by_frames
from pnp_sv.io.metadata import pair, positive

# Cards that described the array of the FITS file which this one was made from.
_LAYOUT = r"SIMPLE|XTENSION|BITPIX|NAXIS\d*|EXTEND|BZERO|BSCALE|END"
# The cards of an earlier astrometric solution, and FITS's code for each projection of a new one.
_WCS = (
    r"C(TYPE|RVAL|RPIX|DELT|ROTA|UNIT)[12]|(CD|PC|PV)[12]_\d+|L(ON|AT)POLE|[AB]P?_(ORDER|\d+_\d+)"
)
_PROJECTIONS = {"Gnomonic": "TAN", "Stereographic": "STG", "Orthographic": "SIN"}
_PROJECTIONS |= {"ZenithalEqualArea": "ZEA", "PlateCarree": "CAR", "Mercator": "MER"}
_PROJECTIONS |= {"HammerAitoff": "AIT"}


def read(path: Path, array: str | None) -> Image:
    file = xisf.XISF(str(path))
    images = file.get_images_metadata()
    index = choose_scene([image.get("id") for image in images], array)
    about, node = images[index], file.get_metadata_xml().findall("{*}Image")[index]
    (width, height, count), space = about["geometry"], about.get("colorSpace", "Gray")
    if space not in ("Gray", "RGB"):
        raise ValueError(f"its colours are {space}; convert it to gray or RGB")
    # Any channel beyond those of the colour space is alpha.
    shape, axes = ((height, width), "YX") if count == 1 else ((count, height, width), "SYX")
    check_declared(shape, about["dtype"], axes)
    size = math.prod(shape) * about["dtype"].itemsize
    if about.get("compression", (None, size))[1] != size:
        raise ValueError("it declares another number of bytes than its pixels need")
    if about["location"][0] == "attachment" and sum(about["location"][1:]) > path.stat().st_size:
        raise ValueError("it is truncated: its header declares more data than the file holds")

    def whole(at: tuple[int, ...]) -> np.ndarray:
        """The reader takes every file to be little-endian, and to hold one plane after another."""
        values = file.read_image(index, "channels_first")
        values = values.byteswap() if about.get("byteOrder") == "big" else values
        if about.get("pixelStorage") == "Normal":
            return np.moveaxis(values.reshape(height, width, count), -1, 0)
        return values

    filters = node.find("{*}ColorFilterArray")
    square = filters is not None and filters.get("width") == filters.get("height")
    properties = {name: entry.get("value") for name, entry in about["XISFProperties"].items()}
    pitch = (positive(properties.get(f"Instrument:Sensor:{axis}PixelSize")) for axis in "YX")
    data = by_frames(shape, about["dtype"], 0, whole)
    mosaic = filters.get("pattern") if square else None
    header = _header(node)
    header["ROWORDER"] = "TOP-DOWN"  # The format has no other, whatever a copied card says.
    _add_solution(header, properties, path)
    return described(data, header, axes, pixel_size=pair(*pitch), mosaic=mosaic)


def _header(node: Any) -> fits.Header:
    header = fits.Header()
    for keyword in node.findall("{*}FITSKeyword"):
        name, value, comment = (
            keyword.get(key, "").encode("unicode_escape").decode().strip()
            for key in ("name", "value", "comment")
        )
        if name in ("HISTORY", "COMMENT"):
            header[name] = comment or value
        elif name and not re.fullmatch(_LAYOUT, name):
            card = fits.Card.fromstring(f"VALUE   = {value}")
            card.verify("silentfix+ignore")
            header.append((name, card.value, comment))
    return header


def _add_solution(header: fits.Header, properties: dict[str, Any], path: Path) -> None:
    """Write the linear part of any astrometric solution as the cards of a WCS."""
    prefix = "AstrometricSolution:"
    solution = {name.partition(prefix)[2]: v for name, v in properties.items() if prefix in name}
    if "LinearTransformationMatrix" not in solution:
        return
    projection = solution.get("ProjectionSystem") or "Gnomonic"
    if projection not in _PROJECTIONS:
        note(f"{path}: its astrometric solution is left out, since {projection} is not known")
        return
    if any("Spline" in name or "Distortion" in name for name in solution):
        note(f"{path}: of its astrometric solution, the WCS has all but the distortion")
    for name in set(filter(re.compile(_WCS).fullmatch, header)):
        header.remove(name, remove_all=True)
    for i, axis in enumerate(["RA---", "DEC--"]):
        header[f"CTYPE{i + 1}"] = axis + _PROJECTIONS[projection]
        header[f"CRVAL{i + 1}"] = float(solution["ReferenceCelestialCoordinates"][i])
        # The centre of the first pixel is at 0.5 in XISF, and at 1 in FITS.
        header[f"CRPIX{i + 1}"] = float(solution["ReferenceImageCoordinates"][i]) + 0.5
    for (i, j), degrees in np.ndenumerate(solution["LinearTransformationMatrix"]):
        header[f"CD{i + 1}_{j + 1}"] = float(degrees)
    if (native := solution.get("ReferenceNativeCoordinates")) is not None:
        header["PV1_1"], header["PV1_2"] = map(float, native)
    if (pole := solution.get("CelestialPoleNativeCoordinates")) is not None:
        header["LONPOLE"], header["LATPOLE"] = map(float, pole)
    system = properties.get("Observation:CelestialReferenceSystem")
    header["RADESYS"] = solution.get("CelestialReferenceSystem") or system or "ICRS"
