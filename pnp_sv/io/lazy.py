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

Box = tuple[slice, ...]

# Arrays beyond this many bytes stay in a file.
IN_MEMORY_BYTES = 2**25
_PIECE_VALUES = 2**22


@dataclass(frozen=True, eq=False)
class LazyArray(NDArrayOperatorsMixin):
    """Values that are read when they are asked for. ``read`` takes one plain slice for each axis.

    Indexing with numbers and slices reads only that part. Anything else that a NumPy array does
    reads the whole.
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
        values = (value[...] if isinstance(value, LazyArray) else value for value in inputs)
        return getattr(ufunc, method)(*values, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self[...], name)

    def __getitem__(self, key: Any) -> np.ndarray:
        key = key if isinstance(key, tuple) else (key,)
        if not all(isinstance(k, int | np.integer | slice) or k is ... for k in key):
            return self[...][key]
        at = key.index(...) if ... in key else len(key)
        key = key[:at] + (slice(None),) * (self.ndim - len(key) + (... in key)) + key[at + 1 :]
        picks = [range(n)[k] for n, k in zip(self.shape, key, strict=True)]
        spans = [pick if isinstance(pick, range) else range(pick, pick + 1) for pick in picks]
        result = np.empty([len(span) for span in spans], self.dtype)
        # Under a stride the values are thinned as they come, so that an overview needs little room.
        stride = math.prod(abs(span.step) for span in spans)
        for box in pieces(result.shape, values=2**62 if stride == 1 else _PIECE_VALUES // stride):
            parts = [span[piece] for span, piece in zip(spans, box, strict=True)]
            around = (slice(min(p[0], p[-1]), max(p[0], p[-1]) + 1) for p in parts)
            result[box] = self.read(tuple(around))[*(slice(None, None, p.step) for p in parts)]
        return result[*(slice(None) if isinstance(pick, range) else 0 for pick in picks)]

    def transpose(self, order: Sequence[int]) -> "LazyArray":
        def read(box: Box) -> np.ndarray:
            return self.read(tuple(box[i] for i in np.argsort(order))).transpose(order)

        return LazyArray(tuple(self.shape[i] for i in order), self.dtype, read)


Array = np.ndarray | LazyArray


def with_last_axis(data: Array) -> Array:
    """``data[..., None]``, without reading it."""
    if isinstance(data, np.ndarray):
        return data[..., None]
    return LazyArray((*data.shape, 1), data.dtype, lambda box: data.read(box[:-1])[..., None])


def part(data: Array, index: Sequence[int]) -> Array:
    """``data[index]``, without reading it."""
    if isinstance(data, np.ndarray):
        return data[*index]
    return LazyArray(data.shape[len(index) :], data.dtype, lambda box: data[*index, *box])


def flipped(data: Array, axis: int) -> Array:
    if isinstance(data, np.ndarray):
        return np.flip(data, axis)

    def read(box: Box) -> np.ndarray:
        span = slice(data.shape[axis] - box[axis].stop, data.shape[axis] - box[axis].start)
        return np.flip(data.read((*box[:axis], span, *box[axis + 1 :])), axis)

    return LazyArray(data.shape, data.dtype, read)


def mapped(data: Array, dtype: Any, function: Callable[[np.ndarray], Any]) -> LazyArray:
    """A ``function`` of each value, which is worked out when it is asked for."""
    return LazyArray(data.shape, np.dtype(dtype), lambda box: function(np.asarray(data[box])))


def by_frames(
    shape: Sequence[int], dtype: Any, outer: int, frame: Callable[[tuple[int, ...]], np.ndarray]
) -> LazyArray:
    """For a reader that gives all the inner axes at once, for an index on the ``outer`` ones."""
    latest, turn = lru_cache(1)(frame), threading.Lock()

    def read(box: Box) -> np.ndarray:
        result = np.empty(shape_of(box), dtype)
        for at in np.ndindex(result.shape[:outer]):
            with turn:
                whole = latest(tuple(i + span.start for i, span in zip(at, box, strict=False)))
                result[at] = whole.reshape(shape[outer:])[box[outer:]]
        return result

    return LazyArray(tuple(shape), np.dtype(dtype), read)


def loaded_if_small(data: Array) -> Array:
    return data[...] if isinstance(data, LazyArray) and data.nbytes <= IN_MEMORY_BYTES else data


def stored(data: Array) -> np.ndarray:
    """``data`` as a NumPy array, for a library that needs one."""
    if isinstance(data, np.ndarray):
        return data
    result = scratch(data.shape, data.dtype)
    for box in pieces(data.shape):
        result[box] = data[box]
    return result


def scratch(shape: Sequence[int], dtype: Any, folder: Path | None = None) -> np.ndarray:
    """An array to fill. A large one is backed by a temporary file, by default in ``TMPDIR``."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) <= IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    try:
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            if hasattr(os, "posix_fallocate"):  # A full disk is then an error, not a crash.
                os.posix_fallocate(file.fileno(), 0, size)
            return np.memmap(file, dtype, "w+", shape=tuple(shape))
    except OSError as error:
        place = folder or f"{tempfile.gettempdir()}, which TMPDIR chooses"
        message = f"cannot keep {size / 1e6:.0f} MB in {place}: {error.strerror}"
        raise OSError(message) from error


def write_values(data: Array, file: IO[bytes]) -> None:
    """The bare values, in C order."""
    for box in pieces(data.shape):
        file.write(np.ascontiguousarray(data[box]).data)


def pieces(
    shape: Sequence[int], chunks: Sequence[int] | None = None, values: int | None = None
) -> Iterator[Box]:
    """Boxes of whole ``chunks`` and a few million ``values``, which cover ``shape`` in C order."""
    steps, values = list(chunks or [1] * len(shape)), _PIECE_VALUES if values is None else values
    for axis in reversed(range(len(shape))):
        steps[axis] = max(min(steps[axis] * max(values // math.prod(steps), 1), shape[axis]), 1)
    sides = zip(shape, steps, strict=True)
    return product(*([slice(i, min(i + step, n)) for i in range(0, n, step)] for n, step in sides))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)
