"""The Richardson-Lucy iteration, for its solver and for the fits that precede every solver."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pnp_sv.solvers.model import Model
from pnp_sv.solvers.problem import Problem


def multiplicative_updates(
    model: Model,
    counts: Tensor,
    weights: Tensor,
    x: Tensor,
    background: Tensor | float,
    *,
    accelerate: bool = True,
    prior: Callable[[Tensor], Tensor] | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """x ← x · Aᵀ(w · counts / (A x + background)) / Aᵀw, without end.

    Yields each x, with the counts expected at the point from which it stepped. Acceleration
    extrapolates along the last step, by how well the last two steps agree: Biggs and Andrews,
    "Acceleration of Iterative Image Restoration Algorithms".
    """
    # Scene pixels that the sensor barely sees would be divided by almost nothing: slow them down.
    seen = model.At(weights)
    divisor = seen.clamp_min(max(1e-3 * float(seen.max()), -30 * float(seen.min())))
    tiny = 1e-7 * float(counts.max()) + 1e-30
    ahead, last_step = x, None
    while True:
        expected = (model.A(ahead) + background).clamp_min(tiny)
        ratio = model.At(weights * counts / expected)
        previous, x = x, ahead * (1 + (ratio - seen) / divisor).clamp_min(0)
        if prior is not None:
            x = prior(x)
        yield x, expected

        step, momentum = x - ahead, 0.0
        if accelerate and last_step is not None:
            momentum = float((step * last_step).sum() / last_step.square().sum().clamp_min(1e-30))
        # Never more than halfway to zero, from where a multiplicative update could not return.
        ahead = torch.maximum(x + min(max(momentum, 0), 0.97) * (x - previous), x / 2)
        last_step = step


def richardson_lucy(
    problem: Problem, *, accelerate: bool = True, prior: Callable[[Tensor], Tensor] | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """The iteration on the light above the problem's lower bound. Yields scenes and residuals."""
    model, ground = problem.model, problem.lower.expand_as(problem.start)
    light = problem.y - model.A(ground)
    # Read noise and negative lobes go below the ground. Raising both sides of the ratio keeps
    # them counts.
    shift = problem.background + 2 * (-light - problem.background).clamp_min(0).max()
    shift = shift + 5 * model.undershoot()
    counts = light + shift
    weights = (problem.weights > 0).to(counts).expand_as(counts)
    start = torch.ones_like(ground) * ((weights * light).sum() / weights.sum()).clamp_min(1e-3)
    above = prior and (lambda x: (prior(x + ground) - ground).clamp_min(1e-6))
    for x, expected in multiplicative_updates(
        model, counts, weights, start, shift, accelerate=accelerate, prior=above
    ):
        yield x + ground, counts - expected
