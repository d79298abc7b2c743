"""An image with what its file said about it, and the limits on what a file may declare."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from pnp_sv.base.channels import channels_last
from pnp_sv.io.colour import LINEAR, SRGB, Curve, tabulated
from pnp_sv.io.lazy import Array, Box, flipped, part, pieces, with_last_axis
from pnp_sv.io.metadata import FIELDS, Metadata, pair

#: The side of the largest square plane, and of the largest that is restored block by block.
MAX_SIDE, MAX_SIDE_IN_BLOCKS = 16384, 131072
MAX_SAMPLES = 2**35

AXES = {
    "T": "time",
    "Z": "depth",
    "C": "channel",
    "Y": "rows",
    "X": "columns",
    "S": "colour samples: RGB, with or without alpha",
    "Q": "any other stack",
}

Index = tuple[int, ...]
WHOLE: Box = ()


@dataclass(frozen=True)
class Image:
    """Values in the file's own type and axis order, with one letter of `AXES` for each axis.

    ``data`` is a NumPy array, or a `LazyArray` that leaves a large file on disk. Whatever the
    ``metadata`` says of channels or planes that the data do not have is dropped.

    ``uncertainty`` has the standard deviation of each value: a FITS file's own, or a result's.
    A copy with other ``data`` does not inherit it. ``weights`` has the trust that the file puts in
    each value, and is 0 where it flags one as bad.

    In the view that `as_volumes` gives, ``depth`` names an axis that is part of each "plane".
    """

    data: Any
    axes: str
    metadata: Metadata = field(default_factory=Metadata)
    depth: str = field(default="", kw_only=True)
    uncertainty: Any = field(default=None, kw_only=True)
    weights: Any = field(default=None, kw_only=True)
    # The data and the uncertainty that came together, which `dataclasses.replace` hands on.
    _pair: tuple[Any, Any] | None = field(default=None, kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self._pair and self._pair[0] is not self.data and self._pair[1] is self.uncertainty:
            object.__setattr__(self, "uncertainty", None)
        together = None if self.uncertainty is None else (self.data, self.uncertainty)
        object.__setattr__(self, "_pair", together)
        if self.weights is not None and self.weights.shape != self.data.shape:
            object.__setattr__(self, "weights", None)
        known = self.axes.replace("Q", "")
        valid = len(set(known)) == len(known) and set(known) <= set(AXES)
        if not valid or len(self.axes) != self.data.ndim or {self.rows, "X"} - set(known):
            raise ValueError(
                f"got axes {self.axes!r} for an array of shape {self.data.shape}; give one letter "
                f"of {''.join(AXES)} for each axis, with Y and X among them"
            )
        if self.size("S") > 4:
            raise ValueError(f"got {self.size('S')} colour samples; name that axis C, not S")
        if self.uncertainty is not None and self.uncertainty.shape != self.data.shape:
            raise ValueError(
                f"got an uncertainty of shape {self.uncertainty.shape} for values of shape "
                f"{self.data.shape}; give one for each value, or None"
            )
        meta = self.metadata
        stated = meta.stated().items()
        unfit = [k for k, v in stated if FIELDS[k].get("each") and len(v) != self.size("C")]
        if meta.stamps is not None and meta.stamps.shape != self.plane_counts:
            unfit.append("stamps")
        if meta.mosaic and self.size("S") > 1:
            unfit.append("mosaic")
        if unfit:
            object.__setattr__(self, "metadata", replace(meta, **dict.fromkeys(unfit)))  # type: ignore[arg-type]

    def size(self, axis: str) -> int:
        return self.data.shape[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def rows(self) -> str:
        """The axis down a plane. A scanning microscope's vertical section has Z there."""
        return "Z" if self.size("Y") == 1 < self.size("Z") and not self.depth else "Y"

    @property
    def space(self) -> str:
        """The axes within a plane, or a volume."""
        return self.depth + self.rows + "X"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(self.size, self.space))

    @property
    def depth_axis(self) -> str:
        """The axis along which the planes can form volumes: Z, or else the only Q. Or ``""``."""
        axis = "Z" if "Z" in self.axes else "Q"
        fits = self.axes.count(axis) == 1 and self.size(axis) > 1 and self.rows == "Y"
        return axis if fits else ""

    def as_volumes(self) -> "Image":
        """A view in which each "plane" is a volume, along `depth_axis`."""
        if not self.depth_axis:
            raise ValueError(
                f"got an image of axes {self.axes} {self.data.shape} for a 3-D blur; name the axis "
                "that is depth, as in --axes ZYX, or give --planes for the PSF's plane in focus"
            )
        return replace(self, depth=self.depth_axis)

    @property
    def spacing(self) -> tuple[float, float] | None:
        """The distance between a plane's rows and between its columns, in µm."""
        down, across = self.metadata.pixel_size or (None, None)
        return pair(down if self.rows == "Y" else self.metadata.z_step, across)

    @property
    def voxel_size(self) -> tuple[float, float, float] | None:
        """As (z, y, x) in µm, if the file states all three."""
        meta = self.metadata
        return (meta.z_step, *meta.pixel_size) if meta.z_step and meta.pixel_size else None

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
        return "".join(axis for axis in self.axes if axis not in "S" + self.space)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return self.stack.shape[: len(self.stack_axes)]

    @property
    def plane_counts(self) -> tuple[int, ...]:
        """The shape of the data, with 1 for the axes within a plane."""
        sides = zip(self.axes, self.data.shape, strict=True)
        return tuple(n if axis in self.stack_axes + self.depth else 1 for axis, n in sides)

    @property
    def stack(self) -> Any:
        """A view of the data as ``(*stack_axes, S, *space)``."""
        return self.stacked(self.data)

    def stacked(self, data: Array) -> Any:
        """Any array that has these axes, arranged like `stack`."""
        data, axes = (
            (data, self.axes) if "S" in self.axes else (with_last_axis(data), self.axes + "S")
        )
        last = [axes.index(axis) for axis in "S" + self.space]
        return data.transpose([i for i in range(len(axes)) if i not in last] + last)

    def indices(self) -> Iterator[Index]:
        """The place of each plane in `stack`."""
        return np.ndindex(self.stack_shape)

    def plane(self, index: Index) -> Any:
        """A view of one plane, as ``(S, *space)``."""
        return part(self.stack, index)

    @property
    def planes(self) -> np.ndarray:
        """Every plane but alpha, as ``(n, *space)``."""
        colours = *(slice(None) for _ in self.stack_axes), slice(self.colours)
        return self.stack[colours].reshape(-1, *self.shape)

    def curve(self, linearize: bool | None = None) -> Curve:
        """How the values encode light. ``linearize`` overrides the file: sRGB, or linear."""
        meta = self.metadata
        if linearize is None and meta.curve:
            return tabulated(meta.curve)
        return SRGB if (meta.srgb if linearize is None else linearize) else LINEAR

    def light(self, index: Index, box: Box = WHOLE, linearize: bool | None = None) -> np.ndarray:
        """Part of a plane, as ``(1 or 3, *space)`` floats in linear light. White is kept."""
        values, curve = np.asarray(self.plane(index)[: self.colours, *box]), self.curve(linearize)
        if curve is LINEAR:
            return values.astype(np.promote_types(values.dtype, np.float32))
        return self.white * curve.decode(values / self.white)

    def trust(self, index: Index, box: Box = WHOLE) -> Any:
        """The file's weights for that part. They are 0 for transparent and for flagged pixels."""
        opaque = self.size("S") == self.colours or self.plane(index)[self.colours, *box] != 0
        if self.weights is None:
            return opaque
        return opaque * self.stacked(self.weights)[*index, : self.colours, *box]

    def measured(self, index: Index, box: Box = WHOLE) -> Any:
        """Which pixels of that part have any `trust`."""
        return self.trust(index, box) > 0

    def flagged_count(self) -> int:
        """How many values have a weight of 0."""
        if self.weights is None:
            return 0
        return sum(int(np.sum(self.weights[box] == 0)) for box in pieces(self.data.shape))

    def arranged(self, order: str) -> "Image":
        """A view with the axes sorted as in ``order``."""
        return self.transposed(self.permutation(order))

    def permutation(self, order: str) -> list[int]:
        return sorted(range(self.data.ndim), key=lambda i: order.index(self.axes[i]))

    def transposed(self, permutation: Sequence[int]) -> "Image":
        axes = "".join(self.axes[i] for i in permutation)
        return self._with_axes(lambda array: array.transpose(permutation), axes)

    def in_row_order(self, order: str | None) -> "Image":
        """A view turned upside down, if its file states the opposite `Metadata.row_order`."""
        if None in (order, self.metadata.row_order) or order == self.metadata.row_order:
            return self
        if self.metadata.mosaic:
            raise ValueError(f"got mosaics whose rows run both ways; make all {order}")
        turned = self.viewed(partial(flipped, axis=self.axes.index(self.rows)))
        return replace(turned, metadata=replace(self.metadata, row_order=order))

    def including(self, axis: str) -> "Image":
        """A view that has this axis, if only of length 1."""
        return self if axis in self.axes else self._with_axes(with_last_axis, self.axes + axis)

    def record(self, without: Collection[str] = ()) -> dict[str, Any]:
        """The layout and the `Metadata.record`, for a writer to keep beside the values."""
        return {"axes": self.axes, "shape": self.data.shape, **self.metadata.record(without)}

    def viewed(self, view: Callable[[Any], Any], **changes: Any) -> "Image":
        """With one ``view`` of the data, of their uncertainty and of their weights."""
        arrays = {name: getattr(self, name) for name in ("data", "uncertainty", "weights")}
        views = {name: view(array) for name, array in arrays.items() if array is not None}
        return replace(self, _pair=None, **views, **changes)

    def _with_axes(self, view: Callable[[Any], Any], axes: str) -> "Image":
        meta = self.metadata
        if meta.stamps is not None:
            meta = replace(meta, stamps=view(meta.stamps))
        return self.viewed(view, axes=axes, metadata=meta)


def recorded(data: Array, axes: str, stated: Metadata, record: Mapping[str, Any]) -> Image:
    """What a file states, completed from the `Image.record` in it.

    Other programs copy a header to data that they have cut or binned. A record of another number
    of values is therefore ignored.
    """
    shape = tuple(record.get("shape", data.shape))
    if math.prod(shape) != data.size:
        return Image(data, axes, stated)
    if stated.stamps is not None:
        sides = zip(record.get("axes", axes), shape, strict=True)
        counts = [1 if axis in "SYX" else n for axis, n in sides]
        fits = math.prod(counts) == stated.stamps.size
        stated = replace(stated, stamps=stated.stamps.reshape(counts) if fits else None)
    data = data if shape == data.shape else data.reshape(shape)
    return Image(data, record.get("axes", axes), stated.completed(record))


def check_declared(shape: Sequence[int], dtype: Any, axes: str, *, large: bool = False) -> None:
    """Refuse what a header declares, before any memory is taken for it."""
    shape = tuple(int(n) for n in shape)
    if np.dtype(dtype).kind not in "biuf":
        raise ValueError(f"it holds values of type {dtype}, and an image needs real numbers")
    if len(shape) < 2 or min(shape) < 1:
        raise ValueError(f"it holds an array of shape {shape}, which is not an image")
    within = "YX" if "Y" in axes else "ZX"
    plane = math.prod(n for n, axis in zip(shape, axes, strict=True) if axis in within)
    side = MAX_SIDE_IN_BLOCKS if large else MAX_SIDE
    if plane > side**2 or math.prod(shape) > MAX_SAMPLES:
        raise ValueError(
            f"it declares a shape of {shape}; the limits are {side}×{side} pixels a plane and "
            "2³⁵ values in all"
        )


def guess_axes(shape: Sequence[int]) -> str:
    """For arrays that come without: a short last axis is colour, and leading axes are stacks."""
    if channels_last(shape[-3:]):
        return "Q" * (len(shape) - 3) + ("YXS" if shape[-1] == 3 else "YXC")
    return "Q" * (len(shape) - 2) + "YX"


def known_axes(names: Collection[str]) -> str:
    """Another library's names for axes, with Q for those that mean nothing to us."""
    return "".join(name if name in AXES else "Q" for name in names)


class SeveralArraysError(ValueError):
    """A file holds several images, and the path does not say which."""

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = names


def choose(names: Sequence[str], wanted: str | None) -> str:
    """The one array of a file that is meant."""
    if not names:
        raise ValueError("it holds no image")
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    listed = ", ".join(names[:20]) + (", …" if len(names) > 20 else "")
    advice = f"add one of these to the path after '::' ({listed})"
    if wanted is None:
        raise SeveralArraysError(f"several arrays could be meant; {advice}", names)
    raise ValueError(f"it has no array {wanted!r}; {advice}")


def choose_scene(names: Sequence[str | None], wanted: str | None) -> int:
    """Scenes go by their number from 0, and by their name if all have different ones."""
    numbers = list(map(str, range(len(names))))
    named = [name for name in dict.fromkeys(names) if name]
    keys = (
        named
        if len(named) == len(names) and (wanted in named or wanted not in numbers)
        else numbers
    )
    return keys.index(choose(keys, wanted))
