"""Pairs of sharp and blurred images, kept on disk and read a few at a time."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pnp_sv.base.channels import channels_last
from pnp_sv.physics.boundary import PAD_MODES, Boundary, Margin
from pnp_sv.physics.checks import real_tensor

# The pixels of one batch, and of a sample that stays in memory.
_BATCH, _SAMPLE = 2**19, 2**22
_NAMES = "sharp images", "blurred images"


@dataclass(frozen=True)
class Pairs:
    """The ``chosen`` images of two ``(N, C, H, W)`` stores, and each pixel's ``(H, W)`` weight.

    `scenes`, `frames` and `error` hold all of those in memory, so they are for a batch or a sample.
    """

    sharp: Tensor
    blurred: Tensor
    chosen: list[int]
    weights: Tensor
    margin: Margin
    boundary: Boundary = "open"

    def __len__(self) -> int:
        return len(self.chosen)

    def __getitem__(self, index: slice) -> "Pairs":
        return replace(self, chosen=self.chosen[index])

    @cached_property
    def scenes(self) -> Tensor:
        """The sharp images, continued over their margin as the ``boundary`` says."""
        return self.margin.extend(self.sharp[self.chosen], PAD_MODES[self.boundary])

    @cached_property
    def frames(self) -> Tensor:
        return self.blurred[self.chosen]

    def batches(self) -> Iterator["Pairs"]:
        count = max(_BATCH // self.weights.numel(), 1)
        return (self[first : first + count] for first in range(0, len(self), count))

    def sample(self) -> "Pairs":
        """The first pairs, as many as are sure to fit in memory."""
        return self[: max(_SAMPLE // self.weights.numel(), 1)]

    def channel(self, index: int) -> "Pairs":
        own = slice(None), slice(index, index + 1)
        return replace(self, sharp=self.sharp[own], blurred=self.blurred[own])

    def inside(self) -> Tensor:
        """1 at the pixels that no light from outside the frame can reach, and 0 elsewhere."""
        frame, taps = self.margin.frame, self.margin.psf_shape
        inner = [n - k + 1 for n, k in zip(frame, taps, strict=True)]
        return self.margin.extend(torch.ones(inner), "constant")

    def mean(self, values: Tensor) -> Tensor:
        return (self.weights * values).mean() / self.weights.mean()

    def error(self, predicted: Tensor, offset: Tensor | float | None = None) -> Tensor:
        """The weighted mean squared error, by default at the offset that makes it least."""
        residual = self.frames - predicted
        return self.mean((residual - (self.mean(residual) if offset is None else offset)).square())


def stored(sharp: Any, blurred: Any) -> list[tuple[Tensor, Tensor]]:
    """Each set as ``(N, C, H, W)`` in a temporary file, over its ``(C, 1, 1)`` peak, and that peak.

    A set is one image, or any iterable of them. The two are read in step.
    """
    shape, count, sets = None, 0, [_iterable(sharp, _NAMES[0]), _iterable(blurred, _NAMES[1])]
    with tempfile.TemporaryFile() as first, tempfile.TemporaryFile() as second:
        for count, pair in enumerate(zip_longest(*sets), 1):
            for given, name, file in zip(pair, _NAMES, (first, second), strict=True):
                if given is None:
                    raise ValueError(f"got only {count - 1} {name}; the two sets must match")
                image = _planes(given, name)
                if (shape := shape or tuple(image.shape)) != image.shape:
                    raise ValueError(
                        f"number {count} of the {name} is {tuple(image.shape)}, and the first "
                        f"sharp one {shape}; all must match in size"
                    )
                file.write(image.numpy().tobytes())
                file.flush()
        if shape is None:
            raise ValueError("got no images; give at least one pair")
        # A map outlives its file's name and handle.
        maps = [
            np.memmap(file, np.float32, "r+", shape=(count, *shape)) for file in (first, second)
        ]
    return list(map(_over_peak, map(torch.from_numpy, maps)))


def _over_peak(images: Tensor) -> tuple[Tensor, Tensor]:
    low, high = images.amin((2, 3)), images.amax((2, 3))
    if not (high > low).any(0).all():
        raise ValueError("a channel of the images is blank, so it shows nothing of the blur")
    peak = high.maximum(-low).amax(0).view(-1, 1, 1)
    return images.div_(peak), peak


def _iterable(images: Any, name: str) -> Any:
    axes = getattr(images, "ndim", 3 if isinstance(images, Iterable) else 0)
    if axes not in (2, 3, 4):
        raise ValueError(f"got {name} of shape {np.shape(images)}; give (N, H, W) or (N, C, H, W)")
    return [images] if axes == 2 else images


def _planes(image: Any, name: str) -> Tensor:
    planes = real_tensor(image, name).detach().cpu().float()
    if planes.ndim not in (2, 3):
        raise ValueError(
            f"got {name} that are each {tuple(planes.shape)}; give (N, H, W) or (N, C, H, W)"
        )
    return (
        planes.movedim(2, 0) if channels_last(planes.shape) else planes.view(-1, *planes.shape[-2:])
    )
