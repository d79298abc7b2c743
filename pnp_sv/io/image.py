"""An image: its values, the names of their axes, and what its file said about them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from pnp_sv.base.channels import MAX_SAMPLES_PER_PIXEL
from pnp_sv.io.axes import AXES
from pnp_sv.io.colour import LINEAR, SRGB, TransferCurve, tabulated_curve
from pnp_sv.io.lazy import Array, Box, chunk_boxes, lazy_append_axis, lazy_flip, lazy_index
from pnp_sv.io.metadata import FIELDS, Metadata
from pnp_sv.io.parsing import pair_or_none

#: The position of one plane in a stack, with an entry for each of `Image.stack_axes`.
Index = tuple[int, ...]
_WHOLE_PLANE: Box = ()


@dataclass(frozen=True)
class Image:
    """The values of an image or a stack, in the file's dtype and axis order, with their metadata.

    Attributes:
        data: A NumPy array, or a `LazyArray` that leaves a large file on disk.
        axes: One letter for each axis of ``data``: T for time, Z for depth, C for channels, Y for
            rows, X for columns, S for RGB or alpha samples, and Q for any other stack.
        metadata: What else the file says. Entries for channels or planes are dropped if their
            number does not match the data.
        depth: Empty, except in the view that `as_volumes` gives. There it is the letter of the
            axis that makes each "plane" a volume.
        uncertainty: The standard deviation of each value, from a FITS file or from a solver. A
            copy with other ``data`` does not inherit it.
        weights: The file's weight for each value, which is 0 where it flags one as bad.
    """

    data: Any
    axes: str
    metadata: Metadata = field(default_factory=Metadata)
    depth: str = field(default="", kw_only=True)
    uncertainty: Any = field(default=None, kw_only=True)
    weights: Any = field(default=None, kw_only=True)
    # `dataclasses.replace` copies this field, so a copy can tell which of the two was replaced.
    _data_and_uncertainty: tuple[Any, Any] | None = field(
        default=None, kw_only=True, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        # The class is frozen, so what no longer describes the data is dropped through `object`.
        if self._uncertainty_is_stale():
            object.__setattr__(self, "uncertainty", None)
        pair = None if self.uncertainty is None else (self.data, self.uncertainty)
        object.__setattr__(self, "_data_and_uncertainty", pair)
        if self.weights is not None and self.weights.shape != self.data.shape:
            object.__setattr__(self, "weights", None)
        self._check_shapes()
        object.__setattr__(self, "metadata", self._matching_metadata())

    def _uncertainty_is_stale(self) -> bool:
        """Whether this is a copy that has new data, but still has the original's uncertainty."""
        if self._data_and_uncertainty is None:
            return False
        old_data, old_uncertainty = self._data_and_uncertainty
        return self.data is not old_data and self.uncertainty is old_uncertainty

    def _check_shapes(self) -> None:
        named = self.axes.replace("Q", "")  # Only Q may occur more than once.
        letters_are_valid = len(set(named)) == len(named) and set(named) <= set(AXES)
        if (
            not letters_are_valid
            or len(self.axes) != self.data.ndim
            or not {self.rows, "X"} <= set(named)
        ):
            raise ValueError(
                f"got axes {self.axes!r} for an array of shape {self.data.shape}; give one letter "
                f"of {''.join(AXES)} for each axis, with Y and X among them"
            )
        if self.size("S") > MAX_SAMPLES_PER_PIXEL:
            raise ValueError(f"got {self.size('S')} colour samples; name that axis C, not S")
        if self.uncertainty is not None and self.uncertainty.shape != self.data.shape:
            raise ValueError(
                f"got an uncertainty of shape {self.uncertainty.shape} for values of shape "
                f"{self.data.shape}; give one for each value, or None"
            )

    def _matching_metadata(self) -> Metadata:
        """Return the metadata without the fields that contradict the shape of the data."""
        meta = self.metadata
        dropped: dict[str, Any] = {
            name: None
            for name, value in meta.known_fields().items()
            if FIELDS[name].per_channel and len(value) != self.size("C")
        }
        if meta.stamps is not None and meta.stamps.shape != self.plane_counts:
            dropped["stamps"] = None
        if meta.mosaic and self.size("S") > 1:
            dropped["mosaic"] = None
        return replace(meta, **dropped) if dropped else meta

    # The following members describe the geometry of one plane or volume.

    def size(self, axis: str) -> int:
        """Return the length of the axis with this letter, or 1 if the image does not have it."""
        return self.data.shape[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def rows(self) -> str:
        """The letter of a plane's vertical axis: Y, or Z in a microscope's vertical section."""
        is_vertical_section = self.size("Y") == 1 and self.size("Z") > 1 and not self.depth
        return "Z" if is_vertical_section else "Y"

    @property
    def space(self) -> str:
        """The letters of the spatial axes of one plane or volume, such as ``"YX"``."""
        return self.depth + self.rows + "X"

    @property
    def shape(self) -> tuple[int, ...]:
        """The spatial shape of one plane or volume. ``data.shape`` has all the axes."""
        return tuple(map(self.size, self.space))

    @property
    def depth_axis(self) -> str:
        """The axis along which the planes can form volumes: Z, or else the only Q, or ``""``."""
        axis = "Z" if "Z" in self.axes else "Q"
        usable = self.axes.count(axis) == 1 and self.size(axis) > 1 and self.rows == "Y"
        return axis if usable else ""

    @property
    def spacing(self) -> tuple[float, float] | None:
        """The distances between a plane's rows and between its columns, in µm, if known."""
        pixel_height, pixel_width = self.metadata.pixel_size or (None, None)
        row_step = pixel_height if self.rows == "Y" else self.metadata.z_step
        return pair_or_none(row_step, pixel_width)

    @property
    def voxel_size(self) -> tuple[float, float, float] | None:
        """The size of a voxel as (z, y, x) in µm, if the file states all three."""
        meta = self.metadata
        return (meta.z_step, *meta.pixel_size) if meta.z_step and meta.pixel_size else None

    # The following members present the image as a stack of planes.

    @property
    def colours(self) -> int:
        """The number of colour samples, which is 3 for RGB and 1 for gray. Any other is alpha."""
        return 3 if self.size("S") >= 3 else 1

    @property
    def stack_axes(self) -> str:
        """The letters of the axes that run from plane to plane, in the order of the data."""
        return "".join(axis for axis in self.axes if axis not in "S" + self.space)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The lengths of the `stack_axes`."""
        return self.stack.shape[: len(self.stack_axes)]

    @property
    def plane_counts(self) -> tuple[int, ...]:
        """The shape of the data, with 1 for each axis that lies within a 2-D plane."""
        between_planes = self.stack_axes + self.depth
        lengths = zip(self.axes, self.data.shape, strict=True)
        return tuple(length if axis in between_planes else 1 for axis, length in lengths)

    @property
    def stack(self) -> Any:
        """A view of the data as ``(*stack_axes, S, *space)``."""
        return self.as_stack(self.data)

    def as_stack(self, array: Array) -> Any:
        """View an ``array`` that has this image's axes as ``(*stack_axes, S, *space)``."""
        axes = self.axes
        if "S" not in axes:
            array = lazy_append_axis(array)
            axes += "S"
        inner = [axes.index(axis) for axis in "S" + self.space]
        outer = [i for i in range(len(axes)) if i not in inner]
        return array.transpose(outer + inner)

    def indices(self) -> Iterator[Index]:
        """Iterate over the index of each plane in `stack`."""
        return np.ndindex(self.stack_shape)

    def plane(self, index: Index) -> Any:
        """Return a view of one plane, as ``(S, *space)``."""
        return lazy_index(self.stack, index)

    @property
    def planes(self) -> np.ndarray:
        """Every plane as ``(n, *space)``. Each colour counts as a plane, and alpha is left out."""
        every_plane = [slice(None)] * len(self.stack_axes)
        return self.stack[*every_plane, : self.colours].reshape(-1, *self.shape)

    # The following members interpret the stored values.

    @property
    def white(self) -> float:
        """The value of full brightness: the file's, or else the largest integer, or else 1."""
        dtype = self.data.dtype
        return self.metadata.white or (np.iinfo(dtype).max if dtype.kind in "iu" else 1.0)

    def curve(self, linearize: bool | None = None) -> TransferCurve:
        """Return the transfer curve by which the values encode light.

        ``linearize`` overrides the file: True means sRGB, and False means linear.
        """
        meta = self.metadata
        if linearize is None and meta.curve:
            return tabulated_curve(meta.curve)
        is_srgb = meta.srgb if linearize is None else linearize
        return SRGB if is_srgb else LINEAR

    def light(
        self, index: Index, box: Box = _WHOLE_PLANE, linearize: bool | None = None
    ) -> np.ndarray:
        """Read a ``box`` of one plane in linear light, as ``(1 or 3, *space)`` floats.

        The result is scaled so that `white` keeps its value.
        """
        values = np.asarray(self.plane(index)[: self.colours, *box])
        curve = self.curve(linearize)
        if curve is LINEAR:
            return values.astype(np.promote_types(values.dtype, np.float32))
        return self.white * curve.decode(values / self.white)

    def pixel_weights(self, index: Index, box: Box = _WHOLE_PLANE) -> Any:
        """Return the file's weights for a ``box`` of one plane, which broadcast with `light`.

        Transparent and flagged pixels have a weight of 0. A file with neither alpha nor weights
        gives the single value True.
        """
        has_alpha = self.size("S") > self.colours
        opaque = self.plane(index)[self.colours, *box] != 0 if has_alpha else True
        if self.weights is None:
            return opaque
        return opaque * self.as_stack(self.weights)[*index, : self.colours, *box]

    def measured_mask(self, index: Index, box: Box = _WHOLE_PLANE) -> Any:
        """Return True for the pixels in a ``box`` of one plane whose weight is above 0."""
        return self.pixel_weights(index, box) > 0

    def flagged_count(self) -> int:
        """Count the values whose entry in ``weights`` is 0."""
        if self.weights is None:
            return 0
        return sum(int(np.sum(self.weights[box] == 0)) for box in chunk_boxes(self.data.shape))

    def record(self, without: Collection[str] = ()) -> dict[str, Any]:
        """Return the axes, the shape and `Metadata.record`, which a writer stores as JSON."""
        return {"axes": self.axes, "shape": self.data.shape, **self.metadata.record(without)}

    # The following methods return views, and copy no values.

    def as_volumes(self) -> "Image":
        """Return a view in which each "plane" is a volume, along `depth_axis`."""
        if not self.depth_axis:
            raise ValueError(
                f"got an image of axes {self.axes} {self.data.shape} for a 3-D blur; name the axis "
                "that is depth, as in --axes ZYX, or give --planes for the PSF's plane in focus"
            )
        return replace(self, depth=self.depth_axis)

    def with_axis(self, axis: str) -> "Image":
        """Return a view that has this axis. If it is missing, it is appended with length 1."""
        if axis in self.axes:
            return self
        return self._change_axes(lazy_append_axis, self.axes + axis)

    def with_axis_order(self, order: str) -> "Image":
        """Return a view whose axes are sorted as their letters are in ``order``."""
        return self.permute_axes(self.permutation(order))

    def permutation(self, order: str) -> list[int]:
        """Return the permutation that sorts the axes as their letters are in ``order``."""
        return sorted(range(self.data.ndim), key=lambda i: order.index(self.axes[i]))

    def permute_axes(self, permutation: Sequence[int]) -> "Image":
        """Return a view with the axes permuted, as by ``numpy.transpose``."""
        axes = "".join(self.axes[i] for i in permutation)
        return self._change_axes(lambda array: array.transpose(permutation), axes)

    def in_row_order(self, order: str | None) -> "Image":
        """Return a view that is upside down if the file states the opposite row ``order``."""
        if None in (order, self.metadata.row_order) or order == self.metadata.row_order:
            return self
        if self.metadata.mosaic:
            raise ValueError(f"got mosaics whose rows run both ways; make all {order}")
        flip = partial(lazy_flip, axis=self.axes.index(self.rows))
        return self.map_arrays(flip, metadata=replace(self.metadata, row_order=order))

    def map_arrays(self, function: Callable[[Any], Any], **changes: Any) -> "Image":
        """Return a copy with ``function`` applied to the data, the uncertainty and the weights.

        ``changes`` replace other fields.
        """
        arrays = {"data": self.data, "uncertainty": self.uncertainty, "weights": self.weights}
        results = {name: function(array) for name, array in arrays.items() if array is not None}
        return replace(self, _data_and_uncertainty=None, **results, **changes)

    def _change_axes(self, rearrange: Callable[[Any], Any], new_axes: str) -> "Image":
        """Apply ``rearrange`` to every array that has the image's axes, the stamps included."""
        meta = self.metadata
        if meta.stamps is not None:
            meta = replace(meta, stamps=rearrange(meta.stamps))
        return self.map_arrays(rearrange, axes=new_axes, metadata=meta)
