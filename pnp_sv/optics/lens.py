"""From a wavefront to the light that each pixel collects."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from pnp_sv.optics.field import PSFField

_LARGEST_PSF = 1025
_THESIS_SAMPLES, _MOST_SAMPLES = 256, 2**14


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
        """The ``(size, size)`` image of a point. Its sum is the share of the light in the box.

        ``shift`` moves the point from the box's centre, by rows and columns. ``centred`` puts
        the centroid there instead of the ideal point, as a calibration would.
        """
        size = self.psf_size(field) if size is None else size
        if not 1 <= size <= _LARGEST_PSF:
            raise ValueError(f"got a PSF of {size} pixels; the limit is {_LARGEST_PSF}")
        moved = torch.tensor(shift, dtype=torch.float64) - (
            self._rays(field).mean(0) if centred else 0
        )
        if self.sampling == "thesis":
            if size > _THESIS_SAMPLES:
                raise ValueError(f"got size={size}; the thesis's sampling ends at 256 pixels")
            step = 2 * self.resolution / _THESIS_SAMPLES
            axis = step * (torch.arange(_THESIS_SAMPLES).double() - _THESIS_SAMPLES // 2)
            aperture = (torch.hypot(axis[:, None], axis) <= 1).double()
            order = 1
        else:
            # A sampled pupil gives a periodic image: keep its copies far from the box.
            period = size + 2 * self.spot_radius(field) + 64 * self.resolution
            if not (period - size) / self.resolution <= _MOST_SAMPLES:
                raise ValueError(
                    f"rays land up to {self.spot_radius(field):.3g} pixels from the ideal point, "
                    "too far to sample the pupil; give the aberrations in waves"
                )
            count = math.ceil(max(period / self.resolution, 128))
            step = 2 / count
            axis = step * (torch.arange(count + 1).double() - count / 2)
            aperture = ((1 - torch.hypot(axis[:, None], axis)) / step + 0.5).clamp(0, 1)
            order = math.ceil(2 / self.resolution) + 1
        phase = 2 * math.pi * self.wavefront(field, axis[:, None], axis[None])
        phase = phase - math.pi / self.resolution * (moved[0] * axis[:, None] + moved[1] * axis)
        pupil = torch.polar(aperture, phase)

        # A Fourier transform by matrices, evaluated at each pixel's Gauss-Legendre points.
        nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(order))
        points = (torch.arange(size)[:, None] - size // 2 + nodes / 2).flatten()
        transform = torch.exp(1j * math.pi / self.resolution * points[:, None] * axis)
        intensity = torch.view_as_real(transform @ pupil @ transform.T).square().sum(-1)
        pixels = weights @ (intensity.view(size, order, size, order) @ weights) / 4
        return pixels * (step / (2 * self.resolution)) ** 2 / aperture.square().sum()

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
        half = (np.array(shape) - 1) / 2
        knots = (
            np.linspace(0, 2 * h, n) if n > 1 else [h] for h, n in zip(half, grid, strict=True)
        )
        positions = np.array(list(product(*knots)))
        fields = (positions - half) / (np.hypot(*half) or 1)
        if size is None:
            widest = max(fields, key=lambda field: self.spot_radius(tuple(field)))
            size = self.psf_size(tuple(widest))
        psfs = torch.stack([self.psf(tuple(field), size, centred=centred) for field in fields])
        return PSFField(psfs=psfs, positions=positions, report=self._report(fields, centred))

    def _report(self, fields: np.ndarray, centred: bool) -> dict[str, Any]:
        """What an operator keeps of this lens."""
        return {}

    def rays(self, field: tuple[float, float] = (0.0, 0.0)) -> np.ndarray:
        """Where rays from all over the pupil land: ``(n, 2)`` pixels from the ideal point."""
        return self._rays(field).detach().numpy()

    def _rays(self, field: tuple[float, float]) -> Tensor:
        axis = torch.linspace(-1, 1, 65, dtype=torch.float64)
        error = self.wavefront(field, axis[:, None], axis[None])
        slopes = torch.stack(torch.gradient(error, spacing=1 / 32, edge_order=2), -1)
        return -2 * self.resolution * slopes[torch.hypot(axis[:, None], axis) <= 1]

    def spot_radius(self, field: tuple[float, float] = (0.0, 0.0)) -> float:
        """How far from the ideal point the furthest ray lands, in pixels."""
        return float(np.hypot(*self.rays(field).T).max())

    def psf_size(self, field: tuple[float, float] = (0.0, 0.0), energy: float = 0.98) -> int:
        """The smallest odd box that holds ``energy`` of the light."""
        if not 0 < energy < 1:
            raise ValueError(f"got energy={energy}; give a share between 0 and 1")
        # Beyond the rays, diffraction leaves 2λN / (π² r) of the light outside radius r.
        half = math.ceil(self.spot_radius(field) + 0.25 * self.resolution / (1 - energy))
        if self.sampling == "thesis":
            half = min(half, _THESIS_SAMPLES // 2 - 1)
        psf = self.psf(field, 2 * half + 1).detach().numpy()
        distance = abs(np.indices(psf.shape) - half).max(0)
        enclosed = np.bincount(distance.ravel(), psf.ravel()).cumsum()
        return 2 * min(int(np.searchsorted(enclosed, energy)), half) + 1
