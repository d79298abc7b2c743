"""FITS: plain, with compressed tiles, or inside gzip or bzip2."""

import bz2
import gzip
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from pnp_sv.io.fits_cards import described, header_for
from pnp_sv.io.image import MAX_SAMPLES, Image, check_declared, choose
from pnp_sv.io.lazy import pieces, scratch, stored, write_values

_WRAPPERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


class Neighbours(NamedTuple):
    """The bytes of the other extensions, which are written back as they are."""

    before: np.ndarray
    after: np.ndarray


def read(path: Path, array: str | None) -> Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)
        warnings.filterwarnings("error", "File may have been truncated")
        with fits.open(path, memmap=False, do_not_scale_image_data=True) as file:
            images = []
            for i, hdu in enumerate(file):
                if hdu.is_image and len(hdu.shape) >= 2:
                    check_declared(hdu.shape, float, "Q" * (len(hdu.shape) - 2) + "YX")
                    images.append(i)
            names = [hdu.name for hdu in file]
            keys = [names[i] if names[i] and names.count(names[i]) == 1 else str(i) for i in images]
            # By convention the science frame comes with error and quality frames beside it.
            wanted = array or ("SCI" if "SCI" in keys else None)
            known = dict(zip(map(str, images), images, strict=True))
            index = known[wanted] if wanted in known else images[keys.index(choose(keys, wanted))]
            header = file[index].header.copy()
            data, others = _physical(file[index], header), _neighbours(file, index)
    return described(data, header, native={"fits neighbours": others})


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


def _neighbours(file: fits.HDUList, index: int) -> Neighbours:
    own, last = file[index].fileinfo(), file[-1].fileinfo()
    stream, end = own["file"], last["datLoc"] + last["datSpan"]
    if end > 8 * MAX_SAMPLES:
        raise ValueError(f"it declares {end} bytes; the limit is 2³⁵ values")
    parts = []
    for start, stop in (0, own["hdrLoc"]), (own["datLoc"] + own["datSpan"], end):
        stream.seek(start)
        parts.append(copy := scratch([stop - start], np.uint8))
        for (span,) in pieces(copy.shape):
            if len(chunk := stream.read(span.stop - span.start)) < span.stop - span.start:
                raise ValueError("it is truncated inside an extension")
            copy[span] = np.frombuffer(chunk, np.uint8)
    # Astropy stops in silence at a header that is not whole.
    if (rest := stream.read(8)) and b"XTENSION".startswith(rest):
        raise ValueError("it is truncated or damaged inside the header of an extension")
    return Neighbours(*parts)


def write(path: Path, image: Image, name: str) -> None:
    meta, suffix = image.metadata, Path(name).suffix.lower()
    if "fits header" not in meta.native:
        image = image.arranged("QTZCSYX" if image.rows == "Y" else "QTYCSZX")
    empty = np.empty(0, np.uint8)
    before, after = meta.native.get("fits neighbours", (empty, empty))
    checksum = any(card in meta.native.get("fits header", ()) for card in ("CHECKSUM", "DATASUM"))
    data, header = stored(image.data), header_for(image)
    if suffix == ".fz":  # Without the usual rounding of floats.
        own = fits.CompImageHDU(data, header, compression_type="GZIP_2", quantize_level=0)
    else:
        own = (fits.ImageHDU if len(before) else fits.PrimaryHDU)(data, header)
    hdus = fits.HDUList([own] if isinstance(own, fits.PrimaryHDU) else [fits.PrimaryHDU(), own])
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
