"""Cameras' raw files, through ``rawpy``: the sensor's counts, before any development."""

from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import rawpy

from pnp_sv.io.image import Image, check_declared
from pnp_sv.io.metadata import Metadata, positive

# EXIF's orientation for each of LibRaw's flips.
_ORIENTATIONS = (1, 2, 4, 3, 5, 8, 6, 7)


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
            side = len(raw.raw_pattern)
            fields["mosaic"] = "".join(letters[raw.raw_colors_visible[:side, :side]].flat)
        if raw.num_colors > 1 and set(letters) != set("RGB"):
            raise ValueError(f"its filters are {''.join(letters)}, and not red, green and blue")
        if min(balance := raw.camera_whitebalance[:3]) > 0:
            fields["white_balance"] = tuple(factor / balance[1] for factor in balance)
        if raw.sizes.flip:
            exif = PIL.Image.Exif()
            exif[274] = _ORIENTATIONS[raw.sizes.flip]
            fields["exif"] = exif.tobytes()
        black = positive(np.mean(raw.black_level_per_channel))
        metadata = Metadata(white=raw.white_level, black=black, native={"ome": {}}, **fields)
    return Image(data, "YXS"[: data.ndim], metadata)
