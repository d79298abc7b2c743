"""A rotationally symmetric blur, as convolutions along the angle between rings of a polar grid."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pnp_sv.physics.boundary import Margin, Shape
from pnp_sv.physics.engines.spline import SplineSampler, prefilter
from pnp_sv.physics.engines.tiles import fast_length

# The scene is padded by this many pixels, into which its spline coefficients fade.
_GUARD = 8
# A source ring lights this many rings beyond its PSF's radius, for the spline along the radius.
_SPARE_RINGS = 3
# The polar image is continued by this many angles at each end, for the spline along the angle.
_SEAM = 3
# Rings are grouped in bands that keep the same angular frequencies, with some to spare. Both
# numbers are heuristics.
_RINGS_PER_BAND = 32
_SPARE_FREQUENCIES = 16
# This many complex values of the transfer functions take 8 GiB in single precision.
_MAX_TRANSFER_VALUES = 2**30


@dataclass(frozen=True)
class RadialPSFs:
    """A blur whose PSF depends only on the distance from the ``centre``, and turns about it."""

    #: ``sample(radius, offsets)`` gives the ``(C, *offsets.shape)`` values of the PSF at that
    #: radius. The real part of an offset points outward, and its imaginary part sideways.
    sample: Callable[[float, np.ndarray], np.ndarray]
    channels: int
    centre: tuple[float, float]
    margin: Margin
    #: A tensor of the dtype and device of the images.
    like: Tensor


class RingEngine:
    """The `Engine` that holds a polar grid, and the transfer functions between its rings.

    Source ring s has radius first_radius + s + ½ and lights the image rings s − reach to s + reach.
    Image rings are stored from −reach on: a negative radius is the opposite side of the centre.

    If the centre lies outside the scene, the grid is only the sector that holds the scene. Light
    that wraps round the ends of that sector lands outside the frame.
    """

    def __init__(self, blur: RadialPSFs) -> None:
        self.margin = blur.margin
        shape, psf_size = blur.margin.frame, blur.margin.psf_shape[0]
        self.reach = psf_size // 2 + _SPARE_RINGS

        to_nearest_pixel = np.clip(blur.centre, 0, np.subtract(shape, 1)) - blur.centre
        self.first_radius = max(int(np.hypot(*to_nearest_pixel)) - self.reach, 0)
        last_radius = int(corner_distance(shape, blur.centre)) + self.reach
        self.ring_count = last_radius - self.first_radius

        # The outermost ring has about one sample for each pixel of its length.
        self.angles_per_turn = fast_length(int(2 * np.pi * last_radius))
        self.angle_step = 2 * np.pi / self.angles_per_turn
        self.first_angle, sector_width = _sector(self.margin, blur.centre)
        sector_angles = fast_length(int(sector_width / self.angle_step) + 1)
        self.angle_count = min(sector_angles, self.angles_per_turn)

        if self.ring_count * self.angle_count / 2 * psf_size * blur.channels > _MAX_TRANSFER_VALUES:
            raise ValueError(
                f"rings out to {last_radius} pixels with PSFs of {psf_size} would need over "
                "8 GiB; solve in blocks, or use ShiftVaryingBlur"
            )
        self.cells_in_scene, self.to_polar = self._scene_sampler(blur)
        self.seam = Margin((self.ring_count + 2 * self.reach, self.angle_count), (1, 2 * _SEAM + 1))
        self.to_frame = self._polar_sampler(blur)
        #: The transfer functions of each band, by its first source ring.
        self.transfers = {
            first: self._transfer(blur, first)
            for first in range(0, self.ring_count, _RINGS_PER_BAND)
        }

    @property
    def cost(self) -> float:
        """The number of products. Its scale was not measured, since no other engine competes."""
        return sum(transfer[:, 0].numel() for transfer in self.transfers.values())

    def forward(self, scene: Tensor) -> Tensor:
        coefficients = prefilter(prefilter(F.pad(scene, (_GUARD,) * 4), -1), -2)
        cells = scene.new_zeros(*scene.shape[:2], self.ring_count * self.angle_count)
        cells.index_copy_(2, self.cells_in_scene, self.to_polar.forward(coefficients))
        sources = cells.unflatten(2, (self.ring_count, self.angle_count))
        image = self.seam.extend(self._convolve_rings(sources, transpose=False), "wrap")
        return self.to_frame.forward(image).unflatten(2, self.margin.frame)

    def adjoint(self, frame: Tensor) -> Tensor:
        image = self.seam.fold(self.to_frame.adjoint(frame.flatten(2)), "wrap")
        cells = self._convolve_rings(image, transpose=True).flatten(2)
        coefficients = self.to_polar.adjoint(cells.index_select(2, self.cells_in_scene))
        scene = prefilter(prefilter(coefficients, -2), -1)
        return scene[..., _GUARD:-_GUARD, _GUARD:-_GUARD]

    def _scene_sampler(self, blur: RadialPSFs) -> tuple[Tensor, SplineSampler]:
        """The flat indices of the polar cells within the padded scene, and its sampler at them."""
        height, width = (n + 2 * _GUARD for n in self.margin.scene)
        (top, _), (left, _) = self.margin.widths
        radius = self.first_radius + np.arange(self.ring_count)[:, None] + 0.5
        angle = self.first_angle + self.angle_step * np.arange(self.angle_count)
        rows = (blur.centre[0] + top + _GUARD + radius * np.sin(angle)).ravel()
        cols = (blur.centre[1] + left + _GUARD + radius * np.cos(angle)).ravel()
        inside = (rows >= 1) & (rows < height - 2) & (cols >= 1) & (cols < width - 2)
        indices = torch.from_numpy(np.flatnonzero(inside)).to(blur.like.device)
        return indices, SplineSampler(rows[inside], cols[inside], (height, width), blur.like)

    def _polar_sampler(self, blur: RadialPSFs) -> SplineSampler:
        """The sampler of the image rings, with their seam, at the pixels of the frame."""
        pixels = np.indices(self.margin.frame).reshape(2, -1)
        down, across = pixels - np.array(blur.centre)[:, None]
        angle = (np.arctan2(down, across) - self.first_angle) / self.angle_step
        angle %= self.angles_per_turn
        ring = np.hypot(down, across) - self.first_radius - 0.5 + self.reach
        return SplineSampler(ring, angle + _SEAM, self.seam.scene, blur.like)

    def _transfer(self, blur: RadialPSFs, first: int) -> Tensor:
        """The ``(2 reach + 1, C, rings, frequencies)`` transfer functions of one band.

        They take the source rings from ``first`` on to the spline coefficients of the image rings.
        """
        like = blur.like
        last_radius = self.first_radius + min(first + _RINGS_PER_BAND, self.ring_count)
        # Pixels hold up to 1 / √2 cycles a pixel, on the diagonal: π √2 r cycles round a ring.
        cycles = np.pi * 2**0.5 * last_radius * self.angle_count / self.angles_per_turn
        frequencies = min(int(cycles) + _SPARE_FREQUENCIES, self.angle_count // 2)
        ring_offsets = np.arange(-self.reach, self.reach + 1)[:, None]
        angle_offsets = np.fft.fftfreq(self.angle_count, 1 / self.angle_count)
        rotations = np.exp(1j * self.angle_step * angle_offsets)
        spectra = []
        for radius in np.arange(self.first_radius + first, last_radius) + 0.5:
            # On a large ring, the PSF reaches only the nearby angles.
            chords = abs(rotations - 1) * radius
            lit = chords < 2 * self.reach if radius > self.reach else slice(None)
            values = blur.sample(radius, (radius + ring_offsets) * rotations[lit] - radius)
            kernel = like.new_zeros(blur.channels, len(ring_offsets), self.angle_count)
            kernel[..., lit] = torch.from_numpy(values).to(like.dtype).to(like.device)
            # The midpoint rule needs an end correction of 1/24 in the ring around the centre.
            cell_area = (radius - 1 / 24 if radius < 1 else radius) * self.angle_step
            spectra.append(torch.fft.rfft(prefilter(kernel, -2))[..., :frequencies] * cell_area)
        # Dividing by the spectrum of the cubic B-spline is its prefilter along the angle.
        phases = 2 * np.pi * torch.arange(frequencies).to(like) / self.angle_count
        spline_spectrum = (2 + torch.cos(phases)) / 3
        return (torch.stack(spectra) / spline_spectrum).permute(2, 1, 0, 3).contiguous()

    def _convolve_rings(self, polar: Tensor, *, transpose: bool) -> Tensor:
        """Take ``(B, C, rings, angles)`` source rings to image rings, or the transpose."""
        spectra = torch.fft.rfft(polar)
        rings = self.ring_count if transpose else self.ring_count + 2 * self.reach
        result = spectra.new_zeros(*spectra.shape[:2], rings, spectra.shape[3])
        for first, transfer in self.transfers.items():
            count, frequencies = transfer.shape[2:]
            source_rings = slice(first, first + count)
            for offset, factors in enumerate(transfer.conj() if transpose else transfer):
                image_rings = slice(first + offset, first + offset + count)
                read = image_rings if transpose else source_rings
                write = source_rings if transpose else image_rings
                result[:, :, write, :frequencies].addcmul_(
                    spectra[:, :, read, :frequencies], factors
                )
        return torch.fft.irfft(result, self.angle_count)


def corner_distance(shape: Shape, centre: tuple[float, float]) -> float:
    """The distance in pixels from the ``centre`` to the furthest corner of a frame."""
    return float(np.linalg.norm(np.maximum(centre, np.subtract(shape, 1) - centre)))


def _sector(margin: Margin, centre: tuple[float, float]) -> tuple[float, float]:
    """The first angle and the width, in radians, of the sector that holds the padded scene."""
    rows, cols = (
        np.array([-before - _GUARD, n + after + _GUARD]) - origin
        for n, (before, after), origin in zip(margin.frame, margin.widths, centre, strict=True)
    )
    if rows.prod() <= 0 and cols.prod() <= 0:  # The centre lies between the edges on both axes.
        return 0, 2 * np.pi
    corners = cols + 1j * rows[:, None]
    # Angles are measured from the scene's middle, so that they do not jump by 2π within it.
    angles = np.angle(corners / corners.mean())
    return np.angle(corners.mean()) + angles.min(), np.ptp(angles)
