"""Sharp volumes to learn from, served as random patches. The proportions are heuristics."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from numpy.random import Generator
from scipy.special import expit
from torch import Tensor

from pnp_sv.training.draws import log_uniform
from pnp_sv.training.identity import training_digest
from pnp_sv.training.images import to_unit_range
from pnp_sv.training.volumes import ASPECTS, SYNTHETIC_VOLUMES, Shape, warped_picture

# Patches are cut from volumes of this shape.
_VOLUME_SHAPE = 56, 88, 88
# These are the relative frequencies of the `SYNTHETIC_VOLUMES`, and of a warped picture.
_SYNTHETIC_WEIGHTS, _PICTURE_WEIGHT = (0.26, 0.22, 0.22, 0.16, 0.05), 0.09
_MIN_PICTURE_SIDE = 16


class VolumePatches:
    """Random patches, each the sum of up to three generated volumes of one voxel aspect.

    There are ``scenes`` volumes of each aspect. ``images`` are ``(1 or 3, H, W)`` pictures to warp
    through depth.
    """

    def __init__(self, images: Mapping[str, np.ndarray], scenes: int) -> None:
        if not scenes:
            raise ValueError("got no synthetic scenes; a prior for volumes is trained on those")
        self._inputs_digest = training_digest(list(images.values()), scenes)
        self._pictures = [
            to_unit_range(name, image, _MIN_PICTURE_SIDE).mean(0) for name, image in images.items()
        ]
        rng = np.random.default_rng(0)
        self._volumes = {
            aspect: [self._random_volume(rng, aspect) for _ in range(scenes)] for aspect in ASPECTS
        }

    def __identity__(self) -> str:
        """Only the inputs count, since the generated volumes' last bits depend on the machine."""
        return self._inputs_digest

    def draw(self, rng: Generator, shape: Shape, count: int) -> tuple[Tensor, float]:
        """``(count, 1, *shape)`` patches whose brightest parts are near 1, and their aspect."""
        aspect = ASPECTS[rng.integers(len(ASPECTS))]
        patches = [_random_patch(rng, self._volumes[aspect], shape) for _ in range(count)]
        return torch.from_numpy(np.stack(patches))[:, None], aspect

    def _random_volume(self, rng: Generator, aspect: float) -> np.ndarray:
        """A volume with a peak of 1, in half precision to save memory."""
        generators, weights = list(SYNTHETIC_VOLUMES), list(_SYNTHETIC_WEIGHTS)
        if self._pictures:
            picture = self._pictures[rng.integers(len(self._pictures))]
            generators.append(partial(warped_picture, picture=picture))
            weights.append(_PICTURE_WEIGHT)
        generate = generators[rng.choice(len(generators), p=np.divide(weights, np.sum(weights)))]
        volume = generate(rng, _VOLUME_SHAPE, aspect)
        return (volume / (volume.max() + 1e-30)).astype(np.float16)


def _random_patch(rng: Generator, volumes: list[np.ndarray], shape: Shape) -> np.ndarray:
    """The sum of one to three randomly flipped crops of ``volumes``, the first the brightest."""
    gains = [1.0, log_uniform(rng, 0.03, 1), 0.1]
    count = 1 + rng.choice(3, p=[0.5, 0.4, 0.1])
    patch = np.zeros(shape, np.float32)
    for gain in gains[:count]:
        volume = volumes[rng.integers(len(volumes))]
        volume = volume.swapaxes(1, rng.choice([1, 2]))  # This transposes half the volumes.
        volume = np.flip(volume, tuple(np.flatnonzero(rng.random(3) < 0.5)))
        corner = rng.integers(np.subtract(volume.shape, shape) + 1)
        patch += np.float32(gain) * volume[*map(slice, corner, corner + shape)]
    if rng.random() < 0.2:  # Some samples are thin, with nothing above or below them.
        distance = abs(np.arange(shape[0]) - shape[0] / 2 - rng.normal(0, 2))
        steepness, half_thickness = rng.uniform(1, 3), rng.uniform(2, 9)
        patch *= expit(steepness * (half_thickness - distance))[:, None, None]
    return patch
