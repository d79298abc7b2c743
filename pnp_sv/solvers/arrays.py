"""The edge of a solver: whatever the user holds, to ``(B, C, H, W)`` and back."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnp_sv.channels import channels_last

_LAYOUTS = "(H, W), (C, H, W), (H, W, C) or (B, C, H, W)"


@dataclass(frozen=True)
class Layout:
    """The kind, axis order and precision of a measurement, so that results can match it."""

    shape: tuple[int, ...]
    channels_last: bool
    double: bool
    device: torch.device | None

    @classmethod
    def of(cls, y: Any, frame: tuple[int, int] | None) -> "Layout":
        """``frame`` is the operator's, if it has one; it tells (C, H, W) from (H, W, C)."""
        shape = tuple(np.shape(y))
        if len(shape) not in (2, 3, 4) or 0 in shape:
            raise ValueError(f"got y of shape {shape}; give {_LAYOUTS}")
        last = len(shape) == 3 and channels_last(shape, frame)
        if frame is not None and not last and shape[-2:] != frame:
            raise ValueError(
                f"got y of shape {shape}, but the operator is for {frame[0]}×{frame[1]} "
                f"frames; give {_LAYOUTS} of that size, or build the operator for this one"
            )
        if isinstance(y, Tensor):
            return cls(shape, last, y.dtype == torch.float64, y.device)
        # An array that knows its type, such as one of Dask or Zarr, is not read for it.
        dtype = y.dtype if hasattr(y, "dtype") else np.asarray(y).dtype
        return cls(shape, last, dtype.name == "float64", None)

    @property
    def counts(self) -> tuple[int, int]:
        """The numbers of images and of channels."""
        batch, channels = (1, 1, *(self.shape[-1:] if self.channels_last else self.shape[:-2]))[-2:]
        return batch, channels

    def pack(self, values: Any, name: str = "y") -> np.ndarray:
        """A float64 ``(B, C, H, W)`` copy. Masked entries of a masked array become NaN."""
        if isinstance(values, Tensor):
            values = values.detach().cpu()
            values = (values.double() if values.is_floating_point() else values).numpy()
        values = np.ma.asarray(values)
        if values.dtype.kind not in "biuf":
            raise ValueError(f"got {name} of type {values.dtype}; give real numbers")
        array = values.astype(np.float64).filled(np.nan)
        if self.channels_last and array.ndim == 2:
            array = array[..., None]
        try:
            array = np.broadcast_to(array, self.shape)
        except ValueError:
            message = f"got {name} of shape {values.shape} for y of shape {self.shape}"
            raise ValueError(message) from None
        array = np.moveaxis(array, -1, 0) if self.channels_last else array
        return array.reshape((1,) * (4 - array.ndim) + array.shape)

    def unpack(self, x: np.ndarray) -> Any:
        for _ in range(4 - len(self.shape)):
            x = x[0] if len(x) == 1 else x
        x = np.moveaxis(x, 0, -1) if self.channels_last else x
        floats = np.float64 if self.double else np.float32
        x = np.ascontiguousarray(x, bool if x.dtype == bool else floats)
        return x if self.device is None else torch.from_numpy(x).to(self.device)
