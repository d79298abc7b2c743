"""FITS: plain, with compressed tiles, or inside gzip or bzip2."""

import bz2
import gzip
import shutil
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from pnp_sv.base.notes import note
from pnp_sv.io import fits_errors
from pnp_sv.io.fits_cards import described, for_new_values, header_for, printable
from pnp_sv.io.image import MAX_SAMPLES, Image, check_declared, choose
from pnp_sv.io.lazy import Array, mapped, pieces, scratch, stored, write_values

_WRAPPERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


class Errors(NamedTuple):
    """An extension that held the image's errors: a result has its own there, or else NaN.

    ``power`` is that of the standard deviation which it holds. It is None for a part of the error.
    """

    header: fits.Header
    power: int | None


class Extensions(NamedTuple):
    """All that a file holds, in its order. Programs find an extension by its place or its name.

    Attributes:
        parts: None for the image itself, its `Errors`, and the bytes of each other extension.
        science: Whether the image is the file's main one.
    """

    parts: list[np.ndarray | Errors | None]
    science: bool = True


def read(path: Path, array: str | None) -> Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)
        warnings.filterwarnings("error", "File may have been truncated")
        with fits.open(path, memmap=False, do_not_scale_image_data=True) as file:
            index, science = _chosen(file, array)
            data, errors = _physical(file[index]), fits_errors.errors_of(file, index, science)
            uncertainty = None
            if best := next((i for i, power in errors.items() if power), None):
                deviations = partial(fits_errors.deviations, power=errors[best] or 1)
                uncertainty = mapped(_physical(file[best]), float, deviations)
            weights = _weights(file, index, science, data, graded=uncertainty is None)
            extensions = Extensions(_parts(file, index, errors), science)
            header = printable(file[index].header)
    image = described(data, header, native={"fits extensions": extensions})
    return replace(image, uncertainty=uncertainty, weights=weights)


def _weights(
    file: fits.HDUList, index: int, science: bool, data: np.ndarray, *, graded: bool
) -> Array | None:
    """0 where the file flags a pixel. A weight map is only ``graded`` if there are no errors."""
    flags = fits_errors.flags_of(file, index, science)
    maps = fits_errors.weights_of(file, index, science)
    if not (flags or maps):
        return None
    weights = scratch(data.shape, np.float32)
    weights[...] = 1
    for i in *maps, *flags:
        stated, lit, spoiled = _physical(file[i]), 0, 0

        def factor(box: Any, i: int = i, stated: np.ndarray = stated) -> np.ndarray:
            values = np.nan_to_num(stated[box], nan=i in flags, posinf=0)
            if i in flags:
                return np.ceil(values).astype(np.int64) & flags[i] == 0
            return values.clip(0) if graded else values > 0

        for box in pieces(data.shape):
            has_light = np.nan_to_num(data[box]) != 0
            lit += int(has_light.sum())
            spoiled += int((has_light & (factor(box) == 0)).sum())
        # Some programs write 1 for a good pixel, and some write an extension that they never fill.
        if spoiled == lit or (file[i].name.upper().endswith("MASK") and spoiled > lit / 2):
            note(
                f"{file.filename()}: its {file[i].name} is not used, since it would leave out most "
                "of the image; if it marks the good pixels, give it as --mask"
            )
            continue
        for box in pieces(data.shape):
            weights[box] *= factor(box)
    return weights


def _chosen(file: fits.HDUList, array: str | None) -> tuple[int, bool]:
    """The place of the image that is meant, and whether it is a science frame."""
    images = []
    for i, hdu in enumerate(file):
        if hdu.is_image and len(hdu.shape) >= 2:
            check_declared(hdu.shape, float, "Q" * (len(hdu.shape) - 2) + "YX")
            images.append(i)
    names = [hdu.name for hdu in file]
    versions = [f"{hdu.name},{hdu.ver}" for hdu in file]

    def label(i: int) -> str:
        unique = (kind[i] for kind in (names, versions) if names[i] and kind.count(kind[i]) == 1)
        return next(unique, str(i))

    keys = {label(i): i for i in images}
    # By convention the science frame comes with error and quality frames beside it.
    plain = [i for i in images if not fits_errors.is_auxiliary(file[i])]
    science = [i for i in plain if names[i] == "SCI"] or plain
    known = {name: i for i in reversed(images) for name in (str(i), label(i), versions[i])}
    if array is None and len(science) == 1:
        return science[0], True
    wanted = (array or "").upper().replace(" ", "")
    index = known[wanted] if wanted in known else keys[choose(list(keys), array)]
    return index, index in science and (names[index] == "SCI" or index == science[0])


def _physical(hdu: Any) -> np.ndarray:
    """BZERO + BSCALE · stored, and NaN for BLANK. Unsigned integers stay integers."""
    header = hdu.header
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


def _parts(
    file: fits.HDUList, index: int, errors: dict[int, int | None]
) -> list[np.ndarray | Errors | None]:
    """Those of `Extensions`."""
    places = [hdu.fileinfo() for hdu in file]
    spans = [(at["hdrLoc"], at["datLoc"] + at["datSpan"]) for at in places]
    stream, end = places[0]["file"], spans[-1][1]
    if end > 8 * MAX_SAMPLES:
        raise ValueError(f"it declares {end} bytes; the limit is 2³⁵ values")
    copied = {i: span for i, span in enumerate(spans) if i != index and i not in errors}
    room = scratch([sum(stop - start for start, stop in copied.values())], np.uint8)
    parts: list[np.ndarray | Errors | None] = [None] * len(spans)
    for i, power in errors.items():
        parts[i] = Errors(printable(file[i].header), power)
    for i, (start, stop) in copied.items():
        stream.seek(start)
        copy, room = room[: stop - start], room[stop - start :]
        for (span,) in pieces(copy.shape):
            if len(chunk := stream.read(span.stop - span.start)) < span.stop - span.start:
                raise ValueError("it is truncated inside an extension")
            copy[span] = np.frombuffer(chunk, np.uint8)
        parts[i] = copy
    stream.seek(end)
    # Astropy stops in silence at a header that is not whole.
    if (rest := stream.read(8)) and b"XTENSION".startswith(rest):
        raise ValueError("it is truncated or damaged inside the header of an extension")
    return parts


def write(path: Path, image: Image, name: str) -> None:
    meta, suffix = image.metadata, Path(name).suffix.lower()
    if "fits header" not in meta.native:
        image = image.arranged("QTZCSYX" if image.rows == "Y" else "QTYCSZX")
    parts, science = meta.native.get("fits extensions", Extensions([None]))
    checksum = any(card in meta.native.get("fits header", ()) for card in ("CHECKSUM", "DATASUM"))
    header = header_for(image)
    has_room = any(isinstance(part, Errors) and part.power for part in parts)
    if image.uncertainty is not None and not has_room:
        parts = [*parts, Errors(fits_errors.error_header(header, science), 1)]
    # Compressed without the usual rounding of floats.
    packed = partial(fits.CompImageHDU, compression_type="GZIP_2", quantize_level=0)
    extension = packed if suffix == ".fz" else fits.ImageHDU

    def hdus(part: Errors | None, first: bool) -> fits.HDUList:
        if part is not None:
            values = stored(_errors(image, part.power))
            return fits.HDUList([fits.PrimaryHDU(), extension(values, for_new_values(part.header))])
        if not first or suffix == ".fz":
            return fits.HDUList([fits.PrimaryHDU(), extension(stored(image.data), header)])
        primary = fits.PrimaryHDU(stored(image.data), header)
        if len(parts) > 1:
            primary.header.set("EXTEND", True, after=f"NAXIS{primary.header['NAXIS']}")
        return fits.HDUList([primary])

    options = {"output_verify": "silentfix+ignore", "checksum": checksum}
    if len(parts) == 1 and suffix not in _WRAPPERS:
        hdus(None, first=True).writeto(path, **options)
        return
    with _WRAPPERS.get(suffix, open)(path, "wb") as file:
        for i, part in enumerate(parts):
            if isinstance(part, np.ndarray):
                write_values(part, file)
            else:
                _append(file, hdus(part, first=i == 0), path.parent, options, whole=i == 0)


def _errors(image: Image, power: int | None) -> Array:
    dtype = np.promote_types(image.data.dtype, np.float32)
    if image.uncertainty is None or power is None:
        return mapped(np.broadcast_to(np.nan, image.data.shape), dtype, np.asarray)
    return mapped(image.uncertainty, dtype, partial(fits_errors.stated_errors, power=power))


def _append(
    file: IO[bytes], hdus: fits.HDUList, folder: Path, options: dict[str, Any], *, whole: bool
) -> None:
    """Astropy writes only whole files, so an extension comes after an empty primary header."""
    with tempfile.TemporaryDirectory(prefix=".", dir=folder) as temporary:
        hdus.writeto(alone := Path(temporary, "part"), **options)
        with alone.open("rb") as written:
            written.seek(0 if whole else len(hdus[0].header.tostring()))
            shutil.copyfileobj(written, file)
