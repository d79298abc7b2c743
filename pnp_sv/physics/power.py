"""Models of A Aᵀ that are easy to invert, with which the data step is preconditioned."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from scipy import fft
from torch import Tensor
from torch.fft import irfft2, irfftn, rfft2, rfftn

from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.engines.fused import fastest
from pnp_sv.physics.engines.strips import (
    Band,
    Segment,
    StripFilter,
    strip_filter,
    strip_length,
    windowed_span,
)
from pnp_sv.physics.engines.tiles import fast_length
from pnp_sv.physics.nodes import corner_to_corner, grid_positions, hats, trimmed

if TYPE_CHECKING:
    from pnp_sv.physics.operator import BlurOperator

Linear = Callable[[Tensor], Tensor]

# Local spectra miss the light that a varying PSF moves between frequencies. Trusting them below
# this share of their peak makes the preconditioner amplify that error.
_TRUSTED_POWER = 3e-4
# The power that a blur typically leaves to one pixel's detail, as a share of the same peak.
_DETAIL_POWER = 1e-2
_USUAL_ASPECT = 3.0  # Sampling at the limit of resolution gives 2.5 to 4 at high NA.
_SMALLEST_STEP = 32  # Between the tiles of `LocalPower`, in pixels.
# Where in a tile its PSF is sampled, in steps. The mean of several has none of their deep zeros.
_SAMPLES = grid_positions(np.array([-0.3, 0.3]), np.array([-0.3, 0.3]))


class Power(ABC):
    """|H|², the power that a blur passes at each frequency."""

    @abstractmethod
    def scaled(self, factor: float) -> Self: ...

    @abstractmethod
    def inverse(self, damping: Tensor, spectrum: Linear | None = None) -> Linear:
        """An approximate inverse of A C Aᵀ + ``damping``.

        ``damping`` is one number or a map, infinite at pixels that are left out. ``spectrum`` gives
        that of the covariance C from the squared frequency. By default C is the identity.
        """


@dataclass(frozen=True)
class LocalPower(Power):
    """A blur seen up close is a convolution: Σⱼ √wⱼ |Hⱼ|² √wⱼ ≈ A Aᵀ, over tiles j of an image.

    With f(|Hⱼ|²) for |Hⱼ|², it approximates f(A Aᵀ) too.
    """

    tiles: StripFilter

    @classmethod
    def of(cls, field: "BlurOperator", like: Tensor) -> Self:
        knots = [
            np.linspace(0, n - 1, round(n / max(length, k / 2, _SMALLEST_STEP)) + 1)
            for n, length, k in zip(
                field.shape, field.variation_length(), field.psf_shape, strict=True
            )
        ]
        steps = np.array([axis[1] if len(axis) > 1 else 0 for axis in knots])

        def segment(axis: int, knot: int, start: int, weights: np.ndarray) -> Segment:
            # A window that ends at the frame's edge does not taper, so it must not wrap round.
            n, k = len(weights), field.psf_shape[axis]
            size = strip_length(max(n + k // 2 * (start == 0 or start + n == field.shape[axis]), k))
            span = windowed_span(start, np.sqrt(weights), size, like)
            return Segment(knot, size, span, span)

        def power(row: Shape, cols: list[int], size: Shape) -> Tensor:
            places = grid_positions(knots[0][list(row)], knots[1][cols]) + _SAMPLES[:, None] * steps
            psfs = field.psfs_at(places.reshape(-1, 2).clip(0, np.array(field.shape) - 1))
            parts = psfs.to(like.dtype).to(like.device).split(len(cols))
            spectra = (rfft2(part, size) for part in parts)
            return torch.stack([s.real**2 + s.imag**2 for s in spectra]).mean(0)

        segments = [
            [segment(axis, *window) for window in trimmed(hats(knots[axis], np.arange(n)))]
            for axis, n in enumerate(field.shape)
        ]
        return cls(strip_filter(StripFilter, segments, power, (field.shape, field.shape), like))

    def scaled(self, factor: float) -> Self:
        return replace(self, tiles=self.tiles.mapped(lambda power, *_: power * factor))

    def inverse(self, damping: Tensor, spectrum: Linear | None = None) -> Linear:
        """Each tile is inverted at its own median damping, and a diagonal scaling accounts for the
        pixels that lie above that.
        """
        power = self.tiles
        peaks = [part.max() for band in power.bands for part in band.spectra]
        floor = _TRUSTED_POWER * torch.stack(peaks).max()

        def shape(row: Segment, band: Band) -> Tensor:
            if spectrum is None:
                return damping.new_ones(())
            return spectrum(band.squared_frequencies(row).to(damping))

        def invert(spectra: Tensor, row: Segment, band: Band, level: Tensor) -> Tensor:
            covariance = shape(row, band)
            return level.maximum(floor * covariance).addcmul(spectra, covariance).reciprocal_()

        if damping.numel() == 1:
            return fastest(power.mapped(partial(invert, level=damping.reshape(()))))

        known, typical = (
            torch.where(damping.isfinite(), damping, torch.nan),
            torch.zeros_like(damping),
        )

        def invert_at_medians(spectra: Tensor, row: Segment, band: Band) -> Tensor:
            levels = []
            for col in band.cols:
                box = ..., row.source.pixels, col.source.pixels
                level = known[box][..., ::3, ::3].nanmedian()
                level = level.where(level.isfinite(), floor)
                typical[box] += level * torch.outer(row.source.window, col.source.window) ** 2
                levels.append(level.expand(col.size // 2 + 1, 1))
            return invert(spectra, row, band, torch.cat(levels))

        inverse = fastest(power.mapped(invert_at_medians))
        detail = (
            _DETAIL_POWER / _TRUSTED_POWER * floor * shape(power.rows[0], power.bands[0]).mean()
        )
        scale = _lessened(typical + detail, damping + detail)
        return lambda residual: scale * inverse(scale * residual)

    def aliased(self, tile: np.ndarray, spectrum: Linear | None = None) -> "LocalPower":
        """The local model of A C Aᵀ among the pixels that a repeating ``(C, n, n)`` mask keeps.

        Its kernel is weighted, at each lag, by the share of those pixels that have another at that
        lag. That is exact where they form a lattice, as each colour of a Bayer pattern does.
        """
        side = tile.shape[-1]
        pairs = np.fft.ifft2(abs(np.fft.fft2(tile)) ** 2).real
        shares = pairs / pairs[:, :1, :1]

        def fold(spectra: Tensor, row: Segment, band: Band) -> Tensor:
            if spectrum is not None:
                spectra = spectra * spectrum(band.squared_frequencies(row).to(spectra))
            parts = []
            for col, part in zip(band.cols, spectra.split(band.counts, 1), strict=True):
                size = row.size, col.size
                down, across = ((np.fft.fftfreq(n) * n).round().astype(int) % side for n in size)
                kept = torch.tensor(shares[:, down][..., across], dtype=part.dtype).to(part.device)
                kernel = irfft2(part.mT, size) * kept
                parts.append(rfft2(kernel).real.clamp_min(0).mT)
            return torch.cat(parts, 1)

        return LocalPower(self.tiles.mapped(fold))


@dataclass(frozen=True)
class VolumePower(Power):
    """The diagonal of A Aᵀ in a basis of cosines, for the field's mean PSF.

    Most of a stack lies within a PSF's reach of its ends, where a Fourier filter would see a step.
    Cosines see none. The diagonal is the nearest model that the basis holds (Chan, Chan and Wong,
    "Cosine Transform Based Preconditioners for Total Variation Deblurring"), and it includes the
    power that the stack's ends leak into the missing cone.
    """

    bases: list[Tensor]
    power: Tensor
    squared_frequency: Tensor

    @classmethod
    def of(cls, field: "BlurOperator", like: Tensor) -> Self:
        def cast(array: np.ndarray) -> Tensor:
            return torch.tensor(array, dtype=like.dtype, device=like.device)

        grid = tuple(1 + (length < np.inf) for length in field.variation_length())
        points = corner_to_corner(grid, field.shape) * 0.6 + 0.2 * (np.array(field.shape) - 1)
        size = [fast_length(2 * k - 1) for k in field.psf_shape]
        spectra = (rfftn(field.psfs_at(point[None])[0].to(like), size) for point in points)
        mean = sum((s.real**2 + s.imag**2 for s in spectra), like.new_zeros(())) / len(points)
        power, bases, squared = irfftn(mean, size), [], like.new_zeros(())
        circular, unit = field.boundary == "circular", np.ones(3)
        unit[0] = aspect(field.voxel_size)
        for axis, (n, k) in enumerate(zip(field.shape, field.psf_shape, strict=True)):
            basis, frequency = _waves(n, circular)
            # qᵀ A Aᵀ q is the sum, over all lags, of the PSF's autocorrelation times that of q.
            lags, period = np.arange(1 - k, k), n if circular else n + k
            overlaps = fft.irfft(abs(fft.rfft(basis, period)) ** 2, period)[:, lags % period]
            power = power.movedim(1, -1)[..., lags] @ cast(overlaps.T)
            squared = squared[..., None] + cast(frequency / unit[axis]) ** 2
            bases.append(cast(basis))
        return cls(bases, power.clamp_min(1e-7 * power.max()), squared)

    def scaled(self, factor: float) -> Self:
        return replace(self, power=self.power * factor)

    def inverse(self, damping: Tensor, spectrum: Linear | None = None) -> Linear:
        """Inverted at the median damping, with a diagonal scaling for the voxels above that."""
        power = self.power if spectrum is None else self.power * spectrum(self.squared_frequency)
        some = damping.flatten()[:: damping.numel() // 10_000 + 1]
        typical = torch.where(some.isfinite(), some, torch.nan).nanmedian().nan_to_num(1)
        gains, detail = (power + typical).reciprocal_(), power.mean()
        scale = _lessened(typical + detail, damping + detail)
        deep, down, across = self.bases

        def filtered(r: Tensor) -> Tensor:
            r = (deep @ (down @ (scale * r @ across.T)).flatten(3)).view(r.shape).mul_(gains)
            return (down.T @ (deep.T @ r.flatten(3)).view(r.shape) @ across).mul_(scale)

        return filtered


def _lessened(typical: Tensor, own: Tensor) -> Tensor:
    """√(typical / own), up to 1, in a form whose gradient is finite where ``own`` is not."""
    return (typical.sqrt() * own.rsqrt()).clamp_max(1)


def aspect(voxel_size: tuple[float, ...] | None) -> float:
    """A voxel's depth over its width. If that is not known, a microscope's usual one."""
    return _USUAL_ASPECT if voxel_size is None else voxel_size[0] / voxel_size[-1]


def _waves(n: int, circular: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows of an orthonormal basis, and their frequencies: cosines, or Hartley's on a ring."""
    if not circular:
        return fft.dct(np.eye(n), axis=0, norm="ortho"), np.arange(n) / (2 * n)
    fourier = fft.fft(np.eye(n), norm="ortho")
    return fourier.real - fourier.imag, fft.fftfreq(n)
