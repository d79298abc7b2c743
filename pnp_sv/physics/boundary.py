"""The margin around the frame: how wide it is, and what each boundary puts there."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Boundary = Literal["open", "zero", "reflect", "circular"]
Shape = tuple[int, int]

# The numpy.pad mode with which each boundary continues an image.
PAD_MODES = {"open": "reflect", "zero": "constant", "reflect": "reflect", "circular": "wrap"}


class Place(NamedTuple):
    """Where a frame lies in the ``whole`` one from which it was cropped, and whether that wraps."""

    corner: Shape
    whole: Shape
    circular: bool

    def moved(self, offset: Shape) -> "Place":
        row, col = np.add(self.corner, offset).tolist()
        return self._replace(corner=(row, col))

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
    def widths(self) -> tuple[Shape, Shape]:
        """``((top, bottom), (left, right))``. An even PSF reaches one pixel further backwards."""
        h, w = self.psf_shape
        return ((h - 1) // 2, h // 2), ((w - 1) // 2, w // 2)

    @property
    def scene(self) -> Shape:
        return self.frame[0] + self.psf_shape[0] - 1, self.frame[1] + self.psf_shape[1] - 1

    @property
    def coordinates(self) -> tuple[np.ndarray, np.ndarray]:
        """The scene's rows and columns, in pixels of the frame."""
        (top, _), (left, _) = self.widths
        return np.arange(self.scene[0]) - top, np.arange(self.scene[1]) - left

    def crop(self, scene: Tensor) -> Tensor:
        (top, _), (left, _) = self.widths
        return scene[..., top : top + self.frame[0], left : left + self.frame[1]]

    def extend(self, frame: Tensor, mode: Any) -> Tensor:
        """As ``numpy.pad``, whose margins, unlike torch's, may be wider than the frame."""
        if mode == "constant":
            return F.pad(frame, (*self.widths[1], *self.widths[0]))
        for axis in (-1, -2):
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
        for axis in (-2, -1):
            before, after = self._sources(axis, mode, scene.device)
            head, body, tail = scene.split([len(before), self.frame[axis], len(after)], axis)
            scene = body.index_add(axis, before, head).index_add_(axis, after, tail)
        return scene

    def _sources(self, axis: int, mode: Any, device: torch.device) -> tuple[Tensor, Tensor]:
        size, (before, after) = self.frame[axis], self.widths[axis]
        index = torch.from_numpy(np.pad(np.arange(size), (before, after), mode)).to(device)
        return index[:before], index[before + size :]
