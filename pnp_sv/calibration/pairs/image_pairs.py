"""Pairs of sharp and blurred images, kept on disk and read a few at a time."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.channels import channels_last
from pnp_sv.physics.boundary import PAD_MODES, Boundary, Margin
from pnp_sv.physics.checks import real_tensor

# These limits on pixels bound the memory of one batch, and of the subset that stays loaded.
_BATCH_PIXELS = 2**19
_SUBSET_PIXELS = 2**22
_SET_NAMES = "sharp images", "blurred images"


@dataclass(frozen=True)
class ImagePairs:
    """A selection from two memory-mapped ``(N, C, H, W)`` sets of images.

    `scenes`, `frames` and `mse` load the whole selection, so they suit only a batch or a `subset`.

    Attributes:
        indices: The pairs that are selected.
        weights: ``(H, W)``, how much each pixel of a blurred image counts in a fit.
        margin: The frame, and the border around it from which light can reach it.
        boundary: What the scenes are assumed to hold in that border.
    """

    sharp: Tensor
    blurred: Tensor
    indices: list[int]
    weights: Tensor
    margin: Margin
    boundary: Boundary = "open"

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: slice) -> Self:
        return replace(self, indices=self.indices[index])

    @cached_property
    def scenes(self) -> Tensor:
        """The selected sharp images, padded over their margin as the ``boundary`` says."""
        return self.margin.extend(self.sharp[self.indices], PAD_MODES[self.boundary])

    @cached_property
    def frames(self) -> Tensor:
        """The selected blurred images."""
        return self.blurred[self.indices]

    def batches(self) -> Iterator[Self]:
        count = max(_BATCH_PIXELS // self.weights.numel(), 1)
        return (self[first : first + count] for first in range(0, len(self), count))

    def subset(self) -> Self:
        """The first pairs, as many as are sure to fit in memory."""
        return self[: max(_SUBSET_PIXELS // self.weights.numel(), 1)]

    def channel(self, index: int) -> Self:
        channel = slice(index, index + 1)
        return replace(self, sharp=self.sharp[:, channel], blurred=self.blurred[:, channel])

    def interior_mask(self) -> Tensor:
        """An ``(H, W)`` map of 1 where no light from outside the frame can reach, and else 0."""
        frame, psf_shape = self.margin.frame, self.margin.psf_shape
        interior = [n - k + 1 for n, k in zip(frame, psf_shape, strict=True)]
        return self.margin.extend(torch.ones(interior), "constant")

    def weighted_mean(self, images: Tensor) -> Tensor:
        return (self.weights * images).mean() / self.weights.mean()

    def mse(self, predicted: Tensor, offset: Tensor | float | None = None) -> Tensor:
        """The weighted MSE of ``predicted + offset``, by default at the best offset."""
        residual = self.frames - predicted
        if offset is None:
            offset = self.weighted_mean(residual)
        return self.weighted_mean((residual - offset).square())


def store_on_disk(sharp: Any, blurred: Any) -> tuple[Tensor, Tensor]:
    """Copy both sets into temporary files, and map each as an ``(N, C, H, W)`` tensor.

    A set is one image, or any iterable of them. The two are read in step, and only once.
    """
    sets = map(_as_iterable, (sharp, blurred), _SET_NAMES)
    shape = None
    count = 0
    with tempfile.TemporaryFile() as sharp_file, tempfile.TemporaryFile() as blurred_file:
        files = sharp_file, blurred_file
        for count, pair in enumerate(zip_longest(*sets), 1):
            for image, name, file in zip(pair, _SET_NAMES, files, strict=True):
                if image is None:
                    raise ValueError(f"got only {count - 1} {name}; the two sets must match")
                planes = _as_planes(image, name)
                shape = shape or tuple(planes.shape)
                if planes.shape != shape:
                    raise ValueError(
                        f"number {count} of the {name} is {tuple(planes.shape)}, and the first "
                        f"sharp one {shape}; all must match in size"
                    )
                file.write(planes.numpy().tobytes())
                file.flush()
        if shape is None:
            raise ValueError("got no images; give at least one pair")
        # A memory map stays valid after its file is closed and deleted.
        maps = [np.memmap(file, np.float32, "r+", shape=(count, *shape)) for file in files]
    return torch.from_numpy(maps[0]), torch.from_numpy(maps[1])


def _as_iterable(images: Any, name: str) -> Any:
    """A set of images, in which a lone ``(H, W)`` image becomes a list of one."""
    axes = getattr(images, "ndim", 3 if isinstance(images, Iterable) else 0)
    if axes not in (2, 3, 4):
        raise ValueError(f"got {name} of shape {np.shape(images)}; give (N, H, W) or (N, C, H, W)")
    return [images] if axes == 2 else images


def _as_planes(image: Any, name: str) -> Tensor:
    """One image as a ``(C, H, W)`` tensor of single precision."""
    planes = real_tensor(image, name).detach().cpu().float()
    if planes.ndim not in (2, 3):
        raise ValueError(
            f"got {name} that are each {tuple(planes.shape)}; give (N, H, W) or (N, C, H, W)"
        )
    if channels_last(planes.shape):
        return planes.movedim(2, 0)
    return planes.view(-1, *planes.shape[-2:])
