"""Writing a FITS file, with the input's other extensions in their places."""

import bz2
import gzip
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from astropy.io import fits

from pnp_sv.io.formats.fits.extensions import (
    ErrorExtension,
    FileLayout,
    from_standard_deviations,
    new_error_extension,
)
from pnp_sv.io.formats.fits.header import header_for, without_value_cards
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import Array, lazy_map, to_numpy, write_values

_COMPRESSED_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


def write(path: Path, image: Image, final_name: str) -> None:
    native = image.metadata.native
    suffix = Path(final_name).suffix.lower()
    if "fits header" not in native:  # An input's header fixes the order of the axes.
        image = image.with_axis_order("QTZCSYX" if image.rows == "Y" else "QTYCSZX")
    header = header_for(image)
    entries, is_science = native.get("fits extensions", FileLayout([None]))
    has_errors = any(isinstance(entry, ErrorExtension) and entry.power for entry in entries)
    if image.uncertainty is not None and not has_errors:
        entries = [*entries, new_error_extension(header, is_science)]
    had_checksum = any(key in native.get("fits header", ()) for key in ("CHECKSUM", "DATASUM"))
    options = {"output_verify": "silentfix+ignore", "checksum": had_checksum}
    tiled = suffix == ".fz"

    def build(entry: ErrorExtension | None, is_first: bool) -> fits.HDUList:
        """Return a complete FITS file that holds just one of the entries."""
        if entry is not None:
            errors = _error_values(image, entry.power)
            return _as_extension(errors, without_value_cards(entry.header), tiled)
        if tiled or not is_first:  # A primary HDU cannot have compressed tiles.
            return _as_extension(image.data, header, tiled)
        primary = fits.PrimaryHDU(to_numpy(image.data), header)
        if len(entries) > 1:
            primary.header.set("EXTEND", True, after=f"NAXIS{primary.header['NAXIS']}")
        return fits.HDUList([primary])

    if len(entries) == 1 and suffix not in _COMPRESSED_OPENERS:
        build(None, is_first=True).writeto(path, **options)
        return
    with _COMPRESSED_OPENERS.get(suffix, open)(path, "wb") as file:
        for i, entry in enumerate(entries):
            if isinstance(entry, np.ndarray):
                write_values(entry, file)
            else:
                hdus = build(entry, is_first=i == 0)
                _append(file, hdus, path.parent, options, with_primary=i == 0)


def _as_extension(data: Array, header: fits.Header, tiled: bool) -> fits.HDUList:
    """Return an empty primary HDU, followed by an extension that holds ``data``."""
    values = to_numpy(data)
    if tiled:
        # Tile compression would otherwise round floats.
        extension = fits.CompImageHDU(values, header, compression_type="GZIP_2", quantize_level=0)
    else:
        extension = fits.ImageHDU(values, header)
    return fits.HDUList([fits.PrimaryHDU(), extension])


def _error_values(image: Image, power: int | None) -> Array:
    """Return the values of an error extension: the image's uncertainty, or else NaN."""
    dtype = np.promote_types(image.data.dtype, np.float32)
    if image.uncertainty is None or power is None:
        return lazy_map(np.broadcast_to(np.nan, image.data.shape), dtype, np.asarray)
    return lazy_map(image.uncertainty, dtype, partial(from_standard_deviations, power=power))


def _append(
    file: IO[bytes],
    hdus: fits.HDUList,
    folder: Path,
    options: dict[str, Any],
    *,
    with_primary: bool,
) -> None:
    """Append the bytes of ``hdus`` to ``file``, with or without their primary header.

    Astropy only writes complete files, so the bytes pass through a temporary one in ``folder``.
    """
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as temporary_folder:
        temporary = Path(temporary_folder, "part")
        hdus.writeto(temporary, **options)
        with temporary.open("rb") as source:
            source.seek(0 if with_primary else len(hdus[0].header.tostring()))
            shutil.copyfileobj(source, file)
