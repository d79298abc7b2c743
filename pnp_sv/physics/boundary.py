"""The margin around the frame: how wide it is, and what each boundary puts there."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Boundary = Literal["open", "zero", "reflect", "circular"]
Shape = tuple[int, ...]

#: The mode of ``numpy.pad`` with which each boundary continues an image.
PAD_MODES = {"open": "reflect", "zero": "constant", "reflect": "reflect", "circular": "wrap"}


def trailing_index(index: Iterable[Any]) -> tuple[Any, ...]:
    """An index into the last axes of an array."""
    return ..., *index


class CropPlace(NamedTuple):
    """Where a frame lies in the full frame from which it was cropped."""

    #: The pixel of the full frame that is the crop's first.
    corner: Shape
    full_shape: Shape
    #: Whether the full frame has a circular boundary.
    circular: bool

    def moved(self, offset: Shape) -> "CropPlace":
        """The place of a crop of this crop, whose first pixel is at ``offset``."""
        return self._replace(corner=tuple(np.add(self.corner, offset).tolist()))

    def in_full_frame(self, pixels: np.ndarray, axis: int) -> np.ndarray:
        """Convert the crop's coordinates along an axis to those of the full frame.

        Outside the full frame, they are those of the pixel whose PSF applies there.
        """
        pixels = pixels + self.corner[axis]
        size = self.full_shape[axis]
        return pixels % size if self.circular else pixels.clip(0, size - 1)


@dataclass(frozen=True)
class Margin:
    """A frame, and the larger scene whose light can reach it through PSFs of ``psf_shape``."""

    frame: Shape
    psf_shape: Shape

    @property
    def widths(self) -> tuple[tuple[int, int], ...]:
        """The margin's pixels before and after the frame, on each axis.

        A PSF of even size spreads light further backwards, so the margin after is one wider.
        """
        return tuple(((taps - 1) // 2, taps // 2) for taps in self.psf_shape)

    @property
    def scene(self) -> Shape:
        """The shape of the frame with its margin."""
        return tuple(n + taps - 1 for n, taps in zip(self.frame, self.psf_shape, strict=True))

    @property
    def coordinates(self) -> tuple[np.ndarray, ...]:
        """The coordinates of the scene's pixels along each axis. The frame's first pixel is 0."""
        axes = zip(self.scene, self.widths, strict=True)
        return tuple(np.arange(n) - before for n, (before, _) in axes)

    @property
    def box(self) -> tuple[slice, ...]:
        """The slices of the scene that are the frame."""
        axes = zip(self.frame, self.widths, strict=True)
        return tuple(slice(before, before + n) for n, (before, _) in axes)

    def crop(self, scene: Tensor) -> Tensor:
        """A view of the scene without its margin."""
        return scene[trailing_index(self.box)]

    def extend(self, frame: Tensor, mode: Any) -> Tensor:
        """Pad a frame to the scene in a ``mode`` of ``numpy.pad``.

        Torch's padding would refuse a margin that is wider than the frame.
        """
        if mode == "constant":
            return F.pad(frame, [width for pair in reversed(self.widths) for width in pair])
        for axis in reversed(range(-len(self.frame), 0)):
            before, after = self._copied_pixels(axis, mode, frame.device)
            parts = frame.index_select(axis, before), frame, frame.index_select(axis, after)
            frame = torch.cat(parts, axis)
        return frame

    def extend_weights(self, maps: Tensor, boundary: Boundary) -> Tensor:
        """Pad weight maps to the scene: periodically if it wraps, or else by the nearest weight."""
        return self.extend(maps, "wrap" if boundary == "circular" else "edge")

    def fold(self, scene: Tensor, mode: str) -> Tensor:
        """The transpose of `extend`: each margin pixel is added to the one that it copies."""
        if mode == "constant":
            return self.crop(scene).contiguous()
        for axis in range(-len(self.frame), 0):
            before, after = self._copied_pixels(axis, mode, scene.device)
            head, body, tail = scene.split([len(before), self.frame[axis], len(after)], axis)
            scene = body.index_add(axis, before, head).index_add_(axis, after, tail)
        return scene

    def _copied_pixels(self, axis: int, mode: Any, device: torch.device) -> tuple[Tensor, Tensor]:
        """The indices in the frame that the margins before it and after it copy, along an axis."""
        size = self.frame[axis]
        before, after = self.widths[axis]
        index = torch.from_numpy(np.pad(np.arange(size), (before, after), mode)).to(device)
        return index[:before], index[before + size :]
