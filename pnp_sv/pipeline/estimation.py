"""The blur from the images themselves: which of their pixels go to `estimate_blur`."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

import pnp_sv as ps
from pnp_sv.io import Image
from pnp_sv.io.image import MAX_SIDE, Index
from pnp_sv.physics import BlurOperator
from pnp_sv.physics.checks import format_shape
from pnp_sv.pipeline.channels import joined, part, unblurred_channels
from pnp_sv.pipeline.levels import stated_saturation
from pnp_sv.pipeline.masks import map_over

logger = logging.getLogger("pnp_sv")

T = TypeVar("T")

#: An estimate sees at most this many planes or volumes of a channel.
MOST_FRAMES = 8
# It sees fewer if they hold more values than this, though always one.
_MOST_VALUES = 2**27


@dataclass(frozen=True)
class Pixels:
    """How an image's values are taken. See `deblur_image` and `Solver` for the settings."""

    weights: Any = None
    linearize: bool | None = None
    saturation: float | None = None

    def light(self, image: Image, index: Index) -> np.ndarray:
        """A plane or a volume in linear light, with NaN for the pixels that are left out."""
        whole = tuple(slice(0, n) for n in image.shape)
        light = image.light(index, linearize=self.linearize)
        trust = map_over(image, 1 if self.weights is None else self.weights, "weights")
        used = (trust(index, whole) > 0) & image.measured(index)
        used = used & (light < (self.saturation or stated_saturation(image, index) or np.inf))
        return np.where(used, light, np.nan).astype(np.float32)


def spread(items: Sequence[T], most: int) -> list[T]:
    """The middle one from each of so many equal stretches."""
    count = min(len(items), most)
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def estimated(
    images: Sequence[Image],
    start: BlurOperator | None,
    pixels: Pixels,
    progress: Callable[[float], object],
) -> BlurOperator:
    """One operator for images of one size and kind: ``start`` mended, or a new one.

    The colours of a picture share an estimate, and each channel along C gets its own.
    """
    images = [image.as_volumes() if start and len(start.shape) == 3 else image for image in images]
    first, mosaic = images[0], images[0].metadata.mosaic
    if math.prod(first.shape) > MAX_SIDE**2:
        raise ValueError(
            f"got a frame of {format_shape(first.shape)}, and a blur is estimated from at most 2²⁸ pixels; "
            "estimate it on a part, or give the blur by --psf FILE"
        )
    most = min(max(_MOST_VALUES // (first.colours * math.prod(first.shape)), 1), MOST_FRAMES)
    count = first.size("C") if first.colours == 1 and not mosaic else 1

    def advance(channel: int, fraction: float) -> None:
        progress((channel + fraction) / count)

    parts = []
    for channel in range(count):
        own = start and (part(start, channel) if count > 1 else start)
        if own and unblurred_channels(own):
            parts.append(own)
            continue
        frames = [(i, at) for i in images for at in _frames(i, channel if count > 1 else None)]
        if len(frames) > most and not channel:
            logger.warning("the blur is estimated from %d of %d frames", most, len(frames))
        y = np.stack([pixels.light(*frame) for frame in spread(frames, most)])
        parts.append(ps.estimate_blur(y, own, mosaic=mosaic, progress=partial(advance, channel)))
    return joined(parts)


def summary(physics: BlurOperator) -> list[str]:
    """What `estimated` found, in lines of text."""
    from pnp_sv.reports.blind import summary

    if "parts" not in physics.report:
        return summary(physics)
    channels = sorted(set(range(physics.channels)) - unblurred_channels(physics))
    return [f"channel {c}: {line}" for c in channels for line in summary(part(physics, c))]


def _frames(image: Image, channel: int | None) -> Iterator[Index]:
    """The planes or volumes of one ``channel``, or of all."""
    for index in image.indices():
        if channel is None or index[image.stack_axes.index("C")] == channel:
            yield index
