"""MATLAB's MAT files: version 5 through SciPy, and 7.3, which is HDF5."""

import math
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io

from pnp_sv.io.arrays import MOST_TEXT, RECORD, check_whole, named, variables
from pnp_sv.io.image import Image, SeveralArraysError, check_declared, choose
from pnp_sv.io.lazy import scratch

_NUMBERS = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_MOST_CELLS = 4096
# Version 5 does not declare what a cell array holds, and it can only be read whole.
_MOST_CELL_BYTES = 2**28
_COMPRESSED = 15


def read(path: Path, array: str | None) -> Image:
    return (_read_hdf5 if h5py.is_hdf5(path) else _read_old)(path, array)


def write(path: Path, image: Image, name: str) -> None:
    with path.open("wb") as file:
        scipy.io.savemat(
            file, variables(image.arranged("YXSCZTQ" if image.rows == "Y" else "ZXSCYTQ"))
        )


def _read_old(path: Path, array: str | None) -> Image:
    listed = scipy.io.whosmat(path)
    cells = {name: shape for name, shape, kind in listed if kind == "cell"}
    numbers = {name: shape for name, shape, kind in listed if kind in _NUMBERS}
    name, member = _chosen(numbers, cells, array)
    places = {entry[0]: i for i, entry in enumerate(listed)}
    if name in numbers:
        check_whole(numbers[name], float, _axes(numbers[name]))
    elif not _unpacks_within(path, places[name], _MOST_CELL_BYTES):
        raise ValueError("its cell array exceeds the limit of 256 MiB; save it with -v7.3")
    ours = RECORD in places and _unpacks_within(path, places[RECORD], MOST_TEXT)
    found = scipy.io.loadmat(path, variable_names=[name] + [RECORD] * ours)
    if name in cells:
        return _from_cells(name, member, found[name], lambda cell: cell)
    return named(name, found[name], _axes(numbers[name]), str(found[RECORD][0]) if ours else None)


def _unpacks_within(path: Path, place: int, limit: int) -> bool:
    """Whether the variable at this ``place`` in a file of version 5 has at most ``limit`` bytes."""
    with path.open("rb") as file:
        order, size = "<" if file.read(128).endswith(b"IM") else ">", 0
        for _ in range(place + 1):
            file.seek(size, 1)
            kind, size = struct.unpack(order + "II", file.read(8))
        if kind != _COMPRESSED:
            return size <= limit
        stream = zlib.decompressobj()
        while limit >= 0 and not stream.eof and (packed := file.read(2**14)):
            limit -= len(stream.decompress(packed))
        return limit >= 0


def _read_hdf5(path: Path, array: str | None) -> Image:
    with h5py.File(path, "r") as file:
        # A link could lead to any other file on the machine.
        own = (name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink))
        items = {name: file[name] for name in own if isinstance(file[name], h5py.Dataset)}
        # MATLAB stores columns first, so HDF5 sees the axes reversed.
        shapes = {name: item.shape[::-1] for name, item in items.items() if item.ndim >= 2}
        cells = {name: s for name, s in shapes.items() if h5py.check_ref_dtype(items[name].dtype)}
        name, member = _chosen({n: s for n, s in shapes.items() if n not in cells}, cells, array)
        if name in cells:
            return _from_cells(name, member, items[name][()].T, lambda cell: _Stored(file[cell]))
        return named(name, np.asanyarray(_Stored(items[name])), _axes(shapes[name]), None)


class _Stored:
    """An array in HDF5, with MATLAB's order of axes. Nothing is read before it is checked."""

    def __init__(self, item: Any) -> None:
        if item.external or item.is_virtual:
            raise ValueError("its data are stored in other files")
        self.item, self.shape, self.dtype = item, item.shape[::-1], item.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        check_declared(self.shape, self.dtype, _axes(self.shape))
        data = scratch(self.item.shape, self.dtype)
        self.item.read_direct(data)
        return data.T


def _chosen(
    numbers: dict[str, Any], cells: dict[str, Any], wanted: str | None
) -> tuple[str, int | None]:
    """A variable, and the index of one of its cells if that is asked for as ``name{3}``."""
    names = [name for name, shape in numbers.items() if min(shape) > 1 or name == wanted]
    counts = {name: math.prod(s) for name, s in cells.items() if 0 < math.prod(s) <= _MOST_CELLS}
    name = (wanted or "").partition("{")[0]
    for large in cells.keys() - counts.keys():
        if math.prod(cells[large]) and (large == name or not (wanted or names or counts)):
            raise ValueError(
                f"its cell array {large} has {math.prod(cells[large])} cells, and the limit is "
                f"{_MOST_CELLS}; save them as one numeric array"
            )
    if name in counts and wanted != name:
        members = _members(name, counts[name])
        return name, members.index(choose(members, wanted))
    return choose([*names, *counts], wanted), None


def _members(name: str, count: int) -> list[str]:
    return [f"{name}{{{i + 1}}}" for i in range(count)]


def _from_cells(
    name: str, member: int | None, cells: np.ndarray, held: Callable[[Any], Any]
) -> Image:
    """One cell, or all as a stack. A cell array of several rows and columns keeps them as axes."""
    if member is not None:
        cells = cells.ravel("F")[member : member + 1]
    parts = [held(cell) for cell in cells.flat]
    if len({part.shape for part in parts}) > 1:
        members = _members(name, cells.size)
        raise SeveralArraysError(
            f"the cells of {name} differ in size; add one to the path, as in '::{members[0]}'",
            members,
        )
    outer = tuple(n for n in cells.shape if n > 1)
    shape, axes = outer + parts[0].shape, "Q" * len(outer) + _axes(parts[0].shape)
    check_declared(shape, dtype := np.result_type(*{part.dtype for part in parts}), axes)
    data = scratch((len(parts), *parts[0].shape), dtype)
    for i, part in enumerate(parts):
        data[i] = np.asarray(part)
    return named(name, data.reshape(shape), axes, None)


def _axes(shape: tuple[int, ...]) -> str:
    return "YXS" if shape[2:] == (3,) else "YX" + "Q" * (len(shape) - 2)
