"""Sharp images to learn from: the user's files and synthetic scenes, served as random patches."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from pnp_sv.digest import digest
from pnp_sv.training.scenes import DARK_SCENES, dead_leaves, striped, text

_SCENE_SIZE, _SMALLEST_MIRRORED = 192, 32
_HOLD_OUT_EVERY = 24


class Patches:
    """Random views of files (72%), dead leaves (9%), dark scenes (9%), stripes (8%) and text (2%).

    ``images`` are ``(1 or 3, H, W)``, by name. Every 24th, and a few scenes, are kept back as
    `validation`. Without files, the synthetic scenes serve alone. Images smaller than ``size`` are
    refused, or with ``mirror`` continued outward.
    """

    def __init__(
        self,
        images: Mapping[str, np.ndarray],
        *,
        channels: int,
        size: int,
        scenes: int = 160,
        mirror: bool = False,
    ) -> None:
        self.channels, self.size = channels, size
        self._source = digest(list(images.values()), channels, size, scenes, mirror)
        if not images and not scenes:
            raise ValueError("got no images and no synthetic scenes to train on")
        smallest = min(size, _SMALLEST_MIRRORED) if mirror else size
        files = [stretched(name, image, smallest) for name, image in images.items()]
        rng, side = np.random.default_rng(0), max(_SCENE_SIZE, smallest, min(size, 512))
        leaves = [dead_leaves(rng, side) for _ in range(scenes + 1)]
        # Brightened past 1, since a few sources usually outshine the rest of such a scene.
        gains = 30 ** (rng.random(scenes + 1) ** 2)
        dark = [float(gain) * scene(rng, side) for scene, gain in zip(cycle(DARK_SCENES), gains)]
        pages = [text(rng, side) for _ in range(scenes // 4)]

        held_out = range(5, len(files), _HOLD_OUT_EVERY)
        kept = [files[i] for i in held_out] + [leaves.pop(), dark.pop()]
        kept = [_centre(_mirrored(image, size), size if mirror else 256) for image in kept]
        self.validation = [self._convert(image, np.ones(3))[None] for image in kept]
        files = [image for i, image in enumerate(files) if i not in held_out]
        # Reduced copies are sharper and cleaner than any camera's pixels.
        files += [
            _reduced(image, factor)
            for image, factors in zip(files, cycle([(0.75, 0.45), (0.6, 0.35)]))
            for factor in factors
            if factor * min(image.shape[1:]) >= size
        ]
        grounds = [image for image in files if min(image.shape[1:]) >= side] or leaves
        cloths = [striped(rng, ground, side) for ground, _ in zip(cycle(grounds), leaves[::2])]
        shares = [(files, 0.72), (leaves, 0.09), (dark, 0.09), (cloths, 0.08), (pages, 0.02)]
        self.images = [image for group, _ in shares for image in group]
        odds = np.array([share / len(group) for group, share in shares for _ in group])
        self.odds = odds / odds.sum()
        self._kin = [group for group, _ in shares for _ in group]

    def __identity__(self) -> str:
        """What it was made from. The synthetic scenes' last bits may differ between machines."""
        return self._source

    def draw(self, rng: Generator, count: int, rivals: int = 0) -> Tensor:
        """A ``(count, channels, size, size)`` batch.

        Each patch competes with so many ``rivals`` of its kind, with odds that follow its detail.
        Much of a photograph is blank, and teaches a denoiser little.
        """
        chosen = rng.choice(len(self.images), count, p=self.odds)
        patches = torch.stack([self._patch(rng, self.images[i]) for i in chosen])
        for patch, i, other in zip(patches, chosen, rng.spawn(count), strict=True):
            kin, total = self._kin[i], _detail(patch)
            for j in other.integers(len(kin), size=rivals):
                total += (detail := _detail(rival := self._patch(other, kin[j])))
                if other.random() * total < detail:
                    patch.copy_(rival)
        return patches

    def _patch(self, rng: Generator, image: np.ndarray) -> Tensor:
        image = _mirrored(image, self.size)
        top, left = rng.integers(np.array(image.shape[1:]) - self.size + 1)
        patch = image[:, top : top + self.size, left : left + self.size]
        patch = np.rot90(patch[..., :: rng.choice([1, -1])], int(rng.integers(4)), axes=(1, 2))
        if self.channels == len(patch) == 3 and rng.random() < 0.5:
            # Stains, paints and false colours are more vivid than most photographs.
            gray = patch.mean(0)
            patch = gray + rng.uniform(0.8, 2) * (patch[rng.permutation(3)] - gray)
        return self._convert(patch, rng.dirichlet([2, 3, 1]))

    def _convert(self, image: np.ndarray, mix: np.ndarray) -> Tensor:
        image = np.broadcast_to(image, (3, *image.shape[1:]))
        if self.channels == 1:
            image = np.einsum("c,chw->hw", (mix / mix.sum()).astype(np.float32), image)[None]
        return torch.from_numpy(image.astype(np.float32, order="C"))


def stretched(name: str, image: np.ndarray, size: int) -> np.ndarray:
    image = image.astype(np.float32)
    if len(image) not in (1, 3) or min(image.shape[1:]) < size or not np.isfinite(image).all():
        raise ValueError(
            f"{name} has shape {image.shape}; training needs finite gray or RGB images of at "
            f"least {size}×{size}"
        )
    return (image - image.min()) / (np.ptp(image) or 1)


def _detail(patch: Tensor) -> float:
    return sum(float(patch.diff(dim=axis).abs().mean()) for axis in (1, 2))


def _reduced(image: np.ndarray, factor: float) -> np.ndarray:
    batch = torch.from_numpy(image)[None]
    return F.interpolate(batch, scale_factor=factor, mode="bicubic", antialias=True)[0].numpy()


def _mirrored(image: np.ndarray, size: int) -> np.ndarray:
    widths = [(0, max(size - n, 0)) for n in image.shape[1:]]
    return np.pad(image, [(0, 0), *widths], "symmetric") if np.any(widths) else image


def _centre(image: np.ndarray, size: int) -> np.ndarray:
    top, left = (max(n - size, 0) // 2 for n in image.shape[1:])
    return image[:, top : top + size, left : left + size]
