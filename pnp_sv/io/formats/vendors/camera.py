"""Cameras' raw files, through ``rawpy``: the sensor's counts, before any demosaicing or scaling."""

import math
from pathlib import Path

import numpy as np
import rawpy
import tifffile

from pnp_sv.io.exif import orientation_exif
from pnp_sv.io.image import Image
from pnp_sv.io.limits import check_declared
from pnp_sv.io.metadata import Metadata
from pnp_sv.io.parsing import positive_or_none

# This gives EXIF's orientation for each of LibRaw's flip codes.
_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)
# Every colour filter array that LibRaw knows repeats after this many pixels.
_COMMON_PERIOD = 48
# A DNG numbers its filters' colours in this order.
_DNG_COLOURS = "RGBCMYW"


def read(path: Path, array_name: str | None) -> Image:
    with rawpy.RawPy() as raw:
        try:
            raw.open_file(str(path))
            check_declared((raw.sizes.raw_height, raw.sizes.raw_width), np.uint16, "YX")
            raw.unpack()
        except rawpy.LibRawError as error:
            raise ValueError("it is damaged, or from a camera that LibRaw does not know") from error
        data = raw.raw_image_visible.copy()
        is_colour = raw.num_colors > 1
        mosaic = None
        if data.ndim == 3:  # Each pixel has all colours, and perhaps an unused fourth.
            data = data[..., : raw.num_colors]
        elif is_colour:
            mosaic = _mosaic(path, raw)
        filters = raw.color_desc.decode()
        if is_colour and set(filters) != set("RGB"):
            raise ValueError(f"its filters are {filters}, and not red, green and blue")
        metadata = Metadata(
            mosaic=mosaic,
            white=raw.white_level,
            black=positive_or_none(np.mean(raw.black_level_per_channel)),
            white_balance=_white_balance(raw),
            exif=orientation_exif(_ORIENTATIONS[raw.sizes.flip]),
            native={"ome": {}},
        )
    return Image(data, "YXS"[: data.ndim], metadata)


def _white_balance(raw: rawpy.RawPy) -> tuple[float, float, float] | None:
    """Return the camera's factors for red, green and blue, with 1 for green."""
    red, green, blue = raw.camera_whitebalance[:3]
    return (red / green, 1.0, blue / green) if min(red, green, blue) > 0 else None


def _mosaic(path: Path, raw: rawpy.RawPy) -> str:
    """Return `Metadata.mosaic`. A DNG's tags are preferred, since LibRaw misreads Quad Bayer."""
    filters = _dng_filters(path, raw) if path.suffix.lower() == ".dng" else None
    if filters is None:
        filters = _libraw_filters(raw)
    return "".join(_smallest_tile(filters).flat)


def _libraw_filters(raw: rawpy.RawPy) -> np.ndarray:
    """Return the letters of the filters on a square of pixels, from the first visible one.

    rawpy's ``raw_pattern`` begins in the margin, where LibRaw's arithmetic fails for X-Trans.
    """
    top, left = raw.sizes.top_margin, raw.sizes.left_margin
    shape = _COMMON_PERIOD, _COMMON_PERIOD
    numbers = [raw.raw_color(top + row, left + col) for row, col in np.ndindex(shape)]
    letters = np.array(list(raw.color_desc.decode()))
    return letters[np.reshape(numbers, shape)]


def _dng_filters(path: Path, raw: rawpy.RawPy) -> np.ndarray | None:
    """Return a square of filters' letters from the first visible pixel, by a DNG's tags."""
    with tifffile.TiffFile(path) as file:
        pages = [*file.pages, *(file.pages.first.pages or ())]
        tags = next((page.tags for page in pages if "CFAPattern" in page.tags), None)
        if tags is None:
            return None
        shape = tags.valueof("CFARepeatPatternDim")
        pattern = np.reshape(list(tags.valueof("CFAPattern")), shape)
        letters = np.array([_DNG_COLOURS[i] for i in tags.valueof("CFAPlaneColor", range(3))])
        top, left = tags.valueof("ActiveArea", (0, 0))[:2]
    # The pattern begins at the corner of the active area, which LibRaw may trim.
    steps = np.arange(math.lcm(*shape))
    rows = (steps + raw.sizes.top_margin - top) % shape[0]
    cols = (steps + raw.sizes.left_margin - left) % shape[1]
    return letters[pattern[np.ix_(rows, cols)]]


def _smallest_tile(filters: np.ndarray) -> np.ndarray:
    """Return the smallest square of which the square ``filters`` is a repetition."""

    def repeats_after(period: int) -> bool:
        return all((np.roll(filters, period, axis) == filters).all() for axis in (0, 1))

    side = next(filter(repeats_after, range(1, len(filters) + 1)))
    return filters[:side, :side]
