"""The `Problem` that a prior is trained on: patches with one PSF each and a circular boundary."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.fft import fft, ifft, irfft2, rfft2

from pnp_sv.base.devices import has_double
from pnp_sv.denoisers.prior import Denoiser
from pnp_sv.solvers.problem import DataStep, Problem
from pnp_sv.solvers.tuning import Tuning, for_image


@dataclass(frozen=True, eq=False, kw_only=True)
class PeriodicProblem(Problem):
    """A batch whose data step is a division of spectra. `PeriodicProblem.of` builds it.

    Attributes:
        transfer: The transfer function H of each patch, as ``rfft2`` gives it.
        spectrum: The spectrum of ``start``, which is the measurement. It is a field, and not a
            cached property, since each iteration works on a new copy of the problem.
        noise_map: The noise over σ at each pixel, if it varies. It scales the prior, but the data
            step leaves it out, as the last one of a real problem nearly does.
        margin: So many rows at the top and at the bottom are not measured, as at a frame's edge.
    """

    transfer: Tensor
    spectrum: Tensor
    lower_bound: float = 0.0
    noise_map: Tensor | None = None
    margin: int = 0

    @classmethod
    def of(
        cls,
        y: Tensor,
        transfer: Tensor,
        sigma: float,
        lower_bound: float = 0.0,
        noise_map: Tensor | None = None,
        margin: int = 0,
    ) -> Self:
        return cls(
            start=y,
            sigma=sigma,
            transfer=transfer,
            spectrum=rfft2(y),
            lower_bound=lower_bound,
            noise_map=noise_map,
            margin=margin,
        )

    def residual(self, x: Tensor) -> Tensor:
        return (self.start - self._filter(x, self.transfer)) * (1 - self.margin_mask)

    def gradient(self, residual: Tensor) -> Tensor:
        return -self._filter(residual, self.transfer.conj())

    def data_step(
        self,
        z: Tensor,
        rho: float,
        *,
        accuracy: float = 0.0,
        residual: Tensor | None = None,
        warm_start: Tensor | None = None,
    ) -> DataStep:
        """Return the exact solution z + H̄ Q (y − H z), with Q = 1 / (|H|² + ρ)."""
        residual_spectrum = self.spectrum - self.transfer * rfft2(z)
        inverse = 1 / (self.transfer.abs().square() + rho)
        if self.margin:
            residual_spectrum = residual_spectrum - self._fit_margin(residual_spectrum, inverse)
        return DataStep(z + irfft2(self.transfer.conj() * inverse * residual_spectrum, z.shape[2:]))

    def project(self, x: Tensor) -> Tensor:
        return x.clamp_min(self.lower_bound)

    def apply_prior(self, denoiser: Denoiser, x: Tensor, sigma: float) -> Tensor:
        """Training has the memory to keep a prior's activations, which is faster."""
        return denoiser(x, sigma)

    @property
    def prior_scale(self) -> Tensor | None:
        return None if self.noise_map is None else self.noise_map**self.noise_exponent

    @cached_property
    def margin_mask(self) -> Tensor:
        return torch.zeros_like(self.start).index_fill(2, self._margin_rows, 1)

    @cached_property
    def tuning(self) -> Tuning:
        # Half-quadratic splitting reads no setting that depends on the contrast or the PSF's area.
        return for_image(self.sigma, contrast=1.0, psf_area=1.0)

    def _fit_margin(self, residual_spectrum: Tensor, inverse: Tensor) -> Tensor:
        """Return the spectrum of the u in the margin that minimises (r − u)ᴴ Q (r − u).

        Taking u off the residual r makes the unmeasured rows count for nothing. There is one small
        Toeplitz system for each horizontal frequency, and a tiny ρ needs double precision.
        """
        device = inverse.device if has_double(inverse.device) else "cpu"
        rows = self._margin_rows.to(device)
        inverse = inverse.to(device).double()
        spectrum = residual_spectrum.to(device).to(torch.complex128)
        lags = (rows[:, None] - rows) % self.start.shape[2]
        toeplitz = ifft(inverse.mT)[..., lags]
        right_side = ifft((inverse * spectrum).mT)[..., rows, None]
        u = torch.linalg.solve_ex(toeplitz, right_side).result[..., 0]
        return fft(torch.zeros_like(spectrum.mT).index_copy(3, rows, u)).mT.to(residual_spectrum)

    @property
    def _margin_rows(self) -> Tensor:
        rows = torch.arange(-self.margin, self.margin, device=self.start.device)
        return rows % self.start.shape[2]

    @staticmethod
    def _filter(x: Tensor, transfer: Tensor) -> Tensor:
        return irfft2(rfft2(x) * transfer, x.shape[2:])
