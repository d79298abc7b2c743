"""Sharp images to learn from: the user's files and synthetic scenes, served as random patches."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from pnp_sv.base.devices import tensor_like
from pnp_sv.digest import training_digest
from pnp_sv.training.scenes import DARK_SCENES, dead_leaves, striped, text
from pnp_sv.training.symmetry import MOVES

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
        self.channels, self.size, self.device = channels, size, torch.device("cpu")
        self._source = training_digest(list(images.values()), channels, size, scenes, mirror)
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
        held = [_centre(_mirrored(_tensor(own), size), size if mirror else 256) for own in kept]
        even = torch.eye(3) if channels == 3 else torch.full((1, 3), 1 / 3)
        self.validation = [_mixed(image.expand(1, 3, -1, -1), even[None]) for image in held]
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
        self.images = [_tensor(image) for group, _ in shares for image in group]
        odds = np.array([share / len(group) for group, share in shares for _ in group])
        self.odds = odds / odds.sum()
        # For each image, the indices at which those of its kind begin and end.
        counts = np.array([len(group) for group, _ in shares])
        self._kin = np.repeat([counts.cumsum() - counts, counts.cumsum()], counts, 1)

    def __identity__(self) -> str:
        """What it was made from. The synthetic scenes' last bits may differ between machines."""
        return self._source

    def serve(self, device: torch.device) -> None:
        """Draw on ``device`` from now on. A GPU that has room keeps the images."""
        self.device, needed = device, sum(image.nbytes for image in self.images)
        if device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[0] / 4:
            self.images = [image.to(device) for image in self.images]

    def draw(self, rng: Generator, count: int, rivals: int = 0) -> Tensor:
        """A ``(count, channels, size, size)`` batch, flipped and turned.

        Each patch competes with so many ``rivals`` of its kind, with odds that follow its detail.
        Much of a photograph is blank, and teaches a denoiser little.
        """
        chosen = rng.choice(len(self.images), count, p=self.odds)
        first, last = self._kin[:, chosen]
        chosen = np.vstack([chosen, rng.integers(first, last, (rivals, count))])
        places = zip(chosen.flat, rng.random((chosen.size, 2)).tolist(), strict=True)
        crops = torch.stack([self._crop(self.images[i], *place) for i, place in places])
        crops = crops.to(self.device).unflatten(0, chosen.shape)
        # Each wins a race of exponential waits with odds in proportion to its rate.
        rates = sum(crops.diff(dim=axis).abs_().mean((2, 3, 4)) for axis in (3, 4))
        winners = (rates / tensor_like(rng.exponential(size=chosen.shape), crops)).argmax(0)
        patches = crops[winners, torch.arange(count, device=self.device)]
        for move in MOVES:
            patches = patches.where(
                tensor_like(rng.random((count, 1, 1, 1)), crops) < 0.5, move(patches)
            )
        return _mixed(patches, tensor_like(np.stack([self._mix(rng) for _ in range(count)]), crops))

    def _crop(self, image: Tensor, down: float, across: float) -> Tensor:
        image, size = _mirrored(image, self.size), self.size
        _, height, width = image.shape
        top, left = int(down * (height - size + 1)), int(across * (width - size + 1))
        return image[:, top : top + size, left : left + size].expand(3, -1, -1)

    def _mix(self, rng: Generator) -> np.ndarray:
        """The matrix from an image's colours to a patch's."""
        if self.channels == 1:
            return rng.dirichlet([2, 3, 1], 1)
        if rng.random() < 0.5:
            return np.eye(3)
        # Stains, paints and false colours are more vivid than most photographs.
        return 1 / 3 + rng.uniform(0.8, 2) * (rng.permutation(np.eye(3)) - 1 / 3)


def stretched(name: str, image: np.ndarray, size: int) -> np.ndarray:
    image = image.astype(np.float32)
    if len(image) not in (1, 3) or min(image.shape[1:]) < size or not np.isfinite(image).all():
        raise ValueError(
            f"{name} has shape {image.shape}; training needs finite gray or RGB images of at "
            f"least {size}×{size}"
        )
    return (image - image.min()) / (np.ptp(image) or 1)


def _tensor(image: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(image, np.float32))


def _mixed(patches: Tensor, matrices: Tensor) -> Tensor:
    """Written as a sum, since mixed precision would round a product of matrices."""
    return (matrices[..., None, None] * patches[:, None]).sum(2)


def _reduced(image: np.ndarray, factor: float) -> np.ndarray:
    batch = torch.from_numpy(image)[None]
    return F.interpolate(batch, scale_factor=factor, mode="bicubic", antialias=True)[0].numpy()


def _mirrored(image: Tensor, size: int) -> Tensor:
    for axis in (1, 2):
        while image.shape[axis] < size:
            doubled = torch.cat([image, image.flip(axis)], axis)
            image = doubled.narrow(axis, 0, min(size, doubled.shape[axis]))
    return image


def _centre(image: Tensor, size: int) -> Tensor:
    top, left = (max(n - size, 0) // 2 for n in image.shape[1:])
    return image[:, top : top + size, left : left + size]
