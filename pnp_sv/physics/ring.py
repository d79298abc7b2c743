"""The blur of a rotationally symmetric system."""

from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from pnp_sv.optics import Lens
from pnp_sv.physics import checks
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.engines.rings import RadialPSFs, corner_distance
from pnp_sv.physics.nodes import hat_functions
from pnp_sv.physics.operator import BlurOperator

# Interpolation widens a PSF, so its box gets this many more pixels on each side.
_INTERPOLATION_MARGIN = 2
# A PSF is padded by this many zeros, into which its spline coefficients fade.
_SPLINE_PADDING = 4
# The memory of a polar cell, which was measured: a fixed part, and its transfer function for each
# ring within its reach.
_BYTES_PER_CELL = 100
_BYTES_PER_RING_IN_REACH = 3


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
        centre: The optical centre's ``(row, col)``. By default it is the middle of the frame.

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
        size = 2 * (psfs.shape[-1] // 2 + _INTERPOLATION_MARGIN) + 1
        super().__init__(shape=shape, psf_shape=(size, size), channels=psfs.shape[1], **settings)
        self.register_tensor("psfs", psfs)
        self.centre = _optical_centre(self.shape, centre)
        if radii is None:
            radii = np.linspace(0, corner_distance(self.shape, self.centre), len(psfs))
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
        radii = np.linspace(0, corner_distance(shape, _optical_centre(shape, centre)), count)
        heights = radii / np.hypot(shape[0] - 1, shape[1] - 1) * 2
        size = psf_size or lens.psf_size((0.0, heights[-1]))
        psfs = torch.stack([lens.psf((0.0, height), size) for height in heights])
        return cls(psfs, shape, radii=radii, centre=centre, **settings)

    def observe(self, scene: Tensor) -> Tensor:
        return self._cached_engine(scene, self._form).forward(scene)

    def backproject(self, frame: Tensor) -> Tensor:
        return self._cached_engine(frame, self._form).adjoint(frame)

    def uses_kernels(self, like: Tensor) -> bool:
        """There are no compiled kernels for rings."""
        return False

    def psfs_at(self, points: np.ndarray) -> Tensor:
        """The turned PSFs, which the operator's responses match up to its interpolation."""
        rows, cols = np.indices(self.psf_shape) - self.psf_shape[0] // 2
        psfs = []
        for down, across in points - self.centre:
            offsets = (cols + 1j * rows) * np.exp(-1j * np.arctan2(down, across))
            psfs.append(self.sample(np.hypot(down, across), offsets))
        return torch.from_numpy(np.stack(psfs))

    def psf_at(self, *position: float, **named: float) -> Tensor:
        """The exact impulse response at ``(row, col)``, which includes the interpolation."""
        return super().psfs_at(self._parse_position(position, named))[0].squeeze(0)

    def sample(self, radius: float, offsets: np.ndarray) -> np.ndarray:
        """The ``(C, *offsets.shape)`` values of the PSF at ``radius``, at complex ``offsets``.

        The real part of an offset points outward, and its imaginary part sideways.
        """
        splines = self.cached("splines", self.psfs, self._spline_coefficients)
        weights = hat_functions(self.radii, np.array([radius]))[:, 0]
        mixed = np.tensordot(weights, splines, 1)
        pixels = np.stack([offsets.imag, offsets.real]) + mixed.shape[-1] // 2
        return np.stack([ndimage.map_coordinates(psf, pixels, prefilter=False) for psf in mixed])

    def arguments(self) -> dict[str, Any]:
        radii = torch.from_numpy(self.radii)
        return super().arguments() | {"psfs": self.psfs, "radii": radii, "centre": self.centre}

    def cropped(self, offset: Shape, shape: Shape) -> Self:
        """The operator of the part of the sensor whose first pixel is ``offset``, as (row, col).

        The crop has a polar grid of its own, and so equals the whole up to their interpolation.
        """
        checks.check_crop(offset, shape, self.shape)
        changes = {"shape": shape, "centre": np.subtract(self.centre, offset), "boundary": "open"}
        return self.rebuild(self.arguments() | changes)

    def footprint(self, shape: Shape) -> float:
        psf_size = self.psf_shape[0]
        # The largest polar grid is that of a crop with the optical centre in its corner.
        furthest = min(np.hypot(shape[0], shape[1]), corner_distance(self.shape, self.centre))
        cells = 2 * np.pi * (furthest + psf_size) ** 2
        return cells * self.channels * (_BYTES_PER_RING_IN_REACH * psf_size + _BYTES_PER_CELL)

    def _form(self, like: Tensor) -> RadialPSFs:
        return RadialPSFs(self.sample, self.channels, self.centre, self.margin, like)

    def _spline_coefficients(self) -> np.ndarray:
        """The cubic splines of the PSFs, each cut to a circle and scaled to unit sum."""
        psfs = self.psfs.cpu().double().numpy()
        radius = psfs.shape[-1] // 2
        rows, cols = np.indices(psfs.shape[2:]) - radius
        psfs = psfs * (np.hypot(rows, cols) <= radius + 0.5)
        psfs = psfs / psfs.sum((2, 3), keepdims=True)
        padding = _SPLINE_PADDING, _SPLINE_PADDING
        psfs = np.pad(psfs, [(0, 0), (0, 0), padding, padding])
        return ndimage.spline_filter1d(ndimage.spline_filter1d(psfs, axis=2), axis=3)


def _optical_centre(shape: Shape, centre: Any) -> tuple[float, float]:
    """Check the user's ``(row, col)``, or take the middle of the frame if there is none."""
    position = (np.array(shape) - 1) / 2 if centre is None else np.asarray(centre, float)
    largest_side = checks.MAX_FRAME_PIXELS**0.5
    if position.shape != (2,) or not (abs(position) < 2 * largest_side).all():
        raise ValueError(f"got centre={centre}; give its (row, col), in or near the frame")
    return float(position[0]), float(position[1])
