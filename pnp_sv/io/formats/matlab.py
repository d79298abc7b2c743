"""MATLAB's MAT files: versions 4 and 5 through SciPy, and 7.3, which is HDF5, through h5py."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import scipy.io

from pnp_sv.io.formats.matlab_v5 import read_variable
from pnp_sv.io.formats.variables import (
    MAX_RECORD_BYTES,
    RECORD_VARIABLE,
    image_from_variable,
    image_to_variables,
)
from pnp_sv.io.image import Image
from pnp_sv.io.lazy import scratch_array
from pnp_sv.io.limits import check_declared, check_declared_in_memory
from pnp_sv.io.selection import SeveralArraysError, choose_array

_ShapesByName = dict[str, tuple[int, ...]]

_INTEGER_CLASSES = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_NUMERIC_CLASSES = {"double", "single", "logical"} | _INTEGER_CLASSES
_MAX_CELLS = 4096
# Version 5 does not declare what a cell array holds, and it can only be read whole.
_MAX_CELL_BYTES = 2**28
# An array's shape, its name and the type of its values lie within so many bytes of its start.
_ARRAY_HEADER_BYTES = 4096


def read(path: Path, array_name: str | None) -> Image:
    return _read_v73(path, array_name) if h5py.is_hdf5(path) else _read_v5(path, array_name)


def write(path: Path, image: Image, final_name: str) -> None:
    """Write version 5, with rows and columns as the first axes, as MATLAB has them."""
    image = image.with_axis_order("YXSCZTQ" if image.rows == "Y" else "ZXSCYTQ")
    with path.open("wb") as file:
        scipy.io.savemat(file, image_to_variables(image))


def _read_v5(path: Path, array_name: str | None) -> Image:
    listing = scipy.io.whosmat(path)
    cell_arrays = {name: shape for name, shape, kind in listing if kind == "cell"}
    numeric = {name: shape for name, shape, kind in listing if kind in _NUMERIC_CLASSES}
    name, cell_index = _choose_variable(numeric, cell_arrays, array_name)
    if name in numeric:
        check_declared_in_memory(numeric[name], float, _guess_axes(numeric[name]))
    # Version 4 has neither cells nor a record, and SciPy reads it in plain Python.
    is_version_4 = scipy.io.matlab.matfile_version(path)[0] == 0
    has_record = not is_version_4 and _check_variables(path, listing, name)
    wanted = [name, RECORD_VARIABLE] if has_record else [name]
    variables = scipy.io.loadmat(path, variable_names=wanted)
    if name in cell_arrays:
        return _stack_cells(name, variables[name], cell_index, contents=lambda cell: cell)
    record = str(variables[RECORD_VARIABLE][0]) if has_record else None
    return image_from_variable(name, variables[name], _guess_axes(numeric[name]), record)


def _check_variables(path: Path, listing: list[tuple[str, Any, str]], name: str) -> bool:
    """Check the variable of this ``name`` and the record, and say if there is a record to read."""
    has_record = False
    # A damaged file may repeat a name. SciPy reads the first, so that one has the last word here.
    for position, (listed_name, _, kind) in reversed(list(enumerate(listing))):
        if listed_name == name:
            is_cell_array = kind == "cell"
            limit = _MAX_CELL_BYTES if is_cell_array else _ARRAY_HEADER_BYTES
            variable = read_variable(path, position, limit)
            if is_cell_array and not variable.is_whole:
                raise ValueError("its cell array exceeds the limit of 256 MiB; save it with -v7.3")
            variable.check()
        elif listed_name == RECORD_VARIABLE:
            variable = read_variable(path, position, MAX_RECORD_BYTES)
            has_record = variable.is_whole
            if has_record:
                variable.check()
    return has_record


def _read_v73(path: Path, array_name: str | None) -> Image:
    with h5py.File(path, "r") as file:
        # Only hard links are followed, since the other kinds could lead to any file on the machine.
        names = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
        datasets = {name: file[name] for name in names if isinstance(file[name], h5py.Dataset)}
        numeric: _ShapesByName = {}
        cell_arrays: _ShapesByName = {}
        for name, dataset in datasets.items():
            if dataset.ndim >= 2:
                group = cell_arrays if h5py.check_ref_dtype(dataset.dtype) else numeric
                group[name] = dataset.shape[::-1]
        name, cell_index = _choose_variable(numeric, cell_arrays, array_name)
        if name in cell_arrays:
            references = datasets[name][()].T
            return _stack_cells(name, references, cell_index, lambda ref: _HDF5Array(file[ref]))
        data = np.asanyarray(_HDF5Array(datasets[name]))
        return image_from_variable(name, data, _guess_axes(numeric[name]), None)


class _HDF5Array:
    """An HDF5 dataset whose shape can be checked before NumPy converts it, which reads it.

    MATLAB stores arrays column by column, so its axes are those of the dataset in reverse.
    """

    def __init__(self, dataset: Any) -> None:
        if dataset.external or dataset.is_virtual:
            raise ValueError("its data are stored in other files")
        self.dataset = dataset
        self.shape = dataset.shape[::-1]
        self.dtype = dataset.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        check_declared(self.shape, self.dtype, _guess_axes(self.shape))
        data = scratch_array(self.dataset.shape, self.dtype)
        self.dataset.read_direct(data)
        return data.T


def _choose_variable(
    numeric: _ShapesByName, cell_arrays: _ShapesByName, wanted: str | None
) -> tuple[str, int | None]:
    """Return a variable's name, and the index of a cell if one is ``wanted``, as in ``name{3}``."""
    # Scalars and vectors are not images, unless the user asks for one.
    images = [name for name, shape in numeric.items() if min(shape) > 1 or name == wanted]
    cell_counts = {name: math.prod(shape) for name, shape in cell_arrays.items()}
    usable_cells = [name for name, count in cell_counts.items() if 0 < count <= _MAX_CELLS]
    wanted_variable = (wanted or "").partition("{")[0]
    nothing_else_is_meant = not (wanted or images or usable_cells)
    for name, count in cell_counts.items():
        if count > _MAX_CELLS and (name == wanted_variable or nothing_else_is_meant):
            raise ValueError(
                f"its cell array {name} has {count} cells, and the limit is {_MAX_CELLS}; "
                "save them as one numeric array"
            )
    if wanted_variable in usable_cells and wanted != wanted_variable:
        cell_names = _cell_names(wanted_variable, cell_counts[wanted_variable])
        return wanted_variable, cell_names.index(choose_array(cell_names, wanted))
    return choose_array(images + usable_cells, wanted), None


def _cell_names(name: str, count: int) -> list[str]:
    """Return ``name{1}``, ``name{2}`` and so on, as MATLAB writes them."""
    return [f"{name}{{{i + 1}}}" for i in range(count)]


def _stack_cells(
    name: str, cells: np.ndarray, cell_index: int | None, contents: Callable[[Any], Any]
) -> Image:
    """Build an image from one cell, or from all, whose rows and columns become stack axes.

    ``contents`` returns the array that an entry of ``cells`` stands for.
    """
    if cell_index is not None:
        cells = cells.ravel("F")[cell_index : cell_index + 1]
    arrays = [contents(cell) for cell in cells.flat]
    if len({array.shape for array in arrays}) > 1:
        cell_names = _cell_names(name, cells.size)
        raise SeveralArraysError(
            f"the cells of {name} differ in size; add one to the path, as in '::{cell_names[0]}'",
            cell_names,
        )
    cell_shape = arrays[0].shape
    stack_shape = tuple(length for length in cells.shape if length > 1)
    axes = "Q" * len(stack_shape) + _guess_axes(cell_shape)
    dtype = np.result_type(*{array.dtype for array in arrays})
    check_declared(stack_shape + cell_shape, dtype, axes)
    data = scratch_array((len(arrays), *cell_shape), dtype)
    for i, array in enumerate(arrays):
        data[i] = np.asarray(array)
    return image_from_variable(name, data.reshape(stack_shape + cell_shape), axes, None)


def _guess_axes(shape: tuple[int, ...]) -> str:
    """Name the axes by MATLAB's convention: rows, columns, and then RGB or the stack."""
    return "YXS" if shape[2:] == (3,) else "YX" + "Q" * (len(shape) - 2)
