"""The extensions that hold an image's errors, flags and weights, by their conventional names."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from astropy.io import fits

# An error extension holds this power of the standard deviation. Earlier names are preferred.
_POWER_BY_NAME = {
    **dict.fromkeys(["ERR", "ERROR", "ERRORS", "UNCERT", "SIGMA", "RMS"], 1),
    **dict.fromkeys(["VAR", "VARIANCE", "STAT"], 2),
    **dict.fromkeys(["IVAR", "INVVAR"], -2),
}
# Astropy states the kind of error in the card UTYPE, which wins over the extension's name.
_POWER_BY_UTYPE = {"StdDevUncertainty": 1, "VarianceUncertainty": 2, "InverseVariance": -2}
# JWST's files split the variance into these terms. They are not used, and do not hold for a result.
_VARIANCE_TERM_NAMES = "VAR_POISSON", "VAR_RNOISE", "VAR_FLAT"
_FLAG_NAMES = "DQ", "MASK"
_WEIGHT_NAMES = "WHT", "WEIGHT"

# JWST's other flags record defects that its pipeline has already corrected.
_JWST_DO_NOT_USE = 1
# These bits of an LSST or Subaru mask spoil a pixel. Others only say that a source is there.
_LSST_BAD_BITS = "BAD", "SAT", "CR", "INTRP", "NO_DATA"
_ALL_BITS = -1


class ErrorExtension(NamedTuple):
    """An extension that held the input's errors. A result has its uncertainty there, or NaN.

    ``power`` is the power of the standard deviation that it holds, such as 2 for a variance. It is
    None for an extension with only one term of the variance.
    """

    header: fits.Header
    power: int | None


class FileLayout(NamedTuple):
    """What a writer needs to put a result in the place of the image that was read.

    Attributes:
        hdus: An entry for each HDU, in order. It is None for the image itself, an `ErrorExtension`
            for its errors, and the raw bytes of anything else.
        is_science: Whether the image is the file's main one.
    """

    hdus: list[np.ndarray | ErrorExtension | None]
    is_science: bool = True


def is_auxiliary(hdu: Any) -> bool:
    """Whether ``hdu`` holds the errors, flags or weights of another image."""
    names = "|".join([*_POWER_BY_NAME, *_VARIANCE_TERM_NAMES, *_FLAG_NAMES, *_WEIGHT_NAMES])
    is_extension = isinstance(hdu, fits.hdu.base.ExtensionHDU)
    return is_extension and bool(re.fullmatch(f"(.+[._])?({names})", hdu.name.upper()))


def find_errors(file: fits.HDUList, index: int, is_science: bool) -> dict[int, int | None]:
    """Map the index of each error extension of HDU ``index`` to its power, the preferred first."""
    names = _find_extensions(file, index, is_science, [*_POWER_BY_NAME, *_VARIANCE_TERM_NAMES])
    return {
        i: _POWER_BY_UTYPE.get(file[i].header.get("UTYPE"), _POWER_BY_NAME.get(name))
        for i, name in names.items()
    }


def find_flags(file: fits.HDUList, index: int, is_science: bool) -> dict[int, int]:
    """Map the index of each flag extension of HDU ``index`` to the bits that mark a bad pixel."""

    def bad_bits(header: fits.Header) -> int:
        if file[0].header.get("TELESCOP") == "JWST" or "DATAMODL" in file[0].header:
            return _JWST_DO_NOT_USE
        bits = [header[f"MP_{name}"] for name in _LSST_BAD_BITS if f"MP_{name}" in header]
        return sum(1 << bit for bit in bits) or _ALL_BITS

    indices = _find_extensions(file, index, is_science, _FLAG_NAMES)
    return {i: bad_bits(file[i].header) for i in indices}


def find_weights(file: fits.HDUList, index: int, is_science: bool) -> list[int]:
    """List the weight maps of HDU ``index``, which drizzling and stacking programs write."""
    return list(_find_extensions(file, index, is_science, _WEIGHT_NAMES))


def _find_extensions(
    file: fits.HDUList, index: int, is_science: bool, names: Sequence[str]
) -> dict[int, str]:
    """Map the index of each extension of HDU ``index`` to its entry in ``names``, in that order.

    ``NAME.ERR`` and ``NAME_ERR`` belong to the image called ``NAME``, and a bare ``ERR`` to the
    science image. The shape and the version must match too.
    """
    image = file[index]
    prefix = f"{re.escape(image.name.upper())}[._]"
    if is_science:
        prefix = f"(?:{prefix})?"
    return {
        i: name
        for name in names
        for i, hdu in enumerate(file)
        if re.fullmatch(prefix + name, hdu.name.upper()) and i not in (0, index)
        if hdu.is_image and (hdu.ver, hdu.shape) == (image.ver, image.shape)
    }


def to_standard_deviations(errors: np.ndarray, power: int) -> np.ndarray:
    """Undo an error extension's ``power``. A worthless pixel gets infinity or NaN."""
    with np.errstate(divide="ignore"):
        return errors.astype(np.float64).clip(0) ** (1 / power)


def from_standard_deviations(deviations: np.ndarray, power: int) -> np.ndarray:
    """Return the values that an error extension of this ``power`` holds."""
    with np.errstate(divide="ignore"):
        return deviations.astype(np.float64) ** power


def new_error_extension(image_header: fits.Header, is_science: bool) -> ErrorExtension:
    """Describe an extension of standard deviations, for an image whose file had none."""
    name = "ERR" if is_science else f"{image_header.get('EXTNAME', 'PRIMARY')}.ERR"
    header = fits.Header({"EXTNAME": name})
    header.update({key: image_header[key] for key in ("EXTVER", "BUNIT") if key in image_header})
    header["UTYPE"] = "StdDevUncertainty", "one standard deviation"
    return ErrorExtension(header, power=1)
