"""NumPy's NPY, which holds one bare array. Nothing in it is unpickled."""

from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as numpy_format

from pnp_sv.io.axes import guess_axes
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import write_values
from pnp_sv.io.limits import check_declared


def read(path: Path, array_name: str | None, large: bool = False) -> Image:
    with path.open("rb") as file:
        shape, dtype = read_npy_header(file)
    axes = guess_axes(shape)
    check_declared(shape, dtype, axes, large=large)
    return Image(np.load(path, mmap_mode="r", allow_pickle=False), axes)


def write(path: Path, image: Image, final_name: str) -> None:
    # numpy.save would read a lazy array into memory.
    header = {"descr": image.data.dtype.str, "fortran_order": False, "shape": image.data.shape}
    with path.open("wb") as file:
        numpy_format.write_array_header_1_0(file, header)
        write_values(image.data, file)


def read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and the dtype that an open NPY file declares, without reading its values."""
    if numpy_format.read_magic(file) == (1, 0):
        shape, _, dtype = numpy_format.read_array_header_1_0(file)
    else:
        shape, _, dtype = numpy_format.read_array_header_2_0(file)
    return shape, dtype
