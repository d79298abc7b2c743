"""Sharp volumes to learn from, served as random patches."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from scipy.special import expit
from torch import Tensor

from pnp_sv.digest import training_digest
from pnp_sv.training.images import stretched
from pnp_sv.training.volumes import KINDS, Shape, log_uniform, warped

#: That of the volumes from which patches are cut.
LARGEST = 56, 88, 88
_ASPECTS = 1.0, 1.7, 2.5, 3.5, 5.0
# The odds of each of the `KINDS`, and of a warped picture.
_ODDS = 0.26, 0.22, 0.22, 0.16, 0.05, 0.09


class Stacks:
    """Random patches, each the sum of up to three generated volumes of one voxel aspect.

    There are ``scenes`` volumes of each aspect. ``images`` are ``(1 or 3, H, W)`` pictures to warp
    through depth.
    """

    def __init__(self, images: Mapping[str, np.ndarray], scenes: int) -> None:
        if not scenes:
            raise ValueError("got no synthetic scenes; a prior for volumes is trained on those")
        self._source = training_digest(list(images.values()), scenes)
        self.images = [stretched(name, image, 16).mean(0) for name, image in images.items()]
        rng = np.random.default_rng(0)
        self.volumes = [[self._volume(rng, aspect) for _ in range(scenes)] for aspect in _ASPECTS]

    def __identity__(self) -> str:
        return self._source

    def draw(self, rng: Generator, shape: Shape, count: int) -> tuple[Tensor, float]:
        """``(count, 1, *shape)`` patches whose brightest parts are near 1, and their aspect."""
        which = rng.integers(len(_ASPECTS))
        patches = [self._patch(rng, self.volumes[which], shape) for _ in range(count)]
        return torch.from_numpy(np.stack(patches))[:, None], _ASPECTS[which]

    def _patch(self, rng: Generator, volumes: list[np.ndarray], shape: Shape) -> np.ndarray:
        light = np.zeros(shape, np.float32)
        for share in [1.0, log_uniform(rng, 0.03, 1), 0.1][: rng.choice(3, p=[0.5, 0.4, 0.1]) + 1]:
            volume = volumes[rng.integers(len(volumes))]
            volume = np.flip(
                volume.swapaxes(1, rng.choice([1, 2])), tuple(np.flatnonzero(rng.random(3) < 0.5))
            )
            corner = rng.integers(np.subtract(volume.shape, shape) + 1)
            light += np.float32(share) * volume[*map(slice, corner, corner + shape)]
        if rng.random() < 0.2:  # A thin sample, with nothing above or below it.
            depth = abs(np.arange(shape[0]) - shape[0] / 2 - rng.normal(0, 2))
            light *= expit(rng.uniform(1, 3) * (rng.uniform(2, 9) - depth))[:, None, None]
        return light

    def _volume(self, rng: Generator, aspect: float) -> np.ndarray:
        kinds, odds = list(KINDS), np.array(_ODDS[: len(KINDS) + bool(self.images)])
        if self.images:
            kinds.append(partial(warped, picture=self.images[rng.integers(len(self.images))]))
        light = kinds[rng.choice(len(kinds), p=odds / odds.sum())](rng, LARGEST, aspect)
        return (light / (light.max() + 1e-30)).astype(np.float16)
