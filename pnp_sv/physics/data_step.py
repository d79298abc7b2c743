"""The data step: the image nearest to ``z`` that also explains the measurement.

    argmin ‖A x − y‖²/V + ρ ‖x − z‖²   is   x = z + Aᵀ u,   where (A Aᵀ + ρ V) u = y − A z.

Conjugate gradients solve for u, not x, for three reasons. u lives on the sensor, where A Aᵀ is
locally a convolution right up to an open border, so local Fourier filters precondition it well.
A variance V for each pixel only adds a diagonal. And the norm that each step minimises is that of
the error in x, so the iteration can stop at a stated accuracy of the image.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pnp_sv.physics.tiles import Batch, TiledFilter

Linear = Callable[[Tensor], Tensor]

# Local spectra miss the light that a varying PSF moves between frequencies. Trusting them below
# this share of their peak makes the preconditioner amplify that error.
_TRUSTED_POWER = 3e-4
# The power that a blur typically leaves to one pixel's detail, as a share of the same peak.
_DETAIL_POWER = 1e-2


class ConvergenceWarning(UserWarning):
    """An iteration reached its limit before its tolerance."""


@dataclass(frozen=True)
class Solution:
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


def preconditioner(power: TiledFilter, damping: Tensor, shape: Linear = lambda s: s) -> Linear:
    """An approximate inverse of A Aᵀ + ``damping``, from the operator's local ``power``.

    ``damping`` is one number or a map, infinite at pixels that are left out. Each tile is inverted
    at its own median, and a diagonal scaling accounts for the pixels that lie above that.
    ``shape`` multiplies a spectrum by that of a covariance C, for A C Aᵀ.
    """
    floor = _TRUSTED_POWER * max(float(batch.spectra.max()) for batch in power.batches)

    def invert(spectra: Tensor, level: Tensor) -> Tensor:
        return 1 / (shape(spectra) + level.maximum(shape(torch.full_like(spectra[0], floor))))

    if damping.numel() == 1:
        return power.mapped(lambda spectra: invert(spectra, damping))

    known = torch.where(damping.isfinite(), damping, torch.nan)
    batches, typical = [], torch.zeros_like(damping)
    for batch in power.batches:
        medians = [known[:, :, *t.source.image][..., ::3, ::3].nanmedian() for t in batch.tiles]
        levels = torch.stack(medians).nan_to_num(floor)
        batches.append(Batch(batch.tiles, invert(batch.spectra, levels.view(-1, 1, 1, 1))))
        for (image, _, weights), level in zip((t.source for t in batch.tiles), levels, strict=True):
            typical[:, :, *image] += level if weights is None else level * weights**2
    inverse = replace(power, batches=batches)
    detail = _DETAIL_POWER / _TRUSTED_POWER * shape(torch.full_like(batch.spectra[0], floor)).mean()
    scale = ((typical + detail) / (damping + detail)).clamp_max(1).sqrt()
    return lambda residual: scale * inverse(scale * residual)


def proximal(
    physics: Any,
    z: Tensor,
    y: Tensor,
    rho: Tensor,
    power: TiledFilter,
    *,
    steps: int | None = None,
    tolerance: float | None = None,
) -> Tensor:
    """The data step to a relative ``tolerance``, differentiable in z, y, ρ and the operator."""
    limit = steps or 500
    relative = tolerance or (1e-10 if y.dtype == torch.float64 else 1e-5)
    precondition = preconditioner(power, rho.detach().mean())

    def system(u: Tensor) -> Tensor:
        return physics.A(physics.A_adjoint(u)) + rho * u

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
    if torch.is_grad_enabled() and (b.requires_grad or rho.requires_grad):
        # Implicit differentiation: du = system⁻¹ d(residual), without unrolling the iteration.
        residual = b - system(u)
        residual.register_hook(lambda gradient: None if gradient is None else solve(gradient))
        u = u + (residual - residual.detach())
    return z + physics.A_adjoint(u)
