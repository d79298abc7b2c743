"""The edge of a solver: from whatever array the user holds to ``(B, C, *space)``, and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.channels import channels_last
from pnp_sv.physics.checks import format_shape

_LAYOUTS = {
    2: "(H, W), (C, H, W), (H, W, C) or (B, C, H, W)",
    3: "(D, H, W), (C, D, H, W), (D, H, W, C) or (B, C, D, H, W)",
}


@dataclass(frozen=True)
class Layout:
    """The kind, axis order and precision of a measurement, so that results can match it.

    Attributes:
        double: Whether it has double precision.
        device: Where it lies if it is a tensor, and otherwise None.
        axes: The number of its spatial axes.
    """

    shape: tuple[int, ...]
    channels_last: bool
    double: bool
    device: torch.device | None
    axes: int = 2

    @classmethod
    def of(cls, y: Any, frame: tuple[int, ...] | None) -> "Layout":
        """Read the layout of y. The operator's ``frame`` tells (C, H, W) from (H, W, C)."""
        shape = tuple(np.shape(y))
        axes_by_shape = 3 if len(shape) == 5 else 2
        axes = len(frame) if frame else axes_by_shape
        if not 0 <= len(shape) - axes <= 2 or 0 in shape:
            raise ValueError(f"got y of shape {shape}; give {_LAYOUTS[axes]}")
        is_last = len(shape) == axes + 1 and channels_last(shape, frame)
        if frame is not None and not is_last and shape[-axes:] != frame:
            raise ValueError(
                f"got y of shape {shape}, but the operator is for {format_shape(frame)} frames; "
                f"give {_LAYOUTS[axes]} of that size, or build the operator for this one"
            )
        if isinstance(y, Tensor):
            return cls(shape, is_last, y.dtype == torch.float64, y.device, axes)
        # An array that knows its type, such as one of Dask or Zarr, is not read for it.
        dtype = y.dtype if hasattr(y, "dtype") else np.asarray(y).dtype
        return cls(shape, is_last, dtype.name == "float64", None, axes)

    @property
    def counts(self) -> tuple[int, int]:
        """The numbers of images and of channels."""
        leading = self.shape[-1:] if self.channels_last else self.shape[: -self.axes]
        batch, channels = (1, 1, *leading)[-2:]
        return batch, channels

    def pack(self, values: Any, name: str = "y") -> np.ndarray:
        """Return a float64 ``(B, C, *space)`` copy. Masked entries of a masked array become NaN."""
        if isinstance(values, Tensor):
            values = values.detach().cpu()
            values = (values.double() if values.is_floating_point() else values).numpy()
        values = np.ma.asarray(values)
        if values.dtype.kind not in "biuf":
            raise ValueError(f"got {name} of type {values.dtype}; give real numbers")
        array = values.astype(np.float64).filled(np.nan)
        if self.channels_last and array.ndim == self.axes:
            array = array[..., None]
        try:
            array = np.broadcast_to(array, self.shape)
        except ValueError:
            message = f"got {name} of shape {values.shape} for y of shape {self.shape}"
            raise ValueError(message) from None
        array = np.moveaxis(array, -1, 0) if self.channels_last else array
        return array.reshape((1,) * (self.axes + 2 - array.ndim) + array.shape)

    def planes(self, y: Tensor) -> Tensor:
        """Return y as ``(B · C, *space)``, with its gradient."""
        y = y.movedim(-1, 0) if self.channels_last else y
        return y.reshape(-1, *y.shape[-self.axes :])

    def arrange(self, x: Any) -> Any:
        """Give a ``(B, C, *space)`` array or tensor the axes of y."""
        for _ in range(self.axes + 2 - len(self.shape)):
            x = x[0] if len(x) == 1 else x
        library = torch if isinstance(x, Tensor) else np
        return library.moveaxis(x, 0, -1) if self.channels_last else x

    def unpack(self, parts: Sequence[np.ndarray]) -> Any:
        """Join the ``(C, *space)`` maps of all parts into an array of y's kind and layout."""
        batch = np.concatenate(parts).reshape(self.counts[0], -1, *parts[0].shape[1:])
        floats = np.float64 if self.double else np.float32
        array = np.ascontiguousarray(self.arrange(batch), bool if batch.dtype == bool else floats)
        return array if self.device is None else torch.from_numpy(array).to(self.device)
