"""The extensions with a FITS image's errors and flags, by the names that pipelines give them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from astropy.io import fits

# The power of the standard deviation that each holds, from the most usual name to the least.
_POWERS = {
    **dict.fromkeys(["ERR", "ERROR", "ERRORS", "UNCERT", "SIGMA", "RMS"], 1),
    **dict.fromkeys(["VAR", "VARIANCE", "STAT"], 2),
    **dict.fromkeys(["IVAR", "INVVAR"], -2),
}
# Astropy's own files say it in the card UTYPE.
_TYPES = {"StdDevUncertainty": 1, "VarianceUncertainty": 2, "InverseVariance": -2}
# Parts of a variance, as in JWST's files. They are not used, but are of the input too.
_PARTS = "VAR_POISSON", "VAR_RNOISE", "VAR_FLAT"
_FLAGS, _WEIGHTS = ("DQ", "MASK"), ("WHT", "WEIGHT")
# The planes of an LSST or Subaru mask that spoil a pixel. Others only say that a source is there.
_BAD_PLANES = "BAD", "SAT", "CR", "INTRP", "NO_DATA"


def is_auxiliary(hdu: Any) -> bool:
    """Whether it only says how good another image is."""
    names = "|".join([*_POWERS, *_PARTS, *_FLAGS, *_WEIGHTS])
    return isinstance(hdu, fits.hdu.base.ExtensionHDU) and bool(
        re.fullmatch(f"(.+[._])?({names})", hdu.name.upper())
    )


def _belonging(
    file: fits.HDUList, index: int, science: bool, names: Sequence[str]
) -> dict[int, str]:
    """The places of an image's extensions of these ``names`` and of its shape, in their order.

    ``NAME.ERR`` belongs to the image of that name, and a bare ``ERR`` to the ``science`` frame.
    """
    image = file[index]
    prefix = f"(?:{re.escape(image.name.upper())}[._]){'?' * science}"
    return {
        i: name
        for name in names
        for i, hdu in enumerate(file)
        if re.fullmatch(prefix + name, hdu.name.upper()) and i not in (0, index)
        if hdu.is_image and (hdu.ver, hdu.shape) == (image.ver, image.shape)
    }


def errors_of(file: fits.HDUList, index: int, science: bool) -> dict[int, int | None]:
    """The places of an image's errors, with their powers, the best first."""
    found = _belonging(file, index, science, [*_POWERS, *_PARTS])
    return {i: _TYPES.get(file[i].header.get("UTYPE"), _POWERS.get(found[i])) for i in found}


def flags_of(file: fits.HDUList, index: int, science: bool) -> dict[int, int]:
    """The places of an image's quality flags, each with the bits that mark a pixel as bad."""

    def bits(header: fits.Header) -> int:
        if file[0].header.get("TELESCOP") == "JWST" or "DATAMODL" in file[0].header:
            return 1  # DO_NOT_USE. The other bits tell of faults that were mended.
        planes = [header[f"MP_{name}"] for name in _BAD_PLANES if f"MP_{name}" in header]
        return sum(1 << plane for plane in planes) or -1

    return {i: bits(file[i].header) for i in _belonging(file, index, science, _FLAGS)}


def weights_of(file: fits.HDUList, index: int, science: bool) -> list[int]:
    """The places of an image's weight maps, as drizzling and stacking programs write them."""
    return list(_belonging(file, index, science, _WEIGHTS))


def deviations(values: np.ndarray, power: int) -> np.ndarray:
    """They are infinite or NaN where the file says that a pixel is worthless."""
    with np.errstate(divide="ignore"):
        return values.astype(np.float64).clip(0) ** (1 / power)


def error_header(own: fits.Header, science: bool) -> fits.Header:
    header = fits.Header({"EXTNAME": "ERR" if science else f"{own.get('EXTNAME', 'PRIMARY')}.ERR"})
    header.update({card: own[card] for card in ("EXTVER", "BUNIT") if card in own})
    header["UTYPE"] = "StdDevUncertainty", "one standard deviation"
    return header


def stated_errors(deviations: np.ndarray, power: int) -> np.ndarray:
    """The inverse of `deviations`."""
    with np.errstate(divide="ignore"):
        return deviations.astype(np.float64) ** power
