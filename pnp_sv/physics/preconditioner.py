"""Models of A Aᵀ that are easy to invert, with which the data step is preconditioned.

For a convolution, A Aᵀ multiplies each frequency by |H|², the square of the MTF.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from scipy import fft
from torch import Tensor
from torch.fft import irfft2, rfft2, rfftn

from pnp_sv.base.linalg import matmul
from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.engines.choice import choose_engine
from pnp_sv.physics.engines.fused import can_fuse
from pnp_sv.physics.engines.strips import (
    StripBand,
    StripPlan,
    StripSegment,
    strip_length,
    strip_plan,
    windowed_span,
)
from pnp_sv.physics.engines.tiles import fast_length
from pnp_sv.physics.linear import Linear
from pnp_sv.physics.nodes import KnotWindow, corner_to_corner, grid_positions, hat_windows
from pnp_sv.physics.resampling import voxel_aspect

if TYPE_CHECKING:
    from pnp_sv.physics.operator import BlurOperator

# The numbers below are heuristics.
# Local spectra miss the light that a varying PSF moves between frequencies. Trusting them below
# this share of their peak makes the preconditioner amplify that error.
_TRUSTED_SHARE = 3e-4
# A blur typically passes this share of the same peak for the detail of a single pixel.
_DETAIL_SHARE = 1e-2
# An image's tiles are at least this many pixels apart.
_MIN_TILE_SPACING = 32
# A tile's PSF is sampled at these offsets from its knot, in units of the tiles' spacing. The mean
# of several squared MTFs has none of their deep zeros.
_SAMPLE_OFFSETS = grid_positions(np.array([-0.3, 0.3]), np.array([-0.3, 0.3]))
# A volume's PSFs are sampled on a grid that leaves out this share of the frame at each side.
_VOLUME_SAMPLE_INSET = 0.2
# A volume's squared MTF is kept above this share of its peak, since rounding can make it negative.
_VOLUME_FLOOR = 1e-7
# The median damping is taken over every third pixel of a tile, and over about so many voxels.
_MEDIAN_STRIDE = 3
_MEDIAN_VOXELS = 10_000


class SquaredMTF(ABC):
    """|H|², the power that a blur passes at each frequency."""

    @abstractmethod
    def scaled(self, factor: float) -> Self:
        """The model of ``factor`` times A Aᵀ."""

    @abstractmethod
    def inverse(self, damping: Tensor, spectrum: Linear | None = None) -> Linear:
        """An approximate inverse of A C Aᵀ + ``damping``.

        ``damping`` is one number or a map, infinite at pixels that are left out. ``spectrum`` maps
        a squared frequency to the power of the covariance C. By default C is the identity.
        """


@dataclass(frozen=True)
class ImageSquaredMTF(SquaredMTF):
    """A blur seen up close is a convolution: Σⱼ √wⱼ |Hⱼ|² √wⱼ ≈ A Aᵀ, over tiles j of an image.

    With f(|Hⱼ|²) for |Hⱼ|², the sum approximates f(A Aᵀ) too.
    """

    #: The tiles, with their windows √wⱼ and a list of their spectra |Hⱼ|².
    tiles: StripPlan

    @classmethod
    def of(cls, blur: "BlurOperator", like: Tensor) -> Self:
        """Sample the PSFs of a blur, in the dtype and on the device of ``like``."""
        knots = list(map(_tile_knots, blur.shape, blur.variation_length(), blur.psf_shape))
        spacing = np.array([axis[1] if len(axis) > 1 else 0 for axis in knots])

        def segment(axis: int, window: KnotWindow) -> StripSegment:
            length, taps = len(window.weights), blur.psf_shape[axis]
            # A window that ends at the frame's edge does not taper, so it must not wrap round.
            at_edge = window.start == 0 or window.start + length == blur.shape[axis]
            padding = taps // 2 if at_edge else 0
            size = strip_length(max(length + padding, taps))
            if blur.boundary == "circular" and len(knots[axis]) == 1 and taps <= length:
                size = length  # The blur wraps round as this transform does, so the model is exact.
            span = windowed_span(window.start, np.sqrt(window.weights), size, like)
            return StripSegment(window.knot, size, span, span)

        def spectra(row: Shape, cols: list[int], size: Shape) -> Tensor:
            centres = grid_positions(knots[0][list(row)], knots[1][cols])
            points = (centres + _SAMPLE_OFFSETS[:, None] * spacing).reshape(-1, 2)
            psfs = blur.psfs_at(points.clip(0, np.array(blur.shape) - 1))
            by_offset = psfs.to(like.dtype).to(like.device).split(len(cols))
            return torch.stack([_squared_modulus(rfft2(part, size)) for part in by_offset]).mean(0)

        segments = [
            [segment(axis, window) for window in hat_windows(knots[axis], np.arange(n))]
            for axis, n in enumerate(blur.shape)
        ]
        plan = strip_plan(segments, spectra, blur.shape, blur.shape, like.device)
        return cls(replace(plan, bands=list(plan.bands)))

    def scaled(self, factor: float) -> Self:
        return replace(self, tiles=self.tiles.with_spectra(lambda spectra, *_: spectra * factor))

    def inverse(self, damping: Tensor, spectrum: Linear | None = None) -> Linear:
        """Invert each tile at its median damping, and scale down the pixels that lie above that."""
        tiles = self.tiles
        peaks = [spectra.max() for band in tiles.bands for spectra in band.spectra]
        floor = _TRUSTED_SHARE * torch.stack(peaks).max()

        def covariance_spectrum(row: StripSegment, band: StripBand) -> Tensor:
            if spectrum is None:
                return damping.new_ones(())
            return spectrum(band.squared_frequencies(row).to(damping))

        def invert(spectra: Tensor, row: StripSegment, band: StripBand, level: Tensor) -> Tensor:
            covariance = covariance_spectrum(row, band)
            return level.maximum(floor * covariance).addcmul(spectra, covariance).reciprocal_()

        if damping.numel() == 1:
            return _as_filter(tiles.with_spectra(partial(invert, level=damping.reshape(()))))

        finite_damping = torch.where(damping.isfinite(), damping, torch.nan)
        # The tiles' medians are blended into this map as they are found.
        typical = torch.zeros_like(damping)

        def invert_at_medians(spectra: Tensor, row: StripSegment, band: StripBand) -> Tensor:
            levels = []
            for col in band.cols:
                box = ..., row.source.pixels, col.source.pixels
                sample = finite_damping[box][..., ::_MEDIAN_STRIDE, ::_MEDIAN_STRIDE]
                median = sample.flatten(1).nanmedian(1).values.view(-1, 1, 1, 1)
                median = median.where(median.isfinite(), floor)
                typical[box] += median * torch.outer(row.source.window, col.source.window) ** 2
                levels.append(median.expand(-1, 1, col.size // 2 + 1, 1))
            inverted = invert(spectra, row, band, torch.cat(levels, 2))
            # Each image of a batch has its own filter, so its channels join those of the others.
            channels = damping.shape[1] if len(damping) > 1 else -1
            return inverted.expand(-1, channels, -1, -1).flatten(0, 1)

        inverse = _as_filter(tiles.with_spectra(invert_at_medians))
        mean_covariance = covariance_spectrum(tiles.rows[0], next(iter(tiles.bands))).mean()
        detail = _DETAIL_SHARE / _TRUSTED_SHARE * floor * mean_covariance
        scale = diagonal_scale(typical + detail, damping + detail)
        joined = -1, len(damping) * damping.shape[1], *damping.shape[2:]
        return lambda r: scale * inverse((scale * r).reshape(joined)).view(r.shape)

    def aliased(self, tile: np.ndarray, spectrum: Linear | None = None) -> "ImageSquaredMTF":
        """The local model of A C Aᵀ among the pixels that a repeating ``(C, n, n)`` mask keeps.

        The kernel is weighted, at each lag, by the share of those pixels that have another at that
        lag. That is exact where they form a lattice, as each colour of a Bayer pattern does.
        """
        period = tile.shape[-1]
        autocorrelation = np.fft.ifft2(abs(np.fft.fft2(tile)) ** 2).real
        lag_weights = autocorrelation / autocorrelation[:, :1, :1]

        def lags(size: int) -> np.ndarray:
            """The lag at each index of an FFT, within the period of the mask."""
            return (np.fft.fftfreq(size) * size).round().astype(int) % period

        def alias(spectra: Tensor, row: StripSegment, band: StripBand) -> Tensor:
            if spectrum is not None:
                spectra = spectra * spectrum(band.squared_frequencies(row).to(spectra))
            aliased = []
            by_column = spectra.split(band.frequency_counts, 1)
            for col, tile_spectrum in zip(band.cols, by_column, strict=True):
                weights = lag_weights[:, lags(row.size)][..., lags(col.size)]
                kernel = irfft2(tile_spectrum.mT, (row.size, col.size))
                kernel = kernel * torch.tensor(weights, dtype=kernel.dtype).to(kernel.device)
                aliased.append(rfft2(kernel).real.clamp_min(0).mT)
            return torch.cat(aliased, 1)

        return ImageSquaredMTF(self.tiles.with_spectra(alias))


@dataclass(frozen=True)
class VolumeSquaredMTF(SquaredMTF):
    """The diagonal of A Aᵀ in a basis of cosines, for the field's mean PSF.

    Most of a stack lies within a PSF's reach of its ends, where a Fourier filter would see a step.
    Cosines see none. The diagonal is the nearest model that the basis holds (Chan, Chan and Wong,
    "Cosine Transform Based Preconditioners for Total Variation Deblurring"), and it includes the
    power that the stack's ends leak into the missing cone.
    """

    #: For each axis, the orthonormal matrix whose rows are the basis functions.
    bases: list[Tensor]
    #: The ``(C, D, H, W)`` diagonal.
    diagonal: Tensor
    #: The ``(D, H, W)`` squared frequency of each basis function, in cycles per lateral pixel.
    squared_frequency: Tensor

    @classmethod
    def of(cls, blur: "BlurOperator", like: Tensor) -> Self:
        """Sample the PSFs of a blur, in the dtype and on the device of ``like``."""

        def to_tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(array, dtype=like.dtype, device=like.device)

        circular = blur.boundary == "circular"
        voxel_sides = voxel_aspect(blur.voxel_size), 1.0, 1.0
        axes = list(zip(blur.shape, blur.psf_shape, strict=True))
        # No two voxels of the frame are further apart than its side, unless it repeats.
        reaches = [taps if circular else min(taps, n) for n, taps in axes]
        sizes = list(map(fast_length, np.add(blur.psf_shape, reaches).tolist()))
        diagonal = _mean_power(blur, sizes, like)
        squared_frequency = like.new_zeros(())
        bases = []
        # Each round takes the first remaining axis of frequencies to a last one of basis functions.
        for (n, taps), reach, size, side in zip(axes, reaches, sizes, voxel_sides, strict=True):
            basis, frequency = cosine_basis(n, circular)
            # qᵀ A Aᵀ q is the sum, over all lags, of the autocorrelations of the PSF and of q.
            lags = np.arange(1 - reach, reach)
            period = n if circular else n + taps
            of_basis = fft.irfft(abs(fft.rfft(basis, period)) ** 2, period)[:, lags % period]
            weights = matmul(of_basis, np.cos(2 * np.pi * np.outer(lags, fft.fftfreq(size))) / size)
            if diagonal.shape[1] < size:  # A real FFT holds one of each two opposite frequencies.
                half = np.arange(diagonal.shape[1])
                weights = weights[:, half] * np.where(2 * half % size, 2, 1)
            diagonal = diagonal.movedim(1, -1) @ to_tensor(weights.T)
            squared_frequency = squared_frequency[..., None] + to_tensor(frequency / side) ** 2
            bases.append(to_tensor(basis))
        return cls(bases, diagonal.clamp_min(_VOLUME_FLOOR * diagonal.max()), squared_frequency)

    def scaled(self, factor: float) -> Self:
        return replace(self, diagonal=self.diagonal * factor)

    def inverse(self, damping: Tensor, spectrum: Linear | None = None) -> Linear:
        """Invert at the median damping, and scale down the voxels that lie above that."""
        diagonal = self.diagonal
        if spectrum is not None:
            diagonal = diagonal * spectrum(self.squared_frequency)
        sample = damping.flatten()[:: damping.numel() // _MEDIAN_VOXELS + 1]
        typical = torch.where(sample.isfinite(), sample, torch.nan).nanmedian().nan_to_num(1)
        gains = (diagonal + typical).reciprocal_()
        detail = diagonal.mean()
        scale = diagonal_scale(typical + detail, damping + detail)
        along_z, along_y, along_x = self.bases

        def apply(residual: Tensor) -> Tensor:
            # One name serves every step, so that each volume is freed as soon as it is used.
            x = along_y @ (scale * residual @ along_x.T)
            x = (along_z @ x.flatten(3)).view(residual.shape)
            x.mul_(gains)
            x = (along_z.T @ x.flatten(3)).view(residual.shape)
            x = along_y.T @ x
            return (x @ along_x).mul_(scale)

        return apply


def _tile_knots(side: int, variation_length: float, taps: int) -> np.ndarray:
    """The centres of the tiles along one axis of an image."""
    spacing = max(variation_length, taps / 2, _MIN_TILE_SPACING)
    return np.linspace(0, side - 1, round(side / spacing) + 1)


def _as_filter(plan: StripPlan) -> Linear:
    """The function that filters an image by a plan whose spectra are real."""
    spectra = next(iter(plan.bands)).spectra[0]
    segments = [*plan.rows, *(col for band in plan.bands for col in band.cols)]
    has_kernel = all(segment.size == strip_length(segment.size) for segment in segments)
    fused = has_kernel and not spectra.requires_grad and can_fuse(spectra, 2, real=True)
    return choose_engine(plan, fused=fused).forward


def _squared_modulus(spectrum: Tensor) -> Tensor:
    return spectrum.real.square().addcmul_(spectrum.imag, spectrum.imag)


def diagonal_scale(typical: Tensor, actual: Tensor) -> Tensor:
    """√(typical / actual), up to 1, in a form whose gradient is finite where ``actual`` is not."""
    return (typical.sqrt() * actual.rsqrt()).clamp_max(1)


def _mean_power(blur: "BlurOperator", size: list[int], like: Tensor) -> Tensor:
    """The mean ``(C, *frequencies)`` |H|² of a volume's PSFs, by real FFTs of this ``size``."""
    grid = tuple(2 if length < np.inf else 1 for length in blur.variation_length())
    inset = _VOLUME_SAMPLE_INSET * (np.array(blur.shape) - 1)
    points = corner_to_corner(grid, blur.shape) * (1 - 2 * _VOLUME_SAMPLE_INSET) + inset
    total = like.new_zeros(())
    for point in points:
        psf = blur.psfs_at(point[None])[0].to(like)
        total = total + _squared_modulus(rfftn(psf, size))
    return total / len(points)


def cosine_basis(n: int, circular: bool) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the DCT, or of Hartley's transform on a circular axis, and their frequencies."""
    if not circular:
        return fft.dct(np.eye(n), axis=0, norm="ortho"), np.arange(n) / (2 * n)
    fourier = fft.fft(np.eye(n), norm="ortho")
    return fourier.real - fourier.imag, fft.fftfreq(n)
