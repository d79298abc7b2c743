"""Parts of a sensor side by side, as a block that wraps round a circular frame needs them."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, product

import numpy as np
import torch
from torch import Tensor, nn

from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.tiles import Box


class Joined(BlurOperator):
    """Rows of cropped operators that share one scene. Each makes its own part of the frame."""

    def __init__(self, rows: Sequence[Sequence[BlurOperator]]) -> None:
        *tops, height = accumulate((row[0].shape[0] for row in rows), initial=0)
        *lefts, width = accumulate((part.shape[1] for part in rows[0]), initial=0)
        first = rows[0][0]
        shared = {key: getattr(first, key) for key in ("psf_shape", "channels", "error", "offset")}
        super().__init__(shape=(height, width), **shared)
        self.rows, self.tops, self.lefts = rows, tops, lefts
        self.mixes_channels = first.mixes_channels
        self.parts = nn.ModuleList(chain(*rows))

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
        rows = np.searchsorted(self.tops[1:], points[:, 0], "right")
        cols = np.searchsorted(self.lefts[1:], points[:, 1], "right")
        psfs = [
            self.rows[i][j].psfs_at(point[None] - (self.tops[i], self.lefts[j]))
            for point, i, j in zip(points, rows, cols, strict=True)
        ]
        return torch.cat(psfs)

    def variation_length(self) -> tuple[float, float]:
        return max(chain(*self.rows), key=lambda part: np.prod(part.shape)).variation_length()

    def channel(self, index: int) -> "Joined":
        return Joined([[part.channel(index) for part in row] for row in self.rows])

    def _placed(self) -> Iterator[tuple[BlurOperator, Box, Box]]:
        """Each part, with its box of the frame and its box of the scene."""
        corners = product(self.tops, self.lefts)
        for part, (top, left) in zip(chain(*self.rows), corners, strict=True):
            lit, source = (
                (slice(top, top + height), slice(left, left + width))
                for height, width in (part.shape, part.margin.scene)
            )
            yield part, lit, source
