"""Arrays that are too large for memory, and ways to go through them piece by piece."""

import math
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

#: A rectangular part of an array, as one slice with a start and a stop for each axis.
Box = tuple[slice, ...]

# Both sizes are heuristics: small beside a solver's memory, and large enough to read efficiently.
#: An array of more bytes than this stays in a file.
IN_MEMORY_BYTES = 2**25
_VALUES_PER_BOX = 2**22


@dataclass(frozen=True, eq=False)
class LazyArray(NDArrayOperatorsMixin):
    """A read-only array whose values are only read when they are needed.

    Indexing with integers and slices reads just that part. Any other NumPy operation reads the
    whole array. ``read`` returns the values in a `Box`.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Box], np.ndarray]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[...], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(output, LazyArray) for output in options.get("out", ())):
            raise ValueError("values that are left in a file cannot change; use numpy.array first")
        arrays = (array[...] if isinstance(array, LazyArray) else array for array in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        """Provide NumPy's other methods, such as ``max`` and ``reshape``, by reading everything."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[...], name)

    def __getitem__(self, key: Any) -> np.ndarray:
        key = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(entry, int | np.integer | slice) or entry is ... for entry in key):
            return self[...][key]  # Fancy indexing and new axes are left to NumPy.
        key = _expand_ellipsis(key, self.ndim)
        # Indexing a range resolves negative indices, and checks the bounds.
        selected = [range(length)[entry] for length, entry in zip(self.shape, key, strict=True)]
        ranges = [one if isinstance(one, range) else range(one, one + 1) for one in selected]
        drop_integer_axes = (slice(None) if isinstance(one, range) else 0 for one in selected)
        return self._read_ranges(ranges)[*drop_integer_axes]

    def _read_ranges(self, ranges: Sequence[range]) -> np.ndarray:
        """Read the values at a range of indices along each axis, with any step."""
        result = np.empty([len(indices) for indices in ranges], self.dtype)
        # `read` takes no steps. A strided read therefore goes box by box, and thins out each one,
        # so that an overview of a huge image needs little memory.
        stride = math.prod(abs(indices.step) for indices in ranges)
        max_values = result.size if stride == 1 else _VALUES_PER_BOX // stride
        for box in chunk_boxes(result.shape, max_values=max_values):
            parts = [indices[span] for indices, span in zip(ranges, box, strict=True)]
            bounds = tuple(slice(min(p[0], p[-1]), max(p[0], p[-1]) + 1) for p in parts)
            steps = tuple(slice(None, None, p.step) for p in parts)
            result[box] = self.read(bounds)[steps]
        return result

    def transpose(self, order: Sequence[int]) -> "LazyArray":
        """Permute the axes, without reading anything."""

        def read(box: Box) -> np.ndarray:
            source_box = tuple(box[i] for i in np.argsort(order))
            return self.read(source_box).transpose(order)

        return LazyArray(tuple(self.shape[i] for i in order), self.dtype, read)


Array = np.ndarray | LazyArray


def _expand_ellipsis(key: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    """Return an index with one entry for each axis, by adding whole slices as NumPy does."""
    position = key.index(...) if ... in key else len(key)
    before, after = key[:position], key[position + 1 :]
    return before + (slice(None),) * (ndim - len(before) - len(after)) + after


def lazy_append_axis(data: Array) -> Array:
    """Return ``data[..., None]``, without reading anything."""
    if isinstance(data, np.ndarray):
        return data[..., None]
    return LazyArray((*data.shape, 1), data.dtype, lambda box: data.read(box[:-1])[..., None])


def lazy_index(data: Array, index: Sequence[int]) -> Array:
    """Return ``data[*index]``, without reading anything."""
    if isinstance(data, np.ndarray):
        return data[*index]
    return LazyArray(data.shape[len(index) :], data.dtype, lambda box: data[*index, *box])


def lazy_flip(data: Array, axis: int) -> Array:
    """Reverse ``data`` along ``axis``, without reading anything."""
    if isinstance(data, np.ndarray):
        return np.flip(data, axis)

    def read(box: Box) -> np.ndarray:
        length = data.shape[axis]
        mirrored = slice(length - box[axis].stop, length - box[axis].start)
        return np.flip(data.read((*box[:axis], mirrored, *box[axis + 1 :])), axis)

    return LazyArray(data.shape, data.dtype, read)


def lazy_map(data: Array, dtype: Any, function: Callable[[np.ndarray], Any]) -> LazyArray:
    """Return an array that applies an elementwise ``function`` to ``data`` as it is read."""
    return LazyArray(data.shape, np.dtype(dtype), lambda box: function(np.asarray(data[box])))


def lazy_from_frames(
    shape: Sequence[int],
    dtype: Any,
    outer_ndim: int,
    read_frame: Callable[[tuple[int, ...]], np.ndarray],
) -> LazyArray:
    """Return a lazy array over a reader that can only deliver whole frames.

    ``read_frame`` takes an index into the first ``outer_ndim`` axes, and returns all the values
    along the others. Only one thread calls it at a time, and the latest frame is kept.
    """
    cached_frame = lru_cache(1)(read_frame)
    lock = threading.Lock()

    def read(box: Box) -> np.ndarray:
        result = np.empty(shape_of(box), dtype)
        for index in np.ndindex(result.shape[:outer_ndim]):
            file_index = tuple(i + span.start for i, span in zip(index, box, strict=False))
            with lock:
                frame = cached_frame(file_index).reshape(shape[outer_ndim:])
                result[index] = frame[box[outer_ndim:]]
        return result

    return LazyArray(tuple(shape), np.dtype(dtype), read)


def load_if_small(data: Array) -> Array:
    """Read a lazy array into memory if it has at most `IN_MEMORY_BYTES`."""
    return data[...] if isinstance(data, LazyArray) and data.nbytes <= IN_MEMORY_BYTES else data


def to_numpy(data: Array) -> np.ndarray:
    """Return ``data`` as a NumPy array, which a temporary file backs if it is large."""
    if isinstance(data, np.ndarray):
        return data
    result = scratch_array(data.shape, data.dtype)
    for box in chunk_boxes(data.shape):
        result[box] = data[box]
    return result


def scratch_array(shape: Sequence[int], dtype: Any, folder: Path | None = None) -> np.ndarray:
    """Return zeros. A large array is backed by a temporary file in ``folder``, or in ``TMPDIR``."""
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    if nbytes <= IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):
                # Reserving the space makes a full disk an error here, and not a crash later.
                os.posix_fallocate(file.fileno(), 0, nbytes)
            return np.memmap(file, dtype, "w+", shape=tuple(shape))
    except OSError as error:
        place = folder or f"{tempfile.gettempdir()}, which TMPDIR chooses"
        message = f"cannot keep {nbytes / 1e6:.0f} MB in {place}: {error.strerror}"
        raise OSError(message) from error


def write_values(data: Array, file: IO[bytes]) -> None:
    """Write the raw bytes of ``data`` in C order, one box at a time."""
    for box in chunk_boxes(data.shape):
        file.write(np.ascontiguousarray(data[box]).data)


def chunk_boxes(
    shape: Sequence[int], chunks: Sequence[int] | None = None, max_values: int | None = None
) -> Iterator[Box]:
    """Iterate over boxes that cover an array of ``shape`` in C order.

    Each box consists of whole ``chunks``, by default of single values. It has as many as fit into
    ``max_values``, by default a few million, but at least one.
    """
    if max_values is None:
        max_values = _VALUES_PER_BOX
    box_shape = list(chunks or [1] * len(shape))
    for axis in reversed(range(len(shape))):
        repeats = max(max_values // math.prod(box_shape), 1)
        box_shape[axis] = max(min(box_shape[axis] * repeats, shape[axis]), 1)
    spans = (
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(shape, box_shape, strict=True)
    )
    return product(*spans)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)
