"""What a user gives a calibration, checked and in one layout."""

from typing import Any

import numpy as np
import torch

from pnp_sv.base.channels import channels_last
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.checks import format_shape, real_tensor

MAX_PSF_SIZE = 129


def check_side(name: str, size: int | None) -> None:
    if size is not None and not (3 <= size <= MAX_PSF_SIZE and size % 2 == 1):
        raise ValueError(f"got {name}={size}; give an odd size from 3 to {MAX_PSF_SIZE}")


def as_pictures(beads: Any, volume: bool) -> np.ndarray:
    """As ``(N, C, *space)``."""
    axes, names = (3, "D, H, W") if volume else (2, "H, W")
    several = isinstance(beads, list | tuple) and len(beads) and np.ndim(beads[0]) >= axes
    ragged = isinstance(beads, list | tuple) and len({np.shape(part) for part in beads}) > 1
    given = beads if several or ragged or np.ndim(beads) == axes + 2 else [beads]
    arrays = [_array(a) for a in given]
    shapes = sorted({a.shape for a in arrays})
    if len(shapes) != 1 or len(shapes[0]) - axes not in (0, 1) or arrays[0].dtype.kind not in "iuf":
        raise ValueError(
            f"got images of shapes {shapes}; give real ({names}) or (C, {names}) images of one size"
        )
    stack = np.array(arrays, np.float32 if volume else float)
    stack = np.moveaxis(stack, 3, 1) if not volume and channels_last(shapes[0]) else stack
    if min(stack.shape[-2:]) < 16 or (volume and stack.shape[-3] < 5):
        least = "a stack needs 5 planes, and " * volume
        raise ValueError(
            f"got images of shape {shapes[0]}; {least}each side must be at least 16 pixels"
        )
    return stack.reshape(len(stack), -1, *stack.shape[-axes:])


def as_masks(exclude: Any, count: int, shape: Shape) -> list[np.ndarray]:
    """For each of ``count`` pictures of ``shape``, the pixels to leave out."""
    exclude = np.zeros(shape[-2:], bool) if exclude is None else exclude
    masks = _for_each(exclude, "masks to exclude", count)
    for mask in masks:
        if mask.dtype != bool or mask.shape not in (shape, shape[-2:]):
            raise ValueError(
                f"got exclude of type {mask.dtype} and shape {mask.shape}; give a boolean mask of "
                f"{format_shape(shape)} that is True at the pixels to leave out"
            )
    if any(mask.all() for mask in masks):
        raise ValueError("got exclude that is True everywhere; it marks the pixels to leave out")
    return [np.broadcast_to(mask, shape) for mask in masks]


def as_places(sources: Any, count: int, shape: Shape) -> list[np.ndarray]:
    """For each of ``count`` pictures of ``shape``, the ``(n, axes)`` places of its sources."""
    order, lists = ", ".join(("plane", "row", "col")[-len(shape) :]), []
    for given in _for_each(sources, "arrays of sources", count):
        places = real_tensor(given, "sources").numpy() if given.size else np.empty((0, len(shape)))
        if places.shape[1:] != (len(shape),):
            raise ValueError(
                f"got sources of shape {places.shape}; give (n, {len(shape)}) positions as "
                f"({order}), or a list with such an array for each picture"
            )
        outside = ((places < -0.5) | (places > np.array(shape) - 0.5)).any(1)
        if outside.any():
            raise ValueError(
                f"got a source at {tuple(places[outside][0].tolist())}, outside the picture of "
                f"{format_shape(shape)}; give ({order}) in pixels"
            )
        lists.append(np.unique(places, axis=0))
    return lists


def _for_each(given: Any, name: str, count: int) -> list[np.ndarray]:
    """One array for each picture, from a list of them or from one that serves all."""
    if not (isinstance(given, list | tuple) and any(np.ndim(part) > 1 for part in given)):
        return [_array(given)] * count
    if len(given) != count:
        raise ValueError(f"got {len(given)} {name} for {count} pictures; give one, or one for each")
    return [_array(part) for part in given]


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
