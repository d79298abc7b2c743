"""Operators that are made of other operators, for blocks and for the fusion of several frames."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pnp_sv.physics.boundary import Boundary, Shape, trailing_index
from pnp_sv.physics.operator import BlurOperator

# A fraction of a pixel is interpolated by the polynomial through this many pixels each way.
_INTERPOLATION_RADIUS = 4


class Joined(BlurOperator):
    """Cropped operators side by side, as in a block that wraps round a circular frame.

    They share one scene, and each makes its part of the frame. ``parts`` are lists nested as for
    ``numpy.block``, one level for each axis.
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        grid = np.array(parts, object)
        edges = []
        for axis in range(grid.ndim):
            line = np.moveaxis(grid, axis, 0).reshape(grid.shape[axis], -1)[:, 0]
            edges.append(np.cumsum([0, *(part.shape[axis] for part in line)]))
        first = grid.flat[0]
        super().__init__(
            shape=tuple(int(along_axis[-1]) for along_axis in edges),
            psf_shape=first.psf_shape,
            channels=first.channels,
            error=first.error,
            offset=first.offset,
            report=first.report,
        )
        self.mixes_channels = first.mixes_channels
        self.voxel_size = first.voxel_size
        self.grid = grid
        #: For each axis, the pixels at which the parts begin, and at which the last one ends.
        self.edges = edges
        # Torch finds the parts' tensors only through a module.
        self.parts = nn.ModuleList(grid.flat)

    def observe(self, scene: Tensor) -> Tensor:
        frame = scene.new_empty(len(scene), max(scene.shape[1], self.channels), *self.shape)
        for part, in_frame, in_scene in self._boxes():
            frame[in_frame] = part.observe(scene[in_scene])
        return frame

    def backproject(self, frame: Tensor) -> Tensor:
        scene = frame.new_zeros(len(frame), max(frame.shape[1], self.channels), *self.margin.scene)
        for part, in_frame, in_scene in self._boxes():
            scene[in_scene] += part.backproject(frame[in_frame])
        return scene

    def psfs_at(self, points: np.ndarray) -> Tensor:
        inner_edges = [along_axis[1:-1] for along_axis in self.edges]
        psfs = []
        for point in points:
            axes = zip(inner_edges, point, strict=True)
            index = tuple(int(np.searchsorted(edges, pixel, "right")) for edges, pixel in axes)
            psfs.append(self.grid[index].psfs_at(point[None] - self._corner(index)))
        return torch.cat(psfs)

    def variation_length(self) -> tuple[float, ...]:
        return max(self.grid.flat, key=lambda part: np.prod(part.shape)).variation_length()

    def channel(self, index: int) -> "Joined":
        parts = np.array([part.channel(index) for part in self.grid.flat], object)
        return Joined(parts.reshape(self.grid.shape).tolist())

    def _corner(self, index: tuple[int, ...]) -> np.ndarray:
        """The first pixel of the part at this index of the grid."""
        return np.array([edges[i] for edges, i in zip(self.edges, index, strict=True)])

    def _boxes(self) -> Iterator[tuple[BlurOperator, tuple[Any, ...], tuple[Any, ...]]]:
        """Each part, with its box of the frame and its box of the scene."""
        for index, part in np.ndenumerate(self.grid):
            corner = self._corner(index)
            in_frame = trailing_index(map(slice, corner, corner + part.shape))
            in_scene = trailing_index(map(slice, corner, corner + part.margin.scene))
            yield part, in_frame, in_scene


class Moved(BlurOperator):
    """A ``part`` whose sensor shows at p + ``shift`` what a common frame of ``shape`` shows at p.

    The sensor's pixels are renumbered by the nearest whole shift, so that they lie on the common
    frame, and those that it lacks are 0. The remaining fraction moves the scene, since moving
    pixels would smooth their noise and spread their outliers. The part's ``gain`` is divided out.
    """

    def __init__(
        self,
        part: BlurOperator,
        shift: Sequence[float] | np.ndarray,
        shape: Shape,
        gain: float = 1.0,
    ) -> None:
        pixel_shift = np.round(shift).astype(int)
        interpolators = [_lagrange_weights(-fraction) for fraction in shift - pixel_shift]
        taps = np.array(part.psf_shape)
        # The part's PSF is padded to an odd size, and widened by the interpolation.
        psf_shape = taps // 2 * 2 + [len(weights) for weights in interpolators]
        super().__init__(shape=shape, psf_shape=tuple(psf_shape.tolist()), channels=part.channels)
        self.part = part
        self.gain = gain
        self.pixel_shift = pixel_shift
        #: For each axis, the filter that moves the scene by the fraction of a pixel.
        self.interpolators = interpolators
        #: Where the part's scene begins in the interpolated one. An even PSF has one pixel less.
        self.scene_corner = taps // 2 - (taps - 1) // 2 - pixel_shift

    def part_scene(self, scene: Tensor) -> Tensor:
        """Resample the common scene to the pixels of the part's scene."""
        interpolated = _correlate(scene, self.interpolators)
        return crop_or_pad(interpolated, self.scene_corner, self.part.margin.scene)

    def observe(self, scene: Tensor) -> Tensor:
        frame = self.part.observe(self.part_scene(scene))
        return crop_or_pad(frame, self.pixel_shift, self.shape) / self.gain

    def backproject(self, frame: Tensor) -> Tensor:
        part_frame = crop_or_pad(frame / self.gain, -self.pixel_shift, self.part.shape)
        part_scene = self.part.backproject(part_frame)
        # The transpose of a valid correlation is the full correlation with the reversed filter.
        extra = np.array([len(weights) - 1 for weights in self.interpolators])
        interpolated = crop_or_pad(part_scene, -self.scene_corner, self.margin.scene - extra)
        padded = crop_or_pad_centred(interpolated, self.margin.scene + extra)
        return _correlate(padded, [weights[::-1] for weights in self.interpolators])

    def psfs_at(self, points: np.ndarray) -> Tensor:
        on_sensor = (points + self.pixel_shift).clip(0, np.array(self.part.shape) - 1)
        axes = zip(self.psf_shape, self.interpolators, strict=True)
        padded_shape = [taps + len(weights) - 1 for taps, weights in axes]
        padded = crop_or_pad_centred(self.part.psfs_at(on_sensor), padded_shape)
        return _correlate(padded, self.interpolators) / self.gain

    def variation_length(self) -> tuple[float, ...]:
        return self.part.variation_length()

    def to_common_frame(self, image: np.ndarray) -> np.ndarray:
        """Move a ``(C, *space)`` map from the part's sensor. Its border fills what is missing."""
        for axis, (shift, n) in enumerate(zip(self.pixel_shift, self.shape, strict=True), 1):
            image = image.take(np.arange(n) + shift, axis, mode="clip")
        return image

    def to_sensor(self, image: np.ndarray) -> np.ndarray:
        """Move a map from the common frame to the part's sensor, with NaN where it is missing."""
        everywhere = torch.ones(self.shape, dtype=torch.bool)
        present = crop_or_pad(everywhere, -self.pixel_shift, self.part.shape)
        moved = crop_or_pad(torch.from_numpy(image), -self.pixel_shift, self.part.shape)
        return np.where(present.numpy(), moved.numpy(), np.nan)

    @cached_property
    def overlap(self) -> np.ndarray:
        """The mask of the common frame's pixels that the part's sensor has."""
        everywhere = torch.ones(self.part.shape, dtype=torch.bool)
        return crop_or_pad(everywhere, self.pixel_shift, self.shape).numpy()


class Stacked(BlurOperator):
    """The blur from one scene of C channels to the frames of K ``parts``, as K·C channels."""

    def __init__(self, parts: Sequence[Moved], boundary: Boundary = "open") -> None:
        psf_shape = tuple(np.max([part.psf_shape for part in parts], 0).tolist())
        super().__init__(shape=parts[0].shape, psf_shape=psf_shape, boundary=boundary)
        self.parts = tuple(parts)
        self.voxel_size = parts[0].part.voxel_size

    def observe(self, scene: Tensor) -> Tensor:
        frames = [
            part.observe(crop_or_pad_centred(scene, part.margin.scene)) for part in self.parts
        ]
        return torch.cat(frames, 1)

    def backproject(self, frame: Tensor) -> Tensor:
        scene = frame.new_zeros(())
        for part, part_frame in zip(self.parts, frame.chunk(len(self.parts), 1), strict=True):
            scene = scene + crop_or_pad_centred(part.backproject(part_frame), self.margin.scene)
        return scene


def crop_or_pad(image: Tensor, corner: Sequence[int] | np.ndarray, shape: Sequence[int]) -> Tensor:
    """The box of ``shape`` that begins at ``corner`` on the last axes, with 0 beyond the image."""
    after = np.add(corner, shape) - image.shape[-len(shape) :]
    widths = np.transpose([np.negative(corner), after])[::-1].ravel().tolist()
    return F.pad(image, widths) if any(widths) else image


def crop_or_pad_centred(image: Tensor, shape: Sequence[int]) -> Tensor:
    """Crop or pad the last axes to ``shape``, about index ``size // 2``, as for a PSF."""
    corner = np.array(image.shape[-len(shape) :]) // 2 - np.array(shape) // 2
    return crop_or_pad(image, corner, shape)


def _lagrange_weights(position: float) -> list[float]:
    """The weights of the pixels around 0 in the interpolated value at ``position``."""
    if position == 0:
        return [1.0]
    pixels = np.arange(-_INTERPOLATION_RADIUS, _INTERPOLATION_RADIUS + 1)
    weights = []
    for pixel in pixels:
        others = pixels[pixels != pixel]
        weights.append(float(np.prod((position - others) / (pixel - others))))
    return weights


def _correlate(image: Tensor, filters: Sequence[Sequence[float]]) -> Tensor:
    """The valid part of the correlation with one filter along each of the last axes."""
    for axis, taps in enumerate(filters, -len(filters)):
        if len(taps) == 1:  # A single tap is always 1.
            continue
        length = image.shape[axis] - len(taps) + 1
        filtered = taps[0] * image.narrow(axis, 0, length)
        for start in range(1, len(taps)):
            filtered.add_(image.narrow(axis, start, length), alpha=taps[start])
        image = filtered
    return image
