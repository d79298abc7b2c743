"""Which parts of a restored image its report shows. Only those are read."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from pnp_sv.base.atomic import StrPath, atomic
from pnp_sv.io import Image
from pnp_sv.io.image import Index
from pnp_sv.io.lazy import Array, LazyArray, part
from pnp_sv.physics import BlurOperator
from pnp_sv.physics.power import aspect
from pnp_sv.pipeline.estimation import spread
from pnp_sv.reports.result import Channel, View, result_page

_MOST_CHANNELS = 8
# The longest side of a picture, and of a piece at full size, in pixels.
_SHOWN, _PIECE = 1024, 512
_EACH_WAY = 3  # The residual of a large plane is judged in so many pieces along each side.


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
    """A page on the middle plane or volume of each channel. `deblur_image` gives the images."""
    images = [before, after, residual]
    images += [] if after.uncertainty is None else [replace(after, data=after.uncertainty)]
    images = [own.as_volumes() if len(physics.shape) == 3 else own for own in images]
    channels = []
    for title, index in _shown(images[1]):
        planes = [_colours(image, index) for image in images]
        views = list(_views(planes, aspect(physics.voxel_size)))
        channels.append(Channel(title, views, [_pieces(plane) for plane in planes[:3]]))
    record = json.loads(after.metadata.history[-1].split(" ", 3)[3])
    with atomic(Path(path)) as partial:
        text = result_page(name, channels, physics, record, notes)
        partial.write_text(text, encoding="utf-8", errors="replace")


def _shown(image: Image) -> Iterator[tuple[str, Index]]:
    sizes, names = (
        zip(image.stack_axes, image.stack_shape, strict=True),
        image.metadata.channel_names,
    )
    places = [spread(range(n), _MOST_CHANNELS if axis == "C" else 1) for axis, n in sizes]
    for index in product(*places):
        at = zip(image.stack_axes, index, image.stack_shape, strict=True)
        words = [
            (names and names[i]) or f"Channel {i}"
            if axis == "C"
            else f"{axis} = {i} of 0 to {n - 1}"
            for axis, i, n in at
            if n > 1
        ]
        yield ", ".join(words) or "Before and after", index


def _colours(image: Image, index: Index) -> Array:
    """A plane or volume without its alpha, as floats, and still unread."""
    plane = image.plane(index)
    shape = image.colours, *image.shape
    return LazyArray(shape, np.dtype(float), lambda box: np.asarray(plane[box], float))


def _views(planes: Sequence[Any], depth: float) -> Iterator[View]:
    shape = planes[0].shape[1:]
    if len(shape) == 3:
        z, row = (n // 2 for n in shape[:2])
        sections = [part(plane.transpose((2, 0, 1, 3)), [row]) for plane in planes]
        yield from _reduced(f"Plane {z}", [part(p.transpose((1, 0, 2, 3)), [z]) for p in planes])
        yield next(_reduced(f"The section along row {row}", sections))._replace(aspect=depth)
    else:
        yield from _reduced("The whole frame", planes)


def _reduced(title: str, planes: Sequence[Any]) -> Iterator[View]:
    """All of ``(C, H, W)`` planes and, if that must be binned, their middle at full size too."""
    shape = planes[0].shape[1:]
    step = -(-max(shape) // _SHOWN)
    binned = [_binned(plane, step) for plane in planes]
    binned[2] = binned[2] * step  # The mean of so many pixels has that much less noise.
    yield View(title + f", binned {step}×{step}" * (step > 1), 1, *binned)
    if step > 1:
        middle = [slice(max(n - _PIECE, 0) // 2, (n + _PIECE) // 2) for n in shape]
        yield View("Its middle at full size", 1, *(plane[:, *middle] for plane in planes))


def _binned(plane: Any, step: int) -> np.ndarray:
    """Means of square bins, which are NaN if any of their pixels is."""
    starts, rows = np.arange(0, plane.shape[2], step), []
    counts = np.diff(starts, append=plane.shape[2])
    for top in range(0, plane.shape[1], 64 * step):
        strip = np.add.reduceat(plane[:, top : top + 64 * step], starts, 2) / counts
        rows += [strip[:, i : i + step].mean(1) for i in range(0, strip.shape[1], step)]
    return np.stack(rows, 1)


def _pieces(plane: Any) -> np.ndarray:
    """``(n, H, W)`` parts from corner to corner. In a volume, each is from another depth."""
    *depth, height, width = plane.shape[1:]
    spans = []
    for n in height, width:
        count = min(-(-n // _PIECE), _EACH_WAY)
        side = min(-(-n // count), _PIECE)
        spans.append([slice(i, i + side) for i in np.linspace(0, n - side, count).astype(int)])
    boxes = list(product(*spans))
    if not depth:
        return np.concatenate([plane[:, *box] for box in boxes])
    count = max(min(depth[0], _EACH_WAY**2), len(boxes))
    depths = ((np.arange(count) + 0.5) * depth[0] / count).astype(int)
    return np.concatenate([plane[:, z, *boxes[k % len(boxes)]] for k, z in enumerate(depths)])
