"""Small pieces of the images, from the busiest places all over the frame."""

from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from skimage.measure import block_reduce
from torch import Tensor

from pnp_sv.base.filters import inpaint, spatial_axes
from pnp_sv.physics.boundary import Shape, trailing_index
from pnp_sv.physics.nodes import Nodes

# A piece is used if at most this share of its pixels is unknown. Those are filled in.
_MOST_UNKNOWN = 0.005


@dataclass(frozen=True)
class Cuts:
    """``n`` pieces, each with one pixel more than its `sides`, so that it has as many differences.

    Attributes:
        frame: The shape of the images.
        pixels: Their values above the least, over the rms difference in all pieces.
        places: ``(n, axes)`` centres.
        channels: Those that they were taken from.
    """

    frame: Shape
    pixels: Tensor
    places: Tensor
    channels: Tensor

    @classmethod
    def of(cls, y: np.ndarray, sides: Shape, most: int) -> Self | None:
        """About ``most`` from ``(B, C, *space)`` images, with NaN for unknown pixels.

        None if there is no room for any, or all are blank or unknown.
        """
        if (np.array(y.shape[2:]) <= sides).any():
            return None
        picks = [_busiest(image, sides, max(most // len(y), 16)) for image in y]
        pixels, corners, channels = map(np.concatenate, zip(*picks, strict=True))
        if not len(pixels):
            return None
        pixels = inpaint(pixels, np.isfinite(pixels))
        unit = np.sqrt(
            np.mean([np.mean(np.diff(pixels, axis=a) ** 2) for a in spatial_axes(pixels)])
        )
        pixels, places = (pixels - pixels.min()) / unit, corners + np.divide(sides, 2)
        parts = torch.from_numpy(pixels).float(), torch.from_numpy(places).float()
        return cls(y.shape[2:], *parts, torch.from_numpy(channels))

    def __len__(self) -> int:
        return len(self.pixels)

    @property
    def sides(self) -> Shape:
        return tuple(n - 1 for n in self.pixels.shape[1:])

    @property
    def slopes(self) -> Tensor:
        """``(n, axes, *sides)`` differences."""
        inner = trailing_index(map(slice, self.sides))
        return torch.stack([self.pixels.diff(dim=a)[inner] for a in range(1, self.pixels.ndim)], 1)

    @property
    def regions(self) -> Tensor:
        """``(n, 3)`` ways in which a scene may change over the frame: down, across and outward."""
        half = (torch.tensor(self.frame[-2:]) - 1) / 2
        field = (self.places[:, -2:] - half) / half.norm()
        height = field.square().sum(1, keepdim=True)
        return torch.cat([field, 2 * (height - height.mean())], 1)

    def shares(self, nodes: Nodes, channels: int) -> Tensor:
        """``(n, p)`` weights in each piece of the nodes' PSFs, with their channels flattened."""
        near, weights = map(torch.from_numpy, nodes.mix(self.places.double().numpy()))
        near = near.long() * channels + self.channels[:, None] % channels
        shares = torch.zeros(len(self), len(nodes.positions) * channels)
        return shares.scatter_add_(1, near, weights.float())

    def sample(self, most: int) -> Tensor:
        """The indices of at most so many, which are the same each time."""
        return torch.from_numpy(np.random.default_rng(0).permutation(len(self))[:most])

    def taken(self, keep: Tensor) -> "Cuts":
        return Cuts(self.frame, self.pixels[keep], self.places[keep], self.channels[keep])


def _busiest(image: np.ndarray, sides: Shape, most: int) -> tuple[np.ndarray, ...]:
    """The pixels, corners and channels of the busiest piece in each of about ``most`` regions.

    Pieces overlap by half. One is as busy as the geometric mean of its quarters' contrast, which
    prefers texture in focus to a lone edge.
    """
    steps = [side // 2 for side in sides]
    counts = [(n - 1) // step for n, step in zip(image.shape[1:], steps, strict=True)]
    first = [(n - 1) % step // 2 for n, step in zip(image.shape[1:], steps, strict=True)]
    part = image[
        :, *(slice(a, a + n * s + 1) for a, n, s in zip(first, counts, steps, strict=True))
    ]
    inner, axes = trailing_index([slice(-1)] * len(sides)), spatial_axes(image)
    steep = sum(abs(np.roll(part, -1, axis) - part)[inner] for axis in axes)
    cell = 1, *steps

    def means(cells: np.ndarray) -> np.ndarray:
        pairs = sliding_window_view(cells, (2,) * len(sides), axes)
        return pairs.mean(tuple(range(-len(sides), 0)))

    unknown = means(block_reduce(np.isnan(part[inner]), cell, np.mean))
    contrast = block_reduce(np.nan_to_num(steep), cell, np.mean)
    busy = means(np.log(contrast + 0.01 * contrast.mean() + 1e-38))
    busy[(unknown > _MOST_UNKNOWN) | (means(contrast) == 0)] = -np.inf

    starts = np.array(busy.shape[1:])
    regions = starts.copy()
    while regions.prod() > most:
        regions[(regions / starts + regions * 1e-6 + (regions > 2)).argmax()] -= 1
    found = []
    for region in product(*map(np.array_split, map(np.arange, starts), regions)):
        own = busy[np.ix_(np.arange(len(image)), *region)]
        if own.max() > -np.inf:
            channel, *index = np.unravel_index(own.argmax(), own.shape)
            found.append([channel, *(axis[i] for axis, i in zip(region, index, strict=True))])
    chosen = np.array(found, int).reshape(-1, image.ndim)
    channels, corners = chosen[:, 0], chosen[:, 1:] * steps + first
    views = sliding_window_view(image, np.add(sides, 1), axes)
    return views[channels, *corners.T].astype(float), corners, channels
