"""NumPy's NPY and NPZ. Nothing in them is unpickled."""

import json
import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from pnp_sv.io.image import Image, check_declared, choose, guess_axes, recorded
from pnp_sv.io.lazy import stored, write_values
from pnp_sv.io.metadata import Metadata

HISTORY, RECORD = "pnp_sv_history", "pnp_sv_metadata"
#: The longest text of ours that is read beside an array, in bytes.
MOST_TEXT = 2**27
#: These containers cannot be read a plane at a time.
MOST_VALUES_AT_ONCE = 2**31


def read_npy(path: Path, array: str | None, large: bool = False) -> Image:
    with path.open("rb") as file:
        shape, dtype = _npy_header(file)
    check_declared(shape, dtype, guess_axes(shape), large=large)
    return Image(np.load(path, mmap_mode="r", allow_pickle=False), guess_axes(shape))


def write_npy(path: Path, image: Image, name: str) -> None:
    header = {"descr": image.data.dtype.str, "fortran_order": False, "shape": image.data.shape}
    with path.open("wb") as file:
        npy.write_array_header_1_0(file, header)
        write_values(image.data, file)


def read_npz(path: Path, array: str | None) -> Image:
    with zipfile.ZipFile(path) as archive:

        def load(name: str) -> np.ndarray:
            return npy.read_array(archive.open(name + ".npy"), allow_pickle=False)

        members = [member for member in archive.namelist() if member.endswith(".npy")]
        headers = {member[:-4]: _npy_header(archive.open(member)) for member in members}
        key = choose([key for key, (shape, _) in headers.items() if len(shape) >= 2], array)
        shape, dtype = headers[key]
        check_whole(shape, dtype, guess_axes(shape))
        ours = (
            RECORD in headers and not headers[RECORD][0] and headers[RECORD][1].itemsize < MOST_TEXT
        )
        return named(key, load(key), guess_axes(shape), str(load(RECORD)) if ours else None)


def write_npz(path: Path, image: Image, name: str) -> None:
    with path.open("wb") as file:
        np.savez(file, **variables(image))


def _npy_header(file: Any) -> tuple[tuple[int, ...], np.dtype]:
    old = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    return shape, dtype


def check_whole(shape: tuple[int, ...], dtype: Any, axes: str) -> None:
    """Refuse an array that is too large to be read at once."""
    check_declared(shape, dtype, axes)
    if math.prod(shape) > MOST_VALUES_AT_ONCE:
        raise ValueError(f"it declares a shape of {shape}; this format's limit is 2³¹ values")


def variables(image: Image) -> dict[str, Any]:
    """What a container of named arrays holds of an image."""
    name, history = image.metadata.native.get("variable", "image"), image.metadata.history
    record = json.dumps(image.record() | {"variable": name})
    return {name: stored(image.data), HISTORY: "\n".join(history), RECORD: record}


def named(name: str, data: np.ndarray, axes: str, text: str | None) -> Image:
    """The inverse of `variables`. The user may have saved other arrays beside ours."""
    record = json.loads(text or "{}")
    record = record if record.get("variable") == name else {}
    return recorded(data, axes, Metadata(native={"variable": name}), record)
