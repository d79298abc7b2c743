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

# The numpy.pad mode with which each boundary continues an image.
PAD_MODES = {"open": "reflect", "zero": "constant", "reflect": "reflect", "circular": "wrap"}


def trailing_index(index: Iterable[Any]) -> tuple[Any, ...]:
    """An index into the last axes of an array."""
    return ..., *index


class Place(NamedTuple):
    """Where a frame lies in the ``whole`` one from which it was cropped, and whether that wraps."""

    corner: Shape
    whole: Shape
    circular: bool

    def moved(self, offset: Shape) -> "Place":
        return self._replace(corner=tuple(np.add(self.corner, offset).tolist()))

    def sources(self, pixels: np.ndarray, axis: int) -> np.ndarray:
        """For the frame's rows or columns ``pixels``, those of the whole whose PSFs they have."""
        pixels, n = pixels + self.corner[axis], self.whole[axis]
        return pixels % n if self.circular else pixels.clip(0, n - 1)


@dataclass(frozen=True)
class Margin:
    """A frame, and the larger scene whose light can reach it through PSFs of ``psf_shape``."""

    frame: Shape
    psf_shape: Shape

    @property
    def widths(self) -> tuple[tuple[int, int], ...]:
        """Before and after the frame, on each axis. An even PSF reaches further backwards."""
        return tuple(((k - 1) // 2, k // 2) for k in self.psf_shape)

    @property
    def scene(self) -> Shape:
        return tuple(n + k - 1 for n, k in zip(self.frame, self.psf_shape, strict=True))

    @property
    def coordinates(self) -> tuple[np.ndarray, ...]:
        """The scene's pixels along each axis, in pixels of the frame."""
        return tuple(np.arange(n) - w[0] for n, w in zip(self.scene, self.widths, strict=True))

    @property
    def box(self) -> tuple[slice, ...]:
        """The frame's place in the scene."""
        return tuple(slice(w[0], w[0] + n) for n, w in zip(self.frame, self.widths, strict=True))

    def crop(self, scene: Tensor) -> Tensor:
        return scene[trailing_index(self.box)]

    def extend(self, frame: Tensor, mode: Any) -> Tensor:
        """As ``numpy.pad``, whose margins, unlike torch's, may be wider than the frame."""
        if mode == "constant":
            return F.pad(frame, [width for pair in reversed(self.widths) for width in pair])
        for axis in reversed(range(-len(self.frame), 0)):
            before, after = self._sources(axis, mode, frame.device)
            parts = frame.index_select(axis, before), frame, frame.index_select(axis, after)
            frame = torch.cat(parts, axis)
        return frame

    def extend_weights(self, maps: Tensor, boundary: Boundary) -> Tensor:
        """A pixel keeps its PSF when it wraps round. Otherwise, the nearest holds."""
        return self.extend(maps, "wrap" if boundary == "circular" else "edge")

    def fold(self, scene: Tensor, mode: str) -> Tensor:
        """The transpose of `extend`: each margin pixel is added to the one that it copies."""
        if mode == "constant":
            return self.crop(scene).contiguous()
        for axis in range(-len(self.frame), 0):
            before, after = self._sources(axis, mode, scene.device)
            head, body, tail = scene.split([len(before), self.frame[axis], len(after)], axis)
            scene = body.index_add(axis, before, head).index_add_(axis, after, tail)
        return scene

    def _sources(self, axis: int, mode: Any, device: torch.device) -> tuple[Tensor, Tensor]:
        size, (before, after) = self.frame[axis], self.widths[axis]
        index = torch.from_numpy(np.pad(np.arange(size), (before, after), mode)).to(device)
        return index[:before], index[before + size :]
