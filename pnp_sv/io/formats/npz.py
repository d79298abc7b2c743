"""NumPy's NPZ, a zip archive of named arrays. Nothing in it is unpickled."""

from pathlib import Path
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as numpy_format

from pnp_sv.io.axes import guess_axes
from pnp_sv.io.formats.npy import read_npy_header
from pnp_sv.io.formats.variables import (
    MAX_RECORD_BYTES,
    RECORD_VARIABLE,
    image_from_variable,
    image_to_variables,
)
from pnp_sv.io.image import Image
from pnp_sv.io.limits import check_declared_in_memory
from pnp_sv.io.selection import choose_array


def read(path: Path, array_name: str | None) -> Image:
    with ZipFile(path) as archive:
        headers = {
            member.removesuffix(".npy"): read_npy_header(archive.open(member))
            for member in archive.namelist()
            if member.endswith(".npy")
        }
        images = [name for name, (shape, _) in headers.items() if len(shape) >= 2]
        name = choose_array(images, array_name)
        shape, dtype = headers[name]
        axes = guess_axes(shape)
        check_declared_in_memory(shape, dtype, axes)

        record = None
        if RECORD_VARIABLE in headers:
            record_shape, record_dtype = headers[RECORD_VARIABLE]
            if record_shape == () and record_dtype.itemsize < MAX_RECORD_BYTES:
                record = str(_load(archive, RECORD_VARIABLE))
        return image_from_variable(name, _load(archive, name), axes, record)


def write(path: Path, image: Image, final_name: str) -> None:
    with path.open("wb") as file:
        np.savez(file, **image_to_variables(image))


def _load(archive: ZipFile, name: str) -> np.ndarray:
    return numpy_format.read_array(archive.open(name + ".npy"), allow_pickle=False)
