"""Choosing the parts of a restored image that its report shows. Only those parts are read."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from pnp_sv.base.atomic import StrPath, atomic
from pnp_sv.io import Image
from pnp_sv.io.image import Index
from pnp_sv.io.lazy import Array, LazyArray, lazy_index
from pnp_sv.physics import BlurOperator
from pnp_sv.physics.resampling import voxel_aspect
from pnp_sv.pipeline.estimation import evenly_spaced
from pnp_sv.reports.result import ReportChannel, ReportView, result_page

# These limits were chosen to keep a page small and quick to make, however large the image.
_MAX_CHANNELS = 8
_MAX_PICTURE_SIDE = 1024  # A larger plane is binned.
_PATCH_SIDE = 512  # A patch is a part of a plane at full resolution.
_PATCHES_PER_SIDE = 3
_BINNED_ROWS_PER_READ = 64


def write_report(
    path: StrPath,
    before: Image,
    after: Image,
    residual: Image,
    physics: BlurOperator,
    *,
    name: str = "A restored image",
    notes: Sequence[str] = (),
) -> None:
    """Write an HTML page on the middle plane or volume of each channel of a restored image.

    ``before`` is the input of `deblur_image`, which gives ``after`` and the ``residual``.
    """
    # The images stay in this order throughout, which is that of the fields of `ReportView`.
    images = [before, after, residual]
    if after.uncertainty is not None:
        images.append(replace(after, data=after.uncertainty))
    if len(physics.shape) == 3:
        images = [image.as_volumes() for image in images]

    channels = []
    for title, index in _frames_to_show(images[1]):
        frames = [_lazy_frame(image, index) for image in images]
        views = list(_views(frames, voxel_aspect(physics.voxel_size)))
        channels.append(ReportChannel(title, views, [_patches(frame) for frame in frames[:3]]))
    # The last line of a result's history is "pnp-sv VERSION deblur SETTINGS".
    settings = json.loads(after.metadata.history[-1].split(" ", 3)[3])
    with atomic(Path(path)) as file:
        page = result_page(name, channels, physics, settings, notes)
        file.write_text(page, encoding="utf-8", errors="replace")


def _frames_to_show(image: Image) -> Iterator[tuple[str, Index]]:
    """The title and the index of each channel's frame, in the middle of all other stack axes."""
    axes = list(zip(image.stack_axes, image.stack_shape, strict=True))
    choices = [
        evenly_spaced(range(size), _MAX_CHANNELS if axis == "C" else 1) for axis, size in axes
    ]
    names = image.metadata.channel_names
    for index in product(*choices):
        labels = []
        for (axis, size), position in zip(axes, index, strict=True):
            if size == 1:
                continue
            if axis == "C":
                labels.append((names and names[position]) or f"Channel {position}")
            else:
                labels.append(f"{axis} = {position} of 0 to {size - 1}")
        yield ", ".join(labels) or "Before and after", index


def _lazy_frame(image: Image, index: Index) -> Array:
    """A ``(C, *space)`` plane or volume without its alpha, which is read as floats on demand."""
    frame = image.plane(index)
    shape = image.colours, *image.shape
    return LazyArray(shape, np.dtype(float), lambda box: np.asarray(frame[box], float))


def _views(frames: Sequence[Any], voxel_aspect: float) -> Iterator[ReportView]:
    """The views of a plane, or of a volume's middle plane and its middle vertical section."""
    shape = frames[0].shape[1:]
    if len(shape) == 2:
        yield from _plane_views("The whole frame", frames)
        return
    z, row = shape[0] // 2, shape[1] // 2
    planes = [lazy_index(volume.transpose((1, 0, 2, 3)), [z]) for volume in frames]
    yield from _plane_views(f"Plane {z}", planes)
    sections = [lazy_index(volume.transpose((2, 0, 1, 3)), [row]) for volume in frames]
    overview = next(_plane_views(f"The section along row {row}", sections))
    yield overview._replace(aspect=voxel_aspect)


def _plane_views(title: str, planes: Sequence[Any]) -> Iterator[ReportView]:
    """An overview of ``(C, H, W)`` planes and, if it is binned, their middle at full resolution."""
    shape = planes[0].shape[1:]
    factor = math.ceil(max(shape) / _MAX_PICTURE_SIDE)
    before, after, residual, *uncertainty = (_binned(plane, factor) for plane in planes)
    # The mean of factor² pixels has that factor less noise, so the residual is scaled back.
    overview = before, after, residual * factor, *uncertainty
    if factor == 1:
        yield ReportView(title, 1, *overview)
        return
    yield ReportView(f"{title}, binned {factor}×{factor}", 1, *overview)
    middle = [slice(max(size - _PATCH_SIDE, 0) // 2, (size + _PATCH_SIDE) // 2) for size in shape]
    yield ReportView("Its middle at full size", 1, *(plane[:, *middle] for plane in planes))


def _binned(plane: Any, factor: int) -> np.ndarray:
    """The means over square bins of a ``(C, H, W)`` plane. A bin with any NaN is NaN."""
    _, height, width = plane.shape
    first_columns = np.arange(0, width, factor)
    bin_widths = np.diff(first_columns, append=width)
    strip_height = _BINNED_ROWS_PER_READ * factor
    rows = []
    for top in range(0, height, strip_height):
        strip = np.add.reduceat(plane[:, top : top + strip_height], first_columns, 2) / bin_widths
        rows += [strip[:, i : i + factor].mean(1) for i in range(0, strip.shape[1], factor)]
    return np.stack(rows, 1)


def _patches(frame: Any) -> np.ndarray:
    """``(n, H, W)`` patches from corner to corner of a frame, in which the residual is judged.

    In a volume, the patches come from evenly spaced depths.
    """
    *depth, height, width = frame.shape[1:]
    boxes = list(product(_patch_spans(height), _patch_spans(width)))
    if not depth:
        return np.concatenate([frame[:, *box] for box in boxes])
    count = max(min(depth[0], _PATCHES_PER_SIDE**2), len(boxes))
    depths = ((np.arange(count) + 0.5) * depth[0] / count).astype(int)
    return np.concatenate([frame[:, z, *boxes[k % len(boxes)]] for k, z in enumerate(depths)])


def _patch_spans(size: int) -> list[slice]:
    count = min(math.ceil(size / _PATCH_SIDE), _PATCHES_PER_SIDE)
    side = min(math.ceil(size / count), _PATCH_SIDE)
    return [slice(start, start + side) for start in np.linspace(0, size - side, count).astype(int)]
