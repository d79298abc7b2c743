"""Large tensors on a CPU, whose fresh memory can take longer to fault in than to fill."""

import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

# NumPy asks Linux for huge pages for an array of this many bytes or more.
_HUGE_PAGE_BYTES = 2**22
_CACHE_LINE_BYTES = 64
# So many freed blocks are kept, of up to this size. That bounds what they add to the peak memory.
_SPARE_BLOCKS, _LARGEST_SPARE_BYTES = 2, 2**27

_SPARES: ContextVar[deque[np.ndarray] | None] = ContextVar("spare blocks", default=None)


def uninitialised(shape: Sequence[int], like: Tensor) -> Tensor:
    """An uninitialised tensor with the dtype and the device of ``like``.

    On a CPU, NumPy allocates a large one, because it asks for huge pages.
    """
    size = math.prod(shape) * like.dtype.itemsize
    if not like.is_cpu or size < _HUGE_PAGE_BYTES:
        return like.new_empty(shape)
    block = _block(size + _CACHE_LINE_BYTES)
    start = -block.ctypes.data % _CACHE_LINE_BYTES
    memory = block[start : start + size]
    if (spares := _SPARES.get()) is not None and size <= _LARGEST_SPARE_BYTES:
        weakref.finalize(memory, _keep, block, weakref.ref(spares))
    values = torch.frombuffer(memory.data, dtype=like.dtype)
    return values.view(*shape).detach()  # Autograd restricts what may be done to a view.


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Within this block, `uninitialised` reuses the memory of the tensors that were freed last."""
    token = _SPARES.set(deque(maxlen=_SPARE_BLOCKS))
    try:
        yield
    finally:
        _SPARES.reset(token)


def _block(size: int) -> np.ndarray:
    """A spare block of this size, or else a new one. Spares of other sizes are freed on the way."""
    if (spares := _SPARES.get()) is not None:
        with suppress(IndexError):  # Any thread may free a tensor, so only pop and append are safe.
            while len(block := spares.pop()) != size:
                del block
            return block
    return np.empty(size, np.uint8)


def _keep(block: np.ndarray, spares: weakref.ref[deque[np.ndarray]]) -> None:
    if (alive := spares()) is not None:
        alive.append(block)
