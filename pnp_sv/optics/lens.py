"""The PSF of a lens from its wavefront error, by Fraunhofer diffraction."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from pnp_sv.optics.field import PSFField

# These two limits bound the time and the memory of one PSF.
_MAX_PSF_SIZE = 1025
_MAX_PUPIL_SAMPLES = 2**14
_THESIS_FFT_SIZE = 256
# Rays are traced through a square grid with this many intervals across the pupil.
_RAY_INTERVALS = 64


@dataclass(frozen=True, kw_only=True)
class Lens(ABC):
    """A circular pupil with a wavefront error that depends on the field point.

    ``wavelength`` and ``pixel_size`` are in micrometres. Field points are ``(row, col)`` offsets
    from the axis, in units of the full field height. A ray lands at −2λN ∇W from its ideal point.

    ``sampling="exact"`` samples the whole pupil finely enough for the steepest ray, and
    integrates over each pixel. ``"thesis"`` reproduces the ShiVaNet thesis: a 256-point FFT read
    at pixel centres, whose grid cuts the pupil to a square when pixels are wider than λN.
    """

    wavelength: float = 0.55
    f_number: float = 5.0
    pixel_size: float = 1000 / 256
    sampling: Literal["exact", "thesis"] = "exact"

    def __post_init__(self) -> None:
        for name in ("wavelength", "f_number", "pixel_size"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"got {name}={getattr(self, name)}; it must be positive")
        if self.sampling not in ("exact", "thesis"):
            raise ValueError(f"got sampling={self.sampling!r}; use 'exact' or 'thesis'")
        if not 0.02 < self.resolution < 200:
            raise ValueError(
                f"wavelength × f-number is {self.resolution:.3g} pixels, outside 0.02 to 200; "
                "give the wavelength and the pixel size in micrometres"
            )

    @abstractmethod
    def wavefront(self, field: tuple[float, float], rows: Tensor, cols: Tensor) -> Tensor:
        """The error in waves at pupil coordinates ``rows`` and ``cols`` (radius 1 at the rim)."""

    @property
    def resolution(self) -> float:
        """λN in pixels. The Airy pattern's first dark ring has 1.22 times this radius."""
        return self.wavelength * self.f_number / self.pixel_size

    def psf(
        self,
        field: tuple[float, float] = (0.0, 0.0),
        size: int | None = None,
        *,
        shift: tuple[float, float] = (0.0, 0.0),
        centred: bool = False,
    ) -> Tensor:
        """The ``(size, size)`` image of a point. Its sum is the fraction of the light in the box.

        ``shift`` moves the point from the box's centre, by rows and columns. ``centred`` puts
        the centroid there instead of the ideal point, as a calibration would.
        """
        size = self.psf_size(field) if size is None else size
        if not 1 <= size <= _MAX_PSF_SIZE:
            raise ValueError(f"got a PSF of {size} pixels; the limit is {_MAX_PSF_SIZE}")
        offset = torch.tensor(shift, dtype=torch.float64)
        if centred:
            offset = offset - self._trace_rays(field).mean(0)
        axis, step, aperture = self._sample_pupil(field, size)
        phase = 2 * math.pi * self.wavefront(field, axis[:, None], axis[None])
        tilt = math.pi / self.resolution * (offset[0] * axis[:, None] + offset[1] * axis)
        pupil = torch.polar(aperture, phase - tilt)

        # A matrix Fourier transform gives the amplitude at each pixel's Gauss-Legendre points.
        order = 1 if self.sampling == "thesis" else math.ceil(2 / self.resolution) + 1
        nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(order))
        points = (torch.arange(size)[:, None] - size // 2 + nodes / 2).flatten()
        transform = torch.exp(1j * math.pi / self.resolution * points[:, None] * axis)
        intensity = torch.view_as_real(transform @ pupil @ transform.T).square().sum(-1)
        pixels = weights @ (intensity.view(size, order, size, order) @ weights) / 4
        # By Parseval's theorem, this scale gives the whole image plane a sum of 1.
        return pixels * (step / (2 * self.resolution)) ** 2 / aperture.square().sum()

    def _sample_pupil(self, field: tuple[float, float], size: int) -> tuple[Tensor, float, Tensor]:
        """The pupil grid's coordinates along one axis, their step, and the aperture on the grid."""
        if self.sampling == "thesis":
            if size > _THESIS_FFT_SIZE:
                raise ValueError(f"got size={size}; the thesis's sampling ends at 256 pixels")
            step = 2 * self.resolution / _THESIS_FFT_SIZE
            axis = step * (torch.arange(_THESIS_FFT_SIZE).double() - _THESIS_FFT_SIZE // 2)
            return axis, step, (torch.hypot(axis[:, None], axis) <= 1).double()

        # A sampled pupil gives a periodic image. The period keeps the copies' rays, and 64 of
        # their diffraction rings, away from the box.
        period = size + 2 * self.spot_radius(field) + 64 * self.resolution
        if not (period - size) / self.resolution <= _MAX_PUPIL_SAMPLES:
            raise ValueError(
                f"rays land up to {self.spot_radius(field):.3g} pixels from the ideal point, "
                "too far to sample the pupil; give the aberrations in waves"
            )
        count = math.ceil(max(period / self.resolution, 128))
        step = 2 / count
        axis = step * (torch.arange(count + 1).double() - count / 2)
        # The rim is anti-aliased over one sample.
        aperture = ((1 - torch.hypot(axis[:, None], axis)) / step + 0.5).clamp(0, 1)
        return axis, step, aperture

    def psf_field(
        self,
        shape: tuple[int, ...],
        *,
        grid: tuple[int, ...] | None = None,
        size: Any = None,
        centred: bool = False,
    ) -> PSFField:
        """A ``grid`` of PSFs from corner to corner of a frame, where the field height is 1."""
        grid = (9, 9) if grid is None else grid
        if len(shape) != 2:
            raise ValueError(f"got shape={shape}; give (height, width), or use a Microscope")
        if len(grid) != 2 or min(grid) < 1:
            raise ValueError(f"got grid={grid}; give the numbers of rows and columns of PSFs")
        if np.ndim(size):
            raise ValueError(f"got psf_size={size}; a lens's PSFs are square, so give one number")
        centre = (np.array(shape) - 1) / 2
        knots = [
            np.linspace(0, 2 * middle, count) if count > 1 else [middle]
            for middle, count in zip(centre, grid, strict=True)
        ]
        positions = np.array(list(product(*knots)))
        field_points = (positions - centre) / (np.hypot(*centre) or 1)
        if size is None:
            size = self.psf_size(max(map(tuple, field_points), key=self.spot_radius))
        psfs = torch.stack([self.psf(tuple(at), size, centred=centred) for at in field_points])
        return PSFField(psfs=psfs, positions=positions, report=self._report(field_points, centred))

    def _report(self, field_points: np.ndarray, centred: bool) -> dict[str, Any]:
        """The entries that describe this lens in an operator's report."""
        return {}

    def rays(self, field: tuple[float, float] = (0.0, 0.0)) -> np.ndarray:
        """The spot diagram: ``(n, 2)`` offsets of rays from the ideal point, in pixels."""
        return self._trace_rays(field).detach().numpy()

    def _trace_rays(self, field: tuple[float, float]) -> Tensor:
        """The spot diagram as a tensor, which carries the wavefront's gradient."""
        axis = torch.linspace(-1, 1, _RAY_INTERVALS + 1, dtype=torch.float64)
        error = self.wavefront(field, axis[:, None], axis[None])
        slopes = torch.stack(torch.gradient(error, spacing=2 / _RAY_INTERVALS, edge_order=2), -1)
        return -2 * self.resolution * slopes[torch.hypot(axis[:, None], axis) <= 1]

    def spot_radius(self, field: tuple[float, float] = (0.0, 0.0)) -> float:
        """How far from the ideal point the furthest ray lands, in pixels."""
        return float(np.hypot(*self.rays(field).T).max())

    def psf_size(self, field: tuple[float, float] = (0.0, 0.0), energy: float = 0.98) -> int:
        """The side of the smallest odd box that holds the fraction ``energy`` of the light."""
        if not 0 < energy < 1:
            raise ValueError(f"got energy={energy}; give a share between 0 and 1")
        # Beyond the rays, diffraction leaves 2λN / (π² r) of the light outside radius r.
        half = math.ceil(self.spot_radius(field) + 0.25 * self.resolution / (1 - energy))
        if self.sampling == "thesis":
            half = min(half, _THESIS_FFT_SIZE // 2 - 1)
        psf = self.psf(field, 2 * half + 1).detach().numpy()
        distance = abs(np.indices(psf.shape) - half).max(0)
        enclosed = np.bincount(distance.ravel(), psf.ravel()).cumsum()
        return 2 * min(int(np.searchsorted(enclosed, energy)), half) + 1
