"""From a user's arrays to measurements.

Each image of a batch, and each channel that is not one of a colour image's, is solved on its own.
Such a piece of y is called a part.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.devices import has_double, pick_device
from pnp_sv.base.gradients import wants_gradient
from pnp_sv.physics.info import operator_info
from pnp_sv.physics.linear import AnyOperator
from pnp_sv.physics.model import forward_model
from pnp_sv.physics.mosaic import Mosaic
from pnp_sv.sensor import Sample, estimate_conditions
from pnp_sv.sensor.correction import correct_image
from pnp_sv.sensor.downsampling import (
    MIN_FWHM_IN_BINS,
    bin_means,
    bin_sample,
    binned_model,
    supported_binning,
)
from pnp_sv.solvers.arrays import Layout
from pnp_sv.solvers.checks import LARGEST_NOISE
from pnp_sv.solvers.frames import Frame
from pnp_sv.solvers.fusion.matching import fuse
from pnp_sv.solvers.measurement import FrameMeasurement, Measurement
from pnp_sv.solvers.settings import Settings
from pnp_sv.solvers.tracking import TrackedMeasurement

# A scene whose peak lies between these values suits a range of 0 to 1. They are a heuristic.
_PEAKS_NEAR_ONE = 0.1, 4


@dataclass(frozen=True, eq=False)
class Inputs:
    """The arguments of one solve. ``ys`` and ``weights`` have an entry for each frame."""

    settings: Settings
    frames: Sequence[Frame]
    ys: Sequence[Any]
    weights: Sequence[Any]

    @cached_property
    def layouts(self) -> list[Layout]:
        return [frame.layout(y) for frame, y in zip(self.frames, self.ys, strict=True)]

    @cached_property
    def part_count(self) -> int:
        counts = [layout.counts for layout in self.layouts]
        sizes = [
            channels_per_part(self.settings, frame.physics, channels)
            for frame, (_, channels) in zip(self.frames, counts, strict=True)
        ]
        if len(set(counts)) > 1 or len(set(sizes)) > 1:
            raise ValueError(
                f"got frames with {counts} images and channels; give all the same numbers, and "
                "operators that all mix channels or all do not"
            )
        return math.prod(counts[0]) // sizes[0]

    def carries_gradients(self) -> bool:
        """Whether the result is to be differentiable in y, the operator and the prior."""
        if not torch.is_grad_enabled() or not isinstance(self.ys[0], Tensor):
            return False
        if len(self.frames) == 1:
            return True
        tensors = list(self.ys)
        for frame in self.frames:
            tensors += [*frame.physics.parameters(), *frame.physics.buffers()]
        if any(map(wants_gradient, tensors)):
            raise ValueError("several frames pass no gradient; solve them under torch.no_grad()")
        return False

    def measurements(self) -> Iterator[Measurement]:
        """Yield each part, with all that is known of it."""
        by_frame = [
            _frame_measurements(self.settings, *arguments)
            for arguments in zip(self.frames, self.ys, self.weights, strict=True)
        ]
        first, *others = self.frames
        if others:
            alignments = {frame.number: frame.alignment for frame in others}
            keep_range = first.assumptions.data_range is not None
            return fuse(zip(*by_frame, strict=True), self.part_count, alignments, keep_range)
        return self._with_gradients(by_frame[0]) if self.carries_gradients() else by_frame[0]

    def _with_gradients(self, parts: Iterator[FrameMeasurement]) -> Iterator[FrameMeasurement]:
        """Tie each part of a single frame to the tensors that want gradients."""
        physics, layout = self.frames[0].physics, self.layouts[0]
        channels = layout.counts[1]
        size = channels_per_part(self.settings, physics, channels)
        part_ys = layout.planes(self.ys[0]).split(size)
        for index, (part, y) in enumerate(zip(parts, part_ys, strict=True)):
            part_physics = _operator_of_part(physics, index * size % channels, size, channels)
            if factors := part.sample.binning:
                model = binned_model(part_physics, y[None].to(part.model.like), factors)
                y = bin_means(y, factors)
            else:
                model = forward_model(part_physics, part.model.like)
            if y.requires_grad or model.needs_gradient:
                values = {field.name: getattr(part, field.name) for field in fields(part)}
                part = TrackedMeasurement(**values, y=y, tracked_model=model)
            yield part


def channels_per_part(settings: Settings, physics: AnyOperator, channels: int) -> int:
    """Return how many of an image's channels are solved together."""
    info = operator_info(physics)
    if isinstance(info, Mosaic) and channels > 1:
        raise ValueError(f"got {channels} channels; give a mosaic as (H, W) or (B, 1, H, W)")
    if info.channels not in (1, channels):
        raise ValueError(f"got {channels} channels; the operator has {info.channels}")
    is_colour = settings.colour and channels == 3 and len(info.shape or ()) != 3
    return channels if info.mixes_channels or is_colour else 1


def binning_of(settings: Settings, frame: Frame) -> tuple[int, ...]:
    """Return how many pixels along each axis are solved as one, or () if none are binned.

    The frame's operator is that of one part.
    """
    if frame.assumptions.binning is not None:
        return frame.assumptions.binning
    if "downsampling" not in frame.assumptions.stages:
        return ()
    factors = supported_binning(frame.physics)
    if factors and (resolution := settings.resolution_per_axis(len(factors))) is not None:
        largest = np.divide(resolution, MIN_FWHM_IN_BINS) + 1e-6
        factors = tuple(np.minimum(factors, largest).clip(1).astype(int).tolist())
    return factors if max(factors, default=1) > 1 else ()


def samples(settings: Settings, frame: Frame, y: Any, weights: Any = None) -> Iterator[Sample]:
    """Yield each part of one frame's ``y`` beside its operator, screened and binned."""
    layout = frame.layout(y)
    pixels = layout.pack(y)
    background = layout.pack(frame.background, "background")
    weights = layout.pack(1 if weights is None else weights, "weights")
    if not (np.isfinite(weights) & (weights >= 0) & (abs(background) <= LARGEST_NOISE)).all():
        raise ValueError(
            "weights must be finite and not negative, and the background finite and within "
            f"{LARGEST_NOISE:g}"
        )
    images, channels, *sides = pixels.shape
    size = channels_per_part(settings, frame.physics, channels)
    device = layout.device if settings.device is None else pick_device(settings.device)
    if settings.dtype == torch.float64 and device is not None and not has_double(device):
        raise ValueError(f"{device} has no float64; leave out dtype, or use another device")
    like = torch.ones(1, size, *sides, dtype=settings.dtype, device=device)
    for image, first in product(range(images), range(0, channels, size)):
        part = image, slice(first, first + size)
        with torch.no_grad():
            physics = _operator_of_part(frame.physics, first, size, channels)
            part_frame = replace(frame, physics=physics, background=background[part])
            sample = _sample(settings, part_frame, pixels[part], weights[part], like)
        yield sample


def _operator_of_part(physics: AnyOperator, first: int, size: int, channels: int) -> AnyOperator:
    return operator_info(physics).channel(first) if size < channels else physics


def _sample(
    settings: Settings, frame: Frame, pixels: np.ndarray, weights: np.ndarray, like: Tensor
) -> Sample:
    """Screen one part. ``like`` has its shape, with the working precision and device."""
    assumptions = frame.assumptions
    model = forward_model(frame.physics, like)
    screens = {"faults", "points"} & assumptions.stages
    if screens and settings.is_textbook_for(model):
        screens = set()
    shape = model.like.shape[1:]  # A mosaic has a plane for each colour here.
    background = model.sampling.interpolated(np.broadcast_to(frame.background, shape))
    offset = np.reshape(operator_info(frame.physics).offset, (-1, *(1 for _ in shape[1:])))
    sample = Sample.of(
        model,
        np.broadcast_to(pixels, shape),
        np.broadcast_to(weights, shape),
        background + offset,
        saturation=assumptions.saturation,
        suspected=assumptions.camera.saturation if assumptions.camera else np.inf,
        screen="faults" in screens,
    )
    if factors := binning_of(settings, frame):
        sample = bin_sample(sample, binned_model(frame.physics, like, factors), factors)
    return sample.with_points() if "points" in screens else sample


def _frame_measurements(
    settings: Settings, frame: Frame, y: Any, weights: Any
) -> Iterator[FrameMeasurement]:
    """Estimate the noise and the scale of each part of one frame."""
    for sample in samples(settings, frame, y, weights):
        assumptions = frame.assumptions
        axes = sample.y.ndim - 1
        resolution = settings.resolution_per_axis(axes)
        if textbook := settings.is_textbook_for(sample.model):
            assumptions = replace(assumptions, stages=frozenset())
            resolution = resolution or (0.0,) * axes
        assumptions = replace(assumptions, resolution=resolution)
        correct = lru_cache(maxsize=1)(correct_image)
        conditions = estimate_conditions([sample], assumptions, correct)
        if textbook and assumptions.data_range is None:
            # The user did not ask for a range of 0 to 1, so it holds only if the data are near it.
            peak = max(-conditions.scale.low, conditions.scale.high)
            if _PEAKS_NEAR_ONE[0] < peak < _PEAKS_NEAR_ONE[1]:
                assumptions = replace(assumptions, data_range=(0.0, 1.0))
                with_camera = replace(assumptions, camera=conditions.camera)
                conditions = estimate_conditions([sample], with_camera, correct)
        yield FrameMeasurement(
            sample,
            conditions,
            assumptions,
            strength=settings.strength,
            nonnegative=not textbook if settings.nonnegative is None else settings.nonnegative,
            textbook=textbook,
            correct=correct,
        )
