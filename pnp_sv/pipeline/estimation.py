"""Estimating the blur from the images themselves: which of their pixels go to `estimate_blur`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

import numpy as np

import pnp_sv as ps
from pnp_sv.base.notes import note
from pnp_sv.io import Image
from pnp_sv.io.image import Index
from pnp_sv.io.limits import MAX_SIDE
from pnp_sv.physics import BlurOperator, ShiftVaryingBlur
from pnp_sv.physics.checks import format_shape
from pnp_sv.physics.export import without_deepinv
from pnp_sv.pipeline.blocks.block import whole_box
from pnp_sv.pipeline.channels import channel_of, channel_operator, join_channels, unblurred_channels
from pnp_sv.pipeline.levels import stated_saturation
from pnp_sv.pipeline.masks import pixel_map

T = TypeVar("T")

#: To bound its time, an estimate sees at most this many planes or volumes of a channel.
MAX_FRAMES = 8
# It sees fewer, though at least one, if they hold more values than this: 512 MiB of float32.
_MAX_VALUES = 2**27


@dataclass(frozen=True)
class PixelSelection:
    """Which of an image's pixels an estimate uses, and how it decodes them.

    `deblur_image` describes ``weights`` and ``linearize``, and `Solver` describes ``saturation``.
    """

    weights: Any = None
    linearize: bool | None = None
    saturation: float | None = None

    def usable_light(self, image: Image, index: Index) -> np.ndarray:
        """A plane or volume in linear light, with NaN where it is masked, flagged or saturated."""
        light = image.light(index, linearize=self.linearize)
        weights_at = pixel_map(image, 1 if self.weights is None else self.weights, "weights")
        frame = whole_box(image.shape)
        saturation = self.saturation or stated_saturation(image, index) or np.inf
        usable = (weights_at(index, frame) > 0) & image.measured_mask(index) & (light < saturation)
        return np.where(usable, light, np.nan).astype(np.float32)


def evenly_spaced(items: Sequence[T], limit: int) -> list[T]:
    """At most ``limit`` evenly spaced items: the middle one of each of so many equal stretches."""
    count = min(len(items), limit)
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def estimate_operator(
    images: Sequence[Image],
    start: BlurOperator | None,
    pixels: PixelSelection,
    progress: Callable[[float], object],
) -> BlurOperator:
    """Estimate one operator for images of one size and kind, from a ``start`` if there is one.

    The colours of a picture share an estimate, and each channel along C gets a separate one.
    """
    if start and len(start.shape) == 3:
        images = [image.as_volumes() for image in images]
    first = images[0]
    frame_size = math.prod(first.shape)
    if frame_size > MAX_SIDE**2:
        raise ValueError(
            f"got a frame of {format_shape(first.shape)}, and a blur is estimated from at most 2²⁸ "
            "pixels; estimate it on a part, or give the blur by --psf FILE"
        )
    frames_in_memory = max(_MAX_VALUES // (first.colours * frame_size), 1)
    frame_limit = min(frames_in_memory, MAX_FRAMES)
    mosaic = first.metadata.mosaic
    estimate_count = first.size("C") if first.colours == 1 and not mosaic else 1
    by_channel = estimate_count > 1

    def advance(channel: int, fraction: float) -> None:
        progress((channel + fraction) / estimate_count)

    operators = []
    for channel in range(estimate_count):
        channel_start = channel_operator(start, channel) if start and by_channel else start
        if channel_start and unblurred_channels(channel_start):
            operators.append(channel_start)
            continue
        frames = _frames(images, channel if by_channel else None)
        if len(frames) > frame_limit and channel == 0:
            note(f"the blur is estimated from {frame_limit} of {len(frames)} frames")
        chosen = evenly_spaced(frames, frame_limit)
        y = np.stack([pixels.usable_light(image, index) for image, index in chosen])
        operators.append(
            without_deepinv(ps.estimate_blur)(
                y, channel_start, mosaic=mosaic, progress=partial(advance, channel)
            )
        )
    return join_channels(operators)


def estimate_summary(physics: BlurOperator) -> list[str]:
    """Lines of text on what `estimate_operator` found."""
    from pnp_sv.reports.blind import summary

    def describe(estimate: BlurOperator) -> list[str]:
        return summary(cast(ShiftVaryingBlur, estimate))  # `estimate_blur` gives no other kind.

    if "parts" not in physics.report:
        return describe(physics)
    channels = sorted(set(range(physics.channels)) - unblurred_channels(physics))
    return [
        f"channel {channel}: {line}"
        for channel in channels
        for line in describe(channel_operator(physics, channel))
    ]


def _frames(images: Sequence[Image], channel: int | None) -> list[tuple[Image, Index]]:
    """The planes or volumes of one ``channel``, or of all if that is None."""
    return [
        (image, index)
        for image in images
        for index in image.indices()
        if channel is None or channel_of(image, index) == channel
    ]
