"""The extensions that state the errors of a FITS image, by the names that pipelines give them."""

import re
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
_PARTS = "VAR_POISSON|VAR_RNOISE|VAR_FLAT"
_ERRORS = f"{'|'.join(_POWERS)}|{_PARTS}"


def is_auxiliary(hdu: Any) -> bool:
    """Whether it only says how good another image is."""
    return isinstance(hdu, fits.hdu.base.ExtensionHDU) and bool(
        re.fullmatch(f"(.+[._])?({_ERRORS}|DQ|MASK)", hdu.name.upper())
    )


def errors_of(file: fits.HDUList, index: int, science: bool) -> dict[int, int | None]:
    """The places of an image's errors, with their powers, the best first.

    ``NAME.ERR`` belongs to the image of that name, and a bare ``ERR`` to the ``science`` frame.
    """
    own, found = file[index], {}
    prefix = f"(?:{re.escape(own.name.upper())}[._]){'?' * science}"
    for i, hdu in enumerate(file):
        name = re.fullmatch(f"{prefix}({_ERRORS})", hdu.name.upper())
        if name and i not in (0, index) and hdu.is_image and hdu.ver == own.ver:
            found[i] = name[1]
    order = [*_POWERS, *_PARTS.split("|")]
    return {
        i: _TYPES.get(file[i].header.get("UTYPE"), _POWERS.get(found[i]))
        for i in sorted(found, key=lambda i: order.index(found[i]))
    }


def deviations(values: np.ndarray, power: int) -> np.ndarray:
    """They are infinite or NaN where the file says that a pixel is worthless."""
    with np.errstate(divide="ignore"):
        return values.astype(np.float64).clip(0) ** (1 / power)


def error_header(own: fits.Header, science: bool) -> fits.Header:
    header = fits.Header({"EXTNAME": "ERR" if science else f"{own.get('EXTNAME', 'PRIMARY')}.ERR"})
    header.update({card: own[card] for card in ("EXTVER", "BUNIT") if card in own})
    header["UTYPE"] = "StdDevUncertainty", "one standard deviation"
    return header
