"""Cameras' raw files, through ``rawpy``: the sensor's counts, before any development."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import rawpy
import tifffile

from pnp_sv.io.exif import orientation_alone
from pnp_sv.io.image import Image, check_declared
from pnp_sv.io.metadata import Metadata, positive

# EXIF's orientation for each of LibRaw's flips.
_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)
_PERIOD = 48  # Every pattern that LibRaw knows repeats after so many pixels.


def read(path: Path, array: str | None) -> Image:
    with rawpy.RawPy() as raw:
        try:
            raw.open_file(str(path))
            check_declared((raw.sizes.raw_height, raw.sizes.raw_width), np.uint16, "YX")
            raw.unpack()
        except rawpy.LibRawError as error:
            raise ValueError("it is damaged, or from a camera that LibRaw does not know") from error
        data, letters = raw.raw_image_visible.copy(), np.array(list(raw.color_desc.decode()))
        fields: dict[str, Any] = {}
        if data.ndim == 3:
            data = data[..., : raw.num_colors]
        elif raw.num_colors > 1:
            tile = _dng_tile(path, raw) if path.suffix.lower() == ".dng" else None
            fields["mosaic"] = "".join(
                _shortest(letters[_tile(raw)] if tile is None else tile).flat
            )
        if raw.num_colors > 1 and set(letters) != set("RGB"):
            raise ValueError(f"its filters are {''.join(letters)}, and not red, green and blue")
        if min(balance := raw.camera_whitebalance[:3]) > 0:
            fields["white_balance"] = tuple(factor / balance[1] for factor in balance)
        fields["exif"] = orientation_alone(_ORIENTATIONS[raw.sizes.flip])
        black = positive(np.mean(raw.black_level_per_channel))
        metadata = Metadata(white=raw.white_level, black=black, native={"ome": {}}, **fields)
    return Image(data, "YXS"[: data.ndim], metadata)


def _tile(raw: rawpy.RawPy) -> np.ndarray:
    """The filter of each of the first visible pixels, by LibRaw's number for its colour.

    rawpy's own patterns begin in the margin, where LibRaw's arithmetic fails for X-Trans.
    """
    top, left = raw.sizes.top_margin, raw.sizes.left_margin
    colours = [raw.raw_color(top + row, left + col) for row, col in np.ndindex(_PERIOD, _PERIOD)]
    return np.reshape(colours, (_PERIOD, _PERIOD))


def _dng_tile(path: Path, raw: rawpy.RawPy) -> np.ndarray | None:
    """The same as letters, from a DNG's own tags. LibRaw takes Quad Bayer for another pattern."""
    with tifffile.TiffFile(path) as file:
        pages = [*file.pages, *(file.pages.first.pages or ())]
        if (tags := next((p.tags for p in pages if "CFAPattern" in p.tags), None)) is None:
            return None
        shape, pattern = tags.valueof("CFARepeatPatternDim"), list(tags.valueof("CFAPattern"))
        colours = np.array(list("RGBCMYW"))[list(tags.valueof("CFAPlaneColor", range(3)))]
        top, left = tags.valueof("ActiveArea", (0, 0))[:2]
    # The pattern begins at the corner of the active area, which LibRaw may trim.
    steps = np.arange(math.lcm(*shape))
    rows, cols = steps + raw.sizes.top_margin - top, steps + raw.sizes.left_margin - left
    return colours[np.reshape(pattern, shape)[np.ix_(rows % shape[0], cols % shape[1])]]


def _shortest(tile: np.ndarray) -> np.ndarray:
    """The smallest square of which a ``tile`` is a repetition."""
    sides = range(1, len(tile) + 1)
    side = next(n for n in sides if all((np.roll(tile, n, a) == tile).all() for a in (0, 1)))
    return tile[:side, :side]
