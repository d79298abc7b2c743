"""Check the arguments of a calibration, and bring them into one layout."""

from typing import Any

import numpy as np
import torch

from pnp_sv.base.channels import channels_last
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.checks import format_shape, real_tensor

MAX_PSF_SIZE = 129


def check_box_side(name: str, size: int | None) -> None:
    if size is not None and not (3 <= size <= MAX_PSF_SIZE and size % 2 == 1):
        raise ValueError(f"got {name}={size}; give an odd size from 3 to {MAX_PSF_SIZE}")


def check_raw_frames(images: np.ndarray, mosaic: str | None) -> None:
    if mosaic is not None and images.shape[1] > 1:
        raise ValueError(f"got {images.shape[1]} channels; give mosaics as (H, W) or (N, 1, H, W)")


def as_images(given: Any, volume: bool) -> np.ndarray:
    """Convert one picture or several to an ``(N, C, *space)`` array of floats.

    Volumes are in single precision, to save memory.
    """
    axes, names = (3, "D, H, W") if volume else (2, "H, W")
    arrays = [_array(image) for image in (given if _is_several(given, axes) else [given])]
    shapes = sorted({array.shape for array in arrays})
    if len(shapes) != 1 or len(shapes[0]) - axes not in (0, 1) or arrays[0].dtype.kind not in "iuf":
        raise ValueError(
            f"got images of shapes {shapes}; give real ({names}) or (C, {names}) images of one size"
        )
    images = np.array(arrays, np.float32 if volume else float)
    if not volume and channels_last(shapes[0]):
        images = np.moveaxis(images, 3, 1)
    if min(images.shape[-2:]) < 16 or (volume and images.shape[-3] < 5):
        planes = "a stack needs 5 planes, and " if volume else ""
        raise ValueError(
            f"got images of shape {shapes[0]}; {planes}each side must be at least 16 pixels"
        )
    return images.reshape(len(images), -1, *images.shape[-axes:])


def as_masks(exclude: Any, count: int, shape: Shape) -> list[np.ndarray]:
    """For each of ``count`` pictures, a mask of ``shape`` that is True at pixels to leave out."""
    if exclude is None:
        exclude = np.zeros(shape[-2:], bool)
    masks = _one_per_picture(exclude, "masks to exclude", count)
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
    order = ", ".join(("plane", "row", "col")[-len(shape) :])
    checked = []
    for given in _one_per_picture(sources, "arrays of sources", count):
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
        checked.append(np.unique(places, axis=0))
    return checked


def _is_several(given: Any, axes: int) -> bool:
    """Whether the first axis of ``given`` counts pictures that have so many spatial axes."""
    if isinstance(given, list | tuple) and given:
        ragged = len({np.shape(part) for part in given}) > 1
        if ragged or np.ndim(given[0]) >= axes:
            return True
    return np.ndim(given) == axes + 2


def _one_per_picture(given: Any, name: str, count: int) -> list[np.ndarray]:
    """One array for each picture, from a list of them or from one that serves all."""
    is_list = isinstance(given, list | tuple) and any(np.ndim(part) > 1 for part in given)
    if not is_list:
        return [_array(given)] * count
    if len(given) != count:
        raise ValueError(f"got {len(given)} {name} for {count} pictures; give one, or one for each")
    return [_array(part) for part in given]


def _array(values: Any) -> np.ndarray:
    return np.asarray(values.detach().cpu() if isinstance(values, torch.Tensor) else values)
