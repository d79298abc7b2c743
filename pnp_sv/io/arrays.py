"""Bare arrays: NumPy's NPY and NPZ, and MATLAB's MAT. Nothing in them is unpickled."""

import math
import zipfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io
from numpy.lib import format as npy

from pnp_sv.io.image import Image, Metadata, check_declared, choose, guess_axes, scratch

_HISTORY = "pnp_sv_history"
_MATLAB_NUMBERS = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# These containers cannot be read a plane at a time.
_MOST_VALUES_AT_ONCE = 2**31
_MOST_CELLS = 4096


def read_npy(path: Path, array: str | None, large: bool = False) -> Image:
    with path.open("rb") as file:
        shape, dtype = _npy_header(file)
    check_declared(shape, dtype, guess_axes(shape), large=large)
    return Image(np.load(path, mmap_mode="r", allow_pickle=False), guess_axes(shape))


def write_npy(path: Path, image: Image, name: str) -> None:
    with path.open("wb") as file:
        np.save(file, image.data)


def read_npz(path: Path, array: str | None) -> Image:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.namelist() if member.endswith(".npy")]
        headers = {member[:-4]: _npy_header(archive.open(member)) for member in members}
        key = choose([key for key, (shape, _) in headers.items() if len(shape) >= 2], array)
        shape, dtype = headers[key]
        _check_whole(shape, dtype, guess_axes(shape))
        data = npy.read_array(archive.open(key + ".npy"), allow_pickle=False)
    return Image(data, guess_axes(shape), Metadata(native={"variable": key}))


def write_npz(path: Path, image: Image, name: str) -> None:
    with path.open("wb") as file:
        np.savez(file, **_variables(image))


def read_mat(path: Path, array: str | None) -> Image:
    key, data = (_read_hdf5_mat if h5py.is_hdf5(path) else _read_old_mat)(path, array)
    axes = _matlab_axes(data.shape)
    check_declared(data.shape, data.dtype, axes)
    return Image(data, axes, Metadata(native={"variable": key.partition("{")[0]}))


def write_mat(path: Path, image: Image, name: str) -> None:
    if image.data.nbytes >= 2**31:
        raise ValueError("a MAT file holds at most 2 GiB an array; write TIFF or NPY")
    with path.open("wb") as file:
        scipy.io.savemat(file, _variables(image.arranged("YXSCZTQ")))


def _read_old_mat(path: Path, array: str | None) -> tuple[str, np.ndarray]:
    shapes: dict[str, Any] = {}
    for name, shape, kind in scipy.io.whosmat(path):
        if kind == "cell" and math.prod(shape) <= _MOST_CELLS:
            shapes |= {f"{name}{{{i + 1}}}": None for i in range(math.prod(shape))}
        elif kind in _MATLAB_NUMBERS and (min(shape) > 1 or name == array):
            shapes[name] = shape
    key = choose(list(shapes), array)
    if shapes[key]:
        _check_whole(shapes[key], float, _matlab_axes(shapes[key]))
    name, _, cell = key.partition("{")
    data = scipy.io.loadmat(path, variable_names=[name])[name]
    return key, data.ravel("F")[int(cell[:-1]) - 1] if cell else data


def _read_hdf5_mat(path: Path, array: str | None) -> tuple[str, np.ndarray]:
    with h5py.File(path, "r") as file:
        found: dict[str, Any] = {}
        for name in file:
            # A link could lead to any other file on the machine.
            item = file[name] if isinstance(file.get(name, getlink=True), h5py.HardLink) else None
            if not isinstance(item, h5py.Dataset):
                continue
            if h5py.check_ref_dtype(item.dtype) and item.size <= _MOST_CELLS:
                found |= {f"{name}{{{i + 1}}}": file[ref] for i, ref in enumerate(item[()].flat)}
            elif item.ndim >= 2 and (min(item.shape) > 1 or name == array):
                found[name] = item
        key = choose(list(found), array)
        item = found[key]
        if item.external or item.is_virtual:
            raise ValueError("its data are stored in other files")
        # MATLAB stores columns first, so HDF5 sees the axes reversed.
        check_declared(item.shape[::-1], item.dtype, _matlab_axes(item.shape[::-1]))
        data = scratch(item.shape, item.dtype)
        item.read_direct(data)
        return key, data.T


def _matlab_axes(shape: tuple[int, ...]) -> str:
    return "YXS" if shape[2:] == (3,) else "YX" + "Q" * (len(shape) - 2)


def _npy_header(file: Any) -> tuple[tuple[int, ...], np.dtype]:
    old = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    return shape, dtype


def _check_whole(shape: tuple[int, ...], dtype: Any, axes: str) -> None:
    check_declared(shape, dtype, axes)
    if math.prod(shape) > _MOST_VALUES_AT_ONCE:
        raise ValueError(f"it declares a shape of {shape}; this format's limit is 2³¹ values")


def _variables(image: Image) -> dict[str, Any]:
    name = image.metadata.native.get("variable", "image")
    return {name: image.data, _HISTORY: "\n".join(image.metadata.history)}
