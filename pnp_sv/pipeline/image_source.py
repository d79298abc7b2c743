"""An `Image` as a source of blocks: its pixels in linear light, with all that its file states."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Self

import numpy as np

from pnp_sv.io import Image
from pnp_sv.io.image import Index
from pnp_sv.io.lazy import Box
from pnp_sv.io.parsing import positive_or_none
from pnp_sv.physics.info import operator_info
from pnp_sv.physics.linear import AnyOperator
from pnp_sv.pipeline.blocks.block import Block
from pnp_sv.pipeline.blocks.inputs import BlockInput, BlockReader, Part, SharedSettings
from pnp_sv.pipeline.channels import channel_of, channels_left_unchanged
from pnp_sv.pipeline.errors import with_stated_errors
from pnp_sv.pipeline.levels import with_stated_levels
from pnp_sv.pipeline.masks import PixelMap, pixel_map
from pnp_sv.solvers.frames import Frame

# Frames can be fused if the pixel sizes in their files agree to within this fraction.
_PIXEL_SIZE_TOLERANCE = 0.01


@dataclass(frozen=True)
class ImageSource:
    """The `PixelSource` of `deblur_image`. A part's ``plane`` is an index into `Image.stack`.

    Attributes:
        frame_index: The place of the ``frame`` among fused ones, counted from 0.
        unchanged_channels: The channels that the operator does not describe, which are not solved.
    """

    image: Image
    frame: Frame
    frame_index: int
    channels_per_part: int
    linearize: bool | None
    weights: PixelMap
    background: PixelMap
    unchanged_channels: set[int]

    @classmethod
    def of(
        cls,
        image: Image,
        frame: Frame,
        frame_index: int,
        weights: Any,
        channels_per_part: int,
        linearize: bool | None,
    ) -> Self:
        """Add the levels and the errors that the file states to the user's frame and weights."""
        # This refuses planes of another shape than the operator's, before any is read.
        frame.layout(np.broadcast_to(0, (1, image.colours, *image.shape)))
        weight_map = pixel_map(image, 1.0 if weights is None else weights, "weights")
        frame = with_stated_levels(image, frame, linearize)
        frame, weight_map = with_stated_errors(image, frame, weight_map)
        background = pixel_map(image, frame.background, "background")
        unchanged = channels_left_unchanged(image, operator_info(frame.physics))
        return cls(
            image,
            frame,
            frame_index,
            channels_per_part,
            linearize,
            weight_map,
            background,
            unchanged,
        )

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.image.shape

    def series(self) -> list[list[Part]]:
        """Group the parts that one camera took: those that differ only in time and depth."""
        image = self.image
        first_channels = range(0, image.colours, self.channels_per_part)
        groups = defaultdict(list)
        for plane, first_channel in product(image.indices(), first_channels):
            places = zip(plane, image.stack_axes, strict=True)
            camera = tuple(i for i, axis in places if axis not in "TZ")
            groups[camera, first_channel].append(Part(plane, first_channel))
        return list(groups.values())

    def reader(self, part: Part, shared: SharedSettings) -> BlockReader:
        return partial(self._read, part, shared)

    def _read(self, part: Part, shared: SharedSettings, block: Block) -> BlockInput:
        y = block.gather(partial(self.image.light, part.plane, linearize=self.linearize))
        weights = block.gather(partial(self._weights, part.plane))
        background = block.gather(partial(self.background, part.plane))

        def of_part(values: Any) -> Any:
            """Pick the part's channels, unless the values are the same for all."""
            channels = slice(part.first_channel, part.first_channel + self.channels_per_part)
            return values[channels] if np.shape(values) == y.shape else values

        return BlockInput(
            frame_index=self.frame_index,
            block=block,
            channel=channel_of(self.image, part.plane) + part.first_channel,
            y=of_part(y),
            weights=of_part(weights),
            background=of_part(background),
            shared=shared,
        )

    def _weights(self, plane: Index, box: Box) -> Any:
        if channel_of(self.image, plane) in self.unchanged_channels:
            return 0.0  # A block without a usable pixel stays as it is.
        return self.weights(plane, box) * self.image.pixel_weights(plane, box)


def view_for_operator(image: Image, physics: AnyOperator) -> Image:
    """View an image as a stack of volumes if the operator is 3-D, and otherwise of planes."""
    info = operator_info(physics)
    if len(info.shape or ()) < 3:
        return replace(image, depth="")
    metadata = image.metadata
    if info.voxel_size and metadata.pixel_size and not metadata.z_step:
        # The result is to state the step between planes that the operator assumes.
        voxel_depth, _, voxel_width = info.voxel_size
        z_step = positive_or_none(metadata.pixel_size[1] * voxel_depth / voxel_width)
        metadata = replace(metadata, z_step=z_step)
    return replace(image, metadata=metadata).as_volumes()


def check_fusable(images: Sequence[Image]) -> None:
    """Refuse images whose planes or pixels do not correspond to those of the first."""
    first = images[0]
    for number, image in enumerate(images[1:], 2):
        if first.metadata.mosaic or image.metadata.mosaic:
            raise ValueError("got a raw colour mosaic among several frames; demosaic them first")
        if _stack_layout(image) != _stack_layout(first):
            raise ValueError(
                f"got frame {number} with axes {image.axes} {image.data.shape}, and the first with "
                f"{first.axes} {first.data.shape}; give all the same planes and colours"
            )
        row_orders = {first.metadata.row_order, image.metadata.row_order} - {None}
        if len(row_orders) > 1:
            raise ValueError(f"got frames whose rows run both ways; make all {row_orders.pop()}")
        _check_pixel_size(image.spacing, first.spacing, number)
        if first.depth:
            _check_pixel_size(image.voxel_size, first.voxel_size, number)


def _stack_layout(image: Image) -> tuple[Any, ...]:
    return image.stack_shape, image.colours, len(image.shape)


def _check_pixel_size(
    size: tuple[float, ...] | None, first_size: tuple[float, ...] | None, number: int
) -> None:
    if size and first_size and not np.allclose(first_size, size, _PIXEL_SIZE_TOLERANCE, atol=0):
        raise ValueError(
            f"got frame {number} with pixels of {size} µm, and the first with {first_size}; "
            "resample them to one size"
        )
