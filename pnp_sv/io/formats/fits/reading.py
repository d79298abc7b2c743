"""Reading an image from a FITS file, with its errors, flags and weights."""

import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from astropy.io import fits
from astropy.utils.exceptions import AstropyWarning

from pnp_sv.base.notes import note
from pnp_sv.io.axes import gray_stack_axes
from pnp_sv.io.formats.fits import extensions
from pnp_sv.io.formats.fits.extensions import ErrorExtension, FileLayout
from pnp_sv.io.formats.fits.header import image_from_header, printable_copy
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import Array, chunk_boxes, lazy_map, scratch_array
from pnp_sv.io.limits import MAX_VALUES, check_declared
from pnp_sv.io.selection import choose_array


def read(path: Path, array_name: str | None) -> Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", AstropyWarning)
        warnings.filterwarnings("error", "File may have been truncated")
        with fits.open(path, memmap=False, do_not_scale_image_data=True) as file:
            index, is_science = _choose_hdu(file, array_name)
            data = _physical_values(file[index])
            error_powers = extensions.find_errors(file, index, is_science)
            uncertainty = _read_uncertainty(file, error_powers)
            # Errors already weigh the pixels, so a weight map then only says which to leave out.
            weights = _read_weights(file, index, is_science, data, binary=uncertainty is not None)
            layout = FileLayout(_copy_other_hdus(file, index, error_powers), is_science)
            header = printable_copy(file[index].header)
    image = image_from_header(data, header, native={"fits extensions": layout})
    return replace(image, uncertainty=uncertainty, weights=weights)


def _choose_hdu(file: fits.HDUList, array_name: str | None) -> tuple[int, bool]:
    """Return the index of the image that is meant, and whether it is a science image.

    An HDU can be asked for by its index, by its name, or by ``NAME,VERSION``.
    """
    images = []
    for i, hdu in enumerate(file):
        if hdu.is_image and len(hdu.shape) >= 2:
            check_declared(hdu.shape, float, gray_stack_axes(len(hdu.shape)))
            images.append(i)
    names = [hdu.name for hdu in file]
    versioned_names = [f"{hdu.name},{hdu.ver}" for hdu in file]

    def unique_label(i: int) -> str:
        for labels in names, versioned_names:
            if names[i] and labels.count(labels[i]) == 1:
                return labels[i]
        return str(i)

    # By convention the science image is called SCI, and has errors and flags beside it.
    candidates = [i for i in images if not extensions.is_auxiliary(file[i])]
    science = [i for i in candidates if names[i] == "SCI"] or candidates
    if array_name is None and len(science) == 1:
        return science[0], True

    by_label = {unique_label(i): i for i in images}
    by_any_spelling = {
        spelling: i
        for i in reversed(images)  # The first HDU wins a spelling that several share.
        for spelling in (str(i), unique_label(i), versioned_names[i])
    }
    index = by_any_spelling.get((array_name or "").upper().replace(" ", ""))
    if index is None:
        index = by_label[choose_array(list(by_label), array_name)]
    return index, index in science and (names[index] == "SCI" or index == science[0])


def _physical_values(hdu: Any) -> np.ndarray:
    """Return BZERO + BSCALE × the stored values, with NaN for BLANK.

    FITS has no uint16, uint32 or int8. It stores them with an offset in BZERO, and they stay
    integers here.
    """
    header = hdu.header
    bits = header["BITPIX"]  # This is negative for floats.
    zero = header.get("BZERO", 0)
    scale = header.get("BSCALE", 1)
    blank = header.get("BLANK") if bits > 0 else None
    is_unscaled = (blank, scale, zero) == (None, 1, 0)

    if bits < 0:
        dtype = np.dtype(f"float{-bits}")
    else:
        dtype = np.dtype("uint8" if bits == 8 else f"int{bits}")
    sign_offset = -128 if bits == 8 else 2 ** (bits - 1)
    if bits > 0 and (blank, scale, zero) == (None, 1, sign_offset):
        dtype = np.dtype("int8" if bits == 8 else f"uint{bits}")
    elif not is_unscaled:
        dtype = np.promote_types(dtype, np.float32)

    data = scratch_array(hdu.shape, dtype)
    for plane in np.ndindex(hdu.shape[:-2]):
        stored = hdu.section[(*plane, slice(None), slice(None))]
        if dtype.kind == "f" and not is_unscaled:
            data[plane] = np.where(stored == blank, np.nan, stored.astype(float) * scale + zero)
        else:
            # The cast and the sum both wrap around, which gives the right value in the new type.
            data[plane] = stored.astype(dtype) + dtype.type(zero)
    return data


def _read_uncertainty(file: fits.HDUList, error_powers: dict[int, int | None]) -> Array | None:
    """Return standard deviations from the first extension that holds the complete error."""
    for i, power in error_powers.items():
        if power:
            convert = partial(extensions.to_standard_deviations, power=power)
            return lazy_map(_physical_values(file[i]), float, convert)
    return None


def _read_weights(
    file: fits.HDUList, index: int, is_science: bool, data: np.ndarray, *, binary: bool
) -> Array | None:
    """Return the product of the image's weight maps, with 0 wherever a pixel is flagged.

    With ``binary``, every positive weight counts as 1.
    """
    flag_bits = extensions.find_flags(file, index, is_science)
    weight_maps = extensions.find_weights(file, index, is_science)
    if not (flag_bits or weight_maps):
        return None
    weights = scratch_array(data.shape, np.float32)
    weights[...] = 1
    for i in *weight_maps, *flag_bits:
        if i in flag_bits:
            convert = partial(_weights_from_flags, bad_bits=flag_bits[i])
        else:
            convert = partial(_weights_from_map, binary=binary)
        factors = _physical_values(file[i])
        signal_pixels = 0
        excluded_pixels = 0
        for box in chunk_boxes(data.shape):
            has_signal = np.nan_to_num(data[box]) != 0
            signal_pixels += int(has_signal.sum())
            excluded_pixels += int((has_signal & (convert(factors[box]) == 0)).sum())
        # Some programs write an extension that they never fill, and some write 1 for a good pixel.
        is_inverted = file[i].name.upper().endswith("MASK") and excluded_pixels > signal_pixels / 2
        if excluded_pixels == signal_pixels or is_inverted:
            note(
                f"{file.filename()}: its {file[i].name} is not used, since it would leave out most "
                "of the image; if it marks the good pixels, give it as --mask"
            )
            continue
        for box in chunk_boxes(data.shape):
            weights[box] *= convert(factors[box])
    return weights


def _weights_from_flags(flags: np.ndarray, bad_bits: int) -> np.ndarray:
    """Return False where any of the ``bad_bits`` is set. A flag of NaN counts as 1."""
    integers = np.ceil(np.nan_to_num(flags, nan=1, posinf=0)).astype(np.int64)
    return (integers & bad_bits) == 0


def _weights_from_map(weight_map: np.ndarray, binary: bool) -> np.ndarray:
    weights = np.nan_to_num(weight_map, nan=0, posinf=0)
    return weights > 0 if binary else weights.clip(0)


def _copy_other_hdus(
    file: fits.HDUList, index: int, error_powers: dict[int, int | None]
) -> list[np.ndarray | ErrorExtension | None]:
    """Return `FileLayout.hdus` for the image in HDU ``index``, and check the end of the file."""
    locations = [hdu.fileinfo() for hdu in file]
    byte_ranges = [(at["hdrLoc"], at["datLoc"] + at["datSpan"]) for at in locations]
    stream = locations[0]["file"]
    end = byte_ranges[-1][1]
    if end > 8 * MAX_VALUES:  # No value has more than 8 bytes.
        raise ValueError(f"it declares {end} bytes; the limit is 2³⁵ values")

    hdus: list[np.ndarray | ErrorExtension | None] = [None] * len(byte_ranges)
    for i, power in error_powers.items():
        hdus[i] = ErrorExtension(printable_copy(file[i].header), power)
    others = {i: span for i, span in enumerate(byte_ranges) if i != index and i not in error_powers}
    # The copies share one buffer, so that many small ones also go to disk if their sum is large.
    buffer = scratch_array([sum(stop - start for start, stop in others.values())], np.uint8)
    for i, (start, stop) in others.items():
        copy, buffer = buffer[: stop - start], buffer[stop - start :]
        stream.seek(start)
        _read_into(copy, stream)
        hdus[i] = copy

    # Astropy silently stops at an incomplete header, which would drop an extension.
    stream.seek(end)
    trailing = stream.read(8)
    if trailing and b"XTENSION".startswith(trailing):
        raise ValueError("it is truncated or damaged inside the header of an extension")
    return hdus


def _read_into(buffer: np.ndarray, stream: Any) -> None:
    for (span,) in chunk_boxes(buffer.shape):
        count = span.stop - span.start
        chunk = stream.read(count)
        if len(chunk) < count:
            raise ValueError("it is truncated inside an extension")
        buffer[span] = np.frombuffer(chunk, np.uint8)
