"""The blur of a rotationally symmetric system."""

from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from pnp_sv.optics import Lens
from pnp_sv.physics import checks
from pnp_sv.physics.boundary import Margin, Shape
from pnp_sv.physics.engines.tiles import fast_length
from pnp_sv.physics.nodes import hats
from pnp_sv.physics.operator import BlurOperator
from pnp_sv.physics.spline import SplineSampler, prefilter

_GUARD = 8  # Pixels around the scene, into which its spline coefficients fade.
_RINGS_A_BAND = 32
_MOST_TRANSFER_VALUES = 2**30
# Measured. A polar cell also takes 3 bytes of transfer function for each ring within its reach.
_BYTES_A_CELL = 100


class RingConvolution(BlurOperator):
    """Every PSF is the one at the same radius, turned about the optical centre.

    In polar coordinates that is a convolution along the angle between each pair of rings: Kohli et
    al., "Ring Deconvolution Microscopy". Only rings within a PSF's reach of each other are paired,
    and inner rings keep only the angular frequencies that pixels can hold. Images pass to the
    polar grid and back by cubic splines, so PSFs should span a few pixels.

    Args:
        psfs: ``(n, k, k)`` or ``(n, C, k, k)``, for points due right of the centre. Each
            is cut to the circle that its box holds, and scaled to unit sum.
        shape: The frame's ``(height, width)``.
        radii: Each PSF's distance from the centre, in pixels. By default they are evenly spaced
            out to the furthest corner. Between them PSFs are mixed linearly.
        centre: The optical centre's ``(row, col)``. By default, that of the frame.

    See `BlurOperator` for ``boundary`` and the other settings.
    """

    channel_axes: ClassVar = {"psfs": 1}
    croppable = True
    psfs: Tensor

    def __init__(
        self,
        psfs: Any,
        shape: Shape,
        *,
        radii: Any = None,
        centre: tuple[float, float] | None = None,
        **settings: Any,
    ) -> None:
        psfs = checks.real_tensor(psfs, "PSFs").detach()
        if psfs.ndim not in (3, 4) or psfs.shape[-1] != psfs.shape[-2]:
            raise ValueError(
                f"got PSFs of shape {tuple(psfs.shape)}; give (n, k, k) or (n, C, k, k)"
            )
        psfs = psfs if psfs.ndim == 4 else psfs[:, None]
        checks.check_light(psfs)
        size = psfs.shape[-1] // 2 * 2 + 5  # With room for the interpolation.
        super().__init__(shape=shape, psf_shape=(size, size), channels=psfs.shape[1], **settings)
        self.keep("psfs", psfs)
        self.centre = _centre(self.shape, centre)
        furthest = _furthest(self.shape, self.centre)
        radii = np.linspace(0, furthest, len(psfs)) if radii is None else radii
        self.radii = checks.real_tensor(radii, "radii").numpy()
        if self.radii.shape != (len(psfs),) or (np.diff(self.radii) <= 0).any():
            raise ValueError(f"got radii {self.radii} for {len(psfs)} PSFs; give one each, rising")

    @classmethod
    def from_lens(
        cls,
        lens: Lens,
        shape: Shape,
        *,
        centre: tuple[float, float] | None = None,
        count: int = 33,
        psf_size: int | None = None,
        **settings: Any,
    ) -> Self:
        """Sample a symmetric lens at ``count`` radii. Field height 1 is half the diagonal."""
        radii = np.linspace(0, _furthest(shape, _centre(shape, centre)), count)
        heights = radii / np.hypot(shape[0] - 1, shape[1] - 1) * 2
        size = psf_size or lens.psf_size((0.0, heights[-1]))
        psfs = torch.stack([lens.psf((0.0, height), size) for height in heights])
        return cls(psfs, shape, radii=radii, centre=centre, **settings)

    def observe(self, scene: Tensor) -> Tensor:
        return self.cached("rings", scene, lambda: _Rings(self, scene)).observe(scene)

    def backproject(self, frame: Tensor) -> Tensor:
        return self.cached("rings", frame, lambda: _Rings(self, frame)).backproject(frame)

    def psfs_at(self, points: np.ndarray) -> Tensor:
        """The turned PSFs, which the operator's responses match up to its interpolation."""
        rows, cols = np.indices(self.psf_shape) - self.psf_shape[0] // 2
        psfs = []
        for down, across in points - self.centre:
            turned = (cols + 1j * rows) * np.exp(-1j * np.arctan2(down, across))
            psfs.append(self.sample(np.hypot(down, across), turned))
        return torch.from_numpy(np.stack(psfs))

    def psf_at(self, *position: float, **named: float) -> Tensor:
        return super().psfs_at(self._point(position, named))[0].squeeze(0)

    def sample(self, radius: float, offsets: np.ndarray) -> np.ndarray:
        """Each channel's PSF at ``radius``. Real offsets point outward, imaginary ones sideways."""

        def coefficients() -> np.ndarray:
            psfs = self.psfs.cpu().double().numpy()
            half = psfs.shape[-1] // 2
            psfs = psfs * (np.hypot(*(np.indices(psfs.shape[2:]) - half)) <= half + 0.5)
            psfs = np.pad(psfs / psfs.sum((2, 3), keepdims=True), [(0, 0)] * 2 + [(4, 4)] * 2)
            return ndimage.spline_filter1d(ndimage.spline_filter1d(psfs, axis=2), axis=3)

        splines = self.cached("splines", self.psfs, coefficients)
        mixed = np.tensordot(hats(self.radii, np.array([radius]))[:, 0], splines, 1)
        places = np.stack([offsets.imag, offsets.real]) + mixed.shape[-1] // 2
        return np.stack([ndimage.map_coordinates(psf, places, prefilter=False) for psf in mixed])

    def arguments(self) -> dict[str, Any]:
        own = {"psfs": self.psfs, "radii": torch.from_numpy(self.radii), "centre": self.centre}
        return super().arguments() | own

    def cropped(self, offset: tuple[int, int], shape: Shape) -> Self:
        """The operator of the part of the sensor whose first pixel is ``offset``, as (row, col).

        It has a polar grid of its own, and so equals the whole up to their interpolation.
        """
        checks.check_crop(offset, shape, self.shape)
        moved = {"shape": shape, "centre": np.subtract(self.centre, offset), "boundary": "open"}
        return self.rebuild(self.arguments() | moved)

    def footprint(self, shape: Shape) -> float:
        # The largest polar grid is that of a crop with the optical centre in its corner.
        radius = (
            min(np.hypot(shape[0], shape[1]), _furthest(self.shape, self.centre))
            + self.psf_shape[0]
        )
        return 2 * np.pi * radius**2 * self.channels * (3 * self.psf_shape[0] + _BYTES_A_CELL)


class _Rings:
    """The polar grid of one operator, and the transfer functions between its rings.

    Source ring s has radius inner + s + ½ and lights the image rings s − reach to s + reach. Image
    rings are stored from −reach on: a negative radius is the opposite side of the centre.

    If the centre lies outside the scene, the grid is only the sector that holds the scene. Light
    that wraps round the ends of that sector lands outside the frame.
    """

    def __init__(self, blur: RingConvolution, like: Tensor) -> None:
        self.margin, self.reach = blur.margin, blur.psf_shape[0] // 2 + 3
        nearest = np.clip(blur.centre, 0, np.subtract(blur.shape, 1)) - blur.centre
        self.inner = max(int(np.hypot(*nearest)) - self.reach, 0)
        outer = int(_furthest(blur.shape, blur.centre)) + self.reach
        self.count, self.turn = outer - self.inner, fast_length(int(2 * np.pi * outer))
        self.step = 2 * np.pi / self.turn
        self.start, width = _sector(self.margin, blur.centre)
        self.angles = min(fast_length(int(width / self.step) + 1), self.turn)
        if self.count * self.angles / 2 * blur.psf_shape[0] * blur.channels > _MOST_TRANSFER_VALUES:
            raise ValueError(
                f"rings out to {outer} pixels with PSFs of {blur.psf_shape[0]} would need over "
                "8 GiB; solve in blocks, or use ShiftVaryingBlur"
            )
        self._place(blur.centre, like)
        self.bands = [
            (first, self._transfer(blur, first, like))
            for first in range(0, self.count, _RINGS_A_BAND)
        ]

    def _place(self, centre: tuple[float, float], like: Tensor) -> None:
        """Where the source rings lie in the scene, and the frame's pixels among the image rings."""
        guarded = Margin(self.margin.scene, (2 * _GUARD + 1,) * 2).scene
        (top, _), (left, _) = self.margin.widths
        radius = self.inner + np.arange(self.count)[:, None] + 0.5
        angle = self.start + self.step * np.arange(self.angles)
        rows = (centre[0] + top + _GUARD + radius * np.sin(angle)).ravel()
        cols = (centre[1] + left + _GUARD + radius * np.cos(angle)).ravel()
        inside = (rows >= 1) & (rows < guarded[0] - 2) & (cols >= 1) & (cols < guarded[1] - 2)
        self.inside = torch.from_numpy(np.flatnonzero(inside)).to(like.device)
        self.to_polar = SplineSampler(rows[inside], cols[inside], guarded, like)

        down, across = np.indices(self.margin.frame).reshape(2, -1) - np.array(centre)[:, None]
        turn = (np.arctan2(down, across) - self.start) / self.step % self.turn
        self.seam = Margin((self.count + 2 * self.reach, self.angles), (1, 7))
        ring = np.hypot(down, across) - self.inner - 0.5 + self.reach
        self.to_frame = SplineSampler(ring, turn + 3, self.seam.scene, like)

    def _transfer(self, blur: RingConvolution, first: int, like: Tensor) -> Tensor:
        """``(2 reach + 1, C, rings, frequencies)`` for the band of source rings from ``first``."""
        last = self.inner + min(first + _RINGS_A_BAND, self.count)
        kept = min(int(np.pi * 2**0.5 * last * self.angles / self.turn) + 16, self.angles // 2)
        gaps = np.arange(-self.reach, self.reach + 1)[:, None]
        turns = np.exp(1j * self.step * np.fft.fftfreq(self.angles, 1 / self.angles))
        spectra = []
        for radius in np.arange(self.inner + first, last) + 0.5:
            near = abs(turns - 1) * radius < 2 * self.reach if radius > self.reach else slice(None)
            kernel = like.new_zeros(blur.channels, len(gaps), self.angles)
            values = blur.sample(radius, (radius + gaps) * turns[near] - radius)
            kernel[..., near] = torch.from_numpy(values).to(like.dtype).to(like.device)
            # The area of a polar cell, with the midpoint rule's correction at the centre.
            area = (radius - (radius < 1) / 24) * self.step
            spectra.append(torch.fft.rfft(prefilter(kernel, -2))[..., :kept] * area)
        spline = (2 + torch.cos(2 * np.pi * torch.arange(kept).to(like) / self.angles)) / 3
        return (torch.stack(spectra) / spline).permute(2, 1, 0, 3).contiguous()

    def observe(self, scene: Tensor) -> Tensor:
        coefficients = prefilter(prefilter(F.pad(scene, (_GUARD,) * 4), -1), -2)
        polar = scene.new_zeros(*scene.shape[:2], self.count * self.angles)
        polar = polar.index_copy_(2, self.inside, self.to_polar(coefficients))
        image = self._between_rings(polar.unflatten(2, (self.count, self.angles)), transpose=False)
        return self.to_frame(self.seam.extend(image, "wrap")).unflatten(2, self.margin.frame)

    def backproject(self, frame: Tensor) -> Tensor:
        image = self.seam.fold(self.to_frame.transpose(frame.flatten(2)), "wrap")
        polar = self._between_rings(image, transpose=True).flatten(2).index_select(2, self.inside)
        scene = prefilter(prefilter(self.to_polar.transpose(polar), -2), -1)
        return scene[..., _GUARD:-_GUARD, _GUARD:-_GUARD]

    def _between_rings(self, polar: Tensor, *, transpose: bool) -> Tensor:
        given = torch.fft.rfft(polar)
        rings = self.count + (0 if transpose else 2 * self.reach)
        result = given.new_zeros(*given.shape[:2], rings, given.shape[3])
        for first, transfer in self.bands:
            count, kept = transfer.shape[2:]
            for gap, factors in enumerate(transfer.conj() if transpose else transfer):
                source, target = (first + gap, first) if transpose else (first, first + gap)
                part = given[:, :, source : source + count, :kept]
                result[:, :, target : target + count, :kept].addcmul_(part, factors)
        return torch.fft.irfft(result, self.angles)


def _sector(margin: Margin, centre: tuple[float, float]) -> tuple[float, float]:
    """The first angle and the width of the sector that holds the scene and its guard."""
    rows, cols = (
        np.array([-before - _GUARD, n + after + _GUARD]) - middle
        for n, (before, after), middle in zip(margin.frame, margin.widths, centre, strict=True)
    )
    if rows.prod() <= 0 and cols.prod() <= 0:
        return 0, 2 * np.pi
    corners = cols + 1j * rows[:, None]
    angles = np.angle(corners / corners.mean())
    return np.angle(corners.mean()) + angles.min(), np.ptp(angles)


def _centre(shape: Shape, centre: Any) -> tuple[float, float]:
    place = (np.array(shape) - 1) / 2 if centre is None else np.asarray(centre, float)
    if place.shape != (2,) or not (abs(place) < checks.MAX_FRAME_PIXELS**0.5 * 2).all():
        raise ValueError(f"got centre={centre}; give its (row, col), in or near the frame")
    return float(place[0]), float(place[1])


def _furthest(shape: Shape, centre: tuple[float, float]) -> float:
    return float(np.linalg.norm(np.maximum(centre, np.subtract(shape, 1) - centre)))
