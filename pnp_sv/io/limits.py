"""Limits on what a file may declare, so that a damaged or hostile header cannot exhaust memory.

The values are choices, meant to lie well above the size of real data.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

#: A plane may have as many pixels as a square with this side.
MAX_SIDE = 16384
#: This larger side applies to a plane that is read and restored block by block.
MAX_SIDE_IN_BLOCKS = 131072
#: A file may hold this many values in all.
MAX_VALUES = 2**35
#: This lower count applies to NPZ and MAT v5, whose arrays can only be read whole.
MAX_VALUES_IN_MEMORY = 2**31

#: Every format gives this reason for a file that ends too early.
TRUNCATED = "it is truncated: its header declares more data than the file holds"


def check_declared(shape: Sequence[int], dtype: Any, axes: str, *, large: bool = False) -> None:
    """Refuse a header that does not declare an image of real numbers within the limits.

    A reader calls this before it allocates anything. ``large`` admits `MAX_SIDE_IN_BLOCKS`.
    """
    shape = tuple(int(length) for length in shape)
    if np.dtype(dtype).kind not in "biuf":
        raise ValueError(f"it holds values of type {dtype}, and an image needs real numbers")
    if len(shape) < 2 or min(shape) < 1:
        raise ValueError(f"it holds an array of shape {shape}, which is not an image")
    plane_axes = "YX" if "Y" in axes else "ZX"
    pixels = math.prod(n for n, axis in zip(shape, axes, strict=True) if axis in plane_axes)
    side = MAX_SIDE_IN_BLOCKS if large else MAX_SIDE
    if pixels > side**2 or math.prod(shape) > MAX_VALUES:
        raise ValueError(
            f"it declares a shape of {shape}; the limits are {side}×{side} pixels a plane and "
            "2³⁵ values in all"
        )


def check_declared_in_memory(shape: tuple[int, ...], dtype: Any, axes: str) -> None:
    """Refuse what `check_declared` does, and an array that is too large to be read whole."""
    check_declared(shape, dtype, axes)
    if math.prod(shape) > MAX_VALUES_IN_MEMORY:
        raise ValueError(f"it declares a shape of {shape}; this format's limit is 2³¹ values")
