"""The data step: the image nearest to ``z`` that also explains the measurement.

With a prior covariance C and a noise covariance V,

    argmin ‖A x − y‖²/V + ρ ‖x − z‖²/C   is   x = z + C Aᵀ u,   where (A C Aᵀ + ρ V) u = y − A z.

Conjugate gradients solve for the dual variable u, and not for x, for three reasons. u lives on the
sensor, where A Aᵀ is locally a convolution right up to an open border, so local Fourier filters
precondition it well. A variance for each pixel only adds a diagonal. And the norm that each step
minimises is that of the error in x, so the iteration can stop at a stated accuracy of the image.
"""

import warnings
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from pnp_sv.base.gradients import gradient_carrier, safe_to_overwrite
from pnp_sv.physics.linear import Linear
from pnp_sv.physics.preconditioner import SquaredMTF

if TYPE_CHECKING:
    from pnp_sv.physics.operator import BlurOperator

# A solve in double precision may keep this many bytes of earlier residuals.
_REORTHOGONALISATION_BYTES = 2**26


class ConvergenceWarning(UserWarning):
    """An iteration reached its limit before its tolerance."""


class Solution(NamedTuple):
    """``u`` is the solution, after the ``backward`` operator if there is one."""

    u: Tensor
    steps: int
    converged: bool


def conjugate_gradients(
    forward: Linear,
    b: Tensor,
    precondition: Linear,
    *,
    accuracy: Tensor | float,
    steps: int,
    least_steps: int = 0,
    backward: Linear = lambda u: u,
    damping: Linear | None = None,
    start: Tensor | None = None,
    stop_early: bool = True,
) -> Solution:
    """Solve ``forward(backward(u)) + damping(u) = b`` for each item of a batch.

    The system is symmetric, and ``precondition`` applies an approximate inverse M⁻¹ of it. The
    iteration stops when √(rᵀ M⁻¹ r) is below ``accuracy``. It sums ``backward(u)`` in place of u,
    which saves a last application, as in Craig, "The N-Step Iteration Procedures". ``start`` is
    only a direction: it is scaled to its best length, so a poor one does no harm. Without
    ``stop_early``, finished items stand still through all the ``steps``, so that the host never
    waits for a GPU, and the solution does not claim to have converged.

    Rounding makes the residuals lose their orthogonality, and u is then a rough function of the
    problem. In double precision they are reorthogonalised, so that finite differences work.
    """
    residual = b.clone()
    total: Tensor | None = None

    def search(direction: Tensor, slope: Tensor) -> None:
        """Move to the minimum along a direction, on which the objective falls at this slope."""
        nonlocal total, residual
        change = backward(direction)
        image = forward(change) if damping is None else forward(change).add_(damping(direction))
        length = safe_ratio(slope, dot(direction, image))
        total = length * change if total is None else total.addcmul_(length, change)
        residual = safe_to_overwrite(residual).addcmul_(length, image, value=-1)

    if start is not None:
        search(start, dot(start, b))
    direction, previous_energy = torch.zeros_like(b), b.new_zeros(())
    earlier: list[tuple[Tensor, Tensor]] = []
    capacity = _REORTHOGONALISATION_BYTES // (2 * b.nbytes) if b.dtype == torch.float64 else 0
    for step in range(steps + 1):
        preconditioned = precondition(residual)
        energy = dot(residual, preconditioned)
        unfinished = (energy > accuracy**2) | (step < least_steps)
        converged = stop_early and not unfinished.any()
        if step == steps or converged:
            break
        if step < capacity:
            earlier.append((safe_ratio(residual, energy), preconditioned.clone()))
        direction = preconditioned.addcmul(safe_ratio(energy, previous_energy), direction)
        search(direction, energy * unfinished)
        for earlier_residual, earlier_preconditioned in earlier:
            residual = residual - earlier_residual * dot(residual, earlier_preconditioned)
        previous_energy = energy
    if total is None:
        total = backward(torch.zeros_like(b))
    return Solution(total, step, converged)


def with_implicit_gradient(u: Tensor, residual: Tensor, solve: Linear) -> Tensor:
    """Give the solution u of a symmetric system its gradient, with no unrolled iteration.

    du = system⁻¹ d(``residual``), where the residual is b − system(u) at a fixed u, and ``solve``
    applies that inverse.
    """
    residual.register_hook(lambda gradient: None if gradient is None else solve(gradient))
    return u + gradient_carrier(residual)


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the inner product of each item of a batch, shaped to broadcast against the batch."""
    if len(a) == 1 and a.shape == b.shape:  # This needs no temporary for the products.
        return torch.dot(a.flatten(), b.flatten()).view((1,) * a.ndim)
    return (a * b).sum(tuple(range(1, a.ndim)), keepdim=True)


def safe_ratio(a: Tensor, b: Tensor) -> Tensor:
    """Return a / b where b is positive, and 0 elsewhere."""
    return a / torch.where(b > 0, b, torch.inf)


def proximal(
    physics: "BlurOperator",
    z: Tensor,
    y: Tensor,
    rho: Tensor,
    power: SquaredMTF,
    *,
    steps: int | None = None,
    tolerance: float | None = None,
) -> Tensor:
    """Solve the data step to a relative ``tolerance``, differentiably in z, y, ρ and the operator.

    A ρ that varies over x is written as its harmonic mean ρ̄ over a diagonal covariance C.
    """
    if rho.ndim != z.ndim or any(n not in (1, m) for n, m in zip(rho.shape, z.shape, strict=True)):
        raise ValueError(
            f"got a gamma that does not fit x of shape {tuple(z.shape)}; give a number, one for "
            "each image, or a tensor with as many axes as x"
        )
    item_axes = tuple(range(1, z.ndim))
    rho_is_learned = rho.requires_grad
    covariance: Tensor | float = 1.0
    if rho[0].numel() > 1:
        harmonic_mean = 1 / (1 / rho.detach()).mean(item_axes, keepdim=True)
        covariance = harmonic_mean / rho
        rho = harmonic_mean
    most_steps = steps or 500
    relative_accuracy = tolerance or (1e-10 if y.dtype == torch.float64 else 1e-5)
    precondition = power.inverse(rho.detach().mean())

    def system(u: Tensor) -> Tensor:
        return physics.A(covariance * physics.A_adjoint(u)) + rho * u

    @torch.no_grad()
    def solve(b: Tensor) -> Tensor:
        # Scaling b to a peak of 1 keeps its square from underflowing or overflowing.
        peak = b.abs().amax(item_axes, keepdim=True).clamp_min(torch.finfo(b.dtype).tiny)
        b = b / peak
        accuracy = relative_accuracy * dot(b, precondition(b)).sqrt()
        solution = conjugate_gradients(system, b, precondition, accuracy=accuracy, steps=most_steps)
        if not solution.converged:
            message = f"the data step missed its tolerance in {most_steps} steps; raise max_iter"
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return solution.u * peak

    b = y - physics.A(z)
    u = solve(b)
    if torch.is_grad_enabled() and (b.requires_grad or rho_is_learned):
        u = with_implicit_gradient(u, b - system(u), solve)
    return z + covariance * physics.A_adjoint(u)
