"""The data step: the image nearest to ``z`` that also explains the measurement.

    argmin ‖A x − y‖²/V + ρ ‖x − z‖²   is   x = z + Aᵀ u,   where (A Aᵀ + ρ V) u = y − A z.

Conjugate gradients solve for u, not x, for three reasons. u lives on the sensor, where A Aᵀ is
locally a convolution right up to an open border, so local Fourier filters precondition it well.
A variance V for each pixel only adds a diagonal. And the norm that each step minimises is that of
the error in x, so the iteration can stop at a stated accuracy of the image.
"""

import warnings
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from pnp_sv.base.gradients import overwritable
from pnp_sv.physics.power import Linear, Power

if TYPE_CHECKING:
    from pnp_sv.physics.operator import BlurOperator

# The bytes of residuals that a solve in double precision may keep.
_KEPT = 2**26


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

    Rounding makes the residuals lose their orthogonality, and u is then a rough function of the
    problem. In double precision they are kept orthogonal, so that finite differences work.
    """
    u, residual = torch.zeros_like(b), b.clone()
    if start is not None:
        image = system(start)
        length = safe_ratio(dot(start, b), dot(start, image))
        u, residual = length * start, residual.addcmul_(length, image, value=-1)
    direction, previous = torch.zeros_like(b), b.new_zeros(())
    earlier: list[tuple[Tensor, Tensor]] = []
    room = _KEPT // (2 * b.nbytes) if b.dtype == torch.float64 else 0
    for step in range(steps + 1):
        preconditioned = precondition(residual)
        energy = dot(residual, preconditioned)
        unfinished = energy > accuracy**2
        if not unfinished.any() or step == steps:
            break
        if step < room:
            earlier.append((safe_ratio(residual, energy), preconditioned.clone()))
        direction = preconditioned.addcmul(safe_ratio(energy, previous), direction)
        image = system(direction)
        length = safe_ratio(energy, dot(direction, image)) * unfinished
        u.addcmul_(length, direction)
        residual = overwritable(residual).addcmul_(length, image, value=-1)
        for along, measure in earlier:
            residual = residual - along * dot(residual, measure)
        previous = energy
    return Solution(u, step, not unfinished.any())


def dot(a: Tensor, b: Tensor) -> Tensor:
    """The inner product of each item of a batch, shaped to broadcast against it."""
    if len(a) == 1 and a.ndim == 5:  # A volume's product would be a large temporary.
        return torch.dot(a.flatten(), b.flatten()).view((1,) * a.ndim)
    return (a * b).sum(tuple(range(1, a.ndim)), keepdim=True)


def safe_ratio(a: Tensor, b: Tensor) -> Tensor:
    """a / b, or 0 where an iteration has nothing left to divide."""
    return a / torch.where(b > 0, b, torch.inf)


def proximal(
    physics: "BlurOperator",
    z: Tensor,
    y: Tensor,
    rho: Tensor,
    power: Power,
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
    precondition = power.inverse(rho.detach().mean())

    def system(u: Tensor) -> Tensor:
        return physics.A(covariance * physics.A_adjoint(u)) + rho * u

    @torch.no_grad()
    def solve(b: Tensor) -> Tensor:
        size = (
            b.abs().amax(tuple(range(1, b.ndim)), keepdim=True).clamp_min(torch.finfo(b.dtype).tiny)
        )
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
