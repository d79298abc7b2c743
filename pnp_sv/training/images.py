"""Sharp images to learn from: the user's files and synthetic scenes, served as random patches.

The proportions and the ranges of the augmentations are heuristics.
"""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from pnp_sv.base.devices import tensor_like
from pnp_sv.training.identity import training_digest
from pnp_sv.training.scenes import DARK_SCENES, dead_leaves, stripes, text
from pnp_sv.training.symmetry import REFLECTIONS

# A synthetic scene has the side of a patch, within these bounds. It is smaller than a patch only
# where it may be mirrored.
_MIN_SCENE_SIDE, _MAX_SCENE_SIDE = 192, 512
# An image must have at least this side, even if it may be mirrored.
_MIN_MIRRORED_SIDE = 32
_FIRST_HELD_OUT, _HOLD_OUT_EVERY = 5, 24
_VALIDATION_SIDE = 256
# Files also serve at two reduced sizes, and take these pairs of scale factors in turn.
_REDUCTIONS = (0.75, 0.45), (0.6, 0.35)


class Patches:
    """Random crops of files (72%), dead leaves (9%), dark scenes (9%), stripes (8%) and text (2%).

    ``images`` are ``(1 or 3, H, W)``, by name. Every 24th, and two scenes, are held out as
    `validation`. Without files, the synthetic scenes serve alone. Images smaller than ``size`` are
    refused, or with ``mirror`` extended by reflection.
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
        if not images and not scenes:
            raise ValueError("got no images and no synthetic scenes to train on")
        self.channels, self.size = channels, size
        self.device = torch.device("cpu")
        self._inputs_digest = training_digest(list(images.values()), channels, size, scenes, mirror)

        min_side = min(size, _MIN_MIRRORED_SIDE) if mirror else size
        files = [to_unit_range(name, image, min_side) for name, image in images.items()]
        rng = np.random.default_rng(0)
        side = max(_MIN_SCENE_SIDE, min_side, min(size, _MAX_SCENE_SIDE))
        leaves = [dead_leaves(rng, side) for _ in range(scenes + 1)]
        # Dark scenes are brightened past 1, since a few sources usually outshine all the rest.
        gains = 30 ** (rng.random(scenes + 1) ** 2)
        dark = [float(gain) * scene(rng, side) for scene, gain in zip(cycle(DARK_SCENES), gains)]
        pages = [text(rng, side) for _ in range(scenes // 4)]

        held_out = range(_FIRST_HELD_OUT, len(files), _HOLD_OUT_EVERY)
        held_out_images = [files[i] for i in held_out] + [leaves.pop(), dark.pop()]
        crop_side = size if mirror else _VALIDATION_SIDE
        #: The held-out images, each ``(1, channels, h, w)``.
        self.validation = [self._validation_image(image, crop_side) for image in held_out_images]

        files = [image for i, image in enumerate(files) if i not in held_out]
        files += _reduced_copies(files, size)
        backgrounds = [image for image in files if min(image.shape[1:]) >= side] or leaves
        striped = [
            stripes(rng, backgrounds[i % len(backgrounds)], side) for i in range((scenes + 1) // 2)
        ]

        mixture = [(files, 0.72), (leaves, 0.09), (dark, 0.09), (striped, 0.08), (pages, 0.02)]
        self.images = [_as_tensor(image) for group, _ in mixture for image in group]
        weights = np.array([share / len(group) for group, share in mixture for _ in group])
        self._probabilities = weights / weights.sum()
        # These are, for each image, the indices at which the images of its group begin and end.
        group_sizes = np.array([len(group) for group, _ in mixture])
        self._group_start = np.repeat(group_sizes.cumsum() - group_sizes, group_sizes)
        self._group_stop = np.repeat(group_sizes.cumsum(), group_sizes)

    def __identity__(self) -> str:
        """Only the inputs count, since the synthetic scenes' last bits depend on the machine."""
        return self._inputs_digest

    def move_to(self, device: torch.device) -> None:
        """Return later batches on ``device``. A GPU with ample room also stores the images."""
        self.device = device
        needed = sum(image.nbytes for image in self.images)
        if device.type == "cuda" and needed < torch.cuda.mem_get_info(device)[0] / 4:
            self.images = [image.to(device) for image in self.images]

    def draw(self, rng: Generator, count: int, candidates: int = 1) -> Tensor:
        """A ``(count, channels, size, size)`` batch, randomly flipped, rotated and recoloured.

        Each patch is one of so many ``candidates`` from the same group of images, chosen with a
        probability in proportion to its mean absolute gradient. Much of a photograph is blank, and
        teaches a denoiser little.
        """
        first = rng.choice(len(self.images), count, p=self._probabilities)
        others = rng.integers(
            self._group_start[first], self._group_stop[first], (candidates - 1, count)
        )
        indices = np.vstack([first, others])
        offsets = rng.random((indices.size, 2)).tolist()
        crops = torch.stack(
            [
                self._crop(self.images[index], *offset)
                for index, offset in zip(indices.flat, offsets, strict=True)
            ]
        )
        crops = crops.to(self.device).unflatten(0, indices.shape)

        # The largest of weights over exponential variates is a draw in proportion to the weights.
        detail = sum(crops.diff(dim=axis).abs_().mean((2, 3, 4)) for axis in (3, 4))
        chosen = (detail / tensor_like(rng.exponential(size=indices.shape), crops)).argmax(0)
        patches = crops[chosen, torch.arange(count, device=self.device)]

        for reflect in REFLECTIONS:
            unchanged = tensor_like(rng.random((count, 1, 1, 1)), crops) < 0.5
            patches = patches.where(unchanged, reflect(patches))
        matrices = np.stack([self._random_colour_matrix(rng) for _ in range(count)])
        return _recolour(patches, tensor_like(matrices, crops))

    def draw_held_out(self, rng: Generator, count: int) -> Tensor:
        """A batch of plain crops of the `validation` images."""
        images = [
            self.validation[index][0] for index in rng.integers(len(self.validation), size=count)
        ]
        crops = [self._crop(image, *rng.random(2))[: self.channels] for image in images]
        return torch.stack(crops).to(self.device)

    def _crop(self, image: Tensor, down: float, across: float) -> Tensor:
        """A ``(3, size, size)`` crop, at these fractions of the room that the image leaves."""
        size = self.size
        image = _mirror_to(image, size)
        _, height, width = image.shape
        top, left = int(down * (height - size + 1)), int(across * (width - size + 1))
        return image[:, top : top + size, left : left + size].expand(3, -1, -1)

    def _random_colour_matrix(self, rng: Generator) -> np.ndarray:
        """The ``(channels, 3)`` matrix from an image's colours to a patch's."""
        if self.channels == 1:
            return rng.dirichlet([2, 3, 1], 1)
        if rng.random() < 0.5:
            return np.eye(3)
        # Stains, paints and false colours are more vivid than most photographs.
        saturation = rng.uniform(0.8, 2)
        return 1 / 3 + saturation * (rng.permutation(np.eye(3)) - 1 / 3)

    def _validation_image(self, image: np.ndarray, side: int) -> Tensor:
        """The centre of ``image``, with sides of at most ``side``, as ``(1, channels, h, w)``."""
        pixels = _mirror_to(_as_tensor(image), self.size)
        top, left = (max(n - side, 0) // 2 for n in pixels.shape[1:])
        centre = pixels[:, top : top + side, left : left + side]
        matrix = torch.eye(3) if self.channels == 3 else torch.full((1, 3), 1 / 3)
        return _recolour(centre.expand(1, 3, -1, -1), matrix[None])


def to_unit_range(name: str, image: np.ndarray, min_side: int) -> np.ndarray:
    """Check that a ``(1 or 3, H, W)`` image can be trained on, and stretch it to [0, 1]."""
    image = image.astype(np.float32)
    if len(image) not in (1, 3) or min(image.shape[1:]) < min_side or not np.isfinite(image).all():
        raise ValueError(
            f"{name} has shape {image.shape}; training needs finite gray or RGB images of at "
            f"least {min_side}×{min_side}"
        )
    return (image - image.min()) / (np.ptp(image) or 1)


def _as_tensor(image: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(image, np.float32))


def _recolour(patches: Tensor, matrices: Tensor) -> Tensor:
    """Multiply the colours of ``(B, 3, H, W)`` patches by ``(B, C, 3)`` matrices."""
    # Mixed precision would round a matrix product, but it leaves this sum alone.
    return (matrices[..., None, None] * patches[:, None]).sum(2)


def _reduced_copies(images: list[np.ndarray], min_side: int) -> list[np.ndarray]:
    """Downscaled ``images``, which are sharper and cleaner than any camera's pixels."""
    copies = []
    for image, factors in zip(images, cycle(_REDUCTIONS)):
        for factor in factors:
            if factor * min(image.shape[1:]) >= min_side:
                batch = torch.from_numpy(image)[None]
                small = F.interpolate(batch, scale_factor=factor, mode="bicubic", antialias=True)
                copies.append(small[0].numpy())
    return copies


def _mirror_to(image: Tensor, side: int) -> Tensor:
    """Extend a ``(C, H, W)`` image by reflection until both its sides are at least ``side``."""
    for axis in (1, 2):
        while image.shape[axis] < side:
            doubled = torch.cat([image, image.flip(axis)], axis)
            image = doubled.narrow(axis, 0, min(side, doubled.shape[axis]))
    return image
