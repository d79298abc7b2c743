"""FITS: plain, with compressed tiles, or inside gzip or bzip2."""

import bz2
import gzip
import shutil
import tempfile
import warnings
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from pnp_sv.io.fits_cards import described, header_for
from pnp_sv.io.fits_errors import deviations, error_header, errors_of, is_auxiliary
from pnp_sv.io.image import MAX_SAMPLES, Image, check_declared, choose
from pnp_sv.io.lazy import loaded_if_small, mapped, pieces, scratch, stored, write_values

_WRAPPERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


class Neighbours(NamedTuple):
    """The bytes of the other extensions, which are written back as they are.

    The image's own errors are not among them. ``science`` says whether it is the file's main one.
    """

    before: np.ndarray
    after: np.ndarray
    science: bool = True


def read(path: Path, array: str | None) -> Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)
        warnings.filterwarnings("error", "File may have been truncated")
        with fits.open(path, memmap=False, do_not_scale_image_data=True) as file:
            index, science = _chosen(file, array)
            own, errors = file[index], errors_of(file, index, science)
            header, uncertainty = own.header.copy(), None
            data, (before, after) = _physical(own, header), _neighbours(file, index, errors)
            for i, power in errors.items():
                if power and uncertainty is None and file[i].shape == data.shape:
                    stated = _physical(file[i], file[i].header.copy())
                    uncertainty = mapped(stated, float, partial(deviations, power=power))
    image = described(data, header, native={"fits neighbours": Neighbours(before, after, science)})
    if uncertainty is None or image.data.shape != data.shape:
        return image
    return replace(image, uncertainty=loaded_if_small(uncertainty))


def _chosen(file: fits.HDUList, array: str | None) -> tuple[int, bool]:
    """The place of the image that is meant, and whether it is a science frame."""
    images = []
    for i, hdu in enumerate(file):
        if hdu.is_image and len(hdu.shape) >= 2:
            check_declared(hdu.shape, float, "Q" * (len(hdu.shape) - 2) + "YX")
            images.append(i)
    names = [hdu.name for hdu in file]
    keys = {names[i] if names[i] and names.count(names[i]) == 1 else str(i): i for i in images}
    # By convention the science frame comes with error and quality frames beside it.
    plain = [i for i in images if not is_auxiliary(file[i])]
    science = [i for i in plain if names[i] == "SCI"] or plain
    known = {str(i): i for i in images}
    if array is None and len(science) == 1:
        return science[0], True
    index = known[array] if array in known else keys[choose(list(keys), array)]
    return index, index in science and (names[index] == "SCI" or index == science[0])


def _physical(hdu: Any, header: fits.Header) -> np.ndarray:
    """BZERO + BSCALE · stored, and NaN for BLANK. Unsigned integers stay integers."""
    bits, zero, scale = header["BITPIX"], header.get("BZERO", 0), header.get("BSCALE", 1)
    blank = header.get("BLANK") if bits > 0 else None
    kind = np.dtype(f"{'f' if bits < 0 else 'u' if bits == 8 else 'i'}{abs(bits) // 8}")
    shifted = bits > 0 and (scale, zero) == (1, -128 if bits == 8 else 2 ** (bits - 1))
    if blank is not None or not (shifted or (scale, zero) == (1, 0)):
        kind = np.promote_types(kind, np.float32)
    elif shifted:
        kind = np.dtype(f"{'i' if bits == 8 else 'u'}{bits // 8}")
    data = scratch(hdu.shape, kind)
    for plane in np.ndindex(hdu.shape[:-2]):
        values = hdu.section[(*plane, slice(None), slice(None))]
        if kind.kind == "f" and (blank, scale, zero) != (None, 1, 0):
            data[plane] = np.where(values == blank, np.nan, values.astype(float) * scale + zero)
        else:
            data[plane] = values.astype(kind) + kind.type(zero)  # Integers wrap round into place.
    return data


def _neighbours(file: fits.HDUList, index: int, without: Collection[int]) -> list[np.ndarray]:
    """The bytes before and after one extension."""
    places = [hdu.fileinfo() for hdu in file]
    spans = {i: (at["hdrLoc"], at["datLoc"] + at["datSpan"]) for i, at in enumerate(places)}
    stream, end = places[0]["file"], spans[len(spans) - 1][1]
    if end > 8 * MAX_SAMPLES:
        raise ValueError(f"it declares {end} bytes; the limit is 2³⁵ values")
    parts = []
    for side in range(index), range(index + 1, len(spans)):
        kept = [spans[i] for i in side if i not in without]
        parts.append(room := scratch([sum(stop - start for start, stop in kept)], np.uint8))
        for start, stop in kept:
            stream.seek(start)
            copy, room = room[: stop - start], room[stop - start :]
            for (span,) in pieces(copy.shape):
                if len(chunk := stream.read(span.stop - span.start)) < span.stop - span.start:
                    raise ValueError("it is truncated inside an extension")
                copy[span] = np.frombuffer(chunk, np.uint8)
    stream.seek(end)
    # Astropy stops in silence at a header that is not whole.
    if (rest := stream.read(8)) and b"XTENSION".startswith(rest):
        raise ValueError("it is truncated or damaged inside the header of an extension")
    return parts


def write(path: Path, image: Image, name: str) -> None:
    meta, suffix = image.metadata, Path(name).suffix.lower()
    if "fits header" not in meta.native:
        image = image.arranged("QTZCSYX" if image.rows == "Y" else "QTYCSZX")
    empty = np.empty(0, np.uint8)
    before, after, science = meta.native.get("fits neighbours", Neighbours(empty, empty))
    checksum = any(card in meta.native.get("fits header", ()) for card in ("CHECKSUM", "DATASUM"))
    data, header = stored(image.data), header_for(image)
    # Compressed without the usual rounding of floats.
    packed = partial(fits.CompImageHDU, compression_type="GZIP_2", quantize_level=0)
    extension = packed if suffix == ".fz" else fits.ImageHDU
    own = (extension if len(before) or suffix == ".fz" else fits.PrimaryHDU)(data, header)
    hdus = fits.HDUList([own] if isinstance(own, fits.PrimaryHDU) else [fits.PrimaryHDU(), own])
    if image.uncertainty is not None:
        errors = stored(mapped(image.uncertainty, np.promote_types(data.dtype, "f4"), np.asarray))
        hdus.append(extension(errors, error_header(header, science)))
    if len(after):
        hdus[0].header.set("EXTEND", True, after=f"NAXIS{hdus[0].header['NAXIS'] or ''}")
    if not (len(before) or len(after) or suffix in _WRAPPERS):
        hdus.writeto(path, output_verify="silentfix+ignore", checksum=checksum)
        return
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        hdus.writeto(
            alone := Path(folder, "own"), output_verify="silentfix+ignore", checksum=checksum
        )
        with alone.open("rb") as own, _WRAPPERS.get(suffix, open)(path, "wb") as file:
            own.seek(len(hdus[0].header.tostring()) if len(before) else 0)
            write_values(before, file)
            shutil.copyfileobj(own, file)
            write_values(after, file)
