"""The data step: the image nearest to ``z`` that also explains the measurement.

    argmin ‖A x − y‖²/V + ρ ‖x − z‖²   is   x = z + Aᵀ u,   where (A Aᵀ + ρ V) u = y − A z.

Conjugate gradients solve for u, not x, for three reasons. u lives on the sensor, where A Aᵀ is
locally a convolution right up to an open border, so local Fourier filters precondition it well.
A variance V for each pixel only adds a diagonal. And the norm that each step minimises is that of
the error in x, so the iteration can stop at a stated accuracy of the image.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fft import irfft2, rfft2

from pnp_sv.physics.boundary import Shape
from pnp_sv.physics.nodes import grid_positions, hats, trimmed
from pnp_sv.physics.strips import Band, Segment, StripFilter, strip_length, windowed_span

if TYPE_CHECKING:
    from pnp_sv.physics.operator import BlurOperator

Linear = Callable[[Tensor], Tensor]

# Local spectra miss the light that a varying PSF moves between frequencies. Trusting them below
# this share of their peak makes the preconditioner amplify that error.
_TRUSTED_POWER = 3e-4
# The power that a blur typically leaves to one pixel's detail, as a share of the same peak.
_DETAIL_POWER = 1e-2
_SMALLEST_STEP = 32  # Between the tiles of `local_power`, in pixels.
# Where in a tile its PSF is sampled, in steps. The mean of several has none of their deep zeros.
_SAMPLES = grid_positions(np.array([-0.3, 0.3]), np.array([-0.3, 0.3]))


class ConvergenceWarning(UserWarning):
    """An iteration reached its limit before its tolerance."""


class Solution(NamedTuple):
    u: Tensor
    steps: int
    converged: bool


def conjugate_gradients(
    system: Linear,
    b: Tensor,
    precondition: Linear,
    *,
    accuracy: Tensor | float,
    steps: int,
    start: Tensor | None = None,
) -> Solution:
    """Solve ``system(u) = b`` for each item of a batch, until √(rᵀ M⁻¹ r) is below ``accuracy``.

    ``start`` is only a direction: it is scaled to its best length, so it can never do harm.
    """
    u, residual = torch.zeros_like(b), b.clone()
    if start is not None:
        image = system(start)
        length = _ratio(dot(start, b), dot(start, image))
        u, residual = length * start, residual.addcmul_(length, image, value=-1)
    direction, previous = torch.zeros_like(b), b.new_zeros(())
    for step in range(steps + 1):
        preconditioned = precondition(residual)
        energy = dot(residual, preconditioned)
        unfinished = energy > accuracy**2
        if not unfinished.any() or step == steps:
            break
        direction = preconditioned.addcmul(_ratio(energy, previous), direction)
        image = system(direction)
        length = _ratio(energy, dot(direction, image)) * unfinished
        u.addcmul_(length, direction)
        residual.addcmul_(length, image, value=-1)
        previous = energy
    return Solution(u, step, not unfinished.any())


def dot(a: Tensor, b: Tensor) -> Tensor:
    """The inner product of each item of a batch, shaped to broadcast against it."""
    return (a * b).sum(tuple(range(1, a.ndim)), keepdim=True)


def _ratio(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b > 0, a / b, 0)


def preconditioner(power: StripFilter, damping: Tensor, spectrum: Linear | None = None) -> Linear:
    """An approximate inverse of A Aᵀ + ``damping``, from the operator's local ``power``.

    ``damping`` is one number or a map, infinite at pixels that are left out. Each tile is inverted
    at its own median, and a diagonal scaling accounts for the pixels that lie above that. For
    A C Aᵀ, ``spectrum`` gives that of the covariance C from the squared frequency.
    """
    floor = _TRUSTED_POWER * max(float(part.max()) for band in power.bands for part in band.spectra)

    def shape(row: Segment, band: Band) -> Tensor:
        if spectrum is None:
            return damping.new_ones(())
        return spectrum(band.squared_frequencies(row).to(damping))

    def invert(spectra: Tensor, row: Segment, band: Band, level: Tensor) -> Tensor:
        covariance = shape(row, band)
        return level.maximum(floor * covariance).addcmul(spectra, covariance).reciprocal_()

    if damping.numel() == 1:
        return power.mapped(partial(invert, level=damping.reshape(())))

    known, typical = torch.where(damping.isfinite(), damping, torch.nan), torch.zeros_like(damping)

    def invert_at_medians(spectra: Tensor, row: Segment, band: Band) -> Tensor:
        levels = []
        for col in band.cols:
            box = ..., row.source.pixels, col.source.pixels
            level = known[box][..., ::3, ::3].nanmedian().nan_to_num(floor)
            typical[box] += level * torch.outer(row.source.window, col.source.window) ** 2
            levels.append(level.expand(col.size // 2 + 1, 1))
        return invert(spectra, row, band, torch.cat(levels))

    inverse = power.mapped(invert_at_medians)
    detail = _DETAIL_POWER / _TRUSTED_POWER * floor * shape(power.rows[0], power.bands[0]).mean()
    scale = ((typical + detail) / (damping + detail)).clamp_max(1).sqrt()
    return lambda residual: scale * inverse(scale * residual)


def proximal(
    physics: "BlurOperator",
    z: Tensor,
    y: Tensor,
    rho: Tensor,
    power: StripFilter,
    *,
    steps: int | None = None,
    tolerance: float | None = None,
) -> Tensor:
    """The data step to a relative ``tolerance``, differentiable in z, y, ρ and the operator.

    A ρ for each pixel of x is a typical ρ̄ over a map C: x = z + C Aᵀ u, with A C Aᵀ + ρ̄.
    """
    if rho.ndim != z.ndim or any(n not in (1, m) for n, m in zip(rho.shape, z.shape, strict=True)):
        raise ValueError(
            f"got a gamma that does not fit x of shape {tuple(z.shape)}; give a number, one for "
            "each image, or a tensor with as many axes as x"
        )
    learned = rho.requires_grad
    covariance: Tensor | float = 1.0
    if rho[0].numel() > 1:
        typical = 1 / (1 / rho.detach()).mean(tuple(range(1, z.ndim)), keepdim=True)
        rho, covariance = typical, typical / rho
    limit = steps or 500
    relative = tolerance or (1e-10 if y.dtype == torch.float64 else 1e-5)
    precondition = preconditioner(power, rho.detach().mean())

    def system(u: Tensor) -> Tensor:
        return physics.A(covariance * physics.A_adjoint(u)) + rho * u

    @torch.no_grad()
    def solve(b: Tensor) -> Tensor:
        size = b.abs().amax((1, 2, 3), keepdim=True).clamp_min(torch.finfo(b.dtype).tiny)
        b = b / size
        accuracy = relative * dot(b, precondition(b)).sqrt()
        solution = conjugate_gradients(system, b, precondition, accuracy=accuracy, steps=limit)
        if not solution.converged:
            message = f"the data step missed its tolerance in {limit} steps; raise max_iter"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return solution.u * size

    b = y - physics.A(z)
    u = solve(b)
    if torch.is_grad_enabled() and (b.requires_grad or learned):
        # Implicit differentiation: du = system⁻¹ d(residual), without unrolling the iteration.
        residual = b - system(u)
        residual.register_hook(lambda gradient: None if gradient is None else solve(gradient))
        u = u + (residual - residual.detach())
    return z + covariance * physics.A_adjoint(u)


def local_power(field: "BlurOperator", like: Tensor) -> StripFilter:
    """A blur seen up close is a convolution: Σⱼ √wⱼ |Hⱼ|² √wⱼ ≈ A Aᵀ, over tiles j of the frame.

    With f(|Hⱼ|²) for |Hⱼ|², it approximates f(A Aᵀ) too.
    """
    knots = [
        np.linspace(0, n - 1, round(n / max(length, k / 2, _SMALLEST_STEP)) + 1)
        for n, length, k in zip(field.shape, field.variation_length(), field.psf_shape, strict=True)
    ]
    steps = np.array([axis[1] if len(axis) > 1 else 0 for axis in knots])

    def segment(axis: int, knot: int, start: int, weights: np.ndarray) -> Segment:
        # A window that ends at the frame's edge does not taper, so it must not wrap round.
        n, k = len(weights), field.psf_shape[axis]
        size = strip_length(max(n + k // 2 * (start == 0 or start + n == field.shape[axis]), k))
        span = windowed_span(start, np.sqrt(weights), size, like)
        return Segment(knot, size, span, span)

    def power(row: int, cols: list[int], size: Shape) -> Tensor:
        places = grid_positions(knots[0][[row]], knots[1][cols]) + _SAMPLES[:, None] * steps
        psfs = field.psfs_at(places.reshape(-1, 2).clip(0, np.array(field.shape) - 1))
        parts = psfs.to(like.dtype).to(like.device).split(len(cols))
        spectra = (rfft2(part, size) for part in parts)
        return torch.stack([s.real**2 + s.imag**2 for s in spectra]).mean(0)

    rows, cols = (
        [segment(axis, *window) for window in trimmed(hats(knots[axis], np.arange(n)))]
        for axis, n in enumerate(field.shape)
    )
    return StripFilter.build(rows, cols, power, (field.shape, field.shape), like)


def aliased(power: StripFilter, tile: np.ndarray, spectrum: Linear | None = None) -> StripFilter:
    """The local model of A C Aᵀ among the pixels that a repeating ``(C, n, n)`` mask keeps.

    Its kernel is weighted, at each lag, by the share of those pixels that have another at that lag.
    That is exact where they form a lattice, as each colour of a Bayer pattern does.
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

    return power.mapped(fold)
