"""Parts of a sensor side by side, as a block that wraps round a circular frame needs them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pnp_sv.physics.operator import BlurOperator


class Joined(BlurOperator):
    """Cropped operators that share one scene. Each makes its own part of the frame.

    ``parts`` are lists nested as for ``numpy.block``, one level for each axis.
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        grid = np.array(parts, object)
        first, sides = grid.flat[0], np.array([part.shape for part in grid.flat])
        places = np.indices(grid.shape).reshape(grid.ndim, -1)
        edges = [
            np.cumsum([0, *(side[place == i][0] for i in range(count))])
            for side, place, count in zip(sides.T, places, grid.shape, strict=True)
        ]
        names = "psf_shape", "channels", "error", "offset", "report"
        shared = {name: getattr(first, name) for name in names}
        super().__init__(shape=tuple(int(along[-1]) for along in edges), **shared)
        self.grid, self.edges = grid, edges
        self.mixes_channels, self.voxel_size = first.mixes_channels, first.voxel_size
        self.parts = nn.ModuleList(grid.flat)

    def observe(self, scene: Tensor) -> Tensor:
        frame = scene.new_empty(len(scene), max(scene.shape[1], self.channels), *self.shape)
        for part, lit, source in self._placed():
            frame[..., *lit] = part.observe(scene[..., *source])
        return frame

    def backproject(self, frame: Tensor) -> Tensor:
        scene = frame.new_zeros(len(frame), max(frame.shape[1], self.channels), *self.margin.scene)
        for part, lit, source in self._placed():
            scene[..., *source] += part.backproject(frame[..., *lit])
        return scene

    def psfs_at(self, points: np.ndarray) -> Tensor:
        psfs = []
        for point in points:
            at = tuple(int((e[1:-1] <= p).sum()) for e, p in zip(self.edges, point, strict=True))
            psfs.append(self.grid[at].psfs_at(point[None] - self._corner(at)))
        return torch.cat(psfs)

    def variation_length(self) -> tuple[float, ...]:
        return max(self.grid.flat, key=lambda part: np.prod(part.shape)).variation_length()

    def channel(self, index: int) -> "Joined":
        return Joined(np.frompyfunc(lambda part: part.channel(index), 1, 1)(self.grid).tolist())

    def _corner(self, at: tuple[int, ...]) -> np.ndarray:
        return np.array([along[i] for along, i in zip(self.edges, at, strict=True)])

    def _placed(self) -> Iterator[tuple[BlurOperator, Any, Any]]:
        """Each part, with its box of the frame and its box of the scene."""
        for at, part in np.ndenumerate(self.grid):
            corner = self._corner(at)
            lit, source = (
                tuple(map(slice, corner, corner + sides))
                for sides in (part.shape, part.margin.scene)
            )
            yield part, lit, source
