"""An image with what its file said about it, and the limits on what a file may declare."""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np

from pnp_sv.channels import channels_last

#: The side of the largest square plane, and of the largest that is restored block by block.
MAX_SIDE, MAX_SIDE_IN_BLOCKS = 16384, 131072
MAX_SAMPLES = 2**35
# Arrays beyond this many bytes are kept in a temporary file rather than in memory.
IN_MEMORY_BYTES = 2**27
_PIECE_VALUES = 2**22

AXES = {
    "T": "time",
    "Z": "depth",
    "C": "channel",
    "Y": "rows",
    "X": "columns",
    "S": "colour samples: RGB, with or without alpha",
    "Q": "any other stack",
}


@dataclass(frozen=True, kw_only=True)
class Metadata:
    """What is carried from an input file to its output.

    Attributes:
        pixel_size: Height and width of a pixel, in ``unit``, which is "µm" or "arcsec".
        dpi: The print resolution across and down, which says nothing about the optics.
        white: The value of full brightness, if it is not the integer type's largest, or 1.
        srgb: Whether the file declares sRGB encoding.
        exif: As Pillow serialises it. It includes the orientation, which is never applied.
        history: What has been done to the image, one line each.
        native: What only the same format can hold, by format name.
    """

    pixel_size: tuple[float, float] | None = None
    unit: str = "µm"
    dpi: tuple[float, float] | None = None
    channel_names: tuple[str, ...] | None = None
    white: float | None = None
    srgb: bool = False
    icc_profile: bytes | None = None
    exif: bytes | None = None
    history: tuple[str, ...] = ()
    native: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Image:
    """Pixels in the file's own type and axis order, with one letter of `AXES` for each axis."""

    data: np.ndarray
    axes: str
    metadata: Metadata = field(default_factory=Metadata)

    def __post_init__(self) -> None:
        known = self.axes.replace("Q", "")
        valid = len(set(known)) == len(known) and {"X", "Y"} <= set(known) <= set(AXES)
        if not valid or len(self.axes) != self.data.ndim:
            raise ValueError(
                f"got axes {self.axes!r} for an array of shape {self.data.shape}; give one letter "
                f"of {''.join(AXES)} for each axis, with Y and X among them"
            )
        if self.size("S") > 4:
            raise ValueError(f"got {self.size('S')} colour samples; name that axis C, not S")

    def size(self, axis: str) -> int:
        return self.data.shape[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.size("Y"), self.size("X")

    @property
    def colours(self) -> int:
        """3 for RGB and 1 for gray. Any further sample is alpha."""
        return 3 if self.size("S") >= 3 else 1

    @property
    def white(self) -> float:
        kind = self.data.dtype
        return self.metadata.white or (np.iinfo(kind).max if kind.kind in "iu" else 1.0)

    @property
    def stack_axes(self) -> str:
        return "".join(axis for axis in self.axes if axis not in "SYX")

    @property
    def stack(self) -> np.ndarray:
        """A view of the data as ``(*stack_axes, S, Y, X)``."""
        data, axes = self.data, self.axes
        if "S" not in axes:
            data, axes = data[..., None], axes + "S"
        return np.moveaxis(data, [axes.index(axis) for axis in "SYX"], [-3, -2, -1])

    def indices(self) -> Iterator[tuple[int, ...]]:
        """The place of each plane in `stack`."""
        return np.ndindex(self.stack.shape[:-3])

    @property
    def planes(self) -> np.ndarray:
        """Every plane but alpha, as ``(n, Y, X)``."""
        return self.stack[..., : self.colours, :, :].reshape(-1, *self.shape)

    def arranged(self, order: str) -> "Image":
        """A view with the axes sorted as in ``order``."""
        permutation = sorted(range(len(self.axes)), key=lambda i: order.index(self.axes[i]))
        axes = "".join(self.axes[i] for i in permutation)
        return Image(self.data.transpose(permutation), axes, self.metadata)


def check_declared(shape: Sequence[int], dtype: Any, axes: str, *, large: bool = False) -> None:
    """Refuse what a header declares, before any memory is taken for it."""
    shape = tuple(int(n) for n in shape)
    if np.dtype(dtype).kind not in "biuf":
        raise ValueError(f"it holds values of type {dtype}, and an image needs real numbers")
    if len(shape) < 2 or min(shape) < 1:
        raise ValueError(f"it holds an array of shape {shape}, which is not an image")
    plane = math.prod(n for n, axis in zip(shape, axes, strict=True) if axis in "YX")
    side = MAX_SIDE_IN_BLOCKS if large else MAX_SIDE
    if plane > side**2 or math.prod(shape) > MAX_SAMPLES:
        raise ValueError(
            f"it declares a shape of {shape}; the limits are {side}×{side} pixels a plane and "
            "2³⁵ values in all"
        )


def scratch(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """An array to fill. A large one is backed by a temporary file, so stacks need little memory."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) <= IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        if hasattr(os, "posix_fallocate"):  # A full disk is then an error, not a crash.
            os.posix_fallocate(file.fileno(), 0, size)
        return np.memmap(file, dtype, "w+", shape=tuple(shape))


def pieces(
    shape: Sequence[int], chunks: Sequence[int] | None = None
) -> Iterator[tuple[slice, ...]]:
    """Boxes of whole ``chunks`` and a few million values, which together cover ``shape``."""
    steps = list(chunks or [1] * len(shape))
    for axis in reversed(range(len(shape))):
        steps[axis] = min(steps[axis] * max(_PIECE_VALUES // math.prod(steps), 1), shape[axis])
    spans = ([slice(i, i + step) for i in range(0, shape[a], step)] for a, step in enumerate(steps))
    return product(*spans)


def guess_axes(shape: Sequence[int]) -> str:
    """For arrays that come without: a short last axis is colour, and leading axes are stacks."""
    if channels_last(shape[-3:]):
        return "Q" * (len(shape) - 3) + ("YXS" if shape[-1] == 3 else "YXC")
    return "Q" * (len(shape) - 2) + "YX"


def choose(names: Sequence[str], wanted: str | None) -> str:
    """The one array of a file that is meant."""
    if not names:
        raise ValueError("it holds no image")
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    listed = ", ".join(names[:20]) + (", …" if len(names) > 20 else "")
    problem = "several arrays could be meant" if wanted is None else f"it has no array {wanted!r}"
    raise ValueError(f"{problem}; add one of these to the path after '::' ({listed})")
