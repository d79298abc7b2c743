"""Choose small crops with strong texture from all over the frame."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from skimage.measure import block_reduce
from torch import Tensor

from pnp_sv.base.filters import spatial_axes
from pnp_sv.base.inpainting import inpaint
from pnp_sv.physics.boundary import Shape, trailing_index
from pnp_sv.physics.nodes import Nodes

# A crop may have this fraction of bad pixels, which are inpainted.
_MAX_BAD_FRACTION = 0.005
# Each image may give this many crops, however many images there are.
_MIN_CROPS_PER_IMAGE = 16


@dataclass(frozen=True)
class Crops:
    """``n`` crops, each one pixel larger than its `sides` so that its gradients have that size.

    Attributes:
        frame: The spatial shape of the images that they come from.
        pixels: Their values, with a minimum of 0 and an rms gradient of 1 over all crops.
        centres: ``(n, axes)``, in the frame's pixels.
        channels: ``(n,)``, the channel that each crop comes from.
    """

    frame: Shape
    pixels: Tensor
    centres: Tensor
    channels: Tensor

    def __len__(self) -> int:
        return len(self.pixels)

    def __getitem__(self, which: Tensor) -> "Crops":
        return Crops(self.frame, self.pixels[which], self.centres[which], self.channels[which])

    @property
    def sides(self) -> Shape:
        return tuple(n - 1 for n in self.pixels.shape[1:])

    @property
    def gradients(self) -> Tensor:
        """The ``(n, axes, *sides)`` forward differences along each axis."""
        inner = trailing_index(map(slice, self.sides))
        return torch.stack([self.pixels.diff(dim=a)[inner] for a in range(1, self.pixels.ndim)], 1)

    @property
    def position_terms(self) -> Tensor:
        """``(n, 3)`` regressors for a trend over the frame: down, across and radially outward."""
        half = (torch.tensor(self.frame[-2:]) - 1) / 2
        offsets = (self.centres[:, -2:] - half) / half.norm()
        squared_radius = offsets.square().sum(1, keepdim=True)
        return torch.cat([offsets, 2 * (squared_radius - squared_radius.mean())], 1)

    def psf_weights(self, nodes: Nodes, channel_count: int) -> Tensor:
        """The ``(n, nodes · channels)`` weights that interpolate each crop's PSF from the nodes'.

        With a ``channel_count`` of 1, the crops of all channels share the same PSFs.
        """
        neighbours, weights = map(torch.from_numpy, nodes.mix(self.centres.double().numpy()))
        columns = neighbours.long() * channel_count + self.channels[:, None] % channel_count
        matrix = torch.zeros(len(self), len(nodes.positions) * channel_count)
        return matrix.scatter_add_(1, columns, weights.float())

    def random_indices(self, count: int) -> Tensor:
        """The indices of at most ``count`` crops, drawn with a fixed seed."""
        return torch.from_numpy(np.random.default_rng(0).permutation(len(self))[:count])


def select_crops(images: np.ndarray, sides: Shape, count: int) -> Crops | None:
    """Up to about ``count`` crops from ``(B, C, *space)`` images with NaN at bad pixels.

    The result is None if the frame is too small for a crop, or if all crops are blank or bad.
    """
    if (np.array(images.shape[2:]) <= sides).any():
        return None
    per_image = max(count // len(images), _MIN_CROPS_PER_IMAGE)
    selections = [_select_in_image(image, sides, per_image) for image in images]
    pixels, corners, channels = map(np.concatenate, zip(*selections, strict=True))
    if not len(pixels):
        return None
    pixels = inpaint(pixels, np.isfinite(pixels))
    mean_squares = [np.mean(np.diff(pixels, axis=axis) ** 2) for axis in spatial_axes(pixels)]
    pixels = (pixels - pixels.min()) / np.sqrt(np.mean(mean_squares))
    return Crops(
        frame=images.shape[2:],
        pixels=torch.from_numpy(pixels).float(),
        centres=torch.from_numpy(corners + np.divide(sides, 2)).float(),
        channels=torch.from_numpy(channels),
    )


def _select_in_image(image: np.ndarray, sides: Shape, count: int) -> tuple[np.ndarray, ...]:
    """The pixels, corners and channels of the best crop in each of up to ``count`` regions.

    The candidates overlap by half, on a grid that is centred in the ``(C, *space)`` image.
    """
    stride = np.array(sides) // 2
    cell_counts, leftover = np.divmod(np.array(image.shape[1:]) - 1, stride)
    origin = leftover // 2
    covered = image[:, *map(slice, origin, origin + cell_counts * stride + 1)]
    scores = _texture_scores(covered, tuple(stride.tolist()))

    winners = []
    all_channels = np.arange(len(image))
    for region in _split_into_regions(scores.shape[1:], count):
        region_scores = scores[np.ix_(all_channels, *region)]
        if region_scores.max() > -np.inf:
            channel, *within = np.unravel_index(region_scores.argmax(), region_scores.shape)
            winners.append([channel, *(axis[i] for axis, i in zip(region, within, strict=True))])
    indices = np.array(winners, int).reshape(-1, image.ndim)
    channels = indices[:, 0]
    corners = indices[:, 1:] * stride + origin
    windows = sliding_window_view(image, np.add(sides, 1), spatial_axes(image))
    return windows[channels, *corners.T].astype(float), corners, channels


def _texture_scores(image: np.ndarray, cell: Shape) -> np.ndarray:
    """Score each crop of two ``cell``s a side, with −∞ for one that is blank or has bad pixels.

    A cell's contrast is its mean absolute gradient, and a crop's score is the mean log contrast of
    its cells. That prefers sharp texture throughout to one lone edge.
    """
    axes = spatial_axes(image)
    inner = trailing_index([slice(-1)] * len(cell))

    def cell_means(values: np.ndarray) -> np.ndarray:
        return block_reduce(values, (1, *cell), np.mean)

    def crop_means(cells: np.ndarray) -> np.ndarray:
        return sliding_window_view(cells, (2,) * len(cell), axes).mean(tuple(range(-len(cell), 0)))

    gradient = sum(abs(np.roll(image, -1, axis) - image)[inner] for axis in axes)
    contrast = cell_means(np.nan_to_num(gradient))
    bad_fraction = crop_means(cell_means(np.isnan(image[inner])))
    # The floor keeps one flat cell from vetoing its crop.
    scores = crop_means(np.log(contrast + 0.01 * contrast.mean() + 1e-38))
    scores[(bad_fraction > _MAX_BAD_FRACTION) | (crop_means(contrast) == 0)] = -np.inf
    return scores


def _split_into_regions(shape: Shape, count: int) -> list[tuple[np.ndarray, ...]]:
    """Cut a grid into at most ``count`` near-square regions, each as its indices on every axis."""
    parts = np.array(shape)
    while parts.prod() > count:
        # The most finely cut axis loses a part, or on a tie the one with more parts. No axis goes
        # below two parts while another has more.
        priority = parts / shape + parts * 1e-6 + np.where(parts > 2, 1, 0)
        parts[priority.argmax()] -= 1
    splits = [np.array_split(np.arange(n), k) for n, k in zip(shape, parts, strict=True)]
    return list(product(*splits))
