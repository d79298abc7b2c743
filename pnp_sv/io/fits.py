"""FITS."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning
from astropy.wcs import WCS

from pnp_sv.io.image import Image, Metadata, check_declared, choose, scratch

# Cards that describe the stored values, and would be wrong for the new ones.
_STALE = ("BZERO", "BSCALE", "BLANK", "DATAMIN", "DATAMAX", "CHECKSUM", "DATASUM")


def read(path: Path, array: str | None) -> Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)
        warnings.filterwarnings("error", "File may have been truncated")
        with fits.open(path, memmap=False) as file:
            for hdu in file:
                if hdu.is_image and len(hdu.shape) >= 2:
                    check_declared(hdu.shape, float, "Q" * (len(hdu.shape) - 2) + "YX")
            names = [hdu.name for hdu in file]
            images = {
                name if name and names.count(name) == 1 else str(i): i
                for i, (name, hdu) in enumerate(zip(names, file, strict=True))
                if hdu.is_image and len(hdu.shape) >= 2
            }
            # By convention the science frame comes with error and quality frames beside it.
            index = images[choose(list(images), array or ("SCI" if "SCI" in images else None))]
            hdu = file[index]
            header = hdu.header.copy()
            first = hdu.section[0]
            data = scratch(hdu.shape, first.dtype.newbyteorder("="))
            for plane in np.ndindex(hdu.shape[:-2]):
                data[plane] = hdu.section[(*plane, slice(None), slice(None))]
            if "BLANK" in header and data.dtype.kind == "u":  # Astropy leaves these as numbers.
                data = np.where(data == header["BLANK"] + header.get("BZERO", 0), np.nan, data)
            others = [None if i == index else other.copy() for i, other in enumerate(file)]
        size, unit = _pixel_size(header)
    metadata = Metadata(pixel_size=size, unit=unit, native={"fits": (header, others)})
    return Image(data, header.get("PNPAXES", "Q" * (data.ndim - 2) + "YX"), metadata)


def _pixel_size(header: Any) -> tuple[Any, str]:
    for card in ("PIXSCALE", "PIXELSCL"):
        if isinstance(header.get(card), int | float) and header[card] > 0:
            return (header[card],) * 2, "arcsec"
    if all(isinstance(header.get(card), int | float) for card in ("YPIXSZ", "XPIXSZ")):
        return (header["YPIXSZ"], header["XPIXSZ"]) if header["XPIXSZ"] > 0 else None, "µm"
    try:
        across, down = WCS(header, naxis=2).celestial.proj_plane_pixel_scales()
        return (down.to_value("arcsec"), across.to_value("arcsec")), "arcsec"
    except (ValueError, LookupError, MemoryError):  # No usable WCS. Its cards are still kept.
        return None, "µm"


def write(path: Path, image: Image, name: str) -> None:
    meta = image.metadata
    header, hdus = meta.native.get("fits", (fits.Header(), [None]))
    header = header.copy()
    if "fits" not in meta.native:
        image = image.arranged("QTZCSYX")
        if meta.pixel_size and meta.unit == "µm":
            header["YPIXSZ"], header["XPIXSZ"] = meta.pixel_size
    for card in _STALE:
        header.remove(card, ignore_missing=True, remove_all=True)
    if set(image.axes) - set("QYX"):
        header["PNPAXES"] = image.axes, "array axes, slowest first"
    for line in meta.history:
        header.add_history(line.encode("unicode_escape").decode())
    kind = fits.PrimaryHDU if hdus[0] is None else fits.ImageHDU
    result = [kind(image.data, header) if hdu is None else hdu for hdu in hdus]
    fits.HDUList(result).writeto(path, output_verify="silentfix+ignore")
